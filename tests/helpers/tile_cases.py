"""Random stacks of layers over images, and random tiles for them. For any framework."""

import random
from typing import NamedTuple

from memsaver.search.regions import Regions
from memsaver.search.split import Chunking, Split, layout_for
from memsaver.search.tile_regions import add_tiles

CHANNELS = 4
KINDS = [
    *("convolution", "grouped", "depthwise", "transposed", "max", "average", "pad", "mirror"),
    *("crop", "nearest", "linear", "shuffle", "skip", "norm", "excite", "rows"),
]
ENDINGS = ["image", "mean", "max", "gram"]


class Layer(NamedTuple):
    """A kind of layer, with a number for each spatial axis. A kind uses those that it needs."""

    kind: str
    sizes: tuple
    strides: tuple
    dilations: tuple
    befores: tuple
    afters: tuple
    variant: int


class Stack(NamedTuple):
    batch: int
    sides: tuple
    layers: list
    ending: str


def random_stack(seed):
    """The first layer goes through all kinds as the seed counts up."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    sides = [draw.randint(*{1: (150, 260), 2: (60, 110), 3: (50, 70)}[rank]) for _ in range(rank)]
    if rank == 3:  # a short axis keeps a volume quick
        sides[draw.randrange(3)] = draw.randint(18, 24)

    def layer(kind, most_stride):
        def each(low, high):
            return tuple(draw.randint(low, high) for _ in sides)

        numbers = each(1, 4), each(1, most_stride), each(1, 2), each(0, 3), each(0, 3)
        return Layer(kind, *numbers, draw.randrange(12))

    later = [
        layer(draw.choice(KINDS), 1 + (rank < 3 and not at)) for at in range(draw.randint(0, 2))
    ]
    layers = [layer(KINDS[seed % len(KINDS)], 3 - (rank == 3)), *later]
    return Stack(draw.choice([1, 1, 2]), tuple(sides), layers, draw.choice(ENDINGS))


def random_tiles(splittable, seed):
    """A split into tiles, whether or not they pay. Some loop has more than one."""
    draw = random.Random(seed)
    top = max(splittable.elements[value] for value in splittable.sliding_axes)
    regions = Regions(splittable, top // draw.choice([1, 5, 100, 100]))
    regions.saving = lambda region: region.axis_splits
    add_tiles(regions, draw.randint(1, 3), draw.choice([1, 1, 2, 20]), seed % 4 == 3)
    least, tiles = min(map(splittable.elements.__getitem__, regions.large)), regions.found
    seeds = tuple(region.seed for region in tiles)
    loops = layout_for(splittable, least, (), seeds).loops
    sides = [max(splittable.planned(loop.extent) // draw.randint(3, 7), 1) for loop in loops]
    assert max(loop.chunks(side) for loop, side in zip(loops, sides, strict=True)) > 1
    return Split(least, (), tuple(map(Chunking, sides)), seeds)
