import numpy as np
import pytest
import tensorflow as tf

import memsaver
from tests.helpers.passes import normal
from tests.helpers.splits import assert_same, forced, signature
from tests.helpers.steps import peak
from tests.helpers.tiers import slow_except
from tests.helpers.tile_cases import CHANNELS, random_stack, random_tiles


def convolved(x, weight):
    return tf.nn.convolution(x, weight, padding="SAME")


def applied(layer, x, weight):
    kind, sizes, strides, dilations, befores, afters, variant = layer
    rank, spatial, padding = len(sizes), range(1, len(sizes) + 1), ["SAME", "VALID"][variant % 2]
    margins = [(0, 0), *zip(befores, afters, strict=True), (0, 0)]
    lengths = [x.shape[axis] or tf.shape(x)[axis] for axis in spatial]
    match kind:
        case "convolution" if rank == 2 and variant > 7:
            return tf.nn.conv2d(x, weight, list(strides), margins)
        case "convolution":
            return tf.nn.convolution(x, weight, strides, padding)
        case "depthwise" if rank == 2:
            return tf.nn.depthwise_conv2d(x, weight[..., :1], [1, *[strides[0]] * 2, 1], padding)
        case "grouped" | "depthwise":  # with no stride, a CPU has the gradient of a dilated one
            return tf.nn.convolution(x, weight, 1, padding, dilations=dilations)
        case "transposed":
            pairs = zip(lengths, strides, sizes, strict=True)
            made = [n * stride + variant % 2 * max(size - stride, 0) for n, stride, size in pairs]
            return tf.nn.conv_transpose(x, weight, [x.shape[0], *made, CHANNELS], strides, padding)
        case "max":
            return tf.nn.max_pool(x, list(sizes), list(strides), padding)
        case "average":
            return tf.nn.avg_pool(x, list(sizes), list(strides), padding)
        case "pad":
            return tf.pad(x, margins, constant_values=0.5)
        case "mirror":
            return tf.pad(x, margins, ["REFLECT", "SYMMETRIC"][variant % 2])
        case "crop":
            return x[(slice(None), *map(slice, befores, [-1 - after for after in afters]))]
        case "nearest" | "linear" if rank == 2:
            method = "nearest" if kind == "nearest" else ["bilinear", "bicubic"][variant % 2]
            made = [
                n // 2 if variant > 9 else n * 2**d for n, d in zip(lengths, dilations, strict=True)
            ]
            return tf.image.resize(x, made, method)
        case "nearest" | "linear":
            return tf.repeat(x, 2, 1 + variant % rank)
        case "shuffle" if rank == 2:
            return tf.nn.space_to_depth(tf.sin(tf.nn.depth_to_space(x, 2)), 2)
        case "skip":
            return tf.concat([x[..., :2], convolved(x, weight)[..., 2:]], -1) + x
        case "norm":
            mean, variance = tf.nn.moments(x, list(spatial), keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + 1e-3)
        case "excite":
            return x * tf.sigmoid(tf.reduce_mean(x, list(spatial), keepdims=True))
    return tf.tensordot(x, tf.reshape(weight, [-1, CHANNELS])[:CHANNELS], 1)


def step_of(stack):
    shapes = [(3,) * len(stack.sides), *(layer.sizes for layer in stack.layers)]
    weights = [
        tf.Variable(normal(*shape, CHANNELS, CHANNELS, seed=at, scale=(4 * np.prod(shape)) ** -0.5))
        for at, shape in enumerate(shapes)
    ]

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = convolved(x, weights[0])
            for layer, weight in zip(stack.layers, weights[1:], strict=True):
                h = applied(layer, h, weight)
                h = h + tf.sin(h) / 2
            flat = tf.reshape(h, [stack.batch, -1, CHANNELS])
            found = {
                "image": lambda: h,
                "mean": lambda: tf.reduce_mean(flat, 1),
                "max": lambda: tf.reduce_max(flat, 1),
                "gram": lambda: tf.matmul(flat, flat, transpose_a=True) / np.prod(stack.sides),
            }[stack.ending]()
            loss = tf.reduce_sum(tf.sin(found))
        return found, tape.gradient(loss, [x, *weights])

    return step


def assert_close(found, expected):
    """Each tensor is scaled up first, as the gradient of a mean is small."""
    for new, old in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        scale = 1 if old is None else min(np.abs(old).max(), 1) or 1
        assert_same(*(each if each is None else each / scale for each in (new, old)), 2e-3)


@pytest.mark.parametrize("seed", slow_except(range(96), 1, 4, 13))
def test_random_tiles_give_the_whole_step(seed):
    """A third of the steps are traced for any size, and run on two more. A fifth are compiled."""
    stack, is_unknown = random_stack(seed), seed % 3 == 1
    # XLA lacks the gradients of most resizes.
    xla = seed % 5 == 4 and not {"nearest", "linear"} & {layer.kind for layer in stack.layers}
    step, x = step_of(stack), normal(stack.batch, *stack.sides, CHANNELS)
    unknown = range(1, 1 + len(stack.sides)) if is_unknown else ()
    tiled = forced(step, lambda found, _: random_tiles(found, seed), [x], xla=xla, unknown=unknown)
    others = [[side + 13 for side in stack.sides], [28] * len(stack.sides)] if is_unknown else []
    plain = tf.function(step, autograph=False, input_signature=signature([x], unknown))
    for each in (x, *(normal(stack.batch, *sides, CHANNELS) for sides in others)):
        assert_close(tiled(each), plain(each))


@pytest.mark.parametrize("unknown", slow_except([(), (1, 2)], ()), ids=["known", "unknown"])
def test_a_column_is_repeated_as_often_as_a_tile_is_wide(unknown):
    """The gradient of a mean over each row has such a `Tile`."""
    x, weight = normal(1, 64, 48, 4), normal(3, 3, 4, 4)

    def step(x):
        return convolved(x, weight) * tf.tile(x[:, :, :1], [1, 1, tf.shape(x)[2], 1])

    tiled = forced(step, lambda found, _: random_tiles(found, 0), [x], unknown=unknown)
    assert_close(tiled(x), step(x))


def test_a_split_with_an_empty_part_ends_the_tiles():
    x, weight = normal(1, 200, 4), normal(3, 4, 4)

    def step(x):
        return convolved(tf.split(convolved(x, weight), [200, 0], 1)[0], weight)

    assert_close(forced(step, lambda found, _: random_tiles(found, 0), [x])(x), step(x))


FILTERS = [normal(3, 3, 8, 8, seed=seed, scale=0.15) for seed in range(3)]


def skipping(x):
    """A U-Net of one level. It runs only on sides that are even."""
    skip = tf.tanh(convolved(tf.tile(x, [1, 1, 1, 8]), FILTERS[0]))
    low = tf.tanh(tf.nn.conv2d(skip, FILTERS[1], 2, "SAME"))
    sides = tf.shape(low)[1] * 2, tf.shape(low)[2] * 2
    high = tf.nn.conv2d_transpose(low, FILTERS[2], [1, *sides, 8], 2)
    return tf.reduce_mean(tf.sin(tf.concat([high, skip], -1)), -1)


def gradient_of_skipping(x):
    with tf.GradientTape() as tape:
        tape.watch(FILTERS)
        loss = tf.reduce_mean(skipping(x) ** 2)
    return tape.gradient(loss, FILTERS)


def test_a_skip_connection_of_unknown_size_is_tiled_and_still_checked():
    spec = [tf.TensorSpec((1, None, None, 1))]
    planned = memsaver.function(gradient_of_skipping, checkpoints="memory", input_signature=spec)
    plain, x = tf.function(gradient_of_skipping, input_signature=spec), normal(1, 512, 420, 1)
    for each in (x, x[:, :130, :6]):
        assert_close(planned(each), plain(each))
    assert peak(planned, x) < peak(plain, x) / 10
    with pytest.raises(tf.errors.InvalidArgumentError):
        planned(x[:, 1:])


@pytest.mark.slow
def test_a_saved_plan_holds_its_tiles(tmp_path):
    x, path = normal(1, 512, 420, 1), tmp_path / "plan.json"
    memsaver.plan(gradient_of_skipping, x, checkpoints="memory").save(path)
    planned = memsaver.function(gradient_of_skipping, checkpoints=memsaver.Plan.load(path))
    plain = tf.function(gradient_of_skipping)
    assert_close(planned(x), plain(x))
    assert peak(planned, x) < peak(plain, x) / 10


@pytest.mark.slow
def test_a_tape_outside_differentiates_a_tiled_step():
    x = normal(1, 90, 64, 1)
    tiled, gradients = forced(skipping, lambda found, _: random_tiles(found, 0), [x]), []
    for step in (tiled, skipping):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(step(x) ** 2)
        gradients.append(tape.gradient(loss, x))
    assert_close(*gradients)
