"""Small models of many kinds, to none of which anything in memsaver is fitted."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import tensorflow as tf
from keras import layers, ops

Body = Callable[[keras.KerasTensor], keras.KerasTensor]


@dataclass(frozen=True)
class ModelKind:
    """`head(block(... block(stem(x))))`, trained on one random batch."""

    batch_shape: tuple[int, ...]
    block: Body
    depth: int
    stem: Body = lambda x: x
    head: Body = lambda h: h
    vocabulary: int = 0  # if the batch holds ids
    classes: int = 0  # or else the loss is the squared error
    optimizer: str = "adam"

    def build(self) -> tuple[keras.Model, tf.Tensor, tf.Tensor]:
        """A compiled model in the global precision, with its inputs and targets."""
        x = _random(self.batch_shape, self.vocabulary)
        inputs = keras.Input(self.batch_shape[1:], dtype=x.dtype.name)
        h = self.stem(inputs)
        for _ in range(self.depth):
            h = self.block(h)
        outputs = layers.Dense(self.classes or 1, dtype="float32")(self.head(h))
        model = keras.Model(inputs, outputs)
        loss = keras.losses.SparseCategoricalCrossentropy(True) if self.classes else "mse"
        model.compile(self.optimizer, loss, jit_compile=False)
        model.optimizer.build(model.trainable_variables)
        shape = (self.batch_shape[0], *outputs.shape[1 : -1 if self.classes else None])
        return model, x, _random(shape, self.classes)


def _random(shape: tuple[int, ...], below: int) -> tf.Tensor:
    if below:
        return tf.random.stateless_uniform(shape, (0, 1), 0, below, tf.int32)
    return tf.random.stateless_normal(shape, (0, 1))


def _dense(h, times=1, activation=None):
    return layers.Dense(int(times * h.shape[-1]), activation)(h)


def _conv(h, width=None, size=3, activation="relu", **options):
    layer = (layers.Conv1D, layers.Conv2D, layers.Conv3D)[len(h.shape) - 3]
    options = {"padding": "same", "activation": activation} | options
    return layer(width or h.shape[-1], size, **options)(h)


def _norm(h):
    return layers.LayerNormalization()(h)


def _embed(vocabulary, width):
    return lambda ids: layers.Embedding(vocabulary, width)(ids)


def _gated(h):
    return h + _dense(_dense(h, 2, "silu") * _dense(h, 2), 0.5)


def _highway(h):
    gate = _dense(h, activation="sigmoid")
    return gate * _dense(h, activation="elu") + (1 - gate) * h


def _experts(h):
    gates = layers.Dense(4, "softmax")(h)
    outputs = ops.stack([_dense(h, activation="tanh") for _ in range(4)], 1)
    return ops.einsum("be,bed->bd", gates, outputs)


def _attention(h):
    return _norm(h + layers.MultiHeadAttention(4, 16, dropout=0.1)(h, h))


def _grouped_queries(h):
    return h + layers.GroupQueryAttention(16, 4, 2)(h, h, use_causal_mask=True)


def _mixer(h):
    h = h + layers.Permute((2, 1))(_dense(layers.Permute((2, 1))(_norm(h)), activation="gelu"))
    return h + _dense(h, activation="gelu")


def _graph_convolution(h):
    weights = ops.softmax(ops.matmul(h, ops.swapaxes(h, 1, 2)) / 8)
    return _dense(ops.matmul(weights, h), activation="tanh")


def _wavenet(h):
    signal, gate = (_conv(h, None, 2, a, padding="causal") for a in ("tanh", "sigmoid"))
    return h + _conv(signal * gate, size=1, activation=None)


def _inception(h):
    pooled = layers.MaxPooling2D(3, 1, "same")(h)
    parts = [_conv(h, 4, 1), _conv(h, 4), _conv(h, 4, 5), _conv(pooled, 4, 1)]
    return layers.Concatenate()(parts)


def _inverted_bottleneck(h):
    wide = layers.DepthwiseConv2D(3, padding="same", activation="relu6")(_conv(h, 32, 1))
    return h + _conv(wide, h.shape[-1], 1, None)


def _excitation(h):
    scale = _dense(layers.GlobalAveragePooling2D(keepdims=True)(h), activation="sigmoid")
    return _conv(h, size=1, activation="silu") * scale


def _down_and_up(h):
    layer = layers.Conv2DTranspose if len(h.shape) == 4 else layers.Conv3DTranspose
    return layer(h.shape[-1], 2, 2, activation="relu")(_conv(h, 2 * h.shape[-1], 2, strides=2))


def _pyramid(h):
    coarse = _conv(layers.AveragePooling2D(2)(h))
    return h + layers.UpSampling2D(interpolation="bilinear")(coarse)


def _pixel_shuffle(h):
    batch, rows, columns, width = -1, *h.shape[1:]
    blocks = ops.reshape(_conv(h, 4 * width, 1), (batch, rows, columns, 2, 2, width))
    large = ops.reshape(ops.swapaxes(blocks, 2, 3), (batch, 2 * rows, 2 * columns, width))
    return layers.MaxPooling2D()(large)


def _point_net(h):
    h = _dense(h, activation="relu")
    return h - ops.max(h, 1, keepdims=True)


def _recurrent(layer, width, **options):
    return lambda h: layer(width, return_sequences=True, **options)(h)


ROWS, TOKENS, IMAGES, VOLUMES = (4096, 64), (16, 128, 64), (8, 48, 48, 16), (2, 24, 24, 24, 8)
KINDS = {
    "dropout": ModelKind(ROWS, lambda h: layers.Dropout(0.1)(_dense(h, 1, "relu")), 6),
    "batch_norm": ModelKind(ROWS, lambda h: layers.BatchNormalization()(_dense(h, 1, "relu")), 4),
    "self_normalizing": ModelKind(
        ROWS, lambda h: layers.AlphaDropout(0.1)(_dense(h, 1, "selu")), 4
    ),
    "prelu": ModelKind(ROWS, lambda h: layers.PReLU()(_dense(h)), 5, optimizer="rmsprop"),
    "gated": ModelKind(ROWS, _gated, 3, optimizer="adamw"),
    "highway": ModelKind(ROWS, _highway, 4),
    "dense_net": ModelKind(ROWS, lambda h: ops.concatenate([h, layers.Dense(32, "tanh")(h)], 1), 6),
    "experts": ModelKind(ROWS, _experts, 3),
    "wide": ModelKind((512, 768), lambda h: _dense(h, 1, "tanh"), 6),
    "many_classes": ModelKind((1024, 128), lambda h: _dense(h, 1, "gelu"), 4, classes=1500),
    "embedding_sgd": ModelKind(
        (4096,), _highway, 3, _embed(65536, 64), vocabulary=65536, optimizer="sgd"
    ),
    "embedding_adam": ModelKind((4096,), _highway, 3, _embed(16384, 64), vocabulary=16384),
    "text_convolution": ModelKind(
        (32, 256), _conv, 4, _embed(2000, 48), lambda h: ops.max(h, 1), 2000, classes=4
    ),
    "attention": ModelKind((8, 128, 64), _attention, 2),
    "grouped_queries": ModelKind(TOKENS, _grouped_queries, 2),
    "additive_attention": ModelKind(
        (16, 64, 32), lambda h: layers.AdditiveAttention()([_dense(h), h]), 2
    ),
    "mixer": ModelKind(TOKENS, _mixer, 3),
    "graph": ModelKind(TOKENS, _graph_convolution, 5),
    "point_net": ModelKind((16, 512, 32), _point_net, 5),
    "wavenet": ModelKind((8, 1024, 32), _wavenet, 3),
    "simple_rnn": ModelKind((128, 64, 64), _recurrent(layers.SimpleRNN, 64), 2),
    "lstm": ModelKind((64, 48, 32), _recurrent(layers.LSTM, 64), 2),
    "bidirectional_gru": ModelKind(
        (64, 64, 32), lambda h: layers.Bidirectional(layers.GRU(48, return_sequences=True))(h), 1
    ),
    "conv_lstm": ModelKind(
        (4, 12, 16, 16, 8), _recurrent(layers.ConvLSTM2D, 16, kernel_size=3, padding="same"), 1
    ),
    "max_pooling": ModelKind(IMAGES, lambda h: layers.MaxPooling2D(2, 1)(_conv(h)), 4),
    "inception": ModelKind(IMAGES, _inception, 3),
    "separable": ModelKind(IMAGES, lambda h: layers.SeparableConv2D(16, 3, activation="elu")(h), 5),
    "inverted_bottleneck": ModelKind(IMAGES, _inverted_bottleneck, 3),
    "excitation": ModelKind(IMAGES, _excitation, 4),
    "group_norm": ModelKind(IMAGES, lambda h: layers.GroupNormalization(4)(_conv(h)), 3),
    "transposed": ModelKind(IMAGES, _down_and_up, 4),
    "pyramid": ModelKind(IMAGES, _pyramid, 4),
    "pixel_shuffle": ModelKind((4, 48, 48, 16), _pixel_shuffle, 3),
    "volumes": ModelKind(VOLUMES, lambda h: _conv(h, activation="tanh"), 6),
    "transposed_volumes": ModelKind((4, 24, 24, 24, 8), _down_and_up, 4),
}
