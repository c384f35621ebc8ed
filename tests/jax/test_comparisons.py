"""Chunks of different sizes round differently, which the gradient of a maximum must not notice."""

import jax
import jax.numpy as jnp
import pytest

from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.search.regions import Regions
from memsaver.search.split import Chunking, layout_for
from tests.helpers.jax_steps import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_the_gradient_of_an_extreme_finds_its_element_in_chunks_of_another_size(extreme, axis):
    x = jax.random.normal(jax.random.key(0), (64, 300))
    weight = x[:5].T / 8

    @jax.grad
    def step(weight, x):
        found = extreme(x @ weight, axis)
        return jnp.sum(jnp.cumsum(found) ** 2)

    extracted = extract(flatten(jax.make_jaxpr(step)(weight, x)), CompileContext())
    splittable = splittable_of(extracted)
    large = Regions(splittable, 64 * 5).large
    seed = next(i for i, value in enumerate(large) if splittable.shapes[value] == (64, 5)), 0
    layout = layout_for(splittable, 64 * 5, [seed])
    assert len(layout.loops) > 1
    program = with_loops(extracted, layout, [Chunking(1), *[Chunking(32)] * len(layout.loops[1:])])
    assert_close(jax.jit(program.__call__)(weight, x)[0], step(weight, x))
