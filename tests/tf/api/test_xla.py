import os
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

import memsaver
from memsaver.keras.tf_training import one_step, uses_xla
from memsaver.machine.costs import Kind, Target, Work, estimate
from memsaver.tf.passes import barriers
from tests.helpers.steps import X, assert_close, mlp, peak, tape_step
from tests.helpers.tiers import slow_except

BIG = tf.concat([X, -X, X / 2, X / 3], 0)
needs_barriers = pytest.mark.skipif(not barriers.HOLD_ON_CPU, reason="this XLA ignores barriers")


def make_step(model, entry):
    def step(x):
        with tf.GradientTape() as tape:
            h = x
            for first in range(0, len(model.layers), 8):

                def block(h, layers=model.layers[first : first + 8]):
                    for layer in layers:
                        h = layer(h, training=True)
                    return h

                h = (memsaver.checkpointed(block) if entry == "checkpointed" else block)(h)
            loss = tf.reduce_mean(h**2)
        if entry == "gradients":
            return memsaver.gradients(loss, model.trainable_variables)
        return tape.gradient(loss, model.trainable_variables)

    if entry == "inner function":
        return tf.function(memsaver.function(step).__call__, jit_compile=True)
    return (memsaver.function if entry == "function" else tf.function)(step, jit_compile=True)


@pytest.fixture(scope="module")
def plain():
    step = make_step(mlp(20, dropout=0.1), "plain")
    return step(BIG), peak(step, BIG)


@needs_barriers
@pytest.mark.parametrize(
    "entry", slow_except(["gradients", "function", "checkpointed", "inner function"], "function")
)
def test_saving_survives_the_compiler(entry, plain):
    step = make_step(mlp(20, dropout=0.1), entry)
    assert_close(step(BIG), plain[0], 1e-3)
    assert peak(step, BIG) < plain[1] / 1.8


@pytest.mark.skipif(barriers.HOLD_ON_CPU, reason="this XLA keeps barriers")
@pytest.mark.parametrize("entry", ["gradients", "function", "checkpointed"])
def test_a_compiler_that_ignores_barriers_is_named(entry, plain):
    step = make_step(mlp(20, dropout=0.1), entry)
    with pytest.warns(memsaver.NothingSavedWarning, match="Upgrade TensorFlow"):
        assert_close(step(BIG), plain[0], 1e-3)


@needs_barriers
@pytest.mark.slow
def test_function_serves_the_executor_and_then_the_compiler():
    model = mlp(24)

    @memsaver.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    compiled = tf.function(lambda x: step(x), jit_compile=True)
    for run in (step, compiled, step):
        assert peak(run, BIG) < 12 * 4 * 2**20
    assert_close(compiled(BIG), step(BIG), 1e-3)


@pytest.mark.slow
def test_fit_keeps_to_a_budget_by_the_compilers_count():
    def train(budget):
        model = mlp(20, dropout=0.1)
        model.compile(keras.optimizers.Adam(), "mse", jit_compile=True)
        if budget:
            memsaver.checkpoint_model(model, budget=budget)
        loss = model.fit(BIG, BIG, batch_size=len(BIG), epochs=2, verbose=0, shuffle=False).history[
            "loss"
        ]
        return loss, peak(model.make_train_function.step if budget else one_step(model), (BIG, BIG))

    plain_loss, plain_peak = train(None)
    loss, planned_peak = train(plain_peak // 2)
    assert planned_peak <= plain_peak // 2
    assert_close(loss, plain_loss)


@pytest.mark.slow
def test_second_order_passes_the_barriers():
    model = mlp(12)

    def step(gradients, x):
        (slope,) = gradients(tf.reduce_sum(model(x)), x)
        return gradients(tf.reduce_sum(slope**2), [v.value for v in model.trainable_variables])

    compiled = tf.function(step, jit_compile=True)
    assert_close(compiled(memsaver.gradients, X), compiled(tf.gradients, X), 1e-3)


CLUSTERED = """
import tensorflow as tf, memsaver
from tests.helpers import steps
model = steps.mlp(30)
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    return tape.gradient(loss, model.trainable_variables)
x = tf.concat([steps.X] * 4, 0)
plain, planned = tf.function(step), memsaver.function(step)
for _ in range(3):  # clusters are compiled once they have run a few times
    steps.assert_close(planned(x), plain(x), 1e-3)
print(steps.peak(plain, x) / steps.peak(planned, x))
"""


@pytest.mark.slow
def test_saving_survives_auto_clustering():
    flags = {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
    printed = subprocess.check_output([sys.executable, "-c", CLUSTERED], env=os.environ | flags)
    assert float(printed) > 2


def test_figure_from_the_compiler_works_as_a_budget():
    def scaled(x, step):
        return step * tape_step(x, 12)

    with pytest.raises(memsaver.BudgetError, match="as XLA compiles it") as caught:
        memsaver.function(scaled, jit_compile=True, budget="1 kB")(X, step=2)
    lowest = caught.value.lowest_peak_bytes
    compiled = memsaver.function(scaled, jit_compile=True, budget=lowest)
    assert peak(compiled, X, 2) <= lowest


def test_each_python_argument_is_checked_by_the_compiler():
    def step(x, copies):
        return [tape_step(x + index, 2) for index in range(copies)]

    compiled = memsaver.function(step, jit_compile=True, budget="3 MiB")
    compiled(X, 1)
    with pytest.raises(memsaver.BudgetError):
        compiled(X, 8)


def test_the_compilers_check_leaves_the_random_stream_alone():
    def draw_after(step):
        tf.random.set_seed(0)
        step(X, 3)
        return float(tf.random.normal([]))

    checked = memsaver.function(tape_step, jit_compile=True, budget="1 GiB")
    assert draw_after(checked) == draw_after(tf.function(tape_step, jit_compile=True))


@pytest.mark.parametrize(
    ("layer", "xla"),
    [
        (lambda: keras.layers.Conv2D(256, 7, (1, 2), "same", groups=256), False),
        (lambda: keras.layers.DepthwiseConv2D(7, padding="same"), True),
    ],
    ids=["grouped", "depthwise"],
)
def test_prediction_counts_the_dense_filter_of_a_depthwise_gradient(layer, xla):
    model = keras.Sequential([keras.Input((4, 4, 256)), layer()])

    @tf.function(jit_compile=xla)
    def step(x):
        return memsaver.gradients(model(x), model.trainable_variables, budget=1.0)

    dense_bytes = 7 * 7 * 256 * 256 * 4
    assert peak(step, tf.ones((2, 4, 4, 256))) > dense_bytes
    assert 2 * dense_bytes < memsaver.plan_of(step).peak_bytes < 4 * dense_bytes


def test_onednn_does_not_change_the_costs_of_a_compiled_step():
    work = Work(Kind.BATCHED_PRODUCT, moved_bytes=2**20, amount=10**8)
    compiled = estimate(work, Target(compiled=True))
    assert estimate(work, Target(onednn=True, compiled=True)) == compiled
    assert estimate(work, Target(onednn=True)).seconds < estimate(work, Target()).seconds


def test_a_step_that_takes_a_variable_is_checked_by_the_compiler():
    step = memsaver.function(lambda x, w: tape_step(x * w, 8), jit_compile=True, budget="1 kB")
    with pytest.raises(memsaver.BudgetError, match="as XLA compiles it"):
        step(X, tf.Variable(1.0))


def test_a_budget_that_the_compiler_cannot_check_is_not_promised():
    """The value of so large an argument is not read before the run."""

    def step(x, rows):
        return tape_step(tf.tile(x, [rows[0], 1]), 2)

    with pytest.warns(UserWarning, match="cannot promise the budget: XLA"):
        memsaver.function(step, jit_compile=True, budget="1 GiB")(X, tf.fill([100], 2))


def test_a_model_is_planned_for_a_gpu_as_keras_would_compile_it_there():
    def peak_with(model, **options):
        model.compile("sgd", "mse")
        return memsaver.plan(model, X, X, device="GPU", **options).peak_bytes

    assert peak_with(mlp(4)) == peak_with(mlp(4), jit_compile=True)
    assert peak_with(mlp(4)) != peak_with(mlp(4), jit_compile=False)
    unsupported = mlp(4)
    unsupported.layers[0].supports_jit = False
    assert not uses_xla(unsupported, "GPU:0")
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        distributed = mlp(4)
    assert not uses_xla(distributed, "GPU:0")


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("checkpoints", slow_except(["auto", "memory"], "auto"))
def test_a_five_point_stencil_takes_no_more_than_plain(checkpoints):
    def step(u):
        with tf.GradientTape() as tape:
            tape.watch(u)
            around = sum(tf.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            loss = tf.reduce_mean((around - 4 * tf.tanh(u)) ** 2)
        return loss, tape.gradient(loss, u)

    u, options = tf.random.normal((1024, 2048)), {"jit_compile": True, "autograph": False}
    planned = memsaver.function(step, checkpoints=checkpoints, **options)
    plain = tf.function(step, **options)
    assert_close(planned(u), plain(u))
    assert peak(planned, u) <= peak(plain, u)


@pytest.mark.slow
def test_a_compiled_step_is_measured_where_the_allocator_does_not_count():
    program = (
        "import memsaver, tensorflow as tf\n"
        "step = tf.function(tf.tanh, jit_compile=True, autograph=False)\n"
        "assert memsaver.measure(step, tf.zeros(256)).peak_bytes >= 1024"
    )
    uncounted = {"TF_CPU_ALLOCATOR_USE_BFC": "false", "TF_ENABLE_ONEDNN_OPTS": "0"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | uncounted, check=True)
