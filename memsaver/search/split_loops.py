"""Turns regions into loops over chunks, and builds the graphs that estimate those loops' cost."""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.core.order import topological_order
from memsaver.machine.splittable import AxisSplit, Combine, Cut, Splittable
from memsaver.search.regions import (
    Regions,
    is_needed_whole,
    made_as,
    pass_seconds,
    uncut_seconds,
)

SUM_ITEM_BYTES = 4  # partial sums of a narrower dtype are accumulated in one of this size

_Edge = tuple[int, bool]  # a predecessor, and whether the level (see `lay_out`) rises after it


@dataclass(frozen=True)
class Loop:
    """Nodes that run together, once for each chunk. A node may be in several loops."""

    splittable: Splittable
    extent: int  # how many units the split axis has (see `Cut`); chunk sizes count these units
    axis_splits: dict[int, AxisSplit]  # by node, in a topological order
    outputs: tuple[int, ...]  # the values that it makes whole, for the rest of the step
    stands_for: tuple[int, ...]  # whatever had to run after one of these now runs after the loop

    def chunks(self, chunk: int) -> int:
        """Return the number of iterations, for chunks of this size."""
        return -(-self.splittable.planned(self.extent) // chunk)

    def made_as(self, value: int) -> Cut | Combine | None:
        return made_as(self.splittable, self.axis_splits, value)

    def is_inside(self, value: int, cut: Cut | None) -> bool:
        """Return whether the body computes this cut of a value, and need not read the whole one."""
        return cut is not None and self.made_as(value) == cut

    @functools.cached_property
    def inputs(self) -> tuple[int, ...]:
        """The whole values that the loop reads, from earlier loops or from nodes in no loop."""
        found = (
            value
            for index, axis_split in self.axis_splits.items()
            for value, cut in zip(
                self.splittable.graph.nodes[index].inputs, axis_split.inputs, strict=True
            )
            if not self.is_inside(value, cut)
        )
        return tuple(dict.fromkeys(found))

    @functools.cached_property
    def after(self) -> tuple[int, ...]:
        """The nodes that must run first. Each is in no loop, or an earlier loop stands for it."""
        nodes = self.splittable.graph.nodes
        return tuple(
            sorted({before for index in self.axis_splits for before in nodes[index].after})
        )

    @functools.cached_property
    def seconds(self) -> float:
        """The time that the loop's nodes take on whole tensors."""
        return sum(self.splittable.graph.nodes[index].seconds for index in self.axis_splits)

    @functools.cached_property
    def uncut_seconds(self) -> dict[int, float]:
        return {
            index: uncut_seconds(self.splittable, index, axis_split)
            for index, axis_split in self.axis_splits.items()
        }


@dataclass(frozen=True)
class Layout:
    """The loops of a split in dependency order, and the nodes that they replace."""

    loops: list[Loop]
    replaced: frozenset[int]


def lay_out(regions: Regions, most_nodes: float = math.inf) -> Layout | None:
    """Return the loops for these regions, or `None` if their bodies exceed `most_nodes` in all.

    Each node gets a *level*, which rises along each edge that leaves a region or needs all of its
    chunks. The nodes of one region and one level share a loop, so no loop can depend on itself.
    """
    splittable = regions.splittable
    members = _Members(regions)
    members.add_small_nodes_between()
    levels = members.latest_levels()
    groups: dict[tuple[float, int], list[int]] = defaultdict(list)
    for index, region in sorted(members.region_of.items()):
        groups[levels[index], region].append(index)

    def is_handed_on(value: int) -> bool:
        """Return whether a loop has to output this value whole.

        Between two loops of one region, a small value is kept and a large one is recomputed.
        """
        home = splittable.graph.producer[value]
        return is_needed_whole(splittable, members.axis_splits[members.region_of[home]], value) or (
            value not in regions.number
            and any(levels[reader] != levels[home] for reader, _ in splittable.readers[value])
        )

    handed_on = {v for i in members.region_of for v in splittable.graph.nodes[i].outputs}
    handed_on = set(filter(is_handed_on, handed_on))
    awaited = {before for node in splittable.graph.nodes for before in node.after}
    loops = []
    for (level, region), own in sorted(groups.items()):
        nodes, axis_splits = splittable.graph.nodes, members.axis_splits[region]
        outputs = tuple(v for index in own for v in nodes[index].outputs if v in handed_on)
        stands_for = tuple(index for index in own if index in awaited)
        body = list(dict.fromkeys([*(splittable.graph.producer[v] for v in outputs), *stands_for]))
        seen = set(body)
        for index in body:
            for value in nodes[index].inputs:
                before = splittable.graph.producer[value]
                is_there = value in handed_on and levels[before] < level
                if before in axis_splits and before not in seen and not is_there:
                    seen.add(before)
                    body.append(before)
        if (most_nodes := most_nodes - len(body)) < 0:
            return None
        if body:
            extent, in_order = (
                regions.found[region].extent,
                {i: axis_splits[i] for i in sorted(body)},
            )
            loops.append(Loop(splittable, extent, in_order, outputs, stands_for))
    return Layout(loops, frozenset(members.region_of))


class _Members:
    """Assigns nodes to regions and to levels."""

    def __init__(self, regions: Regions) -> None:
        self.regions, self.splittable, self.graph = (
            regions,
            regions.splittable,
            regions.splittable.graph,
        )
        self.axis_splits = [dict(region.axis_splits) for region in regions.found]
        self.region_of = {
            index: number
            for number, axis_splits in enumerate(self.axis_splits)
            for index in axis_splits
        }
        self.followers = self._regions_after_another()

    def _edges(self, index: int) -> list[_Edge]:
        node, region_of, producer = self.graph.nodes[index], self.region_of, self.graph.producer
        found = [(before, before in region_of) for before in node.after]
        axis_splits = self.axis_splits[region_of[index]] if index in region_of else {}
        for slot, value in enumerate(node.inputs):
            rises = producer[value] in region_of
            if rises and axis_splits and (cut := axis_splits[index].inputs[slot]):
                rises = made_as(self.splittable, axis_splits, value) != cut
            found.append((producer[value], rises))
        return found

    def _regions_after_another(self) -> set[int]:
        """Return the regions that depend on another region."""
        behind: list[int] = []  # a bit for each region that a node is in or depends on
        found = set()
        for index in self.graph.plain:
            bits = functools.reduce(operator.or_, (behind[b] for b, _ in self._edges(index)), 0)
            if (region := self.region_of.get(index)) is not None:
                bits |= 1 << region
                if bits != 1 << region:
                    found.add(region)
            behind.append(bits)
        return found

    def _earliest_level(self, index: int, edges: list[_Edge], levels: list[int]) -> int:
        """Return the lowest level that a node can have, given those of its predecessors.

        Regions that depend on no other get lower levels than all the rest, so that waiting for one
        of them does not cut another's loop in two.
        """
        first = len(self.graph.nodes) if self.region_of.get(index) in self.followers else 0
        return max([first, *(levels[before] + rises for before, rises in edges)])

    def add_small_nodes_between(self) -> None:
        """Add to each region the nodes on paths that leave its loop and come back into it.

        Otherwise the loop would have to end there.
        """
        levels: list[int] = []
        joined = []
        for index in self.graph.plain:
            source = None if index in self.region_of else self._join(index, levels)
            levels.append(self._earliest_level(index, self._edges(index), levels))
            if source is not None and levels[index] == levels[source]:
                joined.append(index)
            elif source is not None:
                self._leave(index)
                levels[index] = self._earliest_level(index, self._edges(index), levels)
        for index in reversed(joined):
            axis_splits = self.axis_splits[self.region_of[index]]
            readers = (
                r for v in self.graph.nodes[index].outputs for r, _ in self.splittable.readers[v]
            )
            if not any(
                reader in axis_splits and levels[reader] == levels[index] for reader in readers
            ):
                self._leave(index)

    def _join(self, index: int, levels: list[int]) -> int | None:
        """Add a node to the region of its highest-level input that it can read in chunks.

        Returns that input's producer, or `None` if the node can join no region.
        """
        splittable, graph, node = self.splittable, self.graph, self.graph.nodes[index]
        if index not in splittable.rules:
            return None
        options = []
        for slot, value in enumerate(node.inputs):
            if (region := self.region_of.get(source := graph.producer[value])) is not None:
                made = made_as(splittable, self.axis_splits[region], value)
                axis_split = (
                    splittable.split_reading(index, slot, made) if isinstance(made, Cut) else None
                )
                if axis_split and axis_split.extent % self.regions.found[region].extent == 0:
                    options.append((source, region, axis_split))
        if not options:
            return None
        source, region, axis_split = max(options, key=lambda option: levels[option[0]])
        self.region_of[index], self.axis_splits[region][index] = region, axis_split
        return source

    def _leave(self, index: int) -> None:
        del self.axis_splits[self.region_of.pop(index)][index]

    def latest_levels(self) -> list[float]:
        """Return each node's level, with the node in the last loop of its region that it can join.

        That leaves few loops.
        """
        edges = list(map(self._edges, self.graph.plain))
        earliest: list[int] = []
        for index in self.graph.plain:
            earliest.append(self._earliest_level(index, edges[index], earliest))
        in_use = [
            sorted({earliest[index] for index in axis_splits}) for axis_splits in self.axis_splits
        ]
        latest = [math.inf] * len(earliest)
        for index in reversed(self.graph.plain):
            if index in self.region_of:
                options = in_use[self.region_of[index]]
                latest[index] = options[bisect.bisect_right(options, latest[index]) - 1]
            for before, rises in edges[index]:
                latest[before] = min(latest[before], latest[index] - rises)
        return latest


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

    It leaves out the loop's whole inputs, and the whole outputs that the loop writes in place.
    """
    splittable, graph = loop.splittable, loop.splittable.graph
    share = chunk / splittable.planned(loop.extent)
    nodes: list[Node] = []
    values: list[Value] = []
    number: dict[tuple[int, Cut | Combine | None], int] = {}
    outputs = set(loop.outputs)

    def new(value: int, part: Cut | Combine | None, made: Value) -> int:
        number[value, part] = len(values)
        values.append(made)
        return len(values) - 1

    for index, axis_split in loop.axis_splits.items():
        node, read = graph.nodes[index], {}
        for value, cut in zip(node.inputs, axis_split.inputs, strict=True):
            if cut and (value, cut) not in number:
                size = int(splittable.whole_bytes(value) * share)
                sliced = new(value, cut, Value(size))
                nodes.append(Node((), (sliced,), pass_seconds(splittable, 2 * size)))
            if cut:
                read[value] = number[value, cut]
        made, moved_bytes = [], 0
        for value, part in zip(node.outputs, axis_split.outputs, strict=True):
            old = graph.values[value]
            if isinstance(part, Combine):
                made.append(new(value, part, Value(splittable.whole_bytes(value))))
            elif old.view_of in read:
                made.append(new(value, part, Value(0, read[old.view_of])))
            else:
                moved_bytes += old.bytes
                made.append(new(value, part, Value(int(old.bytes * share))))
        # What does not shrink with the chunk: whole operands, and the launch of a kernel.
        fixed = loop.uncut_seconds[index] + pass_seconds(
            splittable, min(int(moved_bytes * share), 2**14)
        )
        touched_bytes = sum(map(splittable.whole_bytes, (*node.inputs, *node.outputs)))
        # Large scratch, such as a convolution's, may not shrink with the chunk. That of an op which
        # reads no chunk, such as a random draw, does shrink.
        is_fixed = any(axis_split.inputs) and node.scratch_bytes > 2 * touched_bytes
        is_cut = all(isinstance(part, Cut) for part in axis_split.outputs)
        nodes.append(
            Node(
                tuple(read.values()),
                tuple(made),
                share * node.seconds + (1 - share) * fixed,
                scratch_bytes=node.scratch_bytes if is_fixed else int(node.scratch_bytes * share),
                overwrites=tuple(read[v] for v in node.overwrites if v in read and is_cut),
                backward=node.backward,
                expensive=node.expensive,
            )
        )
        for value, part, own in zip(node.outputs, axis_split.outputs, made, strict=True):
            if value in outputs:
                size = int(splittable.whole_bytes(value) * (share if isinstance(part, Cut) else 1))
                nodes.append(
                    Node(
                        (own,),
                        (),
                        pass_seconds(splittable, 3 * size),
                        scratch_bytes=_widened_bytes(loop, value),
                        kept_because=Reason.RESULT,
                        backward=node.backward,
                    )
                )
    return Graph(tuple(nodes), tuple(values))


def loop_seconds(loop: Loop, chunk: int, body_overhead: float) -> float:
    """Return a loop's total time, estimated as the search estimated it.

    With a different estimate, the plan could exceed the overhead that it was allowed.
    """
    return loop.chunks(chunk) * body_graph(loop, chunk).seconds * (1 + body_overhead)


def wide_sums_bytes(loop: Loop) -> int:
    """Return the bytes of the wider accumulators that a loop needs to sum its narrow outputs."""
    return sum(_widened_bytes(loop, value) for value in loop.outputs)


def _widened_bytes(loop: Loop, value: int) -> int:
    is_narrow = (
        loop.made_as(value) is Combine.SUM and loop.splittable.item_bytes[value] < SUM_ITEM_BYTES
    )
    return SUM_ITEM_BYTES * loop.splittable.elements[value] if is_narrow else 0
