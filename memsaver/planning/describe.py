"""Builds a `Plan` from schedules, and the log line, the warning and the error about one."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

from memsaver.core.coarsen import small_bytes
from memsaver.core.errors import BudgetError, NothingSavedWarning, over_budget
from memsaver.core.graph import Reason
from memsaver.core.units import format_bytes
from memsaver.planning.backend import UNCHANGED, Transformations
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.plan import Plan, place_of_peak
from memsaver.planning.request import AS_WRITTEN, Request
from memsaver.planning.what_if import WhatIf
from memsaver.records.record import Part, Record
from memsaver.records.summarize import copies_in, summarize
from memsaver.records.summary import Summary
from memsaver.report.advice import ON_ANOTHER_MACHINE, advice, main_cause, why_whole

logger = logging.getLogger("memsaver")


# memsaver warns that it saved nothing if the plain peak exceeds the step's results by at least this
# many bytes, and the planned peak is still above this share of the plain one.
_WORTH_SAVING_BYTES = 256 * 2**10
NOTHING_SAVED_SHARE = 0.9


def make_plan(
    devices: Sequence[DeviceSchedule],
    plain: Sequence[DeviceSchedule],
    transformations: Transformations,
    request: Request,
) -> Plan:
    """Return the `Plan` that describes these schedules."""
    highest = max(devices, key=lambda planned: planned.peak_bytes)
    record = Record(
        peak_bytes=highest.peak_bytes,
        baseline_bytes=max(planned.peak_bytes for planned in plain),
        budget_bytes=highest.budget_bytes,
        overhead=highest.overhead,
        schedule=[p.step.names[n] for p in devices for n in p.schedule or p.step.graph.plain],
        checkpoints=[p.step.names[node] for p in devices for node in _checkpoints(p)],
        parts=[_part(planned) for planned in devices],
        loops=transformations.loops,
        summary=_summary(highest),
        splits=transformations.splits,
    )
    # The plan outlives the user's model, so it keeps the core graph and not the step.
    step, remedies = highest.step, None
    graph = replace(step.graph)  # a copy, without the cached timelines of every attempt
    if what_if := WhatIf.of(highest, graph, request):
        reasons = {kept.reason for kept in record.summary.kept}
        remedies = functools.partial(what_if.remedies, reasons)
    run = replace(highest.run, graph=graph)
    return Plan(
        record, remedies, functools.partial(step.runtime.least_limit, run, step.resident_bytes)
    )


def announce(plan: Plan, devices: Sequence[DeviceSchedule]) -> None:
    """Log a plan that is put to use, and warn if it saves nothing."""
    logger.info(
        "peak %s -> %s, %.0f%% more time",
        format_bytes(plan.baseline_bytes),
        format_bytes(plan.peak_bytes),
        100 * plan.overhead,
    )
    has_backward_pass = any(
        planned.original.inner_steps or any(node.backward for node in planned.step.graph.nodes)
        for planned in devices
    )
    is_saving = any(planned.step.has_checkpointed_loops for planned in devices)
    if not is_saving and (message := _why_nothing_is_saved(plan, has_backward_pass)):
        warnings.warn(message, NothingSavedWarning, stacklevel=2)


def _why_nothing_is_saved(plan: Plan, has_backward_pass: bool) -> str | None:
    """Return the text of a `NothingSavedWarning`, or `None` if no warning is due.

    One is due if the plan has no budget and its peak is close to the plain one, although the plain
    step holds enough besides its results to be worth saving.
    """
    record, summary = plan._record, plan._record.summary
    if (
        record.budget_bytes is not None
        or record.peak_bytes <= NOTHING_SAVED_SHARE * record.baseline_bytes
        or record.baseline_bytes - summary.results_bytes < _WORTH_SAVING_BYTES
    ):
        return None
    peak = format_bytes(record.peak_bytes)
    opening = f"memsaver saved nothing: the peak stays at about {peak}, because"
    if not has_backward_pass:
        return f"{opening} the step takes no gradient that it can see. Take the gradient inside it."
    return f"{opening} {main_cause(plan._advised)}. {advice(plan._advised)}"


def budget_error(
    planned: DeviceSchedule,
    plain: Sequence[DeviceSchedule],
    needed_bytes: int,
    max_overhead: float | None,
    by_compiler: bool,
) -> BudgetError:
    plan = make_plan([planned], plain, UNCHANGED, AS_WRITTEN)
    record, summary = plan._record, plan._record.summary
    callers = {str(planned.original.names[node]) for node in planned.original.inner_steps}
    cause = f"{'inside' if summary.peak_at.name in callers else 'at'} {place_of_peak(plan)}"
    if by_compiler:
        cause += f", as {planned.step.runtime.compiler} compiles it"
    if summary.resident_bytes:
        total = format_bytes(needed_bytes + summary.resident_bytes)
        cause += f". With the weights and whatever else is resident, that is {total}"
    if summary.kept and 2 * summary.kept[0].bytes > record.peak_bytes:
        cause += f". It is so high because {main_cause(record)}"
    if summary.stays_whole:
        cause += f". {why_whole(summary.stays_whole)}"
    if not by_compiler and needed_bytes < planned.most_bytes:
        roomy = format_bytes(planned.most_bytes, round_up=True)
        cause += f". A run may take a little more, which a budget of {roomy} leaves room for"
    terms = "" if max_overhead is None else f" and {max_overhead:.0%} more time"
    smaller = "a smaller batch" if planned.original.per_example() else "smaller inputs"
    sizes = planned.budget_bytes or 0, needed_bytes, record.baseline_bytes
    return over_budget(*sizes, cause=cause, terms=terms, smaller=smaller)


def _summary(planned: DeviceSchedule) -> Summary:
    step = planned.step
    summary = summarize(planned.original, planned.split, step, planned.schedule, planned.timeline)
    if step.is_device_here:
        return summary
    return replace(summary, device=step.device + ON_ANOTHER_MACHINE)


def _part(planned: DeviceSchedule) -> Part:
    number = {node: index for index, node in enumerate(planned.step.landmarks)}
    order = planned.schedule and [number[node] for node in planned.schedule if node in number]
    return Part(planned.fingerprint(), None if order is None else list(order))


def _checkpoints(planned: DeviceSchedule) -> list[int]:
    """Return the nodes that a plan lists as its checkpoints.

    They are the nodes that the user chose, and those whose large outputs a recomputed node reads. A
    node that is itself recomputed is left out.
    """
    graph, schedule = planned.step.graph, planned.schedule or ()
    small = small_bytes(graph, planned.plain.peak_bytes)
    found = {i for i, node in enumerate(graph.nodes) if node.kept_because is Reason.REQUESTED}
    repeated = {
        node for node, is_copy in zip(schedule, copies_in(schedule), strict=True) if is_copy
    }
    buffers = (graph.buffer[value] for node in repeated for value in graph.nodes[node].inputs)
    found |= {graph.producer[buffer] for buffer in buffers if graph.values[buffer].bytes > small}
    return sorted(found - repeated)
