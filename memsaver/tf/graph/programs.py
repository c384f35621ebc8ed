"""Tells whether two traces are the same program, ignoring ops added by memsaver or TensorFlow."""

from collections.abc import Hashable, Iterator

import tensorflow as tf

from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import graph_edits, op_facts
from memsaver.tf.private.op_facts import FuncGraph

# TensorFlow adds ops of these types to a forward pass for its gradient, and differently under XLA.
_BOOKKEEPING = frozenset(
    {"EmptyTensorList", "TensorListPushBack", "OptionalFromValue", "OptionalNone", "FakeParam"}
    | {"Shape", "Size", "Rank", "Identity", "NoOp", "Placeholder", "Const"}
)


def are_the_same(first: FuncGraph, second: FuncGraph) -> bool:
    """Whether two traces have the same forward ops, captured tensors and types of results.

    Only the user's ops are compared, with their attributes and the constants that they read.
    """
    return _summary(first) == _summary(second)


def _summary(graph: FuncGraph) -> tuple:
    outside = [id(tensor) for tensor in graph.external_captures]
    results = [(tensor.dtype, tensor.shape) for tensor in graph.outputs]
    described = {tuple(_described(inner)) for inner in _graphs_behind(graph)}
    return set(outside), results, described - {()}


def _graphs_behind(graph: tf.Graph) -> set[tf.Graph]:
    """Return the graph, the graphs that its forward ops call, and the sources of copied ops."""
    found, pending = {graph}, [graph]
    while pending:
        top = pending.pop()
        callers = (op for op in op_facts.ops_since(top, 0) if not makes_gradient(op))
        called = {function.graph for op in callers for function in functions.functions_of(op)}
        fresh = (called | state_of(top).sources) - found
        found |= fresh
        pending += fresh
    return found


def _described(graph: tf.Graph) -> Iterator[Hashable]:
    """Yield the type, the attributes and the inputs of each forward op that the user made."""
    numbers: dict[tf.Operation, int] = {}

    def source(tensor: tf.Tensor) -> Hashable:
        while tensor.op.type == "Identity":
            tensor = graph_edits.inputs_as_traced(tensor.op)[0]
        if tensor.op in numbers:
            return numbers[tensor.op], tensor.value_index
        return _attributes(tensor.op) if tensor.op.type == "Const" else None

    for op in op_facts.ops_since(graph, 0):
        if op.type in _BOOKKEEPING or op_facts.has_attribute(op, edit.ORIGIN) or makes_gradient(op):
            continue
        inputs = [t for t in graph_edits.inputs_as_traced(op) if t.dtype != tf.variant]
        yield op.type, _attributes(op), *map(source, inputs)
        numbers[op] = len(numbers)


def _attributes(op: tf.Operation) -> Hashable:
    """Return the op's public attributes in hashable form, or `None` if it calls functions.

    The attributes of a call, a loop or a conditional differ between traces: they name functions,
    and list the extra outputs added for the gradient.
    """
    if op.type in functions.CALLERS:
        return None
    public = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    return frozenset((name, value.SerializeToString()) for name, value in public.items())
