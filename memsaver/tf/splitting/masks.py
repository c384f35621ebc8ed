"""Builds the ops of a chunk so that an attention skips the keys which its mask hides.

`search/key_ranges.py` finds the ops that can, and `search/mask_bounds.py` the keys. The range of
keys differs from chunk to chunk, so XLA, which needs fixed shapes, cannot run this.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from memsaver.machine.cuts import Cut
from memsaver.search.chunk_loop import Run
from memsaver.search.key_ranges import Attention, Operand
from memsaver.search.mask_bounds import Interval, hidden_keys
from memsaver.tf.splitting import formulas
from memsaver.tf.splitting.chunks import Chunk
from memsaver.tf.splitting.einsums import Order
from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.size_tensors import SizeTensors, vector
from memsaver.tf.splitting.sizes import Derived, Dims

# A chunk skips keys only if it can skip one in this many. The allocator hands out a hole whole if
# it is under twice the size asked for, so one of many sizes near the largest would raise the peak.
_LEAST_SKIPPED = 4


@dataclass
class Checks:
    """What the checks in a loop's body need from the code that builds the loop."""

    # The ranges of keys to plan the body for, as the values of the ops that compute them.
    planned_values: dict[tf.Operation, np.int32] = field(default_factory=dict)
    # By value, the body's argument for its `extremes_of`, which is the same for all chunks.
    extremes: dict[int, tf.Tensor] = field(default_factory=dict)


def extremes_of(tensor: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.reduce_min(tensor), tf.reduce_max(tensor)])


class VisibleKeys:
    """TensorFlow's `KeyRange`. It builds the check, and then the attention's ops on the range."""

    def __init__(
        self,
        chunk: Chunk,
        checks: Checks,
        attention: Attention,
        read: Callable[[Operand], tf.Tensor],
    ) -> None:
        self._chunk, self._attention, self._read = chunk, attention, read
        self._reads: list[Operand] = []  # of the node that is being built
        self._bounds: dict[tuple, tuple[tf.Tensor, tf.Tensor]] = {}  # of slices, made once
        analysis = chunk.analysis
        axes = self._key_axes()
        keys = analysis.dims[attention.logits.value][-1]
        lengths = sorted({analysis.dims[value][axis] for value, axis in axes})

        is_hidden, is_exact = hidden_keys(attention, _Arrays(chunk, checks, attention, read))
        # Unknown sizes may differ, as when one is 1 and is broadcast. Nothing is skipped then.
        for length in set(lengths) - {keys}:
            is_exact &= tf.equal(chunk.sizes[length], chunk.sizes[keys])
        self._first, self._skipped = _range_to_run(is_hidden, is_exact, chunk.sizes[keys])
        # Planned for all keys but one, the body has its largest tensors, and slices still copy.
        skipped = min(analysis.sizes.planned(keys) - 1, 1)
        checks.planned_values |= {self._first.op: np.int32(0), self._skipped.op: np.int32(skipped)}

        # The ops are built as for any chunk, from sizes in which each key axis is a new unknown.
        new = analysis.sizes.new
        shorter = {
            n: new(Derived(formulas.total, (n,)), analysis.sizes.planned(n)) for n in lengths
        }
        self._counts = {n: chunk.sizes[n] - self._skipped for n in lengths}
        known = {shorter[n]: self._counts[n] for n in lengths}
        dims = list(analysis.dims)
        for value, axis in axes:
            dims[value] = _with_size(dims[value], axis, shorter[analysis.dims[value][axis]])
        sizes = SizeTensors(
            analysis.sizes, lambda n: known[n] if n in known else chunk.sizes[n], derives=False
        )
        self._on_range = replace(
            chunk, analysis=replace(analysis, dims=dims), sizes=sizes, capture=self._capture
        )

    def _key_axes(self) -> set[tuple[int, int]]:
        """Return each value that the attention's nodes read or make, with its key axis."""
        attention, found = self._attention, set[tuple[int, int | None]]()
        for node in attention.key_splits:
            found.update((each.value, each.key_axis) for each in attention.reads[node])
            found.add((attention.output(node), attention.key_axis(node)))
        return {(value, axis) for value, axis in found if axis is not None}

    def run(self, instruction: Run, inputs: Sequence[tf.Tensor | None]) -> tf.Tensor:
        self._reads, parts = self._attention.reads[instruction.node], list(inputs)
        arranged = self._chunk.einsums.get(instruction.node)
        transposed = {slot for slot, order in arranged.operands if order} if arranged else set()
        for slot, operand in enumerate(self._reads):
            if parts[slot] is not None or slot in transposed:
                continue
            if operand.key_axis is not None:
                parts[slot] = self._narrowed(self._read(operand), operand)
            elif operand.cut:
                parts[slot] = self._read(operand)
        return self._on_range.run(instruction, parts)[0]

    def _capture(self, value: int, order: Order) -> tf.Tensor:
        """Return a whole value, narrowed if it is one that an `Einsum` reads transposed."""
        whole = self._chunk.capture(value, order)
        for operand in self._reads if order else ():
            if operand.value == value and not operand.cut and operand.key_axis is not None:
                return self._narrowed(whole, operand, order)
        return whole

    def _narrowed(self, tensor: tf.Tensor, operand: Operand, order: Order = ()) -> tf.Tensor:
        assert operand.key_axis is not None
        axis = order.index(operand.key_axis) if order else operand.key_axis
        rank = len(self._chunk.analysis.dims[operand.value])
        count = self._counts[self._chunk.analysis.dims[operand.value][operand.key_axis]]
        if (key := (rank, axis, id(count))) not in self._bounds:
            begin = _with_size((0,) * rank, axis, self._first)
            self._bounds[key] = vector(begin), vector(_with_size((-1,) * rank, axis, count))
        return tf.slice(tensor, *self._bounds[key])

    def padded(self, instruction: Run, tensor: tf.Tensor) -> tf.Tensor:
        ((value, cut),), axis = instruction.makes, self._attention.key_axis(instruction.node)
        assert axis is not None
        dims = self._chunk.analysis.dims[value]
        if (arranged := self._chunk.einsums.get(instruction.node)) and arranged.result:
            axis, dims = arranged.result.index(axis), tuple(dims[a] for a in arranged.result)
        margins = [0] * 2 * len(dims)
        margins[2 * axis : 2 * axis + 2] = self._first, self._skipped - self._first
        padded = tf.pad(tensor, tf.reshape(vector(margins), (-1, 2)))
        return tf.reshape(padded, self._chunk.shape(dims, cut if isinstance(cut, Cut) else None))


def _with_size(dims: Dims, axis: int, size: Size) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


def _range_to_run(is_hidden: tf.Tensor, is_exact: tf.Tensor, keys: Size) -> tuple[tf.Tensor, ...]:
    """Return the first visible key, and how many keys lie outside the range of the visible ones."""
    positions = tf.range(keys)
    is_hidden &= is_exact
    first = tf.minimum(tf.reduce_min(tf.where(is_hidden, keys, positions)), keys)
    last = tf.maximum(tf.reduce_max(tf.where(is_hidden, -1, positions)), -1)
    count = last + 1 - first
    # An empty chunk sees no key, and skips none.
    skips = tf.cast((count > 0) & (count <= keys - keys // _LEAST_SKIPPED), tf.int32)
    return skips * first, skips * (keys - count)


class _Arrays:
    """TensorFlow's `Arrays`. Its minima and maxima propagate NaN."""

    def __init__(
        self,
        chunk: Chunk,
        checks: Checks,
        attention: Attention,
        read: Callable[[Operand], tf.Tensor],
    ) -> None:
        self.minimum, self.maximum, self.where = tf.minimum, tf.maximum, tf.where
        self._read, self._chunk, self._tensors = read, chunk, chunk.extracted.tensors
        self._axes, self._extremes = functools.cache(vector), checks.extremes
        is_wide = any(self._tensors[value].dtype == tf.float64 for value in attention.values)
        self._dtype = tf.float64 if is_wide else tf.float32

    def read(self, operand: Operand) -> tf.Tensor:
        tensor = self._read(operand)
        tensor.set_shape([None] * len(self._chunk.analysis.dims[operand.value]))
        return tensor

    def extremes(self, tensor: tf.Tensor, axes: Sequence[int] | None = None) -> Interval:
        if tensor.shape.rank == 0:
            return Interval(*[tf.cast(tensor, self._dtype)] * 2)
        pair = tf.reduce_min, tf.reduce_max
        if tensor.dtype.is_bool and axes == [tensor.shape.rank - 1]:
            pair = tf.reduce_all, tf.reduce_any
        elif tensor.dtype.is_bool:  # Eigen reduces outer axes of floats four times as fast
            tensor = tf.cast(tensor, tf.float32)
        over = self._axes(tuple(range(tensor.shape.rank) if axes is None else axes))
        return Interval(*(tf.cast(reduce(tensor, over), self._dtype) for reduce in pair))

    def overall(self, operand: Operand) -> Interval:
        dtype = self._tensors[operand.value].dtype
        if operand.cut or operand.key_axis is None or dtype.is_bool:
            return self.extremes(self.read(operand))
        if operand.value not in self._extremes:
            self._extremes[operand.value] = tf.compat.v1.placeholder(dtype, [2], "argument")
        return Interval(*tf.unstack(tf.cast(self._extremes[operand.value], self._dtype)))

    def length(self, operand: Operand, axis: int) -> tf.Tensor:
        chunk = self._chunk
        size = chunk.dims(chunk.analysis.dims[operand.value], operand.cut)[axis]
        return tf.cast(size, self._dtype)

    def constant(self, number: float) -> tf.Tensor:
        return tf.constant(number, self._dtype)

    def rounded(self, bound: tf.Tensor, value: int) -> tf.Tensor:
        dtype = self._tensors[value].dtype
        return bound if dtype.is_bool else tf.cast(tf.cast(bound, dtype), self._dtype)
