"""Reads facts about ops and graphs that TensorFlow's public API does not expose."""

import functools
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.eager import backprop
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
)
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    func_graph,
    kernels,
    op_def_registry,
)
from tensorflow.python.ops import (
    control_flow_util,
    handle_data_util,
)

FuncGraph: TypeAlias = func_graph.FuncGraph
# The label of the convolution gradient kernels that allocate no buffer of image patches.
LEAN_KERNEL = "eigen_tensor"


@functools.cache
def op_definition(op_type: str) -> Any:
    """The `OpDef` of a registered op, or `None` for a function called by its name."""
    return op_def_registry.get(op_type)


@functools.cache
def has_lean_kernel(op_type: str, dtype: tf.DType) -> bool:
    return any(
        dtype.as_datatype_enum in constraint.allowed_values.list.type
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.label == LEAN_KERNEL
        for constraint in kernel.constraint
    )


def creation_index(op: tf.Operation) -> int:
    return op._id


def op_count(graph: tf.Graph) -> int:
    return graph.num_operations()


def ops_since(graph: tf.Graph, count: int) -> list[tf.Operation]:
    """The ops made since the graph had `count` of them."""
    return graph.operations[count:]


def is_name_taken(graph: tf.Graph, name: str) -> bool:
    """Whether an op or a name scope has reserved this name. A scope ending in "/" reserves none."""
    return name.lower() in graph._names_in_use


def was_made_by_a_tape(op: tf.Operation) -> bool:
    """Whether a tape's backward pass made the op. This reads the op's Python stack, so is slow."""
    frames = op.traceback if op.traceback is not None else ()
    return any(f.filename == backprop.__file__ and f.name == "_gradient_function" for f in frames)


def control_outputs(op: tf.Operation) -> list[tf.Operation]:
    return op._control_outputs


def in_v1_control_flow(op: tf.Operation) -> bool:
    """Whether the op lies in a `Switch`/`Merge` conditional or loop."""
    around = op._control_flow_context
    return bool(
        control_flow_util.GetContainingWhileContext(around)
        or control_flow_util.GetContainingCondContext(around)
    )


def runs_for_its_effect(op: tf.Operation) -> bool:
    """Whether `tf.function` runs the op, in program order, even if nothing reads it."""
    return op_definition(op.type) is None or auto_control_deps.op_is_stateful(op)


def resources_touched(op: tf.Operation) -> list[tuple[tf.Tensor, bool]]:
    """Return `(handle, is_written)` for each resource by which `tf.function` orders the op."""
    read_only = auto_control_deps.ResourceType.READ_ONLY
    return [(t, use != read_only) for t, use in auto_control_deps._get_resource_inputs(op)]


def variable_bytes(handle: tf.Tensor) -> int:
    """The size of the variable behind a resource handle, or 0 if the handle does not say."""
    data = handle_data_util.get_resource_handle_data(handle)
    return sum(
        (tf.TensorShape(entry.shape).num_elements() or 0) * tf.as_dtype(entry.dtype).size
        for entry in data.shape_and_type
        if entry.dtype != tf.variant.as_datatype_enum
    )


def behind_handle(handle: tf.Tensor) -> bytes:
    """The shapes and types that a resource handle stands for, in a form that can be hashed."""
    return handle_data_util.get_resource_handle_data(handle).SerializeToString()


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """Return the variable's dtype, or `None` for another resource, such as an iterator or table."""
    entries = handle_data_util.get_resource_handle_data(handle).shape_and_type
    is_variable = len(entries) == 1 and entries[0].dtype != tf.variant.as_datatype_enum
    return tf.as_dtype(entries[0].dtype) if is_variable else None


def captures(graph: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The outside tensors that a function closes over, each with its placeholder."""
    return list(graph.captures) if isinstance(graph, func_graph.FuncGraph) else []


def listed_inputs(graph: tf.Graph) -> list[tf.Tensor]:
    """Return the function's input tensors that belong to its own graph.

    Until the trace ends, `graph.inputs` also holds the caller's handles: see `passed_handles`.
    """
    return [t for t in getattr(graph, "inputs", ()) if getattr(t, "graph", None) is graph]


def passed_handles(graph: tf.Graph) -> list[tf.Tensor]:
    """Return the caller's handles of the variables passed to a function that is being traced."""
    outside = (t for t in getattr(graph, "inputs", ()) if getattr(t, "graph", None) is not graph)
    return list({id(handle): handle for handle in outside}.values())


def captured_constants(graph: tf.Graph) -> set[tf.Operation]:
    """Return the float and complex `Const` ops that are really captured eager tensors.

    TensorFlow captures a small eager tensor as a `Const`, but an outer tape may want its gradient.
    """
    return {
        tensor.op
        for tensor in listed_inputs(graph)
        if tensor.op.type == "Const" and (tensor.dtype.is_floating or tensor.dtype.is_complex)
    }


def attribute(op: tf.Operation, name: str, default: Any = None) -> Any:
    if not _may_have_attribute(op.type, name):  # a failed `get_attr` is slow to format its error
        return default
    try:
        return op.get_attr(name)
    except ValueError:
        return default


@functools.cache
def _may_have_attribute(op_type: str, name: str) -> bool:
    """Whether the op's definition has the attribute, or it is one that any op may be given."""
    definition = op_definition(op_type)
    return name.startswith("_") or not definition or any(a.name == name for a in definition.attr)


def has_attribute(op: tf.Operation, name: str) -> bool:
    """Whether the op has the attribute. This is fast enough to ask of every op in a graph.

    It first searches the serialized node, since a failed `get_attr` is slow to format its error.
    """
    return name.encode() in op._node_def and attribute(op, name) is not None


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def only_reads_resources(op_type: str) -> bool:
    return op_type in auto_control_deps_utils.RESOURCE_READ_OPS


def was_traced_for_xla(graph: tf.Graph) -> bool:
    """Whether the graph belongs to a `jit_compile=True` function, during its trace or after."""
    if control_flow_util.GraphOrParentsInXlaContext(graph):
        return True
    contexts, of_callees = set(), set()
    for op in graph.get_operations():
        if (context := op._control_flow_context) is not None and context.IsXLAContext():
            contexts.add(context)
            # A compiled function opens a context around its call, even in an ordinary graph.
            if attribute(op, "_XlaMustCompile") and context.outer_context is None:
                function = attribute(op, "f")
                if function and not function.name.startswith(concrete_function._BACKWARD_PREFIX):
                    of_callees.add(context)
    return bool(contexts - of_callees)


def expects_xla(loop: tf.Operation) -> bool:
    """Whether a loop or a conditional was built to be compiled by XLA.

    This reads an attribute, which survives copying the op. Its control flow context does not.
    """
    return attribute(loop, "_xla_propagate_compile_time_consts", False)
