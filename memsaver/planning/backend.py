"""What the planner needs from a framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from memsaver.core.loops import LoopChoice
from memsaver.machine.step import Step
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.request import Request
from memsaver.search.splitting import Split


@dataclass(frozen=True)
class Transformations:
    """The changes that are made to a step before it is scheduled."""

    loops: LoopChoice | None = None
    # For each node of `Step.inner_steps`, its name and the request for the step that it calls.
    inner_steps: tuple[tuple[str, Request], ...] = ()
    # For each device of the user's step, a split of its `Step.splittable`; empty if none is split.
    splits: tuple[Split | None, ...] = ()


UNCHANGED = Transformations()


class Backend(Protocol):
    """The planner's interface to one traced step of a framework."""

    reuses_what_it_checks: bool
    """Whether the step runs the executable that `check` compiled, so that a check costs nothing."""

    def extract(self, transformations: Transformations) -> Sequence[Step]:
        """Return the step that each device would run after these transformations.

        The first call passes `UNCHANGED`. Under `Request.may_retry`, or if `check` returns a peak,
        several other calls may follow, and may repeat earlier ones. Each starts from the user's own
        step, not from the result of the call before.
        """

    def check(self, planned: Sequence[DeviceSchedule]) -> int | None:
        """Compile the steps last extracted under these schedules, and return the compiler's peak.

        This changes nothing. It returns `None` if the step is not compiled, or cannot be on this
        machine.
        """

    def apply(self, planned: Sequence[DeviceSchedule]) -> None:
        """Replace the user's step by the one last extracted, running under these schedules."""

    def free_bytes(self, device: str) -> int:
        """Return the bytes that `budget="device"` stands for on this device."""
