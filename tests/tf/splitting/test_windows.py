"""Loops over chunks that run through slices, pads and concatenations along their own axis."""

from types import SimpleNamespace

import pytest
import tensorflow as tf

from tests.helpers.passes import normal
from tests.helpers.sliced_programs import WIDTH, sliced_loss
from tests.helpers.splits import assert_same, at_random, forced, signature

OPS = SimpleNamespace(
    pad=lambda x, *margins: tf.pad(x, [(0, 0), margins, (0, 0)], constant_values=0.25),
    concat=lambda parts: tf.concat(parts, 1),
    split=lambda x, last: tf.split(x, [-1, last], 1),
    rows=lambda x: tf.reshape(x, (-1, WIDTH)),
    tanh=tf.tanh,
    sum=tf.reduce_sum,
    mean=tf.reduce_mean,
    max=lambda x: tf.stop_gradient(tf.reduce_max(x)),
)
WEIGHT = normal(WIDTH, WIDTH)


def check(step, seed, unknown, xla=False):
    x = normal(2, 13, WIDTH)
    split = forced(step, at_random(seed, along_slices=True), [x], xla=xla, unknown=unknown)
    plain = tf.function(step, signature([x], unknown), autograph=False, jit_compile=xla)
    others = [(1, 29), (3, 5), (2, 1), (2, 2)][: 1 if xla else None] if unknown else []
    for batch in (x, *(normal(*shape, WIDTH, seed=1) for shape in others)):
        assert_same(split(batch), plain(batch), message=str(batch.shape))
    return split.results


def gradients_of(seed):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch([x, WEIGHT])
            loss = sliced_loss(seed, OPS, x, WEIGHT)
        return loss, tape.gradient(loss, [x, WEIGHT])

    return step


@pytest.mark.parametrize("unknown", [(), (0, 1)])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 40))]
)
def test_a_random_program_of_slices_equals_plain(seed, unknown):
    check(gradients_of(seed), seed, unknown)


@pytest.mark.slow
@pytest.mark.parametrize("unknown", [(), (0, 1)])
@pytest.mark.parametrize("seed", range(5))
def test_slices_hold_under_xla(seed, unknown):
    check(gradients_of(seed), seed, unknown, xla=True)


@pytest.mark.parametrize("unknown", [(), (0, 1)])
def test_a_mask_is_drawn_as_in_plain_behind_a_slice_and_an_unknown_batch(unknown):
    def step(x):
        shifted = tf.tanh(x)[:, 1:]
        return tf.random.stateless_uniform(tf.shape(shifted), (1, 2)) * shifted

    assert all(check(step, 0, unknown))


def test_an_index_out_of_range_still_raises():
    def step(x):
        return tf.gather_nd(tf.tile(tf.tanh(x)[:, 1:], [1, 1, 8]), [[0, 11, 3]])

    split = forced(step, at_random(0, along_slices=True), [normal(2, 13, WIDTH)], unknown=[1])
    assert_same(split(normal(2, 13, WIDTH)), step(normal(2, 13, WIDTH)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not index"):
        split(normal(2, 12, WIDTH))
