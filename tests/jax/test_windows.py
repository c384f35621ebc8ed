"""Loops over chunks that run through slices, pads and concatenations along their own axis."""

import functools
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.search.split import loops_of
from tests.helpers.axis_splits import random_split
from tests.helpers.jax_steps import assert_close, normal
from tests.helpers.sliced_programs import WIDTH, sliced_loss

OPS = SimpleNamespace(
    pad=lambda x, *margins: jnp.pad(x, [(0, 0), margins, (0, 0)], constant_values=0.25),
    concat=lambda parts: jnp.concatenate(parts, 1),
    split=lambda x, last: jnp.split(x, [x.shape[1] - last], 1),
    rows=lambda x: x.reshape(-1, WIDTH),
    max=lambda x: jax.lax.stop_gradient(jnp.max(x)),
    **{name: getattr(jnp, name) for name in ("tanh", "sum", "mean")},
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(80))
def test_a_random_program_of_slices_equals_plain(seed):
    step = jax.value_and_grad(functools.partial(sliced_loss, seed, OPS), (0, 1))
    args = normal(2, 13, WIDTH), normal(WIDTH, WIDTH)
    extracted = extract(flatten(jax.make_jaxpr(step)(*args)), CompileContext())
    splittable = splittable_of(extracted)
    if split := random_split(splittable, random.Random(seed), along_slices=True):
        layout = loops_of(splittable, split)
        assert all(loop.windows for loop in layout.loops)
        program = with_loops(extracted, layout, split.chunkings)
        assert_close(jax.jit(program.__call__)(*args), jax.tree.leaves(jax.jit(step)(*args)))
    else:
        assert not splittable.sliced_axes
