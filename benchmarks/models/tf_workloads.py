"""TensorFlow's models. Each is cut into blocks, so that tools placed by hand can compete."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import keras
import tensorflow as tf
from keras import layers

from benchmarks.methods import tf_by_hand

Block = Callable[..., tf.Tensor]
Wrap = Callable[[Block], Block]


@dataclass
class Workload:
    """A classifier, `head(blocks(stem(x)))`, and one batch of random data for it."""

    stem: keras.Layer
    blocks: list[keras.Layer]
    head: keras.Layer
    x: tf.Tensor
    y: tf.Tensor
    classes: int

    @property
    def variables(self) -> list[keras.Variable]:
        parts = (self.stem, *self.blocks, self.head)
        return list({id(v): v for part in parts for v in part.variables}.values())

    @property
    def trainable(self) -> list[keras.Variable]:
        return [v for v in self.variables if v.trainable]

    @property
    def state(self) -> list[keras.Variable]:
        """Moving statistics and dropout seeds, which the forward pass writes."""
        return [v for v in self.variables if not v.trainable]

    @property
    def longest_group(self) -> int:
        """How many blocks one wrapper can take."""
        return len(self.blocks)

    def loss(
        self, x: tf.Tensor, y: tf.Tensor, wrap: Wrap = lambda block: block, group: int = 1
    ) -> tf.Tensor:
        """The training loss, with `wrap` around every `group` blocks."""
        return self.head_loss(self.body(self.stem(x, training=True), wrap, group), y)

    def head_loss(self, h: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        logits = self.head(h, training=True)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, tf.cast(logits, tf.float32))
        return tf.reduce_mean(losses)

    def body(self, h: tf.Tensor, wrap: Wrap, group: int) -> tf.Tensor:
        for first in range(0, len(self.blocks), group):
            h = wrap(_in_sequence(self.blocks[first : first + group]))(h)
        return h


class UNet(Workload):
    """Each block on the way up also reads the output of its twin on the way down."""

    @property
    def longest_group(self) -> int:
        return 1

    def body(self, h: tf.Tensor, wrap: Wrap, group: int) -> tf.Tensor:
        bottom, skips = len(self.blocks) // 2, []
        for block in self.blocks[: bottom + 1]:
            skips.append(h := wrap(_in_sequence([block]))(h))
        for block, skip in zip(self.blocks[bottom + 1 :], reversed(skips[:-1]), strict=True):
            h = wrap(lambda *pair, block=block: block(list(pair), training=True))(h, skip)
        return h


@dataclass
class LongSequence(Workload):
    """Of `LlamaBlock`s, with a head of a norm and a dense layer, so that both can be chunked."""

    loss_rows: int | None = None

    def head_loss(self, h: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if not self.loss_rows:
            return super().head_loss(h, y)
        norm, dense = self.head.layers
        return tf_by_hand.chunked_loss(norm(h), dense.kernel, y, self.loss_rows)

    def chunked(self, loss_rows: int | None, attention_rows: int | None) -> "LongSequence":
        """The same model, with its loss or its attention in chunks of so many positions."""
        attend = attention_rows and partial(tf_by_hand.chunked_attention, rows=attention_rows)
        blocks = [partial(block, attend=attend) for block in self.blocks]
        return replace(self, blocks=blocks, loss_rows=loss_rows)


def _in_sequence(blocks: Sequence[keras.Layer]) -> Block:
    def run(h: tf.Tensor) -> tf.Tensor:
        for block in blocks:
            h = block(h, training=True)
        return h

    return run


class TokenEmbedding(layers.Layer):
    """Embeds tokens and positions, or with `reverse` scores the tokens by the same table."""

    def __init__(self, vocabulary: int, length: int, width: int) -> None:
        super().__init__()
        normal = partial(keras.initializers.RandomNormal, stddev=0.02)
        self.tokens = self.add_weight(shape=(vocabulary, width), initializer=normal())
        self.positions = self.add_weight(shape=(length, width), initializer=normal())

    def call(self, h: tf.Tensor, reverse: bool = False) -> tf.Tensor:
        if reverse:
            return keras.ops.einsum("btw,vw->btv", h, self.tokens)
        return tf.gather(keras.ops.convert_to_tensor(self.tokens), h) + self.positions


def gpt(batch: int, depth: int, length: int, width: int, heads: int, vocabulary: int) -> Workload:
    """GPT-2's architecture, dropout included."""
    blocks = []
    for _ in range(depth):
        inputs = keras.Input((length, width))
        attend = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)
        normed = layers.LayerNormalization()(inputs)
        mixed = inputs + layers.Dropout(0.1)(attend(normed, normed, use_causal_mask=True))
        wide = layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(mixed))
        blocks.append(keras.Model(inputs, mixed + layers.Dropout(0.1)(layers.Dense(width)(wide))))
    embed, inputs = TokenEmbedding(vocabulary, length, width), keras.Input((length, width))
    head = keras.Model(inputs, embed(layers.LayerNormalization()(inputs), reverse=True))
    tokens = _integers((batch, length + 1), vocabulary)
    return Workload(embed, blocks, head, tokens[:, :-1], tokens[:, 1:], vocabulary)


class LlamaBlock(layers.Layer):
    """Causal attention and a gated MLP. `attend` stands in for Keras' own attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norms = [layers.RMSNormalization() for _ in range(2)]
        self.attention = layers.MultiHeadAttention(heads, width // heads)
        self.gate, self.up = layers.Dense(4 * width, "silu"), layers.Dense(4 * width)
        self.down = layers.Dense(width)

    def build(self, shape: tuple[int, ...]) -> None:
        self.attention.build(shape, shape)
        for layer in (*self.norms, self.gate, self.up):
            layer.build(shape)
        self.down.build(self.up.compute_output_shape(shape))

    def call(self, h: tf.Tensor, attend: Block | None = None) -> tf.Tensor:
        normed, attention = self.norms[0](h), self.attention
        if attend:
            projections = attention.query_dense, attention.key_dense, attention.value_dense
            h += attention.output_dense(attend(*(project(normed) for project in projections)))
        else:
            h += attention(normed, normed, use_causal_mask=True)
        normed = self.norms[1](h)
        return h + self.down(self.gate(normed) * self.up(normed))


def llm(batch: int, depth: int, length: int, width: int, heads: int, vocabulary: int) -> Workload:
    """Llama's architecture without positions, for a long sequence and a large vocabulary."""
    embed = layers.Embedding(vocabulary, width)
    blocks = [LlamaBlock(width, heads) for _ in range(depth)]
    head = keras.Sequential([layers.RMSNormalization(), layers.Dense(vocabulary, use_bias=False)])
    for layer in (embed, *blocks, head):
        layer.build((batch, length, width))
    tokens = _integers((batch, length + 1), vocabulary)
    return LongSequence(embed, blocks, head, tokens[:, :-1], tokens[:, 1:], vocabulary)


def residual_block(h: keras.KerasTensor, channels: int) -> keras.Model:
    """A pre-activation block for inputs like `h`. It halves the image if the channels change."""
    inputs = keras.Input(h.shape[1:])
    stride = 1 if h.shape[-1] == channels else 2
    convolution = partial(layers.Conv2D, channels, padding="same", use_bias=False)
    first = layers.ReLU()(layers.BatchNormalization()(inputs))
    h = convolution(3, strides=stride)(first)
    h = convolution(3)(layers.ReLU()(layers.BatchNormalization()(h)))
    return keras.Model(inputs, h + (inputs if stride == 1 else convolution(1, strides=2)(first)))


def cifar_resnet(batch: int, depth: int, pixels: int) -> Workload:
    """Three stages of `depth` blocks: 18 make ResNet-110."""
    stem, blocks = layers.Conv2D(16, 3, padding="same"), []
    h = stem(keras.Input((pixels, pixels, 3)))
    for channels in sorted([16, 32, 64] * depth):
        blocks.append(residual_block(h, channels))
        h = blocks[-1].output
    head = keras.Sequential(
        [keras.Input(h.shape[1:]), layers.GlobalAveragePooling2D(), layers.Dense(10)]
    )
    return Workload(stem, blocks, head, _images(batch, pixels), _integers((batch,), 10), 10)


def unet(batch: int, depth: int, pixels: int, channels: int, levels: int) -> Workload:
    """A U-Net that sorts pixels into four classes."""

    def block(inputs: object, h: keras.KerasTensor, level: int) -> keras.Model:
        for _ in range(depth):
            h = layers.Conv2D(channels * 2**level, 3, padding="same")(h)
            h = layers.ReLU()(layers.BatchNormalization()(h))
        return keras.Model(inputs, h)

    image = keras.Input((pixels, pixels, 3))
    blocks = [block(image, image, 0)]
    for level in range(1, levels + 1):
        above = keras.Input(blocks[-1].output_shape[1:])
        blocks.append(block(above, layers.MaxPooling2D()(above), level))
    for level in reversed(range(levels)):
        below, skip = (keras.Input(blocks[i].output_shape[1:]) for i in (-1, level))
        grown = layers.Conv2DTranspose(channels * 2**level, 2, strides=2)(below)
        blocks.append(block([below, skip], layers.Concatenate()([grown, skip]), level))
    head = layers.Conv2D(4, 1)
    head.build(blocks[-1].output_shape)
    labels = _integers((batch, pixels, pixels), 4)
    return UNet(layers.Identity(), blocks, head, _images(batch, pixels), labels, 4)


def stock_model(name: str, block_ends: str, batch: int, pixels: int, classes: int) -> Workload:
    """A model of `keras.applications`, cut after the layers whose names match `block_ends`."""
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(pixels, pixels, 3), classes=classes, classifier_activation=None
    )
    ends = [layer.output for layer in model.layers if re.fullmatch(block_ends, layer.name)]
    cuts = [model.input, *ends, model.output]
    *blocks, head = (keras.Model(start, end) for start, end in itertools.pairwise(cuts))
    labels = _integers((batch,), classes)
    return Workload(layers.Identity(), blocks, head, _images(batch, pixels), labels, classes)


def lstm(batch: int, length: int, width: int) -> Workload:
    """One Keras LSTM. Its memory is inside a loop, so there are no blocks to wrap."""
    model = keras.Sequential([keras.Input((length, 16)), layers.LSTM(width), layers.Dense(10)])
    x = tf.random.normal((batch, length, 16))
    return Workload(layers.Identity(), [], model, x, _integers((batch,), 10), 10)


def _images(batch: int, pixels: int) -> tf.Tensor:
    return tf.random.normal((batch, pixels, pixels, 3))


def _integers(shape: tuple[int, ...], below: int) -> tf.Tensor:
    return tf.random.uniform(shape, maxval=below, dtype=tf.int32)


_BUILDERS: dict[str, Callable[..., Workload]] = {
    "gpt": gpt,
    "llm": llm,
    "resnet110": cifar_resnet,
    "unet": unet,
    "densenet121": partial(stock_model, "DenseNet121", r"pool1|pool\d_pool|conv.*_concat"),
    "resnet50": partial(stock_model, "ResNet50", r"pool1_pool|conv.*_out"),
    "lstm": lstm,
}


def build(name: str, sizes: dict[str, int]) -> Workload:
    """The workload at one of its `tf_sizes.SIZES`, with the same weights and data every time."""
    keras.utils.set_random_seed(0)
    return _BUILDERS[name](**sizes)


def bytes_of(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)
