"""Collects the facts that a report shows about one device's schedule."""

from collections import Counter, defaultdict

import numpy as np

from memsaver.core.graph import Graph, Schedule
from memsaver.core.loops import LoopChoice
from memsaver.core.simulator import Timeline, lower_bound_bytes
from memsaver.machine.step import Step
from memsaver.machine.weights import values_of_weights
from memsaver.records import chunks
from memsaver.records.holders import LISTED, Holders, largest_output
from memsaver.records.summary import Curve, Made, Recomputed, Summary, Whole, name_and_line
from memsaver.search.loop_spacing import lay_out
from memsaver.search.split import LEAST_TENSOR_BYTES, Split
from memsaver.search.stoppers import what_stopped

_NEARLY_ALL = 1.1  # a peak within this factor of the results is theirs
_CURVE_POINTS = 600  # the time slices of a `Curve`


def summarize(
    original: Step, split: Split | None, step: Step, schedule: Schedule | None, planned: Timeline
) -> Summary:
    """`step` is `original` after its transformations. With no schedule, it runs in plain order."""
    graph, plain, given = step.graph, original.plain_timeline(), original.given()
    results_bytes = sum(graph.values[b].bytes for b in {graph.buffer[v] for v in graph.results})
    # Where the results set the peak, nothing has stopped a split: none was of use.
    is_above_its_results = planned.peak_bytes > _NEARLY_ALL * results_bytes
    stays_whole = (
        _stays_whole(original, split, planned.peak_bytes)
        if schedule and is_above_its_results
        else None
    )
    schedule = schedule or graph.plain
    loops = chunks.describe_loops(original, split)
    numbers = chunks.by_node(step, chunks.loops_in(original, split))
    rows = {node: loops[number] for node, number in numbers.items()}
    before = Holders(original, original.graph.plain, plain, given.weights, {})
    after = Holders(step, schedule, planned, given.weights, rows)
    copies = [node for node, is_copy in zip(schedule, copies_in(schedule), strict=True) if is_copy]
    return Summary(
        device=step.device,
        resident_bytes=step.resident_bytes,
        results_bytes=results_bytes,
        lower_bound_bytes=lower_bound_bytes(graph),
        peak_at=after.at_the_peak(),
        held_before=before.held(),
        held_after=after.held(),
        made_by=_made_by(original, before.alive),
        recomputed=_recomputed(step, copies),
        kept=after.kept(),
        before=_curve(original.graph, original.graph.plain, plain, original.graph),
        after=_curve(graph, schedule, planned, original.graph),
        chunked=tuple(loops),
        stays_whole=stays_whole,
        inputs=tuple(str(kind) for kind in given.batch if kind.shape),
        loops_can_shrink=any(
            lay_out([loop.sizes for loop in original.loops], LoopChoice(None, only_marked=False))
        ),
    )


def copies_in(schedule: Schedule) -> list[bool]:
    """Return for each position whether it is a recomputation: whether its node has run before."""
    first: dict[int, int] = {}
    return [first.setdefault(node, at) != at for at, node in enumerate(schedule)]


def _stays_whole(step: Step, split: Split | None, peak_bytes: int) -> Whole | None:
    if not step.splittable:
        return None
    splittable = step.splittable()
    shapes = {
        value: shape
        for value, shape in enumerate(splittable.shapes)
        if splittable.whole_bytes(value) >= LEAST_TENSOR_BYTES
    }
    copies, gradients = values_of_weights(splittable.graph, shapes, step.given().weights)
    if not (found := what_stopped(splittable, split, peak_bytes, {*copies, *gradients})):
        return None
    node = splittable.origin(found.node)
    layer, source = name_and_line(step, node, with_op=True)
    return Whole(
        name=str(step.names[node]),
        kind=step.kinds[node] if step.kinds else "op",
        source=source,
        bytes=found.bytes,
        layer=layer,
        tensor=str(chunks.type_in(step, splittable, found.value)),
        axis=found.axis,
        is_chunked=found.is_chunked,
    )


def _made_by(step: Step, alive: list[int]) -> list[Made]:
    totals: Counter[str] = Counter()
    for value in alive if step.kinds else ():
        totals[step.kinds[step.graph.producer[value]]] += step.graph.values[value].bytes
    return [Made(kind, size) for kind, size in totals.most_common(LISTED)]


def _recomputed(step: Step, copies: list[int]) -> list[Recomputed]:
    graph = step.graph
    groups = defaultdict(list)
    for node in copies:
        if graph.output_bytes[node]:
            groups[step.kinds[node] if step.kinds else "node"].append(node)
    found = []
    for kind, own in groups.items():
        largest = max(own, key=graph.output_bytes.__getitem__)
        place, size = step.locate(largest), sum(graph.output_bytes[node] for node in own)
        overhead = sum(graph.nodes[node].seconds for node in own) / (graph.seconds or 1.0)
        where = place.layer or place.function, place.source, largest_output(step, largest)
        found.append(Recomputed(kind, len(own), size, overhead, *where))
    return sorted(found, key=lambda row: -row.overhead)


def _curve(graph: Graph, schedule: Schedule, timeline: Timeline, plain: Graph) -> Curve:
    if not schedule:
        return Curve(1.0, [], [])
    seconds = np.array([graph.nodes[node].seconds if graph.seconds else 1.0 for node in schedule])
    ends = np.cumsum(seconds)
    edges = np.linspace(0, ends[-1], _CURVE_POINTS + 1)
    firsts = np.minimum(np.searchsorted(ends, edges[:-1]), len(schedule) - 1)
    lasts = np.append(firsts[1:], len(schedule) - 1)
    middles = np.searchsorted(ends, (edges[:-1] + edges[1:]) / 2)
    is_copy = copies_in(schedule)
    return Curve(
        end=float(ends[-1] / (plain.seconds or len(plain.nodes))),
        bytes=[
            int(timeline.held_bytes[a : b + 1].max()) for a, b in zip(firsts, lasts, strict=True)
        ],
        recomputing=[is_copy[middle] for middle in middles],
    )
