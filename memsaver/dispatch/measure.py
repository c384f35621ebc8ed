"""`measure`: really running a step, to read its peak memory and its time."""

from collections.abc import Callable
from typing import Any

from memsaver.dispatch import choosing
from memsaver.machine.devices import Measurement


def measure(step: Callable[..., Any], *args: Any, runs: int = 3) -> Measurement:
    """Run `step(*args)` once to warm up and then `runs` times, side effects included.

    The peak is the allocator's, on the GPU that takes most or else on the CPU. On JAX, and for a
    `tf.function` with `jit_compile=True`, it is the size of XLA's buffer assignment. The result
    has `peak_bytes`, the highest of the runs, and `seconds`, their median.

    >>> memsaver.measure(tf.sin, tf.ones(2**20), runs=1).peak_bytes >= 4 * 2**20
    True
    """
    if not callable(step):
        raise TypeError(f"measure() takes a step to call and its arguments, got {step!r}")
    if runs < 1:
        raise ValueError(f"runs={runs!r}: measure() needs at least one run")
    return choosing.for_step(step, args, "memsaver.measure").measure(step, args, runs)
