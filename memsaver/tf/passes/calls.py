"""Inlines the function calls in a finished graph, so that the planner sees the ops inside them.

The runtime inlines these calls too, so the step does the same work before and after.
"""

import collections

import tensorflow as tf

from memsaver.tf.graph import edit, functions, rules, splice
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.functions import Function
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import new_block_number, state_of
from memsaver.tf.passes import depthwise
from memsaver.tf.private import graph_edits, libraries, op_facts, op_gradients
from memsaver.tf.private.op_facts import FuncGraph

# A later compiler finds a function by these attributes and needs it intact, so it is not inlined.
_SEALING = ("api_implements", "_implements", "_tpu_replicate", "_replication_info", "_XlaScope")


def inline_calls(graph: FuncGraph) -> int:
    """Replace calls, at any depth, by the ops that they run. Returns how many were replaced.

    Loop bodies and the branches of conditionals stay as they are. So do calls that must remain
    intact, such as one with a custom gradient, one marked `_noinline`, or a compiled function in a
    step that is not compiled, unless that is only a depthwise convolution.
    """
    compiled = op_facts.was_traced_for_xla(graph)
    can_open: dict[str, bool] = {}
    count, uncompiled = 0, list[tf.Operation]()
    candidates = list(functions.live_ops(graph, graph.outputs))
    while candidates:  # one round for each level of nesting
        calls = sorted(
            (op for op in candidates if op.type in rules.CALLS), key=functions.position_of
        )
        candidates = []
        replacements = {}
        for call in calls:
            name = call.get_attr("f").name
            if name not in can_open:
                can_open[name] = _function_can_be_opened(name, graph, compiled)
            if can_open[name] and _call_can_be_opened(call):
                first = op_facts.op_count(graph)
                replacements[call] = _inline(call, functions.function_named(name, graph))
                candidates += (copies := op_facts.ops_since(graph, first))
                uncompiled += copies if not compiled and _must_compile(name, graph) else []
        replace(graph, replacements)
        count += len(replacements)
    depthwise.use_depthwise_kernels(graph, uncompiled)
    return count


def _must_compile(name: str, graph: tf.Graph) -> bool:
    attrs = libraries.library_function(graph, name).cached_definition.attr
    return any(key in attrs and attrs[key].b for key in ("_XlaMustCompile", "_XlaCompile"))


def _function_can_be_opened(name: str, graph: tf.Graph, compiled: bool) -> bool:
    attrs = libraries.library_function(graph, name).cached_definition.attr
    if _must_compile(name, graph):  # which implies `_noinline`
        if not (compiled or depthwise.is_only_depthwise(functions.function_named(name, graph).ops)):
            return False
    elif "_noinline" in attrs and attrs["_noinline"].b:
        return False
    if any(key in attrs for key in _SEALING):
        return False
    # The dead tensors and frames of v1 control flow end at the function's boundary.
    ops = functions.function_named(name, graph).ops
    return not any(op.type in rules.V1_CONTROL_FLOW for op in ops)


def _call_can_be_opened(call: tf.Operation) -> bool:
    attrs = call.node_def.attr
    return (
        not any(key in attrs for key in _SEALING)
        and not call.get_attr("executor_type")
        and not op_facts.in_v1_control_flow(call)
        and not splice.has_custom_gradient(call)
        and op_gradients.has_gradient_of_its_function(call)
    )


def _inline(call: tf.Operation, function: Function) -> Replacement:
    """Copy the function's ops into the caller's graph, and return the call's `Replacement`.

    A control input that `tf.function` gave the call delays only the function's side effects. One
    that the user gave it delays all its ops.
    """
    touched = _touched(call)
    by_user = [op for op in call.control_inputs if touched.isdisjoint(_touched(op))]
    before_effects = _joined(call.control_inputs, call, "inputs_ready")
    before_all = _joined(by_user, call, "inputs_ready")

    copies = splice.Splice(call.graph, call.name, call.device)
    copies.bind(function.inputs, call.inputs)
    effects = set(function.effects)
    for op in function.ops:
        if op in effects:
            copies.copy(op, before_effects)
        elif before_all and op.type != "Const" and _starts_from_inputs(op, copies):
            copies.copy(op, before_all)
        else:
            copies.copy(op)
    _carry_marks(call, function, copies)
    if groups := op_facts.attribute(call, splice.COLOCATION):
        for copy in copies.copies.values():
            if not op_facts.attribute(copy, splice.COLOCATION):
                value = tf.compat.v1.AttrValue(list={"s": groups})
                graph_edits.set_attr(copy, splice.COLOCATION, value)

    outputs = [copies[tensor] for tensor in function.outputs]
    for old, new in zip(call.outputs, outputs, strict=True):
        if new.shape != old.shape:
            new.set_shape(old.shape)
    # An op that waits for the call also waits for whatever the call waited for.
    awaited = [copies.copies[op] for op in function.effects] or before_effects
    waiters = op_facts.control_outputs(call)
    if any(
        not touched or (op.type != "NoOp" and touched.isdisjoint(_touched(op))) for op in waiters
    ):
        used = [new.op for old, new in zip(call.outputs, outputs, strict=True) if old.consumers()]
        awaited = [*awaited, *(used or [tensor.op for tensor in outputs])]
    done = _joined(awaited, call, "done", last=True) if waiters else []
    return Replacement(outputs, done, [copies.copies[op] for op in function.must_run])


def _touched(op: tf.Operation) -> set[int | None]:
    """Return the ids of the resources by which `tf.function` orders the op among others.

    An op that has a side effect but uses no resource gives `{None}`.
    """
    resources = {id(handle) for handle, _ in op_facts.resources_touched(op)}
    return {*resources} if resources or not op_facts.runs_for_its_effect(op) else {None}


def _starts_from_inputs(op: tf.Operation, copies: splice.Splice) -> bool:
    return all(t.op.type == "Const" or t.op not in copies.copies for t in op.inputs)


def _joined(
    ops: list[tf.Operation], call: tf.Operation, name: str, *, last: bool = False
) -> list[tf.Operation]:
    """Return a list of at most one op, such that waiting for it waits for all of `ops`.

    Two or more ops are joined by a new `NoOp`, so m ops can wait for n with m + n edges. In program
    order it goes before the call's inlined ops, or after them if `last` is set.
    """
    ops = list(dict.fromkeys(ops))
    if len(ops) < 2:
        return ops
    joint = edit.make_op("NoOp", [], {}, origin=call, name=f"{call.name}/{name}")
    graph_edits.set_control_inputs(joint, ops)
    place = op_facts.op_count(call.graph) if last else -1
    state_of(call.graph).position[joint.name] = (*functions.position_of(call), place)
    return [joint]


def _carry_marks(call: tf.Operation, function: Function, copies: splice.Splice) -> None:
    inner, outer = state_of(function.graph), state_of(call.graph)
    position, around = functions.position_of(call), outer.blocks.get(call.name, ())
    is_backward = makes_gradient(call)
    numbers: dict[int, int] = collections.defaultdict(new_block_number)  # fresh for each call
    for index, (op, copy) in enumerate(copies.copies.items()):
        outer.position[copy.name] = (*position, index)
        if is_backward:
            outer.backward.add(copy.name)
        if blocks := (*around, *(numbers[number] for number in inner.blocks.get(op.name, ()))):
            outer.blocks[copy.name] = blocks
    outer.kept.update(copies[t].op.name for t in function.inputs if t.op.name in inner.kept)
