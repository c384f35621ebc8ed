"""A step that needs another plan gets it from its one trace, and goes on as the plain step does."""

import functools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import memsaver
from memsaver.tf.passes import barriers
from tests.helpers.steps import TENSOR_BYTES, X, assert_close, peak, tape_step
from tests.helpers.tiers import slow_except

ANY_BATCH = [tf.TensorSpec((None, 128))]
WEIGHT = tf.Variable(tf.eye(128))
pytestmark = pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")


def dense_step(x, depth=8):
    with tf.GradientTape() as tape:
        for _ in range(depth):
            x = tf.tanh(x @ WEIGHT)
        loss = tf.reduce_sum(x)
    return tape.gradient(loss, WEIGHT)


def test_plan_of_follows_the_sizes_that_ran_with_one_trace():
    step = memsaver.function(dense_step, input_signature=ANY_BATCH, autograph=False)
    for rows in (256, 400, 2048):
        step(X[:rows])
    largest = memsaver.plan_of(step)
    assert largest.peak_bytes == pytest.approx(peak(step, X), rel=0.35)
    assert_close(step(X[:300]), dense_step(X[:300]))
    assert memsaver.plan_of(step) is largest
    assert step.experimental_get_tracing_count() == 1


def test_plan_of_names_the_trace_that_ran_last():
    step = memsaver.function(tape_step, autograph=False)
    for x in (X, X[:8], X):
        step(x, 4)
    assert memsaver.plan_of(step).baseline_bytes >= 4 * TENSOR_BYTES


@tf.function(autograph=False)
def called_twice(x):
    return tf.while_loop(
        lambda i, _: i < 2,
        lambda i, h: (i + 1, h + tf.random.normal(tf.shape(h), seed=1)),
        (0, x),
        parallel_iterations=1,
    )[1]


DRAWS = {
    "common": lambda x: [
        tf.nn.dropout(x, 0.5),
        tf.random.normal(tf.shape(x), seed=1),
        tf.random.normal([3], seed=1),
        tf.random.truncated_normal([5]),
        tf.random.uniform([5], 0, 1000, tf.int64),
        tf.random.shuffle(tf.range(20)),
    ],
    "rare": lambda x: [
        tf.random.categorical(x[:2], 5),
        tf.random.gamma([3], 2.0),
        tf.random.poisson([3], 20.0),
        tf.random.uniform_candidate_sampler([[1]], 1, 4, True, 100)[0],
    ],
    "nested": lambda x: [
        called_twice(x),
        called_twice(x[:3]),
        tf.cond(tf.shape(x)[0] > 8, lambda: tf.random.uniform([4]), lambda: tf.random.normal([4])),
    ],
}


@pytest.mark.parametrize("kind", slow_except(list(DRAWS), "common"))
@pytest.mark.parametrize("budget", slow_except([None, "1MiB"], None))
def test_seeded_draws_go_on_from_plan_to_plan(kind, budget):
    def draws_of(step):
        found = []
        for _ in range(2):
            tf.random.set_seed(7)
            found += [step(X[:rows]) for rows in (4, 4, 16, 4, 64, 16)]
        return found

    options = {"input_signature": ANY_BATCH, "autograph": False}
    planned = memsaver.function(DRAWS[kind], budget=budget, **options)
    assert_close(draws_of(planned), draws_of(tf.function(DRAWS[kind], **options)), 0)


def assert_draws_as_plain(use, fn=lambda x: tf.nn.dropout(x @ WEIGHT, 0.5), **options):
    found = []
    for wrap in (functools.partial(memsaver.function, **options), tf.function):
        tf.random.set_seed(7)
        found.append(use(wrap(fn, input_signature=ANY_BATCH, autograph=False)))
    assert_close(*found)


def test_a_concrete_function_shares_the_draws_of_its_step():
    def use(step):
        first, concrete = step(X[:8]), step.get_concrete_function()
        return [first, concrete(X[:8]), step(X[:8]), concrete(X[:8])]

    assert_draws_as_plain(use, budget="1MiB")


def test_seeded_draws_in_a_branch_go_on_under_an_outer_tape():
    def branching(x):
        return tf.cond(x[0, 0] < 99, lambda: tf.nn.dropout(x @ WEIGHT, 0.5), lambda: x)

    def use(step):
        found = [step(X[:4])]
        for rows in (4, 64):
            with tf.GradientTape() as tape:
                found.append(step(X[:rows]))
            found.append(tape.gradient(found[-1], WEIGHT))
        return found

    assert_draws_as_plain(use, branching)


def test_more_seeded_shuffles_than_threads_do_not_wait_for_each_other():
    def shuffles(x):
        return [tf.random.shuffle(x[:, 0]) for _ in range(min(2 * os.cpu_count(), 32))]

    assert_draws_as_plain(lambda step: [step(X[:8]), step(X[:8])], shuffles)


@pytest.mark.slow
def test_seeded_draws_in_a_checkpointed_loop_go_on_too():
    def step(x):
        with tf.GradientTape() as tape:
            _, h = tf.while_loop(
                lambda i, _: i < 30,
                lambda i, h: (i + 1, tf.nn.dropout(tf.tanh(h @ WEIGHT), 0.1, seed=3)),
                (0, x),
                parallel_iterations=1,
            )
        return tape.gradient(h, WEIGHT)

    planned, plain = (w(step, input_signature=ANY_BATCH) for w in (memsaver.function, tf.function))
    for rows in (64, 64, 256, 64):
        assert_close(planned(X[:rows]), plain(X[:rows]))
    assert memsaver.plan_of(planned).overhead > 0


@pytest.mark.slow
def test_a_step_that_was_planned_again_can_be_saved_and_differentiated(tmp_path):
    def step(x):
        return tf.nn.silu(tf.nn.dropout(x, 0.5, seed=1) @ WEIGHT) + tape_step(x, 4)

    module = tf.Module()
    module.weight, module.step = WEIGHT, memsaver.function(step, input_signature=ANY_BATCH)
    plain, found = tf.function(step, input_signature=ANY_BATCH), []
    for function in (module.step, plain):
        for rows in (8, 64):
            with tf.GradientTape() as tape:
                result = function(X[:rows])
        found.append(tape.gradient(result, WEIGHT))
    assert_close(*found)
    tf.saved_model.save(module, tmp_path)
    assert b"memsaver_stream_" not in (tmp_path / "saved_model.pb").read_bytes()
    fresh = tf.function(step, input_signature=ANY_BATCH)
    loaded = tf.saved_model.load(tmp_path)  # it owns the variable
    assert_close(loaded.step(X[:8]), fresh(X[:8]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "options"),
    [
        (tf_keras, {}),
        (tf_keras, {"steps_per_execution": 2}),
        (keras, {}),
        (keras, {"steps_per_execution": 2}),
    ],
)
def test_fit_on_growing_lengths_is_traced_and_draws_as_plain(package, options):
    """XLA ignores the seeds of these draws, so two plain runs differ there."""

    def batches():
        for length in (16, 24, 128, 128):
            ids = np.arange(16 * length).reshape(16, length) % 50
            yield ids, np.sin(ids[..., None])

    specs = tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None, None, 1))
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)

    def trained(wrap):
        package.utils.set_random_seed(0)
        layers, traced = package.layers, []

        class Noise(layers.Layer):
            def call(self, x):
                traced.append(tuple(x.shape))
                return x + tf.random.normal(tf.shape(x), stddev=0.1)

        hidden = [each for _ in range(3) for each in (layers.Dense(128), layers.Dropout(0.2))]
        model = package.Sequential([layers.Embedding(50, 128), Noise(), *hidden, layers.Dense(1)])
        model.build((None, None))
        wrap(model).compile("sgd", "mse", **options)
        model.fit(data, steps_per_epoch=4, shuffle=False, verbose=0)
        return model, traced

    (plain, plain_traces), (model, traces) = map(trained, (lambda m: m, memsaver.checkpoint_model))
    assert set(traces) == set(plain_traces) and len(traces) <= len(plain_traces)
    assert_close(model.get_weights(), plain.get_weights())
    assert memsaver.plan_of(model).baseline_bytes > 5 * TENSOR_BYTES


@pytest.mark.slow
def test_keras_2_takes_a_plan_from_fit_and_one_from_a_batch():
    hidden = [tf_keras.layers.Dense(128, "tanh") for _ in range(8)]
    model = tf_keras.Sequential([tf_keras.Input((128,)), *hidden])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices((X, X)).batch(1500)
    memsaver.checkpoint_model(model).fit(data, verbose=0)
    for plan in (memsaver.plan_of(model), memsaver.plan(model, X[:1500], X[:1500])):
        memsaver.checkpoint_model(model, checkpoints=plan).fit(data.take(1), verbose=0)
        assert sorted(memsaver.plan_of(model).schedule) == sorted(plan.schedule)


SIZE = tf.Variable(0)
SIZED = {
    "tile": lambda n: dense_step(tf.tile(X[:256], [n, 1])),
    "slice": lambda n: dense_step(X[: 256 * n]),
    "float": lambda n: dense_step(X[: tf.cast(256.0 * tf.cast(n, tf.float32), tf.int32)]),
    "variable": lambda _: dense_step(tf.tile(X[:256], [SIZE, 1])),
}


@pytest.mark.filterwarnings("error:.*budget")
@pytest.mark.parametrize("jit_compile", slow_except([True, False], True))
@pytest.mark.parametrize("kind", slow_except(list(SIZED), "tile"))
def test_a_budget_holds_from_the_first_run_when_a_size_is_a_tensor(kind, jit_compile):
    if jit_compile and not barriers.HOLD_ON_CPU:
        pytest.skip("this XLA ignores barriers")
    step = memsaver.function(SIZED[kind], budget="7MiB", jit_compile=jit_compile, autograph=False)
    for size in map(tf.constant, (1, 8)):
        SIZE.assign(size)
        tf.config.experimental.reset_memory_stats("CPU:0")  # so that the first run is judged
        assert_close(step(size), SIZED[kind](size), 1e-3)
        assert peak(step, size) <= 7 * TENSOR_BYTES
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("in_a_loop", slow_except([False, True], False))
def test_a_value_that_cannot_fit_is_refused_before_the_run(in_a_loop):
    calls = tf.Variable(0.0)

    def grown(n):
        return tf.reduce_sum(tf.sort(tf.tile(X[0], [n]))[::2])

    def step(n):
        calls.assign_add(1)
        if not in_a_loop:
            return grown(n)
        return tf.while_loop(lambda s: s < 1, lambda s: [s + 1 + abs(grown(n) * s)], [calls - 1])

    planned = memsaver.function(step, budget="1MiB", jit_compile=True, autograph=False)
    planned(tf.constant(2))
    with pytest.raises(memsaver.BudgetError):
        planned(tf.constant(8192))
    planned(tf.constant(2))
    assert calls.numpy() == 2


def test_a_value_that_decides_no_size_needs_no_new_plan():
    def step(labels, count, n):
        return tf.tile(labels, [n]) + count

    planned = memsaver.function(step, budget="1MiB", jit_compile=True, autograph=False)
    plans = []
    for index in range(3):
        planned(tf.fill([4], index), tf.constant(index), tf.constant(2))
        plans.append(memsaver.plan_of(planned))
    assert plans[0] is plans[2]


def test_a_later_plan_still_knows_the_users_lines():
    @memsaver.function(budget=0.5, input_signature=[tf.TensorSpec([None, 128])], autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(h := x)
            for _ in range(12):
                h = tf.tanh(h)
        return tape.gradient(h, x)

    step(tf.ones([256, 128]))
    first = memsaver.plan_of(step)
    step(tf.ones([2048, 128]))
    assert memsaver.plan_of(step) is not first
    assert "test_replanning.py:" in str(memsaver.plan_of(step).report())
