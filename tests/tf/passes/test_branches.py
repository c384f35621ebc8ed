import keras
import pytest
import tensorflow as tf

import memsaver
from memsaver.tf.passes import barriers, branches, calls
from tests.helpers.passes import Passed, gradient_step, normal, weight
from tests.helpers.steps import assert_close, peak
from tests.helpers.tiers import slow_except

WIDTH = 32
X = normal(2048, WIDTH)
TAKEN = tf.constant([1, 1, 0, 1, 1, 1, 1, 1])


def layers(h, w):
    for _ in range(5):
        h = tf.tanh(h @ w)
    return h


def by_cond(taken, block, h):
    return tf.cond(taken > 0, lambda: h + block(h), lambda: h)


def by_case(taken, block, h):
    return tf.switch_case(taken, [lambda: h, lambda: h + block(h), lambda: block(tf.sin(h))])


def by_call(taken, block, h):
    return tf.function(by_cond)(taken, tf.function(block), h)


def deep_step(choose=by_cond, wrap=lambda f: f):
    weights = [weight(WIDTH, seed) for seed in range(len(TAKEN))]

    def loss(h, taken):
        for index, w in enumerate(weights):
            h = wrap(choose)(taken[index], lambda h, w=w: layers(h, w), h)
        return tf.reduce_mean(h * h)

    return gradient_step(loss, weights)


@pytest.mark.parametrize("choose", slow_except([by_cond, by_case, by_call], by_cond))
def test_blocks_in_conditionals_save(choose):
    plain = tf.function(deep_step(choose))
    planned = memsaver.function(deep_step(choose), checkpoints="memory")
    marked = tf.function(deep_step(choose, memsaver.checkpointed))
    for step in (planned, marked):
        for taken in (TAKEN, 1 - TAKEN, 2 * TAKEN):
            assert_close(step(X, taken), plain(X, taken))
        assert 2 * peak(step, X, TAKEN) < peak(plain, X, TAKEN)
    # Inside a branch the ops run in any order, which costs up to four tensors on these ten.
    assert 0.75 < peak(planned, X, TAKEN) / memsaver.plan_of(planned).peak_bytes < 1.5


def test_the_baseline_and_the_options_hold_as_for_any_op():
    step = deep_step()
    whole = memsaver.plan(step, X, TAKEN, budget=1.0)
    assert whole.overhead == 0
    # The baseline is for the order that was written, and inside a branch the ops run in any.
    measured = peak(tf.function(step), X, 0 * TAKEN + 1)
    assert 0.8 * whole.baseline_bytes <= measured <= 1.5 * whole.baseline_bytes
    assert memsaver.plan(step, X, TAKEN, checkpoints="speed").overhead < 0.01
    assert 0 < memsaver.plan(step, X, TAKEN, max_overhead=0.15).overhead <= 0.15


@pytest.mark.slow
@pytest.mark.skipif(not barriers.HOLD_ON_CPU, reason="XLA drops the barriers")
def test_blocks_in_conditionals_save_under_xla():
    plain = tf.function(deep_step(), jit_compile=True)
    planned = memsaver.function(deep_step(), checkpoints="memory", jit_compile=True)
    assert_close(planned(X, TAKEN), plain(X, TAKEN))
    assert 1.5 * peak(planned, X, TAKEN) < peak(plain, X, TAKEN)


@tf.custom_gradient
def bent(h):
    return tf.sin(h), lambda g: g * tf.cos(2 * h)


def restless_step(compiled):
    """Its branches write between reads, draw in every way, and hold conditionals and a loop."""
    keras.utils.set_random_seed(0)
    w, scale, calls_made = weight(WIDTH), tf.Variable(1.0), []
    generator = tf.random.Generator.from_seed(1)
    norm, dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    norm.build(X.shape)

    def block(h):
        h = dropout(norm(tf.tanh(h @ w), training=True), training=True) * scale
        scale.assign(0.5 * scale + tf.stop_gradient(tf.reduce_mean(tf.cos(h))))
        h = bent(h * scale) * generator.uniform(tf.shape(h))
        if not compiled:
            h *= tf.random.uniform(tf.shape(h), seed=3)
            tf.numpy_function(lambda v: calls_made.append(float(v)), [tf.reduce_max(h)], [])
            h = tf.while_loop(lambda i, _: i < 2, lambda i, g: (i + 1, tf.sin(g)), (0, h))[1]
        return tf.cond(h[0, 0] > 0, lambda: tf.sin(h @ w) * scale.assign_add(0.1), lambda: h * h)

    def loss(h, taken):
        for index in range(3):
            # XLA takes many minutes to compile a `switch_case`'s gradient, with or without a plan.
            h = (by_case if index == 1 and not compiled else by_cond)(taken[index], block, h)
            scale.assign(0.9 * scale)
        return tf.reduce_mean(h * h)

    def state():
        return [v.numpy() for v in (scale, generator.state, *norm.variables)], list(calls_made)

    return gradient_step(loss, [w, *norm.trainable_variables]), state


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_effects_and_draws_in_branches_are_as_plain(compiled):
    def run(trace, **options):
        step, state = restless_step(compiled)
        signature = [
            tf.TensorSpec([2048 if compiled else None, WIDTH]),
            tf.TensorSpec([3], "int32"),
        ]
        step = trace(
            step, input_signature=signature, jit_compile=compiled, autograph=False, **options
        )
        return step, [(step(X, taken), state()) for taken in ([1, 1, 1], [0, 2, 1], [1, 0, 0])]

    planned, found = run(memsaver.function, checkpoints="memory")
    assert_close(found, run(tf.function)[1])
    schedule = memsaver.plan_of(planned).schedule
    assert any(schedule.count(name) > 1 for name in schedule if "cond" in name)


def test_a_step_with_parted_conditionals_can_be_differentiated_from_outside():
    w = weight(WIDTH)
    step = gradient_step(lambda h, taken: tf.reduce_sum(by_cond(taken, block, h) ** 2), [w])

    def block(h):
        return bent(layers(h, w))

    def second(function, taken):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(function(X[:8], tf.constant(taken))[1][1] ** 2)
        return tape.gradient(penalty, w)

    parted = Passed(step, lambda g: (calls.inline_calls(g), branches.part_conditionals(g))[1])
    for taken in (0, 1):
        assert_close(second(parted, taken), second(tf.function(step), taken))
    assert parted.results == [1]
