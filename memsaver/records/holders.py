"""Lists what holds the memory at a step's peak, by the user's own layers and lines."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from memsaver.core.graph import Graph, Reason, Schedule
from memsaver.core.simulator import Timeline
from memsaver.machine.arrays import Weight
from memsaver.machine.step import METRIC, OPTIMIZER, Place, Step
from memsaver.machine.weights import name_of, values_of_weights
from memsaver.records.layer_names import name_for_all, unnumbered
from memsaver.records.summary import Chunked, Held, Kept, name_and_line

LISTED = 8  # the most rows in a list of what is held at the peak
_ORDINARY = (None, Reason.INPUT, Reason.RESULT, Reason.CHUNKED)  # these get no `Kept` row


class Holders:
    """The tensors at the peak of one schedule. `loops` describes the step's loops over chunks."""

    def __init__(
        self,
        step: Step,
        schedule: Schedule,
        timeline: Timeline,
        weights: Sequence[Weight],
        loops: Mapping[int, Chunked],
    ) -> None:
        self.step, self.graph, self.weights, self.loops = step, step.graph, weights, loops
        self.peak_bytes = timeline.peak_bytes
        self.running = schedule[timeline.peak_position] if schedule else None
        lives = timeline.alive_at(timeline.peak_position) if timeline.lifetimes else []
        self.alive = sorted((life.value for life in lives), key=lambda v: -self._bytes([v]))

    def held(self) -> list[Held]:
        graph, step = self.graph, self.step
        shapes = {value: kind.shape for value in self.alive if (kind := step.type_of(value))}
        copies, gradients = values_of_weights(graph, shapes, self.weights)
        groups: dict[tuple, list[int]] = defaultdict(list)
        found = []
        for what, sizes in (("copies", copies), ("gradients", gradients)):
            if values := [value for value in self.alive if value in sizes]:
                name = name_of(self.weights, sizes[values[0]])
                is_mixed = len(set(sizes.values())) > 1
                row = self._row(values, what)
                found.append(replace(row, layer=f"weights, mainly {name}" if is_mixed else name))
        for value in self.alive:
            if value not in copies and value not in gradients and graph.values[value].bytes:
                place = step.locate(node := graph.producer[value])
                is_known = place.layer or place.source
                key = place.layer, place.source, None if is_known else node
                groups[self._what(node, place), key].append(value)
        found += _with_repeats_joined(self._row(own, what) for (what, _), own in groups.items())
        if (inside_bytes := self.peak_bytes - self._bytes(self.alive)) > 0:
            found.append(replace(self.at_the_peak(), count=0, bytes=inside_bytes))
        return sorted(found, key=lambda held: -held.bytes)[:LISTED]

    def at_the_peak(self) -> Held:
        """Return the op that runs at the peak, with what it allocates."""
        if (node := self.running) is None:
            return Held("", "", "", 0, 0)
        graph, name = self.graph, str(self.step.names[node])
        allocated = graph.output_bytes[node] + graph.nodes[node].scratch_bytes
        if loop := self.loops.get(node):
            return Held(name, *_named(loop), 1, allocated, "one chunk", loop.chunk)
        touched = (*graph.nodes[node].outputs, *graph.nodes[node].inputs)
        kinds = filter(None, map(self.step.type_of, touched))
        tensor = str(max(kinds, key=lambda kind: kind.elements, default=""))
        return Held(name, *name_and_line(self.step, node), 1, allocated, "working memory", tensor)

    def kept(self) -> list[Kept]:
        """Return what is held because it cannot be recomputed, in one row for each reason."""
        graph = self.graph
        held = [(graph.values[value].bytes, graph.producer[value]) for value in self.alive]
        if self.running is not None and (inside := graph.nodes[self.running].scratch_bytes):
            held = sorted([*held, (inside, self.running)], key=lambda pair: -pair[0])
        groups = defaultdict(list)
        counted = {node for _, node in held}
        for size, node in held:
            origin = _stood_in_for(graph, node, size)
            if origin != node and origin in counted:
                continue
            counted.add(origin)
            if (reason := graph.nodes[origin].kept_because) and reason not in _ORDINARY:
                groups[reason].append((size, origin))
        found = []
        for reason, own in groups.items():
            node, size = own[0][1], sum(size for size, _ in own)
            layer, source = name_and_line(self.step, node, with_op=True)
            name, tensor = str(self.step.names[node]), largest_output(self.step, node)
            found.append(Kept(reason, name, source, len(own), size, layer, tensor))
        return sorted(found, key=lambda row: -row.bytes)

    def _bytes(self, values: Iterable[int]) -> int:
        return sum(self.graph.values[value].bytes for value in values)

    def _what(self, index: int, place: Place) -> str:
        node = self.graph.nodes[index]
        if not self.step.kinds:
            return ""
        if node.kept_because is Reason.INPUT:
            return self.step.kinds[index]
        if place.layer.startswith((METRIC.strip(), OPTIMIZER.strip())):
            return "temporaries"
        return "outputs" if index in self.loops else "gradients" if node.backward else "activations"

    def _row(self, values: Sequence[int], what: str) -> Held:
        node = self.graph.producer[values[0]]
        layer, source = name_and_line(self.step, node)
        if loop := self.loops.get(node):
            layer, source = _named(loop)
        elif self.graph.nodes[node].kept_because is Reason.INPUT and self.step.kinds:
            layer = "the step"
        name, tensor = str(self.step.names[node]), str(self.step.type_of(values[0]) or "")
        return Held(name, layer, source, len(values), self._bytes(values), what, tensor)


def _named(loop: Chunked) -> tuple[str, str]:
    return f"the loop over {loop.layer or loop.name}", loop.source


def largest_output(step: Step, node: int) -> str:
    outputs = step.graph.nodes[node].outputs
    value = max(outputs, key=lambda value: step.graph.values[value].bytes, default=None)
    return "" if value is None else str(step.type_of(value) or "")


def _with_repeats_joined(rows: Iterable[Held]) -> list[Held]:
    """Merge rows with the same source line and size whose layers differ only in their numbers."""
    groups = defaultdict(list)
    for index, held in enumerate(rows):
        groups[unnumbered(held.layer) or index, held.source, held.bytes, held.what].append(held)
    return [
        replace(
            alike[0],
            layer=name_for_all([held.layer for held in alike]),
            count=sum(held.count for held in alike),
            bytes=sum(held.bytes for held in alike),
        )
        for alike in groups.values()
    ]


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
