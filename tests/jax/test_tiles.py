import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import memsaver
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.search.split import loops_of
from tests.helpers.jax_steps import assert_same_in_less, normal, plain_jit
from tests.helpers.tiers import slow_except
from tests.helpers.tile_cases import CHANNELS, random_stack, random_tiles


def convolved(x, weight, strides=None, padding="SAME", gaps=None, dilations=None, groups=1):
    axes = "DHW"[: x.ndim - 2]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    filters, strides = weight[..., : CHANNELS // groups, :], strides or [1] * len(axes)
    return lax.conv_general_dilated(x, filters, strides, padding, gaps, dilations, numbers, groups)


def applied(layer, x, weight):
    kind, sizes, strides, dilations, befores, afters, variant = layer
    margins, spatial = list(zip(befores, afters, strict=True)), tuple(range(1, x.ndim - 1))
    window = (1, *sizes, 1), (1, *strides, 1), ["SAME", "VALID"][variant % 2]
    match kind:
        case "convolution" | "grouped" | "depthwise":
            groups = {"convolution": 1, "grouped": 2, "depthwise": CHANNELS}[kind]
            return convolved(x, weight, strides, margins, None, dilations, groups)
        case "transposed":
            return convolved(x, weight, dilations if variant > 8 else None, margins, strides)
        case "max":
            return lax.reduce_window(x, -jnp.inf, lax.max, *window)
        case "average":
            return lax.reduce_window(x, 0.0, lax.add, *window) / np.prod(sizes)
        case "pad":
            return jnp.pad(x, [(0, 0), *margins, (0, 0)], constant_values=0.5)
        case "mirror":  # JAX has no such primitive, so this is a pad with holes that also crops
            config = [
                (low - 1, high - 1, n - 1) for (low, high), n in zip(margins, strides, strict=True)
            ]
            return lax.pad(x, 0.25, [(0, 0, 0), *config, (0, 0, 0)])
        case "crop":
            ends = [n - after for n, after in zip(x.shape[1:], [*afters, 0], strict=True)]
            return lax.slice(x, (0, *befores, 0), (len(x), *ends), (1, *strides, 1))
        case "nearest":
            for axis, times in zip(spatial, strides, strict=True):
                x = jnp.repeat(x, times, axis)
            return x
        case "linear":  # by position
            return x * sum(jnp.sin(lax.broadcasted_iota(x.dtype, x.shape, a)) for a in spatial)
        case "shuffle":
            return x * jax.random.bernoulli(jax.random.key(variant), 0.8, x.shape)
        case "skip":
            return jnp.concatenate([x[..., :2], convolved(x, weight)[..., 2:]], -1) + x
        case "norm":
            return (x - x.mean(spatial, keepdims=True)) / x.std(spatial, keepdims=True)
        case "excite":
            return x * jax.nn.sigmoid(x.mean(spatial, keepdims=True))
    return (x.reshape(-1, CHANNELS) @ weight.reshape(-1, CHANNELS)[:CHANNELS]).reshape(x.shape)


def step_of(stack):
    def forward(x, weights):
        h = convolved(x, weights[0])
        for layer, weight in zip(stack.layers, weights[1:], strict=True):
            h = applied(layer, h, weight)
            h = h + jnp.sin(h) / 2
        flat = h.reshape(len(h), -1, CHANNELS)
        endings = {"image": lambda: h, "mean": lambda: flat.mean(1), "max": lambda: flat.max(1)}
        found = endings.get(stack.ending, lambda: flat.mT @ flat / flat.shape[1])()
        return jnp.sum(jnp.sin(found)), found

    return jax.grad(forward, (0, 1), has_aux=True)


@pytest.mark.parametrize("seed", slow_except(range(64), 3, 4, 12))
def test_random_tiles_give_the_whole_step(seed):
    stack, draw = random_stack(seed), np.random.default_rng(seed).normal
    shapes = [(3,) * len(stack.sides), *(layer.sizes for layer in stack.layers)]
    weights = [draw(size=(*shape, CHANNELS, CHANNELS)) / 3 for shape in shapes]
    step, x = step_of(stack), draw(size=(stack.batch, *stack.sides, CHANNELS))
    with jax.enable_x64():
        extracted = extract(flatten(jax.make_jaxpr(step)(x, weights)), CompileContext())
        split = random_tiles(splittable := splittable_of(extracted), seed)
        program = with_loops(extracted, loops_of(splittable, split), split.chunkings)
        found, expected = jax.jit(program.__call__)(x, *weights), jax.jit(step)(x, weights)
    for new, old in zip(found, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-9 * max(np.abs(old).max(), 1))


def test_a_masked_scatter_does_not_promise_unique_indices():
    def step(x, weight, places):
        table, pixels = jnp.zeros((places.size, CHANNELS)), jnp.sin(convolved(x, weight))
        return table.at[places].add(pixels, unique_indices=True, indices_are_sorted=True)

    args = normal(1, 64, 48, 4), normal(3, 3, 4, 4), jnp.arange(64 * 48).reshape(1, 64, 48)
    extracted = extract(flatten(jax.make_jaxpr(step)(*args)), CompileContext())
    split = random_tiles(splittable := splittable_of(extracted), 0)
    tiled = jax.jit(with_loops(extracted, loops_of(splittable, split), split.chunkings).__call__)
    np.testing.assert_allclose(tiled(*args)[0], step(*args), atol=1e-4)
    assert "unique_indices = false" in tiled.lower(*args).as_text()


def test_one_image_runs_in_tiles_whose_convolutions_have_the_fast_layout():
    @jax.grad
    def step(weights, x):
        for weight in weights:
            x = jnp.tanh(convolved(x, weight))
        return jnp.mean(x**2)

    args = [normal(3, 3, 4, 4, seed=seed) / 6 for seed in range(4)], normal(1, 701, 640, 4)
    planned = memsaver.jax.jit(step, checkpoints="memory")
    assert_same_in_less(planned, plain_jit(step), args, 1 / 12, 1e-3)
    compiled = planned.lower(*args).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", compiled)) == {"b01f_01io->b01f"}
