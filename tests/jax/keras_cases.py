"""Keras on its JAX backend. test_keras.py runs these."""

import copy
import json
import logging

import jax
import keras
import numpy as np
import pytest
from keras import layers

import memsaver
from memsaver import cli
from tests.helpers.jax_steps import assert_close

BATCH = 1024
X = np.random.default_rng(0).normal(size=(2 * BATCH + 300, 32)).astype("float32")
Y = np.sin(X)


def mlp(depth=12, noisy=False, wrap=lambda block: block):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(32, "tanh") for _ in range(depth)]
    if noisy:
        parts[1:1] = [layers.BatchNormalization(), layers.Dropout(0.1)]
    blocks = [wrap(keras.Sequential(parts[at : at + 4])) for at in range(0, len(parts), 4)]
    return keras.Sequential([keras.Input((32,)), *blocks])


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", **options)
    return model


def fitted(model, **options):
    history = model.fit(X, Y, BATCH, shuffle=False, verbose=0, **options).history
    weights = [v.value for v in model.variables + model.optimizer.variables]
    return {name: np.array(values) for name, values in history.items()}, weights


def peak(model):
    return memsaver.measure(model.train_on_batch, X[:BATCH], Y[:BATCH], runs=1).peak_bytes


@pytest.mark.slow
def test_fit_with_validation_and_a_short_last_batch_is_as_plain_and_plans_once(caplog):
    plain, planned = (compiled(mlp(noisy=True), metrics=["mae"]) for _ in range(2))
    assert memsaver.checkpoint_model(planned) is planned
    options = {"epochs": 2, "validation_data": (X[:64], Y[:64])}
    with caplog.at_level(logging.INFO, "memsaver"):
        assert_close(fitted(planned, **options), fitted(plain, **options), 1e-3)
    assert len(caplog.records) == 1
    assert "dense" in memsaver.plan_of(planned).report()


class Custom(keras.Sequential):
    def train_step(self, state, data):
        logs, state = super().train_step(state, (data[0], -data[1]))
        return logs | {"twice": 2 * logs["loss"]}, state


def with_lora():
    model = mlp()
    for block in model.layers:
        for layer in block.layers:
            layer.enable_lora(2)
            layer.bias.trainable = False
    return model


def mixed():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        return mlp()
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options", "tolerance"),
    [
        (lambda: Custom([keras.Input((32,)), mlp()]), {"steps_per_execution": 2}, 1e-4),
        (with_lora, {}, 1e-4),
        (mixed, {}, 5e-2),
    ],
    ids=["custom", "lora", "mixed"],
)
def test_a_kind_of_model_fits_as_plain(build, options, tolerance):
    plain = compiled(build(), **options)
    planned = compiled(memsaver.checkpoint_model(build()), **options)
    assert_close(fitted(planned), fitted(plain), tolerance)
    if not options:  # Keras' `train_on_batch` takes one step for each execution
        assert peak(planned) < 0.7 * peak(plain)


@pytest.mark.slow
def test_a_budget_holds_in_train_on_batch_and_in_a_copy_until_it_is_turned_off():
    plain, planned = compiled(mlp()), memsaver.checkpoint_model(compiled(mlp()), budget=0.6)
    twin, most = copy.deepcopy(planned), peak(plain)
    assert max(peak(planned), peak(twin)) <= 0.6 * most
    assert_close(planned.get_weights(), plain.get_weights(), 1e-4)
    assert peak(memsaver.checkpoint_model(planned, checkpoints=None)) == most


def test_a_refused_budget_leaves_the_model_its_weights():
    model = memsaver.checkpoint_model(compiled(mlp(2)), budget="1KiB")
    before = model.get_weights()
    with pytest.raises(memsaver.BudgetError):
        fitted(model)
    assert_close(model.get_weights(), before, 0)
    assert int(model.optimizer.iterations) == 0


def test_what_cannot_be_planned_is_refused():
    with pytest.raises(ValueError, match="jit_compile=True"):
        memsaver.checkpoint_model(compiled(mlp(1), jit_compile=False))
    with pytest.raises(ValueError, match="jit_compile=True"):
        fitted(compiled(memsaver.checkpoint_model(mlp(1)), run_eagerly=True))
    model = compiled(mlp(1))
    with pytest.raises(ValueError, match=r"memsaver\.checkpointed"):
        memsaver.checkpoint_model(model, checkpoints=model.layers)
    with pytest.raises(ValueError, match="known sizes"):
        memsaver.plan(model, *model.inputs * 2)


@pytest.mark.slow
def test_a_plan_from_shapes_applies_in_fit():
    model, shape = compiled(mlp()), jax.ShapeDtypeStruct((BATCH, 32), "float32")
    plan = memsaver.plan(model, shape, shape)
    fitted(memsaver.checkpoint_model(model, checkpoints=plan))
    assert sorted(memsaver.plan_of(model).schedule) == sorted(plan.schedule)
    assert memsaver.plan_of(model).peak_bytes == pytest.approx(plan.peak_bytes, rel=0.02)
    assert plan.peak_bytes < plan.baseline_bytes


class Calls(layers.Layer):
    def __init__(self, inner, wrap):
        super().__init__()
        self.inner, self.forward = inner, wrap(lambda x, training: inner(x, training=training))

    def call(self, x, training=False):
        return self.forward(x, training)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX")
@pytest.mark.parametrize("around", [lambda inner, wrap: wrap(inner), Calls])
def test_a_checkpointed_block_hands_on_its_state_its_losses_and_its_mask(around):
    def trained(wrap):
        keras.utils.set_random_seed(0)
        inner = keras.Sequential(
            [
                layers.Embedding(5, 8, mask_zero=True),
                layers.Dense(8, activity_regularizer="l2"),
                layers.BatchNormalization(),
                layers.Dropout(0.2),
            ]
        )
        tokens = keras.Input((4,), dtype="int32")
        inner.build(tokens.shape)

        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.block, self.pool = around(inner, wrap), layers.GlobalAveragePooling1D()

            def call(self, x, training=False):
                return self.pool(self.block(x, training=training))

        model, x = compiled(Model()), np.array([[1, 2, 0, 0], [3, 4, 1, 0]])
        losses = [model.train_on_batch(x, Y[:2, :8]) for _ in range(2)]
        return np.array(losses), [v.value for v in model.variables]

    assert_close(trained(memsaver.checkpointed), trained(lambda block: block), 1e-3)


@pytest.mark.slow
def test_checkpointed_layers_save_memory_or_warn_and_are_loaded_again(tmp_path, recwarn):
    mlp(16, wrap=memsaver.checkpointed).save(tmp_path / "model.keras")
    model, most = (
        compiled(keras.saving.load_model(tmp_path / "model.keras")),
        peak(compiled(mlp(16))),
    )
    saves = peak(model) < 0.7 * most
    assert saves != any("before JAX" in str(warning.message) for warning in recwarn)
    assert peak(memsaver.checkpoint_model(model)) < 0.7 * most


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 1), (2, 2)], ids=["data", "model"])
def test_a_distribution_keeps_its_shardings_and_the_budget_is_for_each_device(shape):
    mesh = keras.distribution.DeviceMesh(shape, ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["kernel"] = (None, "model")
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        plain, planned = compiled(mlp()), memsaver.checkpoint_model(compiled(mlp()), budget=0.7)
        found, expected = fitted(planned), fitted(plain)
        assert_close(found, expected, 1e-4)
        assert [w.sharding for w in found[1]] == [w.sharding for w in expected[1]]
        assert peak(planned) <= 0.7 * peak(plain)


def command(capsys, line):
    status = cli.main([*line.split(), "--json"])
    said = capsys.readouterr()
    assert status == 0, said.err
    return json.loads(said.out)


def test_the_command_saves_a_plan_that_applies_in_fit(capsys, tmp_path):
    source, path = "tests.helpers.cli_models:classifier", tmp_path / "plan.json"
    answer = command(capsys, f"plan {source} --batch {BATCH} --save {path}")
    assert answer["settings"]["xla"] and answer["peak_bytes"] < answer["baseline_bytes"]

    from tests.helpers.cli_models import classifier

    model = memsaver.checkpoint_model(classifier(), checkpoints=memsaver.Plan.load(path))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(X[:BATCH, :16], np.zeros(BATCH, "int64"), batch_size=BATCH, verbose=0)
    assert memsaver.plan_of(model).peak_bytes == pytest.approx(answer["peak_bytes"], rel=0.02)
    assert cli.main(["plan", source, "--no-xla"]) == 1


def test_the_command_takes_a_model_with_only_a_train_step_and_its_batch(capsys):
    answer = command(capsys, "plan tests.helpers.cli_models:own_step")
    assert answer["settings"]["batch"] == 2048
    assert answer["peak_bytes"] < 0.7 * answer["baseline_bytes"]


@pytest.mark.slow
def test_sweep_measures_and_the_largest_batch_fits(capsys):
    model = compiled(mlp())
    before = model.get_weights()
    plain, planned = memsaver.commands.sweep(model, batch=BATCH, points=1, measure=True).points
    assert planned.measured_peak_bytes < 0.7 * plain.measured_peak_bytes
    assert_close(model.get_weights(), before, 0)

    found = memsaver.commands.max_batch(model, memory="4MiB")
    assert found.batch > found.plain_batch
    x = np.zeros((found.batch, 32), "float32")
    memsaver.checkpoint_model(model, budget=found.budget_bytes)
    assert memsaver.measure(model.train_on_batch, x, x, runs=1).peak_bytes <= found.budget_bytes
    line = "plan tests.helpers.cli_models:two_heads --device gpu --precision bf16"
    assert command(capsys, line)["settings"]["device"] == "GPU:0"


def test_evaluate_and_predict_stay_within_the_budget():
    def built():
        keras.utils.set_random_seed(0)
        wide = [layers.Dense(4096, "tanh"), layers.Dense(32)]
        return compiled(keras.Sequential([keras.Input((32,)), *wide]), metrics=["mae"])

    def run(model):
        return model.evaluate(X, Y, 2048, verbose=0), model.predict(X, 2048, verbose=0)

    planned = memsaver.checkpoint_model(built(), budget="8MiB")
    assert_close(*(list(map(np.asarray, run(model))) for model in (planned, built())))
    for kind in ("test", "predict"):
        step = getattr(planned, f"make_{kind}_function").step
        assert step.latest_plan.peak_bytes <= 8 * 2**20 < step.latest_plan.baseline_bytes
