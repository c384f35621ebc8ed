"""The interface of `memory_saving_gradients`: change the import, and nothing else.

from memsaver import compat as memory_saving_gradients
"""

from typing import Any

from memsaver.tf.api import gradients as _frontend
from memsaver.tf.private import tracing

__all__ = ["gradients", "gradients_collection", "gradients_memory", "gradients_speed"]


@tracing.unconverted
def gradients(
    ys: Any, xs: Any, grad_ys: Any = None, checkpoints: Any = "collection", **kwargs: Any
) -> list[Any]:
    """Call `memsaver.gradients`, by default keeping the graph collection "checkpoints"."""
    return _frontend.gradients(ys, xs, grad_ys, checkpoints, **kwargs)


def gradients_speed(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """Keep matrix products and convolutions, and recompute the cheap ops between them."""
    return gradients(ys, xs, grad_ys, "speed", **kwargs)


def gradients_memory(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """Aim for the lowest peak memory, at up to about twice the time."""
    return gradients(ys, xs, grad_ys, "memory", **kwargs)


def gradients_collection(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
    """Keep the tensors in the graph collection "checkpoints"."""
    return gradients(ys, xs, grad_ys, "collection", **kwargs)
