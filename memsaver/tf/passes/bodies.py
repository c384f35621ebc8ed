"""Plans each inner function that holds a whole forward and backward pass as a step of its own.

Such a function is a loop body, a branch, or a call that could not be inlined. The body of a
gradient accumulation loop is an example.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from memsaver.tf.analysis.shapes import Shape, Shapes
from memsaver.tf.graph import functions, rules, splice
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.functions import Function
from memsaver.tf.graph.state import carry_marks, state_of
from memsaver.tf.private import graph_edits, libraries
from memsaver.tf.private.op_facts import FuncGraph

_BOOKKEEPING = frozenset({"Identity", "IdentityN", "Fill", "ZerosLike"})

PlanBody = Callable[[FuncGraph, dict[tf.Operation, Shape]], None]


def callers_of_steps(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """Return the forward ops that call an inner step: a function with gradients and no plan yet."""
    return [
        op
        for op in ops
        if any(map(_is_step, functions.functions_of(op))) and not makes_gradient(op)
    ]


def replace_bodies(op: tf.Operation, shapes: Shapes, plan_body: PlanBody) -> None:
    """Make `op` call a copy of each of its inner steps, which `plan_body` plans.

    Other callers keep the original functions. A loop is also made to run one iteration at a time.
    """
    for attribute, _ in functions.function_attributes(op.type):
        value = op.node_def.attr[attribute]
        for entry in value.list.func or [value.func]:
            function = functions.function_named(entry.name, op.graph)
            if not _is_step(function):
                continue
            body, inside = splice.copy_of(function, op.graph), shapes.inside(op, function)
            names = {op.name: f"{splice.COPY_SCOPE}/{op.name}" for op in function.ops}
            carry_marks(function.graph, body, names)
            inputs = zip(body.inputs, function.inputs, strict=True)
            given = {
                new.op: inside.of(old)
                for new, old in inputs
                if old.dtype not in (tf.resource, tf.variant)
            }
            with body.as_default():
                plan_body(body, given)
            entry.name = libraries.register(body)
        graph_edits.set_attr(op, attribute, value)
    if op.type in rules.LOOPS:  # or up to ten iterations would each hold their peak at once
        graph_edits.set_attr(op, "parallel_iterations", tf.compat.v1.AttrValue(i=1))


def _is_step(function: Function) -> bool:
    if state_of(function.graph).plan:
        return False
    return any(map(_computes_gradient, (*function.ops, *function.nested_ops)))


def _computes_gradient(op: tf.Operation) -> bool:
    """Return whether the op is a gradient op that does floating-point arithmetic.

    Differentiating a loop or a conditional from outside adds only bookkeeping ops to its body.
    Those must not make the body count as a step.
    """
    is_arithmetic = op.type not in _BOOKKEEPING and any(t.dtype.is_floating for t in op.inputs)
    return is_arithmetic and any(t.dtype.is_floating for t in op.outputs) and makes_gradient(op)
