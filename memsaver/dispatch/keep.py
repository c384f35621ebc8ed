"""`keep`: marking a value never to be recomputed."""

from typing import TypeVar

from memsaver.dispatch import choosing

T = TypeVar("T")


@choosing.unconverted
def keep(x: T) -> T:
    """Return `x`, a tensor or a nest of tensors, marked never to be recomputed.

    Both the planner and the `checkpointed` block that made `x` respect the mark. On JAX only the
    returned value is marked, so use it in place of `x`.

    >>> block = memsaver.checkpointed(lambda h: tf.sin(memsaver.keep(tf.exp(h) - 1)))
    >>> float(block(tf.constant(0.0)))
    0.0
    """
    framework = choosing.recording(x)
    return framework.keep(x) if framework else x
