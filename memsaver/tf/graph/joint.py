"""Builds a step's joint graph: its forward and backward ops, in the order of the plain step."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from memsaver.core.graph import Reason, check_size
from memsaver.core.order import topological_order
from memsaver.tf.graph import edit, functions, rules
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts, tracing

_WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply")
_FORMS_OF_A_WEIGHT = ("Identity", "Reshape", "Cast", "Transpose", "ExpandDims")
_FILTER_GRADIENTS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")


@dataclass(frozen=True)
class Joint:
    ops: list[tf.Operation]  # in a topological order
    results: Sequence[tf.Tensor]
    after: dict[tf.Operation, list[tf.Operation]]  # what each op must follow, besides its inputs
    backward: set[tf.Operation]
    fixed_count: int = 0  # how many of the first ops must not be changed


def joint_graph(
    ops: Iterable[tf.Operation], results: Sequence[tf.Tensor], *, fixed_before: int = -1
) -> Joint:
    """Return the `Joint` of `ops`: a topological order, and what each op must run after.

    `ops` must include all their own ancestors. Those with a creation index below `fixed_before`
    must not be changed by a plan. Raises `ValueError` if the ops form a cycle.
    """
    ops = list(ops)
    check_size(len(ops))
    if not ops:
        return Joint([], results, {}, set())
    graph, state = ops[0].graph, state_of(ops[0].graph)
    ops.sort(key=lambda op: state.position.get(op.name) or (op_facts.creation_index(op),))
    after: dict[tf.Operation, list[tf.Operation]] = {op: list(op.control_inputs) for op in ops}
    if tracing.is_being_traced(graph):
        _order_effects(ops, after)
    _chain([op for op in ops if _communicates(op)], after)
    _order_bias_gradients(ops, after)

    number = {op: index for index, op in enumerate(ops)}
    order = topological_order(
        [[number[before] for before in (*data_producers(op), *after[op])] for op in ops]
    )
    if len(order) < len(ops):
        stuck = ops[min(set(range(len(ops))) - set(order))]
        raise ValueError(f"the graph has a cycle that {stuck.name} waits for, so it cannot run")
    ops = [ops[index] for index in order]
    backward: set[tf.Operation] = set()
    for op in ops:
        if not backward.isdisjoint([tensor.op for tensor in op.inputs]) or makes_gradient(op):
            backward.add(op)
    fixed_count = sum(op_facts.creation_index(op) < fixed_before for op in ops if fixed_before > 0)
    _order_writes(ops, after)
    return Joint(ops, results, after, backward, fixed_count)


def finished_joint(graph: tf.Graph) -> Joint:
    """Return the joint graph of a function whose trace has ended."""
    return joint_graph(functions.live_ops(graph, graph.outputs), list(graph.outputs))


def spans_workers(joint: Joint) -> bool:
    return any(
        op.type.startswith("Collective") and "/job:" in op.device.replace("/job:localhost", "")
        for op in joint.ops
    )


def data_producers(op: tf.Operation) -> list[tf.Operation]:
    """Return the producers of the op's inputs, ignoring the back edge of a `tf.compat.v1` loop."""
    if op.type.endswith("Merge"):
        return [t.op for t in op.inputs if not t.op.type.endswith("NextIteration")]
    return [tensor.op for tensor in op.inputs]


def ops_behind(tensors: Sequence[tf.Tensor], graph: tf.Graph) -> set[tf.Operation]:
    """Return the ops needed to compute `tensors`, and during a trace all side effects so far."""
    effects = []
    if tracing.is_being_traced(graph):
        effects = [op for op in graph.get_operations() if op_facts.runs_for_its_effect(op)]
    return edit.ancestors([*(tensor.op for tensor in tensors), *effects])


def _order_effects(ops: list[tf.Operation], after: dict[tf.Operation, list[tf.Operation]]) -> None:
    """Add to `after` the control edges that `tf.function` will add when the trace ends.

    The edges that memsaver adds must not contradict them.
    """
    last_write: dict[int | None, tf.Operation] = {}
    reads: dict[int | None, list[tf.Operation]] = defaultdict(list)
    for op in ops:
        uses: list[tuple[int | None, bool]] = []
        if any(tensor.dtype in (tf.resource, tf.variant) for tensor in op.inputs):
            uses = [(id(handle), is_write) for handle, is_write in op_facts.resources_touched(op)]
        if not uses and op_facts.runs_for_its_effect(op):
            uses = [(None, True)]
        for resource, is_write in dict(uses).items():
            if resource in last_write:
                after[op].append(last_write[resource])
            if is_write:
                after[op] += reads.pop(resource, ())
                last_write[resource] = op
            else:
                reads[resource].append(op)


def _order_writes(ops: list[tf.Operation], after: dict[tf.Operation, list[tf.Operation]]) -> None:
    """Order each write to a variable after the ops that use its earlier reads.

    A read shares the variable's buffer, so a write has to copy the variable if one is still in use.
    """
    reads: dict[int, list[tf.Tensor]] = defaultdict(list)  # by handle, since its last write
    read_of: dict[int, tf.Tensor] = {}  # maps a read, or a reshaped or cast form, to the read
    users: dict[int, list[tf.Operation]] = defaultdict(list)
    for op in ops:
        sources = [read_of[id(tensor)] for tensor in op.inputs if id(tensor) in read_of]
        for read in sources:
            users[id(read)].append(op)
        if op.type == "ReadVariableOp":
            reads[id(op.inputs[0])].append(op.outputs[0])
            read_of[id(op.outputs[0])] = op.outputs[0]
        elif sources and op.type in _FORMS_OF_A_WEIGHT:
            read_of[id(op.outputs[0])] = sources[0]
        elif op.type.startswith(_WRITES):
            for read in (read for handle in op.inputs for read in reads.pop(id(handle), ())):
                after[op] += [user for user in users[id(read)] if user is not op]


def _communicates(op: tf.Operation) -> bool:
    """Whether the op is a collective or calls one.

    All workers must reach such ops in the same order, or they deadlock.
    """
    if op.type not in functions.CALLERS:
        return rules.reason_for_type(op.type) is Reason.COLLECTIVE
    inside = (inner for function in functions.called_by([op]) for inner in function.ops)
    return any(rules.reason_for_type(o.type) is Reason.COLLECTIVE for o in (op, *inside))


def _chain(ops: list[tf.Operation], after: dict[tf.Operation, list[tf.Operation]]) -> None:
    for earlier, later in itertools.pairwise(ops):
        after[later].append(earlier)


def _order_bias_gradients(
    ops: list[tf.Operation], after: dict[tf.Operation, list[tf.Operation]]
) -> None:
    """Order each `BiasAddGrad` after the convolution filter gradient that shares its input.

    oneDNN fuses the two ops, so a path between them would become a cycle at run time. There can be
    no such path if the bias gradient comes last and never gets a control input.
    """
    for op in ops:
        if op.type == "BiasAddGrad":
            readers = op.inputs[0].consumers()
            after[op] += [r for r in readers if r.type in _FILTER_GRADIENTS and r in after]
