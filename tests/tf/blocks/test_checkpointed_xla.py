"""Blocks that XLA compiles in another graph than their backward pass."""

import pytest
import tensorflow as tf

import memsaver
from memsaver.tf.passes import barriers
from tests.helpers.blocks import chain_loss, inside, plain
from tests.helpers.steps import assert_close, peak

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not barriers.HOLD_ON_CPU, reason="this XLA ignores barriers"),
]


def in_a_call(loss):
    return tf.function(loss, autograph=False)


def in_a_compiled_call(loss):
    return tf.function(loss, jit_compile=True, autograph=False)


def in_a_branch(loss):
    return lambda x: tf.cond(x[0, 0] < 100, lambda: loss(x), lambda: 0.0)


def in_a_loop(loss):
    def looped(x):
        body = lambda total: [total + loss(x + total)]  # noqa: E731
        return tf.while_loop(lambda _: True, body, [0.0], maximum_iterations=2)[0]

    return looped


def step_of(forward, weights):
    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x)
        return tape.gradient(loss, weights)

    return step


PLACES = [in_a_call, in_a_compiled_call, in_a_branch, in_a_loop]


@pytest.mark.parametrize("place", PLACES)
def test_a_block_inside_a_compiled_step_saves_wherever_it_stands(place, x, weights):
    def make(wrap):
        forward = place(lambda h: chain_loss(wrap, h, weights[:5]))
        return tf.function(step_of(forward, weights[:5]), jit_compile=True, autograph=False)

    saving, base = make(memsaver.checkpointed), make(plain)
    assert_close(saving(x), base(x), 1e-3)
    assert peak(saving, x) < peak(base, x) / 2


def test_a_compiled_forward_pass_saves_under_a_tape_outside(x, weights):
    saving, base = (
        step_of(in_a_compiled_call(lambda h, wrap=wrap: chain_loss(wrap, h, weights)), weights)
        for wrap in (memsaver.checkpointed, plain)
    )
    assert_close(saving(x), base(x), 1e-3)
    assert peak(saving, x) < peak(base, x) / 2


def test_nested_blocks_with_draws_and_slices_have_the_plain_second_derivative(x, weights):
    def run(wrap):
        def block(h, w):
            h = tf.gather(wrap(inside)(h, w), tf.range(len(x) - 1, -1, -1))
            return wrap(inside)(h * tf.random.stateless_uniform(tf.shape(h), (1, 2)), w)

        forward = in_a_compiled_call(lambda h: chain_loss(wrap, h, weights[:1], block))
        first = step_of(forward, weights[0])
        return first(x), step_of(lambda x: tf.reduce_sum(first(x) ** 2), weights[0])(x)

    assert_close(run(memsaver.checkpointed), run(plain), 1e-3)
