"""What a `BudgetError` offers, against the plans that the same step gets without a budget."""

import keras
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.graphs import small_graph
from tests.helpers.peaks import MOST_WITH_A_WARNING


def unet_3d(size):
    def block(h, width, strides=1):
        h = keras.layers.Conv3D(width, 3, strides, "same")(h)
        return keras.layers.LeakyReLU()(keras.layers.GroupNormalization(-1)(h))

    x = keras.Input((size, size, size, 1))
    skip = block(x, 8)
    h = keras.layers.Conv3DTranspose(8, 2, 2)(block(skip, 16, 2))
    model = keras.Model(x, block(keras.layers.Concatenate()([h, skip]), 1))
    model.compile("sgd", "mse", jit_compile=False)
    return model


def refusal(*args, **options):
    with pytest.raises(memsaver.BudgetError) as caught:
        memsaver.plan(*args, budget=2, **options)
    return caught.value


def assert_offers_the_lowest_peak(*args, **options):
    error = refusal(*args, **options)
    lowest = error.lowest_peak_bytes
    for mode in ("auto", "memory"):
        assert lowest <= memsaver.plan(*args, checkpoints=mode, **options).peak_bytes
    assert memsaver.plan(*args, budget=lowest, **options).peak_bytes <= lowest
    return error


@pytest.mark.parametrize("max_overhead", [None, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_no_plan_of_a_bare_graph_is_below_the_figure(seed, max_overhead):
    assert_offers_the_lowest_peak(small_graph(seed), max_overhead=max_overhead)


def test_no_plan_of_a_volume_is_below_the_figure():
    volume = tf.TensorSpec((1, 24, 24, 24, 1))
    error = assert_offers_the_lowest_peak(
        unet_3d(24), volume, volume, split=False, max_overhead=0.1
    )
    assert "leaves room for" in str(error)


@pytest.mark.parametrize(("batch", "advice"), [(1, "smaller inputs"), (2, "a smaller batch")])
def test_a_smaller_batch_is_advised_only_if_there_is_one(batch, advice):
    def step(x):
        return tf.gradients(tf.sin(tf.sin(x)), x)

    x = tf.TensorSpec((batch, 2**16))
    assert str(refusal(step, x)).endswith(f"or use {advice}.")
    assert batch > 1 or "batch" not in memsaver.plan(step, x).report().partition("These figures")[0]


@pytest.mark.slow
def test_a_volume_trains_under_a_budget_that_its_default_plan_meets(recwarn):
    model, volume = unet_3d(48), tf.ones((1, 48, 48, 48, 1))
    lowest = refusal(model, volume, volume).lowest_peak_bytes
    default = memsaver.plan(model, volume, volume).peak_bytes
    for budget in (lowest, max(default, lowest)):
        memsaver.checkpoint_model(model, budget=budget)
        peak = memsaver.measure(model.train_on_batch, volume, volume).peak_bytes
        has_warned = any("budget" in str(warning.message) for warning in recwarn)
        assert peak <= (MOST_WITH_A_WARNING if has_warned else 1) * budget
    assert lowest <= default + 2**20
