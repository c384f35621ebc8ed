"""Places gradient ops on their forward ops' devices, in a model spread over devices by hand."""

import tensorflow as tf

from memsaver.tf.analysis.devices import device_of
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.joint import Joint
from memsaver.tf.private import graph_edits


def place_gradients(joint: Joint) -> None:
    """Put each unplaced gradient op on the device of an input, preferably a forward one.

    A gradient tape leaves its ops unplaced, so every activation would otherwise be sent to the
    default device. Nothing changes unless the forward pass names at least two devices.
    """
    computing = (op for op in joint.ops if op not in joint.backward and _computes(op))
    if len({device_of(op.device, "") for op in computing} - {""}) < 2:
        return
    for op in joint.ops:
        if op.device or not makes_gradient(op):
            continue
        sources = [t.op for t in op.inputs if t.dtype.is_floating and t.op.device and t.op.inputs]
        forward = [source for source in sources if source not in joint.backward]
        if sources and not any(t.dtype == tf.resource for t in op.inputs):
            graph_edits.set_device(op, (forward or sources)[0].device)


def _computes(op: tf.Operation) -> bool:
    return any(tensor.dtype.is_floating for tensor in op.inputs)
