"""Expands a fused softmax into a maximum and a sum, so that its own axis can be cut too.

That takes two more passes over the chunks. But it is the only way to split a tensor that has
softmaxes over two of its axes, as in a symmetric contrastive loss.
"""

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import eager
from memsaver.tf.splitting.chunks import sum_dtype
from memsaver.tf.splitting.placing import beside
from memsaver.tf.splitting.signatures import ELEMENTWISE

_SPARSE_LOSS, _DENSE_LOSS = "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"
_FUSED = ("Softmax", "LogSoftmax", _SPARSE_LOSS, _DENSE_LOSS)
_MOST_STEPS_BACK = 16  # how many tensors `_sources` looks at, going back from a softmax's input


def crossing(ops: Sequence[tf.Operation], shapes: Shapes) -> list[tf.Operation]:
    """Return the softmaxes that share a tensor with an earlier one, but run over another axis."""
    axes: dict[int, int] = {}
    found = []
    for op in ops:
        if op.type in _FUSED and op.name not in state_of(op.graph).kept:
            sources = dict(_sources(op.inputs[0], shapes))
            if all(axes.get(tensor, axis) == axis for tensor, axis in sources.items()):
                axes.update(sources)
            elif rules.reason_to_keep(op) is None:
                found.append(op)
    return found


def _sources(tensor: tf.Tensor, shapes: Shapes) -> Iterator[tuple[int, int]]:
    """Walk back from a softmax's input through transposes and ops that keep the shape.

    Yield the id of each tensor on the way, with the axis of it that the softmax runs over.
    """
    axis = len(shapes.of(tensor)) - 1
    for _ in range(_MOST_STEPS_BACK):
        yield id(tensor), axis
        op, shape = tensor.op, shapes.of(tensor)
        alike = [t for t in op.inputs if t.dtype.is_floating and shapes.of(t) == shape]
        if op.type == "Transpose" and (order := shapes.value(op.inputs[1])) is not None:
            tensor, axis = op.inputs[0], int(order[axis])
        elif alike and (op.type in ELEMENTWISE or op.type == "Reshape"):
            tensor = alike[0]
        else:
            return


def open_softmaxes(ops: Sequence[tf.Operation]) -> None:
    graph, replacements = ops[0].graph, {}
    for op in ops:
        with graph.as_default(), tf.control_dependencies(None), eager.unrecorded(), beside(op):
            logits = edit.gated_identity(op.inputs[0], op.control_inputs, origin=op, name="logits")
            outputs = [tf.cast(tensor, logits.dtype) for tensor in _opened(op, logits)]
        for new, old in zip(outputs, op.outputs, strict=True):
            new.set_shape(old.shape)
        replacements[op] = Replacement(outputs, [outputs[0].op])
    replace(graph, replacements)


def _statistics(op: tf.Operation, logits: tf.Tensor) -> list[tf.Tensor]:
    """Return each row's maximum and its sum of exponentials.

    If the logits are a transpose, both are computed from its input, so that their passes over the
    chunks need not transpose.
    """
    source, axis = op.inputs[0].op, -1
    order = tf.get_static_value(source.inputs[1]) if source.type == "Transpose" else None
    if order is not None:
        awaited = [*op.control_inputs, *source.control_inputs]
        turned = edit.gated_identity(source.inputs[0], awaited, origin=op, name="logits")
        logits, axis = tf.cast(turned, logits.dtype), int(order[-1])
    top = tf.reduce_max(logits, axis, keepdims=True)
    found = [top, tf.reduce_sum(tf.exp(logits - top), axis, keepdims=True)]
    return found if order is None else [tf.transpose(tensor, order) for tensor in found]


def _opened(op: tf.Operation, logits: tf.Tensor) -> list[tf.Tensor]:
    logits = tf.cast(logits, dtype := sum_dtype(logits.dtype))
    top, total = _statistics(op, logits)
    shifted = logits - top
    powers = tf.exp(shifted)
    if op.type == "Softmax":
        return [powers / total]
    if op.type == "LogSoftmax":
        return [shifted - tf.math.log(total)]
    if op.type == _DENSE_LOSS:
        targets = tf.cast(op.inputs[1], dtype)
        return [
            tf.reduce_sum(targets * (tf.math.log(total) - shifted), -1),
            powers / total - targets,
        ]
    labels = tf.expand_dims(op.inputs[1], 1)
    classes = logits.shape[1] or tf.shape(logits, labels.dtype)[1]
    # As in the fused kernels, a label out of range gives an error on a CPU, and NaN elsewhere.
    checked = total * tf.gather(tf.ones([classes], dtype), labels)
    total = tf.where((labels >= 0) & (labels < classes), checked, tf.constant(math.nan, dtype))
    is_label = tf.equal(tf.range(classes, dtype=labels.dtype), labels)
    own = tf.reduce_sum(tf.where(is_label, shifted, tf.zeros((), dtype)), -1)
    return [tf.squeeze(tf.math.log(total), 1) - own, powers / total - tf.cast(is_label, dtype)]
