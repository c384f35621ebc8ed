import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import memsaver
from tests.helpers.jax_steps import (
    assert_close,
    assert_same_in_less,
    chain,
    layers,
    normal,
    peak,
    slow,
)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def placed(mesh):
    return (
        jax.device_put(layers(16), NamedSharding(mesh, P())),
        jax.device_put(normal(4096, 32), NamedSharding(mesh, P(("data", "model")))),
    )


def gathers(jitted, *args):
    return len(
        re.findall(r" all-(gather|to-all)(-start)?\(", jitted.lower(*args).compile().as_text())
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, slow(AxisType.Explicit)])
def test_a_budget_is_for_each_device_and_shardings_are_kept(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        args, plain = placed(mesh), jax.jit(jax.grad(chain, (0, 1)))
        step = memsaver.jax.jit(jax.grad(chain, (0, 1)), budget=int(0.6 * peak(plain, *args)))
        assert_same_in_less(step, plain, args, 0.6)
        for found, given in zip(jax.tree.leaves(step(*args)), jax.tree.leaves(args), strict=True):
            assert found.sharding.is_equivalent_to(given.sharding, 2)
        assert gathers(step, *args) == 0
        assert memsaver.plan_of(step).baseline_bytes < 2 * peak(plain, *args)


@pytest.mark.slow
def test_in_and_out_shardings_with_sharded_weights():
    mesh = mesh_of(AxisType.Auto)
    weights, rows = NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("data"))
    keywords = {"in_shardings": (weights, rows), "out_shardings": weights}
    args, step = jax.device_get((layers(16), normal(4096, 32))), jax.grad(chain)
    planned = memsaver.jax.jit(step, **keywords)
    assert_same_in_less(planned, jax.jit(step, **keywords), args, 0.75)
    assert planned(*args)[0].sharding == weights


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_a_gradient_inside_shard_map():
    mesh = mesh_of(AxisType.Auto)

    def step(grad):
        def each(weights, x):
            return grad(lambda w: jax.lax.pmean(chain(w, x), ("data", "model")))(weights)

        return jax.shard_map(each, mesh=mesh, in_specs=(P(), P(("data", "model"))), out_specs=P())

    args, plain = placed(mesh), jax.jit(step(jax.grad))
    assert_same_in_less(memsaver.jax.jit(step(jax.grad)), plain, args, 0.7)
    inner = step(lambda loss: memsaver.jax.grad(loss, checkpoints="memory"))
    assert_close(jax.jit(inner)(*args), plain(*args))


@pytest.mark.parametrize(
    ("kind", "check_vma", "options"),
    [
        (AxisType.Auto, True, {}),
        slow(AxisType.Explicit, True, {"budget": 0.5}),
        slow(AxisType.Auto, False, {}),
    ],
)
def test_the_gradient_of_a_shard_map(kind, check_vma, options):
    mesh, rows = mesh_of(kind), P(("data", "model"))

    def forward(weights, x):
        for weight in weights:
            x = jax.nn.gelu(x @ weight) + x
        return x, jax.lax.pmean(x.mean(), ("data", "model"))

    def loss(weights, x):
        specs = {"in_specs": (P(), rows), "out_specs": (rows, P()), "check_vma": check_vma}
        y, mean = jax.shard_map(forward, mesh=mesh, **specs)(weights, x)
        return (y**2).mean() * mean

    step = jax.value_and_grad(loss)
    assert_same_in_less(memsaver.jax.jit(step, **options), jax.jit(step), placed(mesh), 0.5, 1e-4)


def test_ffts_run_in_turn_on_a_batch_with_explicit_sharding():
    def loss(scales, x):
        for scale in scales:
            x = jnp.tanh(jnp.fft.ifft(jnp.fft.fft(x) * scale).real)
        return jnp.mean(x**2)

    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(jax.random.normal(jax.random.key(0), (512, 256)), jax.P("d"))
        scales = [jnp.full(256, 1 + index / 8) for index in range(8)]
        found = memsaver.jax.jit(jax.grad(loss), checkpoints="memory")(scales, x)
        np.testing.assert_allclose(found, jax.jit(jax.grad(loss))(scales, x), rtol=1e-3, atol=1e-7)
