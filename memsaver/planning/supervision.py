"""Learns from real runs how far off the predictions are, and says when to plan again.

A backend reads its allocator, undoes a failed run and issues the warnings. The arithmetic and the
wording are here.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsaver.core.units import format_bytes
from memsaver.planning.plan import Plan, budget_of, summary_of
from memsaver.planning.request import Leeway, Request
from memsaver.planning.sizes import TOLERATED_GROWTH, Shape

# A measured peak is multiplied by this for the next plan, since peaks vary a little between runs.
_HEADROOM = 1.03
# After running out of memory, the next plan aims at this fraction of the failed plan's peak.
_AFTER_REFUSAL = 0.8
# Retrying stops when a failed plan's peak is above this fraction of the previous failed plan's.
_NO_LOWER = 0.97
# A run may be refused if its plan needs over this fraction of what the allocator has left.
_NEAR_THE_LIMIT = 0.5
# Under a budget, memsaver plans again if a guessed size is off by more than this factor in the
# first run, or if a bounded loop exceeds its planned length by it.
_FAR = 2.0
NO_LOWER_PLAN = "No lower peak was found: use a larger budget, or smaller inputs."


class Reading(NamedTuple):
    """An allocator's statistics. memsaver never resets them, since the user may be reading them."""

    in_use_bytes: int
    peak_bytes: int  # the most that the process has ever had in use


@dataclass
class Correction:
    """What the runs of one step have shown about its predicted peaks."""

    factor: float = 1.0  # see `Leeway.measured_over_predicted`
    _refused_bytes: float = math.inf  # the lowest predicted peak of a plan that ran out of memory

    def applied_to(self, request: Request, leeway: Leeway) -> tuple[Request, Leeway]:
        """Return the request and the leeway with which to plan the step again.

        The leeway scales predictions by `factor`, and lets the plan miss its budget without
        raising, since training is already under way. If `factor` is above 1, a saved plan is
        dropped, and the step is planned anew for that plan's budget or overhead.
        """
        revised = replace(leeway, measured_over_predicted=self.factor, may_miss_budget=True)
        return request.without_saved_plan() if self.factor > 1 else request, revised

    def learn_from_overrun(self, plan: Plan, leeway: Leeway, measured_bytes: int) -> bool:
        """Set `factor` from a run that exceeded its budget, and return whether to plan again.

        Returns `False`, and changes nothing, if the plan was already predicted to miss its budget.
        The planner had then found nothing lower.
        """
        if leeway.measured_over_predicted * plan.peak_bytes > (budget_of(plan) or 0):
            return False
        self.factor = _HEADROOM * measured_bytes / max(plan.peak_bytes, 1)
        return True

    def learn_from_refusal(self, plan: Plan) -> bool:
        """Raise `factor` after a run ran out of memory, and return whether to plan again.

        Returns `False`, and changes nothing, if the plan has no budget, or if its peak is hardly
        below that of the last plan that ran out of memory.
        """
        budget_bytes = budget_of(plan)
        if not budget_bytes or plan.peak_bytes > _NO_LOWER * self._refused_bytes:
            return False
        self._refused_bytes = plan.peak_bytes
        # The predicted peak may exceed the budget although a compiler's own figure fits it.
        refused_bytes = min(plan.peak_bytes, budget_bytes / self.factor)
        self.factor = budget_bytes / (_AFTER_REFUSAL * refused_bytes)
        return True

    def warning_of_a_miss(self, plan: Plan) -> str | None:
        """Return a warning if a revised plan is expected to exceed its budget."""
        # After running out of memory, `factor` is a chosen safety margin and not a measurement.
        was_refused = self._refused_bytes < math.inf
        expected = int(plan.peak_bytes * max(1 if was_refused else self.factor / _HEADROOM, 1))
        if not (budget_bytes := budget_of(plan)) or expected <= budget_bytes:
            return None
        return (
            f"Steps will take about {format_bytes(expected)}, and pass their budget of "
            f"{format_bytes(budget_bytes)}. {NO_LOWER_PLAN}"
        )


def taken_between(before: Reading, after: Reading, plan: Plan) -> tuple[int, bool]:
    """Return a run's peak from the readings before and after it, and whether that peak is exact.

    It is exact only if the run has set a new peak for the process, and else it is an upper bound.
    It leaves out what was in use before the run, and new state that stays in use after it.
    """
    # Memory still in use, apart from the results, is newly created state or a prefetched batch.
    staying = max(after.in_use_bytes - before.in_use_bytes - summary_of(plan).results_bytes, 0)
    return after.peak_bytes - before.in_use_bytes - staying, after.peak_bytes > before.peak_bytes


def overrun(plan: Plan, measured_bytes: int) -> str:
    return (
        f"A step took {format_bytes(measured_bytes)}, and passed its budget of "
        f"{format_bytes(budget_of(plan) or 0)} (predicted: {format_bytes(plan.peak_bytes)})."
    )


def refusal(plan: Plan) -> str:
    return (
        f"The allocator refused a step that was planned for {format_bytes(plan.peak_bytes)}, "
        f"under a budget of {format_bytes(budget_of(plan) or 0)}."
    )


def is_near_the_limit(plan: Plan, left_bytes: Iterable[int | None]) -> bool:
    """Return whether a run might run out of memory: its peak is over half of what is left.

    `left_bytes` holds what each allocator has left, or `None` for one that has no limit.
    """
    return any(n is not None and plan.peak_bytes > _NEAR_THE_LIMIT * n for n in left_bytes)


def what_would_fit(plan: Plan, left_bytes: Iterable[int | None], was_undone: bool) -> str:
    """Return the advice for a run that ran out of memory, when there is no tighter plan to try.

    It suggests `budget="device"` if the plan has no budget, and else how far to shrink the batch.
    `left_bytes` holds what each allocator has left, or `None` for one that has no limit.
    """
    text = f"memsaver's plan takes {format_bytes(plan.peak_bytes)}"
    if not budget_of(plan):
        return f'{text}. Pass budget="device" to have it fit what is free, or use smaller inputs.'
    state = "are as before the step" if was_undone else "may be partly updated"
    share = _AFTER_REFUSAL * min([1, *(n / plan.peak_bytes for n in left_bytes if n)])
    return (
        f"{text}, and it has found none lower. The variables {state}. "
        f"A batch of at most {share:.0%} of this size should fit."
    )


def size_ratios(planned: Mapping[str, Shape], seen: Mapping[str, Shape]) -> dict[str, float]:
    """Return the real size over the planned one, for each tensor whose size depends on the data."""
    return {
        name: max(math.prod(seen[name]), 1) / max(math.prod(shape), 1)
        for name, shape in planned.items()
        if name in seen
    }


def is_far_from_its_guesses(
    plan: Plan, ratios: Mapping[str, float], bounded: Collection[str], is_first_run: bool
) -> bool:
    """Return whether a run's sizes are so far from the planned ones that it needs a new plan.

    `ratios` comes from `size_ratios`. Without a budget, a tensor counts if it has grown by more
    than `TOLERATED_GROWTH`, or in the first run if it is that much smaller. With a budget, a tensor
    counts only in the first run, if it is off by more than `_FAR` either way.

    `bounded` names the lengths of loops that fit the budget at any length. Such a loop is slow when
    it is far longer than planned, so it counts in any run.
    """
    if not budget_of(plan):
        least = 1 / TOLERATED_GROWTH if is_first_run else 0
        return any(not least <= ratio <= TOLERATED_GROWTH for ratio in ratios.values())
    if any(ratios.get(name, 0) > _FAR for name in bounded):
        return True
    return is_first_run and any(not 1 / _FAR <= ratio <= _FAR for ratio in ratios.values())
