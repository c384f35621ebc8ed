"""`Plan`: what users hold, save and print."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memsaver.core.loops import LoopChoice
from memsaver.core.units import format_bytes
from memsaver.records import file
from memsaver.records.record import EDITION, Record
from memsaver.records.summary import Remedy, Settings, Summary
from memsaver.report.advice import AS_COMPILED, PLAN_AS_COMPILED, in_users_terms
from memsaver.search.split import Split


@dataclass(frozen=True)
class CompiledPeaks:
    """The peak bytes of the compiler's buffer assignments, without and with a plan."""

    plain: int | None  # `None` if the plain step was not compiled
    planned: int


@dataclass(frozen=True, repr=False)
class Plan:
    """A schedule for one step, with what the simulator predicts for it.

    With several devices, the figures are those of the device with the highest peak.
    """

    _record: Record
    _find_remedies: Callable[[], tuple[Remedy, ...]] | None = field(default=None, compare=False)
    _find_least_limit: Callable[[], int] | None = field(default=None, compare=False)
    _notes: tuple[str, ...] = field(default=(), compare=False)  # a backend's own, which no file has
    _has_its_margin: bool = field(default=True, compare=False)  # see `has_its_margin`
    _options: tuple[str, ...] = field(default=(), compare=False)  # that the command could change

    @functools.cached_property
    def _advised(self) -> Record:
        """The record with its remedies, which take a few searches and so are found on first use."""
        if self._find_remedies is None:
            return self._record
        remedies = (
            replace(each, change=f"{each.change}: pass {each.option}")
            if each.option.partition("=")[0] in self._options
            else each
            for each in self._find_remedies()
        )
        return replace(self._record, remedies=tuple(remedies))

    @property
    def peak_bytes(self) -> int:
        """The most memory that the step allocates, on top of what is resident before it runs."""
        return self._record.peak_bytes

    @property
    def baseline_bytes(self) -> int:
        """The most memory that the step allocates without memsaver, counted like `peak_bytes`."""
        return self._record.baseline_bytes

    @property
    def overhead(self) -> float:
        """The extra time as a share of the plain time: 0.2 is 20% more."""
        return self._record.overhead

    @property
    def schedule(self) -> list[Hashable]:
        """The nodes or op names in running order. A recomputed one appears more than once."""
        return list(self._record.schedule)

    @property
    def checkpoints(self) -> list[Hashable]:
        """The nodes or op names whose outputs are kept for recomputation to start from."""
        return list(self._record.checkpoints)

    def report(self) -> str:
        """Return a report of where the memory goes, as text that a notebook shows as HTML."""
        from memsaver.report.tables import report

        return report(self._advised, self._notes)

    def plot(self, ax: Any = None) -> Any:
        """Draw memory over the step, before and after. Returns the matplotlib figure."""
        from memsaver.report.plots import plot_step

        return plot_step(self._record, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. It holds the report's advice only if that has been asked for."""
        file.save(vars(self).get("_advised", self._record), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that `save` wrote, in this or an earlier release."""
        return cls(file.load(path))

    def __repr__(self) -> str:
        return (
            f"<Plan: peak {format_bytes(self.baseline_bytes)} -> {format_bytes(self.peak_bytes)}, "
            f"{self.overhead:.0%} more time>"
        )


def budget_of(plan: Plan) -> int | None:
    """Return the budget in bytes that the plan was made for, or `None` if it had none."""
    return plan._record.budget_bytes


def has_its_margin(plan: Plan) -> bool:
    """Return whether the budget also has room for an unlucky run, which would otherwise warn."""
    return plan._has_its_margin


def is_from_older_release(plan: Plan) -> bool:
    """Return whether the plan is from a release that may have fingerprinted steps differently."""
    return plan._record.edition < EDITION


def least_limit_of(plan: Plan) -> int:
    """Return the least device memory in which the planned step runs (`Runtime.least_limit`).

    The plan must have been made in this process, not loaded from a file.
    """
    assert plan._find_least_limit
    return plan._find_least_limit()


def loop_choice_of(plan: Plan) -> LoopChoice | None:
    return plan._record.loops


def splits_of(plan: Plan) -> tuple[Split | None, ...]:
    return plan._record.splits


def remedies_of(plan: Plan) -> tuple[Remedy, ...]:
    return plan._advised.remedies or ()


def report_with_flags(plan: Plan) -> str:
    """Return the plan's report as the command prints it."""
    from memsaver.report.tables import report

    return report(plan._advised, plan._notes, for_the_command=True)


def summary_of(plan: Plan) -> Summary:
    return plan._record.summary


def place_of_peak(plan: Plan) -> str:
    return in_users_terms(plan._record.summary.peak_at)


def with_settings(plan: Plan, settings: Settings, options: Sequence[str]) -> Plan:
    """Return the plan with these settings, which its report and a mismatch error then show.

    Its advice may name these `options` of `memsaver.commands`.
    """
    summary = replace(summary_of(plan), settings=settings)
    return replace(plan, _record=replace(plan._record, summary=summary), _options=tuple(options))


def with_notes(plan: Plan, notes: Sequence[str], extra_overhead: float) -> Plan:
    """Return the plan with sentences for its report, and with time that its graph does not show."""
    record = replace(plan._record, overhead=plan.overhead + extra_overhead)
    plan = _with_each_remedy(plan, lambda r: replace(r, overhead=r.overhead + extra_overhead))
    return replace(plan, _record=record, _notes=tuple(notes))


def with_compiled_peaks(plan: Plan, peaks: CompiledPeaks) -> Plan:
    """Return the plan with the compiler's peaks in place of the predicted ones.

    The peaks of its remedies are scaled to match. If the plan compiles to no less than the plain
    step, it has no remedies.
    """
    suffix = PLAN_AS_COMPILED if peaks.plain is None else AS_COMPILED
    summary = replace(summary_of(plan), device=summary_of(plan).device + suffix)
    # A prediction allows for the compiler's waste. Beside a real figure it would flatter the plan.
    plain_bytes = peaks.plain or max([*summary.before.bytes, peaks.planned])
    record = replace(
        plan._record, peak_bytes=peaks.planned, baseline_bytes=plain_bytes, summary=summary
    )
    # Where the compiler does best alone, the predictions say nothing about what would help.
    if peaks.planned >= plain_bytes:
        return replace(plan, _record=replace(record, remedies=()), _find_remedies=None)
    share = peaks.planned / max(plan.peak_bytes, 1)
    plan = _with_each_remedy(plan, lambda r: replace(r, peak_bytes=int(share * r.peak_bytes)))
    return replace(plan, _record=record)


def _with_each_remedy(plan: Plan, changed: Callable[[Remedy], Remedy]) -> Plan:
    if (find := plan._find_remedies) is None:
        return plan
    return replace(plan, _find_remedies=lambda: tuple(map(changed, find())))
