"""Keras on PyTorch."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

import memsaver
from tests.helpers.torch_steps import MIB, assert_equal, peak_of

WORDS = 4096
IDS = np.random.default_rng(0).integers(WORDS, size=(12, 256))
IMAGES = np.random.default_rng(0).normal(size=(48, 32, 32, 3)).astype("float32")


def language_model():
    body = [layers.Embedding(WORDS, 32, mask_zero=True), layers.Dropout(0.1)]
    body += [layers.Dense(32, "tanh", activity_regularizer="l2"), layers.Dense(WORDS)]
    return keras.Sequential([keras.Input((256,), dtype="int32"), *body]), IDS, IDS, 4


def image_model():
    body = [
        layer
        for _ in range(8)
        for layer in (
            layers.Conv2D(16, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
        )
    ]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((32, 32, 3)), *body, *head]), IMAGES, IDS[0, :48] % 10, 16


def compiled(make):
    keras.utils.set_random_seed(0)
    model, *data = make()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    return model, *data


def by_layers(model):
    for layer in model.layers:
        memsaver.checkpointed(layer)


@pytest.mark.parametrize(
    ("make", "line", "saving"),
    [
        (language_model, memsaver.checkpoint_model, 4),
        (image_model, memsaver.checkpoint_model, 2),
        (image_model, by_layers, 1.1),
    ],
)
def test_fit_gives_the_same_weights_and_metrics_in_less_memory(make, line, saving, tmp_path):
    def train(line):
        model, x, y, batch = compiled(make)
        line(model)
        peak_bytes = peak_of(lambda: model.fit(x, y, batch, validation_data=(x, y), verbose=0))
        logs = torch.tensor(list(model.history.history.values()))
        model.save(tmp_path / "model.keras")
        predicted = keras.saving.load_model(tmp_path / "model.keras").predict(x, batch, verbose=0)
        found = [predicted, model.predict(x, batch, verbose=0), *model.get_weights()]
        return [logs, *map(torch.tensor, found)], peak_bytes

    (expected, plain_bytes), (found, peak_bytes) = map(train, (id, line))
    assert_equal(found, expected, 2e-3)
    assert peak_bytes * saving < plain_bytes


def test_it_is_planned_measured_and_undone():
    model, x, y, _ = compiled(language_model)
    assert memsaver.plan(model, x, y, budget="16MiB").peak_bytes <= 16 * MIB
    memsaver.checkpoint_model(model, budget="16MiB")
    assert memsaver.measure(model.train_on_batch, x, y, runs=1).peak_bytes <= 16 * MIB
    assert memsaver.plan_of(model).baseline_bytes > 100 * MIB
    memsaver.checkpoint_model(model, checkpoints=None)
    assert memsaver.measure(model.train_on_batch, x, y, runs=1).peak_bytes > 100 * MIB


def test_a_sweep_measures_what_it_predicts():
    model, *_ = compiled(image_model)
    plain, planned = memsaver.commands.sweep(model, batch=32, points=1, measure=True).points
    assert planned.measured_peak_bytes < plain.measured_peak_bytes / 2
