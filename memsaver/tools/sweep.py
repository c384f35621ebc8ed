"""The curve of memory against time for one step."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memsaver import planning
from memsaver.core.units import format_bytes
from memsaver.planning import Plan
from memsaver.planning.request import AS_WRITTEN, Request
from memsaver.records.summary import Settings
from memsaver.report.advice import note_on_absent_device
from memsaver.report.document import Column, Paragraph, Report, Table
from memsaver.report.plots import plot_tradeoff
from memsaver.report.tables import format_saving
from memsaver.tools.announce import announce
from memsaver.tools.workload import Workload

# The range of `max_overhead` that a sweep plans for: 5% to 100% more time.
_LEAST_OVERHEAD, _MOST_OVERHEAD = 0.05, 1.0
# A plan is listed only if its peak is below this share of the previous point's peak.
_WORTH_LISTING_SHARE = 0.98


@dataclass(frozen=True)
class Point:
    """One trade-off between memory and time. `plan` is `None` for the plain step."""

    peak_bytes: int
    overhead: float
    plan: Plan | None
    measured_peak_bytes: int | None = None
    measured_seconds: float | None = None


@dataclass(frozen=True, repr=False)
class Sweep:
    """The points of a sweep: the plain step, and then plans with ever more time and less memory."""

    points: list[Point]
    resident_bytes: int
    settings: Settings
    note: str = ""  # a caveat, if the plans are for a GPU that this machine lacks

    def report(self) -> str:
        """Return the curve as a table."""
        plain = self.points[0]
        headings = [
            "Peak",
            "Saving",
            "Extra time",
            "With resident",
            "Measured peak",
            "Measured time",
        ]
        table = Table(
            "Predicted memory against time",
            [Column(""), *(Column(heading, numeric=True) for heading in headings)],
            [self._row(point, plain) for point in self.points],
        )
        if len(self.points) == 1:
            ending = "Recomputation saves nothing here. `memsaver plan` says why."
        else:
            size = format_bytes(self.points[len(self.points) // 2].peak_bytes, round_up=True)
            ending = (
                "A peak works as a budget: "
                f'memsaver.checkpoint_model(model, budget="{size.replace(" ", "")}").'
            )
        resident = f"Weights, optimizer state and inputs take {format_bytes(self.resident_bytes)}."
        opening = Paragraph(f"Planned for {self.settings}. {self.note}".rstrip())
        return Report.of([opening, table, Paragraph(f"{resident} {ending}")])

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve. Returns the matplotlib figure."""
        curves = {"predicted": [(1 + point.overhead, point.peak_bytes) for point in self.points]}
        if plain_seconds := self.points[0].measured_seconds:
            curves["measured"] = [
                ((point.measured_seconds or 0) / plain_seconds, point.measured_peak_bytes or 0)
                for point in self.points
            ]
        return plot_tradeoff(curves, f"{self.settings.model} at batch {self.settings.batch}", ax)

    def __repr__(self) -> str:
        return str(self.report())

    def _row(self, point: Point, plain: Point) -> list[str]:
        measured = ["", ""]
        if point.measured_seconds and plain.measured_seconds:
            ratio = point.measured_seconds / plain.measured_seconds
            measured = [
                format_bytes(point.measured_peak_bytes or 0),
                f"{point.measured_seconds:.3g} s ({ratio:.2f}x)",
            ]
        return [
            "planned" if point.plan else "plain",
            format_bytes(point.peak_bytes, round_up=True),
            format_saving(plain.peak_bytes, point.peak_bytes) if point.plan else "",
            f"{point.overhead:.0%}" if point.plan else "",
            format_bytes(point.peak_bytes + self.resident_bytes, round_up=True),
            *measured,
        ]


def sweep(workload: Workload, batch: int, count: int, measure: bool) -> Sweep:
    if measure:
        workload.check_can_measure()
    plain = workload.plan(batch, AS_WRITTEN)
    plans = []
    for done, overhead in enumerate(np.geomspace(_MOST_OVERHEAD, _LEAST_OVERHEAD, count)[::-1]):
        announce(f"Planning for up to {overhead:.0%} more time ({done + 1} of {count})")
        plans.append(workload.plan(batch, Request(max_overhead=float(overhead))))
    points = [Point(plain.baseline_bytes, 0.0, None)]
    for plan in sorted(plans, key=lambda plan: (plan.overhead, plan.peak_bytes)):
        if plan.peak_bytes < _WORTH_LISTING_SHARE * points[-1].peak_bytes:
            points.append(Point(plan.peak_bytes, plan.overhead, plan))
    for index, point in enumerate(points if measure else ()):
        announce(f"Measuring ({index + 1} of {len(points)})")
        found = workload.measure(batch, point.plan)
        points[index] = replace(
            point, measured_peak_bytes=found.peak_bytes, measured_seconds=found.seconds
        )
    summary = planning.summary_of(plain)
    note = note_on_absent_device(summary)
    return Sweep(points, summary.resident_bytes, workload.settings(batch), note)
