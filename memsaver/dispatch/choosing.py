"""Choosing the framework that serves a call, without importing one that the user has not."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from memsaver import frameworks
from memsaver.keras import versions
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request

T = TypeVar("T")


class EntryPoints(Protocol):
    """The module through which the public functions reach one framework."""

    def owns_step(self, step: Any) -> bool:
        """Whether the step is one of this framework's traced or compiled functions."""

    def owns_arguments(self, args: tuple[Any, ...]) -> bool:
        """Whether this framework claims a plain Python step because of these arguments."""

    def may_be_recording(self) -> bool:
        """Whether this framework may be recording the ops that run now, to differentiate them."""

    def plan(
        self, step: Any, args: tuple, request: Request, device: str | None, jit_compile: bool | None
    ) -> Plan: ...

    def plan_of(self, step: Any) -> Plan | None:
        """Return the step's latest plan, or `None` if it has none."""

    def measure(self, step: Any, args: tuple[Any, ...], runs: int) -> Measurement: ...

    def checkpoint_module(self, module: Any) -> Any | None:
        """Return the module checkpointed, or `None` if it holds no weights of this framework."""

    def as_block(self, fn: Callable[..., Any]) -> Callable[..., Any]: ...

    def keep(self, x: T) -> T: ...


def unconverted(function: T) -> T:
    """Mark a function so that AutoGraph does not convert it, without importing TensorFlow.

    This sets the same attribute as TensorFlow's `autograph_artifact`.
    """
    vars(function)["autograph_info__"] = None
    return function


def in_use() -> list[EntryPoints]:
    """Return the entry points of each framework that has been imported."""
    return [frameworks.load(framework.entry_points) for framework in frameworks.imported()]


def recording(args: Any) -> EntryPoints | None:
    """Return the framework that would differentiate the ops on `args`, if there is one."""
    if frameworks.TORCH.is_imported:
        torch = frameworks.load(frameworks.TORCH.entry_points)
        if torch.owns_arguments(args) or len(in_use()) == 1:
            return torch
    # TensorFlow cannot tell, and always says yes, so it is asked last.
    return next((each for each in reversed(in_use()) if each.may_be_recording()), None)


def for_step(step: Any, args: tuple[Any, ...], needed_by: str) -> EntryPoints:
    """Return the entry points of the framework that `step(*args)` is for.

    The step's type decides, or else its arguments. Failing both, this takes the first framework
    that is imported, or else installed. `needed_by` names the caller in the error if none is.
    """
    owner = getattr(step, "__self__", step)
    if versions.is_model(owner):
        return frameworks.load(versions.framework_of(owner).entry_points)
    candidates = in_use()
    owners = [each for each in candidates if each.owns_step(step)]
    owners = owners or [each for each in candidates if each.owns_arguments(args)] or candidates
    if owners:
        return owners[0]
    return frameworks.load(frameworks.first_installed(needed_by).entry_points)
