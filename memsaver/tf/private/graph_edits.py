"""Changes a graph in place, through TensorFlow's private API."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import (
    ops,
)
from tensorflow.python.ops import (
    handle_data_util,
)

from memsaver.tf.private.op_facts import LEAN_KERNEL, FuncGraph


def create_op(
    graph: tf.Graph,
    node_def: tf.compat.v1.NodeDef,
    inputs: Sequence[tf.Tensor],
    control_inputs: Sequence[tf.Operation] = (),
    *,
    stack_of: tf.Operation,
) -> tf.Operation:
    """Add the op that `node_def` describes and return it, ignoring device, name and control scopes.

    Run-time errors in the new op point at the Python lines that made `stack_of`.
    """
    c_op = ops._create_c_op(graph, node_def, inputs, control_inputs, extract_traceback=False)
    stack_of = getattr(stack_of, "memsaver_stack_of", stack_of)
    if getattr(graph, "memsaver_defers_stacks", False):
        op = tf.Operation._from_c_op(c_op, graph)
        op.memsaver_stack_of = stack_of
        return op
    if (stack := stack_of.traceback) is not None:
        pywrap_tf_session.TF_SetOpStackTrace(c_op, stack[:])  # only a slice can be shared
    return tf.Operation._from_c_op(c_op, graph)


def defer_stacks(graph: tf.Graph) -> None:
    """Give no Python stacks to the ops that `create_op` adds to a graph, but only to their copies.

    This is for a graph that never runs. To copy a stack takes a third of the time of copying an op.
    """
    graph.memsaver_defers_stacks = True


def inherit(copy: tf.Operation, original: tf.Operation) -> None:
    """Give a copy what its `NodeDef` does not carry: its gradient and the shapes behind handles."""
    copy._gradient_function = original._gradient_function
    for new, old in zip(copy.outputs, original.outputs, strict=True):
        if old.dtype in (tf.variant, tf.resource):
            handle_data_util.copy_handle_data(old, new)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op.memsaver_traced_inputs = inputs_as_traced(op)
    op._update_input(index, tensor)


def inputs_as_traced(op: tf.Operation) -> Sequence[tf.Tensor]:
    """Return the inputs that the op had before any call of `replace_input`."""
    return getattr(op, "memsaver_traced_inputs", op.inputs)


def add_control_input(op: tf.Operation, before: tf.Operation) -> None:
    op._add_control_input(before)


def set_attr(op: tf.Operation, name: str, value: tf.compat.v1.AttrValue) -> None:
    op._set_attr(name, value)


def use_lean_convolution_kernel(op: tf.Operation) -> None:
    """Make a convolution gradient use the CPU kernel that allocates no buffer of image patches."""
    set_attr(op, "_kernel", tf.compat.v1.AttrValue(s=LEAN_KERNEL.encode()))
    # Grappler replaces an op by a `NoOp` or a `Const` whenever it can do without the value, as when
    # only the shape is read. It leaves the kernel label on, and then no kernel matches.
    _keep_from_grappler(op)


def forbid_folding(op: tf.Operation) -> None:
    """Keep the op, and so all that depends on it, out of both of TensorFlow's constant folders."""
    _keep_from_grappler(op)
    # The runtime's folder skips an op with this attribute (common_runtime/constant_folding.cc).
    # The executor reads it only behind a `_ScopedAllocator` op (graph_view.cc).
    set_attr(op, "_scoped_allocator", tf.compat.v1.AttrValue(list={"i": []}))


def _keep_from_grappler(op: tf.Operation) -> None:
    set_attr(op, "_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


copy_handle_data = handle_data_util.copy_handle_data


def set_control_inputs(op: tf.Operation, before: Iterable[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(before))


def set_on_new_ops(graph: tf.Graph, name: str, value: tf.compat.v1.AttrValue) -> None:
    """Give an attribute to the ops that TensorFlow's own functions add to the graph from now on."""
    graph._attr_scope_map[name] = value


def leave_out(graph: tf.Graph, hidden: set[str]) -> None:
    """Leave the ops named in `hidden` out of the graph's function and `GraphDef`.

    Names that are added to the set later are left out too.

    An op cannot be deleted from a graph, and the runtime runs stateful ops even if nothing reads
    them. But a function is built from the ops that `get_operations` lists, so this filters that.
    """
    all_ops, whole_graph_def = graph.get_operations, graph._as_graph_def

    def as_graph_def(*args: Any, **kwargs: Any) -> tuple[tf.compat.v1.GraphDef, int]:
        graph_def, version = whole_graph_def(*args, **kwargs)
        for index in reversed(range(len(graph_def.node))):
            if graph_def.node[index].name in hidden:
                del graph_def.node[index]
        return graph_def, version

    graph.get_operations = lambda: [op for op in all_ops() if op.name not in hidden]
    graph._as_graph_def = as_graph_def


def recapture(graph: FuncGraph, old: tf.Tensor, new: tf.Tensor | None) -> tf.Tensor:
    """Make the placeholder that captures `old` capture `new` instead, and return the placeholder.

    If `new` is `None`, the placeholder is removed from the graph's inputs.
    """
    _, placeholder, _ = graph.function_captures.pop(id(old))
    if new is None:
        graph.inputs = [tensor for tensor in graph.inputs if tensor is not placeholder]
    else:
        graph.function_captures.add_or_replace(id(new), new, placeholder)
    return placeholder


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)
