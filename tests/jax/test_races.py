"""A plan for a GPU runs no scatter twice whose threads race. These plans are made, not run."""

import jax
import jax.numpy as jnp
import pytest

import memsaver
from memsaver.jax import scans
from memsaver.jax.extract import CompileContext
from memsaver.jax.program import flatten
from tests.helpers.jax_steps import chain, layers, normal

ARGS = layers(8), normal(2048, 32)
ROWS = jnp.arange(2048) // 2
SCATTERS = {
    "overwrites": lambda h: jnp.zeros_like(h).at[ROWS].set(h),
    "adds": lambda h: jnp.sort(jax.ops.segment_sum(h, ROWS, len(h))),
    "takes_maxima": lambda h: h + jnp.zeros_like(h).at[ROWS].max(jax.lax.stop_gradient(h)),
    "is_unique": lambda h: h.at[ROWS * 2 + jnp.arange(2048) % 2].add(h, unique_indices=True),
}


@pytest.mark.parametrize(
    ("name", "device", "is_repeated"),
    [
        ("overwrites", "gpu", False),
        ("adds", "gpu", False),
        ("adds", "cpu", True),
        ("takes_maxima", "gpu", True),
        ("is_unique", "gpu", True),
    ],
)
def test_which_scatters_are_repeated(name, device, is_repeated):
    step = jax.grad(lambda w, x: chain(w, x, lambda h, w: jnp.sin(SCATTERS[name](h @ w))))
    plan = memsaver.plan(step, *ARGS, checkpoints="memory", split=False, device=device)
    runs = [op for op in plan.schedule if op.startswith("scatter")]
    assert runs and (len(runs) > len(set(runs))) == is_repeated


@pytest.mark.parametrize(("device", "is_stored"), [("GPU:0", True), ("CPU:0", False)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_replayed_scan_stores_a_racing_scatter(device, is_stored, is_nested):
    def layer(h, w):
        def scattered(_, h):
            return jax.ops.segment_sum(h @ w, ROWS, len(h))

        return jnp.sin(jax.lax.fori_loop(0, 2, scattered, h) if is_nested else scattered(0, h))

    step = jax.grad(lambda w, x: jax.lax.scan(lambda *a: (layer(*a), None), x, w)[0].sum())
    program = flatten(jax.make_jaxpr(step)(jnp.stack(ARGS[0]), ARGS[1]))
    (pair,) = scans.find_pairs(program, CompileContext(device))
    assert (pair.stored_count > 0) == is_stored
