import re

import jax
import jax.numpy as jnp
import pytest

import memsaver
from memsaver import planning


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


def nnx_step(batch, length=256, **options):
    """Return a training step of Flax NNX, and its arguments."""
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")

    class Words(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(4096, 64, rngs=rngs)
            self.head = nnx.Linear(64, 4096, rngs=rngs)

        def __call__(self, ids):
            return self.head(jnp.tanh(self.embed(ids)))

    def loss_of(model, ids):
        logits = model(ids)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(loss_of)(model, ids))

    model = Words(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    ids = jnp.zeros((batch, length), "int32")
    return memsaver.jax.jit(step, **options), (model, optimizer, ids)


@pytest.mark.slow
def test_rows_name_modules_of_nnx_and_the_advice_to_donate_comes_true():
    step, args = nnx_step(4)
    plan = memsaver.plan(step, *args)
    summary = planning.summary_of(plan)
    rows = [row for row in summary.held_before if row.tensor == "float32[4,256,4096]"]
    assert rows and all(row.source.startswith("test_reports.py:") for row in rows)
    assert "model.head" in summary.chunked[0].layer and summary.inputs == ("int32[4,256]",)
    assert not re.search(r"(pad|chunks|general)_\d", plan.report())
    (remedy,) = (each for each in planning.remedies_of(plan) if "donate_argnums" in each.change)
    step, args = nnx_step(4, donate_argnums=(0, 1))
    donating = memsaver.plan(step, *args)
    assert donating.peak_bytes <= 1.25 * remedy.peak_bytes < plan.peak_bytes
    assert "donate" not in donating.report()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_command_finds_the_longest_sequence_for_a_step():
    found = memsaver.commands.max_length(f"{__name__}:nnx_step", memory="24MiB", batch=2)
    assert found.size > 2 * found.plain_size > 0
    step, args = nnx_step(2, found.size, budget=found.budget_bytes)
    step(*args)
    assert memsaver.plan_of(step).peak_bytes <= found.budget_bytes
