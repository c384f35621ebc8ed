"""Writes the convolution gradients in a loop in the layout that XLA's fast kernel on a CPU takes.

XLA transposes them itself only outside loops (conv_canonicalization.cc). In a loop they otherwise
run as plain nested loops, many times slower.
"""

import tensorflow as tf

from memsaver.tf.graph import functions
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.private import op_facts, xla
from memsaver.tf.private.op_facts import FuncGraph

_OF_INPUTS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_OF_FILTERS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")


def use_fast_gradients(body: FuncGraph) -> None:
    """Replace the gradients of ungrouped convolutions in the body, which is the default graph."""
    ops = [op for op in functions.whole(body).ops if op.type in (*_OF_INPUTS, *_OF_FILTERS)]
    made = {op: _gradient(op) for op in ops if _is_usual(op)}
    replace(body, {op: Replacement([tensor], [tensor.op]) for op, tensor in made.items()})


def _is_usual(op: tf.Operation) -> bool:
    own, other = op.outputs[0], op.inputs[1 if op.type in _OF_INPUTS else 0]
    images, filters = (own, other) if op.type in _OF_INPUTS else (other, own)
    return (
        op.get_attr("data_format").endswith(b"C")
        and filters.shape.is_fully_defined()
        and images.shape[-1] == filters.shape[-2]
    )


def _gradient(op: tf.Operation) -> tf.Tensor:
    (first, second, given), is_of_inputs = op.inputs, op.type in _OF_INPUTS
    filters = (second if is_of_inputs else op.outputs[0]).shape
    last, shape = filters.rank - 1, first if is_of_inputs else tf.shape(first)
    strides, dilations = (op.get_attr(name)[1:-1] for name in ("strides", "dilations"))
    spans = [(size - 1) * step for size, step in zip(filters, dilations, strict=False)]
    # What is left of each axis behind the start of the last window, if nothing is padded before.
    rests = tf.cast(shape[1:-1], tf.int32) - 1 - (tf.shape(given)[1:-1] - 1) * strides
    befores = tf.constant(
        (op_facts.attribute(op, "explicit_paddings") or [0] * 10)[2 : 2 * last : 2]
    )
    if op.get_attr("padding") == b"SAME":
        befores = tf.maximum(spans - rests, 0) // 2
    spatial, ones = list(range(1, last)), [1] * (last - 1)
    if is_of_inputs:
        made = xla.convolution(
            given,
            tf.linalg.matrix_transpose(tf.reverse(second, range(last - 1))),
            window_strides=ones,
            padding=tf.stack([spans - befores, rests + befores], 1),
            lhs_dilation=strides,
            rhs_dilation=dilations,
        )
    else:  # the channels take the place of the batch, and the result's gradient is the filter
        made = xla.convolution(
            tf.transpose(first, [last, *spatial, 0]),
            tf.transpose(given, [*spatial, 0, last]),
            window_strides=dilations,
            padding=tf.stack([befores, spans - rests - befores], 1),
            lhs_dilation=ones,
            rhs_dilation=strides,
        )
        made = tf.transpose(made, [*spatial, 0, last])
    made.set_shape(op.outputs[0].shape)
    return made
