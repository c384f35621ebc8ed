"""Splits a `scan` or a `cond` along an axis that its bodies treat as a batch.

Such an axis is found by following the split rules through them. A scan may sum over it only to
add to a running total, as it does for the gradient of a weight. A value that holds such a sum is
called partial: each chunk has a term of it.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from networkx.utils import UnionFind

from memsaver.jax import primitives
from memsaver.jax.bodies import Arity, bodies_of
from memsaver.jax.program import Op, Program
from memsaver.jax.resizing import Piece, resized
from memsaver.machine.labels import Combine, Grouped, Indexed, Labels, Rule, Shifted

KINDS = ("scan", "cond")
RuleOf = Callable[[Program, Op], Rule | None]

# Ops for which the sum of the results of the terms is the result of the sum.
_LINEAR = primitives.RESHAPES | {"broadcast_in_dim", "copy", "neg", "reduce_sum", "transpose"}
_OPS_PER_KERNEL = 4  # roughly how many ops XLA fuses into one
_ADDING = ("add", "add_any", "sub")


@dataclass(frozen=True)
class BatchAxis:
    """One axis along which an op's bodies can be split."""

    body: Program  # the bodies side by side: they share their inputs, and their results follow on
    axes: dict[int, int]  # for each value of the body that has the axis, its position
    labels: dict[Op, Hashable]  # for each op that touches the axis, its label in the op's rule
    partial: frozenset[int]


_found: dict[tuple[int, ...], list[BatchAxis]] = {}


def _key(op: Op) -> tuple[int, ...]:
    return tuple(map(id, _jaxprs(op)))


def _jaxprs(op: Op) -> Sequence[Any]:
    return op.params["branches"] if op.kind == "cond" else [op.params["jaxpr"]]


def _side_by_side(op: Op) -> Program:
    """Join an op's bodies into one program. A `cond`'s first input is the index of the branch."""
    types = [atom.aval for atom in op.eqn.invars[:1]] if op.kind == "cond" else []
    bodies = bodies_of(op)
    types += [bodies[0].types[value] for value in bodies[0].inputs]
    inputs, ops, results, constants = (
        tuple(range(len(types))),
        list[Op](),
        list[int](),
        dict[int, Any](),
    )
    for body in bodies:
        new = {value: len(types) + value for value in range(len(body.types))}
        new.update(zip(body.inputs, inputs[len(inputs) - len(body.inputs) :], strict=True))
        types += body.types
        for inner in body.ops:
            read, made = (tuple(new[v] for v in each) for each in (inner.inputs, inner.outputs))
            ops.append(replace(inner, inputs=read, outputs=made))
        results += [new[value] for value in body.results]
        constants |= {new[value]: constant for value, constant in body.constants.items()}
    return Program(ops, types, inputs, tuple(results), constants)


def rule_from_bodies(program: Program, op: Op, rule_of: RuleOf) -> Rule | None:
    """Return the op's rule. A label is an index into the list of its batch axes."""
    values = op.inputs + op.outputs
    if not all(program.is_array(value) and program.elements(value) for value in values):
        return None
    if _key(op) not in _found:
        _found[_key(op)] = list(_batch_axes(op, rule_of))
        for jaxpr in _jaxprs(op):
            weakref.finalize(jaxpr, _found.pop, _key(op), None)
    if not (found := _found[_key(op)]):
        return None
    body = found[0].body

    def labels(value: int, inner: int) -> Labels:
        rank = len(program.shape(value))
        stacked = rank - len(body.shape(inner))
        named = {
            each.axes[inner] + stacked: at for at, each in enumerate(found) if inner in each.axes
        }
        return tuple(map(named.get, range(rank)))

    inputs, outputs = map(labels, op.inputs, body.inputs), map(labels, op.outputs, body.results)
    has_keys = any(jnp.issubdtype(program.types[v].dtype, jax.dtypes.prng_key) for v in op.outputs)
    launches = op.params.get("length", 1) * max(len(body.ops) // _OPS_PER_KERNEL, 1)
    return Rule(tuple(inputs), tuple(outputs), None if has_keys else Combine.SUM, launches=launches)


def _batch_axes(op: Op, rule_of: RuleOf) -> Iterator[BatchAxis]:
    body, carried = _side_by_side(op), []
    if op.kind == "scan":
        carried = list(zip(Arity.of(op).operands(body.inputs)[1], body.results, strict=False))
    alike = zip(body.results, body.results[len(op.outputs) :], strict=False)
    tied, blocked = UnionFind(), []
    touched: dict[tuple[int, int], list[tuple[Op, Hashable]]] = defaultdict(list)
    for before, after in (*carried, *alike):
        for axis in range(len(body.shape(before))):
            tied.union((before, axis), (after, axis))
    for inner in body.ops:
        for label, axes in _axes_by_label(body, inner, rule_of(body, inner)).items():
            if label is None:
                blocked += axes
            else:
                tied.union(*axes)
                touched[axes[0]].append((inner, label))
    blocked += [(value, axis) for value in body.constants for axis in range(len(body.shape(value)))]
    unusable, seen = {tied[axis] for axis in blocked}, set()
    given = [(value, axis) for value in body.inputs for axis in range(len(body.shape(value)))]
    members = {tied[next(iter(group))]: group for group in tied.to_sets()}
    for root in [tied[axis] for axis in given]:
        group = members.get(root, {root})
        if root in unusable or root in seen or len(axes_of := dict(group)) < len(group):
            continue
        seen.add(root)
        pairs = [pair for axis in group for pair in touched[axis]]
        if len(labels := dict(pairs)) == len(pairs) and body.shape(root[0])[root[1]] > 1:
            found = BatchAxis(body, axes_of, labels, frozenset())
            partial = _partial_values(found, carried, rule_of)
            if partial is not None and not (partial and op.kind == "cond"):
                yield replace(found, partial=partial)


def _axes_by_label(
    body: Program, op: Op, rule: Rule | None
) -> dict[Hashable, list[tuple[int, int]]]:
    """Group the axes of an op's values by label. Those that it cannot cut are under `None`."""
    found: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    values = op.inputs + op.outputs
    by_position = op.kind == "random_bits" and not body.shape(op.inputs[0])
    for slot, value in enumerate(values):
        for axis, size in enumerate(shape := body.shape(value)):
            label: Hashable = None
            if rule and rule.reshapes:  # only an axis that is on both sides keeps a label
                label = math.prod(shape[:axis]), size
            elif rule and not by_position and (own := (*rule.inputs, *rule.outputs)[slot]):
                label = own[axis]
            is_counted = op.kind == "iota" and axis == op.params["dimension"]
            is_special = is_counted or isinstance(label, Shifted | Grouped | Indexed)
            found[None if is_special else label].append((value, axis))
    if rule and rule.reshapes:
        for label in [label for label, axes in found.items() if len(axes) == 1 and label]:
            found[None] += found.pop(label)
    return found


def _partial_values(
    found: BatchAxis, carried: Sequence[tuple[int, int]], rule_of: RuleOf
) -> frozenset[int] | None:
    """Return the body's partial values, or `None` if it needs a sum over the axis complete."""
    body, partial = found.body, set[int]()
    for op in found.labels:
        if summed := [value for value in op.outputs if value not in found.axes]:
            rule = rule_of(body, op)
            if op.kind in (*KINDS, "scatter-add") or not (rule and rule.combine is Combine.SUM):
                return None
            partial.update(summed)
    count = -1
    while count != len(partial):
        count = len(partial)
        partial.update(
            v for op in body.ops if not partial.isdisjoint(op.inputs) for v in op.outputs
        )
        partial.update(before for before, after in carried if after in partial)
    for op in body.ops:
        read = [value in partial for value in op.inputs]
        is_linear = op.kind in _LINEAR or (op.kind in _ADDING and all(read))
        is_linear |= op.kind == "mul" and sum(read) == 1
        if any(read) and (op in found.labels or not is_linear):
            return None
    # Adding to a narrow float at each iteration would round differently in each chunk.
    is_narrow = any(body.types[value].dtype.itemsize < 4 for value in partial)
    return None if is_narrow else frozenset(partial)


def counted_once(op: Op, label: Any) -> tuple[list[int], list[int]]:
    """Return the slots of the inputs and of the outputs that only the first chunk may add.

    These are the starting values of partial carries, and the results that every chunk makes alike.
    """
    found = _found[_key(op)][label]
    inputs = [slot for slot, value in enumerate(found.body.inputs) if value in found.partial]
    results = enumerate(found.body.results[: len(op.outputs)])
    return inputs, [at for at, v in results if v not in found.partial and v not in found.axes]


def with_smaller_batch(op: Op, label: Any, size: int) -> Op:
    """Return the op with bodies for which the batch axis `label` has this size."""
    found = _found[_key(op)][label]
    body = found.body

    def piece(value: int) -> Piece:
        shape, axis = body.shape(value), found.axes.get(value)
        if axis is None:
            return Piece(shape)
        return Piece((*shape[:axis], size, *shape[axis + 1 :]), axis, shape[axis])

    def smaller(inner: Op) -> Op:
        if inner not in found.labels:
            return inner
        if inner.kind in KINDS:
            return with_smaller_batch(inner, found.labels[inner], size)
        return resized(inner, list(map(piece, inner.inputs)), list(map(piece, inner.outputs)))

    kinds = [body.types[value].update(shape=piece(value).shape) for value in body.inputs]
    both, count = replace(body, ops=list(map(smaller, body.ops))), len(op.outputs)
    given = slice(op.kind == "cond", None)

    def traced(at: int) -> Any:
        own = replace(both, inputs=both.inputs[given], results=both.results[at * count :][:count])
        with op.eqn.ctx.manager:
            return jax.make_jaxpr(own.pruned().__call__)(*kinds[given])

    jaxprs = tuple(map(traced, range(len(_jaxprs(op)))))
    changed = {"branches": jaxprs} if op.kind == "cond" else {"jaxpr": jaxprs[0]}
    return replace(op, eqn=op.eqn.replace(params=op.params | changed))
