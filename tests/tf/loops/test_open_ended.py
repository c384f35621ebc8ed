"""Loops with no maximum, whose length only the run tells."""

import pytest
import tensorflow as tf

import memsaver
from tests.helpers.steps import TENSOR_BYTES, X, assert_close, peak

WEIGHT = tf.Variable(tf.eye(128) / 2)
START = X[:128]


def solve(start, dt, noise=lambda h: h):
    def advance(time, h):
        return time + dt, h + dt * noise(tf.tanh(h @ WEIGHT))

    return tf.while_loop(lambda time, _: time < 1, advance, (0.0, start))[1]


def step(dt, solver=solve):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(solver(START, dt))
    return tape.gradient(loss, WEIGHT)


def highest_run(function, dt):
    """The peak of the very next call, which `measure` would spend on warming up."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
    result = function(tf.constant(dt))
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - resident, result


@pytest.mark.filterwarnings("error:.*budget")
@pytest.mark.parametrize("mebibytes", [4, pytest.param(24, marks=pytest.mark.slow)])
def test_a_budget_holds_in_the_very_run_that_is_longer_than_any_before(mebibytes):
    planned = memsaver.function(step, budget=mebibytes * TENSOR_BYTES, autograph=False)
    plain = tf.function(step, autograph=False)
    for length in (100, 1, 500):
        used, result = highest_run(planned, 1 / length)
        assert used <= mebibytes * TENSOR_BYTES
        assert_close(result, plain(tf.constant(1 / length)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*budget")
def test_it_holds_for_gradients_which_sees_no_run():
    @tf.function(autograph=False)
    def planned(dt):
        return memsaver.gradients(solve(START, dt), WEIGHT, budget="24MiB")

    assert peak(planned, tf.constant(1 / 1000)) <= 24 * TENSOR_BYTES


@pytest.mark.slow
def test_plan_of_is_for_the_length_that_ran():
    planned = memsaver.function(step, autograph=False)
    for length in (20, 1000):
        planned(tf.constant(1 / length))
        assert memsaver.plan_of(planned).baseline_bytes == pytest.approx(
            peak(tf.function(step), tf.constant(1 / length)), rel=0.4
        )


@pytest.mark.slow
def test_noise_that_must_be_kept_is_never_missed_in_silence():
    def noisy(start, dt):
        return solve(start, dt, lambda h: h * tf.random.normal(h.shape))

    planned = memsaver.function(lambda dt: step(dt, noisy), budget="16MiB", autograph=False)
    planned(tf.constant(1 / 100))
    with pytest.warns(UserWarning, match=r"passed its budget.*loop while ran 40\d times"):
        planned(tf.constant(1 / 400))


@pytest.mark.slow
def test_an_open_loop_inside_another_is_not_promised():
    def repeated(start, dt):
        return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, solve(h, dt)), (0, start))[1]

    planned = memsaver.function(lambda dt: step(dt, repeated), budget="1GiB", autograph=False)
    with pytest.warns(UserWarning, match="cannot promise the budget.*maximum_iterations"):
        planned(tf.constant(0.5))
