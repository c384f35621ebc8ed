import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.steps import TENSOR_BYTES, X, assert_close, mlp, peak

INPUTS = np.concatenate([X, X[::-1], X[:700]])  # two full batches and a short one
TARGETS = np.sin(INPUTS)
WEIGHTS = np.abs(INPUTS[:, 0])


def fit(model, **options):
    history = model.fit(INPUTS, TARGETS, batch_size=2048, shuffle=False, verbose=0, **options)
    return history.history["loss"]


def trained(
    planned, build=lambda: mlp(20, norm=False, dropout=0.1), options=None, **compile_options
):
    model = build()
    if planned:
        assert memsaver.checkpoint_model(model, **(options or {})) is model
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", **compile_options)
    batches = tf.data.Dataset.from_tensor_slices((INPUTS, TARGETS, WEIGHTS)).batch(2048).cache()
    losses = []
    used = peak(lambda: losses.append(model.fit(batches, shuffle=False, verbose=0).history["loss"]))
    return used, losses, model.get_weights()


class Custom(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = mlp(20, norm=True)
        self.inner.layers[0].trainable = False

    def call(self, x, training=None):
        return self.inner(x, training=training)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.parametrize(
    "case",
    [
        {},
        pytest.param({"steps_per_execution": 2}, marks=pytest.mark.slow),
        pytest.param({"build": Custom}, marks=pytest.mark.slow),
    ],
    ids=["stock", "several", "custom"],
)
def test_fit_with_a_short_last_batch_is_as_plain_in_less_memory(case):
    (plain_peak, *plain), (planned_peak, *planned) = trained(False, **case), trained(True, **case)
    assert planned_peak < plain_peak / 2.5
    assert_close(planned, plain, 1e-3)


@pytest.mark.slow
def test_mixed_precision_with_loss_scaling():
    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(128, "tanh", dtype="mixed_float16") for _ in range(16)]
        model = keras.Sequential([keras.Input((128,)), *layers])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse")
        return model

    plain, planned = build(), memsaver.checkpoint_model(build())
    for model in (plain, planned):
        model.train_on_batch(X, X)
    assert_close(planned.get_weights(), plain.get_weights(), 1e-2)
    assert memsaver.plan_of(planned).overhead > 0


@pytest.mark.slow
def test_budget_in_bytes_covers_every_batch():
    model = memsaver.checkpoint_model(mlp(24), budget="14MiB")
    model.compile("sgd", "mse")
    for rows in (1024, 700, 2048):
        x = X[:rows]
        assert peak(lambda x=x: model.train_on_batch(x, x)) <= 14 * TENSOR_BYTES * 1.03


@pytest.mark.slow
def test_layers_as_checkpoints_then_unfreezing_then_undoing():
    model = mlp(25)
    model.compile("sgd", "mse")
    plain_peak = peak(model.train_on_batch, X, X)
    memsaver.checkpoint_model(model, checkpoints=model.layers[4::5])
    for trainable in (False, True):
        model.layers[0].trainable = trainable
        model.compile("sgd", "mse")
        before = model.layers[0].get_weights()[0]
        assert peak(model.train_on_batch, X, X) < plain_peak / 1.8
        assert np.any(model.layers[0].get_weights()[0] != before) == trainable
    memsaver.checkpoint_model(model, checkpoints=None)
    assert peak(model.train_on_batch, X, X) > 0.9 * plain_peak


@pytest.mark.slow
def test_saved_model_holds_nothing_of_memsaver(tmp_path):
    model = memsaver.checkpoint_model(mlp(12))
    model.compile("sgd", "mse")
    fit(
        model,
        validation_data=(X, X),
        callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")],
    )
    assert b"memsaver" not in (tmp_path / "m.keras").read_bytes()
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert loaded.evaluate(X, X, verbose=0) == model.evaluate(X, X, verbose=0)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.serve(X), model.predict(X, verbose=0))


@pytest.mark.slow
def test_saved_plan_applies_to_fit_with_a_short_last_batch():
    model = mlp(20)
    model.compile("sgd", "mse")
    plan = memsaver.plan(model, X, X, budget=0.5)
    fit(memsaver.checkpoint_model(model, checkpoints=plan))
    # The allocator can waste a tensor or two more than was predicted.
    assert peak(model.train_on_batch, X, X) <= plan.peak_bytes + 2 * X.numpy().nbytes


@pytest.mark.slow
def test_saved_plan_with_a_budget_refuses_a_larger_batch_after_a_short_one():
    model = mlp(12)
    model.compile("sgd", "mse")
    plan = memsaver.plan(model, X[:1024], X[:1024], budget="7MiB")
    memsaver.checkpoint_model(model, checkpoints=plan)
    model.fit(X[:1500], X[:1500], batch_size=1024, verbose=0)
    with pytest.raises(ValueError, match="Plan again"):
        model.fit(X, X, batch_size=2048, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_budget_error_leaves_a_model_that_the_first_trace_builds_fit_to_train(xla):
    model = keras.Sequential([keras.layers.Dense(128, "tanh") for _ in range(6)])
    model.compile("sgd", "mse", metrics=["mae"], jit_compile=xla)
    with pytest.raises(memsaver.BudgetError) as caught:
        memsaver.checkpoint_model(model, budget="1kB").train_on_batch(X, X)
    memsaver.checkpoint_model(model, budget=caught.value.lowest_peak_bytes)
    first, second = (model.train_on_batch(X, X)[0] for _ in range(2))
    assert second < first


def test_eager_training_is_refused_before_and_after_compile():
    model = memsaver.checkpoint_model(mlp(2))
    model.compile("sgd", "mse", run_eagerly=True)
    for attempt in (fit, memsaver.checkpoint_model):
        with pytest.raises(ValueError, match=r"run_eagerly=True.*memsaver\.checkpointed"):
            attempt(model)
    with pytest.raises(TypeError, match="takes a Keras model"):
        memsaver.checkpoint_model(model.layers[0])
