"""Functions of sizes that take Python numbers while planning, and int32 scalars at run time.

They express conditions by arithmetic, with 0 for false and 1 for true. On a GPU, int32 arithmetic
stays on the host, while `tf.where` or a cast of a bool would go to the device and back.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

Size: TypeAlias = int | tf.Tensor


def least(*sizes: Size) -> Size:
    return functools.reduce(tf.minimum, sizes) if any(map(tf.is_tensor, sizes)) else min(sizes)


def most(*sizes: Size) -> Size:
    return functools.reduce(tf.maximum, sizes) if any(map(tf.is_tensor, sizes)) else max(sizes)


def total(*sizes: Size) -> Size:
    return functools.reduce(operator.add, sizes)


def clipped(size: Size, most_size: Size) -> Size:
    return least(most(size, 0), most_size)


def slice_bound(index: Size, size: Size) -> Size:
    """Return where a Python slice of an axis starts or ends. An index may be negative."""
    return clipped(index + size * clipped(-index, 1), size)


def in_order(sizes: Sequence[Size]) -> list[Size]:
    """Sort sizes by insertion, as `tf.sort` would not stay on the host."""
    found: list[Size] = []
    for size in sizes:
        for at, other in enumerate(found):
            found[at], size = least(other, size), most(other, size)
        found.append(size)
    return found


def are_equal(a: Size, b: Size) -> Size:
    return 1 - least(most(a - b, b - a), 1)


def either(condition: Size, if_true: Size, if_false: Size) -> Size:
    return if_false + condition * (if_true - if_false)


def broadcast(*sizes: Size) -> Size:
    """Return the size that these broadcast to. A size of 0 with a size of 1 gives 0."""
    return most(*sizes) * least(*sizes, 1)


def stretched(size: Size, to: Size) -> Size:
    return either(are_equal(size, 1), to, size)


def rounded_down(dividend: Size, divisor: Size) -> Size:
    return dividend // most(divisor, 1)


def rounded_up(dividend: Size, divisor: Size) -> Size:
    return rounded_down(dividend + divisor - 1, divisor)
