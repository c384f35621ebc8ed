"""`Split`: which regions of a step run as loops over chunks, and how large the chunks are.

What a backend supplies is a `Splittable` (machine/splittable.py): the shape and item size of each
value, and a `Rule` for each node that it can run on a chunk. Give none to a node that is kept for
any reason, is among the fixed ones, or reads from another device. Scalars need no rule.

`choose_split` (splitting.py) returns a `Split`, which is plain data. `loops_of` turns it into a
`Layout`. To carry that out, drop the nodes in `Layout.replaced`, and build each `Loop` with its
`Chunking`:

- It runs `loop.instructions` (chunk_loop.py) for each start in `range(0, loop.extent,
  chunking.chunk)`. The last chunk may be shorter. If the loop has windows, the range covers
  them all. A loop with `tile_axes` runs them for each tile instead (tiles.py). `Loop.stretches`
  lists the chunks or the tiles.
- It comes after `loop.after`, and whatever came after `loop.stands_for` comes after it.
- `planning/loop_bodies.py` schedules its body, and gives the cost of the loop as one op. The
  search assumes that this op is never recomputed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from memsaver.core.graph import Graph, Schedule
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import simulate
from memsaver.machine.splittable import Splittable
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.regions import Regions, Seed, TileSeed
from memsaver.search.split_loops import Layout, lay_out
from memsaver.search.tile_regions import grow_tiles

LEAST_PEAK_BYTES = 16 * 2**20  # a step with a lower plain peak is not worth a loop's overhead
LEAST_TENSOR_BYTES = 2**20  # nor is a step that has no tensor this large


@dataclass(frozen=True)
class Chunking:
    """A loop's chunk size, and the limits for recomputation inside its body.

    With neither limit, nothing is recomputed there.
    """

    chunk: int  # how many units of `Loop.extent` one chunk has
    body_bytes: int | None = None
    body_overhead: float | None = None


@dataclass(frozen=True)
class Split:
    """The chosen split, as plain data from which `loops_of` rebuilds the loops."""

    least_elements: int  # `layout_for` explains this and `seeds`
    seeds: tuple[Seed, ...]
    chunkings: tuple[Chunking, ...]  # one for each loop
    tiles: tuple[TileSeed, ...] = ()


def may_gain(graph: Graph) -> bool:
    """Return whether a step is large enough for splitting to be worth trying."""
    largest = max((value.bytes for value in graph.values), default=0)
    return (
        largest >= LEAST_TENSOR_BYTES
        and simulate(graph, graph.plain).peak_bytes >= LEAST_PEAK_BYTES
    )


def layout_for(
    splittable: Splittable,
    least_elements: int,
    seeds: Sequence[Seed],
    tiles: Sequence[TileSeed] = (),
) -> Layout:
    """Return the loops over chunks for the regions that `seeds` describe, one region for each seed.

    A value is large if it has at least `least_elements` elements and its producer can be split. A
    seed is a pair: an index into the list of large values, and an axis of that value. Its region is
    found by following that axis through the neighbouring large values (`Regions.grow`). The regions
    of `tiles` come first.

    Raises `ValueError` if the step has no such value or axis, as when the seeds come from a plan
    for another step. Results are cached on `splittable`.
    """
    if (key := (least_elements, tuple(seeds), tuple(tiles))) in splittable.layouts:
        return splittable.layouts[key]
    regions = Regions(splittable, least_elements)
    for value, axes in [*((v, (axis,)) for v, axis in seeds), *((t.value, t.axes) for t in tiles)]:
        rank = len(splittable.shapes[regions.large[value]]) if value < len(regions.large) else 0
        if value < 0 or not axes or len(set(axes) & set(range(rank))) < len(axes):
            raise ValueError("it splits a tensor that the step does not have")
    for tile_seed in tiles:
        regions.add(grow_tiles(regions, tile_seed))
    for value, axis in seeds:
        regions.add(regions.grow((value, axis)))
    layout = splittable.layouts[key] = lay_out(regions)
    assert layout
    return layout


def loops_of(splittable: Splittable, split: Split) -> Layout:
    """Return the loops of a split.

    Raises `ValueError` if the split does not suit this step: a seed does not exist, or there is not
    exactly one valid chunking for each loop.
    """
    layout = layout_for(splittable, split.least_elements, split.seeds, split.tiles)
    if len(layout.loops) != len(split.chunkings) or any(c.chunk < 1 for c in split.chunkings):
        raise ValueError("it splits the step into other loops")
    return layout


def schedule_body(body: Graph, chunking: Chunking, *, rough: bool = False) -> Schedule:
    if chunking.body_bytes is None and chunking.body_overhead is None:
        return low_peak_order(body)
    limits = chunking.body_bytes, chunking.body_overhead
    return choose_schedule(body, Mode.AUTO, *limits, rough=rough)
