"""`jit`, `grad`, `plan` and `measure` on the objects of Flax NNX and Equinox."""

import equinox as eqx
import equinox.internal
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import memsaver
from tests.helpers.jax_steps import assert_close, normal, slow

X = normal(2048, 32)
pytestmark = pytest.mark.filterwarnings("ignore:.*before JAX")


def nnx_model():
    rngs = nnx.Rngs(0)
    parts = [nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)]
    parts += [part for _ in range(10) for part in (nnx.Linear(32, 32, rngs=rngs), nnx.tanh)]
    return nnx.Sequential(*parts)


def nnx_loss(model, x):
    return jnp.mean(model(x) ** 2)


def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(nnx_loss)(model, x)
    optimizer.update(model, gradients)
    return loss


def nnx_arguments():
    model = nnx_model()
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param), X


@pytest.mark.parametrize("keywords", [{}, slow({"donate_argnums": (0, 1)})])
def test_jit_updates_nnx_objects_as_nnx_jit_does_in_half_the_memory(keywords):
    def trained(jit):
        step, args = jit(nnx_step, **keywords), nnx_arguments()
        losses = [step(*args) for _ in range(3)]
        return step, jax.tree.leaves((losses, nnx.state(args[:2])))

    (plain, want), (planned, got) = trained(nnx.jit), trained(memsaver.jax.jit)
    assert_close(got, want, 1e-4)
    before, after = (memsaver.measure(f, *nnx_arguments(), runs=1) for f in (plain, planned))
    assert memsaver.plan_of(planned).peak_bytes == after.peak_bytes < before.peak_bytes / 2


def test_plan_leaves_nnx_objects_as_they_were():
    args = nnx_arguments()
    before = jax.tree.leaves(nnx.state(args[:2]))
    plan = memsaver.plan(nnx_step, *args)
    assert plan.peak_bytes < 0.6 * plan.baseline_bytes
    assert_close(jax.tree.leaves(nnx.state(args[:2])), before, 0)


@pytest.mark.slow
def test_grad_of_an_nnx_module_is_that_of_nnx_grad_and_writes_its_state():
    def run(grad):
        model = nnx_model()
        return jax.tree.leaves((grad(nnx_loss)(model, X), nnx.state(model)))

    assert_close(run(memsaver.jax.grad), run(nnx.grad), 1e-4)


def test_a_step_on_nnx_state_leaves_its_argument_alone_as_jax_jit_does():
    graph, state = nnx.split(nnx_model())
    before = jax.tree.leaves(state)
    memsaver.jax.jit(lambda state: nnx.grad(nnx_loss)(nnx.merge(graph, state), X))(state)
    assert_close(jax.tree.leaves(state), before, 0)


def equinox_loss(model, x, squares):
    y = jax.vmap(model)(x)
    return jnp.mean(y**2 if squares else y)


MLP = eqx.nn.MLP(32, 32, 32, 20, jnp.tanh, key=jax.random.key(0))


def test_jit_takes_equinox_modules_and_flags_as_filter_jit_does():
    step = eqx.filter_grad(equinox_loss)
    plain, planned = eqx.filter_jit(step), memsaver.jax.jit(step)
    assert_close(planned(MLP, X, True), plain(MLP, X, True))
    before, after = (memsaver.measure(f, MLP, X, True, runs=1) for f in (plain, planned))
    assert memsaver.plan_of(planned).peak_bytes == after.peak_bytes < before.peak_bytes / 2
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert memsaver.plan(step, MLP, shape, True).peak_bytes == after.peak_bytes


def test_value_and_grad_of_an_equinox_module_is_filtered():
    found = memsaver.jax.value_and_grad(equinox_loss)(MLP, X, False)
    assert_close(found, eqx.filter_value_and_grad(equinox_loss)(MLP, X, False))


def test_keywords_of_jax_jit_keep_it_for_a_partitioned_module():
    weights, rest = eqx.partition(MLP, eqx.is_array)

    def step(weights, x, squares):
        return jax.grad(lambda w: equinox_loss(eqx.combine(w, rest), x, squares))(weights)

    planned = memsaver.jax.jit(step, static_argnums=2)
    assert_close(planned(weights, X, True), step(weights, X, True))


@pytest.mark.slow
def test_the_gradient_inside_equinox_s_checkpointed_loop_is_planned():
    def loss(model):
        def advance(carry):
            return carry[0] + 1, carry[1] + jax.vmap(model)(carry[1]) / 10

        loop = equinox.internal.while_loop
        return jnp.mean(
            loop(lambda c: c[0] < 3, advance, (0, X), max_steps=4, kind="checkpointed")[1] ** 2
        )

    deep = eqx.nn.MLP(32, 32, 128, 16, jax.nn.gelu, key=jax.random.key(0))
    plain, planned = (jit(eqx.filter_grad(loss)) for jit in (eqx.filter_jit, memsaver.jax.jit))
    assert_close(planned(deep), plain(deep), 1e-4)
    before, after = (memsaver.measure(f, deep, runs=1) for f in (plain, planned))
    assert after.peak_bytes < before.peak_bytes / 4


def test_nnx_variables_in_a_container_are_updated():
    def step(weights):
        weights["w"][...] -= 1

    memsaver.jax.jit(step)(weights := {"w": nnx.Param(jnp.ones(3))})
    assert weights["w"][...].tolist() == [0, 0, 0]


def test_what_jax_takes_beside_an_equinox_module_keeps_working():
    def loss(given):
        return given["scale"] * given["layer"](jnp.ones(2)).sum()

    given = {"layer": eqx.nn.Linear(2, 2, key=jax.random.key(0)), "scale": 2.0}
    assert memsaver.jax.grad(loss)(given)["scale"] == pytest.approx(jax.grad(loss)(given)["scale"])
    assert memsaver.jax.jit(loss).trace(given).out_info.shape == ()
