"""The trace that builds the optimizer leaves out its updates only if it will never run."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.steps import assert_close
from tests.helpers.terminal import shown_during

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")


class Centered(keras.layers.Layer):
    """Counts its traces. If it is `lazy`, the first makes a variable from the batch."""

    def __init__(self, lazy):
        super().__init__()
        self.lazy, self.traces, self.mean = lazy, 0, None

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.traces += 1
        if self.lazy and self.mean is None:
            self.mean = tf.Variable(tf.reduce_mean(x), trainable=False)
        return x - self.mean if self.lazy else x


class Counting(keras.optimizers.SGD):
    updates = 0

    def update_step(self, *args):
        self.updates += 1
        super().update_step(*args)


class FromTheBatch(keras.metrics.Mean):
    first = None

    def update_state(self, y_true, y_pred, sample_weight=None):
        if self.first is None:
            self.first = tf.Variable(tf.reduce_mean(y_true), trainable=False)
        super().update_state(self.first)


def model_with(optimizer, lazy=False, metrics=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), Centered(lazy), keras.layers.Dense(8)])
    model.compile(optimizer(), "mse", metrics=metrics)
    return model


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize(
    ("optimizer", "lazy", "is_shortened"),
    [
        (keras.optimizers.Adam, False, True),
        (lambda: keras.optimizers.SGD(momentum=0.9), True, False),
        pytest.param(lambda: Counting(momentum=0.9), False, False, marks=pytest.mark.slow),
    ],
)
def test_the_weights_and_the_users_python_are_as_without_memsaver(optimizer, lazy, is_shortened):
    plain, planned = (model_with(optimizer, lazy) for _ in range(2))
    memsaver.checkpoint_model(planned)
    found = []
    for model in (plain, planned):
        model.fit(X, np.sin(X), batch_size=8, shuffle=False, verbose=0)
        found.append((model.layers[0].traces, getattr(model.optimizer, "updates", 0)))
    assert found[0] == found[1]
    assert_close(planned.get_weights(), plain.get_weights())
    assert planned.make_train_function.step.is_first_trace_partial == is_shortened
    assert "update_step" not in vars(planned.optimizer)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
def test_a_metric_may_make_a_variable_from_the_first_batch():
    plain, planned = (model_with(keras.optimizers.Adam, metrics=[FromTheBatch()]) for _ in range(2))
    assert_close(
        memsaver.checkpoint_model(planned).train_on_batch(X, X), plain.train_on_batch(X, X)
    )
    assert_close(planned.get_weights(), plain.get_weights())


def test_planning_shows_progress():
    model = memsaver.checkpoint_model(model_with(keras.optimizers.SGD))
    assert "planning" in shown_during(lambda: model.train_on_batch(X, X))
