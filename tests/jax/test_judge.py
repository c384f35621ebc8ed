"""XLA's peaks are stored for later processes, and a stored one never vouches for a budget."""

import contextlib
import functools

import jax
import pytest

import memsaver
from memsaver.core import cache
from memsaver.jax import compiler
from tests.helpers.jax_steps import chain, layers, normal, peak, plain_jit, slow
from tests.helpers.terminal import shown_during

ARGS = layers(depth=16), normal(512, 32)
BUDGET = 2**20


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVER_CACHE_DIR", str(tmp_path))


@contextlib.contextmanager
def compilations():
    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    seen = []
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def first_call(budget, args=ARGS):
    step = memsaver.jax.jit(jax.grad(functools.partial(chain)), budget=budget)
    with compilations() as seen:
        step(*args)
    return step, len(seen)


def test_a_step_that_was_planned_before_compiles_only_the_plan_that_runs():
    (first, at_first), (second, later) = first_call(0.4), first_call(0.4)
    assert at_first > later == 1
    assert memsaver.plan_of(second).schedule == memsaver.plan_of(first).schedule
    assert memsaver.plan_of(second).peak_bytes == peak(second, *ARGS)


@pytest.mark.parametrize("wrong_bytes", [1, slow(2**40)])
def test_a_wrong_stored_peak_neither_breaks_a_budget_nor_refuses_it(monkeypatch, wrong_bytes):
    store = cache.store
    with monkeypatch.context() as patches:
        patches.setattr(
            cache, "store", lambda kind, k, v: store(kind, k, wrong_bytes if kind == "peak" else v)
        )
        first_call(BUDGET)
    step, _ = first_call(BUDGET)
    assert memsaver.plan_of(step).peak_bytes == peak(step, *ARGS) <= BUDGET


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX 0.12:memsaver.NothingSavedWarning")
def test_inside_an_outer_jit_only_the_chosen_plan_is_checked_again():
    counts = []
    for _ in range(2):
        with compilations() as seen:
            plain_jit(memsaver.jax.grad(chain, budget=0.4)).lower(*ARGS)
        counts.append(len(seen))
    assert counts[0] > counts[1] == 1


def test_the_quicker_compilation_of_a_check_has_the_same_peak():
    quick = jax.jit(jax.grad(chain), compiler_options=compiler.options_for_a_check("CPU:0"))
    assert peak(quick, *ARGS) == peak(plain_jit(jax.grad(chain)), *ARGS)


def test_planning_shows_progress():
    assert "planning" in shown_during(lambda: first_call(None, (layers(2), normal(8, 32))))
