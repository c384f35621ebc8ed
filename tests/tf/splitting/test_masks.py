"""A chunk of queries skips the keys that a mask hides, and only where that is exact."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.masks import (
    CAUSAL,
    HEADS,
    KEYS,
    LENGTH,
    MASKS,
    OPEN,
    OUTLIERS,
    WIDTH,
    WINDOW,
    by_queries,
)
from tests.helpers.passes import normal
from tests.helpers.splits import assert_same, forced

SEED = tf.constant([1, 2])


def penalty(mask, size, dtype=tf.float32):
    return (1 - tf.cast(mask, dtype)) * -size


def dropped(weights):
    return tf.nn.experimental.stateless_dropout(weights, 0.25, SEED, rng_alg="philox")


def selected(scores, mask, bias):
    return tf.nn.softmax(tf.where(mask, scores, -1e9))


# Each makes the weights from the scores, a boolean mask and a learned bias.
KINDS = {
    "select": selected,
    "minus 1e4": lambda s, m, b: tf.nn.softmax(s + penalty(m, 1e4)),
    "dropout": lambda s, m, b: dropped(selected(s, m, b)),
    "bias": lambda s, m, b: tf.nn.softmax(s + b + penalty(m, 1e9)),
    "minus infinity": lambda s, m, b: tf.nn.softmax(tf.where(~m, -np.inf, s) / 0.7),
    "subtracted": lambda s, m, b: tf.nn.softmax(s - 1e9 * tf.cast(~m, s.dtype)),
    "capped": lambda s, m, b: selected(5 * tf.tanh(s / 5), m, b),
    "zeroed after": lambda s, m, b: keras.layers.Softmax()(s, mask=m),
    "half": lambda s, m, b: tf.cast(
        tf.nn.softmax(tf.cast(s, tf.float16) + penalty(m, 6e4, tf.float16)), s.dtype
    ),
    "double": lambda s, m, b: tf.cast(
        tf.nn.softmax(tf.cast(s, tf.float64) + penalty(m, 1e4, tf.float64)), s.dtype
    ),
}


def attention(kind, also=lambda scores, weights: ()):
    def step(q, k, v, mask, bias):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v, bias])
            scores = tf.matmul(q, k, transpose_b=True) * 0.5
            weights = kind(scores, mask, bias)
            result = weights @ v
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, [q, k, v, bias]), also(scores, weights)

    return step


def arguments(mask, heads=HEADS):
    q, k, v = (normal(heads, mask.shape[0 if n == 0 else 1], WIDTH, seed=n) for n in range(3))
    return [q, k, v, tf.constant(mask), normal(*mask.shape, seed=3)]


def split(step, least=LENGTH**2, **options):
    return forced(step, lambda offer, _: by_queries(offer, least), arguments(CAUSAL), **options)


def skips(step):
    """Return whether a narrow window takes clearly less memory than a mask that hides nothing."""
    narrow, wide = (memsaver.measure(step, *arguments(m), runs=1) for m in (WINDOW, OPEN))
    return narrow.peak_bytes < 0.75 * wide.peak_bytes


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "select" else pytest.mark.slow) for n in KINDS]
)
def test_hidden_keys_are_skipped_and_every_mask_gives_the_plain_result(name):
    plain = attention(KINDS[name])
    step, tolerance = split(plain), 2e-3 if name == "half" else 1e-5
    for what, mask in MASKS.items():
        assert_same(step(*arguments(mask)), plain(*arguments(mask)), tolerance, what)
    assert skips(step)


@pytest.mark.parametrize(
    "cap", [tf.identity, pytest.param(tf.tanh, marks=pytest.mark.slow)], ids=["plain", "capped"]
)
def test_a_score_that_outweighs_the_penalty_or_is_not_finite_reaches_the_results(cap):
    plain = attention(lambda s, m, b: KINDS["minus 1e4"](cap(s), m, b))
    step = split(plain)
    for slot, number in OUTLIERS:
        given = arguments(CAUSAL & (KEYS < 500))
        given[slot] = tf.tensor_scatter_nd_update(given[slot], [[0, 550, 0]], [number])
        assert_same(step(*given), plain(*given), message=f"{number} in argument {slot}")


@pytest.mark.slow
def test_a_small_penalty_hides_nothing():
    plain = attention(lambda s, m, b: tf.nn.softmax(s + penalty(m, 80.0)))
    given = arguments(CAUSAL & (KEYS < 500))
    given[2] = tf.where(KEYS[:, None] < 500, given[2], 1e36)  # so that a tiny weight shows
    assert_same(split(plain)(*given)[0], plain(*given)[0])


READERS = {
    "weights": lambda scores, weights: weights,
    "scores": lambda scores, weights: tf.reduce_sum(scores, -1),
    "entropy": lambda scores, weights: tf.reduce_sum(weights * tf.math.log(weights + 1e-9), -1),
    "shifted weights": lambda scores, weights: tf.reduce_sum(weights + 1, -2),
    "least weight": lambda scores, weights: tf.reduce_min(weights, -1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "weights" else pytest.mark.slow) for n in READERS]
)
def test_other_readers_of_the_scores_and_weights_see_all_keys(name):
    plain = attention(selected, READERS[name])
    step = split(plain)
    for mask in (CAUSAL, WINDOW):
        assert_same(step(*arguments(mask)), plain(*arguments(mask)))


@pytest.mark.slow
def test_unknown_lengths_may_differ_be_broadcast_or_be_empty():
    plain = attention(selected)
    step = split(plain, unknown=(0, 1))
    for mask in (CAUSAL[:333, :333], WINDOW[:, :400], WINDOW[:1, :1], WINDOW[:0], WINDOW[:5, :0]):
        assert_same(step(*arguments(mask)), plain(*arguments(mask)), message=str(mask.shape))
    for mask in (CAUSAL[:, 300:301], CAUSAL[300:301]):
        given = arguments(CAUSAL)
        given[3] = tf.constant(mask)
        assert_same(step(*given), plain(*given), message=str(mask.shape))
    assert skips(step)


@pytest.mark.slow
def test_a_loop_that_holds_two_attentions_and_their_loss_skips_in_both():
    def plain(q, k, v, mask, bias):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v])
            first = selected(tf.matmul(q, k, transpose_b=True), mask, bias) @ v
            second = selected(tf.matmul(first, v, transpose_b=True), mask, bias) @ k
            loss = tf.reduce_sum(tf.sin(second))
        return loss, tape.gradient(loss, [q, k, v])

    step = split(plain, least=1)
    for what, mask in MASKS.items():
        assert_same(step(*arguments(mask)), plain(*arguments(mask)), message=what)
    assert skips(step)


@pytest.mark.slow
def test_a_bias_that_falls_with_distance_hides_far_keys_without_a_mask():
    def by_distance(scores, mask, bias):  # the mask only sets the slope, to 0 if it is open
        slope = 20 * tf.cast(~tf.reduce_all(mask), tf.float32)
        positions = tf.range(LENGTH, dtype=tf.float32)
        return tf.nn.softmax(scores - slope * tf.abs(positions[:, None] - positions))

    plain = attention(by_distance)
    step = split(plain)
    assert_same(step(*arguments(WINDOW)), plain(*arguments(WINDOW)))
    assert skips(step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.MultiHeadAttention(HEADS, WIDTH),
        lambda: keras.layers.GroupQueryAttention(WIDTH, HEADS, 2),
    ],
    ids=["multi-head", "grouped"],
)
def test_a_planned_keras_layer_with_padding_and_a_causal_mask_skips(layer):
    x, layer, length = normal(1, 1024, 16), layer(), np.arange(1024)
    layer(x, x)

    def plain(x, mask):
        with tf.GradientTape() as tape:
            result = layer(x, x, attention_mask=mask, use_causal_mask=True)
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, layer.trainable_variables)

    step = memsaver.function(plain, budget=0.3)
    padded, full = (tf.constant((length < n)[None, None]) for n in (100, 1024))
    for mask in (padded, full, ~padded):
        assert_same(step(x, mask), plain(x, mask))
    few, many = (memsaver.measure(step, x, mask).peak_bytes for mask in (padded, full))
    assert few < 0.75 * many


@pytest.mark.slow
def test_a_tape_outside_gets_the_plain_gradient():
    plain, given = attention(selected), arguments(WINDOW)
    found = []
    for step in (split(plain), plain):
        with tf.GradientTape() as tape:
            tape.watch(given[:3])
            loss = tf.reduce_sum(step(*given)[1][1] ** 2)
        found.append(tape.gradient(loss, given[:3]))
    assert_same(*found)


@pytest.mark.slow
def test_the_predicted_time_counts_only_on_a_causal_mask_that_no_data_goes_into():
    given = arguments(np.tri(2048, dtype=bool), heads=4)

    def overhead(make_mask):
        step = attention(lambda s, m, b: selected(s, make_mask(m), b))
        return memsaver.plan(step, *given, budget=0.2).overhead

    def triangle(mask):
        return tf.linalg.band_part(tf.ones(mask.shape, tf.bool), -1, 0)

    with_data = overhead(lambda mask: mask), overhead(lambda mask: triangle(mask) | mask)
    assert overhead(triangle) < min(with_data) / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
def test_a_loop_that_skips_keys_converts_to_tensorflow_lite():
    def plain(q, k, v, mask, bias):
        q, k, v = (tf.tile(each, [4, 1, 1]) for each in (q, k, v))  # so that a check pays
        return selected(tf.matmul(q, k, transpose_b=True), mask, bias) @ v

    step, given = split(plain), arguments(WINDOW)
    assert skips(step)
    traces = [step.function.get_concrete_function()]
    model = tf.lite.TFLiteConverter.from_concrete_functions(traces, step.function).convert()
    interpreter = tf.lite.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    for slot, tensor in zip(interpreter.get_input_details(), given, strict=True):
        interpreter.set_tensor(slot["index"], tensor.numpy())
    interpreter.invoke()
    (output,) = interpreter.get_output_details()
    assert_same(interpreter.get_tensor(output["index"]), plain(*given))
