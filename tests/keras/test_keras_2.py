"""Keras 2 (`tf_keras`) through every entry point."""

import copy
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import memsaver
from memsaver import checkpointed, commands
from memsaver.keras import private
from memsaver.tf.analysis.places import Places
from tests.helpers import ROOT, keras_2_models
from tests.helpers.blocks import assert_as_plain, normal, plain
from tests.helpers.keras_2_models import WIDTH, mlp
from tests.helpers.steps import X, assert_close, peak

MODELS = "tests.helpers.keras_2_models"
slow = pytest.mark.slow


@tf_keras.saving.register_keras_serializable("tests")
class Gated(layers.Layer):
    """Needs AutoGraph, `training`, and the config that Keras writes for it."""

    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain, self.supports_masking = gain, True

    def build(self, shape):
        self.scale = self.add_weight("scale", shape[-1:])

    def call(self, x, training=False):
        if tf.reduce_sum(self.scale**2) > 0:
            x = tf.sin(x * self.scale)
        return x * (self.gain if training else 1.0)


class OwnStep(tf_keras.Sequential):
    def train_step(self, data):
        x = tf.nest.flatten(data)[0]
        return super().train_step((-x, x))


def compiled(model, **options):
    model.compile(tf_keras.optimizers.SGD(0.1, 0.9), "mse", **options)
    return model


def blocks_model(wrap):
    tf_keras.utils.set_random_seed(0)
    h = inputs = tf_keras.Input((WIDTH,))
    for _ in range(5):
        inner = [layers.Dense(WIDTH), *(layers.Activation("tanh") for _ in range(6))]
        h = wrap(tf_keras.Sequential([*inner, layers.BatchNormalization()]))(h)
    return tf_keras.Model(inputs, h)


def mixed_model(wrap, seed=0, custom=Gated):
    tf_keras.utils.set_random_seed(seed)
    inner = tf_keras.Input((4,))
    functional = tf_keras.Model(inner, layers.Dense(4)(inner))
    stack = tf_keras.Sequential([layers.Dense(4), wrap(layers.Dense(4))])
    h = inputs = tf_keras.Input((4,))
    shared = wrap(layers.Dense(4))
    for layer in (
        shared,
        layers.Dense(4),
        wrap(custom(0.5)),
        wrap(functional),
        wrap(stack),
        shared,
    ):
        h = layer(h)
    return tf_keras.Model(inputs, h)


def wrapped_layers(model):
    return ["checkpointed" in layer.get_config() for layer in private.all_layers(model)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (mlp, {"steps_per_execution": 2, "metrics": ["mae"]}),
        (mlp, {"jit_compile": True}),
        (lambda: OwnStep(mlp().layers), {}),
    ],
    ids=["stock", "xla", "custom"],
)
def test_fit_with_a_short_last_batch_is_as_plain_in_less_memory(build, options):
    x = np.concatenate([X, X[::-1], X[:700]])

    def trained(prepare):
        model = compiled(prepare(build()), **options)
        history = model.fit(x, np.sin(x), 2048, epochs=2, shuffle=False, verbose=0).history
        return model, (history, model.get_weights(), model.optimizer.iterations)

    (base, expected), (model, found) = trained(plain), trained(memsaver.checkpoint_model)
    assert_close(found, expected, 1e-3)
    assert memsaver.plan_of(model).overhead > 0
    model.steps_per_execution = base.steps_per_execution = 1  # as `train_on_batch` needs
    if "jit_compile" not in options:  # the allocator does not see inside XLA's buffer
        assert peak(model.train_on_batch, X, X) < peak(base.train_on_batch, X, X) / 1.8


@slow
def test_a_dataset_of_unknown_length_ends_with_one_update_for_each_batch():
    batches = tf.data.Dataset.from_tensors((X[:8], X[:8])).repeat(5).filter(lambda *_: True)
    model = compiled(memsaver.checkpoint_model(mlp(1)), steps_per_execution=2)
    model.fit(batches, steps_per_epoch=8, verbose=0)
    assert int(model.optimizer.iterations) == 5


def test_a_plan_with_layers_as_checkpoints_applies_and_is_undone():
    model = compiled(mlp())
    plan = memsaver.plan(model, X, X, checkpoints=model.layers[3::4])
    assert any(model.layers[3].name in name for name in plan.checkpoints)
    memsaver.checkpoint_model(model, checkpoints=plan)
    assert peak(model.train_on_batch, X, X) < 0.75 * plan.baseline_bytes
    memsaver.checkpoint_model(model, checkpoints=None)
    assert peak(model.train_on_batch, X, X) > 0.85 * plan.baseline_bytes


def test_an_op_is_placed_at_the_users_line():
    model = mlp(1)
    graph = tf.function(lambda x: model(x)).get_concrete_function(X).graph
    (product,) = (op for op in graph.get_operations() if op.type == "MatMul")
    assert "test_keras_2.py:" in Places([product]).locate(0).source


def test_eager_training_is_refused():
    with pytest.raises(ValueError, match="run_eagerly=True"):
        memsaver.checkpoint_model(compiled(mlp(1), run_eagerly=True))


@pytest.mark.parametrize("eager", [pytest.param(False, marks=slow), True])
def test_checkpointed_blocks_train_as_plain_in_less_memory(eager):
    base, model = (compiled(blocks_model(w), run_eagerly=eager) for w in (plain, checkpointed))
    assert peak(model.train_on_batch, X, X) < peak(base.train_on_batch, X, X) / 1.8
    assert_close(model.get_weights(), base.get_weights(), 1e-3)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")  # its blocks are tiny
def test_autograph_training_and_masks_reach_a_checkpointed_layer():
    def run(wrap):
        class Decorated(layers.Layer):
            @wrap
            def call(self, x, mask=None):
                return x * tf.cast(mask, x.dtype)[..., None]

        tf_keras.utils.set_random_seed(0)
        embedding = wrap(layers.Embedding(9, 4, mask_zero=True))
        each_step = layers.TimeDistributed(wrap(Gated(3.0)))
        model = tf_keras.Sequential([embedding, Decorated(), each_step])
        return tf.function(lambda ids: model(ids, training=True))(tf.constant([[1, 2, 0]]))

    assert_as_plain(run)


def through(name):
    def duplicate(model, folder):
        model.save(str(folder / name))
        return tf_keras.models.load_model(str(folder / name))

    return duplicate


def cloned(model, _):
    clone = tf_keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    ("duplicate", "custom"),
    [
        pytest.param(through("model.keras"), Gated, id="keras"),
        pytest.param(through("model.h5"), Gated, id="h5"),
        # Keras 2 traces `Gated` without AutoGraph for this format, with or without memsaver.
        pytest.param(through("saved"), layers.LeakyReLU, id="SavedModel", marks=slow),
        pytest.param(cloned, Gated, id="clone"),
        pytest.param(lambda model, _: pickle.loads(pickle.dumps(model)), Gated, id="pickle"),
        pytest.param(lambda model, _: copy.deepcopy(model), Gated, id="deepcopy"),
    ],
)
def test_a_duplicate_has_the_same_layers_wrapped(duplicate, custom, tmp_path):
    model, x = mixed_model(checkpointed, custom=custom), normal(3, 4)
    twin = duplicate(model, tmp_path)
    assert wrapped_layers(twin) == wrapped_layers(model)
    assert_close(twin(x, training=True), model(x, training=True), 0)


def test_a_layer_can_be_pickled():
    layer = checkpointed(Gated(0.5))
    twin = pickle.loads(pickle.dumps(layer))
    assert (type(twin), twin.gain) == (type(layer), 0.5)


@pytest.mark.parametrize("name", ["model.weights.h5", "weights.h5", "checkpoint"])
def test_weights_files_are_interchangeable(name, tmp_path):
    source, target = mixed_model(checkpointed, seed=1), mixed_model(plain, seed=2)
    source.save_weights(str(tmp_path / name))
    target.load_weights(str(tmp_path / name))
    assert_close(target.get_weights(), source.get_weights(), 0)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("name", ["model.keras", "model.h5", pytest.param("saved", marks=slow)])
def test_a_saved_model_holds_nothing_of_checkpoint_model(name, tmp_path):
    model = memsaver.checkpoint_model(compiled(mlp(1)))
    model.train_on_batch(X[:8], X[:8])
    model.save(str(tmp_path / name))
    assert not any(b"memsaver" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
    assert_close(tf_keras.models.load_model(str(tmp_path / name))(X), model(X))


def test_the_command_compiles_a_model_with_its_own_keras():
    options = {"precision": "bf16", "metrics": "accuracy", "optimizer": "sgd"}
    report = " ".join(commands.plan(f"{MODELS}:classifier", batch=4096, **options).report().split())
    assert all(word in report for word in ("mixed_bfloat16", "sparse_categorical", "SGD"))
    assert tf_keras.mixed_precision.global_policy().name == "float32"


def test_the_command_builds_a_subclassed_model():
    plan = commands.plan(f"{MODELS}:Subclassed", input_shape=4, precision="bf16")
    assert "mixed_bfloat16" in plan.report()


def test_the_command_names_the_way_to_plan_a_keras_2_file(tmp_path):
    mixed_model(plain).save(str(tmp_path / "old.keras"))
    with pytest.raises(ValueError, match=r"Keras 2 file.*module:function"):
        commands.plan(tmp_path / "old.keras")


@slow
@pytest.mark.parametrize(
    "optimizer",
    [
        tf_keras.optimizers.Adam,
        tf_keras.optimizers.legacy.Adam,
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam()),
    ],
    ids=["adam", "legacy", "scaled"],
)
def test_sweep_measures_and_leaves_the_state_as_it_was(optimizer):
    model = mlp(10)
    model.compile(optimizer(), "mse")
    weights = model.get_weights()
    base, planned = commands.sweep(model, batch=2048, points=1, measure=True).points
    assert planned.measured_peak_bytes < 0.8 * base.measured_peak_bytes
    assert_close(model.get_weights(), weights, 0)
    assert not any(np.any(variable) for variable in model.optimizer.variables())
    assert not getattr(model.optimizer, "dynamic_counter", 0)


@slow
def test_the_largest_batch_trains_within_the_memory():
    model = keras_2_models.classifier()
    model.compile("adam", "sparse_categorical_crossentropy")
    found = commands.max_batch(model, memory="32MiB")
    assert found.batch > found.plain_batch
    memsaver.checkpoint_model(model, budget=found.budget_bytes)
    x, y = normal(found.batch, WIDTH), tf.zeros(found.batch, tf.int64)
    # As `fit` calls it. Keras 2's `train_on_batch` first builds a dataset, which copies the batch.
    batches = iter(tf.data.Dataset.from_tensors((x, y)).repeat())
    step_bytes = peak(model.make_train_function(), batches)
    held = [x, y, *model.variables, *model.optimizer.variables]
    assert step_bytes + sum(tensor.numpy().nbytes for tensor in held) <= 32 * 2**20


def output_of(*words, python=sys.executable):
    done = subprocess.run([python, *map(str, words)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@slow
@pytest.mark.parametrize("imports", ["memsaver, tf_keras", "tf_keras, memsaver"])
def test_a_fresh_process_loads_a_checkpointed_layer(imports, tmp_path):
    mixed_model(checkpointed).save(str(tmp_path / "model.keras"))
    code = f"import sys, {imports}; print(tf_keras.models.load_model(sys.argv[1]).to_json())"
    assert "memsaver>Checkpointed" in output_of("-c", code, tmp_path / "model.keras")


@slow
def test_precision_reaches_a_function_that_imports_keras_2_itself(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(f"def build():\n    from {MODELS} import mlp\n    return mlp(1)\n")
    code = (
        "import sys, memsaver; plan = memsaver.commands.plan(sys.argv[1], precision='bf16');"
        "print('mixed_bfloat16' in plan.report())"
    )
    assert output_of("-c", code, f"{script}:build") == "True"


@slow
def test_keras_3_users_never_get_keras_2_imported():
    code = """
import sys, keras, memsaver
model = keras.Sequential([keras.Input((2,)), memsaver.checkpointed(keras.layers.Dense(2))])
model.compile("sgd", "mse")
x = keras.ops.ones((2, 2))
memsaver.checkpoint_model(model, checkpoints=model.layers).train_on_batch(x, x)
memsaver.commands.plan(model).report()
print("tf_keras" in sys.modules)
"""
    assert output_of("-c", code) == "False"


@slow
def test_a_bert_of_transformers_trains_as_plain_in_less_memory():
    python = os.environ.get("MEMSAVER_TRANSFORMERS_PYTHON")
    if not python:
        pytest.skip("MEMSAVER_TRANSFORMERS_PYTHON names no environment: see .ci/full")
    runs = json.loads(output_of("-m", "tests.helpers.bert_run", python=python))
    base = runs.pop("plain")
    assert len(runs) == 2
    for run in runs.values():
        np.testing.assert_allclose(run["losses"], base["losses"], rtol=1e-4)
        np.testing.assert_allclose(run["logits"], base["logits"], atol=1e-4)
        assert run["peak_bytes"] < base["peak_bytes"] / 2.5
