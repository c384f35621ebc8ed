"""Turns the symbolic sizes of `Sizes` into tensors of the graph that is being built."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.sizes import Derived, Sizes


class SizeTensors:
    """Maps a size to a number if it is known, and otherwise to an int32 scalar of the graph.

    `read_unknown` supplies each `Measured` size. If `derives` is false, it supplies each `Derived`
    size too.
    """

    def __init__(
        self, sizes: Sizes, read_unknown: Callable[[int], tf.Tensor], *, derives: bool = True
    ) -> None:
        self._sizes, self._read_unknown, self._derives = sizes, read_unknown, derives
        self._made: dict[int, Size] = {}

    def __getitem__(self, size: int) -> Size:
        if size not in self._made:
            unknown = self._sizes.unknown.get(size)
            if isinstance(unknown, Derived) and self._derives:
                self._made[size] = unknown.formula(*(self[each] for each in unknown.operands))
            elif unknown:
                self._made[size] = self._read_unknown(size)
            else:
                known, primes = self._sizes.factors(size)
                self._made[size] = times(known, *(self[prime] for prime in primes))
        return self._made[size]

    def vector(self, dims: Sequence[int]) -> tf.Tensor:
        return vector([self[size] for size in dims])


def times(*sizes: Size) -> Size:
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if not isinstance(size, int)]
    if not unknown:
        return known
    return math.prod(unknown[1:], start=unknown[0] if known == 1 else known * unknown[0])


def vector(sizes: Sequence[Size], dtype: tf.DType = tf.int32) -> tf.Tensor:
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(sizes, dtype, [len(sizes)])
    return tf.cast(tf.stack(sizes), dtype)
