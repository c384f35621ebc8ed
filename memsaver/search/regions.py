"""Finds regions: connected groups of ops on large tensors that can be split along one axis.

A *component* is a connected group of large tensors. Each gets the axis that shrinks it most
cheaply.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from memsaver.machine.costs import Kind, Work, estimate
from memsaver.machine.cuts import AxisSplit, Cut, Window
from memsaver.machine.labels import Combine
from memsaver.machine.splittable import Splittable

Seed = tuple[int, int]
"""Where a region starts: the index of a value in `Regions.large`, and one of its axes."""

# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

_LEAST_GAIN = 2  # a region must save more than this many times the bytes that it outputs whole
_MOST_PASSES = 3  # a region's loops together may take this many times the time of its ops
_MOST_SHRINKING = 64  # an axis is scored for at most this many chunks; a longer one is no better
_CACHE_BYTES = 2**21  # from this size up, a matrix is taken not to fit in the cache
_MOST_WINDOWS = 6  # in one region; a compiler builds another loop body wherever one starts or ends
_LAUNCHES_PER_RUN = 4  # the kernels that it takes to draw one contiguous piece of a random tensor
LAUNCH_BYTES = 2**14  # starting a kernel takes at most as long as one that moves this many bytes
_WORTH_OF_TIME = 2  # in a score, doubling a region's time costs as much as this in log(memory)


@dataclass(frozen=True)
class TileSeed:
    """Where a region of tiles starts, as in `Seed`, and how it is fenced."""

    value: int
    axes: tuple[int, ...]
    stages: int = 1  # of about equal time
    by_resolution: bool = False  # each resolution is a stage of its own too


@dataclass(frozen=True)
class Region:
    """Nodes that can run together on chunks of one axis, which has `extent` units (see `Cut`)."""

    seed: Seed | TileSeed
    axis_splits: dict[int, AxisSplit]  # by node, in a topological order
    extent: int
    fences: frozenset[int] = frozenset()  # values that are made whole, so that halos start anew


class Regions:
    """Finds and collects the regions among a step's large values.

    A value is large if it has at least `least_elements`, and its producer has a rule for splitting.
    """

    def __init__(self, splittable: Splittable, least_elements: int) -> None:
        self.splittable, self.graph = splittable, splittable.graph
        self.large = [
            value
            for node in sorted(splittable.rules)
            for value in self.graph.nodes[node].outputs
            if splittable.elements[value] >= least_elements
        ]
        self.number = {value: index for index, value in enumerate(self.large)}
        self.found: list[Region] = []
        self.taken: set[int] = set()

    def add(self, region: Region) -> None:
        self.found.append(region)
        self.taken.update(region.axis_splits)

    def add_the_best(self) -> None:
        """Add the best-scoring region of each component to `found`, unless all are useless."""
        tiled = set(self.taken)
        for component in list(self._components()):
            if any(self.graph.producer[value] in tiled for value in component):
                continue
            scored = [(self._score(r, component), r) for r in self._candidates(component)]
            score, best = min(scored, key=self._preference, default=(math.inf, None))
            if best and score < math.inf:
                self.add(best)

    def _preference(self, scored: tuple[float, Region]) -> tuple[float, int]:
        """Return a sort key: the lower score first, and between equal scores the longer axis.

        A longer axis leaves more chunk sizes to choose from.
        """
        score, region = scored
        return round(score, 6), -min(self.splittable.planned(region.extent), _MOST_SHRINKING)

    def grow(self, seed: Seed) -> Region:
        """Return the region found by following the seed's axis through large values.

        It extends to producers and to readers, as far as their rules can split that axis. If an op
        slices the seed along that axis, it also extends through slices, pads and concatenations.
        """
        splittable, value = self.splittable, self.large[seed[0]]
        extent, first, windows = 0, Cut(seed[1]), set[Window]()
        if (value, seed[1]) in splittable.sliced_axes:
            extent = splittable.shapes[value][seed[1]]
            first = Cut(seed[1], window=Window((), extent))

        def admits(axis_split: AxisSplit) -> bool:
            nonlocal extent
            if splittable.planned(common := math.gcd(extent, axis_split.extent)) < 2:
                return False
            if first.window:
                if len(windows | axis_split.windows) > _MOST_WINDOWS:
                    return False
                windows.update(axis_split.windows)
            extent = common
            return True

        axis_splits = self.spread(value, first, admits)
        return Region(seed, axis_splits, extent)

    def spread(
        self, value: int, first: Cut, admits: Callable[[AxisSplit], bool]
    ) -> dict[int, AxisSplit]:
        """Follow a cut of a value through large values, over the nodes that `admits` accepts."""
        splittable, graph = self.splittable, self.graph
        axis_splits: dict[int, AxisSplit] = {}
        pending = deque([(graph.producer[value], splittable.split_making(value, first))])
        while pending:
            index, axis_split = pending.popleft()
            if axis_split is None or index in axis_splits or index in self.taken:
                continue
            if not admits(axis_split):
                continue
            axis_splits[index], node = axis_split, graph.nodes[index]
            for value, cut in zip(node.inputs, axis_split.inputs, strict=True):
                if cut and value in self.number and graph.producer[value] not in axis_splits:
                    pending.append((graph.producer[value], splittable.split_making(value, cut)))
            for value, made in zip(node.outputs, axis_split.outputs, strict=True):
                if isinstance(made, Cut) and value in self.number:
                    readers = (r for r in splittable.readers[value] if r[0] not in axis_splits)
                    pending += [(r, splittable.split_reading(r, slot, made)) for r, slot in readers]
        axis_splits = dict(sorted(axis_splits.items()))
        for index in list(axis_splits):
            if self._is_better_outside(index, axis_splits):
                del axis_splits[index]
        return axis_splits

    def _is_better_outside(self, index: int, axis_splits: Mapping[int, AxisSplit]) -> bool:
        """Return whether a cheap op should be left out of the region, to run on whole tensors.

        That holds in two cases. Its partial result for each chunk is larger than all that it reads
        in chunks, as for the gradient of an embedding table. Or it frees an input that is whole
        anyway, as a dropout mask frees its random numbers.
        """
        splittable, graph, node = self.splittable, self.graph, self.graph.nodes[index]
        if node.expensive:
            return False
        if isinstance(axis_splits[index].outputs[0], Combine):
            read = (v for v, cut in zip(node.inputs, axis_splits[index].inputs, strict=True) if cut)
            if sum(map(splittable.whole_bytes, read)) < splittable.whole_bytes(node.outputs[0]):
                return True
        if any(graph.producer[value] in axis_splits for value in node.inputs):
            return False
        freed = (
            splittable.whole_bytes(value)
            for value in node.inputs
            if len(splittable.readers[value]) == 1 and graph.values[graph.buffer[value]].bytes
        )
        return max(freed, default=0) >= sum(map(splittable.whole_bytes, node.outputs))

    def _components(self) -> Iterator[list[int]]:
        splittable, graph, unseen = self.splittable, self.graph, set(self.large)
        for first in self.large:
            if first in unseen:
                unseen.remove(first)
                component = [first]
                for value in component:
                    for index in (
                        graph.producer[value],
                        *(r for r, _ in splittable.readers[value]),
                    ):
                        if index in splittable.rules:
                            node = graph.nodes[index]
                            fresh = unseen.intersection((*node.inputs, *node.outputs))
                            unseen -= fresh
                            component += fresh
                yield sorted(component)

    def _candidates(self, component: list[int]) -> list[Region]:
        """Return a region for each axis of the shape that holds most of the component's bytes.

        There is also one for each axis along which one of its largest shapes is sliced. Where a
        reshape leaves an axis few chunks, as a small batch does to flattened rows, the axes of the
        unflattened shape are tried too.
        """
        splittable, weights = self.splittable, Counter[tuple[int, ...]]()
        for value in component:
            weights[splittable.shapes[value]] += splittable.whole_bytes(value)
        ((shape, _),) = weights.most_common(1)
        value = next(value for value in component if splittable.shapes[value] == shape)
        starts = [(value, axis) for axis in range(len(shape))]
        least, members = max(splittable.elements[value] for value in component) / 2, set(component)
        starts += {
            (splittable.shapes[value], axis): (value, axis)
            for value, axis in sorted(splittable.sliced_axes, reverse=True)
            if value in members and splittable.elements[value] > least
        }.values()
        found = [self.grow((self.number[value], axis)) for value, axis in dict.fromkeys(starts)]
        extents = (splittable.planned(region.extent) for region in found)
        pairs = zip(extents, map(splittable.planned, shape), strict=False)
        # Only a backend that calls its ops one by one has the peak of such a cut predicted well.
        is_eager = bool(splittable.target.issue_seconds)
        if is_eager and any(0 < extent < min(size, _MOST_SHRINKING) for extent, size in pairs):
            alike = (v for v in component if splittable.elements[v] == splittable.elements[value])
            finest = max(alike, key=lambda v: len(splittable.shapes[v]))
            axes = (
                range(1, len(splittable.shapes[finest]))
                if len(splittable.shapes[finest]) > len(shape)
                else ()
            )
            found += [self.grow((self.number[finest], axis)) for axis in axes]
        return [region for region in found if region.axis_splits]

    def saving(self, region: Region) -> tuple[int, int] | None:
        """Return the bytes that are never whole and those that are, or `None` if too many are."""
        splittable, graph, axis_splits = self.splittable, self.graph, region.axis_splits
        gone = in_place = handed_on = 0
        for index, axis_split in axis_splits.items():
            node = graph.nodes[index]
            takes_no_room = any(len(splittable.readers[value]) == 1 for value in node.overwrites)
            for value, made in zip(node.outputs, axis_split.outputs, strict=True):
                if isinstance(made, Cut) and value in self.number:
                    if is_needed_whole(splittable, axis_splits, value):
                        handed_on += splittable.whole_bytes(value)
                    else:
                        gone += graph.values[value].bytes
                        in_place += graph.values[value].bytes * takes_no_room
        return (gone, handed_on) if gone - in_place > _LEAST_GAIN * handed_on else None

    def _score(self, region: Region, component: list[int]) -> float:
        """Return a rough cost in memory and time, by which to compare the axes of one component.

        Lower is better, and a useless region scores infinity.
        """
        splittable, graph, axis_splits = self.splittable, self.graph, region.axis_splits
        total = sum(graph.values[value].bytes for value in component)
        if not (saving := self.saving(region)):
            return math.inf
        (gone, handed_on), added_bytes = saving, 0
        chunk_seconds = len(axis_splits) * launch_seconds(splittable)
        for index, axis_split in axis_splits.items():
            for value, made in zip(graph.nodes[index].outputs, axis_split.outputs, strict=True):
                added_bytes += 3 * splittable.whole_bytes(value) * isinstance(made, Combine)
            chunk_seconds += uncut_seconds(splittable, index, axis_split)
        seconds = sum(graph.nodes[index].seconds for index in axis_splits)
        if (repeated := self._repeated_seconds(axis_splits)) > (_MOST_PASSES - 1) * seconds:
            return math.inf
        chunk_seconds += pass_seconds(splittable, added_bytes)
        whole = total - gone + handed_on + total / _MOST_SHRINKING
        most = min(splittable.planned(region.extent), _MOST_SHRINKING)
        return min(
            math.log((whole + gone / chunks) / total)
            + _WORTH_OF_TIME * (repeated + chunks * chunk_seconds) / (seconds or 1.0)
            for chunks in {most, *(2**power for power in range(1, most.bit_length()))}
        )

    def _repeated_seconds(self, axis_splits: Mapping[int, AxisSplit]) -> float:
        """Return the time spent on recomputation because some ops need a result of all chunks.

        Such an op goes in a later loop, which recomputes its other inputs. Counting stops once the
        loops together take more than `_MOST_PASSES` times as long as the region's ops.
        """
        splittable, graph = self.splittable, self.graph
        levels: dict[int, int] = {}
        sinks: dict[int, list[int]] = defaultdict(list)
        # Backward nodes are taken to follow any forward reduction over chunks, even if the path
        # between them lies outside the region.
        backward_level = 0
        for index, axis_split in axis_splits.items():
            node = graph.nodes[index]
            levels[index] = max(
                (
                    levels[graph.producer[value]]
                    + (not cut or made_as(splittable, axis_splits, value) != cut)
                    for value, cut in zip(node.inputs, axis_split.inputs, strict=True)
                    if graph.producer[value] in axis_splits
                ),
                default=0,
            )
            if node.backward:
                levels[index] = max(levels[index], backward_level)
            elif (
                isinstance(axis_split.outputs[0], Combine)
                and splittable.elements[node.outputs[0]] > 1
            ):
                backward_level = max(backward_level, levels[index] + 1)
            if any(is_needed_whole(splittable, axis_splits, value) for value in node.outputs):
                sinks[levels[index]].append(index)
        once = sum(graph.nodes[index].seconds for index in axis_splits)
        seconds = 0.0
        for body in sinks.values():
            seen = set(body)
            for index in body:
                for value in graph.nodes[index].inputs:
                    before = graph.producer[value]
                    is_fresh = before in axis_splits and before not in seen
                    if is_fresh and not is_needed_whole(splittable, axis_splits, value):
                        seen.add(before)
                        body.append(before)
            seconds += sum(graph.nodes[index].seconds for index in body)
            if seconds > _MOST_PASSES * once:
                break
        return max(seconds - once, 0.0)


def made_as(
    splittable: Splittable, axis_splits: Mapping[int, AxisSplit], value: int
) -> Cut | Combine | None:
    """Return how the value is made in chunks: its `Cut`, or the `Combine` of its partial results.

    Returns `None` if its producer is not in `axis_splits`, or if it is an unread output with
    neither.
    """
    axis_split = axis_splits.get(producer := splittable.graph.producer[value])
    return axis_split and axis_split.outputs[splittable.graph.nodes[producer].outputs.index(value)]


def is_needed_whole(
    splittable: Splittable, axis_splits: Mapping[int, AxisSplit], value: int
) -> bool:
    """Return whether a value that a node of `axis_splits` makes in chunks is also needed whole.

    It is if the step returns it, or if any node reads it other than in the chunks it is made in.
    """
    made = made_as(splittable, axis_splits, value)
    return value in splittable.results or any(
        reader not in axis_splits or axis_splits[reader].inputs[slot] != made
        for reader, slot in splittable.readers[value]
    )


def uncut_seconds(splittable: Splittable, index: int, axis_split: AxisSplit) -> float:
    """Return the time that a node takes for each chunk, however small the chunk is.

    That is the time for the tensors that it reads or writes whole. A lookup's table does not count,
    as only the chunk's rows are read. A product rearranges its matrices into blocks, which is slow
    if they do not fit in the cache. A recurrent op launches the kernels of all its time steps
    again, and a random draw launches some for each contiguous piece of the chunk.
    """
    node, moved_bytes, shuffled = splittable.graph.nodes[index], 0, 0
    for value, part in zip(
        (*node.inputs, *node.outputs), (*axis_split.inputs, *axis_split.outputs), strict=True
    ):
        if isinstance(part, Combine) or (part is None and node.expensive):
            size = splittable.whole_bytes(value)
            rearranged = splittable.elements[value] * min(size / _CACHE_BYTES, 1) * node.expensive
            moved_bytes, shuffled = moved_bytes + size, shuffled + int(rearranged)
    work = Work(Kind.SHUFFLE, moved_bytes, shuffled)
    rule, made = splittable.rules[index], axis_split.outputs[0]
    waits = (rule.launches - 1) * pass_seconds(splittable, 0)
    if rule.most_runs and isinstance(made, Cut):
        runs = math.prod(splittable.shapes[node.outputs[0]][: made.axis]) * made.groups
        waits += _LAUNCHES_PER_RUN * (splittable.planned(runs) - 1) * launch_seconds(splittable)
    return estimate(work, splittable.target).seconds - pass_seconds(splittable, 0) + waits


def pass_seconds(splittable: Splittable, moved_bytes: int) -> float:
    """Return the time of a kernel that only moves this many bytes."""
    return estimate(Work(Kind.ELEMENTWISE, moved_bytes, 0), splittable.target).seconds


def launch_seconds(splittable: Splittable) -> float:
    return pass_seconds(splittable, LAUNCH_BYTES)
