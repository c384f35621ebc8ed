"""Turns regions into loops over chunks, in an order in which no loop depends on itself."""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from memsaver.machine.cuts import Cut
from memsaver.search.chunk_loop import Loop
from memsaver.search.regions import (
    Regions,
    is_needed_whole,
    made_as,
)

# How far to look back from an equality test. A maximum reaches the test in its gradient within a
# few reshapes, broadcasts and casts.
_MOST_STEPS_TO_A_COMPARISON = 6

_Edge = tuple[int, bool]  # a predecessor, and whether the level (see `lay_out`) rises after it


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
        if value in members.fences:
            return True
        return is_needed_whole(splittable, members.axis_splits[members.region_of[home]], value) or (
            value not in regions.number
            and any(levels[reader] != levels[home] for reader, _ in splittable.readers[value])
        )

    handed_on = {v for i in members.region_of for v in splittable.graph.nodes[i].outputs}
    handed_on = set(filter(is_handed_on, handed_on))
    awaited = {before for node in splittable.graph.nodes for before in node.after}

    def loop_for(level: float, region: int, own: list[int]) -> Loop:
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
        in_order = {index: axis_splits[index] for index in sorted(body)}
        return Loop(splittable, regions.found[region].extent, in_order, outputs, stands_for)

    while True:
        loops, nodes_left = [], most_nodes
        for (level, region), own in sorted(groups.items()):
            if (loop := loop_for(level, region, own)).axis_splits:
                loops.append(loop)
            if (nodes_left := nodes_left - len(loop.axis_splits)) < 0:
                return None
        unsafe = {value for loop in loops for value in _compared_with_an_earlier_run(loop)}
        if unsafe <= handed_on:
            return Layout(loops, frozenset(members.region_of))
        handed_on |= unsafe


def _compared_with_an_earlier_run(loop: Loop) -> Iterator[int]:
    """Yield the values that the loop recomputes, and compares with a result of their earlier run.

    The gradient of a maximum goes to the elements that equal it. If they were recomputed with other
    rounding, none might, and the gradient would be lost or NaN. So such a value is kept whole.
    """
    graph, comparisons = loop.splittable.graph, loop.splittable.comparisons
    for pair in (pair for index in loop.axis_splits for pair in comparisons.get(index, ())):
        for value, other in (pair, pair[::-1]):
            if graph.producer[value] not in loop.axis_splits:
                continue
            # Walk back from the other side, and note whether the path has left the loop.
            paths = {(other, False)}
            for _ in range(_MOST_STEPS_TO_A_COMPARISON):
                paths = {
                    (source, has_left or graph.producer[each] not in loop.axis_splits)
                    for each, has_left in paths
                    for source in graph.nodes[graph.producer[each]].inputs
                }
                if (value, True) in paths:
                    yield value
                    break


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
        self.fences = {value for region in regions.found for value in region.fences}
        self.followers = self._regions_after_another()

    def _edges(self, index: int) -> list[_Edge]:
        node, region_of, producer = self.graph.nodes[index], self.region_of, self.graph.producer
        found = [(before, before in region_of) for before in node.after]
        axis_splits = self.axis_splits[region_of[index]] if index in region_of else {}
        for slot, value in enumerate(node.inputs):
            rises = producer[value] in region_of
            if rises and axis_splits and (cut := axis_splits[index].inputs[slot]):
                rises = value in self.fences or made_as(self.splittable, axis_splits, value) != cut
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
        """Add to each region the outside nodes on paths that leave its loop and come back into it.

        Left outside, such a node would cut the loop in two. A node joins only if its rule lets it
        run on the region's chunks.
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
        """Return each node's level, after moving each node to the last loop that it can run in.

        A node moves only to a level that its region already uses. Moving nodes late leaves few
        loops. In a fenced region no node moves, as it would take its whole stage along.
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
            if index in self.region_of and self.regions.found[self.region_of[index]].fences:
                latest[index] = earliest[index]
            elif index in self.region_of:
                options = in_use[self.region_of[index]]
                latest[index] = options[bisect.bisect_right(options, latest[index]) - 1]
            for before, rises in edges[index]:
                latest[before] = min(latest[before], latest[index] - rises)
        return latest
