"""Measuring a compiled step: its time by running it, and its peak memory as XLA reports it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax import compiler
from memsaver.machine.devices import Measurement


def measure(step: Any, args: tuple[Any, ...], runs: int) -> Measurement:
    if not (isinstance(step, jax.stages.Compiled) or hasattr(step, "lower")):
        raise TypeError(
            f"on JAX, measure() reads the peak of one compiled function, and {step!r:.80} is none. "
            "Wrap the step in jax.jit or memsaver.jax.jit, or pass a Keras model's train_on_batch."
        )
    compiled = step if isinstance(step, jax.stages.Compiled) else step.lower(*args).compile()
    compiled = getattr(compiled, "compiled", compiled)  # Flax NNX and Equinox wrap it
    donates = any(info.donated for info in jax.tree.leaves(compiled.args_info))

    def prepare() -> Callable[[], Any]:
        given = jax.block_until_ready(jax.tree.map(_copy, args)) if donates else args
        return functools.partial(step, *given)

    return Measurement(compiler.peak_bytes(compiled), median_seconds(prepare, runs))


def peak_bytes(jitted: Any, args: tuple[Any, ...]) -> int:
    return compiler.peak_bytes(jitted.lower(*args).compile())


def median_seconds(prepare: Callable[[], Callable[[], Any]], runs: int) -> float:
    """Return the median time of `runs` calls, after one more to warm up.

    `prepare` returns the call to time, and is not timed itself.
    """
    seconds = []
    for _ in range(1 + runs):
        call = prepare()
        began = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def _copy(leaf: Any) -> Any:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf
