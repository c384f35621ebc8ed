"""Splits gathers and scatters: their rules, and what they do on a chunk of an indexed axis.

They can be cut along the axes of their indices, along an axis that each slice covers whole, and
along an axis that they index, as `log_probabilities[arange(n), labels]` needs.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax.program import Op
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine, Indexed, Labels
from memsaver.machine.signatures import Shape, Signature, is_sparse_lookup
from memsaver.search.chunk_loop import Chunk, local_indices

Mode = jax.lax.GatherScatterMode


def gather_signature(op: Op, inputs: list[Any], outputs: list[Any]) -> Signature:
    numbers = op.params["dimension_numbers"]
    axes = numbers.start_indices_batching_dims, numbers.collapsed_slice_dims, numbers.offset_dims
    return Signature(*_labels(op, inputs + outputs, *axes), _sum_if_possible(op))


def scatter_signature(op: Op, inputs: list[Any], outputs: list[Any]) -> Signature:
    """Label a scatter. One that adds can also take its updates in chunks, as in `segment_sum`."""
    numbers = op.params["dimension_numbers"]
    batched = numbers.scatter_indices_batching_dims
    axes = batched, numbers.inserted_window_dims, numbers.update_window_dims
    (table, indices), (updates,) = _labels(op, inputs, *axes)
    combine = _sum_if_possible(op) if op.kind == "scatter-add" else None
    return Signature((table, indices, updates), (table,), combine)


def _labels(
    op: Op,
    shapes: Sequence[Shape],
    batched: Sequence[int],
    collapsed: Collection[int],
    window_axes: Sequence[int],
) -> tuple[list[Labels], list[Labels]]:
    """Return the labels of the table and the indices, and those of the slices that are moved."""
    table, indices, slices = shapes
    numbers, indexed = op.params["dimension_numbers"], _indexed_axes(op)
    in_table: dict[int, Hashable] = dict(zip(numbers.operand_batching_dims, batched, strict=True))
    in_slices: dict[int, Hashable] = dict.fromkeys(window_axes)
    windows = [axis for axis in range(len(table)) if axis not in in_table and axis not in collapsed]
    for axis, moved in zip(windows, window_axes, strict=True):
        if table[axis] == slices[moved] and axis not in indexed:
            in_table[axis] = in_slices[moved] = ("window", axis)
    index_type: Any = op.eqn.invars[1].aval
    if index_type.dtype in (jnp.int32, jnp.int64) and is_sparse_lookup(
        math.prod(table), math.prod(slices)
    ):
        in_table |= {axis: Indexed(axis) for axis in indexed if axis in collapsed}
    own = iter(range(len(indices) - 1))
    moved_labels = tuple(in_slices[a] if a in in_slices else next(own) for a in range(len(slices)))
    table_labels = tuple(map(in_table.get, range(len(table))))
    return [table_labels, (*range(len(indices) - 1), None)], [moved_labels]


def _indexed_axes(op: Op) -> Sequence[int]:
    numbers = op.params["dimension_numbers"]
    return numbers.start_index_map if op.kind == "gather" else numbers.scatter_dims_to_operand_dims


def _sum_if_possible(op: Op) -> Combine | None:
    kind: Any = op.eqn.outvars[0].aval
    return Combine.SUM if jnp.issubdtype(kind.dtype, jnp.number) else None


def on_indexed_chunk(
    op: Op,
    chunk: Chunk,
    whole: Shape,
    cut: Cut,
    start: Any,
    table: Any,
    indices: Any,
    *updates: Any,
) -> list[Any]:
    """Run a gather or a scatter on a chunk of an indexed axis of its table, whose shape is `whole`.

    A gather gives zeros for the indices in other chunks, and a scatter drops them.
    """
    column, unit = _indexed_axes(op).index(cut.axis), chunk.unit(whole, cut)
    given, past_the_end = indices[..., column], table.shape[cut.axis]
    clipped = jnp.clip(given, 0, whole[cut.axis] - 1)
    first, count = chunk.first(cut, start) * unit, chunk.covered(cut) * unit
    inside, local = local_indices(clipped, cut.groups, whole[cut.axis] // cut.groups, first, count)
    # An index that is out of range stays so, unless the op clips it.
    clips = op.params["mode"] == Mode.CLIP or (
        not updates and op.params["mode"] != Mode.FILL_OR_DROP
    )
    is_served = inside if clips else inside & (given == clipped)
    if updates and clips:  # the other columns must be clipped here, as the op is to drop
        indices = jnp.clip(indices, 0, _last_starts(op, table, updates[0]).astype(indices.dtype))
    own = jnp.where(is_served, local, past_the_end).astype(indices.dtype)
    indices = jnp.where(jnp.arange(indices.shape[-1]) == column, own[..., None], indices)
    params = op.params | {"unique_indices": False, "indices_are_sorted": False}
    if updates:
        return [
            op.eqn.primitive.bind(table, indices, *updates, **params | {"mode": Mode.FILL_OR_DROP})
        ]
    found = op.eqn.primitive.bind(
        table, indices, **params | {"mode": Mode.CLIP if clips else params["mode"]}
    )
    windows = op.params["dimension_numbers"].offset_dims
    inside = jnp.expand_dims(inside, windows)
    return [jnp.where(inside, found, jnp.zeros_like(found))]


def _last_starts(op: Op, table: Any, updates: Any) -> Any:
    """Return, for each column of a scatter's indices, the last index at which a window fits."""
    numbers = op.params["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in single else next(windows) for axis in range(table.ndim)]
    return jnp.array([table.shape[axis] - sizes[axis] for axis in _indexed_axes(op)])
