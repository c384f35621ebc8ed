"""Observes each eager op just after the tapes have recorded it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, core, execute
from tensorflow.python.framework import (
    op_callbacks,
)

OpObserver = Callable[[str, Sequence[tf.Tensor], tuple, Sequence[tf.Tensor]], None]
CallObserver = Callable[[Sequence[tf.Tensor]], None]

_observers: dict[int, OpObserver] = {}  # by thread
_observers_lock = threading.Lock()


def _record_and_observe(op_type: str, inputs: Any, attrs: tuple, outputs: Any) -> None:
    backprop.record_gradient(op_type, inputs, attrs, outputs)
    observer = _observers.get(threading.get_ident())
    if observer and context.executing_eagerly():
        observer(op_type, inputs, attrs, outputs)


@contextlib.contextmanager
def observing(on_op: OpObserver, on_call: CallObserver) -> Iterator[None]:
    """Call `on_op` for each eager op that this thread runs, just after the tapes have recorded it.

    `on_call` gets the results of each `tf.function` that a tape records, activations included.

    TensorFlow's fast path for eager ops runs op callbacks after recording. Its slow path, which
    passes the op type as `bytes`, runs them before, so those ops are caught at
    `execute.record_gradient` instead.
    """
    thread = threading.get_ident()

    def callback(
        op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        # The replica threads of a MirroredStrategy share one list of callbacks.
        if graph is None and isinstance(op_type, str) and threading.get_ident() == thread:
            if op_type.startswith("__forward"):
                on_call(outputs)
            else:
                on_op(op_type, inputs, attrs, outputs)
        return outputs

    with _observers_lock:
        _observers[thread] = on_op
        execute.record_gradient = _record_and_observe
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
        with _observers_lock:
            del _observers[thread]
            if not _observers:
                execute.record_gradient = backprop.record_gradient


def device_scope() -> str:
    return context.context().device_name


def run_kernel(
    op_type: str, device: str, inputs: Sequence[tf.Tensor], attrs: tuple, outputs: int
) -> list[tf.Tensor]:
    """Run an observed op again, hidden from tapes and callbacks, and eagerly even in a trace."""
    # The fast path gives `None` for an attribute that was left at its default.
    pairs = zip(attrs[::2], attrs[1::2], strict=True)
    given = tuple(item for pair in pairs if pair[1] is not None for item in pair)
    try:
        handle = context.context()._handle
        return pywrap_tfe.TFE_Py_Execute(handle, device, op_type, inputs, given, outputs)
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None
