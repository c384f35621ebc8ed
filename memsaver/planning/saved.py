"""Applies a saved plan's splits and schedules to a new trace of the same program."""

from collections.abc import Sequence
from dataclasses import replace

from memsaver.core.coarsen import complete
from memsaver.core.graph import Schedule
from memsaver.core.simulator import simulate
from memsaver.core.units import format_bytes
from memsaver.machine.step import Step
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.planning.plan import Plan, budget_of, splits_of, summary_of
from memsaver.records.summarize import copies_in
from memsaver.search.split import Split, loops_of

# The predicted peak of one schedule may differ by this factor between traces and releases.
_MODEL_ERROR = 1.1


class PlanMismatch(ValueError):
    ag_pass_through = True  # or AutoGraph raises a StagingError in its place


def saved_splits(plan: Plan, steps: Sequence[Step]) -> tuple[Split | None, ...]:
    """Return the plan's splits, after checking that they apply to `steps`.

    Raises `PlanMismatch` if a step lacks a tensor that its split cuts, or splits into other loops.
    """
    splits = splits_of(plan)
    try:
        for step, split in zip(steps, splits, strict=bool(splits)):
            if split and not step.splittable:
                raise ValueError("nothing can be split")
            if split and step.splittable:
                loops_of(step.splittable(), split)
    except ValueError:
        raise _another_graph(plan) from None
    return splits


def _another_graph(plan: Plan) -> PlanMismatch:
    settings = summary_of(plan).settings
    return PlanMismatch(
        "this Plan was made for another graph: the model, the step, the shapes or the dtypes "
        'differ. Plan again, with memsaver.plan() or checkpoints="auto".'
        + (f" Or train with just what it was made for: {settings}." if settings else "")
    )


def with_saved_schedules(plan: Plan, devices: Sequence[DeviceSchedule]) -> list[DeviceSchedule]:
    parts = plan._record.parts
    if [part.fingerprint for part in parts] != [device.fingerprint() for device in devices]:
        raise _another_graph(plan)
    found = []
    for part, device in zip(parts, devices, strict=True):
        schedule = None if part.order is None else _schedule(part.order, device.step)
        found.append(replace(device, schedule=schedule, budget_bytes=budget_of(plan)))
    return found


def _schedule(order: list[int], step: Step) -> Schedule:
    landmarks, graph = list(step.landmarks), step.graph
    try:
        nodes = tuple(landmarks[index] for index in order)
        pairs = zip(nodes, copies_in(nodes), strict=True)
        schedule = complete(graph, [n for n, is_copy in pairs if is_copy or n >= graph.fixed_count])
        simulate(graph, schedule)
    except (ValueError, IndexError) as error:
        raise PlanMismatch(f"this Plan does not suit the graph: {error}. Plan again.") from None
    return schedule


def check_keeps_its_budget(plan: Plan, planned: DeviceSchedule) -> None:
    """Raise `PlanMismatch` if the saved schedule would clearly exceed its budget here.

    The same graph can take more memory with other kernels.
    """
    budget_bytes = budget_of(plan)
    if budget_bytes and planned.peak_bytes > _MODEL_ERROR * max(budget_bytes, plan.peak_bytes):
        raise PlanMismatch(
            f"this Plan was made for a budget of {format_bytes(budget_bytes)}, but here it would "
            f"take {format_bytes(planned.peak_bytes)}: the device or its kernels differ. "
            "Plan again."
        )
