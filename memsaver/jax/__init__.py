"""`jit`, `grad` and `value_and_grad` for JAX, in a fraction of the memory. Needs no TensorFlow.

Names load on first use, so that an older JAX beside TensorFlow does no harm.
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
