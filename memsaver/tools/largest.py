"""Finds the largest batch, sequence or image that fits in a memory, with and without memsaver."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from memsaver import planning
from memsaver.core.errors import BudgetError
from memsaver.core.units import format_bytes
from memsaver.planning import Plan
from memsaver.planning.request import AS_WRITTEN, Request
from memsaver.records.summary import Settings
from memsaver.report.advice import note_on_absent_device
from memsaver.report.document import Column, Paragraph, Report, Table
from memsaver.tools.announce import announce
from memsaver.tools.dimensions import BATCH, LENGTH, SIDE, Dimension
from memsaver.tools.step_workload import StepWorkload
from memsaver.tools.workload import Workload

_MOST_SIZE = 2**31 - 1
# The share of memory to leave free. At tight budgets a measured peak can pass the predicted one.
_SPARE_SHARE = 0.05
_INTERPOLATIONS = 6  # interpolated guesses before the search falls back on bisection
_PLANNER_NOISE = 0.02  # two searches for nearly the same graph differ by about this share

At = Callable[[int], tuple[Workload, int]]
"""Returns the workload and the batch size to plan, for a size of the dimension that is varied."""


@dataclass(frozen=True, repr=False)
class Largest:
    """The largest size that fits with memsaver, and the largest that fits without it.

    A total counts the step's peak, the weights, the optimizer state and the batch itself.
    """

    size: int
    total_bytes: int
    budget_bytes: int  # the budget to train with at that size
    plan: Plan
    plain_size: int  # 0 if not even the smallest fits
    plain_total_bytes: int  # at `plain_size`, or at the smallest size if that is 0
    memory_bytes: int
    settings: Settings
    note: str  # a caveat, if the plan is for a GPU that this machine lacks
    _dimension: Dimension
    _paragraphs: tuple[str, ...]

    def report(self) -> str:
        """Return a table of the two sizes, and how to train with the larger."""
        overhead = f"{self.plan.overhead:.0%}"
        rows = [
            ["plain", str(self.plain_size or "none"), format_bytes(self.plain_total_bytes), ""],
            ["memsaver", str(self.size), format_bytes(self.total_bytes), overhead],
        ]
        headings = (self._dimension.name.capitalize(), "Total", "Extra time")
        table = Table(
            f"{self._dimension.title} predicted to fit in {format_bytes(self.memory_bytes)}",
            [Column(""), *(Column(heading, numeric=True) for heading in headings)],
            rows,
        )
        opening = Paragraph(f"Planned for {self.settings}. {self.note}".rstrip())
        return Report.of([opening, table, *map(Paragraph, self._paragraphs)])

    def __repr__(self) -> str:
        return str(self.report())


@dataclass(frozen=True, repr=False)
class LargestBatch(Largest):
    batch: int
    plain_batch: int


def largest_batch(workload: Workload, memory_bytes: int, max_overhead: float) -> LargestBatch:
    if workload.fixed_batch:
        raise ValueError(
            f"{workload.name!r} fixes its batch size at {workload.fixed_batch}: "
            "it has a stateful layer"
        )
    found = largest(lambda batch: (workload, batch), BATCH, memory_bytes, max_overhead)
    return LargestBatch(**vars(found), batch=found.size, plain_batch=found.plain_size)


def largest(at: At, dimension: Dimension, memory_bytes: int, max_overhead: float) -> Largest:
    return _Search(at, dimension, memory_bytes, max_overhead).run()


class _Search:
    """Sizes count the dimension's units here."""

    def __init__(
        self, at: At, dimension: Dimension, memory_bytes: int, max_overhead: float
    ) -> None:
        self.dimension, self.memory_bytes, self.max_overhead = dimension, memory_bytes, max_overhead
        self.at = functools.lru_cache(1)(lambda units: at(units * dimension.unit))
        self.first = dimension.first // dimension.unit
        workload = self.at(self.first)[0]
        self.usable_bytes = _usable(memory_bytes, workload)
        self.spare = _spare(memory_bytes, workload)
        self.plain_totals: dict[int, int] = {}
        self.holes: dict[int, int] = {}  # for each size, the bytes lost to fragmentation
        self.refusals: dict[int, str] = {}  # why the model does not take a size

    def run(self) -> Largest:
        dimension = self.dimension
        plain = self._within(self._plain_total, self.first, 0, _MOST_SIZE)
        most = min(
            dimension.most_gain * max(plain, 1), min(self.refusals, default=_MOST_SIZE + 1) - 1
        )
        first = min(4, dimension.most_growth) * plain or 1
        units = self._within(self._planned_total, first, _PLANNER_NOISE, most)
        hole_bytes = max(self.holes[units], 0) if units > plain else 0
        plan, units = self._confirm(max(units, plain, 1), plain, hole_bytes)
        if plain > units:
            plain, self.plain_totals[units] = units, plan.baseline_bytes + _resident(plan)
        budget_bytes = planning.budget_of(plan) or 0
        workload, batch = self.at(units)
        how = _how_to_train(workload, dimension, units * dimension.unit, batch, budget_bytes)
        if refusal := self.refusals.get(units + 1):
            how += f" The model itself takes no more: {refusal}"
        elif units <= plain:
            how = f"memsaver allows no larger {dimension.name} here. `memsaver plan` says why."
        elif units >= (1 - _PLANNER_NOISE) * most and not self.refusals:
            how += f" The search stops there, and a larger {dimension.name} may fit."
        totals = "Totals count the step, the weights, the optimizer state and the batch"
        return Largest(
            size=units * dimension.unit,
            total_bytes=plan.peak_bytes + _resident(plan),
            budget_bytes=budget_bytes,
            plan=plan,
            plain_size=plain * dimension.unit,
            plain_total_bytes=self.plain_totals[plain or 1],
            memory_bytes=self.memory_bytes,
            settings=workload.settings(batch),
            note=note_on_absent_device(planning.summary_of(plan)),
            _dimension=dimension,
            _paragraphs=(how, f"{totals}, and leave {self.spare}."),
        )

    def _within(self, total: Callable[[int], int], first: int, tolerance: float, most: int) -> int:
        def if_taken(units: int) -> int:
            try:
                return total(units)
            except ValueError as error:
                # A model that has taken a smaller size has a limit, such as its table of positions.
                if self.dimension is BATCH or units <= min(self.plain_totals, default=units):
                    raise
                self.refusals[units] = f"{str(error).rstrip('.')}."
                return 2 * self.usable_bytes + 1

        growth = self.dimension.most_growth
        return largest_within(if_taken, self.usable_bytes, first, tolerance, most, growth)

    def _estimate(self, units: int, request: Request) -> Plan:
        workload, batch = self.at(units)
        return (workload.estimate if self.dimension is BATCH else workload.plan)(batch, request)

    def _plain_total(self, units: int) -> int:
        plan = self._estimate(units, AS_WRITTEN)
        self.plain_totals[units] = plan.baseline_bytes + _resident(plan)
        return self.plain_totals[units]

    def _planned_total(self, units: int) -> int:
        announce(f"Trying {self.dimension.name} {units * self.dimension.unit} with memsaver")
        plan = self._estimate(units, Request(max_overhead=self.max_overhead))
        limit_bytes = planning.least_limit_of(plan)
        self.holes[units] = limit_bytes - plan.peak_bytes - _resident(plan)
        return limit_bytes

    def _confirm(self, units: int, plain: int, hole_bytes: int) -> tuple[Plan, int]:
        """Plan the exact step that training will run, and return the plan and its size.

        The search used estimates, so the size is lowered until the plan fits with its margin:
        without that, a run could warn or take longer. Raises `BudgetError` if no size fits.
        """
        cut = _PLANNER_NOISE
        while True:
            workload, batch = self.at(units)
            resident_bytes = _resident(workload.plan(batch, AS_WRITTEN))
            budget_bytes = max(self.usable_bytes - hole_bytes * (units > plain) - resident_bytes, 1)
            try:
                request = Request(budget=budget_bytes, max_overhead=self.max_overhead)
                plan = workload.plan(batch, request)
                if units <= max(plain, 1) or planning.has_its_margin(plan):
                    return plan, units
            except BudgetError as error:
                needed_bytes = error.lowest_peak_bytes + resident_bytes
                if units == 1:
                    raise BudgetError(
                        f"not even {self.dimension.least} fits in "
                        f"{format_bytes(self.memory_bytes)} with {self.spare}: it needs "
                        f"{format_bytes(needed_bytes, round_up=True)}, of which weights, optimizer "
                        f"state and inputs take {format_bytes(resident_bytes)}.",
                        budget_bytes,
                        error.lowest_peak_bytes,
                        error.baseline_bytes,
                    ) from None
                cut = max(cut, 1 - (budget_bytes + resident_bytes) / needed_bytes)
            least = max(plain, 1) if units > plain else 1
            units, cut = max(int(units * (1 - cut)), least), min(2 * cut, 0.5)


def _how_to_train(
    workload: Workload, dimension: Dimension, size: int, batch: int, budget_bytes: int
) -> str:
    budget = f"budget={budget_bytes:_}"
    call = f"Call memsaver.checkpoint_model(model, {budget})"
    if isinstance(workload, StepWorkload):
        call = f"Pass {budget} where memsaver wraps the step"
    inputs = {LENGTH: f" and a length of {size}", SIDE: f" and images of {size} x {size}"}
    return f"{call}, and train with batch_size={batch}{inputs.get(dimension, '')}."


def largest_within(
    total_bytes: Callable[[int], int],
    memory_bytes: int,
    first: int,
    tolerance: float = 0.0,
    most: int = _MOST_SIZE,
    most_growth: int = BATCH.most_growth,
) -> int:
    """Return the largest size whose total fits, or one within `tolerance` of it; 0 if none fits.

    The total is nearly linear in the size, so each guess follows the line through the last
    two, and a few tries are enough.
    """
    fits, fails = 0, most + 1
    tried = [(0, 0)]
    size = min(first, most)
    while True:
        total = total_bytes(size)
        fits, fails = (size, fails) if total <= memory_bytes else (fits, size)
        if fails - fits <= max(1, tolerance * fits):
            return fits
        if tolerance and (1 - tolerance) * memory_bytes <= total <= memory_bytes:
            return fits
        slope = (total - tried[-1][1]) / (size - tried[-1][0])
        tried.append((size, total))
        if slope > 0 and len(tried) <= _INTERPOLATIONS:
            guess = size + int(((1 - tolerance / 2) * memory_bytes - total) // slope)
        else:
            guess = most if fails > most else (fits + fails) // 2
        size = min(max(guess, fits + 1), fails - 1, most_growth * size)


def _usable(memory_bytes: int, workload: Workload) -> int:
    return max(int((1 - _SPARE_SHARE) * (memory_bytes - _withheld(memory_bytes, workload))), 0)


def _withheld(memory_bytes: int, workload: Workload) -> int:
    return workload.withheld_bytes(memory_bytes) if workload.device.startswith("GPU") else 0


def _spare(memory_bytes: int, workload: Workload) -> str:
    text = f"{_SPARE_SHARE:.0%} to spare"
    if withheld_bytes := _withheld(memory_bytes, workload):
        framework = workload.framework.title
        text += f", and the {format_bytes(withheld_bytes)} that {framework} may withhold of a card"
    return text


def _resident(plan: Plan) -> int:
    return planning.summary_of(plan).resident_bytes
