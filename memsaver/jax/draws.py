"""Computing one chunk of a random draw, with exactly the bits that the whole draw has there.

This is possible because Threefry, JAX's default generator, hashes the key with each element's
row-major index.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from memsaver.jax.program import Op

# The shape of the small draw on which `part` is compared with `jax.random.bits`.
_TRIAL_SHAPE = (3, 5)
_agrees: dict[tuple, bool] = {}


def has_parts(op: Op) -> bool:
    """Return whether `part` can reproduce chunks of this `random_bits` op.

    That needs a Threefry key, and at most 2**32 elements for each key. A trial on a few elements
    then decides, because the bits differ between JAX's settings and releases.
    """
    key: Any = op.eqn.invars[0].aval
    made: Any = op.eqn.outvars[0].aval
    is_threefry = key.dtype == jax.eval_shape(_trial_key).dtype
    if not is_threefry or len(op.outputs) > 1 or math.prod(made.shape[key.ndim :]) > 2**32:
        return False
    with op.eqn.ctx.manager:
        settings = (made.dtype, jax.threefry_partitionable.value)
    if settings not in _agrees:
        _agrees[settings] = _try(*settings)
    return _agrees[settings]


def part(key: Any, shape: Sequence[int], indices: Sequence[Any], dtype: Any) -> Any:
    """Return the elements at `indices`, one array per axis, of a random draw of this shape.

    If `key` is an array of keys, as under `vmap`, its axes are the first ones of the draw, and each
    key counts its elements from zero.
    """
    sizes = tuple(len(along) for along in indices)
    counts = functools.reduce(
        jnp.add,
        (
            jax.lax.broadcast_in_dim(
                along.astype(jnp.uint32) * jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32),
                sizes,
                (axis,),
            )
            for axis, along in enumerate(indices)
            if axis >= key.ndim
        ),
    )
    data, axes = jax.random.key_data(key), tuple(range(key.ndim))
    words = [data[..., index] for index in range(2)]
    if axes:
        words = [jax.lax.broadcast_in_dim(word, sizes, axes) for word in words]
    # Adding zeros gives all four operands the same type, also inside `shard_map`.
    high, low = threefry2x32_p.bind(
        words[0], words[1], 0 * words[0] + 0 * counts, 0 * words[0] + counts
    )
    if jnp.dtype(dtype).itemsize == 8:
        return high.astype(dtype) << 32 | low.astype(dtype)
    return (high ^ low).astype(dtype)


def _trial_key() -> Any:
    return jax.random.key(7, impl="threefry2x32")


def _try(dtype: Any, is_partitionable: bool) -> bool:
    def is_equal() -> Any:
        key, indices = _trial_key(), [jnp.arange(size) for size in _TRIAL_SHAPE]
        whole = jax.random.bits(key, _TRIAL_SHAPE, dtype)
        return jnp.array_equal(whole, part(key, _TRIAL_SHAPE, indices, dtype))

    with jax.core.eval_context(), jax.threefry_partitionable(is_partitionable):
        return bool(jax.jit(is_equal)())
