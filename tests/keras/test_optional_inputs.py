"""A dataset stands in for `None` with a `tf.experimental.Optional`, which XLA refuses."""

import keras
import numpy as np
import pytest

import memsaver
from tests.helpers.steps import assert_close

X = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
pytestmark = pytest.mark.skipif(
    not hasattr(keras.Model, "_autoconvert_optionals"), reason="this Keras takes no `None` in data"
)


class AddIfGiven(keras.Layer):
    def call(self, x, extra=None):
        return x if extra is None else x + extra


def results(plan, steps_per_execution):
    keras.utils.set_random_seed(0)
    inputs = {"x": keras.Input((16,)), "extra": keras.Input((16,), optional=True)}
    model = keras.Model(inputs, keras.layers.Dense(1)(AddIfGiven()(*inputs.values())))
    model.compile("sgd", "mse", jit_compile=True, steps_per_execution=steps_per_execution)
    plan(model)

    def batches(*labels):
        return (({"x": X, "extra": None}, *labels) for _ in range(4))

    return (
        model.fit(batches(X[:, :1]), shuffle=False, verbose=0).history["loss"],
        model.evaluate(batches(X[:, :1]), verbose=0),
        model.predict(batches(), verbose=0),
    )


@pytest.mark.parametrize(
    ("budget", "steps_per_execution"), [("1MiB", 1), pytest.param(None, 2, marks=pytest.mark.slow)]
)
def test_fit_evaluate_and_predict_take_none_under_xla(budget, steps_per_execution):
    planned = results(lambda m: memsaver.checkpoint_model(m, budget=budget), steps_per_execution)
    assert_close(planned, results(lambda m: m, steps_per_execution))
