"""Letting each weight be updated as soon as its own gradient is there.

An optimizer's ops are made after the whole backward pass, but nothing makes them run that late.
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
    """Untie the gradients, and move what follows the backward pass to where it can first run."""
    if not (tail := _after_the_gradients(joint)):
        return False
    if ties := _ties(joint, tail):
        replace(graph, {op: Replacement(op.inputs, [t.op for t in op.inputs]) for op in ties})
        joint = finished_joint(graph)
        tail = _after_the_gradients(joint)
    _move_up(joint, tail, graph)
    return bool(ties)


def _after_the_gradients(joint: Joint) -> set[tf.Operation]:
    """The ops from the first gradient op on that no gradient op needs."""
    gradient_ops = [op for op in joint.ops if makes_gradient(op)]
    if not gradient_ops:
        return set()
    return set(joint.ops[joint.ops.index(gradient_ops[0]) :]) - edit.ancestors(gradient_ops)


def _ties(joint: Joint, tail: set[tf.Operation]) -> list[tf.Operation]:
    """Keras passes all gradients through one `IdentityN`, which holds each until the last is done.

    It carries a custom gradient, and so stays if a caller could differentiate through it.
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
    """Put each write and result, with the ops that it lacks, behind the last op that it needs."""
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
    beyond = op_facts.op_count(graph)  # past any index within a position that this one extends
    for index, op in enumerate(joint.ops):
        if op in tail:
            state_of(graph).position[op.name] = (*due[op], beyond, index)
