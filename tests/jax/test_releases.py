"""The plans that a release stored for JAX still save memory."""

import jax
import pytest

import memsaver
from tests.helpers import DATA
from tests.helpers.jax_steps import assert_same_in_less
from tests.helpers.released_jax_programs import STEPS, WEIGHT, X


@pytest.mark.parametrize("name", STEPS)
def test_a_stored_plan_saves_memory(name):
    step, plan = STEPS[name][0], memsaver.Plan.load(DATA / "9129350" / f"{name}.json")
    # From JAX 0.12 on, XLA fuses these logits away in the plain step too.
    share = 1 if name == "jax_split" and jax.__version_info__ >= (0, 12) else 0.6
    assert_same_in_less(memsaver.jax.jit(step, checkpoints=plan), jax.jit(step), (WEIGHT, X), share)
