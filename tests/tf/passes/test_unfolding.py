"""What a plan frees must not stay allocated as a constant, where no peak would show it."""

import gc

import pytest
import tensorflow as tf

import memsaver
from tests.helpers.passes import gradient_step, normal
from tests.helpers.steps import TENSOR_BYTES, X, assert_close

WEIGHTS = [tf.Variable(normal(128, 128, scale=0.1, seed=seed)) for seed in range(20)]


def masked(h, layer):
    rows, columns = tf.range(h.shape[0])[:, None], tf.range(h.shape[1])
    return tf.tanh(h) * tf.cast(rows + layer >= columns, h.dtype)


ACTIVATIONS = {
    "maximum": lambda h, layer: tf.maximum(h, 0.1),
    "clip": lambda h, layer: tf.clip_by_value(h, -1.0, 1.0),
    "mask": masked,
    "ones_like": lambda h, layer: tf.where(h > 0, tf.tanh(h), tf.raw_ops.OnesLike(x=h)),
}


def deep_step(activation):
    def loss(h):
        for layer, weight in enumerate(WEIGHTS):
            h = activation(h @ weight, layer)
        return tf.reduce_mean(h)

    return gradient_step(loss, WEIGHTS)


def bytes_left_by(step, *args):
    def in_use():
        gc.collect()
        return tf.config.experimental.get_memory_info("CPU:0")["current"]

    before = in_use()
    step(*args)
    return in_use() - before


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_schedule_leaves_no_large_constant_allocated(name):
    step = deep_step(ACTIVATIONS[name])
    planned = memsaver.function(step, split=False)
    assert bytes_left_by(planned, X) < TENSOR_BYTES / 4
    assert_close(planned(X), step(X))


def test_a_loop_over_chunks_leaves_no_result_allocated():
    table = tf.Variable(normal(128, 8192, scale=0.1))
    step = gradient_step(lambda x: tf.reduce_mean(tf.maximum(x @ table, 0.1) ** 2), [table])
    planned = memsaver.function(step)
    assert bytes_left_by(planned, X) < TENSOR_BYTES / 4
    assert "Split into chunks" in memsaver.plan_of(planned).report()
    assert_close(planned(X), step(X))


@pytest.mark.filterwarnings("ignore:memsaver saved nothing")  # an older XLA does as well alone
def test_a_trace_that_xla_compiles_later_gives_the_same_gradients():
    def loss(h):
        for weight in WEIGHTS[:6]:
            h = tf.maximum(h @ weight, 0.1)
        return tf.reduce_mean(h)

    inner = tf.function(lambda x: memsaver.gradients(loss(x), WEIGHTS[:6]))
    assert_close(inner(X), tf.function(inner.__call__, jit_compile=True)(X))
