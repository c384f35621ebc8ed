"""Builds the ops that compute one tile of a region. `search/tiles.py` explains tiles."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine, Shifted
from memsaver.search.chunk_loop import Loop, Run, Store
from memsaver.search.tiles import Side, Tile
from memsaver.tf.private import xla
from memsaver.tf.splitting import formulas, stores
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.chunks import Call, Chunk, copied, neutral, sum_dtype
from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.size_tensors import times, vector
from memsaver.tf.splitting.sizes import Dims
from memsaver.tf.splitting.spans import Spans

_TAKE_A_SIZE = (
    "ResizeBilinear",
    "ResizeBicubic",
    "ResizeNearestNeighbor",
    "ResizeNearestNeighborGrad",
)


class TileSpans(Spans):
    """The tiles of one loop, for any sizes that the step is called with.

    The loop counts its tiles. A larger image has more of them, of the planned size. A call that
    broadcasts an unknown size has one tile, which is the whole.
    """

    def __init__(self, loop: Loop, analysis: SplitAnalysis, side: int) -> None:
        self._loop, self._analysis, self._sizes = loop, analysis, analysis.sizes
        sizes, found = self._sizes, []
        dims = {n for i in loop.axis_splits for each, _ in self._cut_tensors(i) for n in each}
        are_nominal = {self._are_equal(size, sizes.nominal(size)) for size in dims} - {1}
        self.may_cut = sizes.derive(formulas.least, 1, *sorted(are_nominal))
        for axis, grid in zip(loop.tile_axes, loop.tile(side).grids, strict=True):
            rooms = (sizes.strided(room.length, -room.after, room.unit) for room in axis.rooms)
            extent = sizes.derive(formulas.least, *dict.fromkeys(rooms))
            spare = sizes.derive(formulas.most, 0, sizes.total(extent, -grid.lead - grid.size))
            slack = self._either(self.may_cut, spare, 0)
            tiles = sizes.strided(slack, 2 * grid.size - 1, grid.size)
            found.append(grid._replace(slack=slack, tiles=tiles))
        self.tile = Tile(found)
        self.extent, self.chunk = self.tile.count, 1

    def as_one(self) -> "TileSpans":
        whole = copy.copy(self)
        whole.tile = Tile([grid._replace(slack=0, tiles=1) for grid in self.tile.grids])
        return whole

    def edges(self, sizes: Any) -> list[Size]:
        return [0, sizes[self.tile.count]]

    def folded(self, dims: Dims, cut: Cut) -> Dims:
        return self.layout(dims, cut)[0]

    def layout(self, dims: Dims, cut: Cut, labels: Any = None) -> tuple[Dims, list[Side]]:
        """Return a shape of few axes, in which each strip is an inner one, and the sides in it."""
        nominal = tuple(map(self._sizes.nominal, dims))
        (view, _), sides = self.tile.view(nominal, cut), self.tile.sides(nominal, cut, labels)
        axes, shape, places = sorted(side.axis for side in sides), list[int](), {}
        for earlier, axis in itertools.pairwise([-1, *axes]):
            between = math.prod(view[earlier + 1 : axis])
            shape += [between] * (between != 1 or not shape)
            places[axis] = len(shape)
            shape.append(view[axis])
        shape.append(math.prod(view[axes[-1] + 1 :]))
        if dims != nominal:  # if they differ in a call, the tile is the whole, in any shape
            real = [math.prod(dims), *[1] * (len(shape) - 1)]
            shape = [self._either(self.may_cut, *pair) for pair in zip(shape, real, strict=True)]
        return tuple(shape), [
            replace(side, axis=(at := places[side.axis]), length=self._shorter(shape[at], side))
            for side in sides
        ]

    def dims(self, dims: Dims, cut: Cut) -> Dims:
        """Return the sizes of a tensor's tile."""
        nominal = tuple(map(self._sizes.nominal, dims))
        found, strips = list(nominal), filter(None, cut.strips)
        lengths = filter(None, cut.lengths(nominal))
        for strip, length, side in zip(strips, lengths, self.tile.sides(nominal, cut), strict=True):
            found[strip.axis] = found[strip.axis] // length * self._shorter(length, side)
        pairs = zip(found, dims, nominal, strict=True)
        return tuple(
            n if real == a else self._either(self.may_cut, n, real) for n, real, a in pairs
        )

    def _shorter(self, length: int, side: Side) -> int:
        return self._sizes.total(length, -side.grid.slack * side.unit)


class TileChunk(Chunk):
    """The `Emitter` for a loop over tiles. Its `start` is the tile's number."""

    spans: TileSpans

    def __post_init__(self) -> None:
        super().__post_init__()
        self._places: dict[Side, Sequence[Size]] = {}
        self._masked: dict[tuple, tf.Tensor] = {}

    def dims(self, dims: Dims, cut: Cut | None) -> list[Size]:
        return [self.sizes[size] for size in (self.spans.dims(dims, cut) if cut else dims)]

    def sliced(self, whole: tf.Tensor, dims: Dims, cut: Cut) -> tf.Tensor:
        folded, sides = self.spans.layout(dims, cut)
        corner, shape = self._box(folded, sides)
        part = tf.slice(tf.reshape(whole, self.shape(folded)), vector(corner), vector(shape))
        return tf.reshape(part, self.shape(dims, cut))

    def run(self, instruction: Run, inputs: Sequence[tf.Tensor | None]) -> Sequence[tf.Tensor]:
        index, inputs = instruction.node, list(inputs)
        for slot, (value, cut) in enumerate(instruction.reads):
            if cut and instruction.masked:
                labels = cut.label(self.analysis.splittable.rules[index].inputs[slot])
                inputs[slot] = self._mask(inputs[slot], value, cut, labels, instruction.masked)
        call = self.call(index, inputs)
        op = call.op
        if op.type in _TAKE_A_SIZE:
            size = vector(self.dims(call.dims, call.cut)[1:3])
            return copied(op, [call.read(0), size]).outputs
        if op.type in ("Split", "SplitV") and len(op.outputs) == 1:
            return [call.read(op.type == "Split")]
        if op.type.startswith("StridedSlice"):
            return self._strided_slice(call)
        if op.type == "Mean" and instruction.masked:
            return self._share_of_a_mean(call)
        return self._copy(call) if op.type == "MatMul" else self.made(call)

    def store(self, instruction: Store, total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        folded, sides = self.spans.layout(self._shapes[instruction.value], instruction.cut)
        corner, shape = map(vector, self._box(folded, sides))
        part = tf.cast(tf.reshape(part, shape), total.dtype)
        if self.extracted.target.compiled:  # XLA needs the same shapes for every tile
            part = tf.where(self._is_kept(sides, len(folded)), part, tf.slice(total, corner, shape))
            return xla.dynamic_update_slice(total, part, corner)
        # The end of the tile is wrong too, but later tiles write over that.
        firsts = [0] * len(folded)
        for side in sides:
            firsts[side.axis] = self._place(side)[1]
        part, strides = tf.slice(part, vector(firsts), shape - vector(firsts)), [1] * len(folded)
        return stores.stored_in_place(
            total, corner + vector(firsts), corner + shape, tf.constant(strides), part
        )

    def _place(self, side: Side) -> Sequence[Size]:
        """Return where the tile starts, and the range that `Side.kept` gives."""
        if side not in self._places:
            size, grid = self.sizes, side.grid
            real = replace(
                side,
                length=size[side.length],
                unit=size[side.unit],
                period=size[side.period],
                grid=grid._replace(slack=size[grid.slack], tiles=size[grid.tiles]),
            )
            start = real.start(self.start, formulas.least)
            self._places[side] = start, *real.kept(self.start, formulas.least)
        return self._places[side]

    def _box(self, folded: Dims, sides: Sequence[Side]) -> tuple[list[Size], list[Size]]:
        corner: list[Size] = [0] * len(folded)
        shape = self.dims(folded, None)
        for side in sides:
            corner[side.axis], shape[side.axis] = self._place(side)[0], self.sizes[side.length]
        return corner, shape

    def _is_kept(self, sides: Sequence[Side], rank: int) -> tf.Tensor:
        tests = []
        for side in sides:
            (_, first, end), places = self._place(side), tf.range(self.sizes[side.length])
            shape = [-1 if axis == side.axis else 1 for axis in range(rank)]
            tests.append(tf.reshape((places >= first) & (places < end), shape))
        return functools.reduce(operator.and_, tests)

    def _mask(self, part: Any, value: int, cut: Cut, labels: Any, combine: Combine) -> tf.Tensor:
        dims = self._shapes[value]
        folded, sides = self.spans.layout(dims, cut, labels)
        if (key := (id(part), *sides, combine)) not in self._masked:
            filler = tf.constant(neutral(combine, part.dtype), part.dtype)
            flat = tf.reshape(part, vector(self._box(folded, sides)[1]))
            kept = tf.where(self._is_kept(sides, len(folded)), flat, filler)
            self._masked[key] = tf.reshape(kept, self.shape(dims, cut))
        return self._masked[key]

    def _strided_slice(self, call: Call) -> Sequence[tf.Tensor]:
        """Build a strided slice or its gradient, with the tile's own end for each range."""
        op, is_gradient = call.op, call.op.type.endswith("Grad")
        whole, (dims, cut) = [each[:2] for each in call.cut_tensors][:: -1 if is_gradient else 1]
        rule = self.analysis.splittable.rules[call.index]
        labels, lengths = (
            (rule.inputs[-1] if is_gradient else rule.outputs[0]),
            self.dims(dims, cut),
        )
        inputs = list(map(call.read, range(len(call.inputs))))
        masks = {name: op.get_attr(name) for name in ("begin_mask", "end_mask")}
        for strip in filter(None, cut.strips):
            if isinstance(label := labels[strip.axis], Shifted):
                entry = label.of[1]  # type: ignore[index]
                for slot, bound in ((1, label.start), (2, label.start + lengths[strip.axis])):
                    bounds = tf.unstack(inputs[slot])
                    bounds[entry] = tf.cast(bound, inputs[slot].dtype)
                    inputs[slot] = tf.stack(bounds)
                masks = {name: mask & ~(1 << entry) for name, mask in masks.items()}
        if is_gradient:
            inputs[0] = self.shape(*whole, op.inputs[0].dtype)
        return copied(op, inputs, **{name: {"i": mask} for name, mask in masks.items()}).outputs

    def _share_of_a_mean(self, call: Call) -> Sequence[tf.Tensor]:
        (mean,), ((dims, cut, _),) = self._copy(call), call.cut_tensors
        dtype, axes = sum_dtype(mean.dtype), {strip.axis for strip in cut.strips if strip}
        part, whole = (times(*(self.dims(dims, c)[a] for a in axes)) for c in (cut, None))
        return [tf.cast(mean, dtype) * (tf.cast(part, dtype) / tf.cast(whole, dtype))]


def spans_of(loop: Loop, analysis: SplitAnalysis, chunk: int) -> Spans:
    return (TileSpans if loop.tile_axes else Spans)(loop, analysis, chunk)


def emitter_of(loop: Loop) -> type[Chunk]:
    return TileChunk if loop.tile_axes else Chunk
