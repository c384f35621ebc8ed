"""Finds the regions that run as loops over tiles, and the tensors to keep whole inside them."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction

from memsaver.machine.cuts import AxisSplit, Cut, Strip
from memsaver.machine.splittable import Splittable
from memsaver.search.regions import Region, Regions, TileSeed, made_as

# An axis is tiled only while it has this many units. Beyond a stride that leaves fewer, the tensors
# stay whole.
LEAST_UNITS = 8
SMALL_BATCH = 8  # with more images than this, cutting between them does what tiles would


def has_few_images(splittable: Splittable) -> bool:
    """Return whether the step slides kernels over a batch that is too small to be split far."""
    batches = (splittable.planned(splittable.shapes[value][0]) for value in splittable.sliding_axes)
    return any(batch <= SMALL_BATCH for batch in batches)


def add_tiles(regions: Regions, most_axes: int, stages: int, by_resolution: bool) -> None:
    """Add each useful region of tiles, starting from the largest values that a kernel makes."""
    splittable, seen = regions.splittable, set[int]()
    starts = [value for value in regions.large if value in splittable.sliding_axes]
    for value in sorted(starts, key=lambda value: -splittable.elements[value]):
        if splittable.graph.producer[value] in seen:
            continue
        sizes = [splittable.planned(size) for size in splittable.shapes[value]]
        axes = [axis for axis in splittable.sliding_axes[value] if sizes[axis] >= 2 * LEAST_UNITS]
        # The longest axes, and between nearly equal ones the outer, whose tiles are contiguous.
        axes = sorted(sorted(axes, key=lambda a: -sizes[a] * 0.8**a)[:most_axes])
        if axes:
            seed = TileSeed(regions.number[value], tuple(axes), stages, by_resolution)
            region = grow_tiles(regions, seed)
            seen.update(region.axis_splits)
            if regions.saving(region):
                regions.add(region)


def grow_tiles(regions: Regions, seed: TileSeed) -> Region:
    """Return the region found by following the seed's axes through large values."""
    splittable, value = regions.splittable, regions.large[seed.value]
    sizes = [splittable.shapes[value][axis] for axis in seed.axes]
    pitches = [1] * len(sizes)

    def admits(axis_split: AxisSplit) -> bool:
        cuts = [cut for cut in (*axis_split.inputs, *axis_split.outputs) if isinstance(cut, Cut)]
        found = [
            math.lcm(pitch, *(strip.step.denominator for c in cuts if (strip := c.strips[at])))
            for at, pitch in enumerate(pitches)
        ]
        if any(LEAST_UNITS * p > splittable.planned(n) for p, n in zip(found, sizes, strict=True)):
            return False
        pitches[:] = found
        return True

    first = Cut.tiled([Strip(axis, 1, Fraction(1)) for axis in seed.axes])
    assert first
    axis_splits = regions.spread(value, first, admits)
    fences = _between_stages(splittable, axis_splits, seed.stages)
    fences |= _between_resolutions(splittable, axis_splits) if seed.by_resolution else set()
    return Region(seed, axis_splits, max(sizes, key=splittable.planned), frozenset(fences))


def _between_resolutions(splittable: Splittable, axis_splits: Mapping[int, AxisSplit]) -> set[int]:
    """Return the coarser tensor at each change of resolution, if that is also the smaller one.

    A halo is widest in the fine tensors when it has to serve the coarse ones too.
    """
    graph, found = splittable.graph, set[int]()
    for index, axis_split in axis_splits.items():
        node, made = graph.nodes[index], axis_split.outputs[0]
        if splittable.rules[index].reshapes or not isinstance(made, Cut):
            continue
        for value, cut in zip(node.inputs, axis_split.inputs, strict=True):
            if cut and graph.nodes[graph.producer[value]].backward == node.backward:
                ends = [(_pixels(cut), value), (_pixels(made), node.outputs[0])]
                (few, coarse), (many, fine) = sorted(ends)
                if 0 < few < many and splittable.elements[coarse] < splittable.elements[fine]:
                    found.add(coarse)
    return {value for value in found if graph.producer[value] in axis_splits}


def _pixels(cut: Cut) -> Fraction | int:
    return math.prod(strip.step if strip else 0 for strip in cut.strips)


def _between_stages(
    splittable: Splittable, axis_splits: Mapping[int, AxisSplit], stages: int
) -> set[int]:
    """Return values that divide each pass into stages of about equal time, in few bytes.

    A loop then recomputes only its own stage, and needs a halo for that alone.
    """
    graph, found = splittable.graph, set[int]()
    for backward in (False, True) if stages > 1 else ():
        order = [index for index in axis_splits if graph.nodes[index].backward == backward]
        place = {index: at for at, index in enumerate(order)}
        crossing: list[list[int]] = [[] for _ in order]  # the values that are read after each node
        for at, index in enumerate(order):
            for value in graph.nodes[index].outputs:
                last = max((place.get(r, 0) for r, _ in splittable.readers[value]), default=0)
                is_cut = isinstance(made_as(splittable, axis_splits, value), Cut)
                for each in crossing[at:last] if is_cut else ():
                    each.append(value)
        times = list(itertools.accumulate(graph.nodes[index].seconds for index in order))
        for stage in range(1, stages if times and times[-1] else 0):
            distances = [abs(time / times[-1] * stages - stage) for time in times]
            costs = [
                (sum(map(splittable.whole_bytes, values)) * (1 + distance), values)
                for values, distance in zip(crossing, distances, strict=True)
                if values and distance < 0.5
            ]
            found.update(min(costs, default=(0, []))[1])
    return found
