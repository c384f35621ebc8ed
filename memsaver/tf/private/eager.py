"""Runs single ops eagerly, and reads the runtime's settings."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context, execute, record
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

from memsaver.tf.private.op_facts import op_definition

eager_mode = context.eager_mode
unrecorded = record.stop_recording


@functools.cache
def attributes_of(device: str) -> Any:
    """Return the device's `DeviceAttributes`.

    They include `memory_limit`, the most that its allocator hands out, and `physical_device_desc`.
    """
    devices = device_lib.list_local_devices(context.context().config)  # shares the allocators
    found = (d for d in devices if d.name.endswith(f":{device}"))
    return next(found)


def uses_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def onednn_takes(dtype: tf.DType) -> bool:
    """Whether oneDNN has kernels for the type on this processor."""
    return dtype == tf.float32 or (
        dtype in (tf.float16, tf.bfloat16)
        and _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype.as_datatype_enum)
    )


def run_eagerly(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Run the kernel of a graph op on eager inputs. Call it in eager mode."""
    attrs: list[Any] = []
    for attr in op_definition(op.type).attr:
        value = op.get_attr(attr.name)
        if attr.type == "shape":
            value = tf.TensorShape(value)
        elif attr.type == "type":
            value = value.as_datatype_enum
        elif attr.type == "list(type)":
            value = [dtype.as_datatype_enum for dtype in value]
        attrs += [attr.name, value]
    return execute.quick_execute(
        op.type.encode(), len(op.outputs), list(inputs), tuple(attrs), context.context()
    )
