"""Builds the ops that compute one chunk of a region."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver.core.graph import Node
from memsaver.machine.cuts import AxisSplit, Cut, Window
from memsaver.machine.labels import Combine, Indexed, Shifted
from memsaver.search.chunk_loop import (
    SUM_ITEM_BYTES,
    Accumulate,
    Loop,
    Run,
    Slice,
    Store,
    local_indices,
)
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.analysis.shapes import attributes
from memsaver.tf.graph import edit
from memsaver.tf.private import graph_edits, op_facts, xla
from memsaver.tf.splitting import formulas, stores
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.einsums import Arrangement, Order
from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.signatures import SHAPE_INPUT, VALUES_PER_COUNT
from memsaver.tf.splitting.size_tensors import SizeTensors, times, vector
from memsaver.tf.splitting.sizes import Dims, all_known, is_known
from memsaver.tf.splitting.spans import Span, Spans

# Attributes that do not hold for an op's copy: colocation, shapes and the gradient override.
_STALE_ATTRIBUTES = ("_class", "_output_shapes", "_gradient_op_type")
_MOST_UNROLLED_DRAWS = 16  # a chunk draws any more pieces than this in a loop
_COPIED_ELEMENTS = 64  # a constant with more elements is passed to the loop body, not rebuilt in it
# `Chunk._product` swaps its operands only for a matrix of at least this size. A smaller one stays
# in the cache, however it is packed.
_TURNED_BYTES = 2**21


def sum_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype.is_floating and dtype.size < SUM_ITEM_BYTES else dtype


def neutral(made: Cut | Combine | None, dtype: tf.DType) -> float:
    if dtype.is_bool:
        return made is Combine.MIN
    if made is Combine.MAX:
        return -math.inf if dtype.is_floating else dtype.min
    if made is Combine.MIN:
        return math.inf if dtype.is_floating else dtype.max
    return 0


@dataclass
class Chunk:
    """The `Emitter` that builds, in the current graph, the ops that a loop runs on one chunk.

    `start`, `size` and `stride` are in units of the loop's extent, and `start` is a multiple of
    `stride` unless the loop has windows. `like` is the start of a chunk that has as much of each
    window. XLA needs it as a constant, to know the chunk's shapes.
    """

    loop: Loop
    analysis: SplitAnalysis
    extracted: Extracted
    spans: Spans
    sizes: SizeTensors
    capture: Callable[[int, Order], tf.Tensor]  # returns the body's tensor for a whole value
    start: tf.Tensor
    size: Size
    stride: int
    like: Size
    einsums: Mapping[int, Arrangement] = field(default_factory=dict)  # by node

    def __post_init__(self) -> None:
        self._vectors: dict[tuple, tf.Tensor] = {}
        self._constants: dict[tuple, tf.Tensor] = {}  # equal ones are made once
        self._captured = op_facts.captured_constants(self.extracted.ops[0].graph)
        self._shapes = self.analysis.dims
        self._ranges: dict[tuple, tuple[Size, Size]] = {(1, None): (self.start, self.size)}

    def slice(self, instruction: Slice) -> tf.Tensor:
        _, value, cut = instruction
        return self.sliced(self.whole(value), self._shapes[value], cut)

    def run(self, instruction: Run, inputs: Sequence[tf.Tensor | None]) -> Sequence[tf.Tensor]:
        call = self.call(instruction.node, inputs)
        if arranged := self.einsums.get(call.index):
            return self._einsum(call, arranged)
        if isinstance(label := call.label, Shifted):
            return self._on_ranges(call)
        if isinstance(label, Indexed):
            return self._on_indexed_axis(call, label.axis)
        return self.made(call)

    def call(self, index: int, inputs: Sequence[tf.Tensor | None]) -> "Call":
        op, node = self.extracted.ops[index], self.analysis.splittable.graph.nodes[index]
        return Call(
            self, index, op, self.loop.axis_splits[index], node.inputs, node.outputs, inputs
        )

    def made(self, call: "Call") -> Sequence[tf.Tensor]:
        return _MAKERS.get(call.op.type, Chunk._copy)(self, call)

    # The kernels of `store` and `accumulate` work in place, as nothing else refers to the total.
    def store(self, instruction: Store, total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        corner, shape = self.window(self._shapes[instruction.value], instruction.cut)
        part = tf.cast(tf.reshape(part, shape), total.dtype)
        if self.extracted.target.compiled:
            return xla.dynamic_update_slice(total, part, corner)
        strides = tf.constant([1] * shape.shape[0])
        return stores.stored_in_place(total, corner, corner + shape, strides, part)

    def accumulate(self, instruction: Accumulate, total: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
        if instruction.combine is Combine.SUM:
            return total + tf.cast(term, total.dtype)
        if total.dtype.is_bool:
            return total | term if instruction.combine is Combine.MAX else total & term
        return (tf.maximum if instruction.combine is Combine.MAX else tf.minimum)(total, term)

    def sliced(self, whole: tf.Tensor, dims: Dims, cut: Cut) -> tf.Tensor:
        folded = tf.reshape(whole, self.shape(self.spans.folded(dims, cut)))
        return tf.reshape(tf.slice(folded, *self.window(dims, cut)), self.shape(dims, cut))

    def window(self, dims: Dims, cut: Cut) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the chunk's start indices and shape, in a tensor reshaped to `Spans.folded`."""
        span, folded = self.spans.of(dims, cut), self.spans.folded(dims, cut)
        start, size = self._range(span)
        *outer, _, inner = folded
        if (corner := ("corner", len(outer), span.is_cut, span.window)) not in self._vectors:
            self._vectors[corner] = vector([*[0] * len(outer), start, 0])
        if (shape := ("window", folded, span.is_cut, span.window)) not in self._vectors:
            self._vectors[shape] = vector(
                [*(self.sizes[n] for n in outer), size, self.sizes[inner]]
            )
        return self._vectors[corner], self._vectors[shape]

    def dims(self, dims: Dims, cut: Cut | None) -> list[Size]:
        return [
            self._length(self.spans.of(dims, cut)) if cut and axis == cut.axis else self.sizes[size]
            for axis, size in enumerate(dims)
        ]

    def shape(self, dims: Dims, cut: Cut | None = None, dtype: tf.DType = tf.int32) -> tf.Tensor:
        if (key := (dims, cut, dtype)) not in self._vectors:
            self._vectors[key] = vector(self.dims(dims, cut), dtype)
        return self._vectors[key]

    def _range(self, span: Span) -> tuple[Size, Size]:
        """Return the chunk's start and size in `span.extent`: 0 and 1 if the axis is not cut."""
        if (key := (span.is_cut, span.window)) not in self._ranges:
            size = self.size
            if window := span.window:
                size = self._within(window, self.like + size) - self._within(window, self.like)
            if span.is_cut != 1:
                size = formulas.either(self.sizes[span.is_cut], size, 1)
            self._ranges[key] = self._first(span, self.start), size
        return self._ranges[key]

    def _first(self, span: Span, start: Size) -> Size:
        """Return the first index of `span.extent` in the chunk that starts at `start`."""
        first = self._within(span.window, start) if span.window else start
        return first if span.is_cut == 1 else self.sizes[span.is_cut] * first

    def _within(self, window: Window, position: Size) -> Size:
        start = self.sizes[self.analysis.sizes.total(*window.terms)]
        return formulas.clipped(position - start, self.sizes[window.length])

    def _length(self, span: Span) -> Size:
        return times(self.sizes[span.groups * span.rest], self._range(span)[1])

    def whole(self, value: int) -> tf.Tensor:
        """Return the body's tensor for a value that is not cut.

        Axes and other small constants are rebuilt in the body, because kernels and XLA need to know
        their values. Anything else is passed in as an argument.
        """
        tensor, known = self.extracted.tensors[value], self.analysis.values.get(value)
        if known is not None and all_known(known):
            key: tuple = (tensor.dtype, known.shape, *known.flat)
            if key not in self._constants:
                self._constants[key] = tf.constant(known.astype(np.int64), tensor.dtype)
            return self._constants[key]
        if not self._is_small_constant(value):
            return self.capture(value, ())
        op, inputs = tensor.op, list(map(self.whole, self._producer(value).inputs))
        key = (op.type, op.device, attributes(op), tensor.value_index, *map(id, inputs))
        if key not in self._constants:
            self._constants[key] = copied(op, inputs).outputs[tensor.value_index]
        return self._constants[key]

    def _is_small_constant(self, value: int) -> bool:
        """Return whether a value is a small `Const`, or a pure op on those, such as `1 - rate`.

        The body rebuilds such a value, because passing it in as an argument would add ten ops.
        """
        tensors, node = self.extracted.tensors, self._producer(value)
        op, size = tensors[value].op, tensors[value].shape.num_elements()
        if size is None or size > _COPIED_ELEMENTS or op in self._captured:
            return False
        # Look at the node's inputs, as a schedule may since have changed the op's.
        return op.type == "Const" or (
            not node.kept_because
            and len(node.inputs) == len(op.inputs)
            and all(tensors[v].op.type == "Const" for v in node.inputs)
            and all(map(self._is_small_constant, node.inputs))
        )

    def _producer(self, value: int) -> Node:
        graph = self.analysis.splittable.graph
        return graph.nodes[graph.producer[value]]

    def _positions(self, call: "Call", axis: int) -> tf.Tensor:
        """Return the chunk's indices along an axis of the whole output, shaped to broadcast."""
        size = call.dims[axis]
        indices = tf.range(self.sizes[size])
        if call.cut and call.cut.axis == axis:
            indices = self.sliced(indices, (size,), call.cut._replace(axis=0))
        return tf.reshape(indices, [-1, *[1] * (len(call.dims) - axis - 1)])

    def _copy(self, call: "Call") -> Sequence[tf.Tensor]:
        if (slot := SHAPE_INPUT.get(call.op.type)) is not None:
            return self._with_sizes(call, slot, call.dims, call.cut)
        return copied(call.op, list(map(call.read, range(len(call.inputs))))).outputs

    def _with_sizes(
        self, call: "Call", slot: int, dims: Dims, cut: Cut | None
    ) -> Sequence[tf.Tensor]:
        """Copy the op, with the chunk's shape as the input at `slot`.

        The shape is int32 where the op allows it, so that a GPU keeps it on the host.
        """
        op = call.op
        types = [argument.type_attr for argument in op_facts.op_definition(op.type).input_arg]
        dtype = tf.int32 if types.count(types[slot]) == 1 else op.inputs[slot].dtype
        inputs = [
            self.shape(dims, cut, dtype) if s == slot else call.read(s) for s in range(len(types))
        ]
        attrs = {types[slot]: {"type": dtype.as_datatype_enum}} if types[slot] else {}
        return copied(op, inputs, **attrs).outputs

    def _einsum(self, call: "Call", arranged: Arrangement) -> Sequence[tf.Tensor]:
        operands = [
            self.capture(call.inputs[slot], order) if order else call.read(slot)
            for slot, order in arranged.operands
        ]
        return copied(call.op, operands, equation={"s": arranged.equation.encode()}).outputs

    def _product(self, call: "Call") -> Sequence[tf.Tensor]:
        """Build a `MatMul`, with its operands swapped and its result transposed if that is faster.

        Eigen packs a transposed right operand about four times as slowly as an untransposed left
        one, and an uncut operand is packed again for each chunk. So swapping pays if a chunk has
        few rows.
        """
        op, target = call.op, self.extracted.target
        is_eigen = not (target.is_gpu or target.onednn or target.compiled)
        # In 16 bits, separating the product from a fused bias would change its rounding.
        may_turn = is_eigen and op.outputs[0].dtype == tf.float32 and op.get_attr("transpose_b")
        if not (may_turn and call.cut and call.cut.axis == 0):
            return self._copy(call)
        planned, whole = self.analysis.sizes.planned, call.inputs[1]
        span = self.spans.of(call.dims, call.cut)
        rows = planned(span.groups * span.rest) * self.stride
        is_large = self.analysis.splittable.whole_bytes(whole) >= _TURNED_BYTES
        if not is_large or rows >= min(map(planned, self._shapes[whole])):
            return self._copy(call)
        flags = {"transpose_a": {"b": False}, "transpose_b": {"b": not op.get_attr("transpose_a")}}
        return [tf.transpose(copied(op, [call.read(1), call.read(0)], **flags).outputs[0])]

    def _on_ranges(self, call: "Call") -> Sequence[tf.Tensor]:
        """Build a slice, a pad, a split or a concatenation along the cut axis."""
        op, tensors = call.op, call.cut_tensors
        if op.type == "ConcatV2":
            return self._copy(call)
        counts = [self._length(self.spans.of(dims, cut)) for dims, cut, _ in tensors]
        if op.type in ("Split", "SplitV"):
            (_, cut, _), data = tensors[0], call.read(op.type == "Split")
            sizes = iter(counts[1:])  # an empty output is not cut
            parts = [next(sizes) if made else 0 for made in call.axis_split.outputs]
            return tf.split(data, vector(parts), cut.axis, len(parts))
        order = slice(None, None, 1 if op.type in ("Slice", "StridedSlice") else -1)
        (whole, part), (room, count) = tensors[order], counts[order]
        (dims, cut, _), label = whole, part[2]
        firsts = [
            self._first(self.spans.of(dims, cut), self.like) for dims, cut, _ in (whole, part)
        ]
        lead = formulas.clipped(firsts[1] + self.sizes[label.start] - firsts[0], room - count)
        inputs, attrs = list(map(call.read, range(len(call.inputs)))), {}

        def change(slot: int, entries: Mapping[int, Size]) -> None:
            old = self.analysis.values[call.inputs[slot]]
            new = [entries[at] if at in entries else self.sizes[n] for at, n in enumerate(old.flat)]
            inputs[slot] = tf.reshape(vector(new, op.inputs[slot].dtype), old.shape)

        if op.type in ("Pad", "PadV2"):
            change(1, {2 * cut.axis: lead, 2 * cut.axis + 1: room - count - lead})
        elif op.type == "Slice":
            change(1, {cut.axis: lead})
            change(2, {cut.axis: count})
        else:
            entry = label.of[1]
            change(1, {entry: lead})
            change(2, {entry: lead + count})
            attrs = {k: {"i": op.get_attr(k) & ~(1 << entry)} for k in ("begin_mask", "end_mask")}
            if op.type == "StridedSliceGrad":
                inputs[0] = self.shape(dims, cut, op.inputs[0].dtype)
        return copied(op, inputs, **attrs).outputs

    def _on_indexed_axis(self, call: "Call", axis: int) -> Sequence[tf.Tensor]:
        """Build a `GatherNd` or a `ScatterNd` on a chunk of an axis that it indexes.

        The chunk gets one more row, of zeros, which serves the indices of the other chunks.
        """
        ((dims, cut, _),), is_gather = call.cut_tensors, call.op.type == "GatherNd"
        span, indices = self.spans.of(dims, cut), call.read(int(is_gather))
        start, size = self._range(span)
        rest, shape = self.sizes[span.rest], self.dims(dims, cut)
        size_of_a_group = times(self.sizes[span.extent], rest)
        numbers = (
            size_of_a_group,
            times(start, rest),
            times(size, rest),
            shape[axis],
            self.sizes[dims[axis]],
        )
        *where, spare, length = (tf.cast(number, indices.dtype) for number in numbers)
        given = indices[..., axis]
        inside, local = local_indices(given, cut.groups, *where)
        # An index that is out of range stays so, and the op treats it as it would have.
        local = tf.where((given >= 0) & (given < length), tf.where(inside, local, spare), spare + 1)
        indices = tf.where(tf.range(indices.shape[-1]) == axis, local[..., None], indices)
        if is_gather:
            table = tf.pad(call.read(0), [(0, int(each == axis)) for each in range(len(dims))])
            return [tf.gather_nd(table, indices)]
        roomy = vector([n + (each == axis) for each, n in enumerate(shape)], indices.dtype)
        table = tf.scatter_nd(indices, call.read(1), roomy)
        return [tf.slice(table, [0] * len(dims), vector(shape))]

    def _hand_on(self, call: "Call") -> Sequence[tf.Tensor]:
        return [call.read(slot) for slot in range(len(call.inputs))]

    def _reshape(self, call: "Call") -> Sequence[tf.Tensor]:
        return [tf.reshape(call.read(0), self.shape(call.dims, call.cut))]

    def _tile(self, call: "Call") -> Sequence[tf.Tensor]:
        """Build a `Tile`. Its multiples shrink along the cut axes that its input lacks."""
        multiples, spread = tuple(self.analysis.values[call.inputs[1]].flat), call.cut
        if spread and (read := call.axis_split.inputs[0]):
            pairs = zip(spread.strips, read.strips, strict=True)
            spread = Cut.tiled([None if own else strip for strip, own in pairs])
        return self._with_sizes(call, 1, multiples, spread)

    def _sum(self, call: "Call") -> Sequence[tf.Tensor]:
        """Build a `Sum`. In the gradient of a broadcast, the run's sizes decide the axes to sum."""
        if call.index not in self.analysis.unbroadcasts:
            return self._copy(call)
        kept = self.dims(call.dims, call.cut)
        if not call.op.get_attr("keep_dims"):
            for axis in self.analysis.values[call.inputs[1]].flat:
                kept.insert(axis, 1)
        given = self.shape(self._shapes[call.inputs[0]], call.axis_split.inputs[0])
        axes = tf.raw_ops.BroadcastGradientArgs(s0=given, s1=vector(kept)).r1
        total = tf.reduce_sum(call.read(0), axes, keepdims=True)
        return [tf.reshape(total, self.shape(call.dims, call.cut))]

    def _mean(self, call: "Call") -> Sequence[tf.Tensor]:
        (mean,) = self._copy(call)
        if call.cut:
            return [mean]
        dtype, cut = sum_dtype(mean.dtype), call.axis_split.inputs[0]
        if cut and cut.window:  # the chunk may be empty, and its mean NaN
            span = self.spans.of(self._shapes[call.inputs[0]], cut)
            size, length = self._range(span)[1], self.sizes[span.extent]
            share = tf.cast(size, dtype) / tf.cast(length, dtype)
            return [tf.where(size > 0, tf.cast(mean, dtype), tf.zeros((), dtype)) * share]
        share = tf.cast(self.size, dtype) / tf.cast(self.sizes[self.spans.extent], dtype)
        return [tf.cast(mean, dtype) * share]

    def _running_sum(self, call: "Call") -> Sequence[tf.Tensor]:
        axis = self.analysis.values[call.inputs[1]].item() % len(call.dims)
        if not call.cut or call.cut.axis != axis:
            return self._copy(call)
        ones, counts = call.read(0), self._positions(call, axis)
        return [ones * tf.cast(counts + int(not call.op.get_attr("exclusive")), ones.dtype)]

    def _band(self, call: "Call") -> Sequence[tf.Tensor]:
        rank = len(call.dims)
        if not call.cut or call.cut.axis < rank - 2:
            return self._copy(call)
        below, above = (min(self.analysis.values[v].item(), 2**30) for v in call.inputs[1:])
        rows, columns = self._positions(call, rank - 2), self._positions(call, rank - 1)
        tests = [rows - below <= columns] if below >= 0 else []
        tests += [columns - above <= rows] if above >= 0 else []
        part = call.read(0)
        for test in tests:
            part = (
                part & test
                if part.dtype.is_bool
                else tf.where(test, part, tf.zeros((), part.dtype))
            )
        return [part]

    def _draw(self, call: "Call") -> Sequence[tf.Tensor]:
        """Draw the chunk's part of a random tensor, with the numbers that the whole op would give.

        The chunk consists of contiguous pieces ("runs") of the whole tensor. Each starts at a known
        offset in the Philox stream, and is drawn with the counter advanced to there.
        """
        assert call.cut
        op, per_count = call.op, VALUES_PER_COUNT[call.op.outputs[0].dtype]
        span = self.spans.of(call.dims, call.cut)
        start, size = self._range(span)
        run_count = math.prod(call.dims[: call.cut.axis]) * call.cut.groups
        inner = self.spans.folded(call.dims, call.cut)[-1]
        # In a call that does not cut the axis, it has no groups. The runs may then pass the end of
        # the tensor, and the excess is sliced off below.
        may_overrun = span.groups != call.cut.groups
        is_unrolled = is_known(run_count) and run_count <= _MOST_UNROLLED_DRAWS
        if may_overrun:
            whole = math.prod(call.dims), run_count * span.extent
            inner = self.analysis.sizes.derive(formulas.rounded_up, *whole)
        steps = (self.stride, span.extent) if run_count > 1 else (self.stride,)
        is_aligned = all(step * inner % per_count == 0 for step in ((1,) if span.window else steps))
        extent, row = self.sizes[span.extent], self.sizes[inner]
        count = times(row, size)
        drawn = vector([count if is_aligned else count + per_count - 1])
        key, first_counter, algorithm = (
            call.read(1),
            tf.bitcast(call.read(2), tf.int64),
            call.read(3),
        )

        def piece(run: Size) -> tf.Tensor:
            offset = (_wide(run) * _wide(extent) + _wide(start)) * _wide(row)
            inputs = [drawn, key, _moved(first_counter, offset // per_count), algorithm]
            graph = tf.compat.v1.get_default_graph()
            inputs = inputs if is_unrolled else list(map(graph.capture, inputs))
            values = copied(op, inputs, Tshape={"type": tf.int32.as_datatype_enum}).outputs[0]
            if is_aligned:
                return values
            # This is `offset % per_count` in int32, so that it stays on the host.
            skipped = (
                (run % per_count * (extent % per_count) + start) % per_count * (row % per_count)
            )
            return tf.slice(values, [skipped % per_count], vector([count]))

        if is_unrolled:
            values = tf.concat(list(map(piece, range(run_count))), 0)
        else:  # at least one piece is drawn, since a list of none has no shape
            runs, may_overrun = tf.range(formulas.most(self.sizes[run_count], 1)), True
            pieces = tf.map_fn(
                piece, runs, fn_output_signature=op.outputs[0].dtype, parallel_iterations=1
            )
            values = tf.reshape(pieces, [-1])
        shape = self.shape(call.dims, call.cut)
        if may_overrun:
            values = tf.slice(values, [0], [times(*self.dims(call.dims, call.cut))])
        return [tf.reshape(values, shape)]


@dataclass(frozen=True)
class Call:
    """One node of a loop, with how its inputs and outputs are cut."""

    chunk: Chunk
    index: int
    op: tf.Operation
    axis_split: AxisSplit
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parts: Sequence[tf.Tensor | None]  # the chunk of each input that is cut

    def read(self, slot: int) -> tf.Tensor:
        part = self.parts[slot]
        return self.chunk.whole(self.inputs[slot]) if part is None else part

    @property
    def dims(self) -> Dims:
        """The sizes of the node's first output, before it is cut."""
        return self.chunk.analysis.dims[self.outputs[0]]

    @property
    def cut_tensors(self) -> list[tuple[Dims, Cut, Any]]:
        """The sizes, the cut and the cut axis' label of each tensor that is cut, inputs first."""
        analysis, split = self.chunk.analysis, self.axis_split
        rule = analysis.splittable.rules[self.index]
        tensors = (*self.inputs, *self.outputs), (*split.inputs, *split.outputs)
        return [
            (analysis.dims[value], cut, labels[cut.axis])
            for value, cut, labels in zip(*tensors, (*rule.inputs, *rule.outputs), strict=False)
            if isinstance(cut, Cut)
        ]

    @property
    def label(self) -> Any:
        """The label of the cut axis in the node's rule. A reshape has none."""
        return next((label for _, _, label in self.cut_tensors), None)

    @property
    def cut(self) -> Cut | None:
        return made if isinstance(made := self.axis_split.outputs[0], Cut) else None


_MAKERS: dict[str, Callable[[Chunk, Call], Sequence[tf.Tensor]]] = {
    **dict.fromkeys(("Identity", "IdentityN"), Chunk._hand_on),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), Chunk._reshape),
    "MatMul": Chunk._product,
    "Tile": Chunk._tile,
    "Sum": Chunk._sum,
    "Mean": Chunk._mean,
    "Cumsum": Chunk._running_sum,
    "MatrixBandPart": Chunk._band,
    "StatelessRandomUniformV2": Chunk._draw,
}


def _wide(size: Size) -> Size:
    return tf.cast(size, tf.int64) if tf.is_tensor(size) else size


def _moved(counter: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Advance Philox's 128-bit counter, given as two int64, by `counts`.

    The halves are sliced and not unstacked. A GPU unstacks int64 on the host (unpack_op.cc), which
    would make each chunk wait for the device.
    """
    low, high = tf.slice(counter, [0], [1]), tf.slice(counter, [1], [1])
    moved = low + counts
    carry = tf.cast((low < 0) & (moved >= 0), tf.int64)
    return tf.bitcast(tf.concat([moved, high + carry], 0), tf.uint64)


def copied(op: tf.Operation, inputs: Sequence[tf.Tensor], **attrs: dict) -> tf.Operation:
    graph, node_def = tf.compat.v1.get_default_graph(), op.node_def
    node_def.attr[edit.ORIGIN].s = node_def.attr[edit.ORIGIN].s or op.name.encode()
    node_def.name = graph.unique_name(op.name)
    del node_def.input[:]
    for name, value in attrs.items():
        node_def.attr[name].CopyFrom(tf.compat.v1.AttrValue(**value))
    for name in _STALE_ATTRIBUTES:
        node_def.attr.pop(name, None)
    return graph_edits.create_op(graph, node_def, inputs, stack_of=op)
