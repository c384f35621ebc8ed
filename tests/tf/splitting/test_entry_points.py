"""Splitting as a user gets it: exact, and in less memory than the largest tensor takes."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import memsaver
from memsaver import planning
from tests.helpers import HELPERS
from tests.helpers.passes import normal
from tests.helpers.steps import assert_close, peak, tape_step
from tests.helpers.tiers import slow_except

ROWS, WIDTH, WORDS = 2048, 16, 4096
LOGITS_BYTES = 4 * ROWS * WORDS
X, Y = normal(ROWS, WIDTH), tf.range(ROWS)
HEAD = tf.Variable(normal(WIDTH, WORDS, seed=1))


def loss_of(logits, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def step_of(loss):
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(x, y)
        return value, tape.gradient(value, HEAD)

    return step


def head_loss(x, y):
    return loss_of(x @ HEAD, y)


def both_ways(x, y):
    scores = tf.matmul(tf.tile(x, [2, 1]), HEAD)
    return loss_of(scores, tf.tile(y, [2])) + loss_of(tf.transpose(scores), tf.range(WORDS))


def planned(step, **options):
    return memsaver.function(step, autograph=False, **options)


def is_split(step):
    return any(planning.splits_of(memsaver.plan_of(step)))


@pytest.mark.parametrize("xla", slow_except([False, True], False))
@pytest.mark.parametrize("loss", slow_except([head_loss, both_ways], head_loss))
def test_logits_never_exist_whole(loss, xla):
    step = planned(step_of(loss), checkpoints="memory", jit_compile=xla)
    assert_close(step(X, Y), step_of(loss)(X, Y))
    assert peak(step, X, Y) < LOGITS_BYTES / 2


@pytest.mark.parametrize("rows", [2053, None])
def test_the_last_chunk_does_not_run_beside_the_others(rows):
    x = normal(2053, 128)
    step = planned(tape_step, budget="16MiB", input_signature=[tf.TensorSpec((rows, 128))])
    assert peak(step, x) <= 16 * 2**20
    assert is_split(step) and step.experimental_get_tracing_count() == 1


def test_a_loop_does_not_start_before_all_that_it_reads_is_there():
    """A backward loop can redo its forward part early, and would then hold it until its turn."""
    up, down = tf.Variable(normal(16, 2048) / 4), tf.Variable(normal(2048, 16) / 45)

    def step(x):
        with tf.GradientTape() as tape:
            for _ in range(8):
                x += tf.nn.gelu(tf.roll(x, 1, 0) @ up) @ down
            loss = tf.reduce_mean(tf.square(x))
        return tape.gradient(loss, [up, down])

    step, x = planned(step, max_overhead=1.0), normal(1024, 16)
    assert peak(step, x) <= 1.6 * memsaver.plan_of(step).peak_bytes  # starting early takes 3x
    assert is_split(step)


def test_an_update_that_runs_in_place_gets_no_loop():
    """Its loop would hold the gradient, both moments' terms and a chunk at once."""
    model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])
    model.compile("adam", "mse")
    x = normal(8, 2048)
    assert not any(planning.splits_of(memsaver.plan(model, x, x, checkpoints="memory")))


@pytest.mark.parametrize("transpose_a", [False, True])
def test_few_rows_times_a_large_turned_matrix_give_the_whole_product(transpose_a):
    table, x = normal(4096, 256), normal(*[1031, 256][:: -1 if transpose_a else 1])

    def step(x):
        scores = tf.matmul(x, table, transpose_a=transpose_a, transpose_b=True)
        return tf.reduce_logsumexp(scores + tf.range(4096.0) / 100, 1)

    split = planned(step, budget="4MiB")
    assert_close(split(x), step(x))
    assert is_split(split)


def test_a_mean_over_an_unknown_size_is_the_plain_one_even_if_empty():
    def step(x):
        return tf.reduce_mean(tf.sin(x @ HEAD), 0)

    split = planned(step, input_signature=[tf.TensorSpec((None, WIDTH))])
    split(X)
    assert is_split(split)
    for rows in (0, 1, 5):
        np.testing.assert_allclose(split(X[:rows]), step(X[:rows]), atol=1e-5)


def test_gradients_splits_under_a_budget():
    step = tf.function(lambda x, y: memsaver.gradients(head_loss(x, y), HEAD, budget="8MiB"))
    assert_close(tf.nest.flatten(step(X, Y)), [step_of(head_loss)(X, Y)[1]])
    assert peak(step, X, Y) <= 8 * 2**20


def test_a_step_with_no_gradient_is_split():
    step = planned(head_loss)
    assert_close(step(X, Y), head_loss(X, Y))
    assert peak(step, X, Y) < LOGITS_BYTES / 4


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("options", [{"split": False}, {"checkpoints": "speed"}, {"budget": "1GB"}])
def test_a_step_is_left_whole_if_it_fits_or_may_not_be_split(options):
    step = planned(step_of(head_loss), **options)
    assert peak(step, X, Y) >= LOGITS_BYTES
    assert not is_split(step)


def test_a_saved_plan_splits_again_and_serves_a_shorter_batch(tmp_path):
    plan = memsaver.plan(step_of(head_loss), X, Y)
    assert "Split into chunks" in plan.report()
    plan.save(tmp_path / "plan.json")
    step = planned(step_of(head_loss), checkpoints=memsaver.Plan.load(tmp_path / "plan.json"))
    for rows in (ROWS, 1999):
        assert_close(step(X[:rows], Y[:rows]), step_of(head_loss)(X[:rows], Y[:rows]))
        assert peak(step, X[:rows], Y[:rows]) < LOGITS_BYTES / 4


def test_the_report_names_the_op_that_stopped_a_split():
    step = step_of(lambda x, y: loss_of(tf.roll(x @ HEAD, 1, 0), y))
    assert "cannot split the Roll" in " ".join(memsaver.plan(step, X, Y).report().split())


def test_a_split_step_can_be_differentiated_from_outside():
    step = planned(head_loss)
    assert_close(step_of(step)(X, Y), step_of(head_loss)(X, Y))
    assert is_split(step)


@pytest.mark.parametrize("use", [lambda t: t, tf.exp], ids=["itself", "through an op"])
def test_an_outer_tape_reaches_a_small_tensor_that_a_split_step_closes_over(use):
    temperature = tf.constant(0.5)

    def loss(x, y):
        return loss_of(use(temperature) * (x @ HEAD), y)

    def gradient(step):
        with tf.GradientTape() as tape:
            tape.watch(temperature)
            value = step(X, Y)
        return tape.gradient(value, temperature)

    step = planned(loss)
    assert_close(gradient(step), gradient(loss))
    assert is_split(step)


def wide_model(package, **options):
    package.utils.set_random_seed(0)
    layers = [package.layers.Dense(WORDS, "tanh"), package.layers.Dense(WIDTH)]
    model = package.Sequential([package.Input((WIDTH,)), *layers])
    model.compile("sgd", "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize("package", slow_except([keras, tf_keras], keras))
@pytest.mark.parametrize("budget", slow_except([None, "12MiB"], None))
def test_validation_fits_where_training_does(package, budget):
    plain = wide_model(package)
    model = memsaver.checkpoint_model(wide_model(package), budget=budget)
    for name, args in [("train", (X, X)), ("test", (X, X)), ("predict", (X,))]:
        run, run_plain = (getattr(each, f"{name}_on_batch") for each in (model, plain))
        assert_close(run(*args), run_plain(*args))
        assert peak(run, *args) <= 12 * 2**20
        plain.set_weights(model.get_weights())
        model.reset_metrics(), plain.reset_metrics()


@pytest.mark.slow
@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"jit_compile": True}])
def test_evaluate_and_predict_equal_plain_before_any_training(package, options):
    model, plain = (wide_model(package, **options) for _ in range(2))
    memsaver.checkpoint_model(model)
    x, sizes = np.tile(X, (3, 1))[:5000], {"batch_size": ROWS, "verbose": 0}
    assert_close(model.predict(x, **sizes), plain.predict(x, **sizes))
    assert_close(model.evaluate(x, x, **sizes), plain.evaluate(x, x, **sizes))
    assert peak(lambda: model.evaluate(x, x, **sizes)) < LOGITS_BYTES / 2


@pytest.mark.slow
def test_validation_that_cannot_meet_the_budget_warns_and_runs():
    model = memsaver.checkpoint_model(wide_model(keras), budget="64KiB")
    with pytest.warns(UserWarning, match="pass(ed)? (their|its) budget"):
        assert_close(model.predict_on_batch(X), model(X))


def test_the_batch_is_split_through_custom_gradients():
    weights = [tf.Variable(normal(64, 64, seed=seed) / 8) for seed in range(8)]

    def step(h):
        with tf.GradientTape() as tape:
            for weight in weights:
                h = tf.nn.silu(h @ weight)
            loss = tf.reduce_mean(h * h)
        return tape.gradient(loss, weights)

    x, split = normal(16384, 64), planned(step)
    assert_close(split(x), step(x))
    assert peak(split, x) < 4 * 16384 * 64, "less than one activation"


def test_no_chunk_makes_the_whole_gradient_of_a_large_table():
    table = tf.Variable(normal(2**17, 64))
    weights = [tf.Variable(normal(64, 512) / 8), tf.Variable(normal(512, 64) / 23)]

    def step(tokens):
        with tf.GradientTape() as tape:
            h = tf.gather(table, tokens)
            for weight in 3 * weights:
                h = tf.tanh(h @ weight)
            loss = tf.reduce_mean(h * h)
        return [tf.convert_to_tensor(g) for g in tape.gradient(loss, [table, *weights])]

    tokens, split = tf.range(16384), planned(step)
    assert_close(split(tokens), step(tokens))

    assert memsaver.plan_of(split).overhead < 0.1, "no pass over the table for each chunk"


@pytest.mark.slow
def test_each_device_gets_its_own_split():
    command = [sys.executable, HELPERS / "split_on_two_devices.py"]
    assert subprocess.check_output(command, text=True).split() == ["2", "1"]
