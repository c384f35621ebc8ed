"""Records the forward pass of an eager block, so that the tapes need not hold its activations.

The tapes go on recording as usual. Just after they have recorded a pure op, the op is logged and
its tape entry is swapped for one that holds no tensors (`replay.Op.backward`). Every other entry is
left alone, so custom gradients, function calls and stateful ops behave as without memsaver, and
their results are kept.
"""

import contextlib
import math
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.tf.blocks import replay
from memsaver.tf.graph import rules, views
from memsaver.tf.private import op_gradients, tapes, watching

# Tensors up to this size are kept, since the log entry for an op takes about as much memory.
_SMALL_BYTES = 1024
# A block warns that it saves nothing only if the activations it cannot drop exceed this size.
_WORTH_A_WARNING_BYTES = 2**20
_OPAQUE = frozenset({tf.resource, tf.variant})


class _Recording:
    """The log of the ops in an outermost block, kept while that block runs."""

    def __init__(self) -> None:
        self.first_id = tapes.new_tensor_id()
        self.blocks: tuple[replay.Block, ...] = ()
        self.values: dict[int, replay.Value] = {}  # by tensor id
        self.dropped_bytes = 0
        self.in_calls_bytes = 0
        self.with_tangents_bytes = 0

    def on_call(self, outputs: Sequence[tf.Tensor]) -> None:
        self.in_calls_bytes += _bytes([t for t in outputs[1:] if t.dtype not in _OPAQUE])

    def on_op(
        self, op_type: str, inputs: Sequence[tf.Tensor], attrs: tuple, outputs: Sequence[tf.Tensor]
    ) -> None:
        if rules.reason_for_type(op_type) or any(t.dtype in _OPAQUE for t in (*inputs, *outputs)):
            return
        if rules.may_race(op_type, watching.device_scope()):
            return
        recorded = tapes.is_on_a_tape(inputs)
        size = _bytes(outputs)
        if tapes.is_accumulating():
            # A forward-mode tangent is freed with its tensor, and the gradient's tangent needs it.
            # So nothing can be dropped.
            self.with_tangents_bytes += size if recorded else 0
            return
        is_small = size <= _SMALL_BYTES and op_type not in views.MAY_HOLD_MORE
        if not recorded and (is_small or self._shrinks_a_kept_result(inputs, size)):
            return  # not logged, so kept by whichever op reads it

        op = replay.Op(op_type, attrs, [self._value(t) for t in inputs], self.blocks)
        values = [replay.Value(tensor, op, index) for index, tensor in enumerate(outputs)]
        op.outputs = [weakref.ref(value) for value in values]
        for value, tensor in zip(values, outputs, strict=True):
            self.values[tapes.tensor_id(tensor)] = value
            if is_small:
                value.kept = tensor
        if recorded:
            self.dropped_bytes += size
            _swap_entry(op, values, outputs)

    def _value(self, tensor: tf.Tensor) -> replay.Value:
        return self.values.get(tapes.tensor_id(tensor)) or replay.Value(tensor)

    def _shrinks_a_kept_result(self, inputs: Sequence[tf.Tensor], size: int) -> bool:
        """Whether the op's result, of `size` bytes, is smaller than its inputs made in the block.

        It is false if any input is logged. Otherwise those inputs would have to be kept to
        recompute the op, so keeping the result is cheaper. For example, a dropout mask is smaller
        than the random numbers it is made from.
        """
        ids = [tapes.tensor_id(tensor) for tensor in inputs]
        made_here = [t for t, number in zip(inputs, ids, strict=True) if number > self.first_id]
        return not any(number in self.values for number in ids) and size < _bytes(made_here)

    def warn_if_nothing_is_saved(self) -> None:
        floor = max(_WORTH_A_WARNING_BYTES, 2 * self.dropped_bytes)
        if self.with_tangents_bytes > floor:
            why = (
                "a ForwardAccumulator is open, and needs every activation. For a Hessian-vector "
                "product, nest two GradientTapes instead."
            )
        elif self.in_calls_bytes > floor:
            why = (
                "its work is done in a tf.function, which holds its own activations. Put "
                "@memsaver.checkpointed below @tf.function, or run the whole step in a tf.function."
            )
        else:
            return
        message = f"This checkpointed block saves no memory: {why}"
        warnings.warn(message, NothingSavedWarning, stacklevel=2)


def _bytes(tensors: Sequence[tf.Tensor]) -> int:
    return sum(math.prod(tapes.shape_of(t)) * t.dtype.size for t in tensors)


def _swap_entry(op: replay.Op, values: list[replay.Value], outputs: Sequence[tf.Tensor]) -> None:
    if not _is_declared_constant(op.type):
        op.saved = tapes.saved_by_tape(op.type, len(op.inputs), len(values))
    tapes.erase_from_tapes(outputs)
    tapes.record_op(op.type, values, op.inputs, op.backward)
    if tapes.may_be_differentiated_twice(outputs):
        # A tape forgets a tensor that is freed unused, but the backward pass may still use it, as
        # it does the second output of a cross entropy. A dummy entry that reads the tensor and
        # never runs counts as a use.
        tapes.record_function("Pin", [tapes.StandIn()], values, _never_run)


def _is_declared_constant(op_type: str) -> bool:
    try:
        return op_gradients.registered_gradient(op_type) is None
    except LookupError:
        # If the backward pass reaches this op, it raises the same error, as without memsaver.
        return False


def _never_run(gradient: Any) -> Any:
    raise AssertionError("internal error in memsaver: a gradient reached a pin")


class _State(threading.local):
    recording: _Recording | None = None


_state = _State()


@contextlib.contextmanager
def block() -> Iterator[None]:
    """Record the eager ops that run inside this context as one block. Blocks may be nested."""
    if recording := _state.recording:
        outer = recording.blocks
        recording.blocks = (*outer, [])
        try:
            yield
        finally:
            recording.blocks = outer
        return
    recording = _state.recording = _Recording()
    try:
        with watching.observing(recording.on_op, recording.on_call), block():
            yield
    finally:
        _state.recording = None
        recording.values.clear()  # a traceback may outlive the step
    recording.warn_if_nothing_is_saved()


def keep(tensor: Any) -> None:
    """Hold an eager tensor that the running block made, so that it is not recomputed."""
    if _state.recording and isinstance(tensor, tf.Tensor):
        value = _state.recording.values.get(tapes.tensor_id(tensor))
        if value:
            value.kept = tensor
