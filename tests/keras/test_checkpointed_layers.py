"""`checkpointed` on Keras layers and models: calling, saving and loading."""

import copy
import json
import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from memsaver import checkpointed
from tests.helpers import ROOT
from tests.helpers.blocks import ROWS, WIDTH, assert_as_plain, assert_saves, inside, normal, plain
from tests.helpers.steps import assert_close, peak


@keras.saving.register_keras_serializable("tests")
class Deep(keras.Layer):
    """A custom layer with the config that Keras writes for it."""

    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        return self.gain * inside(x, self.kernel.value)


class Unregistered(Deep):
    pass


def dense(**options):
    return layers.Dense(WIDTH, activation="tanh", **options)


def functional_block():
    h = inputs = keras.Input((WIDTH,))
    for _ in range(4):
        h = dense()(h)
    return keras.Model(inputs, inputs + h)


def deep_model(wrap, depth=10):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((WIDTH,)), *(wrap(functional_block()) for _ in range(depth))]
    )


def mixed_model(wrap, seed):
    """Layers of one class of which only some are wrapped, custom layers, and models as blocks."""
    keras.utils.set_random_seed(seed)
    shared = wrap(dense())
    h = inputs = keras.Input((WIDTH,))
    for layer in (
        dense(),
        shared,
        dense(),
        wrap(Deep(0.5)),
        Deep(),
        wrap(keras.Sequential([dense(), wrap(dense())])),
        wrap(functional_block()),
        functional_block(),
        shared,
    ):
        h = layer(h)
    return keras.Model(inputs, h)


def gradients(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x, training=True) ** 2) + sum(model.losses)
    return tape.gradient(loss, model.trainable_variables)


def wrapped_layers(model):
    return ["checkpointed" in layer.get_config() for layer in model.layers]


@pytest.fixture
def x():
    return normal(ROWS, WIDTH)


def test_the_layer_itself_is_returned_with_its_weights_and_name():
    layer, other = dense(name="mine"), dense()
    layer.build((None, WIDTH))
    kernel = layer.kernel
    assert checkpointed(checkpointed(layer)) is layer
    assert isinstance(layer, layers.Dense)
    assert layer.kernel is kernel
    assert layer.name == "mine"
    assert type(other) is layers.Dense


@pytest.mark.parametrize("mode", [plain, tf.function])
def test_saves_memory_in_a_model(mode, x):
    def make_step(wrap):
        model = deep_model(wrap)
        step = mode(lambda h: gradients(model, h))
        return lambda: step(x)

    assert_saves(make_step, 1.8)


def test_layers_of_a_finished_model_can_be_wrapped(x):
    model = deep_model(plain)
    before = peak(gradients, model, x)
    for layer in model.layers:
        checkpointed(layer)
    assert peak(gradients, model, x) < before / 2


def test_a_decorated_call_method(x):
    def make_step(wrap):
        class Decorated(Deep):
            @wrap
            def call(self, x, training=False):
                return super().call(x) * (2.0 if training else 1.0)

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((WIDTH,)), *(Decorated() for _ in range(8))])
        return lambda: gradients(model, x)

    assert_saves(make_step, 3)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")  # its blocks are tiny
@pytest.mark.parametrize("mode", [plain, tf.function])
def test_masks_training_and_losses_are_as_plain(mode):
    class Penalized(keras.Layer):
        supports_masking = True

        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.sin(x) ** 2))
            return tf.tanh(x)

    def run(wrap):
        keras.utils.set_random_seed(0)
        ids = keras.Input((6,), dtype="int32")
        h = wrap(layers.Embedding(9, WIDTH, mask_zero=True))(ids)
        h = wrap(dense(activity_regularizer="l2", kernel_regularizer="l1"))(h)
        h = wrap(layers.MultiHeadAttention(2, 8, dropout=0.2))(h, h)
        h = wrap(layers.GlobalAveragePooling1D())(wrap(Penalized())(h))
        h = wrap(keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)]))(h)
        model = keras.Model(ids, h)
        batch = tf.constant(np.random.default_rng(0).integers(1, 9, (64, 6)) * (np.arange(6) < 4))
        found = mode(lambda ids: gradients(model, ids))(batch)
        largest = max(np.abs(tf.convert_to_tensor(g)).max() for g in found)
        # Some gradients are zero but for rounding, so all are judged on one scale.
        flat = [tf.reshape(g, [-1]) / largest for g in map(tf.convert_to_tensor, found)]
        return tf.concat(flat, 0), [v.numpy() for v in model.non_trainable_variables]

    assert_as_plain(run, 1e-4)


def test_lora_on_a_quantized_layer(x):
    def run(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((WIDTH,)), wrap(dense()), wrap(dense())])
        model.quantize("int8")
        for layer in model.layers:
            assert layer.quantization_mode == "int8"
            layer.enable_lora(4)
        assert wrapped_layers(model) == [wrap is checkpointed] * 2
        return gradients(model, x)

    assert_as_plain(run)


def test_fit_gives_the_plain_weights(x):
    def run(wrap):
        model = deep_model(wrap, depth=3)
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(x.numpy(), x.numpy(), batch_size=900, shuffle=False, verbose=0)
        return model.get_weights()

    assert_as_plain(run, 1e-4)


@pytest.mark.parametrize(("writer", "reader"), [(plain, checkpointed), (checkpointed, plain)])
def test_weights_files_are_interchangeable(writer, reader, x, tmp_path):
    source, target = mixed_model(writer, seed=1), mixed_model(reader, seed=2)
    source.save_weights(tmp_path / "model.weights.h5")
    target.load_weights(tmp_path / "model.weights.h5")
    assert_close(target(x), source(x), 0)


def through_a_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        cloned,
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.deepcopy(model),
    ],
    ids=["file", "clone", "pickle", "deepcopy"],
)
def test_a_duplicate_has_the_same_layers_wrapped(duplicate, x, tmp_path):
    model = mixed_model(checkpointed, seed=1)
    if duplicate is not cloned:  # `clone_model` builds a new outermost model
        checkpointed(model)
    twin = duplicate(model, tmp_path)
    assert wrapped_layers(twin) == wrapped_layers(model)
    assert type(twin) is type(model)
    assert_close(twin(x), model(x), 0)


def test_a_compiled_model_loads_with_its_optimizer(x, tmp_path):
    model = checkpointed(deep_model(checkpointed, depth=1))
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(x, x)
    loaded = through_a_file(model, tmp_path)
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)


def test_an_unregistered_class_loads_from_custom_objects_only(x, tmp_path):
    model = keras.Sequential([keras.Input((WIDTH,)), checkpointed(Unregistered(0.5))])
    with pytest.raises(TypeError, match="Could not locate class 'Unregistered'"):
        through_a_file(model, tmp_path)
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Unregistered": Unregistered})
    assert wrapped_layers(loaded) == [True]
    assert_close(loaded(x), model(x), 0)


def test_an_exported_model_gives_the_same_results(x, tmp_path):
    model = deep_model(checkpointed, depth=1)
    model.export(tmp_path / "exported", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "exported")
    assert_close(loaded.serve(x), model(x))


STORED = """{
    "module": "memsaver", "class_name": "Dense",
    "registered_name": "memsaver>Checkpointed",
    "config": {
        "name": "stored", "units": 3,
        "checkpointed": {"module": "keras.layers", "class_name": "Dense", "registered_name": null}
    },
    "build_config": {"input_shape": [null, 5]}
}"""


def test_the_stored_format_is_read_and_written():
    checkpointed(dense())
    stored = json.loads(STORED)
    layer = keras.saving.deserialize_keras_object(stored)
    assert isinstance(layer, layers.Dense)
    assert layer.kernel.shape == (5, 3)
    written = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    written["config"] = {key: written["config"][key] for key in stored["config"]}
    assert written == stored


@pytest.mark.skipif(
    "quantization_config" not in keras.layers.Dense(1).get_config(),
    reason="this Keras cannot read the Dense layers that a newer one has saved",
)
def test_a_file_of_the_first_release_loads_and_saves_memory(x):
    model = keras.saving.load_model(ROOT / "tests" / "data" / "layers_of_release_0_1.keras")
    assert wrapped_layers(model) == [True] * 7
    assert_close(model(tf.ones((1, WIDTH))), tf.constant([[0.1184124]]))  # as that release gave
    inner = [layer for block in model.layers[:-1] for layer in block.layers]
    unwrapped = keras.Sequential([keras.Input((WIDTH,)), *inner, model.layers[-1]])
    assert peak(gradients, model, x) < peak(gradients, unwrapped, x) / 2


def run_python(code, *args, **environment):
    environment = {**os.environ, **environment}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


LOAD_AND_MEASURE = """
import sys
{imports}
model = keras.saving.load_model(sys.argv[1])

import tensorflow as tf
from tests.helpers.blocks import ROWS, WIDTH, normal
from tests.helpers.steps import assert_close, peak, peak

def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    return tape.gradient(loss, model.trainable_variables)

print(peak(step, normal(ROWS, WIDTH)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import memsaver, keras",
        pytest.param("import keras, memsaver", marks=pytest.mark.slow),
        pytest.param("import memsaver, tensorflow, keras", marks=pytest.mark.slow),
    ],
)
def test_a_fresh_process_loads_it_and_still_saves_memory(imports, x, tmp_path):
    deep_model(checkpointed).save(tmp_path / "model.keras")
    result = run_python(LOAD_AND_MEASURE.format(imports=imports), tmp_path / "model.keras")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < peak(gradients, deep_model(plain), x) / 2


@pytest.mark.slow
def test_another_keras_backend_is_refused():
    pytest.importorskip("jax")  # Keras' NumPy backend needs it too
    code = "import keras, memsaver; memsaver.checkpointed(keras.layers.Dense(1))"
    assert "KERAS_BACKEND=tensorflow" in run_python(code, KERAS_BACKEND="numpy").stderr
