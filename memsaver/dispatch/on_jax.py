"""JAX's `EntryPoints`.

TensorFlow imports any JAX that is installed, even one that is too old for memsaver. So the rest of
the backend is imported only once a call is known to be for JAX.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from memsaver.jax import private
from memsaver.keras import versions
from memsaver.keras.model import batch_of, training_of
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request

T = TypeVar("T")


def owns_step(step: Any) -> bool:
    is_jitted = isinstance(step, jax.stages.Wrapped | jax.stages.Compiled)
    return is_jitted or hasattr(step, "_memsaver_jax")


def owns_arguments(args: tuple[Any, ...]) -> bool:
    try:
        leaves = jax.tree.leaves(args)
    except (TypeError, ValueError):  # keys that do not sort, so nothing that JAX could take
        return False
    return any(isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) for leaf in leaves)


def may_be_recording() -> bool:
    return private.is_tracing()


def plan(
    step: Any, args: tuple, request: Request, device: str | None, jit_compile: bool | None
) -> Plan:
    if jit_compile is False:
        raise ValueError("on JAX, XLA compiles every step that is planned: omit jit_compile")
    if versions.is_model(step):
        from memsaver.keras import jax_training

        return jax_training.plan(step, batch_of(step, args), request, device)
    from memsaver.jax import api

    return api.plan(step, args, request, device)


def plan_of(step: Any) -> Plan | None:
    return getattr(getattr(step, "_memsaver_jax", None), "latest_plan", None)


def measure(step: Any, args: tuple[Any, ...], runs: int) -> Measurement:
    model: Any = getattr(step, "__self__", None)
    if versions.is_model(model) and step == model.train_on_batch:
        from memsaver.keras import jax_training

        return jax_training.measure_train_on_batch(model, training_of(model), args, runs)
    from memsaver.jax import measuring

    return measuring.measure(step, args, runs)


def checkpoint_module(module: Any) -> Any | None:
    if not private.IS_SUPPORTED:
        return None
    from memsaver.jax import modules

    return modules.checkpoint_module(module) if modules.holds_weights(module) else None


def as_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    from memsaver.jax import blocks

    if not versions.is_on_jax():
        return blocks.as_block(fn)
    from memsaver.keras import jax_blocks

    return blocks.as_block(fn, jax_blocks.recomputed)


def keep(x: T) -> T:
    from memsaver.jax import blocks

    return blocks.keep(x)
