"""Three models in plain JAX, with float32 weights and bfloat16 activations, trained by Adam."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Wrap = Callable[[Callable], Callable]  # what is put around each block

SIZES: dict[str, dict[str, dict[str, int]]] = {
    "gpt2": {  # 124M parameters
        "small": dict(batch=4, length=128, depth=3, width=32, heads=2, vocabulary=512),
        "medium": dict(batch=8, length=256, depth=12, width=128, heads=4, vocabulary=4096),
        "large": dict(batch=16, length=1024, depth=12, width=768, heads=12, vocabulary=50257),
    },
    "resnet50": {
        "small": dict(batch=16, pixels=32, stages=1, width=8, classes=10),
        "medium": dict(batch=16, pixels=128, stages=4, width=32, classes=10),
        "large": dict(batch=256, pixels=224, stages=4, width=64, classes=1000),
    },
    "llama": {
        "small": dict(batch=1, length=512, depth=2, width=32, heads=4, vocabulary=2048),
        "medium": dict(batch=1, length=4096, depth=4, width=128, heads=4, vocabulary=16384),
        "large": dict(batch=1, length=8192, depth=6, width=2048, heads=16, vocabulary=128256),
    },
}
WITH_ATTENTION = ("gpt2", "llama")
_QUERIES_PER_KEY = 4
_RESNET50_BLOCKS = (3, 4, 6, 3)


@dataclass(frozen=True)
class Model:
    weights: Any  # a tree of lists and dicts whose leaves are shapes
    x: jax.ShapeDtypeStruct
    y: jax.ShapeDtypeStruct
    classes: int
    logits: Callable[[Any, jax.Array, Wrap], jax.Array]

    def train_step(self, wrap: Wrap, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        def loss(weights: Any) -> jax.Array:
            narrow = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)
            logits = self.logits(narrow, x, wrap).astype(jnp.float32)
            right = jnp.take_along_axis(logits, y[..., None], -1)[..., 0]
            return jnp.mean(jax.nn.logsumexp(logits, -1) - right)

        weights, means, squares, count = state
        value, gradients = jax.value_and_grad(loss)(weights)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
        count += 1
        rate = 1e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        weights = jax.tree.map(
            lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), weights, means, squares
        )
        return (weights, means, squares, count), value

    def arguments(self) -> tuple[Any, jax.Array, jax.Array]:
        """The state and a batch, the same at every call."""
        key = jax.random.key(0)

        def weight(shape: tuple[int, ...]) -> jax.Array:
            nonlocal key
            key, own = jax.random.split(key)
            return 0.02 * jax.random.normal(own, shape) if len(shape) > 1 else jnp.ones(shape)

        def data(like: jax.ShapeDtypeStruct, seed: int) -> jax.Array:
            if like.dtype == jnp.int32:
                return jax.random.randint(jax.random.key(seed), like.shape, 0, self.classes)
            return jax.random.normal(jax.random.key(seed), like.shape, like.dtype)

        weights = jax.tree.map(weight, self.weights, is_leaf=lambda leaf: isinstance(leaf, tuple))
        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        return (weights, means, squares, jnp.zeros(())), data(self.x, 1), data(self.y, 2)


def build(name: str, sizes: dict[str, int], attention: str | None = None) -> Model:
    """`attention` is JAX's `implementation`: "cudnn", or `None`, which makes the scores whole."""
    if name == "resnet50":
        return resnet50(**sizes)
    attend = functools.partial(_attention, attention)
    return {"gpt2": gpt2, "llama": llama}[name](attend, **sizes)


def gpt2(
    attend: Callable, batch: int, length: int, depth: int, width: int, heads: int, vocabulary: int
) -> Model:
    def dense(inputs: int, outputs: int) -> list:
        return [(inputs, outputs), (outputs,)]

    def apply(w: list, x: jax.Array) -> jax.Array:
        return x @ w[0] + w[1]

    def block(w: dict, x: jax.Array) -> jax.Array:
        parts = jnp.split(apply(w["qkv"], _standardized(w["norm1"], x, -1)), 3, -1)
        attended = attend(*(part.reshape(batch, length, heads, -1) for part in parts))
        x += apply(w["out"], attended)
        return x + apply(w["down"], jax.nn.gelu(apply(w["up"], _standardized(w["norm2"], x, -1))))

    def logits(w: dict, tokens: jax.Array, wrap: Wrap) -> jax.Array:
        x = w["words"][tokens] + w["positions"]
        for own in w["blocks"]:
            x = wrap(block)(own, x)
        return _standardized(w["norm"], x, -1) @ w["words"].T

    norm = [(width,)] * 2
    each = dict(norm1=norm, qkv=dense(width, 3 * width), out=dense(width, width), norm2=norm)
    each |= dict(up=dense(width, 4 * width), down=dense(4 * width, width))
    weights = dict(words=(vocabulary, width), positions=(length, width), norm=norm)
    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    return Model(weights | {"blocks": [each] * depth}, tokens, tokens, vocabulary, logits)


def llama(
    attend: Callable, batch: int, length: int, depth: int, width: int, heads: int, vocabulary: int
) -> Model:
    """Rotary positions, grouped queries, RMS norms and a gated MLP."""

    def normed(scale: jax.Array, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)
        return wide.astype(x.dtype) * scale

    def rotated(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        rates = 5e5 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
        angles = jnp.arange(length)[:, None, None] * rates
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    def block(w: dict, x: jax.Array) -> jax.Array:
        h = normed(w["norm1"], x)
        q, k, v = ((h @ w[name]).reshape(batch, length, -1, width // heads) for name in "qkv")
        k, v = (jnp.repeat(part, _QUERIES_PER_KEY, 2) for part in (rotated(k), v))
        x += attend(rotated(q), k, v) @ w["out"]
        h = normed(w["norm2"], x)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def logits(w: dict, tokens: jax.Array, wrap: Wrap) -> jax.Array:
        x = w["words"][tokens]
        for own in w["blocks"]:
            x = wrap(block)(own, x)
        return normed(w["norm"], x) @ w["words"].T

    shared, wide = (width, width // _QUERIES_PER_KEY), (width, 4 * width)
    each = dict(norm1=(width,), q=(width, width), k=shared, v=shared, out=(width, width))
    each |= dict(norm2=(width,), gate=wide, up=wide, down=wide[::-1])
    weights = dict(words=(vocabulary, width), norm=(width,), blocks=[each] * depth)
    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    return Model(weights, tokens, tokens, vocabulary, logits)


def resnet50(batch: int, pixels: int, stages: int, width: int, classes: int) -> Model:
    """Normalized by the batch's statistics. It keeps no moving averages of them."""

    def layer(size: int, inputs: int, outputs: int) -> list:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    def apply(w: list, x: jax.Array, stride: int = 1) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, w[0], (stride,) * 2, "SAME", dimension_numbers=layout)
        return _standardized(w[1:], x, (0, 1, 2))

    def block(stride: int, w: dict, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(apply(w["middle"], jax.nn.relu(apply(w["narrow"], x)), stride))
        skip = apply(w["skip"], x, stride) if "skip" in w else x
        return jax.nn.relu(skip + apply(w["widen"], h))

    def logits(w: dict, images: jax.Array, wrap: Wrap) -> jax.Array:
        x = jax.nn.relu(apply(w["stem"], images, 2))
        x = jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for index, own in enumerate(w["blocks"]):
            x = wrap(functools.partial(block, 2 if index and "skip" in own else 1))(own, x)
        return x.mean((1, 2)) @ w["head"]

    blocks, channels = [], width
    for stage, count in enumerate(_RESNET50_BLOCKS[:stages]):
        inner = width * 2**stage
        for index in range(count):
            own = dict(narrow=layer(1, channels, inner), middle=layer(3, inner, inner))
            own |= {} if index else dict(skip=layer(1, channels, 4 * inner))
            blocks.append(own | dict(widen=layer(1, inner, 4 * inner)))
            channels = 4 * inner
    weights = dict(stem=layer(7, 3, width), blocks=blocks, head=(channels, classes))
    images = jax.ShapeDtypeStruct((batch, pixels, pixels, 3), jnp.bfloat16)
    return Model(weights, images, jax.ShapeDtypeStruct((batch,), jnp.int32), classes, logits)


def _standardized(w: list, x: jax.Array, axes: Any) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32), axes).astype(x.dtype) * w[0] + w[1]


def _attention(implementation: Any, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return attended.reshape(*q.shape[:2], -1)
