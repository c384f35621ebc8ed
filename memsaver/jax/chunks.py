"""Building the body of a loop over chunks, in which each op runs on a chunk of its operands."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax import body_axes, cudnn, draws, indexing
from memsaver.jax.extract import Extracted
from memsaver.jax.program import Op, Program, zeros_of
from memsaver.jax.resizing import Piece, resized
from memsaver.jax.rules import rule_of
from memsaver.jax.splittable import operand_labels, stored_labels
from memsaver.machine.cuts import Cut, matching_cut
from memsaver.machine.labels import Combine, Indexed, Labels
from memsaver.search.chunk_loop import (
    SUM_ITEM_BYTES,
    Accumulate,
    Chunk,
    Loop,
    Lowering,
    Part,
    Run,
    Slice,
    Store,
)

_COMBINING = {
    Combine.SUM: jnp.add,
    Combine.MAX: jnp.maximum,
    Combine.MIN: jnp.minimum,
    Combine.OR: jnp.bitwise_or,
    Combine.AND: jnp.bitwise_and,
}
_WIDE = jnp.dtype("float32")


def _take(chunk: Chunk, cut: Cut, start: Any, whole: Any) -> Any:
    unit, grouped = chunk.unit(whole.shape, cut), whole.reshape(cut.grouped(whole.shape))
    offset, size = chunk.first(cut, start) * unit, chunk.covered(cut) * unit
    part = jax.lax.dynamic_slice_in_dim(
        grouped, offset, size, cut.grouped_axis, allow_negative_indices=False
    )
    return part.reshape(chunk.shape(whole.shape, cut))


def _put(chunk: Chunk, cut: Cut, start: Any, whole: Any, part: Any) -> Any:
    grouped, update = (each.reshape(cut.grouped(each.shape)) for each in (whole, part))
    offset = chunk.first(cut, start) * chunk.unit(whole.shape, cut)
    written = jax.lax.dynamic_update_slice_in_dim(
        grouped, update, offset, cut.grouped_axis, allow_negative_indices=False
    )
    return written.reshape(whole.shape)


def _indices(chunk: Chunk, whole: Sequence[int], cut: Cut, start: Any) -> list[Any]:
    """Return, for each axis, the indices that the chunk covers in the whole tensor."""
    found = [jnp.arange(size, dtype=jnp.int32) for size in chunk.shape(whole, cut)]
    unit, own = chunk.unit(whole, cut), found[cut.axis]
    found[cut.axis] = own + chunk.first(cut, start) * unit
    if cut.groups > 1:  # each group that comes before skips the indices of the other chunks
        size = chunk.covered(cut) * unit
        found[cut.axis] += jax.lax.div(own, jnp.int32(size)) * (
            whole[cut.axis] // cut.groups - size
        )
    return found


def total_type(program: Program, loop: Loop, value: int) -> Any:
    """Return the type in which a loop accumulates an output. Narrow floats add up in float32."""
    kind = program.types[value]
    is_widened = _is_narrow(kind) and loop.made_as(value) is Combine.SUM
    return kind.update(dtype=_WIDE if is_widened else kind.dtype, weak_type=False)


def as_output(total: Any, kind: Any) -> Any:
    """Convert a finished total to the type of the unsplit op's output.

    That includes whether the type is weak, since this decides later type promotions.
    """
    if (total.dtype, jax.typeof(total).weak_type) == (kind.dtype, kind.weak_type):
        return total
    return jax.lax.convert_element_type_p.bind(
        total, new_dtype=kind.dtype, weak_type=kind.weak_type, sharding=None
    )


def _is_narrow(kind: Any) -> bool:
    return jnp.issubdtype(kind.dtype, jnp.floating) and kind.dtype.itemsize < SUM_ITEM_BYTES


class Body:
    """The `Emitter` that builds the computation of one chunk as a `Program`.

    `program` takes the chunk's start, the loop's `given` values and the outputs accumulated so far,
    and returns the updated outputs. `origin` maps each value of `program` to the value of the step
    that it is a part of. `first` is the start of the loop's first chunk.
    """

    take: Callable[..., Any] = staticmethod(_take)
    put: Callable[..., Any] = staticmethod(_put)
    indices: Callable[..., list[Any]] = staticmethod(_indices)

    def __init__(self, extracted: Extracted, loop: Loop, chunk: Any, first: int) -> None:
        self._extracted, self._step, self._loop = extracted, extracted.program, loop
        self._chunk, self._first = chunk, first
        self._ops: list[Op] = []
        self._types: list[Any] = [jax.core.ShapedArray((), jnp.dtype("int32"))]
        self._start = 0
        self.origin: dict[int, int] = {}
        self.given = [
            value
            for value in loop.inputs
            if value not in self._step.constants and not cudnn.is_reserve(self._step, value)
        ]
        self._parts: dict[Part, int] = {}
        for value in loop.inputs:
            self._parts[value, None] = self._new(value, None)
        constants = {
            self._parts[value, None]: self._step.constants[value]
            for value in loop.inputs
            if value in self._step.constants
        }
        totals = {v: self._new(v, None, total_type(self._step, loop, v)) for v in loop.outputs}
        inputs = (self._start, *(self._parts[v, None] for v in self.given), *totals.values())
        Lowering(self, totals).emit(*loop.instructions)
        self.program = Program(self._ops, self._types, inputs, tuple(totals.values()), constants)

    def slice(self, instruction: Slice) -> int:
        node, value, cut = instruction
        if cudnn.is_reserve(self._step, value):  # it has no slices, and `_part` computes it again
            return self._parts[value, None]
        part = self._parts[value, cut] = self._new(value, cut)
        take = functools.partial(self.take, self._chunk, cut)
        return self._add_own(
            self._extracted.ops[node - 1], "dynamic_slice", take, [self._parts[value, None]], part
        )

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> Sequence[int]:
        """Add a node's op to the body, together with the ops that are fused into it.

        The instruction cuts the stored values that the node reads, which differ from the op's own
        operands where ops are fused. The label of the split axis links the two.
        """
        op = self._extracted.ops[instruction.node - 1]
        rule = rule_of(self._step, op)
        assert rule
        operands = operand_labels(self._extracted, op, rule)
        sources = [labels for _, labels in stored_labels(self._extracted, op, operands, set())]
        parts = (*instruction.reads, *instruction.makes)
        pairs = zip((*sources, *rule.outputs), parts, strict=False)
        labels, cut = next(
            (labels, cut) for labels, (_, cut) in pairs if isinstance(cut, Cut) and all(cut.strips)
        )
        made = [part for _, part in instruction.makes]
        label = cut.label(labels)
        self._add(op, self._cuts(op.inputs, operands, label, cut), made, label)
        return [self._parts[part] for part in instruction.makes]

    def store(self, instruction: Store, total: int, part: int) -> int:
        node, value, cut = instruction
        put, after = functools.partial(self.put, self._chunk, cut), self._new_total(value, total)
        return self._add_own(
            self._extracted.ops[node - 1], "dynamic_update_slice", put, [total, part], after
        )

    def accumulate(self, instruction: Accumulate, total: int, term: int) -> int:
        node, value, combine = instruction
        add, after = (
            functools.partial(_combined, combine, self._first),
            self._new_total(value, total),
        )
        return self._add_own(self._extracted.ops[node - 1], "add_any", add, [total, term], after)

    def _new_total(self, value: int, total: int) -> int:
        return self._new(value, None, self._types[total])

    def _new(self, value: int, cut: Cut | Combine | None, kind: Any = None) -> int:
        kind = kind or self._step.types[value]
        if isinstance(cut, Cut):
            kind = kind.update(shape=self._chunk.shape(kind.shape, cut))
        self._types.append(kind)
        self.origin[len(self._types) - 1] = value
        return len(self._types) - 1

    def _add(
        self,
        op: Op,
        cuts: Sequence[Cut | None],
        made: Sequence[Cut | Combine | None],
        label: Hashable = None,
    ) -> None:
        """Add the op on chunks of its operands. `label` names the cut axis in the op's rule."""
        inputs = self._operands(op, cuts, made)
        outputs = [self._new(v, cut) for v, cut in zip(op.outputs, made, strict=True)]
        # A term that is the same in every chunk must be added only once.
        once_in = [0] if op.kind == "scatter-add" and made[0] is Combine.SUM else []
        once_out: list[int] = []
        if op.kind in body_axes.KINDS:
            once_in, once_out = body_axes.counted_once(op, label)
        for slot in once_in:
            inputs[slot] = self._once(op, inputs[slot])
        added = replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
        self._ops.append(self._on_chunks(added, cuts, made, label))
        for slot in once_out:
            outputs[slot] = self._once(op, outputs[slot]) if made[slot] else outputs[slot]
        self._parts.update(zip(zip(op.outputs, made, strict=True), outputs, strict=True))

    def _operands(
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None]
    ) -> list[int]:
        return [self._part(op, v, cut) for v, cut in zip(op.inputs, cuts, strict=True)]

    def _on_chunks(
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None], label: Any
    ) -> Op:
        """Return an op, which already has the body's values, changed to work on their shapes."""
        chunk, kinds, output = self._chunk, [self._types[value] for value in op.outputs], made[0]
        pieces = map(self._piece, (*op.inputs, *op.outputs), (*cuts, *made))
        sizes = [piece.shape[piece.axis] for piece in pieces if piece.axis is not None]
        is_reduced = any(isinstance(each, Combine) and each is not Combine.SUM for each in made)
        if sizes and not any(sizes) and not is_reduced:  # the chunk lies outside the op's window
            if op.kind == "scatter-add" and output is Combine.SUM:
                return replace(op, kind="copy", inputs=op.inputs[:1], run=lambda table: [table])
            return replace(op, kind="zeros", run=functools.partial(zeros_of, kinds))
        if op.kind in body_axes.KINDS:
            return body_axes.with_smaller_batch(op, label, sizes[0])
        run = None
        if isinstance(label, Indexed) and cuts[0]:
            whole = self._step.shape(self.origin[op.inputs[0]])
            run = functools.partial(indexing.on_indexed_chunk, op, chunk, whole, cuts[0])
        elif isinstance(output, Cut) and op.kind in ("iota", "random_bits") and not any(cuts):
            whole = self._step.shape(self.origin[op.outputs[0]])
            indices = functools.partial(self.indices, chunk, whole, output)
            run = functools.partial(_by_position, op, indices, whole, kinds[0])
        if run:
            return replace(op, inputs=(self._start, *op.inputs), run=run)
        op = self._resized(op, cuts, made)
        is_product = output is Combine.SUM and "preferred_element_type" in op.params
        return self._with_wide_term(op) if is_product else op

    def _resized(
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None]
    ) -> Op:
        is_moved = isinstance(made[0], Cut) and cuts and cuts[0]
        lead = self._chunk.lead(made[0], cuts[0]) if is_moved else 0
        inputs = [*map(self._piece, op.inputs, cuts)]
        return resized(op, inputs, [*map(self._piece, op.outputs, made)], lead)

    def _piece(self, value: int, cut: Cut | Combine | None) -> Piece:
        shape = self._types[value].shape
        if not isinstance(cut, Cut):
            return Piece(shape)
        return Piece(shape, cut.axis, self._step.shape(self.origin[value])[cut.axis])

    def _once(self, like: Op, value: int) -> int:
        """Add a copy of a value that is zero in every chunk but the first, and return it."""
        output = self._new(self.origin[value], None, self._types[value])
        masked = functools.partial(_in_the_first_chunk, self._first)
        return self._add_own(like, "select_n", masked, [value], output)

    def _with_wide_term(self, op: Op) -> Op:
        """Return the matrix product or convolution, changed to give its partial sum in float32.

        Its kernel accumulates in float32 anyway. In float16 or float8, one chunk's partial sum can
        overflow even if the whole sum does not. An op is returned unchanged if its result is not a
        float narrower than float32, or if it is a bfloat16 convolution.
        """
        kind = self._types[term := op.outputs[0]]
        # A bfloat16 convolution is left as it is. The type has the range of float32, and for a
        # float32 result a GPU would convolve float32 copies of the operands.
        if not _is_narrow(kind) or (op.kind, kind.dtype) == ("conv_general_dilated", jnp.bfloat16):
            return op
        self._types[term] = kind.update(dtype=_WIDE)
        params = op.params | {"preferred_element_type": _WIDE}
        return replace(op, eqn=op.eqn.replace(params=params))

    def _part(self, reader: Op, value: int, cut: Cut | None) -> int:
        """Return the body's value for a chunk of `value`, adding ops to make it if need be."""
        if (value, cut) in self._parts:
            return self._parts[value, cut]
        if cudnn.is_reserve(self._step, value):
            self._add_forward_again(reader, cut)
        else:
            assert value in self._extracted.fusion.inside, "a stored value has been sliced by now"
            op = self._step.producer[value]
            cuts: list[Cut | None] = [None] * len(op.inputs)
            if cut and (rule := rule_of(self._step, op)):
                cuts = self._cuts(op.inputs, rule.inputs, cut.label(rule.outputs[0]), cut)
            self._add(op, cuts, [cut])
        return self._parts[value, cut]

    def _add_forward_again(self, backward: Op, cut: Cut | None) -> None:
        forward = cudnn.forward_again(self._step, backward)
        rule = rule_of(self._step, forward)
        assert rule and cut
        label = rule.outputs[-1][cut.axis]
        inputs = self._cuts(forward.inputs, rule.inputs, label, cut)
        self._add(forward, inputs, self._cuts(forward.outputs, rule.outputs, label, cut))

    def _cuts(
        self, values: Sequence[int], operands: Sequence[Labels], label: Hashable, cut: Cut
    ) -> list[Cut | None]:
        pairs = zip(operands, map(self._step.shape, values), strict=True)
        return [matching_cut(label, cut, labels, shape) for labels, shape in pairs]

    def _add_own(
        self, like: Op, kind: str, fn: Callable[..., Any], inputs: Sequence[int], output: int
    ) -> int:
        """Add an op that calls `fn` on the chunk's start and `inputs`, on behalf of `like`."""
        fields: dict[str, Any] = {
            "kind": kind,
            "inputs": (self._start, *inputs),
            "outputs": (output,),
            "blocks_a_thread": False,
        }
        self._ops.append(replace(like, **fields, kept_because=None, run=lambda *args: [fn(*args)]))
        return output


def _in_the_first_chunk(first: int, start: Any, value: Any) -> Any:
    return jnp.where(start == first, value, jnp.zeros_like(value))


def _combined(combine: Combine, first: int, start: Any, total: Any, term: Any) -> Any:
    """Combine one chunk's partial result with the running total.

    A total starts as zeros, which is right only for a sum. For other reductions, the first chunk's
    result replaces it.
    """
    combined = _COMBINING[combine](total, term.astype(total.dtype))
    return combined if combine is Combine.SUM else jnp.where(start == first, term, combined)


def _by_position(
    op: Op, indices_at: Callable, whole: tuple[int, ...], kind: Any, start: Any, *key: Any
) -> list[Any]:
    """Compute a chunk of an `iota` or a random draw, whose values depend on their position."""
    indices = indices_at(start)
    if op.kind == "iota":
        axis = op.params["dimension"]
        found = jax.lax.broadcast_in_dim(indices[axis].astype(kind.dtype), kind.shape, (axis,))
    else:
        found = draws.part(key[0], whole, indices, kind.dtype)
    is_sharded = math.prod(kind.shape) and any(kind.sharding.spec)
    return [jax.sharding.reshard(found, kind.sharding) if is_sharded else found]
