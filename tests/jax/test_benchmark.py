"""The job jax-gpu at a small size on the CPU, judged by what it reports."""

import math
import os
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks.common import results
from benchmarks.models import jax_workloads
from tests.helpers import ROOT


def start(line, tmp_path):
    """With JAX alone: in the job and in its trials, the other packages fail to import."""
    for package in ("tensorflow", "keras", "flax", "optax", "toposort"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    arguments = shlex.split(f"jax-gpu --on cpu --size small --rounds 2 {line} --json")
    command = [sys.executable, "-m", "benchmarks", *arguments, tmp_path / "run.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def benchmark(line, tmp_path):
    with start(line, tmp_path) as process:
        process.communicate()
    assert process.returncode == 0
    return results.load(tmp_path / "run.json")


@pytest.mark.parametrize(("name", "millions"), [("gpt2", 124.4), ("resnet50", 25.6)])
def test_a_model_has_the_parameters_of_its_namesake(name, millions):
    weights = jax_workloads.build(name, jax_workloads.SIZES[name]["large"]).weights
    shapes = jax.tree.leaves(weights, is_leaf=lambda leaf: isinstance(leaf, tuple))
    assert round(sum(map(math.prod, shapes)) / 1e6, 1) == millions


@pytest.mark.slow
def test_a_method_that_passes_its_deadline_is_ended_and_the_next_is_tried(tmp_path):
    (result,) = benchmark("--models gpt2 --methods memsaver --deadline 0.01 --largest", tmp_path)
    assert [row.method for row in result.rows] == ["plain", "memsaver"]
    assert all("the time was up" in row.failure for row in result.rows)


@pytest.mark.slow
def test_each_row_is_saved_as_it_comes_and_an_error_stays_in_its_row(tmp_path):
    line = "--models llama --methods 'plain, cuDNN attention' checkpoint --largest"
    with start(line, tmp_path) as process:
        assert process.stdout.readline().startswith("llama, plain: peak")
        assert results.load(tmp_path / "run.json")[0].row("plain").seconds
        process.communicate()
    (result,) = results.load(tmp_path / "run.json")
    assert "cuDNN" in result.row("plain, cuDNN attention").failure
    assert result.row("checkpoint").time_ratio


@pytest.mark.slow
@pytest.mark.parametrize("name", jax_workloads.SIZES)
def test_every_method_trains_alike_and_memsaver_in_less_memory(name, tmp_path):
    methods = "" if name == "gpt2" else "--methods memsaver"
    (result,) = benchmark(f"--models {name} {methods} --largest", tmp_path)
    plain, planned = result.row("plain"), result.row("memsaver")
    assert plain.losses[-1] < plain.losses[0] and "on a CPU" in result.route
    for row in result.rows:
        np.testing.assert_allclose(row.losses, plain.losses, rtol=2e-3)
        assert len(row.round_seconds) == 2
    assert planned.predicted_peak_bytes and planned.peak_bytes < 0.8 * plain.peak_bytes


@pytest.mark.slow
def test_the_longest_sequence_fits_the_memory_and_is_run(tmp_path):
    _, longest = benchmark(
        "--models llama --methods memsaver --largest length --memory 32MiB", tmp_path
    )
    assert longest.row("memsaver").largest > longest.row("plain").largest
    for row in longest.rows:
        assert row.peak_bytes + row.resident_bytes <= 32 * results.MIB and row.losses
