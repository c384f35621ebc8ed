import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import memsaver
from tests.helpers.jax_steps import assert_close, normal, peak


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(12):
            h = nn.gelu(nn.BatchNorm(use_running_average=False)(x))
            x = x + nn.Dropout(0.1, deterministic=False)(nn.Dense(32)(h))
        return nn.Dense(1)(x)


@pytest.mark.slow
def test_linen_with_optax_dropout_and_statistics_trains_as_plain_in_a_third():
    x, optimizer = normal(2048, 32), optax.sgd(0.01, momentum=0.9)

    def step(state, key):
        def loss(params):
            variables = {"params": params, "batch_stats": state["stats"]}
            y, changed = Net().apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
            return jnp.mean((y - x[:, :1]) ** 2), changed["batch_stats"]

        (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(state["params"])
        updates, momentum = optimizer.update(gradients, state["momentum"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "stats": stats, "momentum": momentum}, value

    outcomes, peaks = [], []
    for jit in (memsaver.jax.jit, jax.jit):
        start, jitted, losses = Net().init(jax.random.key(0), x), jit(step, donate_argnums=0), []
        state = {"params": start["params"], "stats": start["batch_stats"]}
        state["momentum"] = optimizer.init(state["params"])
        peaks.append(peak(jitted, state, jax.random.key(0)))
        for index in range(3):
            state, value = jitted(state, jax.random.key(index))
            losses.append(value)
        outcomes.append((losses, jnp.concatenate([a.ravel() for a in jax.tree.leaves(state)])))
    assert_close(*outcomes, 1e-4)
    assert peaks[0] <= peaks[1] / 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_grad_inside_nnx_jit_keeps_the_state_that_the_forward_pass_writes():
    def trained(grad):
        rngs = nnx.Rngs(0)
        parts = [
            part
            for _ in range(4)
            for part in (nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.tanh)
        ]
        model = nnx.Sequential(*parts, nnx.Dropout(0.2, rngs=rngs))

        @nnx.jit
        def step(model, x):
            structure, params, rest = nnx.split(model, nnx.Param, ...)

            def loss(params):
                inner = nnx.merge(structure, params, rest, copy=True)
                return jnp.mean(jnp.sin(inner(x))), nnx.state(inner, nnx.Not(nnx.Param))

            gradients, after = grad(loss, has_aux=True)(params)
            nnx.update(model, jax.tree.map(jnp.subtract, params, gradients), after)

        for _ in range(2):
            step(model, normal(256, 32))
        floats = nnx.state(model, nnx.Not(nnx.RngState))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(floats)])

    assert_close(trained(memsaver.jax.grad), trained(jax.grad))
