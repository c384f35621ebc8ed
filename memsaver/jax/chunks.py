"""Building the body of a loop over chunks, in which each op runs on a chunk of its operands."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax import cudnn, draws
from memsaver.jax.extract import Extracted
from memsaver.jax.program import Op, Program
from memsaver.jax.rules import params_for, rule_of
from memsaver.jax.splittable import operand_labels, stored_labels
from memsaver.machine.splittable import AxisSplit, Combine, Cut, Labels
from memsaver.search.split_loops import SUM_ITEM_BYTES, Loop

_COMBINING = {
    Combine.SUM: jnp.add,
    Combine.MAX: jnp.maximum,
    Combine.MIN: jnp.minimum,
    Combine.OR: jnp.bitwise_or,
    Combine.AND: jnp.bitwise_and,
}
_WIDE = jnp.dtype("float32")


@dataclass(frozen=True)
class Chunk:
    """Slices tensors for one iteration of a loop, which covers `size` of its `extent` units."""

    size: int
    extent: int

    def shape(self, whole: Sequence[int], cut: Cut) -> tuple[int, ...]:
        size = whole[cut.axis] // self.extent * self.size
        return (*whole[: cut.axis], size, *whole[cut.axis + 1 :])

    def take(self, cut: Cut, start: Any, whole: Any) -> Any:
        unit, axis = self._unit(whole.shape, cut), cut.axis + (cut.groups > 1)
        part = jax.lax.dynamic_slice_in_dim(
            _grouped(whole, cut), start * unit, self.size * unit, axis, allow_negative_indices=False
        )
        return part.reshape(self.shape(whole.shape, cut))

    def put(self, cut: Cut, start: Any, whole: Any, part: Any) -> Any:
        unit, axis = self._unit(whole.shape, cut), cut.axis + (cut.groups > 1)
        written = jax.lax.dynamic_update_slice_in_dim(
            _grouped(whole, cut),
            _grouped(part, cut),
            start * unit,
            axis,
            allow_negative_indices=False,
        )
        return written.reshape(whole.shape)

    def indices(self, whole: Sequence[int], cut: Cut, start: Any) -> list[Any]:
        """Return, for each axis, the indices that the chunk covers in the whole tensor."""
        found = [jnp.arange(size, dtype=jnp.int32) for size in self.shape(whole, cut)]
        unit = self._unit(whole, cut)
        groups, offsets = jnp.divmod(found[cut.axis], self.size * unit)
        found[cut.axis] = (groups * self.extent + start) * unit + offsets
        return found

    def _unit(self, whole: Sequence[int], cut: Cut) -> int:
        return whole[cut.axis] // cut.groups // self.extent


def _grouped(x: Any, cut: Cut) -> Any:
    if cut.groups == 1:
        return x
    return x.reshape(*x.shape[: cut.axis], cut.groups, -1, *x.shape[cut.axis + 1 :])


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
    """The computation of one chunk, as a `Program`.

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
        self._parts: dict[tuple[int, Cut | Combine | None], int] = {}
        for value in loop.inputs:
            self._parts[value, None] = self._new(value, None)
        constants = {
            self._parts[value, None]: self._step.constants[value]
            for value in loop.inputs
            if value in self._step.constants
        }
        totals = {v: self._new(v, None, total_type(self._step, loop, v)) for v in loop.outputs}
        inputs = (self._start, *(self._parts[v, None] for v in self.given), *totals.values())
        for node, axis_split in loop.axis_splits.items():
            self._add_node(op := extracted.ops[node - 1], node, axis_split)
            for value in op.outputs:
                if value in totals:
                    totals[value] = self._add_to_total(op, value, totals[value])
        self.program = Program(self._ops, self._types, inputs, tuple(totals.values()), constants)

    def _new(self, value: int, cut: Cut | Combine | None, kind: Any = None) -> int:
        kind = kind or self._step.types[value]
        if isinstance(cut, Cut):
            kind = kind.update(shape=self._chunk.shape(kind.shape, cut))
        self._types.append(kind)
        self.origin[len(self._types) - 1] = value
        return len(self._types) - 1

    def _add_node(self, op: Op, node: int, axis_split: AxisSplit) -> None:
        """Add a node's op to the body, with its operands split as `axis_split` implies.

        `axis_split` describes the stored values that the node reads, which differ from the op's own
        operands where ops are fused into it. The label of the split axis links the two.
        """
        rule = rule_of(self._step, op)
        assert rule
        operands = operand_labels(self._extracted, op, rule)
        sources = [labels for _, labels in stored_labels(self._extracted, op, operands, set())]
        pairs = zip(
            (*sources, *rule.outputs), (*axis_split.inputs, *axis_split.outputs), strict=False
        )
        labels, cut = next((labels, cut) for labels, cut in pairs if isinstance(cut, Cut))
        self._add(op, _cuts(operands, labels[cut.axis], cut.groups), axis_split.outputs)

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
        """Make a matrix product or a convolution return its partial sum in float32.

        Its kernel accumulates in float32 anyway. In float16 or float8, one chunk's partial sum can
        overflow even if the whole sum does not.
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
        elif value in self._extracted.fusion.inside:
            op = self._step.producer[value]
            cuts: list[Cut | None] = [None] * len(op.inputs)
            if cut and (rule := rule_of(self._step, op)):
                cuts = _cuts(rule.inputs, rule.outputs[0][cut.axis], cut.groups)
            self._add(op, cuts, [cut])
        else:
            assert cut
            self._parts[value, cut] = self._new(value, cut)
            take = functools.partial(self._chunk.take, cut)
            inputs = self._start, self._parts[value, None]
            self._add_own(reader, "dynamic_slice", take, inputs, self._parts[value, cut])
        return self._parts[value, cut]

    def _add_forward_again(self, backward: Op, cut: Cut | None) -> None:
        forward = cudnn.forward_again(self._step, backward)
        rule = rule_of(self._step, forward)
        assert rule and cut
        label = rule.outputs[-1][cut.axis]
        self._add(
            forward, *(_cuts(each, label, cut.groups) for each in (rule.inputs, rule.outputs))
        )

    def _add_to_total(self, op: Op, value: int, total: int) -> int:
        made, after = self._loop.made_as(value), self._new(value, None, self._types[total])
        part = self._parts[value, made]
        if isinstance(made, Cut):
            put = functools.partial(self._chunk.put, made)
            self._add_own(op, "dynamic_update_slice", put, (self._start, total, part), after)
        else:
            assert made
            combine = functools.partial(_combined, made)
            self._add_own(op, "add_any", combine, (self._start, total, part), after)
        return after

    def _add_own(
        self, like: Op, kind: str, fn: Callable[..., Any], inputs: tuple[int, ...], output: int
    ) -> None:
        fields: dict[str, Any] = {"kind": kind, "inputs": inputs, "outputs": (output,)}
        self._ops.append(replace(like, **fields, kept_because=None, run=lambda *args: [fn(*args)]))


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
    indices = chunk.indices(whole, cut, start)
    if op.kind == "iota":
        axis = op.params["dimension"]
        found = jax.lax.broadcast_in_dim(indices[axis].astype(kind.dtype), kind.shape, (axis,))
    else:
        found = draws.part(key[0], whole, indices, kind.dtype)
    is_sharded = math.prod(kind.shape) and any(kind.sharding.spec)
    return [jax.sharding.reshard(found, kind.sharding) if is_sharded else found]
