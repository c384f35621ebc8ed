"""Every way in which a rule can cut one op, and random splits of whole steps. For any framework."""

from memsaver.machine.cuts import Cut, Window
from memsaver.search.regions import Regions
from memsaver.search.split import Chunking, Split, layout_for


def axis_splits_of(splittable, index):
    """Along each axis of each operand and output, also in two groups, and as a window."""
    node = splittable.graph.nodes[index]
    axis_splits = (
        splittable.split_reading(index, slot, cut)
        for slot, value in enumerate((*node.inputs, *node.outputs))
        for axis, size in enumerate(splittable.shapes[value])
        for cut in (Cut(axis), Cut(axis, 2), Cut(axis, 1, Window((), size)))
        if size % cut.groups == 0 and (not cut.window or (value, axis) in splittable.sliced_axes)
    )
    return [axis_split for axis_split in dict.fromkeys(axis_splits) if axis_split]


def extent_of(axis_split):
    return axis_split.extent or max(window.length for window in axis_split.windows)


def random_split(splittable, draw, regions=4, *, along_slices=False):
    """A split of regions from random seeds, or `None` if they make no loop."""
    nodes = splittable.graph.nodes
    sizes = sorted({splittable.elements[v] for n in splittable.rules for v in nodes[n].outputs})
    least = 1 if along_slices else draw.choice(sizes or [1])
    large = Regions(splittable, least).large
    if along_slices:
        axes = [(large.index(v), axis) for v, axis in sorted(splittable.sliced_axes) if v in large]
        seeds = draw.sample(axes, min(len(axes), 2))
    else:
        picked = draw.choices(range(len(large)), k=regions if large else 0)
        shapes = ((at, splittable.shapes[large[at]]) for at in picked)
        seeds = [(at, draw.randrange(len(shape))) for at, shape in shapes if shape]
    chunkings = [
        Chunking(
            draw.randint(1, splittable.planned(loop.extent) - 1),
            body_overhead=draw.choice([None, None, None, 1.0]),
        )
        for loop in layout_for(splittable, least, seeds).loops
    ]
    return Split(least, tuple(seeds), tuple(chunkings)) if chunkings else None
