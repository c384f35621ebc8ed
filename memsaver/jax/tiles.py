"""Builds the body of a loop over tiles. `search/tiles.py` explains tiles."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax.chunks import Body
from memsaver.jax.program import Op
from memsaver.jax.resizing import resized
from memsaver.jax.rules import rule_of
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.search.tiles import Side, Tile


def _box(tile: Tile, cut: Cut, number: Any, whole: Any) -> tuple[Any, list[Any], list[int]]:
    """Return a tensor in the shape of its `Tile.view`, and the tile's corner and shape in that."""
    view, _ = tile.view(whole.shape, cut)
    corner, shape = [jnp.int32(0)] * len(view), list(view)
    for side in tile.sides(whole.shape, cut):
        corner[side.axis], shape[side.axis] = side.start(number, jnp.minimum), side.length
    return whole.reshape(view), corner, shape


def _take(tile: Tile, cut: Cut, number: Any, whole: Any) -> Any:
    part = jax.lax.dynamic_slice(*_box(tile, cut, number, whole), allow_negative_indices=False)
    return part.reshape(tile.shape(whole.shape, cut))


def _put(tile: Tile, cut: Cut, number: Any, whole: Any, part: Any) -> Any:
    view, corner, shape = _box(tile, cut, number, whole)
    old = jax.lax.dynamic_slice(view, corner, shape, allow_negative_indices=False)
    is_kept = _is_kept(tile.sides(whole.shape, cut), number, len(shape))
    new = jnp.where(is_kept, part.reshape(shape), old)
    written = jax.lax.dynamic_update_slice(view, new, corner, allow_negative_indices=False)
    return written.reshape(whole.shape)


def _is_kept(sides: Sequence[Side], number: Any, rank: int) -> Any:
    tests = []
    for side in sides:
        shape = [side.length if axis == side.axis else 1 for axis in range(rank)]
        first, end = side.kept(number, jnp.minimum)
        places = jax.lax.broadcasted_iota(jnp.int32, shape, side.axis)
        tests.append((places >= first) & (places < end))
    return functools.reduce(operator.and_, tests)


def _indices(tile: Tile, whole: Sequence[int], cut: Cut, number: Any) -> list[Any]:
    found = []
    for axis, size in enumerate(whole):
        own = Cut.tiled([s._replace(axis=0) if s and s.axis == axis else None for s in cut.strips])
        every = jnp.arange(size, dtype=jnp.int32)
        found.append(_take(tile, own, number, every) if own else every)
    return found


def _masked(
    shape: Sequence[int], sides: Sequence[Side], combine: Combine, number: Any, part: Any
) -> Any:
    filler = jnp.zeros((), part.dtype)
    if combine is Combine.AND or (combine is Combine.MIN and part.dtype == bool):
        filler = ~filler
    elif combine in (Combine.MAX, Combine.MIN) and part.dtype != bool:
        is_float = jnp.issubdtype(part.dtype, jnp.floating)
        limits = (jnp.finfo if is_float else jnp.iinfo)(part.dtype)
        extreme = limits.min if combine is Combine.MAX else limits.max
        # A type with no infinity keeps its extreme.
        infinite = jnp.array(float(extreme) * jnp.inf).astype(part.dtype) if is_float else extreme
        filler = jnp.where(infinite == infinite, infinite, jnp.array(extreme, part.dtype))
    kept = jnp.where(_is_kept(sides, number, len(shape)), part.reshape(shape), filler)
    return kept.reshape(part.shape)


class TileBody(Body):
    """The `Emitter` for a loop over tiles. The body's first input is the tile's number."""

    take, put, indices = staticmethod(_take), staticmethod(_put), staticmethod(_indices)

    def _operands(
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None]
    ) -> list[int]:
        """Mask the op's own operands for a partial result, which is after any fused ops."""
        found = super()._operands(op, cuts, made)
        combine = next((each for each in made if isinstance(each, Combine)), None)
        if combine and (rule := rule_of(self._step, op)):
            for slot, (value, cut) in enumerate(zip(op.inputs, cuts, strict=True)):
                if cut:
                    whole, labels = self._step.shape(value), cut.label(rule.inputs[slot])
                    shape = self._chunk.unfolded(whole, cut)
                    sides = self._chunk.sides(whole, cut, labels)
                    mask = functools.partial(_masked, shape, sides, combine)
                    output = self._new(value, cut)
                    found[slot] = self._add_own(op, "select_n", mask, [found[slot]], output)
        return found

    def _resized(
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None]
    ) -> Op:
        if op.kind == "slice":
            shape, starts = self._types[op.outputs[0]].shape, op.params["start_indices"]
            entries = zip(starts, shape, op.params["strides"] or [1] * len(shape), strict=True)
            limits = tuple(start + (size - 1) * stride + 1 for start, size, stride in entries)
            return replace(op, eqn=op.eqn.replace(params=op.params | {"limit_indices": limits}))
        if op.kind == "scatter-add" and made[0] is Combine.SUM:
            # Each masked index is 0. A GPU may lose updates to indices that it takes for unique.
            promises = {"unique_indices": False, "indices_are_sorted": False}
            return replace(op, eqn=op.eqn.replace(params=op.params | promises))
        tensors = list(zip((*op.inputs, *op.outputs), (*cuts, *made), strict=True))
        for at in () if op.kind == "pad" else range(len(self._chunk.grids)):
            pieces = [
                self._piece(value, Cut.tiled([cut.strips[at]]) if isinstance(cut, Cut) else None)
                for value, cut in tensors
            ]
            op = resized(op, pieces[: len(cuts)], pieces[len(cuts) :])
        return op
