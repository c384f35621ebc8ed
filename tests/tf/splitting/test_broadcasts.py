"""A size that is unknown while tracing may be 1 in any call, and is then broadcast."""

import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver import planning
from tests.helpers.axis_splits import random_split
from tests.helpers.passes import normal
from tests.helpers.splits import assert_same, at_random, forced
from tests.helpers.steps import assert_close, peak
from tests.helpers.tiers import slow_except

ROWS, WORDS = 2051, 2048
HEAD = tf.Variable(normal(16, WORDS) / 4)
MIX = normal(4, 4, seed=3) / 2


def scaled_step(x, scale):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.reduce_logsumexp(tf.tanh(x @ HEAD) * scale, -1))
    return loss, tape.gradient(loss, HEAD)


@pytest.mark.parametrize("xla", slow_except([False, True], False))
@pytest.mark.parametrize("first_rows", slow_except([ROWS, 1], ROWS))
def test_a_broadcast_operand_keeps_the_result_and_the_saving(first_rows, xla):
    x, scale = normal(ROWS, 16), normal(ROWS, 1, seed=1)
    signature = [tf.TensorSpec([None, 16]), tf.TensorSpec([None, 1])]
    step = memsaver.function(scaled_step, input_signature=signature, jit_compile=xla)
    for rows, scales in [(ROWS, first_rows), (ROWS, 1), (ROWS, ROWS), (1, ROWS), (1, 1)]:
        assert_close(step(x[:rows], scale[:scales]), scaled_step(x[:rows], scale[:scales]))
    for scales in (1, ROWS):
        assert peak(step, x, scale[:scales]) < 4 * ROWS * WORDS / 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(x, scale[:7])


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_keras_takes_one_weight_for_each_sequence_after_one_for_each_position(xla):
    def batches():
        x, y = normal(8, 256, 16), np.arange(8 * 256, dtype="int32").reshape(8, 256)
        for shape in [(8, 256), (8, 1), (1, 256), (8, 256)]:
            yield x, y, tf.abs(normal(*shape))

    def trained(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((None, 16)), keras.layers.Dense(WORDS)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(1.0), loss, jit_compile=xla)
        specs = [None, None, 16], [None, None], [None, None]
        signature = tuple(map(tf.TensorSpec, specs, [tf.float32, tf.int32, tf.float32]))
        data = tf.data.Dataset.from_generator(batches, output_signature=signature)
        wrap(model).fit(data, steps_per_epoch=4, shuffle=False, verbose=0)
        return model

    model = trained(memsaver.checkpoint_model)
    assert_close(model.get_weights(), trained(lambda model: model).get_weights())
    assert any(planning.splits_of(memsaver.plan_of(model)))


def dropout(a, b):
    return a * tf.random.stateless_uniform(tf.shape(b), (1, 2))


def flat_dropout(a, b):
    flat = tf.reshape(a + b, [-1, 4])
    return tf.reshape(dropout(flat, flat), tf.shape(a + b))


def cross_entropy(a, b):
    losses, _ = tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=a[:, 0], labels=b[:, 0])
    return tf.stop_gradient(losses)[:, None, None] + a


@tf.custom_gradient
def gated(a, b):
    return a * b, lambda g: (a * tf.reduce_sum(g), b * tf.reduce_sum(g))


# Each takes two tensors of the shape (rows or 1, columns or 1, 4).
STEPS = [
    lambda a, b: tf.sin(a) * b,
    lambda a, b: tf.tanh(a @ MIX) - b,
    lambda a, b: tf.where(b > 0, a, tf.cos(b)),
    lambda a, b: a * tf.cast(tf.equal(tf.sign(a), tf.sign(b)), a.dtype),
    lambda a, b: a + tf.reduce_sum(tf.sin(b), 0) / 4,
    lambda a, b: a + tf.reduce_mean(a * b, 1, keepdims=True),
    lambda a, b: a - tf.reduce_max(tf.cos(b), [0, 1]),
    lambda a, b: tf.nn.softmax(tf.matmul(a, b, transpose_b=True)) @ b,
    lambda a, b: tf.einsum("...i,...j->...j", a, b) / 4,
    lambda a, b: tf.reshape(tf.cos(a + b), [tf.shape(a)[0], -1, 4]) * 0.5,
    lambda a, b: tf.broadcast_to(tf.sin(a), tf.shape(a + b)),
    lambda a, b: tf.linalg.band_part(a, 1, 0) * tf.cumsum(tf.ones_like(b), 1),
    lambda a, b: tf.nn.silu(a * b),
    dropout,
    flat_dropout,
    cross_entropy,
    gated,
]


def random_step(draw):
    steps = [(draw.choice(STEPS), draw.randrange(i + 3)) for i in range(draw.randint(1, 3))]
    watched = draw.sample(range(3), draw.randint(0, 3))

    def step(*given):
        with tf.GradientTape() as tape:
            tape.watch([given[slot] for slot in watched])
            values = [*given[1:], given[0]]
            for function, other in steps:
                values.append(function(values[-1], values[other]))
            loss = tf.reduce_mean(tf.sin(values[-1] + given[1]))
        sources = [given[slot] for slot in watched]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero") if watched else ()
        return loss, values[-1], gradients

    return step


def is_split_and_exact(seed, xla=False):
    draw = random.Random(seed)
    step, unknown = random_step(draw), draw.choice([(0,), (1,), (0, 1), (0, 1)])

    def batch(sizes, share_of_ones):
        def size(axis):
            return 1 if axis in unknown and draw.random() < share_of_ones else sizes[axis]

        return [normal(size(0), size(1), 4, seed=slot) for slot in range(3)]

    def choose(splittable, extracted):
        splits = (random_split(splittable, draw, draw.choice([1, 1, 2])) for _ in range(9))
        return next(filter(None, splits), None)

    first = batch((3, 4), draw.choice([0, 0, 0, 0.3]))
    split = forced(step, choose, first, unknown=unknown, xla=xla)
    later = [5 if axis in unknown else size for axis, size in enumerate((3, 4))]
    shares = itertools.islice(itertools.cycle([0.3, 0.6]), 2 if xla else 10)
    plain = tf.function(step, autograph=False, jit_compile=True) if xla else step  # XLA's own draws
    for arguments in [first, *(batch(later, share) for share in shares)]:
        message = f"seed {seed}: {[tuple(x.shape) for x in arguments]}"
        try:
            want = plain(*arguments)
        except (tf.errors.InvalidArgumentError, ValueError):  # the reshape's sizes do not broadcast
            continue
        assert_same(split(*arguments), want, message=message)
    return any(split.results)


@pytest.mark.parametrize("seed", range(2))
def test_a_few_programs_equal_plain_whichever_sizes_are_one(seed):
    assert is_split_and_exact(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 10))
def test_many_programs_equal_plain_whichever_sizes_are_one(first):
    assert sum(is_split_and_exact(s, xla=s % 10 == 9) for s in range(first, first + 10)) >= 7


def test_a_comparison_of_sizes_that_do_not_broadcast_is_refused():
    """Plain `==` gives a scalar there, which a loop that expects rows cannot."""
    a, b = normal(4, 3), normal(4, 3, seed=1)

    def step(a, b):
        return tf.where(tf.sin(a) == b, a, 0)

    split = forced(step, at_random(1), [a, b], unknown=[0])
    assert_same(split(a, b[:1]), step(a, b[:1]))
    assert all(split.results)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Incompatible shapes"):
        split(a, b[:3])
