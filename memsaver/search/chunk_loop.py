"""A loop over chunks, as a small program that is the same for every framework.

For each chunk the program slices inputs, runs ops, stores or accumulates outputs, and frees what is
no longer needed. A backend supplies an `Emitter`, which has a method for each of the first four.
The *total* of an output is the whole tensor in which the loop collects it.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from memsaver.machine.cuts import AxisSplit, Cut, Window
from memsaver.machine.labels import Combine
from memsaver.machine.splittable import Splittable
from memsaver.search.regions import made_as, uncut_seconds
from memsaver.search.tiles import Tile, TileAxis, grids, tile_axes

SUM_ITEM_BYTES = 4  # partial sums of a narrower dtype are accumulated in one of this size

T = TypeVar("T")  # whatever stands for a tensor in a backend
Part = tuple[int, Cut | Combine | None]
"""One chunk's share of a value: a slice of it, a partial result, or with `None` all of it."""


class Slice(NamedTuple):
    """Take the chunk's part of a whole value, for `node` to read."""

    node: int
    value: int
    cut: Cut


class Run(NamedTuple):
    """Run a node's op on the chunk.

    On a tile, it makes either cuts or partial results, and any other output is not wanted. For
    partial results, the op must see `masked`'s neutral element wherever `Side.kept` leaves off.
    """

    node: int
    reads: tuple[tuple[int, Cut | None], ...]
    makes: tuple[Part, ...]

    @property
    def masked(self) -> Combine | None:
        is_tiled = any(cut and cut.strips for _, cut in self.reads)
        return next((m for _, m in self.makes if is_tiled and isinstance(m, Combine)), None)


class Store(NamedTuple):
    """Write the chunk's part of an output into its total, in place. A tile writes what it owns."""

    node: int
    value: int
    cut: Cut


class Accumulate(NamedTuple):
    """Combine the chunk's partial result with an output's total, in place."""

    node: int
    value: int
    combine: Combine


class Free(NamedTuple):
    node: int
    part: Part


Instruction = Slice | Run | Store | Accumulate | Free


class Emitter(Protocol[T]):
    """Carries out the instructions for one chunk, or builds the framework's ops that will."""

    def slice(self, instruction: Slice) -> T: ...

    def run(self, instruction: Run, inputs: Sequence[T | None]) -> Sequence[T]:
        """Return the op's outputs. `inputs` has `None` for each value that the op reads whole.

        An op that holds a size, such as a reshape, must get the chunk's. One whose result depends
        on the position, such as a random draw, must make the chunk's part of it.
        """

    def store(self, instruction: Store, total: T, part: T) -> T: ...

    def accumulate(self, instruction: Accumulate, total: T, term: T) -> T: ...


@dataclass
class Lowering(Generic[T]):
    """Passes instructions to an emitter, and holds the tensors that they hand to each other."""

    emitter: Emitter[T]
    totals: dict[int, T]  # by value
    parts: dict[Part, T] = field(default_factory=dict)

    def emit(self, *instructions: Instruction) -> None:
        emitter, totals, parts = self.emitter, self.totals, self.parts
        for each in instructions:
            match each:
                case Slice(_, value, cut):
                    parts[value, cut] = emitter.slice(each)
                case Run(_, reads, makes):
                    inputs = [parts[value, cut] if cut else None for value, cut in reads]
                    parts.update(zip(makes, emitter.run(each, inputs), strict=True))
                case Store(_, value, cut):
                    totals[value] = emitter.store(each, totals[value], parts[value, cut])
                case Accumulate(_, value, combine):
                    totals[value] = emitter.accumulate(each, totals[value], parts[value, combine])
                case Free(_, part):
                    del parts[part]


class Chunk(NamedTuple):
    """Computes the shapes of a chunk that covers `size` of a loop's `extent` units.

    It works only on shapes whose sizes are all known.
    """

    size: int
    extent: int
    like: int = 0  # where it starts, or a chunk that has as much of each window

    def overlap(self, window: Window | None) -> tuple[int, int]:
        """Return the range of the chunk's own units that lies in a window."""
        if window is None:
            return 0, self.size
        start, end = window.start - self.like, window.start + window.length - self.like
        return min(max(start, 0), self.size), min(max(end, 0), self.size)

    def covered(self, cut: Cut) -> int:
        """Return how many units the chunk has of a tensor."""
        start, end = self.overlap(cut.window)
        return end - start

    def first(self, cut: Cut, start: Any) -> Any:
        """Return the first unit of a tensor in the chunk that starts at `start`."""
        if cut.window is None:
            return start
        return start + (self.overlap(cut.window)[0] - cut.window.start)

    def lead(self, cut: Cut, other: Cut) -> int:
        """Return how many units later the chunk's part of one tensor starts than another's."""
        if not (self.covered(cut) and self.covered(other)):
            return 0
        return self.overlap(cut.window)[0] - self.overlap(other.window)[0]

    def shape(self, whole: Sequence[int], cut: Cut) -> tuple[int, ...]:
        size = cut.groups * self.unit(whole, cut) * self.covered(cut)
        return (*whole[: cut.axis], size, *whole[cut.axis + 1 :])

    def unit(self, whole: Sequence[int], cut: Cut) -> int:
        """Return how many indices one unit of the extent covers, along `Cut.grouped_axis`."""
        return whole[cut.axis] // cut.groups // (cut.window.length if cut.window else self.extent)


class Stretch(NamedTuple):
    """Chunks in a row whose tensors all have the same shapes. The first starts at `chunk.like`."""

    chunk: Chunk | Tile
    chunks: int


def stretches(extent: int, windows: Sequence[Window], size: int) -> list[Stretch]:
    """Divide a loop into chunks of `size`, of which the last may be shorter. No size is unknown."""
    first = min((window.start for window in windows), default=0)
    end = max((window.start + window.length for window in windows), default=extent)
    chunks = (Chunk(min(size, end - start), extent, start) for start in range(first, end, size))
    alike = itertools.groupby(chunks, lambda chunk: (chunk.size, *map(chunk.overlap, windows)))
    return [Stretch(next(group), 1 + sum(1 for _ in group)) for _, group in alike]


def local_indices(indices: Any, groups: int, group_size: Any, first: Any, count: Any) -> tuple:
    """Return which indices of a whole axis fall in a chunk, and the chunk's own index for those.

    The axis has `groups` of `group_size`, and the chunk has `count` of each, from `first` on.
    """
    within = (indices % group_size if groups > 1 else indices) - first
    local = indices // group_size * count + within if groups > 1 else within
    return (within >= 0) & (within < count), local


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
        if self.tile_axes:
            return self.tile(chunk).count
        return -(-self.splittable.planned(self.extent) // chunk)

    @functools.cached_property
    def tile_axes(self) -> list[TileAxis]:
        """Empty unless the loop runs over tiles. A chunk size is then the longest side of one."""
        return tile_axes(self.splittable, self.axis_splits, self.outputs)

    def tile(self, side: int) -> Tile:
        return Tile(grids(self.tile_axes, side, self.splittable.planned))

    def stretches(self, chunk: int) -> list[Stretch]:
        if self.tile_axes:
            return [Stretch(self.tile(chunk), self.chunks(chunk))]
        return stretches(self.extent, self.windows, chunk)

    def made_as(self, value: int) -> Cut | Combine | None:
        return made_as(self.splittable, self.axis_splits, value)

    def is_inside(self, value: int, cut: Cut | None) -> bool:
        """Return whether the body computes this cut of a value, and need not read the whole one."""
        return cut is not None and self.made_as(value) == cut

    @functools.cached_property
    def windows(self) -> list[Window]:
        return sorted({window for each in self.axis_splits.values() for window in each.windows})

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
        """The nodes that must run before the loop, by the `Node.after` of its own nodes.

        Each is either in no loop, or in the `stands_for` of an earlier loop.
        """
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

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        """What the loop does for each chunk."""
        return _with_frees(list(self._work()))

    def _work(self) -> Iterator[Slice | Run | Store | Accumulate]:
        present, outputs = set[Part](), set(self.outputs)
        for index, axis_split in self.axis_splits.items():
            node = self.splittable.graph.nodes[index]
            reads = tuple(zip(node.inputs, axis_split.inputs, strict=True))
            for value, cut in reads:
                if cut and (value, cut) not in present:
                    present.add((value, cut))
                    yield Slice(index, value, cut)
            makes = tuple(zip(node.outputs, axis_split.outputs, strict=True))
            present.update(makes)
            for wanted in self._apart(makes) if self.tile_axes else [makes]:
                yield Run(index, reads, wanted)
            for value, made in makes:
                if value in outputs and isinstance(made, Cut):
                    yield Store(index, value, made)
                elif value in outputs and isinstance(made, Combine):
                    yield Accumulate(index, value, made)

    def _apart(self, makes: tuple[Part, ...]) -> list[tuple[Part, ...]]:
        """Return an op's cuts and its partial results apart, as only the latter need masks."""
        cuts = tuple((v, made if isinstance(made, Cut) else None) for v, made in makes)
        sums = tuple((v, made if isinstance(made, Combine) else None) for v, made in makes)
        if makes in (cuts, sums):
            return [makes]
        read = {v for v, _ in makes for r, _ in self.splittable.readers[v] if r in self.axis_splits}
        is_read = any(made and (v in read or v in self.outputs) for v, made in cuts)
        return [cuts] * is_read + [sums] * any(made and v in self.outputs for v, made in sums)


def _with_frees(work: list[Slice | Run | Store | Accumulate]) -> list[Instruction]:
    """Free each part after the last instruction that makes or reads it."""
    last_use: dict[Part, int] = {}
    for position, each in enumerate(work):
        if isinstance(each, Run):
            parts = [*(part for part in each.reads if part[1]), *each.makes]
        else:
            parts = [each[1:]]
        last_use.update(dict.fromkeys(parts, position))
    groups: list[list[Instruction]] = [[each] for each in work]
    for part, position in last_use.items():
        groups[position].append(Free(work[position].node, part))
    return [each for group in groups for each in group]
