"""Tells what XLA will compile, and asks it for compiled modules and their buffers."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # registers the barrier too
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_type_utils
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from memsaver.tf.private.graph_edits import set_attr
from memsaver.tf.private.op_facts import FuncGraph, attribute, has_attribute

BARRIER = "XlaOptimizationBarrier"
dynamic_update_slice = gen_xla_ops.xla_dynamic_update_slice


def convolution(images: tf.Tensor, filters: tf.Tensor, **settings: Any) -> tf.Tensor:
    """Convolve images that have their channels last. `settings` are those of XLA's own op."""
    last = images.shape.rank - 1
    axes = xla_data_pb2.ConvolutionDimensionNumbers(
        input_feature_dimension=last,
        input_spatial_dimensions=range(1, last),
        output_feature_dimension=last,
        output_spatial_dimensions=range(1, last),
        kernel_input_feature_dimension=last - 1,
        kernel_output_feature_dimension=last,
        kernel_spatial_dimensions=range(last - 1),
    )
    return gen_xla_ops.xla_conv_v2(
        images,
        filters,
        **settings,
        feature_group_count=1,
        dimension_numbers=axes.SerializeToString(),
        precision_config="",
        preferred_element_type=images.dtype,
    )


def is_compiled_by_xla() -> bool:
    """Whether the ops being traced now are inside a function with `jit_compile=True`."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def set_cluster_scope(op: tf.Operation, scope: str) -> None:
    """Put the op in a cluster scope.

    Auto-clustering never joins ops of different scopes (mark_for_compilation_pass.cc).
    """
    set_attr(op, "_XlaInternalScope", tf.compat.v1.AttrValue(s=scope.encode()))


def is_compiled_call(op: tf.Operation) -> bool:
    """Whether the op calls a function with `jit_compile=True`."""
    return attribute(op, "_XlaMustCompile", False)


def must_compile(step: object) -> bool:
    """Whether `step` is a `tf.function` with `jit_compile=True`."""
    return bool(getattr(step, "_jit_compile", False))


def is_for_tpu(op: tf.Operation) -> bool:
    return has_attribute(op, "_tpu_replicate") or ":TPU" in op.device


def optimized_hlo(step: Any, args: tuple, kwargs: dict[str, Any]) -> bytes:
    """Compile a `tf.function` for these arguments, and return the serialized module."""
    # `experimental_get_compiler_ir` does this too, but fails on an argument left at its default.
    concrete = step.get_concrete_function(*args, **kwargs)
    kind, defaults = concrete.function_type, step._default_values
    given = function_type_utils.canonicalize_function_inputs(
        args, kwargs, step.function_type, defaults
    )
    bound = kind.bind(*given.args, **given.kwargs)
    return _compile(concrete, kind.unpack_inputs(bound), concrete.captured_inputs)


def optimized_hlo_of_graph(
    graph: FuncGraph, specs: Sequence[tf.TensorSpec], captured: Sequence[tf.Tensor]
) -> bytes:
    """Compile a graph whose inputs are `specs`, then `captured`. Returns the serialized module."""
    attrs = {"_XlaMustCompile": True, "_noinline": True}
    return _compile(ConcreteFunction.from_func_graph(graph, None, attrs), specs, captured)


def _compile(concrete: Any, arguments: Sequence[Any], captured: Sequence[tf.Tensor]) -> bytes:
    return context.context().get_compiler_ir(
        # With no device name, TensorFlow finds one by drawing from the user's random stream.
        device_name=tf.raw_ops.Fill(dims=[], value=0.0).device,
        function_name=concrete.name,
        flat_args=list(arguments),
        captured_inputs=list(captured),
        stage="optimized_hlo_proto_serialized",
        platform_name=None,
    )


def xla_buffers(serialized_hlo: bytes) -> Sequence[Any]:
    """The `BufferAllocationProto`s of a compiled module."""
    return hlo_pb2.HloProto.FromString(serialized_hlo).buffer_assignment.buffer_allocations
