"""Stops TensorFlow's constant folding from turning a schedule's large tensors into constants.

A constant stays allocated for as long as its function lives, whereas the plan counts on freeing the
tensor. TensorFlow also merges equal constants only if they have the same control inputs, so each
layer would keep its own copy of the zeros for `tf.maximum`.
"""

import numpy as np
import tensorflow as tf

from memsaver.core.coarsen import small_bytes
from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.graph import edit, rules
from memsaver.tf.private import graph_edits

# Tensors up to this size are always left to constant folding, so that shapes and axes stay known.
LEAST_CONSTANT_BYTES = 4096
_FILLED_WITH = {"ZerosLike": 0, "OnesLike": 1}
_SIZES = (tf.int32, tf.int64)


class Unfolding:
    def __init__(self, extracted: Extracted, peak_bytes: int) -> None:
        self._ops, graph = extracted.ops, extracted.step.graph
        self._relays: dict[int, tf.Tensor] = {}
        self._slots: dict[int, int] = {}  # the input to hide, by node
        self._fills: set[int] = set()
        if extracted.target.compiled or extracted.target.clustered:
            return  # XLA fuses such a tensor into its readers
        small = max(small_bytes(graph, peak_bytes), LEAST_CONSTANT_BYTES)
        constant: set[tf.Operation] = set()
        for index, op in enumerate(self._ops):
            is_large = graph.output_bytes[index] > small
            if op.type == "Const" or kernels.reads_only_shapes(op):
                constant.add(op)
            elif is_large and _is_filled_by_grappler(op):
                if not rules.reason_to_keep(op):
                    self._fills.add(index)
            elif op.inputs and rules.follows_from(constant, op):
                if is_large:
                    self._slots[index] = _slot_to_hide(op)
                if not is_large or index < graph.fixed_count:
                    constant.add(op)

    def hide_input(self, index: int, inputs: list[tf.Tensor]) -> None:
        """Replace one of `inputs` by a copy that cannot be folded, if node `index` needs that.

        It does if its output is large and computed only from constants. The list is changed in
        place.
        """
        if (slot := self._slots.get(index)) is not None:
            inputs[slot] = self._hidden(inputs[slot], self._ops[index])

    def stand_in(self, index: int, run: tf.Operation) -> tf.Operation:
        """Return the op to read from and wait for in this run of a node.

        That is `run` itself, except that a large `ZerosLike` or `OnesLike` is replaced by a `Fill`
        that cannot be folded.
        """
        if index not in self._fills:
            return run
        (like,) = run.inputs
        dims = _constant(run.outputs[0].shape.as_list(), tf.int64, run)
        value = self._hidden(_constant(_FILLED_WITH[run.type], like.dtype, run), run)
        attrs = {"T": edit.type_attr(like.dtype), "index_type": edit.type_attr(tf.int64)}
        fill = edit.make_op("Fill", [dims, value], attrs, origin=run, name="fill")
        graph_edits.set_control_inputs(fill, dict.fromkeys([like.op, *run.control_inputs]))
        return fill

    def _hidden(self, tensor: tf.Tensor, reader: tf.Operation) -> tf.Tensor:
        if id(tensor) not in self._relays:
            self._relays[id(tensor)] = edit.unfolded(tensor, origin=reader)
        return self._relays[id(tensor)]


def _is_filled_by_grappler(op: tf.Operation) -> bool:
    """Return whether the op is a `ZerosLike` or `OnesLike` of known shape.

    Grappler folds those whatever their input is.
    """
    if op.type not in _FILLED_WITH:
        return False
    return op.outputs[0].shape.is_fully_defined() and op.outputs[0].dtype != tf.string


def _slot_to_hide(op: tf.Operation) -> int:
    """Return the index of the input to hide from constant folding.

    It prefers data to sizes, so that Grappler still knows the output's shape.
    """
    data = (slot for slot, tensor in enumerate(op.inputs) if tensor.dtype not in _SIZES)
    return next(data, 1 if op.type == "Fill" else 0)


def _constant(value: int | list[int], dtype: tf.DType, origin: tf.Operation) -> tf.Tensor:
    proto = tf.make_tensor_proto(np.array(value).astype(dtype.as_numpy_dtype))
    attrs = {"dtype": edit.type_attr(dtype), "value": tf.compat.v1.AttrValue(tensor=proto)}
    return edit.make_op("Const", [], attrs, origin=origin, name="constant").outputs[0]
