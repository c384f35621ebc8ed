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
    """The changes to a step that come before its schedule."""

    loops: LoopChoice | None = None
    # For each node of `Step.inner_steps`, by its name, what to plan the step inside it for.
    inner_steps: tuple[tuple[str, Request], ...] = ()
    # One for each device of the user's step, of its `Step.splittable`; empty if none is split.
    splits: tuple[Split | None, ...] = ()


UNCHANGED = Transformations()


class Backend(Protocol):
    """One traced step of a framework."""

    reuses_what_it_checks: bool
    """Whether the step runs the executable that `check` compiled, so that a check costs nothing."""

    def extract(self, transformations: Transformations) -> Sequence[Step]:
        """What each device would run after these transformations.

        It is asked for `UNCHANGED` first. Under `Request.may_retry`, or if `check` answers, it may
        be asked for several others, each of the user's own step, and for one of them again.
        """

    def check(self, planned: Sequence[DeviceSchedule]) -> int | None:
        """The compiler's peak for these schedules of the latest steps. Changes nothing.

        `None` if no compiler runs the step, or none can judge it here.
        """

    def apply(self, planned: Sequence[DeviceSchedule]) -> None:
        """Make the user's step the latest that was extracted, under these schedules."""

    def free_bytes(self, device: str) -> int:
        """What `budget="device"` stands for."""
