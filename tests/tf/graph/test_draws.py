"""A seeded draw belongs to its iteration, even where a later iteration is ready first."""

import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver.tf.graph import draws, functions, rules
from memsaver.tf.graph.functions import whole
from tests.helpers.blocks import plain
from tests.helpers.passes import gradient_step, normal, weight


def draw(index, delay):
    """In even iterations, the draw waits for a product of two matrices of the size `delay`."""
    ones = tf.ones(tf.fill([2], tf.where(index % 2 == 0, delay, 1)))
    return tf.random.uniform([tf.cast((ones @ ones)[0, 0] > 0, tf.int32)], seed=3)[0]


def in_a_call(index, delay):
    return tf.function(draw)(index, delay)


def in_a_branch(index, delay):
    return tf.cond(index >= 0, lambda: draw(index, delay), lambda: 0.0)


def in_a_loop(index, delay):
    fn = lambda inner: draw(inner, delay)  # noqa: E731
    return tf.map_fn(fn, tf.range(4), parallel_iterations=4, fn_output_signature=tf.float32)


@pytest.fixture(autouse=True)
def unseeded_afterwards():
    yield
    tf.random.set_seed(None)


@pytest.mark.parametrize(
    ("noise", "wrap"),
    [(draw, tf.function), (in_a_call, tf.function), (in_a_branch, plain), (in_a_loop, plain)],
)
def test_a_slow_iteration_of_scan_draws_before_the_next(noise, wrap):
    def run(delay):
        tf.random.set_seed(1)
        fn = lambda h, index: (h, noise(index, tf.constant(delay)))  # noqa: E731
        return wrap(lambda: memsaver.scan(fn, 0.0, tf.range(4))[1])().numpy()

    first = run(1)
    assert len(np.unique(first)) == first.size
    assert np.array_equal(run(400), first)


def loops_of(function):
    graph = whole(function.get_concrete_function(normal(4, 8)).graph)
    return [op for op in (*graph.ops, *graph.nested_ops) if op.type in rules.LOOPS]


@pytest.mark.parametrize("entry", [tf.function, memsaver.function])
def test_every_loop_that_draws_for_a_differentiated_scan_runs_in_order(entry):
    w = weight(8)

    @tf.custom_gradient
    def with_noisy_gradient(h):
        return tf.identity(h), lambda g: g + tf.random.normal([], seed=2)

    def loss(x):
        forward = lambda h, _: (tf.tanh(h @ w) * tf.random.uniform([], seed=1), None)  # noqa: E731
        backward = lambda h, _: (with_noisy_gradient(tf.sin(tf.tanh(h @ w))), None)  # noqa: E731
        for fn in (forward, backward):
            x = memsaver.scan(fn, x, tf.range(40))[0]
        return tf.reduce_sum(x)

    loops = loops_of(entry(gradient_step(loss, [w]), autograph=False))
    drawing = [op for op in loops if draws.has_seeded_ops(functions.function_of(op, "body"))]
    assert len(drawing) >= 2
    assert {op.get_attr("parallel_iterations") for op in drawing} == {1}


def test_iterations_without_seeded_draws_still_overlap():
    fn = lambda h, x: (h + tf.random.uniform([]), x)  # noqa: E731
    (loop,) = loops_of(tf.function(lambda xs: memsaver.scan(fn, 0.0, xs)))
    assert loop.get_attr("parallel_iterations") > 1
