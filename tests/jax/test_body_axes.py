"""Scans and conditionals, split along each axis that their bodies allow, against the whole op."""

import jax
import jax.numpy as jnp
import pytest

from memsaver.jax.bodies import with_pure_bodies_free
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from tests.helpers.jax_chunks import split_programs
from tests.helpers.jax_steps import assert_close, normal

WEIGHT, XS = normal(4, 4) / 2, normal(6, 5, 4, seed=1)


def recurrent(weight, xs):
    def advance(carry, x):
        count, h = carry
        h = jnp.tanh(h @ weight + x)
        return (count + 1, h), (h * count, count)

    (count, h), (ys, counts) = jax.lax.scan(advance, (1.0, xs[0]), xs)
    return jnp.sum(h) * count + jnp.sum(ys[:, 0] * counts[:, None])


def nested(weight, xs):
    def inner(h, _):
        return jnp.sin(h) * weight[0], None

    return jax.lax.scan(lambda h, x: jax.lax.scan(inner, h + x, None, 3), xs[0], xs)[0]


def running_total(weight, xs):
    return jax.lax.scan(lambda total, x: (total + x.T @ x, x.sum(0)), weight, xs)


def normalized(weight, xs):
    return jax.lax.scan(lambda h, x: (h + x / jnp.sum(x * x), None), xs[0], xs)[0]


def by_position(weight, xs):
    return jax.lax.scan(lambda h, x: (h @ weight + x * jnp.arange(5.0)[:, None], None), xs[0], xs)[
        0
    ]


def with_noise(weight, xs):
    def advance(h, key):
        return h + jax.random.normal(key, h.shape), None

    return jax.lax.scan(advance, xs[0], jax.random.split(jax.random.key(0), 3))[0]


def branching(weight, xs):
    return jax.lax.cond(weight[0, 0] > 0, lambda: (xs[0] @ weight, 2.0), lambda: (0 * xs[1], 3.0))


def splits_of(fn, kind):
    program = with_pure_bodies_free(flatten(jax.make_jaxpr(fn)(WEIGHT, XS)), False)
    return [program for _, program in split_programs(extract(program, CompileContext()), kind)]


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (jax.value_and_grad(recurrent, (0, 1)), "scan"),
        (nested, "scan"),
        (running_total, "scan"),
        (branching, "cond"),
    ],
)
def test_an_op_with_bodies_gives_the_same_on_chunks(fn, kind):
    programs = splits_of(fn, kind)
    assert programs
    found = jax.jit(lambda *args: [program(*args) for program in programs])(WEIGHT, XS)
    assert_close(found, [jax.tree.leaves(jax.jit(fn)(WEIGHT, XS))] * len(programs))


@pytest.mark.parametrize("fn", [normalized, by_position, with_noise])
def test_a_body_that_needs_the_whole_axis_is_not_split(fn):
    assert splits_of(fn, "scan") == []
