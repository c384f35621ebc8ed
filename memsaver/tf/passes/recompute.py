"""Recomputes a single tensor that the user chooses, without a plan."""

from collections.abc import Iterable

import tensorflow as tf

from memsaver.core.graph import Reason
from memsaver.tf.graph import edit, functions, rules
from memsaver.tf.private import op_facts, tracing


@tracing.unconverted
def is_computable(target: tf.Tensor, known_values: Iterable[tf.Tensor]) -> bool:
    """Whether pure ops alone compute `target` from the known values and constants.

    >>> with tf.Graph().as_default():
    ...     x = tf.compat.v1.placeholder(tf.float32, [4])
    ...     memsaver.is_computable(tf.sin(x), [x]), memsaver.is_computable(tf.sin(x), [])
    (True, False)
    """
    return not _between(target, _known(target, known_values))[1]


@tracing.unconverted
def recompute_tensor(
    target: tf.Tensor,
    known_values: Iterable[tf.Tensor],
    preceding_op: tf.Operation | tf.Tensor | None = None,
    copy_known_values: bool = False,
) -> tf.Tensor:
    """Copy the ops between the known values and `target`, and return the copy of `target`.

    The copied ops wait for `preceding_op`. Without one, TensorFlow is free to run them as soon as
    their inputs exist. With `copy_known_values`, they read copies of the known values. Raises
    `ValueError` if `target` needs an input or an impure op that is not among the known values.

    >>> with tf.Graph().as_default():
    ...     x = tf.compat.v1.placeholder(tf.float32, [4])
    ...     memsaver.recompute_tensor(tf.sin(x), [x]).op.name
    'Sin_recomputed'
    """
    known = _known(target, known_values)
    ops, missing = _between(target, known)
    if missing:
        lacking = "; ".join(f"{t.name}, which {_why(t.op)}" for t in missing[:5])
        raise ValueError(
            f"{target.name} cannot be computed from the known values. It also needs {lacking}"
            f"{' and more' if len(missing) > 5 else ''}. Add that to known_values."
        )
    gate = [] if preceding_op is None else [edit.as_op(preceding_op)]
    if gate and gate[0].graph is not target.graph:
        raise ValueError(f"preceding_op {gate[0].name} and {target.name} are in different graphs")

    copies: dict[int, tf.Tensor] = {}
    if copy_known_values:
        read = {id(tensor): tensor for op in ops for tensor in op.inputs} | {id(target): target}
        used = [tensor for key, tensor in read.items() if key in known]
        used.sort(key=lambda tensor: op_facts.creation_index(tensor.op))
        pure = {t.op for t in used if t.op.type == "Const" or not rules.reason_to_keep(t.op)}
        ops = [*functions.in_order(pure), *ops]
        for tensor in used:
            if tensor.op not in pure:
                copies[id(tensor)] = _identity(tensor, gate)
    for op in dict.fromkeys(ops):
        inputs = [copies.get(id(tensor), tensor) for tensor in op.inputs]
        is_root = all(new is old for new, old in zip(inputs, op.inputs, strict=True))
        waits = dict.fromkeys([*op.control_inputs, *(gate if is_root else ())])
        for old, new in zip(op.outputs, edit.copy_op(op, inputs, list(waits)).outputs, strict=True):
            if copy_known_values or id(old) not in known:
                copies[id(old)] = new
    return copies.get(id(target), target)


def _known(target: tf.Tensor, known_values: Iterable[tf.Tensor]) -> set[int]:
    if not tf.is_symbolic_tensor(target):
        raise TypeError(
            f"the target must be a tensor of a graph, not a {type(target).__name__}. "
            "Call this inside a tf.function or a tf.Graph."
        )
    known: set[int] = set()
    for item in [known_values] if isinstance(known_values, tf.Tensor) else known_values:
        if edit.as_op(item).graph is not target.graph:
            raise ValueError(f"the known value {item.name} is in another graph than {target.name}")
        known.update(map(id, item.outputs if isinstance(item, tf.Operation) else [item]))
    return known


def _between(target: tf.Tensor, known: set[int]) -> tuple[list[tf.Operation], list[tf.Tensor]]:
    """Return the ops to copy, in order, and the tensors that are neither known nor recomputable."""
    ops, missing = set(), {}
    pending = [target]
    while pending:
        tensor = pending.pop()
        if id(tensor) in known or tensor.op in ops or tensor.op.type == "Const":
            continue
        if rules.reason_to_keep(tensor.op):
            missing[tensor.name] = tensor
        else:
            ops.add(tensor.op)
            pending += tensor.op.inputs
    return functions.in_order(ops), [missing[name] for name in sorted(missing)]


def _why(op: tf.Operation) -> str:
    reason = rules.reason_to_keep(op)
    return "is an input" if reason in (None, Reason.INPUT) else reason.value


def _identity(tensor: tf.Tensor, gate: list[tf.Operation]) -> tf.Tensor:
    """Return an `Identity` to serve as the copy of a tensor whose op must not run twice.

    Placeholders and random draws are such ops.
    """
    return edit.gated_identity(tensor, gate, origin=tensor.op, name=tensor.op.name)
