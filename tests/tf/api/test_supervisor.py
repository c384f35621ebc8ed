"""The run as the last judge."""

import os
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import tensorflow as tf

import memsaver
from memsaver.planning import DeviceSchedule
from memsaver.planning.request import Request
from memsaver.tf.api import pipeline
from memsaver.tf.graph.trace_context import TraceContext
from memsaver.tf.runtime.executor import Executor
from tests.helpers import HELPERS
from tests.helpers.steps import TENSOR_BYTES, X, assert_close, peak, tape_step


def first_call(step, *args):
    tf.config.experimental.reset_memory_stats("CPU:0")
    return step(*args)


@pytest.fixture
def wrong_prediction(monkeypatch):
    monkeypatch.setattr(Executor, "peak_bytes", lambda self, run: run.timeline.peak_bytes // 2)


@pytest.mark.usefixtures("wrong_prediction")
def test_a_step_over_its_budget_warns_with_both_figures_and_later_steps_hold():
    step = memsaver.function(tape_step, budget="24MiB")
    with pytest.warns(UserWarning, match=r"took \S+ MiB, and passed its budget of 24.0 MiB"):
        assert_close(first_call(step, X), tape_step(X))
    assert peak(step, X) <= 24 * TENSOR_BYTES


def test_a_budget_that_a_run_shows_to_be_out_of_reach_is_not_missed_in_silence(monkeypatch):
    monkeypatch.setattr(Executor, "peak_bytes", lambda self, run: run.timeline.peak_bytes // 8)
    monkeypatch.setattr(DeviceSchedule, "most_bytes", property(lambda planned: planned.peak_bytes))
    step = memsaver.function(tape_step, budget="2MiB", split=False)
    with pytest.warns(UserWarning, match="plans again"):
        first_call(step, X)
    with pytest.warns(UserWarning, match="pass their budget of 2.00 MiB. No lower peak"):
        step(X)


def test_a_step_within_its_budget_is_planned_once_and_leaves_the_statistics_alone():
    step = memsaver.function(tape_step, budget="24MiB")
    del [tf.fill([2**24], 1.0)][0]
    earlier = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            step(X)
    assert step.experimental_get_tracing_count() == 1
    assert tf.config.experimental.get_memory_info("CPU:0")["peak"] == earlier


def test_only_a_gpu_is_expected_to_autotune():
    for device, runs in (("GPU:0", 1), ("CPU:0", 0)):
        draft = tf.function(tf.sin).get_concrete_function(X).graph
        outcome = pipeline.plan_finished(draft, Request(), TraceContext(device, dry=True))
        assert outcome.autotuning_runs == runs


def test_scratch_from_autotuning_is_not_taken_for_the_plans_peak(monkeypatch):
    """A Python op stands for cuDNN's trials: it takes 16 MiB that no plan expects."""
    plan = pipeline.plan_after_passes
    monkeypatch.setattr(
        pipeline, "plan_after_passes", lambda *args: replace(plan(*args), autotuning_runs=1)
    )

    def trials():
        return bool(tf.fill([2**22], 1.0)[0])

    def step(x):
        tf.numpy_function(trials, [], tf.bool)
        return tape_step(x, 2)

    planned = memsaver.function(step, budget="8MiB", input_signature=[tf.TensorSpec((None, 128))])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first_call(planned, X)
        first = memsaver.plan_of(planned)
        first_call(planned, X[:2000])
    assert memsaver.plan_of(planned) is first
    with pytest.warns(UserWarning, match="passed its budget of 8.00 MiB"):
        first_call(planned, X)


def repeated(counts):
    return tape_step(tf.gather(X, tf.repeat(tf.range(128), counts)), 20)


def test_a_size_from_the_data_is_planned_for_after_one_step():
    step, counts = memsaver.function(repeated, budget="40MiB", split=False), tf.fill([128], 64)
    with pytest.warns(UserWarning, match=r"budget of 40.0 MiB.*had the shape"):
        assert_close(first_call(step, counts), repeated(counts))
    assert peak(step, counts) <= 40 * TENSOR_BYTES


def test_a_function_that_reports_its_sizes_is_handed_out_without_python():
    step, counts = memsaver.function(repeated), tf.fill([128], 16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", memsaver.NothingSavedWarning)
        assert peak(step, counts) < 0.6 * peak(tf.function(repeated), counts)
        graph = step.get_concrete_function(counts).graph
    assert not [op for op in graph.get_operations() if "PyFunc" in op.type]


def test_a_guess_refuses_no_budget_that_the_real_sizes_meet():
    def step(x, keeps):
        return tape_step(tf.boolean_mask(x, keeps), 12)

    keeps = tf.range(2048) < 256
    assert peak(memsaver.function(step, budget="2MiB"), X, keeps) <= 2 * TENSOR_BYTES
    with pytest.raises(memsaver.BudgetError):
        memsaver.function(step, budget=100)(X, keeps)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["recovers", "nothing_fits"])
def test_under_a_real_limit(case):
    limit = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "64"}
    subprocess.run(
        [sys.executable, HELPERS / "limited_run.py", case], env=os.environ | limit, check=True
    )


@pytest.mark.slow
def test_a_plan_leaves_room_for_a_numpy_batch_and_refuses_no_budget_for_it():
    def step(rows):
        return tape_step(tf.reduce_mean(rows, 0))

    rows = tf.stack([X] * 6)
    assert peak(memsaver.function(step, budget="24MiB"), rows.numpy()) <= 24 * TENSOR_BYTES
    with pytest.raises(memsaver.BudgetError) as refusal:
        memsaver.function(step, budget=1)(rows)
    lowest = memsaver.function(step, budget=refusal.value.lowest_peak_bytes)
    assert_close(lowest(rows.numpy()), step(rows))
    assert memsaver.plan_of(lowest).peak_bytes > 6 * TENSOR_BYTES
