"""Finding the largest batch that fits in a given memory, with and without memsaver."""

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
from memsaver.tools.workload import Workload

# The batch size at which the search starts without memsaver, and the largest that it ever tries.
_FIRST_BATCH, _MOST_BATCH = 32, 2**31 - 1
# The search stops at this multiple of the largest plain batch. A batch that runs in chunks is
# bounded only by the size of its data, and the input pipeline holds more of that than a plan sees.
_MOST_GAIN = 64
# The share of memory to leave free. At tight budgets a measured peak can pass the predicted one.
_SPARE_SHARE = 0.05
# The most that one guess may be, as a multiple of the last. It matters where the peak barely grows
# with the batch.
_MOST_GROWTH = 64
_INTERPOLATIONS = 6  # interpolated guesses before the search falls back on bisection
_PLANNER_NOISE = 0.02  # two searches for nearly the same graph differ by about this share


@dataclass(frozen=True, repr=False)
class MaxBatch:
    """The largest batch that fits with memsaver, and the largest that fits without it.

    A total counts the step's peak, the weights, the optimizer state and the batch itself.
    """

    batch: int
    total_bytes: int
    budget_bytes: int  # the budget to pass to `checkpoint_model` at that batch size
    plan: Plan
    plain_batch: int  # 0 if not even one example fits
    plain_total_bytes: int  # at `plain_batch`, or at a batch of one if that is 0
    memory_bytes: int
    settings: Settings
    note: str = ""  # a caveat, if the plan is for a GPU that this machine lacks
    _left_free: str = ""  # says what the totals leave of the memory

    def report(self) -> str:
        """Return a table of the two batch sizes, and how to train with the larger."""
        rows = [
            ["plain", str(self.plain_batch or "none"), format_bytes(self.plain_total_bytes), ""],
            [
                "memsaver",
                str(self.batch),
                format_bytes(self.total_bytes),
                f"{self.plan.overhead:.0%}",
            ],
        ]
        headings = ("Batch", "Total", "Extra time")
        if self.batch > self.plain_batch:
            how = (
                f"Call memsaver.checkpoint_model(model, budget={self.budget_bytes:_}), "
                f"and fit with batch_size={self.batch}."
            )
            if self.batch >= (1 - _PLANNER_NOISE) * _most_batch(self.plain_batch):
                how += " The search stops there, and a larger batch may fit."
        else:
            how = "Recomputation allows no larger batch here. `memsaver plan` says why."
        return Report.of(
            [
                Paragraph(f"Planned for {self.settings}. {self.note}".rstrip()),
                Table(
                    f"Largest batch predicted to fit in {format_bytes(self.memory_bytes)}",
                    [Column(""), *(Column(heading, numeric=True) for heading in headings)],
                    rows,
                ),
                Paragraph(how),
                Paragraph(
                    "Totals count the step, the weights, the optimizer state and the batch, and "
                    f"leave {self._left_free}."
                ),
            ]
        )

    def __repr__(self) -> str:
        return str(self.report())


def max_batch(workload: Workload, memory_bytes: int, max_overhead: float) -> MaxBatch:
    if workload.fixed_batch:
        raise ValueError(
            f"{workload.name!r} fixes its batch size at {workload.fixed_batch}: "
            "it has a stateful layer"
        )
    usable_bytes = _usable(memory_bytes, workload)
    plain_totals: dict[int, int] = {}
    holes: dict[int, int] = {}  # for each batch size, the bytes lost to fragmentation

    def plain_total(batch: int) -> int:
        plan = workload.estimate(batch, AS_WRITTEN)
        plain_totals[batch] = plan.baseline_bytes + _resident(plan)
        return plain_totals[batch]

    def planned_total(batch: int) -> int:
        announce(f"Trying batch {batch} with memsaver")
        plan = workload.estimate(batch, Request(max_overhead=max_overhead))
        limit_bytes = planning.least_limit_of(plan)
        holes[batch] = limit_bytes - plan.peak_bytes - _resident(plan)
        return limit_bytes

    plain_batch = largest_within(plain_total, usable_bytes, _FIRST_BATCH)
    batch = largest_within(
        planned_total, usable_bytes, 4 * plain_batch or 1, _PLANNER_NOISE, _most_batch(plain_batch)
    )
    hole_bytes = max(holes[batch], 0) if batch > plain_batch else 0
    batch = max(batch, plain_batch, 1)
    plan, batch = _confirm(workload, batch, memory_bytes, hole_bytes, max_overhead)
    if plain_batch > batch:
        plain_batch, plain_totals[batch] = batch, plan.baseline_bytes + _resident(plan)
    return MaxBatch(
        batch=batch,
        total_bytes=plan.peak_bytes + _resident(plan),
        budget_bytes=usable_bytes - hole_bytes - _resident(plan),
        plan=plan,
        plain_batch=plain_batch,
        plain_total_bytes=plain_totals[plain_batch or 1],
        memory_bytes=memory_bytes,
        settings=workload.settings(batch),
        note=note_on_absent_device(planning.summary_of(plan)),
        _left_free=_spare(memory_bytes, workload),
    )


def largest_within(
    total_bytes: Callable[[int], int],
    memory_bytes: int,
    first: int,
    tolerance: float = 0.0,
    most: int = _MOST_BATCH,
) -> int:
    """Return the largest batch whose total fits, or one within `tolerance` of it; 0 if none fits.

    The total is nearly linear in the batch size, so each guess follows the line through the last
    two, and a few tries are enough.
    """
    fits, fails = 0, most + 1
    tried = [(0, 0)]
    batch = min(first, most)
    while True:
        total = total_bytes(batch)
        fits, fails = (batch, fails) if total <= memory_bytes else (fits, batch)
        if fails - fits <= max(1, tolerance * fits):
            return fits
        if tolerance and (1 - tolerance) * memory_bytes <= total <= memory_bytes:
            return fits
        slope = (total - tried[-1][1]) / (batch - tried[-1][0])
        tried.append((batch, total))
        if slope > 0 and len(tried) <= _INTERPOLATIONS:
            guess = batch + int(((1 - tolerance / 2) * memory_bytes - total) // slope)
        else:
            guess = most if fails > most else (fits + fails) // 2
        batch = min(max(guess, fits + 1), fails - 1, _MOST_GROWTH * batch)


def _most_batch(plain_batch: int) -> int:
    return min(_MOST_GAIN * max(plain_batch, 1), _MOST_BATCH)


def _confirm(
    workload: Workload, batch: int, memory_bytes: int, hole_bytes: int, max_overhead: float
) -> tuple[Plan, int]:
    """Plan the exact step that `fit` will run, and return the plan and its batch size.

    The search used estimates, so the batch is lowered until the plan fits. Raises `BudgetError` if
    not even a batch of 1 does.
    """
    while True:
        resident_bytes = _resident(workload.plan(batch, AS_WRITTEN))
        budget_bytes = max(_usable(memory_bytes, workload) - hole_bytes - resident_bytes, 1)
        try:
            request = Request(budget=budget_bytes, max_overhead=max_overhead)
            return workload.plan(batch, request), batch
        except BudgetError as error:
            if batch == 1:
                needed = format_bytes(error.lowest_peak_bytes + resident_bytes, round_up=True)
                raise BudgetError(
                    f"not even a batch of 1 fits in {format_bytes(memory_bytes)} with "
                    f"{_spare(memory_bytes, workload)}: it needs {needed}, of which "
                    f"weights, optimizer state and inputs take {format_bytes(resident_bytes)}.",
                    budget_bytes,
                    error.lowest_peak_bytes,
                    error.baseline_bytes,
                ) from None
            share = min(budget_bytes / error.lowest_peak_bytes, 1 - _PLANNER_NOISE)
            batch = max(int(batch * share), 1)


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
