"""Parses the options that every entry point shares into a `Request`. Imports no framework."""

import math
import numbers
import operator
from dataclasses import dataclass, field, replace
from typing import Any

from memsaver.core.units import Budget, FreeOnDevice, parse_budget
from memsaver.planning.plan import Plan, budget_of, splits_of
from memsaver.search.choose import Mode

_WORDS = {"auto": Mode.AUTO, "memory": Mode.MEMORY, "speed": Mode.SPEED, "collection": Mode.CHOSEN}
_FORMS = '"auto", "memory", "speed", "collection", a list of tensors or of layers, or a Plan'


@dataclass(frozen=True)
class Request:
    mode: Mode = Mode.AUTO
    # The user's checkpoints, for `Mode.CHOSEN`. `None` means those in the graph's collection.
    chosen: tuple[Any, ...] | None = field(default=None, compare=False)
    saved: Plan | None = field(default=None, hash=False)
    budget: Budget | None = None
    max_overhead: float | None = None
    profile: bool = False
    max_shapes: Any = field(default=None, compare=False)
    split: bool = True
    # For a step that validates a model in training. Without a budget, it is left unchanged if it
    # peaks within this.
    enough_bytes: int | None = None
    is_overhead_ours: bool = False  # a backend has set `max_overhead`, and the user has not

    @property
    def has_limit(self) -> bool:
        """Whether the peak has to stay under a limit of any kind."""
        return self.budget is not None or self.has_limit_in_bytes

    @property
    def may_split(self) -> bool:
        return self.split and self.mode in (Mode.AUTO, Mode.MEMORY)

    @property
    def has_absolute_budget(self) -> bool:
        """Whether the budget is a size or "device", and not a share. It then needs real sizes."""
        return isinstance(self.budget, int | FreeOnDevice)

    @property
    def has_limit_in_bytes(self) -> bool:
        """Whether the request or its saved plan sets a limit that a larger batch could exceed."""
        saved_bytes = self.saved and budget_of(self.saved)
        return self.has_absolute_budget or bool(saved_bytes or self.enough_bytes)

    def joined_with(self, other: "Request") -> "Request":
        """Merge the requests of two calls of `gradients` that are planned together in one step.

        Two lists of checkpoints are joined, and of two budgets in bytes the lower is taken. Raises
        `ValueError` if both have a goal and the goals differ in another way, or if both set
        `max_shapes` and those differ.
        """
        joined = self.or_else(other)
        limits = [repr(r.max_shapes) for r in (self, other) if r.max_shapes is not None]
        if len(set(limits)) > 1:
            raise _disagreement()
        if not (self.has_goal and other.has_goal):
            return joined
        if self.chosen and other.chosen:
            return replace(joined, chosen=self.chosen + other.chosen)
        if isinstance(self.budget, int) and isinstance(other.budget, int):
            overheads = [r.max_overhead for r in (self, other) if r.max_overhead is not None]
            budget = min(self.budget, other.budget)
            return replace(joined, budget=budget, max_overhead=min(overheads, default=None))
        terms = operator.attrgetter("mode", "saved", "budget", "max_overhead")
        if terms(self) != terms(other) or self.chosen or other.chosen:
            raise _disagreement()
        return joined

    def or_else(self, other: "Request") -> "Request":
        """Return this request, filled in from `other`.

        The goal (see `has_goal`) and `max_shapes` are each taken from `other` only if this request
        has none. Profiling is on if either asks for it, and splitting only if both allow it.
        """
        return replace(
            self if self.has_goal or not other.has_goal else other,
            profile=self.profile or other.profile,
            split=self.split and other.split,
            max_shapes=other.max_shapes if self.max_shapes is None else self.max_shapes,
        )

    def without_saved_plan(self) -> "Request":
        """Return a request to plan anew, for the saved plan's budget or else for its overhead."""
        if self.saved is None:
            return self
        if budget_bytes := budget_of(self.saved):
            return replace(self, saved=None, budget=budget_bytes)
        return replace(self, saved=None, max_overhead=self.saved.overhead)

    @property
    def has_goal(self) -> bool:
        """Whether the request asks for anything but the default trade of time for memory."""
        options = (self.saved, self.budget, self.max_overhead)
        return self.mode is not Mode.AUTO or any(option is not None for option in options)


AS_WRITTEN = Request(Mode.BLOCKS)
"""Recompute what the user has marked, and nothing else."""


@dataclass(frozen=True)
class Leeway:
    """What memsaver allows the planner on top of the user's request, as when it plans again."""

    may_plan_anew: bool = False  # if the saved plan does not match, plan for its budget or overhead
    may_miss_budget: bool = False  # if nothing fits, take the lowest peak and raise no error
    measured_over_predicted: float = 1.0  # scales predictions after a run has exceeded its budget


NO_LEEWAY = Leeway()
FOR_AN_INNER_STEP = Leeway(may_miss_budget=True)  # only the whole step can raise a `BudgetError`


def _disagreement() -> ValueError:
    return ValueError(
        "two calls of memsaver.gradients in this step are planned together, and ask for "
        "different things. Give them the same checkpoints, budget, max_overhead and max_shapes."
    )


def read_request(
    checkpoints: Any = "auto",
    budget: Any = None,
    max_overhead: Any = None,
    costs: Any = "model",
    max_shapes: Any = None,
    split: Any = True,
) -> Request:
    mode, chosen, saved = Mode.AUTO, None, None
    if isinstance(checkpoints, str):
        if (word := checkpoints.strip().lower()) not in _WORDS:
            raise ValueError(f"unknown checkpoints={checkpoints!r}: use {_FORMS}")
        mode = _WORDS[word]
    elif isinstance(checkpoints, Plan):
        saved = checkpoints
    elif isinstance(checkpoints, list | tuple):
        if not checkpoints:
            raise ValueError('the list of checkpoints is empty: name some, or use "auto"')
        mode, chosen = Mode.CHOSEN, tuple(checkpoints)
    else:
        raise TypeError(f"checkpoints= takes {_FORMS}, not a {type(checkpoints).__name__}")

    if budget is not None and (mode is not Mode.AUTO or saved):
        raise ValueError('a budget goes with checkpoints="auto" only: leave out one of the two')
    if max_overhead is not None:
        if mode not in (Mode.AUTO, Mode.MEMORY) or saved:
            raise ValueError('max_overhead goes with checkpoints="auto" or "memory" only')
        is_number = isinstance(max_overhead, numbers.Real) and not isinstance(max_overhead, bool)
        if not is_number or not 0 <= max_overhead < math.inf:
            raise ValueError(
                f"max_overhead={max_overhead!r} must be a number, 0 or more: 0.2 is 20% more time"
            )
        max_overhead = float(max_overhead)
    costs = costs.strip().lower() if isinstance(costs, str) else costs
    if costs not in ("model", "profile"):
        raise ValueError(f'unknown costs={costs!r}: use "model" or "profile"')
    if split not in (True, False):
        raise TypeError(f"split= takes True or False, not {split!r:.60}")
    if saved and splits_of(saved) and not split:
        raise ValueError("this Plan splits the step: leave out split=False, or plan again with it")
    parsed = None if budget is None else parse_budget(budget)
    profile = costs == "profile"
    return Request(mode, chosen, saved, parsed, max_overhead, profile, max_shapes, bool(split))
