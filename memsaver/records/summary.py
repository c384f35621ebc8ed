"""The facts about a schedule that a report shows, as plain data that a saved plan holds too."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from memsaver.core.graph import Graph, Reason, Schedule
from memsaver.core.simulator import Timeline, lower_bound_bytes
from memsaver.machine.step import Place, Step
from memsaver.records.layer_names import name_for_all, unnumbered
from memsaver.search.splitting import Split, loops_of, what_stopped

_NEARLY_ALL = 1.1  # a peak within this factor of the results is theirs
_LISTED = 8  # the most rows in a list of what is held at the peak
_CURVE_POINTS = 600  # the time slices of a `Curve`
_ORDINARY = (None, Reason.INPUT, Reason.RESULT, Reason.CHUNKED)  # these get no `Kept` row
_WIDE_LOOP = "a loop over most of the step"


@dataclass(frozen=True)
class Held:
    """The tensors that one layer and source line hold at the peak.

    A `count` of 0 stands for the scratch memory of the op that runs at the peak.
    """

    name: str  # of the op that made the largest tensor
    layer: str
    source: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Recomputed:
    """The extra runs of one type of op."""

    kind: str
    runs: int
    bytes: int
    overhead: float


@dataclass(frozen=True)
class Kept:
    """The tensors held at the peak that could not be recomputed, all for the same reason."""

    reason: Reason
    name: str  # of the op that made the largest tensor
    source: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Chunked:
    """A loop over chunks, named after its op with the largest output.

    `bytes` is the size of that output without splitting.
    """

    name: str
    layer: str
    source: str
    ops: int
    chunks: int
    bytes: int


@dataclass(frozen=True)
class Whole:
    """An op that memsaver cannot split, and the largest tensor that stays whole because of it."""

    name: str
    kind: str
    source: str
    bytes: int


@dataclass(frozen=True)
class Remedy:
    """A change that the user could make to lower the peak, and the predicted peak and overhead."""

    change: str
    peak_bytes: int
    overhead: float


@dataclass(frozen=True)
class Curve:
    """Memory over the step, in slices of equal time. The plain step ends at time 1."""

    end: float
    bytes: list[int]  # the peak within each slice
    recomputing: list[bool]


@dataclass(frozen=True)
class Made:
    """The bytes that the outputs of one type of op hold at the plain peak."""

    kind: str
    bytes: int


@dataclass(frozen=True)
class Settings:
    """The training set-up that the `memsaver` command planned for, defaults included."""

    model: str
    batch: int
    inputs: str
    targets: str
    loss: str
    optimizer: str
    metrics: str
    precision: str
    xla: bool | None  # `None` for a model that is not of Keras
    device: str

    def __str__(self) -> str:
        return (
            f"{self.model} at batch {self.batch} on {self.device}, with inputs {self.inputs}, "
            f"targets {self.targets}, loss {self.loss}, optimizer {self.optimizer}, "
            f"metrics {self.metrics}, precision {self.precision}"
        ) + ("" if self.xla is None else f", jit_compile={self.xla}")


@dataclass(frozen=True)
class Summary:
    device: str
    resident_bytes: int
    results_bytes: int  # the gradients, or whatever else the step returns
    lower_bound_bytes: int
    peak_at: Held  # the op that runs at the peak, with what it allocates
    held_before: list[Held]
    held_after: list[Held]
    made_by: list[Made]
    recomputed: list[Recomputed]
    kept: list[Kept]
    before: Curve
    after: Curve
    settings: Settings | None = None
    chunked: tuple[Chunked, ...] = ()
    stays_whole: Whole | None = None


def summarize(
    original: Step, split: Split | None, step: Step, schedule: Schedule | None, planned: Timeline
) -> Summary:
    """Collect the facts that a report shows about one device's schedule.

    `step` is `original` after its transformations. With no schedule, it runs in its plain order.
    """
    graph, plain = step.graph, original.plain_timeline()
    results_bytes = sum(graph.values[b].bytes for b in {graph.buffer[v] for v in graph.results})
    # Where the results set the peak, nothing has stopped a split: none was of use.
    is_above_its_results = schedule and planned.peak_bytes > _NEARLY_ALL * results_bytes
    stays_whole = (
        _stays_whole(original, split, planned.peak_bytes) if is_above_its_results else None
    )
    schedule = schedule or graph.plain
    is_copy = copies_in(schedule)
    peak_at = Held("", "", "", 0, 0)
    if schedule:
        node = schedule[planned.peak_position]
        allocated = graph.output_bytes[node] + graph.nodes[node].scratch_bytes
        place = _place_of_work(step, node)
        peak_at = Held(str(step.names[node]), place.layer, place.source, 1, allocated)
    return Summary(
        device=step.device,
        resident_bytes=step.resident_bytes,
        results_bytes=results_bytes,
        lower_bound_bytes=lower_bound_bytes(graph),
        peak_at=peak_at,
        held_before=_held(original, original.graph.plain, plain),
        held_after=_held(step, schedule, planned),
        made_by=_made_by(original, plain),
        recomputed=_recomputed(
            step, [n for n, copy in zip(schedule, is_copy, strict=True) if copy]
        ),
        kept=_kept(step, schedule, planned),
        before=_curve(original.graph, original.graph.plain, plain, original.graph),
        after=_curve(graph, schedule, planned, original.graph),
        chunked=tuple(_chunked(original, split)),
        stays_whole=stays_whole,
    )


def _chunked(step: Step, split: Split | None) -> Iterator[Chunked]:
    if split and step.splittable:
        splittable = step.splittable()
        sizes = splittable.graph.output_bytes
        for loop, chunking in zip(loops_of(splittable, split).loops, split.chunkings, strict=True):
            node = max(loop.axis_splits, key=sizes.__getitem__)
            place, name = (
                step.locate(splittable.origin(node)),
                str(step.names[splittable.origin(node)]),
            )
            chunks = loop.chunks(chunking.chunk)
            yield Chunked(
                name, place.layer, place.source, len(loop.axis_splits), chunks, sizes[node]
            )


def _stays_whole(step: Step, split: Split | None, peak_bytes: int) -> Whole | None:
    if not (step.splittable and (found := what_stopped(step.splittable(), split, peak_bytes))):
        return None
    node, size = found
    kind = step.kinds[node] if step.kinds else "op"
    return Whole(str(step.names[node]), kind, _whereabouts(step, node), size)


def _whereabouts(step: Step, node: int) -> str:
    """Return a node's source line, and its layer too if the op's name does not show that."""
    place = step.locate(node)
    layer = "" if place.layer in str(step.names[node]) else place.layer
    return ", ".join(filter(None, (layer, place.source)))


def copies_in(schedule: Schedule) -> list[bool]:
    """Return for each position whether it is a recomputation: whether its node has run before."""
    first: dict[int, int] = {}
    return [first.setdefault(node, at) != at for at, node in enumerate(schedule)]


def _at_peak(graph: Graph, timeline: Timeline) -> list[tuple[int, int]]:
    """Return the bytes and the producer of each buffer that is alive at the peak, largest first."""
    alive = timeline.alive_at(timeline.peak_position) if timeline.lifetimes else []
    found = [(graph.values[life.value].bytes, graph.producer[life.value]) for life in alive]
    return sorted(found, key=lambda pair: -pair[0])


def _is_wide_loop(graph: Graph, index: int) -> bool:
    """Return whether the node is a loop over chunks that takes more than half of the step's time.

    Such a loop is named after one layer, but holds the tensors of many.
    """
    node = graph.nodes[index]
    return node.kept_because is Reason.CHUNKED and 2 * node.seconds > graph.seconds


def _place_of_work(step: Step, node: int) -> Place:
    place = step.locate(node)
    if not _is_wide_loop(step.graph, node):
        return place
    layer = f"{_WIDE_LOOP}, largest at {place.layer}" if place.layer else _WIDE_LOOP
    return Place(layer, place.source)


def _place_of_results(step: Step, node: int) -> Place:
    if _is_wide_loop(step.graph, node):
        return Place(f"gradients and other results of {_WIDE_LOOP}", "")
    return step.locate(node)


def _held(step: Step, schedule: Schedule, timeline: Timeline) -> list[Held]:
    alive = _at_peak(step.graph, timeline)
    places = [_place_of_results(step, node) for _, node in alive]
    # A gradient has no source line, so it is grouped with its layer's largest tensor that has one.
    lines = {place.layer: place for place in reversed(places) if place.layer and place.source}
    groups = defaultdict(list)
    for (size, node), own_place in zip(alive, places, strict=True):
        place = own_place if own_place.source else lines.get(own_place.layer, own_place)
        groups[place, "" if place.layer or place.source else node].append((size, node))
    found = _with_repeats_joined(
        Held(
            str(step.names[own[0][1]]), place.layer, place.source, len(own), sum(s for s, _ in own)
        )
        for (place, _), own in groups.items()
    )
    if (inside_bytes := timeline.peak_bytes - sum(size for size, _ in alive)) > 0:
        node = schedule[timeline.peak_position]
        place = _place_of_work(step, node)
        found.append(Held(str(step.names[node]), place.layer, place.source, 0, inside_bytes))
    return sorted(found, key=lambda held: -held.bytes)[:_LISTED]


def _with_repeats_joined(rows: Iterable[Held]) -> list[Held]:
    """Merge rows with the same source line and size whose layers differ only in their numbers."""
    groups = defaultdict(list)
    for index, held in enumerate(rows):
        groups[unnumbered(held.layer) or index, held.source, held.bytes].append(held)
    return [
        replace(
            alike[0],
            layer=name_for_all([held.layer for held in alike]),
            count=sum(held.count for held in alike),
            bytes=sum(held.bytes for held in alike),
        )
        for alike in groups.values()
    ]


def _made_by(step: Step, plain: Timeline) -> list[Made]:
    totals: Counter[str] = Counter()
    for size, node in _at_peak(step.graph, plain) if step.kinds else ():
        totals[step.kinds[node]] += size
    return [Made(kind, size) for kind, size in totals.most_common(_LISTED)]


def _recomputed(step: Step, copies: list[int]) -> list[Recomputed]:
    graph = step.graph
    groups = defaultdict(list)
    for node in copies:
        if graph.output_bytes[node]:
            groups[step.kinds[node] if step.kinds else "node"].append(node)
    found = [
        Recomputed(
            kind,
            len(own),
            sum(graph.output_bytes[node] for node in own),
            sum(graph.nodes[node].seconds for node in own) / (graph.seconds or 1.0),
        )
        for kind, own in groups.items()
    ]
    return sorted(found, key=lambda row: -row.overhead)


def _kept(step: Step, schedule: Schedule, timeline: Timeline) -> list[Kept]:
    graph = step.graph
    held = _at_peak(graph, timeline)
    if schedule and (inside := graph.nodes[schedule[timeline.peak_position]].scratch_bytes):
        held = sorted(
            [*held, (inside, schedule[timeline.peak_position])], key=lambda pair: -pair[0]
        )
    groups = defaultdict(list)
    counted = {node for _, node in held}
    for size, node in held:
        origin = _stood_in_for(graph, node, size)
        if origin != node and origin in counted:
            continue
        counted.add(origin)
        if (reason := graph.nodes[origin].kept_because) and reason not in _ORDINARY:
            groups[reason].append((size, origin))
    found = [
        Kept(
            reason,
            str(step.names[own[0][1]]),
            _whereabouts(step, own[0][1]),
            len(own),
            sum(s for s, _ in own),
        )
        for reason, own in groups.items()
    ]
    return sorted(found, key=lambda row: -row.bytes)


def _stood_in_for(graph: Graph, node: int, size: int) -> int:
    """Return the node that explains why `node`'s output, of `size` bytes, is held.

    A dropout mask, for example, is held because the random draw behind it cannot be recomputed.
    This walks back from `node`, each time through the only input of at least `size` bytes. It stops
    at a node that cannot be recomputed, is `expensive`, or has no single such input.
    """
    while not graph.nodes[node].kept_because and not graph.nodes[node].expensive:
        buffers = {graph.buffer[value] for value in graph.nodes[node].inputs}
        large = [buffer for buffer in buffers if graph.values[buffer].bytes >= size]
        if len(large) != 1:
            break
        node = graph.producer[large[0]]
    return node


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
