"""The basic edits that memsaver makes to a graph: new ops, copies and control edges."""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from memsaver.tf.graph.state import state_of
from memsaver.tf.private import graph_edits, op_facts, tracing

ORIGIN = "_memsaver_origin"
"""The attribute that tags each op memsaver makes with the name of the user's op it stems from."""

OBSERVING_SCOPE = "memsaver/observe/"
"""The name scope of the ops that memsaver adds to report tensor sizes at run time."""

DRAWING_SCOPE = "memsaver/draw/"
"""The name scope of the ops that replace a seeded random op and draw the same numbers."""


def as_op(item: tf.Operation | tf.Tensor) -> tf.Operation:
    if isinstance(item, tf.Operation):
        return item
    if tf.is_symbolic_tensor(item):
        return item.op
    raise TypeError(
        f"expected an op or a tensor of a graph, got {type(item).__name__}. "
        "Call this inside a tf.function or a tf.Graph."
    )


def producers(op: tf.Operation) -> list[tf.Operation]:
    """The ops that must finish before `op` starts, by data or control edges."""
    return [tensor.op for tensor in op.inputs] + op.control_inputs


def ancestors(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The ops, and all that they depend on."""
    found = set(ops)
    pending = list(found)
    while pending:
        for op in producers(pending.pop()):
            if op not in found:
                found.add(op)
                pending.append(op)
    return found


def origin_of(op: tf.Operation) -> str:
    """Return the name of the user's op that `op` stems from: its own, unless memsaver made it."""
    attrs = op.node_def.attr
    return attrs[ORIGIN].s.decode() if ORIGIN in attrs else op.name


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    control_inputs: Sequence[tf.Operation] = (),
    *,
    graph: tf.Graph | None = None,
    name: str | None = None,
) -> tf.Operation:
    """Copy an op onto new inputs, with its attributes, shapes, device, colocation and stack."""
    graph = graph or op.graph
    node_def = op.node_def
    if ORIGIN not in node_def.attr:
        node_def.attr[ORIGIN].s = op.name.encode()
    with graph.name_scope(None):
        node_def.name = graph.unique_name(name or f"{node_def.attr[ORIGIN].s.decode()}_recomputed")
    return copy_as(node_def, op, graph, inputs, control_inputs)


def copy_as(
    node_def: tf.compat.v1.NodeDef,
    op: tf.Operation,
    graph: tf.Graph,
    inputs: Sequence[tf.Tensor],
    control_inputs: Sequence[tf.Operation],
) -> tf.Operation:
    """Copy `op` into `graph` from an edited `node_def`, with its stack, gradient and shapes."""
    del node_def.input[:]
    copy = graph_edits.create_op(graph, node_def, inputs, control_inputs, stack_of=op)
    graph_edits.inherit(copy, op)
    if graph is not op.graph:
        state_of(graph).sources.add(op.graph)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        if new.shape != old.shape and new.shape.is_compatible_with(old.shape):
            new.set_shape(old.shape)
    return copy


def hide(graph: tf.Graph, unused: Iterable[tf.Operation]) -> None:
    """Leave unused ops out of the graph's function and `GraphDef`, since ops cannot be deleted."""
    hidden, names = state_of(graph).hidden, {op.name for op in unused}
    if names and not hidden:
        graph_edits.leave_out(graph, hidden)
    hidden |= names


def refuse_feeds(op: tf.Operation) -> None:
    """Forbid a `Session` to feed a recomputed op's outputs, as its copy would ignore the feed."""
    if not op.graph.building_function:
        for tensor in op.outputs:
            op.graph.prevent_feeding(tensor)


def make_op(
    op_type: str,
    inputs: Sequence[tf.Tensor],
    attrs: Mapping[str, tf.compat.v1.AttrValue],
    *,
    origin: tf.Operation,
    name: str,
) -> tf.Operation:
    """Add a helper op for `origin`, with the same device and Python stack."""
    graph = origin.graph
    with graph.name_scope(None):
        name = graph.unique_name(f"memsaver/{name}")
    node_def = tf.compat.v1.NodeDef(name=name, op=op_type, device=origin.device, attr=attrs)
    node_def.attr[ORIGIN].s = origin_of(origin).encode()
    return graph_edits.create_op(graph, node_def, inputs, stack_of=origin)


def type_attr(dtype: tf.DType) -> tf.compat.v1.AttrValue:
    return tf.compat.v1.AttrValue(type=dtype.base_dtype.as_datatype_enum)


def types_attr(tensors: Iterable[tf.Tensor]) -> tf.compat.v1.AttrValue:
    return tf.compat.v1.AttrValue(list={"type": [t.dtype.as_datatype_enum for t in tensors]})


def gated_identity(
    tensor: tf.Tensor, gate: Iterable[tf.Operation], *, origin: tf.Operation, name: str
) -> tf.Tensor:
    """Return an `Identity` of the tensor that runs only after the `gate` ops."""
    op = make_op("Identity", [tensor], {"T": type_attr(tensor.dtype)}, origin=origin, name=name)
    op.outputs[0].set_shape(tensor.shape)
    for before in gate:
        graph_edits.add_control_input(op, before)
    return op.outputs[0]


def unfolded(tensor: tf.Tensor, *, origin: tf.Operation) -> tf.Tensor:
    """Return a pass-through copy of the tensor that TensorFlow cannot fold into a constant."""
    attrs = {
        "T": type_attr(tensor.dtype),
        "shape": tf.compat.v1.AttrValue(shape=tensor.shape.as_proto()),
    }
    # An `Identity` would not work, since the runtime removes those before it folds constants.
    op = make_op("EnsureShape", [tensor], attrs, origin=origin, name="unfolded")
    graph_edits.forbid_folding(op)
    return op.outputs[0]


def tag(ops: Iterable[tf.Operation], origin: tf.Operation) -> None:
    """Mark helper ops as stemming from `origin`, unless they already have an `ORIGIN` attribute.

    Ops that memsaver makes through TensorFlow's own functions do not get one otherwise.
    """
    value = tf.compat.v1.AttrValue(s=origin_of(origin).encode())
    for op in ops:
        if ORIGIN not in op.node_def.attr:
            graph_edits.set_attr(op, ORIGIN, value)


@tracing.unconverted
def run_after(a: tf.Operation | tf.Tensor, b: tf.Operation | tf.Tensor) -> None:
    """Make `a` wait for `b` with a control edge, unless it has that edge already.

    Raises `ValueError` if `b` depends on `a`, as the edge would close a cycle.

    >>> with tf.Graph().as_default():
    ...     x = tf.compat.v1.placeholder(tf.float32, [4])
    ...     sine, cosine = tf.sin(x), tf.cos(x)
    >>> memsaver.run_after(sine, cosine)
    >>> sine.op.control_inputs == [cosine.op]
    True
    """
    later, earlier = as_op(a), as_op(b)
    if later.graph is not earlier.graph:
        raise ValueError(f"{later.name} and {earlier.name} are in different graphs")
    if earlier in later.control_inputs:
        return
    if _leads_to(later, earlier):
        raise ValueError(
            f"{later.name} cannot run after {earlier.name}, which depends on it: "
            "the edge would close a cycle"
        )
    graph_edits.add_control_input(later, earlier)


def consumers(op: tf.Operation) -> list[tf.Operation]:
    """The ops that wait for `op`, by data or control edges."""
    return [
        *(c for tensor in op.outputs for c in tensor.consumers()),
        *op_facts.control_outputs(op),
    ]


def _leads_to(source: tf.Operation, goal: tf.Operation) -> bool:
    # Walks forward: `source` is usually a fresh copy, which few ops follow.
    seen, pending = {source}, [source]
    while pending and goal not in seen:
        fresh = [op for op in consumers(pending.pop()) if op not in seen]
        seen.update(fresh)
        pending += fresh
    return goal in seen
