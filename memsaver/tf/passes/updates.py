"""Lets each weight be updated as soon as its own gradient is ready.

An optimizer creates its ops after the whole backward pass, but they do not have to run that late.
"""

import tensorflow as tf

from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.joint import Joint, finished_joint
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts
from memsaver.tf.private.op_facts import FuncGraph


def interleave_updates(graph: FuncGraph, joint: Joint) -> bool:
    """Move the ops that follow the backward pass, such as weight updates, up into it.

    This first removes the `IdentityN` ops that all gradients pass through together. It returns
    whether it removed any, which is the only edit to the graph: moving an op just changes its
    recorded place in program order.
    """
    if not (tail := _after_the_gradients(joint)):
        return False
    if ties := _ties(joint, tail):
        replace(graph, {op: Replacement(op.inputs, [t.op for t in op.inputs]) for op in ties})
        joint = finished_joint(graph)
        tail = _after_the_gradients(joint)
    _move_up(joint, tail, graph)
    return bool(ties)


def _after_the_gradients(joint: Joint) -> set[tf.Operation]:
    """Return the ops after the start of the backward pass that no gradient op depends on."""
    gradient_ops = [op for op in joint.ops if makes_gradient(op)]
    if not gradient_ops:
        return set()
    return set(joint.ops[joint.ops.index(gradient_ops[0]) :]) - edit.ancestors(gradient_ops)


def _ties(joint: Joint, tail: set[tf.Operation]) -> list[tf.Operation]:
    """Return the `IdentityN` ops after the backward pass that can be removed.

    Keras passes all gradients through one `IdentityN`, which keeps each alive until the last is
    done. That op carries a custom gradient, so it must stay if a caller could differentiate through
    it.
    """
    returned = {tensor.op for tensor in joint.results}
    for op in reversed(joint.ops):
        if op in returned:
            returned.update(t.op for t in op.inputs if t.dtype != tf.resource)
    return [
        op
        for op in joint.ops
        if op.type == "IdentityN" and op in tail and op not in returned and not op.control_inputs
    ]


def _move_up(joint: Joint, tail: set[tf.Operation], graph: FuncGraph) -> None:
    """Move each write and result in `tail` to just after the last op outside `tail` that it needs.

    The ops of `tail` that it depends on move with it.
    """
    earlier = {op: [*(t.op for t in op.inputs), *joint.after[op]] for op in joint.ops}
    start = functions.position_of(next(op for op in joint.ops if makes_gradient(op)))
    ready: dict[tf.Operation, tuple[int, ...]] = {}
    for op in joint.ops:
        needed = [ready[before] for before in earlier[op] if before in ready]
        ready[op] = max(start if op in tail else functions.position_of(op), *needed, ())
    results = {tensor.op for tensor in joint.results}
    due: dict[tf.Operation, tuple[int, ...]] = {}
    for op in reversed(joint.ops):
        if op in tail:
            if op in results or not op.outputs or op not in due:
                due[op] = ready[op]
            for before in earlier[op]:
                due[before] = min(due.get(before, due[op]), due[op])
    # This exceeds any index in a position, so a moved op sorts after all ops at that position.
    beyond = op_facts.op_count(graph)
    for index, op in enumerate(joint.ops):
        if op in tail:
            state_of(graph).position[op.name] = (*due[op], beyond, index)
