"""The ops that place a loop's checkpoints while it runs, when its length is at last known.

A layout is made for an expected length. Any other length is still exact, and still small.
"""

import tensorflow as tf

from memsaver.core.loops import LoopSizes
from memsaver.search import loop_spacing
from memsaver.search.loop_spacing import Layout

_NEVER = 2**30
_PARTS = 16  # growth is counted in sixteenths of a step, as int32 ops stay on the host


class EvenSpacing:
    """One checkpoint for each leaf. Past the expected length the leaves grow by a fixed amount,
    which keeps both their length and their number near the square root of the steps so far.

    `bound` is the loop's maximum, if it has one. `expected` is 0 if nothing is expected, and
    `None` if the loop will reach its bound. XLA needs the lists' capacities, which follow from
    the bound, to be constants, and folds these ops to get them.
    """

    def __init__(self, sizes: LoopSizes, bound: tf.Tensor | None, expected: int | None) -> None:
        steps = bound if expected is None else expected
        self._leaf = _root(tf.cast(steps, tf.float64) * sizes.ratio)
        self._even = steps // self._leaf + 1  # this many leaves do not grow
        self._growth = 0 if expected is None else max(round(_PARTS * sizes.ratio), 1)
        self.capacity = self.longest = None
        if bound is not None:
            grown = 0
            if self._growth:
                grown = _root(tf.cast(bound, tf.float64) * (2 * _PARTS / self._growth)) + 1
            self.capacity = self._even + grown + 2
            self.longest = self._leaf + grown * self._growth // _PARTS

    def first_gap(self, step: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        """The steps from the forward loop's checkpoint in this slot to its next."""
        if not self._growth:
            return self._leaf
        return self._leaf + tf.maximum(slot - self._even, 0) * self._growth // _PARTS


class BinomialSpacing:
    """Leaves of a fixed length and a fixed number of slots, which the backward loop uses again."""

    def __init__(self, layout: Layout, bound: tf.Tensor | None) -> None:
        self.leaf, self._slots, self._bound = layout.leaf, layout.slots, bound
        self._even_slots = layout.even_slots
        self.capacity = tf.constant(layout.slots + 2, tf.int32)
        self.longest = tf.constant(layout.leaf, tf.int32)
        with tf.device("CPU:0"):
            self._reach = tf.constant(loop_spacing.reach_table(layout.slots), tf.int32)

    def first_gap(self, step: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        """Without a bound the forward loop fills the even slots, and leaves the rest till later."""
        if self._bound is None:
            return tf.where(slot + 1 < self._even_slots, self.leaf, _NEVER)
        span = self._bound - step
        return tf.where(span > self.leaf, self.gap(span, slot), _NEVER)

    def gap(self, span: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        """The steps to the next checkpoint, if `span` steps follow the one in this slot.

        With the least r such that reach(s, r) covers the leaves, the best splits leave at least
        reach(s, r - 2) leaves before the checkpoint and at most reach(s - 1, r) after it.
        """
        with tf.device("CPU:0"):
            leaves = (span - 1) // self.leaf + 1
            free = tf.maximum(self._slots - slot, 1)
            reach, reach_after = tf.gather(self._reach, free), tf.gather(self._reach, free - 1)
            repeats = tf.reduce_sum(tf.cast(reach[:-1] < leaves, tf.int32))
            before = tf.gather(reach, tf.maximum(repeats - 2, 0))
            return self.leaf * tf.maximum(before, leaves - tf.gather(reach_after, repeats))


Spacing = EvenSpacing | BinomialSpacing


def _root(value: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(tf.math.ceil(tf.sqrt(value)), tf.int32), 1)
