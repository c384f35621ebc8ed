"""Calls, loops, conditionals and asserts through the public entry points."""

import keras
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.passes import gradient_step, normal, weight
from tests.helpers.steps import assert_close, peak

X = normal(1024, 64)


def with_gradients(loss, variables, **options):
    def step(x):
        value = loss(x)
        return value, memsaver.gradients(value, [x, *variables], checkpoints="memory")

    return tf.function(step, **options)


def with_function(loss, variables, **options):
    return memsaver.function(gradient_step(loss, variables), checkpoints="memory", **options)


both_entries = pytest.mark.parametrize(
    "entry", [pytest.param(with_gradients, marks=pytest.mark.slow), with_function]
)


def peak_bytes(step, x=X):
    return memsaver.measure(step, x, runs=1).peak_bytes


def residual(w):
    return lambda h: h + tf.sin(tf.tanh(h @ w))


class Deep(tf.Module):
    def __init__(self, wrap):
        self.weights = [weight(64, seed) for seed in range(16)]
        self.blocks = [wrap(residual(w)) for w in self.weights]

    def loss(self, h):
        for block in self.blocks:
            h = block(h)
        return tf.reduce_mean(h * h)


@pytest.mark.slow
@both_entries
def test_blocks_in_functions_or_in_a_saved_model_save_as_flat_ones_do(entry, tmp_path):
    flat, nested = Deep(lambda block: block), Deep(tf.function)
    nested.saved = tf.function(nested.loss, input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(nested, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    plain = tf.function(gradient_step(flat.loss, flat.weights))
    flat_bytes = peak_bytes(entry(flat.loss, flat.weights))
    for step in (entry(nested.loss, nested.weights), entry(loaded.saved, list(loaded.weights))):
        assert_close(step(X), plain(X), tolerance=1e-4)
        assert peak_bytes(step) < min(1.4 * flat_bytes, peak_bytes(plain) / 2)


@both_entries
def test_writes_in_called_functions_happen_once_and_in_order(entry):
    def run(make_step):
        scale = tf.Variable(1.0)

        def wrap(block):
            @tf.function
            def scaled(h):
                h = block(h * scale)
                scale.assign(scale * 0.9 + 0.05)
                return h

            return scaled

        model = Deep(wrap)
        step = make_step(model.loss, model.weights)
        return step(X), step(X), scale.numpy()

    assert_close(run(entry), run(lambda *args: tf.function(gradient_step(*args))), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "layer", "xla"),
    [
        (with_gradients, keras.layers.LSTM, False),
        (with_function, keras.layers.GRU, False),
        (with_function, keras.layers.LSTM, True),
    ],
)
def test_a_stock_recurrent_layer_takes_a_fraction_of_the_memory(entry, layer, xla):
    rnn, x = layer(64), normal(32, 400, 2)
    rnn.build(x.shape)
    args = lambda x: tf.reduce_mean(rnn(x) ** 2), rnn.trainable_variables
    plain, step = tf.function(gradient_step(*args), jit_compile=xla), entry(*args, jit_compile=xla)
    assert_close(step(x), plain(x), tolerance=1e-4)
    assert peak_bytes(step, x) < peak_bytes(plain, x) / 6


def test_a_budget_reaches_into_a_while_loop():
    w = weight(64)

    def loss(x):
        body = lambda i, h: (i + 1, h + 0.01 * tf.sin(tf.tanh(h @ w)))  # noqa: E731
        return tf.reduce_mean(tf.while_loop(lambda i, _: i < 300, body, (0, x))[1] ** 2)

    step = memsaver.function(gradient_step(loss, [w]), budget="10MiB")
    assert_close(step(X), tf.function(gradient_step(loss, [w]))(X), tolerance=1e-4)
    assert peak_bytes(step) <= 10 * 2**20


@pytest.mark.slow
def test_a_scan_in_a_planned_step_keeps_its_saving():
    w, xs = weight(64), normal(300)

    def loss(xs):
        fn = lambda h, x: (h + 0.01 * tf.sin(tf.tanh(h @ w + x)), None)  # noqa: E731
        return tf.reduce_mean(memsaver.scan(fn, X, xs)[0] ** 2)

    step, plain = with_function(loss, [w]), tf.function(gradient_step(loss, [w]))
    assert_close(step(xs), plain(xs), tolerance=1e-4)
    assert peak_bytes(step, xs) < 1.2 * peak_bytes(plain, xs)


@both_entries
def test_a_predicate_may_be_a_later_output_of_its_op(entry):
    def wrap(block):
        def choose(h):
            _, predicate = tf.unstack(tf.stack([h[0, 0] <= 0, h[0, 0] > 0]))
            h = block(block(h))
            return tf.cond(predicate, lambda: h * 0.5, lambda: h * 0.25)

        return choose

    model = Deep(wrap)
    step = entry(model.loss, model.weights)
    plain = tf.function(gradient_step(model.loss, model.weights))
    for x in (X, -X):
        assert_close(step(x), plain(x), tolerance=1e-4)


def test_a_failing_assert_raises_by_default_and_passes_when_skipped(monkeypatch):
    model = Deep(tf.function)

    @tf.function
    def check(h):
        tf.debugging.assert_greater(h, 100.0)

    def loss(x):
        check(x)
        return model.loss(x)

    with pytest.raises(tf.errors.InvalidArgumentError):
        with_function(loss, model.weights)(X)
    monkeypatch.setenv("MEMSAVER_SKIP_ASSERTS", "1")
    want = gradient_step(model.loss, model.weights)(X)
    assert_close(with_function(loss, model.weights)(X), want, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("around", ["loop", "conditional"])
def test_a_body_that_takes_a_gradient_can_be_differentiated(around):
    w = weight(32)

    def descend(h):
        with tf.GradientTape() as tape:
            tape.watch(h)
            energy = tf.reduce_sum(tf.tanh(h @ w) ** 2)
        return h - 0.1 * tape.gradient(energy, h)

    def loss(h):
        if around == "loop":
            h = tf.while_loop(lambda _: True, lambda h: [descend(h)], [h], maximum_iterations=20)[0]
        else:
            h = tf.cond(h[0, 0] < 9, lambda: descend(descend(h)), lambda: h)
        return tf.reduce_mean(h * h)

    step, x = gradient_step(loss, [w]), normal(2048, 32)
    plain, planned = tf.function(step), memsaver.function(step)
    assert_close(planned(x), plain(x))
    if around == "loop":
        assert 1.5 * peak(planned, x) < peak(plain, x)
