"""`memsaver.keep` on TensorFlow: marks a tensor to be stored and never recomputed."""

from typing import TypeVar

import tensorflow as tf

from memsaver.tf.blocks import recording
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import tracing

T = TypeVar("T")


@tracing.unconverted
def keep(x: T) -> T:
    for tensor in tf.nest.flatten(x, expand_composites=True):
        if tf.is_symbolic_tensor(tensor):
            state_of(tensor.graph).kept.add(tensor.op.name)
        else:
            recording.keep(tensor)
    return x
