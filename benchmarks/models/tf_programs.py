"""Small TensorFlow training programs in many styles, written without regard to how they plan.

Each function returns a loss function, its layers, its arguments, and the shapes to trace it for.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

Program = tuple[Callable[..., tf.Tensor], list[Any], tuple[Any, ...], list[tf.TensorSpec] | None]
PROGRAMS: dict[str, Callable[[], Program]] = {}


def _program(build: Callable[[], Program]) -> Callable[[], Program]:
    PROGRAMS[build.__name__] = build
    return build


def _normal(*shape: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def _integers(count: int, *shape: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(shape).integers(0, count, shape), tf.int32)


def _mlp(*widths: int) -> keras.Model:
    hidden = [layers.Dense(width, "gelu") for width in widths[:-1]]
    return keras.Sequential([*hidden, layers.Dense(widths[-1])])


@_program
def prompt_tuning() -> Program:
    """A learned prefix before a text of any length. The prefix's logits are dropped."""
    prefix, table, head = layers.Embedding(8, 32), layers.Embedding(4096, 32), _mlp(32, 4096)

    def loss(ids: tf.Tensor) -> tf.Tensor:
        prompt = tf.tile(prefix(tf.range(8))[None], [tf.shape(ids)[0], 1, 1])
        logits = head(tf.concat([prompt, table(ids)], 1))[:, 8:-1]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], logits)
        return tf.reduce_mean(losses)

    ids = _integers(4096, 2, 1500)
    return loss, [prefix, table, head], (ids,), [tf.TensorSpec((None, None), tf.int32)]


@_program
def shifted_windows() -> Program:
    """Attention within windows that are rolled by half their size, as in Swin."""
    blocks = [(layers.MultiHeadAttention(2, 16), _mlp(128, 32)) for _ in range(4)]

    def loss(x: tf.Tensor) -> tf.Tensor:
        for attend, mlp in blocks:
            grid = tf.reshape(tf.roll(x, [4, 4], [1, 2]), (-1, 4, 8, 4, 8, 32))
            windows = tf.reshape(tf.transpose(grid, (0, 1, 3, 2, 4, 5)), (-1, 64, 32))
            grid = tf.reshape(attend(windows, windows), (-1, 4, 4, 8, 8, 32))
            x += tf.reshape(tf.transpose(grid, (0, 1, 3, 2, 4, 5)), (-1, 32, 32, 32))
            x += mlp(x)
        return tf.reduce_mean(x**2)

    return loss, [part for block in blocks for part in block], (_normal(16, 32, 32, 32),), None


@_program
def point_cloud() -> Program:
    """Edge convolutions over each point's neighbours, with a maximum over them."""
    mlps = [_mlp(64, 32) for _ in range(3)]

    def loss(x: tf.Tensor, neighbours: tf.Tensor) -> tf.Tensor:
        for mlp in mlps:
            others = tf.gather(x, neighbours, batch_dims=1)
            own = tf.broadcast_to(x[:, :, None], tf.shape(others))
            x = tf.reduce_max(mlp(tf.concat([own, others - own], -1)), 2)
        return tf.reduce_mean(x**2)

    return loss, mlps, (_normal(8, 512, 3), _integers(512, 8, 512, 16)), None


@_program
def frozen_backbone() -> Program:
    """Fine-tuning convolutions around fused batch normalization with frozen statistics."""
    convolutions = [layers.Conv2D(32, 3, padding="same") for _ in range(6)]
    statistics = tf.ones(32), tf.zeros(32), tf.zeros(32), tf.ones(32)

    def loss(x: tf.Tensor) -> tf.Tensor:
        for convolve in convolutions:
            x = tf.compat.v1.nn.fused_batch_norm(convolve(x), *statistics, is_training=False)[0]
            x = tf.nn.silu(x)
        return tf.reduce_mean(x**2)

    return loss, convolutions, (_normal(32, 48, 48, 3),), None


@_program
def q_learning() -> Program:
    """The values of very many actions, picked by `gather_nd`, against a bootstrapped target."""
    network = _mlp(64, 4000)

    def loss(states: tf.Tensor, actions: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
        taken = tf.gather_nd(network(states), tf.stack([tf.range(len(actions)), actions], 1))
        target = tf.stop_gradient(1 + 0.9 * tf.reduce_max(network(later), 1))
        return tf.reduce_mean(keras.losses.huber(target[:, None], taken[:, None]))

    return loss, [network], (_normal(4096, 16), _integers(4000, 4096), -_normal(4096, 16)), None


@_program
def distillation() -> Program:
    """A student that matches a teacher's next-token distribution, on padded text."""
    table, student, teacher = layers.Embedding(4096, 32), _mlp(32, 4096), _mlp(64, 4096)

    def loss(ids: tf.Tensor) -> tf.Tensor:
        h, mask = table(ids), tf.cast(ids[:, 1:] > 0, tf.float32)
        wanted = tf.stop_gradient(tf.nn.softmax(teacher(h)[:, :-1] / 2))
        divergence = -tf.reduce_sum(wanted * tf.nn.log_softmax(student(h)[:, :-1] / 2), -1)
        return tf.reduce_sum(divergence * mask) / tf.reduce_sum(mask)

    return loss, [table, student], (_integers(4096, 1, 2048),), None
