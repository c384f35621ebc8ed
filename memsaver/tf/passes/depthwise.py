"""Runs a depthwise convolution that was compiled on its own with TensorFlow's kernels instead.

A CPU has no gradient for a grouped `Conv2D`, so Keras wraps each in a function that XLA compiles.
Such a call can be neither recomputed nor split, and XLA takes the gradient of a dense filter for
it. With one input channel in each group, as in ConvNeXt, the depthwise kernels do the same work.
"""

from collections.abc import Iterable

import tensorflow as tf

from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import graph_edits

AttrValue = tf.compat.v1.AttrValue

_NATIVE = {
    "Conv2D": "DepthwiseConv2dNative",
    "Conv2DBackpropInput": "DepthwiseConv2dNativeBackpropInput",
    "Conv2DBackpropFilter": "DepthwiseConv2dNativeBackpropFilter",
}
# XLA has nothing to gain on these, so a function that has no others loses nothing by being opened.
_PLUMBING = {
    *("Const", "Identity", "NoOp", "ReadVariableOp", "Cast", "Shape", "ShapeN", "Reshape"),
    *("ExpandDims", "Squeeze"),
}
_DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def is_only_depthwise(ops: Iterable[tf.Operation]) -> bool:
    """Return whether a function with these ops is a depthwise convolution, or its gradient."""
    work = [op for op in ops if op.type not in _PLUMBING]
    return bool(work) and all(_filter_shape(op) for op in work)


def _filter_shape(op: tf.Operation) -> list[int] | None:
    """Return the shape of the filter for the depthwise kernel, if that can stand in for the op."""
    if op.type not in _NATIVE or op.get_attr("data_format") != b"NHWC":
        return None
    images = op.outputs[0] if op.type == "Conv2DBackpropInput" else op.inputs[0]
    filters = op.outputs[0] if op.type == "Conv2DBackpropFilter" else op.inputs[1]
    channels, strides = images.shape.with_rank(4)[3], op.get_attr("strides")
    is_plain = strides[1] == strides[2] and max(op.get_attr("dilations")) == 1
    if not (is_plain and channels and filters.shape.is_fully_defined() and images.dtype in _DTYPES):
        return None
    height, width, in_a_group, made = filters.shape
    return [height, width, channels, made // channels] if in_a_group == 1 else None


def use_depthwise_kernels(graph: tf.Graph, ops: Iterable[tf.Operation]) -> None:
    """Replace each convolution among these ops, which come from functions that were opened."""
    replacements = {}
    for op in ops:
        if shape := _filter_shape(op):
            made = _Twin(op).build(shape)
            replacements[op] = Replacement([made], [made.op])
    replace(graph, replacements)


class _Twin:
    """Builds the ops that stand for one convolution, at its place in the program."""

    def __init__(self, op: tf.Operation) -> None:
        self.op, self.state = op, state_of(op.graph)

    def build(self, shape: list[int]) -> tf.Tensor:
        op, (first, filters, *rest) = self.op, self.op.inputs
        makes_filters = op.type == "Conv2DBackpropFilter"
        filters = self._sizes(shape) if makes_filters else self._reshaped(filters, shape)
        names = "T", "strides", "padding", "explicit_paddings"
        attrs = {name: value for name, value in op.node_def.attr.items() if name in names}
        made = self._add(_NATIVE[op.type], [first, filters, *rest], attrs)
        made = self._reshaped(made, op.outputs[0].shape.as_list()) if makes_filters else made
        made.set_shape(op.outputs[0].shape)
        return made

    def _sizes(self, shape: list[int]) -> tf.Tensor:
        value = AttrValue(tensor=tf.make_tensor_proto(shape, tf.int32))
        return self._add("Const", [], {"value": value, "dtype": edit.type_attr(tf.int32)})

    def _reshaped(self, tensor: tf.Tensor, shape: list[int]) -> tf.Tensor:
        attrs = {"T": edit.type_attr(tensor.dtype), "Tshape": edit.type_attr(tf.int32)}
        return self._add("Reshape", [tensor, self._sizes(shape)], attrs)

    def _add(self, op_type: str, inputs: list[tf.Tensor], attrs: dict) -> tf.Tensor:
        op, state = self.op, self.state
        new = edit.make_op(op_type, inputs, attrs, origin=op, name=f"{op.name}/{op_type}")
        if op_type in _NATIVE.values():
            graph_edits.set_control_inputs(new, op.control_inputs)
        state.position[new.name] = functions.position_of(op)
        if makes_gradient(op):
            state.backward.add(new.name)
        if op.name in state.blocks:
            state.blocks[new.name] = state.blocks[op.name]
        return new.outputs[0]
