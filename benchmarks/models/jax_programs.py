"""Small JAX training programs in many styles, written without regard to how memsaver plans them.

Each function returns a step and its arguments.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Program = tuple[Callable[..., Any], tuple[Any, ...]]
PROGRAMS: dict[str, Callable[[], Program]] = {}


def _program(build: Callable[[], Program]) -> Callable[[], Program]:
    PROGRAMS[build.__name__] = build
    return build


def _normal(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).normal(0, scale, shape), jnp.float32)


def _integers(count: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).integers(0, count, shape), jnp.int32)


def _layers(*widths: int) -> list[jax.Array]:
    pairs = enumerate(itertools.pairwise(widths))
    return [_normal(at + 1, rows, columns, scale=rows**-0.5)[0] for at, (rows, columns) in pairs]


def _mlp(weights: list[jax.Array], x: jax.Array, activation: Callable = jax.nn.silu) -> jax.Array:
    for weight in weights[:-1]:
        x = activation(x @ weight)
    return x @ weights[-1]


@_program
def message_passing() -> Program:
    """A graph network, with an MLP on each edge and `segment_sum`."""
    nodes, senders, receivers = _normal(2000, 32), *_integers(2000, 2, 60_000)

    def loss(layers: list, nodes: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        for weights in layers:
            messages = _mlp(weights, jnp.concatenate([nodes[senders], nodes[receivers]], -1))
            nodes += jax.ops.segment_sum(messages, receivers, len(nodes)) / 30
        return jnp.mean(nodes**2)

    return jax.grad(loss), ([_layers(64, 64, 32)] * 3, nodes, senders, receivers)


@_program
def radiance_field() -> Program:
    """Volume rendering: Fourier features, an MLP, and a running product along each ray."""

    def loss(weights: list, origins: jax.Array, rays: jax.Array, colors: jax.Array) -> jax.Array:
        points = origins[:, None] + jnp.linspace(0, 1, 64)[:, None] * rays[:, None]
        waves = [wave(2.0**k * points) for k in range(5) for wave in (jnp.sin, jnp.cos)]
        raw = _mlp(weights, jnp.concatenate([points, *waves], -1), jax.nn.relu)
        alpha = 1 - jnp.exp(-jax.nn.softplus(raw[..., 3]) / 64)
        passed = jnp.cumprod(jnp.concatenate([jnp.ones((len(rays), 1)), 1 - alpha[:, :-1]], 1), 1)
        seen = jnp.sum((alpha * passed)[..., None] * jax.nn.sigmoid(raw[..., :3]), 1)
        return jnp.mean((seen - colors) ** 2)

    return jax.grad(loss), (_layers(33, 64, 64, 64, 4), *_normal(3, 1024, 3))


@_program
def physics_informed() -> Program:
    """The residual of a Poisson equation, through the Hessian of a network at each point."""

    def loss(weights: list, points: jax.Array) -> jax.Array:
        hessians = jax.vmap(jax.hessian(lambda x: _mlp(weights, x, jnp.tanh)[0]))(points)
        return jnp.mean((jnp.trace(hessians, axis1=1, axis2=2) + jnp.sin(points[:, 0])) ** 2)

    return jax.grad(loss), (_layers(2, 64, 64, 64, 1), _normal(8192, 2))


@_program
def selective_scan() -> Program:
    """State-space layers as in Mamba, which scan over tensors of all the steps' coefficients."""

    def layer(w: dict, x: jax.Array) -> jax.Array:
        delta = jax.nn.softplus(x @ w["delta"])
        decay = jnp.exp(-jnp.einsum("tbd,dn->tbdn", delta, jnp.exp(w["a"])))
        pushed = jnp.einsum("tbd,tbn->tbdn", delta * x, x @ w["b"])

        def advance(state: jax.Array, now: tuple) -> tuple:
            state = now[0] * state + now[1]
            return state, jnp.einsum("bdn,bn->bd", state, now[2])

        ys = jax.lax.scan(advance, jnp.zeros_like(decay[0]), (decay, pushed, x @ w["c"]))[1]
        return x + jnp.tanh(ys)

    def loss(layers: list, x: jax.Array) -> jax.Array:
        return jnp.mean(functools.reduce(lambda x, w: layer(w, x), layers, x) ** 2)

    a, b, c = _normal(3, 64, 16, scale=0.1)
    weights = {"delta": _layers(64, 64)[0], "a": a, "b": b, "c": c}
    return jax.grad(loss), ([weights] * 2, _normal(256, 16, 64))


@_program
def sinkhorn() -> Program:
    """A batch of optimal transport problems, solved by a `fori_loop`."""

    def distance(x: jax.Array, y: jax.Array) -> jax.Array:
        cost = jnp.sum((x[:, None] - y[None]) ** 2, -1)

        def update(_: Any, potentials: tuple) -> tuple:
            f = -jax.nn.logsumexp(potentials[1][None] - cost, 1)
            return f, -jax.nn.logsumexp(f[:, None] - cost, 0)

        f, g = jax.lax.fori_loop(0, 10, update, (jnp.zeros(len(x)), jnp.zeros(len(y))))
        return jnp.sum(jnp.exp(f[:, None] + g[None] - cost) * cost)

    def loss(weights: list, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(jax.vmap(distance)(_mlp(weights, x), y))

    return jax.grad(loss), (_layers(3, 16, 3), *_normal(2, 32, 192, 3, scale=0.5))


@_program
def preference_pairs() -> Program:
    """Direct preference optimization, on shifted logits of a policy and of a frozen reference."""

    def score(w: list, tokens: jax.Array) -> jax.Array:
        logits = _mlp(w[1:], w[0][tokens])[:, :-1]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1)
        return picked.sum((1, 2))

    def loss(policy: list, reference: list, tokens: jax.Array) -> jax.Array:
        chosen, rejected = jnp.split(score(policy, tokens) - score(reference, tokens), 2)
        return -jnp.mean(jax.nn.log_sigmoid(0.1 * (chosen - rejected)))

    weights = [_normal(4096, 64), *_layers(64, 64, 4096)]
    return jax.grad(loss), (weights, [0.9 * w for w in weights], _integers(4096, 2, 1024))


@_program
def indexed_labels() -> Program:
    """A classifier of many classes that picks its labels by `arange`, with weight decay."""

    def loss(weights: list, x: jax.Array, y: jax.Array) -> jax.Array:
        picked = jax.nn.log_softmax(_mlp(weights, x))[jnp.arange(len(y)), y]
        return -picked.mean() + 1e-4 * sum(jnp.sum(w**2) for w in weights)

    return jax.grad(loss), (_layers(32, 32, 5000), _normal(3000, 32), _integers(5000, 3000))


@_program
def neural_ode() -> Program:
    """Runge-Kutta steps of a learned vector field."""

    def loss(weights: list, start: jax.Array) -> jax.Array:
        def advance(y: jax.Array, _: None) -> tuple:
            k1 = _mlp(weights, y)
            k2 = _mlp(weights, y + 0.01 * k1)
            k3 = _mlp(weights, y + 0.01 * k2)
            y += (k1 + 2 * k2 + 2 * k3 + _mlp(weights, y + 0.02 * k3)) / 300
            return y, jnp.mean(y**2)

        return jax.lax.scan(advance, start, None, 100)[1].mean()

    return jax.grad(loss), (_layers(8, 128, 8), _normal(256, 8))


@_program
def fourier_operator() -> Program:
    """A Fourier neural operator on fields of 64 x 64."""

    def loss(w: dict, x: jax.Array) -> jax.Array:
        h = x @ w["lift"]
        for modes, mix in zip(w["modes"], w["mix"], strict=True):
            spectrum = jnp.fft.rfft2(h, axes=(1, 2))
            low = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, :6, :6], modes)
            spectrum = jnp.zeros_like(spectrum).at[:, :6, :6].set(low)
            h = jax.nn.gelu(jnp.fft.irfft2(spectrum, axes=(1, 2)) + h @ mix)
        return jnp.mean((h.mean(-1) - x[..., 0]) ** 2)

    modes = list(_normal(4, 6, 6, 16, 16, scale=0.1))
    weights = {"lift": _normal(1, 16), "modes": modes, "mix": _layers(*[16] * 5)}
    return jax.grad(loss), (weights, _normal(32, 64, 64, 1))


@_program
def meta_learning() -> Program:
    """MAML: the gradient through three inner steps, for each task."""

    def error(weights: list, x: jax.Array) -> jax.Array:
        return jnp.mean((_mlp(weights, x, jnp.tanh) - jnp.sin(x)) ** 2)

    def adapted(weights: list, support: jax.Array, query: jax.Array) -> jax.Array:
        for _ in range(3):
            weights = jax.tree.map(
                lambda w, g: w - g / 10, weights, jax.grad(error)(weights, support)
            )
        return error(weights, query)

    def loss(weights: list, support: jax.Array, query: jax.Array) -> jax.Array:
        return jax.vmap(adapted, (None, 0, 0))(weights, support, query).mean()

    return jax.grad(loss), (_layers(1, 64, 64, 1), *_normal(2, 128, 96, 1))


@_program
def importance_weighted() -> Program:
    """An autoencoder that draws 50 codes for each example."""

    def loss(w: dict, x: jax.Array, key: jax.Array) -> jax.Array:
        mean, log_scale = jnp.split(_mlp(w["encoder"], x), 2, -1)
        noise = jax.random.normal(key, (50, *mean.shape))
        z = mean + jnp.exp(log_scale) * noise
        logits = _mlp(w["decoder"], z)
        likelihood = jnp.sum(x * logits - jax.nn.softplus(logits), -1)
        prior = jnp.sum(noise**2 / 2 - z**2 / 2 + log_scale, -1)
        return -jax.nn.logsumexp(likelihood + prior, 0).mean()

    weights = {"encoder": _layers(784, 64, 32), "decoder": _layers(16, 64, 784)}
    return jax.grad(loss), (weights, _integers(2, 256, 784) * 1.0, jax.random.key(0))


@_program
def transducer() -> Program:
    """The joint network of a speech transducer, with its blank and label probabilities."""

    def loss(weights: list, audio: jax.Array, text: jax.Array, labels: jax.Array) -> jax.Array:
        logp = jax.nn.log_softmax(_mlp(weights, audio[:, :, None] + text[:, None]))
        emitted = jnp.take_along_axis(logp[:, :, :-1], labels[:, None, :, None], -1)[..., 0]
        return -jax.nn.logsumexp(jnp.cumsum(logp[..., :-1, 0], 1) + emitted, 1).mean()

    given = _normal(4, 160, 32), _normal(4, 41, 32), _integers(512, 4, 40)
    return jax.grad(loss), (_layers(32, 32, 512), *given)


@_program
def gaussian_splats() -> Program:
    """An image fitted by a sum of Gaussians, each with its own covariance."""

    def loss(w: dict, pixels: jax.Array, image: jax.Array) -> jax.Array:
        offsets = pixels[:, None] - w["centers"]
        turned = jnp.einsum("pgi,gij->pgj", offsets, w["shapes"])
        shares = jnp.exp(-jnp.sum(turned**2, -1))
        return jnp.abs(shares @ w["colors"] / (shares.sum(1, keepdims=True) + 1) - image).mean()

    weights = {"centers": _normal(700, 2), "shapes": _normal(700, 2, 2), "colors": _normal(700, 3)}
    return jax.grad(loss), (weights, _normal(10_000, 2), _normal(10_000, 3))


@_program
def sparse_gaussian_processes() -> Program:
    """The marginal likelihood of many small Gaussian processes over learned features."""

    def each(weights: list, x: jax.Array) -> jax.Array:
        features = _mlp(weights, x)
        kernel = jnp.exp(-jnp.sum((features[:, None] - features) ** 2, -1)) + jnp.eye(len(x))
        root = jnp.linalg.cholesky(kernel)
        white = jax.scipy.linalg.solve_triangular(root, x[:, 0], lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(root)).sum()

    def loss(weights: list, x: jax.Array) -> jax.Array:
        return jax.vmap(each, (None, 0))(weights, x).mean()

    return jax.grad(loss), (_layers(3, 32, 4), _normal(128, 128, 3))
