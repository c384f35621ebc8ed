"""What Keras 3 and Keras 2 must do alike."""

import copy
import pickle

import keras
import pytest
import tensorflow as tf
import tf_keras

import memsaver
from tests.helpers.steps import X, assert_close, peak


@pytest.fixture(params=[keras, tf_keras], ids=["keras3", "keras2"])
def package(request):
    return request.param


def compiled_mlp(package, depth):
    hidden = [package.layers.Dense(128, "tanh") for _ in range(depth)]
    model = package.Sequential([package.Input((128,)), *hidden])
    model.compile("sgd", "mse")
    return model


def test_a_function_that_builds_a_functional_model_says_that_it_saves_nothing(package):
    inputs = package.Input((4,))
    block = memsaver.checkpointed(lambda: {"h": [package.layers.Dense(4)(inputs)]})
    with pytest.warns(memsaver.NothingSavedWarning, match=r"Functional model.*keras\.Model\("):
        assert block()["h"][0].shape[-1] == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_deep_copy_trains_under_a_plan_of_its_own(package):
    model = compiled_mlp(package, 16)
    memsaver.checkpoint_model(model, checkpoints=model.layers[3::4])
    weights, twin = model.get_weights(), copy.deepcopy(model)
    assert peak(twin.train_on_batch, X, X) < 0.75 * memsaver.plan_of(twin).baseline_bytes
    assert_close(model.get_weights(), weights, 0)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_pickle_holds_nothing_of_memsaver_and_says_so(package):
    model = memsaver.checkpoint_model(compiled_mlp(package, 1))
    with pytest.warns(memsaver.NothingSavedWarning, match="Call memsaver.checkpoint_model on it"):
        pickled = pickle.dumps(model)
    assert b"memsaver" not in pickled
    assert_close(pickle.loads(pickled).get_weights(), model.get_weights(), 0)
    model.train_on_batch(X[:4], X[:4])
    assert memsaver.plan_of(model).baseline_bytes


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((X,), "needs targets"),
        ((X, None), "needs targets"),
        (((X,),), "needs targets"),
        ((), "needs one batch"),
        ((tf.data.Dataset.from_tensors((X, X)),), "needs one batch"),
    ],
)
def test_plan_says_what_a_batch_lacks(package, args, cause):
    with pytest.raises(ValueError, match=cause):
        memsaver.plan(compiled_mlp(package, 1), *args)


@pytest.mark.parametrize("count", [1, 2])
def test_a_model_that_makes_its_own_loss_is_planned_without_targets(package, count):
    class Penalty(package.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    inputs = [package.Input((128,)) for _ in range(count)]
    h = package.layers.Dense(128)(sum(inputs))
    model = package.Model(inputs[0] if count == 1 else inputs, Penalty()(h))
    model.compile("sgd")
    assert memsaver.plan(model, X if count == 1 else [X, X]).baseline_bytes >= 2**20
