"""Reads and edits the entries of gradient tapes."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, record
from tensorflow.python.framework import (
    ops,
)
from tensorflow.python.ops import (
    gradients_util,
)

from memsaver.tf.private.op_gradients import GradientFunction

new_tensor_id = ops.uid  # ids only grow, so one also marks a point in time


def tensor_id(tensor: Any) -> int:
    return tensor._id


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tensor._shape_tuple()


class StandIn:
    """Takes a tensor's place on a tape. It has the id, dtype and shape, but holds no data."""

    __slots__ = ("__weakref__", "_id", "dtype", "shape")

    def __init__(self, tensor: tf.Tensor | None = None) -> None:
        if tensor is None:
            self._id, self.dtype, self.shape = ops.uid(), tf.float32, ()
        else:
            self._id, self.dtype, self.shape = tensor._id, tensor.dtype, tensor._shape_tuple()

    def _shape_tuple(self) -> tuple[int, ...]:
        return self.shape


def is_recording() -> bool:
    """Whether a tape or a forward accumulator is open and not paused."""
    return record.could_possibly_record() and not pywrap_tfe.TFE_Py_TapeSetIsStopped()


def is_on_a_tape(tensors: Sequence[Any]) -> bool:
    return record.should_record_backprop(tensors)


def may_be_differentiated_twice(tensors: Sequence[Any]) -> bool:
    """Whether two tapes, or one that is persistent, watch any of these."""
    found = gradients_util.PossibleTapeGradientTypes(list(tensors))
    return found == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def is_accumulating() -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` is open."""
    return bool(pywrap_tfe.TFE_Py_PackJVPs(())[0])


def erase_from_tapes(outputs: Sequence[tf.Tensor]) -> None:
    """Undo the recording of the op that has just made `outputs`.

    Tapes count the uses of each tensor, and this subtracts one. So it is correct only before any
    other op has used the outputs. It also erases their tangents from every forward accumulator.
    """
    for tensor in outputs:
        pywrap_tfe.TFE_Py_TapeSetDeleteTrace(tensor._id)


def record_function(
    name: str, outputs: Sequence[Any], inputs: Sequence[Any], backward: GradientFunction
) -> None:
    """Add a tape entry that calls `backward(*output_gradients)`."""
    record.record_operation_backprop_only(name, outputs, inputs, backward)


_DELEGATED = "MemsaverDelegated"


@functools.cache
def _register_delegated() -> None:
    def gradient(entry: Any, *gradients: Any) -> Any:
        return entry.attrs[0](entry.outputs, gradients, entry.skip_input_indices)

    tf.RegisterGradient(_DELEGATED)(gradient)


# A tape passes zeros for missing output gradients, except that it passes `None` for some outputs of
# these ops. It recognizes them by name, so their entries must keep that name.
_GIVEN_NONE = frozenset(
    {"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "FusedBatchNorm"}
)


def record_op(
    op_type: str, outputs: Sequence[Any], inputs: Sequence[Any], backward: GradientFunction
) -> None:
    """Add a tape entry that calls `backward(outputs, output_gradients, unneeded_inputs)`."""
    if op_type in _GIVEN_NONE:
        record_function(op_type, outputs, inputs, lambda *given: backward(outputs, given, None))
    else:
        # Only the entry of a registered op is told which inputs need no gradient.
        _register_delegated()
        pywrap_tfe.TFE_Py_RecordGradient(_DELEGATED, inputs, (backward,), outputs, "")


@functools.cache
def saved_by_tape(op_type: str, inputs: int, outputs: int) -> tuple[tuple[bool, ...], ...]:
    """Return which inputs and outputs a tape stores for this op's gradient, as two tuples of flags.

    `inputs` and `outputs` are counts. TensorFlow's table of this is compiled in and cannot be read.
    So this records the op on a tape with stand-ins, and sees which of them stay alive.
    """
    groups = [[StandIn() for _ in range(count)] for count in (inputs, outputs)]
    alive = [[weakref.ref(item) for item in group] for group in groups]
    tape = pywrap_tfe.TFE_Py_TapeSetNew(False, False)
    try:
        pywrap_tfe.TFE_Py_TapeWatch(tape, groups[0][0])
        pywrap_tfe.TFE_Py_RecordGradient(op_type, groups[0], (), groups[1], "")
        groups.clear()
        return tuple(tuple(ref() is not None for ref in group) for group in alive)
    finally:
        pywrap_tfe.TFE_Py_TapeSetRemove(tape)


def call_gradient(
    op_type: str,
    attrs: tuple,
    inputs: Sequence[tf.Tensor | None],
    outputs: Sequence[tf.Tensor | None],
    gradients: Sequence[Any],
    unneeded_inputs: Sequence[int] | None,
) -> Any:
    """Call the op's gradient function as a tape does."""
    return backprop._gradient_function(
        op_type, attrs, len(inputs), inputs, outputs, gradients, unneeded_inputs, ""
    )
