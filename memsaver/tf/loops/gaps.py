"""Builds the ops that decide at run time in which iterations a loop saves a checkpoint.

The loop's real length is known only then. A layout is made for an expected length. At any other
length the gradients are still exact, and the memory is still small.
"""

import tensorflow as tf

from memsaver.core.loops import LoopSizes
from memsaver.search import loop_spacing
from memsaver.search.loop_spacing import Layout

_NEVER = 2**30  # a gap so long that no further checkpoint is due
# Leaves grow in units of 1/16 of an iteration, so that the arithmetic can be in int32, which stays
# on the host.
_PARTS = 16


class EvenSpacing:
    """Saves one checkpoint before each leaf, a range of iterations that is replayed as a unit.

    Past the expected length each leaf is longer than the last by a fixed amount. That keeps both
    the length and the number of leaves near the square root of the iterations so far.

    `bound` is the loop's maximum, if it has one. `expected` is the expected number of iterations: 0
    if it is unknown, and `None` if the loop will reach its bound. XLA needs the lists' capacities
    to be constants. They follow from the bound, so XLA gets them by folding these ops.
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
        """Return how many forward iterations lie between this slot's checkpoint and the next."""
        if not self._growth:
            return self._leaf
        return self._leaf + tf.maximum(slot - self._even, 0) * self._growth // _PARTS


class BinomialSpacing:
    """Places checkpoints by the binomial schedule, with a fixed leaf length and number of slots.

    A slot holds one checkpoint. The backward loop reuses the slots as they become free.
    """

    def __init__(self, layout: Layout, bound: tf.Tensor | None) -> None:
        self.leaf, self._slots, self._bound = layout.leaf, layout.slots, bound
        self._even_slots = layout.even_slots
        self.capacity = tf.constant(layout.slots + 2, tf.int32)
        self.longest = tf.constant(layout.leaf, tf.int32)
        with tf.device("CPU:0"):
            self._reach = tf.constant(loop_spacing.reach_table(layout.slots), tf.int32)

    def first_gap(self, step: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        """Return how many forward iterations lie between this slot's checkpoint and the next.

        Without a bound, the forward loop fills the first `even_slots` slots one leaf apart, and
        leaves the others to the backward loop.
        """
        if self._bound is None:
            return tf.where(slot + 1 < self._even_slots, self.leaf, _NEVER)
        span = self._bound - step
        return tf.where(span > self.leaf, self.gap(span, slot), _NEVER)

    def gap(self, span: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        """Return how many iterations to run from this slot's checkpoint to the next one.

        `span` is the number of iterations from this checkpoint to the end of the range to reverse.

        Let s be the number of free slots, and r the least number of repeats for which reach(s, r)
        covers the leaves (see `loop_spacing.reach_table`). An optimal checkpoint has at least
        reach(s, r - 2) leaves before it, and at most reach(s - 1, r) after it.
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
