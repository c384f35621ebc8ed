"""A `checkpointed` object that holds weights stays one, and trains as the plain one does."""

import copy
import dataclasses
import functools
import importlib
import pickle
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import memsaver
from tests.helpers.jax_steps import assert_close, normal, peak, plain_jit, slow

pytestmark = pytest.mark.filterwarnings("ignore:.*before JAX")
X = normal(1024, 16)


def unchanged(block):
    return block


@pytest.fixture
def nnx():
    return importlib.import_module("flax.nnx")


def assert_same_leaves_in_less(make_step, share=0.8):
    """`make_step(wrap)` gives a function and its arguments."""
    (planned, own), (plain, args) = map(make_step, (memsaver.checkpointed, unchanged))
    planned, plain = plain_jit(planned), jax.jit(plain)
    assert_close(jax.tree.leaves(planned(*own)), jax.tree.leaves(plain(*args)), 1e-4)
    assert peak(planned, *own) < share * peak(plain, *args)


def test_an_equinox_module_has_gradients_for_its_weights():
    def make_step(wrap):
        keys = jax.random.split(jax.random.key(0), 4)
        model = eqx.nn.Sequential([wrap(eqx.nn.MLP(16, 16, 16, 3, jnp.sin, key=k)) for k in keys])
        weights, rest = eqx.partition(model, eqx.is_array)
        return jax.grad(lambda w, x: jax.vmap(eqx.combine(w, rest))(x).var()), (weights, X)

    assert_same_leaves_in_less(make_step)


def test_an_equinox_module_is_copied_and_keeps_its_class_and_fields(tmp_path):
    layer = eqx.nn.Linear(4, 2, key=jax.random.key(0))
    wrapped = memsaver.checkpointed(layer)
    assert type(layer) is eqx.nn.Linear and isinstance(wrapped, eqx.nn.Linear)
    assert wrapped.weight is layer.weight and memsaver.checkpointed(wrapped) is wrapped
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", layer)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", wrapped)
    for each in (loaded, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert type(each) is type(wrapped)
        assert_close(each(jnp.ones(4)), layer(jnp.ones(4)))


class Scaled(eqx.Module):
    scale: jax.Array

    def forward(self, x):
        return jnp.sin(self.scale * x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    scale: jax.Array

    def __call__(self, x):
        return jnp.sin(self.scale * x)


@pytest.mark.parametrize(
    "make",
    [
        lambda scale: Scaled(scale).forward,
        Registered,
        lambda scale: jax.tree_util.Partial(lambda s, x: jnp.sin(s * x), scale),
        lambda scale: eqx.filter_jit(Registered(scale)),
    ],
    ids=["equinox_method", "dataclass", "partial", "filter_jit"],
)
def test_a_callable_pytree_keeps_its_leaves(make):
    block = copy.deepcopy(memsaver.checkpointed(make(jnp.float32(2))))
    gradient = eqx.filter_grad(lambda block: block(1.0))
    assert_close(jax.tree.leaves(gradient(block)), [jnp.cos(jnp.float32(2))])
    assert "remat" in str(eqx.filter_make_jaxpr(gradient)(block)).replace("checkpoint", "remat")


def test_an_attribute_that_is_set_on_a_callable_pytree_is_used():
    block = memsaver.checkpointed(Registered(jnp.float32(2)))
    block.scale = jnp.float32(3)
    assert_close(block(1.0), jnp.sin(jnp.float32(3)))


def test_weights_may_start_as_numpy_arrays(monkeypatch):
    class Layer:
        def __init__(self):
            self.weight = np.ones(())

        def __call__(self, x):
            return self.weight * x

    def loss(weight):
        layer.weight = weight
        return layer(3.0)

    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    layer = memsaver.checkpointed(Layer())
    assert jax.grad(loss)(1.0) == 3


def test_a_plain_object_keeps_its_attributes_and_what_a_call_stores():
    class Layer:
        def __init__(self, weight):
            self.weights, self.losses = {"kernel": weight}, []

        def __call__(self, x):
            self.last = jnp.sin(self.weights["kernel"] * x)
            self.losses.append(("penalty", self.last**2))
            return self.last

    def loss(wrap, weight):
        layer = wrap(Layer(weight))
        return layer(3.0) + layer.last + layer.losses[0][1] + layer.weights["kernel"]

    found, expected = (jax.grad(loss, 1)(wrap, 0.5) for wrap in (memsaver.checkpointed, unchanged))
    assert_close(found, expected)


def test_an_object_with_weights_that_cannot_be_changed_is_refused():
    class Final:
        weight = None

        def __init__(self):
            self.weight = jnp.ones(2)

        def __init_subclass__(cls):
            raise TypeError("it is final")

        def __call__(self, x):
            return self.weight * x

    with pytest.raises(TypeError, match="would hide its weights"):
        memsaver.checkpointed(Final())


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        for _ in range(2):
            x = nn.BatchNorm(use_running_average=not training)(nn.Dense(16)(x))
            x = nn.Dropout(0.1, deterministic=not training)(jnp.sin(x))
        self.sow("losses", "size", jnp.mean(x**2))
        return x


class Compact(nn.Module):
    wrap: object

    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = self.wrap(LinenBlock())(x, True)
        return x


class WithSetup(nn.Module):
    wrap: object

    def setup(self):
        self.blocks = [self.wrap(LinenBlock()) for _ in range(2)]

    def __call__(self, x):
        return functools.reduce(lambda h, block: block(h, training=True), self.blocks * 2, x)


class WithClosures(nn.Module):
    wrap: object

    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = self.wrap(lambda h: LinenBlock()(h, True))(x)
        return x


@pytest.mark.parametrize("kind", [Compact, slow(WithSetup), slow(WithClosures)])
def test_linen_has_the_same_variables_masks_statistics_and_sown_values(kind):
    def make_step(wrap):
        model, key = kind(wrap), jax.random.key(0)
        variables = jax.jit(model.init)(key, X[:2])

        def loss(params, stats, x):
            given = {"params": params, "batch_stats": stats}
            y, changed = model.apply(given, x, rngs=key, mutable=["batch_stats", "losses"])
            return y.var() + sum(jax.tree.leaves(changed["losses"])), changed

        def step(*args):
            gradients, changed = jax.grad(loss, has_aux=True)(*args)
            return jnp.concatenate([g.ravel() for g in jax.tree.leaves(gradients)]), changed

        return step, (variables["params"], variables["batch_stats"], X)

    assert_same_leaves_in_less(make_step)


def test_an_unbound_linen_module_keeps_init_and_apply():
    plain = nn.Dense(3)
    wrapped = memsaver.checkpointed(plain)
    assert type(plain) is nn.Dense
    variables = jax.jit(wrapped.init)(jax.random.key(0), X)
    assert_close(variables, plain.init(jax.random.key(0), X))
    found, expected = (jax.grad(lambda v, m=m: m.apply(v, X).var()) for m in (wrapped, plain))
    assert_close(found(variables), expected(variables))


def test_a_linen_module_that_is_used_twice_still_shares_its_weights():
    dense = nn.Dense(16)
    model = nn.Sequential([memsaver.checkpointed(dense), memsaver.checkpointed(dense), dense])
    assert list(jax.eval_shape(model.init, jax.random.key(0), X)["params"]) == ["layers_0"]


@pytest.mark.parametrize("way", ["module", slow("closure")])
def test_nnx_trains_in_place_with_statistics_and_dropout(nnx, way):
    def trained(wrap):
        rngs = nnx.Rngs(0)

        def block():
            parts = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), jnp.sin
            return nnx.Sequential(*parts, nnx.Dropout(0.2, rngs=rngs))

        model = nnx.Sequential(*(wrap(block()) if way == "module" else block() for _ in range(2)))

        def loss(model, x):
            for layer in model.layers:
                x = wrap(lambda h, layer=layer: layer(h))(x) if way == "closure" else layer(x)
            return x.var()

        @nnx.jit
        def step(model, x):
            gradients = nnx.grad(loss)(model, x)
            nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients))

        is_recomputed = "optimization_barrier" in step.lower(model, X).as_text()
        assert is_recomputed == (wrap is not unchanged)
        for _ in range(2):
            step(model, X)
        floats = nnx.state(model, nnx.Not(nnx.RngKey))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(floats)])

    assert_close(trained(memsaver.checkpointed), trained(unchanged))
