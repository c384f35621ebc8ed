import jax
import jax.numpy as jnp
import pytest

import memsaver


def stencil(u):
    around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return jnp.mean((around - 4 * jnp.tanh(u)) ** 2)


def test_a_step_that_xla_fuses_best_says_so_and_offers_nothing_higher(tmp_path):
    step = memsaver.jax.jit(jax.value_and_grad(stencil))
    with pytest.warns(memsaver.NothingSavedWarning, match="takes no more than any plan") as said:
        step.lower(jax.ShapeDtypeStruct((1024, 2048), "float32"))
    assert "would be about" not in str(said[0].message)
    memsaver.plan_of(step).save(tmp_path / "plan.json")
    report = " ".join(memsaver.Plan.load(tmp_path / "plan.json").report().split())
    assert "takes no more than any plan" in report and "What would lower" not in report
