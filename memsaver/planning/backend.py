"""What the planner needs from a framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from memsaver.core.loops import LoopChoice
from memsaver.machine.step import Step
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.request import Request
from memsaver.search.split import Split


@dataclass(frozen=True)
class Transformations:
    """The changes that are made to a step before it is scheduled."""

    loops: LoopChoice | None = None
    # For each node of `Step.inner_steps`, its name and the request for the step that it calls.
    inner_steps: tuple[tuple[str, Request], ...] = ()
    # For each device of the user's step, a split of its `Step.splittable`; empty if none is split.
    splits: tuple[Split | None, ...] = ()


UNCHANGED = Transformations()


class Version(Protocol):
    """A backend's own form of the user's step, after one set of transformations."""

    @property
    def steps(self) -> Sequence[Step]:
        """What each device runs of it."""


V = TypeVar("V", bound=Version)
Program = TypeVar("Program")


class Backend(Protocol[V, Program]):
    """The planner's interface to one traced step of a framework.

    A backend remembers nothing of the calls that it gets. The planner keeps each version and each
    program, and passes back the one that it means.
    """

    @property
    def original(self) -> V:
        """The user's step. Its `Step`s list what may be transformed."""

    @property
    def can_compile(self) -> bool:
        """Whether a compiler on this machine can give the step's peak.

        If not, the planner never calls `compiled_peak`.
        """

    @property
    def runs_what_it_compiles(self) -> bool:
        """Whether the step will run what `compiled_peak` compiled, so that asking costs nothing."""

    def transform(self, transformations: Transformations, *, in_place: bool) -> V:
        """Apply the transformations to the original, and return the resulting version.

        With `in_place`, the backend is allowed to edit the original itself, since the planner will
        not go back to it.
        """

    def schedule(self, version: V, planned: Sequence[DeviceSchedule]) -> Program:
        """Return the program that runs a version under these schedules. This changes nothing."""

    def compiled_peak(self, program: Program) -> int | None:
        """Return the compiler's peak, or `None` if it fails to compile this program."""

    def free_bytes(self, device: str) -> int:
        """Return the bytes that `budget="device"` stands for on this device."""
