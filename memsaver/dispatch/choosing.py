"""Telling JAX from TensorFlow, without importing one that the user has not."""

import sys
from typing import Any, TypeVar

from memsaver.keras import versions

T = TypeVar("T")


def unconverted(function: T) -> T:
    """Keep AutoGraph out of a function, by the mark of its `autograph_artifact`."""
    vars(function)["autograph_info__"] = None
    return function


def has_usable_jax() -> bool:
    """Whether JAX is imported and recent enough. TensorFlow imports any that is installed."""
    if "jax" not in sys.modules:
        return False
    from memsaver.jax import private

    return private.IS_SUPPORTED


def is_jax_tracing() -> bool:
    if "jax" not in sys.modules:
        return False
    from memsaver.jax import private

    return private.is_tracing()


def is_for_jax(step: Any, args: tuple[Any, ...] = ()) -> bool:
    """By the step's type, or else by its arguments, or else by the framework that is in use."""
    if not (jax := sys.modules.get("jax")):
        return False
    owner = getattr(step, "__self__", step)
    if versions.is_model(owner):
        return versions.backend_of(owner) == "jax"
    if hasattr(step, "get_concrete_function"):
        return False
    if isinstance(step, jax.stages.Wrapped | jax.stages.Compiled) or hasattr(step, "_memsaver_jax"):
        return True
    if "tensorflow" not in sys.modules:
        return True
    return any(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in _leaves(jax, args))


def _leaves(jax: Any, args: tuple[Any, ...]) -> list[Any]:
    try:
        return jax.tree.leaves(args)
    except (TypeError, ValueError):  # keys that do not sort, so nothing that JAX could take
        return []
