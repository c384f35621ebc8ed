"""`jit`, `grad` and `value_and_grad` for JAX, in a fraction of the memory. Needs no TensorFlow.

The three are imported on first use, so that memsaver still works with TensorFlow when an older,
unsupported JAX is installed too.
"""

import importlib
from typing import TYPE_CHECKING, Any

from memsaver import frameworks

if TYPE_CHECKING:
    from memsaver.jax.api import grad, jit, value_and_grad

__all__ = ["grad", "jit", "value_and_grad"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'memsaver.jax' has no attribute {name!r}")
    frameworks.first_installed(f"memsaver.jax.{name}", [frameworks.JAX])
    return getattr(importlib.import_module("memsaver.jax.api"), name)
