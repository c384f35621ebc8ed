"""Building the body of a loop over chunks, in which each op runs on a chunk of its operands."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax import cudnn, draws
from memsaver.jax.extract import Extracted
from memsaver.jax.program import Op, Program
from memsaver.jax.rules import params_for, rule_of
from memsaver.jax.splittable import operand_labels, stored_labels
from memsaver.machine.splittable import Combine, Cut, Labels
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
    part = jax.lax.dynamic_slice_in_dim(
        grouped, start * unit, chunk.size * unit, cut.grouped_axis, allow_negative_indices=False
    )
    return part.reshape(chunk.shape(whole.shape, cut))


def _put(chunk: Chunk, cut: Cut, start: Any, whole: Any, part: Any) -> Any:
    grouped, update = (each.reshape(cut.grouped(each.shape)) for each in (whole, part))
    offset = start * chunk.unit(whole.shape, cut)
    written = jax.lax.dynamic_update_slice_in_dim(
        grouped, update, offset, cut.grouped_axis, allow_negative_indices=False
    )
    return written.reshape(whole.shape)


def _indices(chunk: Chunk, whole: Sequence[int], cut: Cut, start: Any) -> list[Any]:
    """Return, for each axis, the indices that the chunk covers in the whole tensor."""
    found = [jnp.arange(size, dtype=jnp.int32) for size in chunk.shape(whole, cut)]
    unit = chunk.unit(whole, cut)
    groups, offsets = jnp.divmod(found[cut.axis], chunk.size * unit)
    found[cut.axis] = (groups * chunk.extent + start) * unit + offsets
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
    that it is a part of.
    """

    def __init__(self, extracted: Extracted, loop: Loop, size: int) -> None:
        self._extracted, self._step, self._loop = extracted, extracted.program, loop
        self._chunk = Chunk(size, loop.extent)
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
        take = functools.partial(_take, self._chunk, cut)
        return self._add_own(node, "dynamic_slice", take, [self._parts[value, None]], part)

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
        labels, cut = next((labels, cut) for labels, (_, cut) in pairs if isinstance(cut, Cut))
        made = [part for _, part in instruction.makes]
        self._add(op, _cuts(operands, labels[cut.axis], cut.groups), made)
        return [self._parts[part] for part in instruction.makes]

    def store(self, instruction: Store, total: int, part: int) -> int:
        node, value, cut = instruction
        put, after = functools.partial(_put, self._chunk, cut), self._new_total(value, total)
        return self._add_own(node, "dynamic_update_slice", put, [total, part], after)

    def accumulate(self, instruction: Accumulate, total: int, term: int) -> int:
        node, value, combine = instruction
        add, after = functools.partial(_combined, combine), self._new_total(value, total)
        return self._add_own(node, "add_any", add, [total, term], after)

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
        self, op: Op, cuts: Sequence[Cut | None], made: Sequence[Cut | Combine | None]
    ) -> None:
        inputs = tuple(self._part(op, v, cut) for v, cut in zip(op.inputs, cuts, strict=True))
        outputs = tuple(self._new(v, cut) for v, cut in zip(op.outputs, made, strict=True))
        self._parts.update(zip(zip(op.outputs, made, strict=True), outputs, strict=True))
        added = replace(op, inputs=inputs, outputs=outputs)
        if isinstance(cut := made[0], Cut):
            kind, whole = self._types[outputs[0]], self._step.shape(op.outputs[0])
            if op.kind == "iota" or (op.kind == "random_bits" and not any(cuts)):
                run = functools.partial(_by_position, op, self._chunk, whole, cut, kind)
                added = replace(added, inputs=(self._start, *inputs), run=run)
            else:
                added = replace(
                    added, eqn=op.eqn.replace(params=params_for(op, kind.shape, cut.axis))
                )
        elif cut is Combine.SUM and "preferred_element_type" in op.params:
            added = self._with_wide_term(added)
        self._ops.append(added)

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
                cuts = _cuts(rule.inputs, rule.outputs[0][cut.axis], cut.groups)
            self._add(op, cuts, [cut])
        return self._parts[value, cut]

    def _add_forward_again(self, backward: Op, cut: Cut | None) -> None:
        forward = cudnn.forward_again(self._step, backward)
        rule = rule_of(self._step, forward)
        assert rule and cut
        label = rule.outputs[-1][cut.axis]
        self._add(
            forward, *(_cuts(each, label, cut.groups) for each in (rule.inputs, rule.outputs))
        )

    def _add_own(
        self, node: int, kind: str, fn: Callable[..., Any], inputs: Sequence[int], output: int
    ) -> int:
        """Add an op that calls `fn` on the chunk's start and `inputs`, on behalf of a node."""
        fields: dict[str, Any] = {
            "kind": kind,
            "inputs": (self._start, *inputs),
            "outputs": (output,),
        }
        like = self._extracted.ops[node - 1]
        self._ops.append(replace(like, **fields, kept_because=None, run=lambda *args: [fn(*args)]))
        return output


def _cuts(operands: Sequence[Labels], label: Hashable, groups: int) -> list[Cut | None]:
    return [Cut(labels.index(label), groups) if label in labels else None for labels in operands]


def _combined(combine: Combine, start: Any, total: Any, term: Any) -> Any:
    """Combine one chunk's partial result with the running total.

    A total starts as zeros, which is right only for a sum. For other reductions, the first chunk's
    result replaces it.
    """
    combined = _COMBINING[combine](total, term.astype(total.dtype))
    return combined if combine is Combine.SUM else jnp.where(start == 0, term, combined)


def _by_position(
    op: Op, chunk: Chunk, whole: tuple[int, ...], cut: Cut, kind: Any, start: Any, *key: Any
) -> list[Any]:
    """Compute a chunk of an `iota` or a random draw, whose values depend on their position."""
    indices = _indices(chunk, whole, cut, start)
    if op.kind == "iota":
        axis = op.params["dimension"]
        found = jax.lax.broadcast_in_dim(indices[axis].astype(kind.dtype), kind.shape, (axis,))
    else:
        found = draws.part(key[0], whole, indices, kind.dtype)
    is_sharded = math.prod(kind.shape) and any(kind.sharding.spec)
    return [jax.sharding.reshard(found, kind.sharding) if is_sharded else found]
