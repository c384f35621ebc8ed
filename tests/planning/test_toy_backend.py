"""A backend that knows only its own ops gets everything else from the shared code."""

import logging
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import memsaver
from memsaver import planning
from tests.helpers import toy_backend
from tests.helpers.toy_backend import Program, planned

WIDTH, MIB = 64, 2**20


def network(rows, depth, outputs=WIDTH):
    """A residual network with a linear head, and arguments for it."""
    shapes = [(rows, WIDTH), *[(WIDTH, WIDTH)] * depth, (WIDTH, outputs)]
    draw = np.random.default_rng(0)
    arrays = [draw.standard_normal(shape, np.float32) / 8 for shape in shapes]
    program, h = Program(shapes, len(arrays)), 0
    for weight in range(1, depth + 1):
        h = program.ufunc("add", h, program.ufunc("tanh", program.product("ik,kj->ij", h, weight)))
    head = program.ufunc("tanh", program.product("ik,kj->ij", h, depth + 1))
    program.differentiate(head, range(1, depth + 2))
    return program, arrays


def measured(program, arrays):
    program(*arrays)  # a loop plans its short last chunk in the first run
    tracemalloc.start()
    try:
        return program(*arrays), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peaks_of_equal_runs(step, plain, arrays):
    (found, peak_bytes), (wanted, plain_bytes) = measured(step, arrays), measured(plain, arrays)
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
    return peak_bytes, plain_bytes


def test_the_toy_frameworks_gradient_is_right():
    program, (x, hidden, head) = network(rows=5, depth=1)
    inner = np.tanh(x @ hidden)
    y = np.tanh((x + inner) @ head)
    given = y * (1 - y**2)
    wanted = x.T @ (given @ head.T * (1 - inner**2)), (x + inner).T @ given
    np.testing.assert_allclose(program(x, hidden, head), wanted, atol=1e-6)


def test_it_recomputes():
    program, arrays = network(rows=4096, depth=24)
    step, plan = planned(program, split=False)
    peak_bytes, plain_bytes = peaks_of_equal_runs(step, program, arrays)
    assert len(step.ops) > len(program.ops) and peak_bytes < plain_bytes / 3
    assert peak_bytes == pytest.approx(plan.peak_bytes, rel=0.02)
    assert plain_bytes == pytest.approx(plan.baseline_bytes, rel=0.02)


@pytest.mark.parametrize("rows", [2048, 2053])
def test_it_splits_a_tensor_that_recomputation_cannot_avoid(rows):
    program, arrays = network(rows, depth=2, outputs=4096)
    step, plan = planned(program)
    assert any(planning.splits_of(plan))
    assert peaks_of_equal_runs(step, program, arrays)[0] < rows * 4096 * 4 / 2


@pytest.mark.parametrize("split", [False, True])
def test_it_keeps_a_budget_or_names_one_that_it_can_keep(split):
    program, arrays = network(rows=4096, depth=16)
    with pytest.raises(memsaver.BudgetError, match="a smaller batch") as refusal:
        planned(program, budget="10kB", split=split)
    for budget_bytes in (16 * MIB, refusal.value.lowest_peak_bytes):
        step, _ = planned(program, budget=budget_bytes, split=split)
        python_bytes = 2**17  # for the interpreter's lists, and the temporaries of NumPy's products
        assert peaks_of_equal_runs(step, program, arrays)[0] <= budget_bytes + python_bytes


def test_it_logs_reports_and_applies_a_saved_plan(tmp_path, caplog):
    program, arrays = network(rows=2048, depth=2, outputs=4096)
    with caplog.at_level(logging.INFO, logger="memsaver"):
        _, plan = planned(program)
    assert "more time" in caplog.text
    assert "ik,kj->ij" in plan.report() and "chunks" in plan.report()
    assert not [name for name in ("TensorFlow", "JAX", "XLA") if name in plan.report()]
    plan.save(tmp_path / "plan.json")
    step, again = planned(program, checkpoints=memsaver.Plan.load(tmp_path / "plan.json"))
    assert again.schedule == plan.schedule
    peak_bytes, plain_bytes = peaks_of_equal_runs(step, program, arrays)
    assert peak_bytes < plain_bytes / 4


def test_it_is_short_and_needs_no_other_backend():
    assert len(Path(toy_backend.__file__).read_text(encoding="utf-8").splitlines()) <= 300
    code = f"import sys, {toy_backend.__name__}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"tensorflow", "jax", "memsaver.tf", "memsaver.jax", "memsaver.xla"}.isdisjoint(loaded)
