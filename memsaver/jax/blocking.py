"""Keeps two ops of linear algebra, or two FFTs, from running at the same time on a CPU.

Such a kernel spreads its work over XLA's threads, and blocks its own until they are done (jaxlib's
`ParallelBatchMap`, and XLA's `FftThunk`). If every thread does that at once, the step hangs. A
recomputed op could run beside another where the plain step has no such pair. XLA's executor ignores
barriers, so each op is made to read the result of the one before.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.jax.program import Op, Program, barrier


def one_at_a_time(program: Program) -> Program:
    ops, types, earlier = list[Op](), list(program.types), None

    def with_data(values: tuple[int, ...]) -> list[int]:
        numbers = (
            v for v in values if program.bytes(v) and jnp.issubdtype(types[v].dtype, jnp.inexact)
        )
        return list(numbers)

    for op in program.ops:
        if op.blocks_a_thread and earlier is not None and (operands := with_data(op.inputs)):
            # A loop may never read a small operand, so the largest is the one that waits.
            waiting, delayed = max(operands, key=program.bytes), len(types)
            types.append(types[waiting])
            wait = replace(op, kind="select_n", inputs=(earlier, waiting), outputs=(delayed,))
            ops.append(
                replace(wait, run=_after, cost=None, kept_because=None, blocks_a_thread=False)
            )
            op = replace(op, inputs=tuple(delayed if v == waiting else v for v in op.inputs))
        ops.append(op)
        if op.blocks_a_thread:
            earlier = next(iter(with_data(op.outputs)), earlier)
    return replace(program, ops=ops, types=types) if len(ops) > len(program.ops) else program


def _after(earlier: Any, value: Any) -> list[Any]:
    """Return `value`, chosen from two copies that XLA does not know to be equal."""
    is_sharded = any(jax.typeof(earlier).sharding.spec)  # one element cannot be sliced out then
    is_number = jnp.isfinite(earlier).all() if is_sharded else jnp.isfinite(earlier.ravel()[0])
    if jax.typeof(is_number).manual_axis_type != jax.typeof(value).manual_axis_type:
        return [value]  # inside a `shard_map`, the choice would change the value's type
    return [jax.lax.select(is_number, value, *barrier(value))]
