"""Schedules the body that a backend has built for a loop over chunks, and prices the whole loop."""

from collections.abc import Collection
from dataclasses import replace

from memsaver.core.graph import Reason, Value
from memsaver.machine.costs import Cost
from memsaver.machine.step import Step
from memsaver.planning.device_schedule import DeviceSchedule
from memsaver.search.chunk_loop import Loop
from memsaver.search.loop_costs import body_graph, wide_sums_bytes
from memsaver.search.mask_costs import skipped_seconds
from memsaver.search.split import Chunking, schedule_body


def plan_body(body: Step, chunking: Chunking, totals: Collection[int] = ()) -> DeviceSchedule:
    """Return a schedule for the body of a loop over chunks, within the limits of `chunking`.

    `totals` are the body's values that update an output of the loop in place. They count as no
    bytes, and the nodes that make them are never recomputed.
    """
    graph = body.graph
    values = tuple(Value(0) if v in totals else old for v, old in enumerate(graph.values))
    updates = {
        index: replace(graph.nodes[index], overwrites=(), kept_because=Reason.RESULT)
        for index in (graph.producer[value] for value in totals)
    }
    body = replace(body, graph=replace(graph.with_nodes(updates), values=values))
    return DeviceSchedule(body, body, schedule_body(body.graph, chunking))


def cost_of_loop(loop: Loop, chunk: int, body: DeviceSchedule) -> Cost:
    """Return the time and the scratch of the loop as one op.

    The time is estimated as the search estimated it. With a different estimate, the plan could
    exceed the overhead that it was allowed.
    """
    seconds = loop.chunks(chunk) * body_graph(loop, chunk).seconds * (1 + body.overhead)
    seconds -= skipped_seconds(loop, chunk)
    return Cost(seconds, body.timeline.peak_bytes + wide_sums_bytes(loop))
