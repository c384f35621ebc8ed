"""Builds the graphs from which the search estimates the time and memory of loops over chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.core.order import topological_order
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.machine.splittable import Splittable
from memsaver.search.chunk_loop import SUM_ITEM_BYTES, Accumulate, Loop, Lowering, Run, Slice, Store
from memsaver.search.regions import LAUNCH_BYTES, pass_seconds
from memsaver.search.split_loops import Layout


def outer_graph(splittable: Splittable, layout: Layout) -> tuple[Graph, list[int]]:
    """Return the step's graph with each loop as one node, and the indices of those nodes.

    The loops' nodes have no time or scratch yet.
    """
    graph = splittable.graph
    # A loop takes the number of the node that makes its last output.
    nodes = {i: node for i, node in enumerate(graph.nodes) if i not in layout.replaced}
    place = {index: index for index in nodes}
    homes = []
    for loop in layout.loops:
        own = [*(graph.producer[value] for value in loop.outputs), *loop.stands_for]
        homes.append(home := max(own))
        place.update(dict.fromkeys(own, home))
        backward = any(graph.nodes[index].backward for index in loop.axis_splits)
        nodes[home] = Node(
            loop.inputs,
            loop.outputs,
            0.0,
            loop.after,
            kept_because=Reason.CHUNKED,
            backward=backward,
        )
    keys = sorted(nodes)
    rank = {index: position for position, index in enumerate(keys)}
    earlier = [(*nodes[i].after, *(graph.producer[v] for v in nodes[i].inputs)) for i in keys]
    order = [keys[i] for i in topological_order([[rank[place[b]] for b in e] for e in earlier])]
    assert len(order) == len(keys), "levels rule out a cycle"
    position = {index: at for at, index in enumerate(order)}
    old_values = [value for index in order for value in nodes[index].outputs]
    number = {value: at for at, value in enumerate(old_values)}

    def new_value(value: int) -> Value:
        if graph.producer[value] in layout.replaced:
            return Value(splittable.whole_bytes(value))
        old = graph.values[value]
        return old if old.view_of is None else Value(0, number[old.view_of])

    outer = Graph(
        tuple(
            _renumbered(nodes[i], number, [position[place[b]] for b in nodes[i].after])
            for i in order
        ),
        tuple(map(new_value, old_values)),
        tuple(number[value] for value in graph.results),
        graph.fixed_count,
    )
    return outer, [position[home] for home in homes]


def _renumbered(node: Node, number: Mapping[int, int], after: Sequence[int]) -> Node:
    return replace(
        node,
        inputs=tuple(number[value] for value in node.inputs),
        outputs=tuple(number[value] for value in node.outputs),
        overwrites=tuple(number[value] for value in node.overwrites),
        after=tuple(sorted(set(after))),
    )


def body_graph(loop: Loop, chunk: int) -> Graph:
    """Return the graph of a loop's work on one chunk.

    It leaves out the loop's whole inputs, and the totals that the loop writes in place.
    """
    body = (_TileEstimate if loop.tile_axes else _BodyEstimate)(loop, chunk)
    Lowering(body, dict.fromkeys(loop.outputs, 0)).emit(*loop.instructions)
    return Graph(tuple(body.nodes), tuple(body.values))


class _BodyEstimate:
    """An `Emitter` that builds a core graph, for a chunk of this size."""

    def __init__(self, loop: Loop, chunk: int) -> None:
        self.loop, self.splittable, self.chunk = loop, loop.splittable, chunk
        self.share = chunk / loop.splittable.planned(loop.extent)  # of each op's work, on average
        self.nodes: list[Node] = []
        self.values: list[Value] = []

    def slice(self, instruction: Slice) -> int:
        return self._copy((), instruction.value, instruction.cut)

    def _copy(self, inputs: tuple[int, ...], value: int, cut: Cut, backward: bool = False) -> int:
        size = self._part_of(self.splittable.whole_bytes(value), value, cut)
        self.values.append(Value(size))
        seconds = pass_seconds(self.splittable, 2 * size)
        self.nodes.append(Node(inputs, (len(self.values) - 1,), seconds, backward=backward))
        return len(self.values) - 1

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> Sequence[int]:
        splittable, graph, share = self.splittable, self.splittable.graph, self._share(instruction)
        node, first, moved_bytes = graph.nodes[instruction.node], len(self.values), 0
        read = {v: own for v, own in zip(node.inputs, inputs, strict=True) if own is not None}
        for value, part in instruction.makes:
            old = graph.values[value]
            if isinstance(part, Combine):
                self.values.append(Value(splittable.whole_bytes(value)))
            elif old.view_of in read:
                self.values.append(Value(0, read[old.view_of]))
            else:
                moved_bytes += old.bytes
                self.values.append(Value(self._part_of(old.bytes, value, part)))
        # What does not shrink with the chunk: whole operands, and the launch of a kernel.
        launch_seconds = pass_seconds(splittable, min(int(moved_bytes * share), LAUNCH_BYTES))
        fixed_seconds = self.loop.uncut_seconds[instruction.node] + launch_seconds
        touched_bytes = sum(map(splittable.whole_bytes, (*node.inputs, *node.outputs)))
        # Large scratch, such as a convolution's, may not shrink with the chunk. That of an op which
        # reads no chunk, such as a random draw, does shrink.
        is_fixed = read and not self.loop.tile_axes and node.scratch_bytes > 2 * touched_bytes
        is_cut = all(isinstance(part, Cut) for _, part in instruction.makes)
        self.nodes.append(
            Node(
                tuple(read.values()),
                made := tuple(range(first, len(self.values))),
                share * node.seconds + (1 - share) * fixed_seconds,
                scratch_bytes=node.scratch_bytes if is_fixed else int(node.scratch_bytes * share),
                overwrites=tuple(read[v] for v in node.overwrites if v in read and is_cut),
                backward=node.backward,
                expensive=node.expensive,
            )
        )
        return made

    def store(self, instruction: Store, total: int, part: int) -> int:
        return self._update(instruction, total, part, self.share)

    def accumulate(self, instruction: Accumulate, total: int, term: int) -> int:
        return self._update(instruction, total, term, 1)

    def _share(self, instruction: Run) -> float:
        return self.share

    def _part_of(self, whole_bytes: int, value: int, cut: Cut | None) -> int:
        """Return the most bytes that one chunk has of a tensor."""
        if not (cut and cut.window):
            return int(whole_bytes * self.share)
        length = max(self.splittable.planned(cut.window.length), self.chunk)
        return whole_bytes * self.chunk // length

    def _update(self, instruction: Store | Accumulate, total: int, part: int, share: float) -> int:
        size = int(self.splittable.whole_bytes(instruction.value) * share)
        self.nodes.append(
            Node(
                (part,),
                (),
                pass_seconds(self.splittable, 3 * size),
                scratch_bytes=_widened_bytes(self.loop, instruction.value),
                kept_because=Reason.RESULT,
                backward=self.splittable.graph.nodes[instruction.node].backward,
            )
        )
        return total


class _TileEstimate(_BodyEstimate):
    def __init__(self, loop: Loop, side: int) -> None:
        super().__init__(loop, side)
        self.tile = loop.tile(side)
        self._masked: dict[int, int] = {}

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> Sequence[int]:
        backward = self.splittable.graph.nodes[instruction.node].backward
        if instruction.masked:
            for (value, cut), own in zip(instruction.reads, inputs, strict=True):
                if cut and own is not None and own not in self._masked:
                    self._masked[own] = self._copy((own,), value, cut, backward)
            inputs = [None if own is None else self._masked[own] for own in inputs]
        made = super().run(instruction, inputs)
        runs = self.loop.axis_splits[instruction.node].outputs
        if runs != tuple(part for _, part in instruction.makes):  # it does a half of the op's work
            self.nodes[-1] = replace(self.nodes[-1], seconds=self.nodes[-1].seconds / 2)
        if scratch_for := self.splittable.scratch_for:
            shapes = [
                self.tile.shape(whole, cut) if isinstance(cut, Cut) else whole
                for value, cut in (*instruction.reads, *instruction.makes)
                for whole in [self.splittable.shapes[value]]
            ]
            if (scratch_bytes := scratch_for(instruction.node, shapes)) is not None:
                self.nodes[-1] = replace(self.nodes[-1], scratch_bytes=scratch_bytes)
        return made

    def store(self, instruction: Store, total: int, part: int) -> int:
        share = self.tile.share(self.splittable, instruction.value, instruction.cut)
        return self._update(instruction, total, part, share)

    def _share(self, instruction: Run) -> float:
        parts = (*instruction.makes, *instruction.reads)
        return next(self.tile.share(self.splittable, v, c) for v, c in parts if isinstance(c, Cut))

    def _part_of(self, whole_bytes: int, value: int, cut: Cut | None) -> int:
        return int(whole_bytes * self.tile.share(self.splittable, value, cut)) if cut else 0


def wide_sums_bytes(loop: Loop) -> int:
    """Return the bytes of the wider accumulators that a loop needs to sum its narrow outputs."""
    return sum(_widened_bytes(loop, value) for value in loop.outputs)


def _widened_bytes(loop: Loop, value: int) -> int:
    is_narrow = loop.splittable.item_bytes[value] < SUM_ITEM_BYTES
    is_widened = is_narrow and loop.made_as(value) is Combine.SUM
    return SUM_ITEM_BYTES * loop.splittable.elements[value] if is_widened else 0
