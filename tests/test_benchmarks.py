"""Every job of benchmarks/ at a small size on the CPU, judged by what it reports."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.__main__ import JOBS, main
from benchmarks.common import results
from benchmarks.common.results import OUT_OF_MEMORY, Result, Row
from benchmarks.models import tf_workloads
from benchmarks.models.tf_sizes import SIZES
from benchmarks.runners import demo, plot, tf_compare, tf_export, tf_gpu
from tests.helpers import ROOT


def run_in(variable: str, *command: object, saved: Path) -> list[Result]:
    """Run a job with the interpreter that an environment variable names."""
    if not (python := os.environ.get(variable)):
        pytest.skip(f"{variable} names no interpreter")
    arguments = map(str, (*command, "--json", saved))
    subprocess.run([python, "-m", "benchmarks", *arguments], cwd=ROOT, check=True)
    return results.load(saved)


def test_the_help_lists_every_runner_and_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(tensorflow|keras|jax|torch|numpy|memsaver)$", done.stderr, re.M)
    assert all(f"\n  {job} " in done.stdout for job in JOBS)
    runners = {path.stem.replace("_", "-") for path in ROOT.glob("benchmarks/runners/[a-z]*.py")}
    assert {name for name in runners if not name.endswith("-worker")} == set(JOBS)


@pytest.mark.slow
def test_demo_learns_the_same_in_less_memory(tmp_path, capsys):
    demo.main(["--blocks", "4", "--epochs", "1", "--json", str(tmp_path / "demo.json")])
    plain, saving = results.load(tmp_path / "demo.json")[0].rows
    assert plain.losses[-1] < plain.losses[0]
    np.testing.assert_allclose(saving.losses, plain.losses, rtol=1e-2)
    assert saving.peak_bytes < 0.7 * plain.peak_bytes
    printed = capsys.readouterr().out
    assert f"{saving.peak_bytes / results.MIB:.1f} MiB" in printed
    plain_ms, saving_ms, ratio = map(float, re.findall(r"([\d.]+)(?: ms|x the time)", printed))
    assert ratio == pytest.approx(saving_ms / plain_ms, abs=0.02)


@pytest.mark.slow
def test_sweep_is_saved_and_plotted(tmp_path):
    saved, picture = tmp_path / "sweep.json", tmp_path / "sweep.svg"
    arguments = "resnet110 --size small --sweep --points 1 --groups 1 --rounds 2 --json"
    tf_compare.main([*arguments.split(), str(saved)])
    (sweep,) = results.load(saved)
    plain, auto = sweep.row("plain"), sweep.row("auto")
    families = {row.method.partition("=")[0] for row in sweep.rows if not row.failure}
    assert families == {"plain", "auto", "memory", "budget", "sqrt", "recompute_grad", "remat"}
    assert all(len(row.round_seconds) == 2 for row in sweep.rows)
    assert auto.peak_bytes < 0.7 * plain.peak_bytes
    assert sweep.lower_bound_bytes <= auto.predicted_peak_bytes
    assert auto.gradient_error < 1e-4 and auto.state_error < 1e-6
    assert sweep.row("recompute_grad=1").state_error > 1e-4  # it writes the statistics twice
    assert "on a CPU" in sweep.route and sweep.machine["versions"]["tensorflow"] == tf.__version__
    for private in (f'"{platform.node()}"', sys.prefix, str(ROOT)):
        assert private not in saved.read_text()

    plot.main([str(saved), "--output", str(picture)])
    assert f"{plain.peak_bytes / auto.peak_bytes:.1f}x less" in picture.read_text()
    assert "on a CPU" in picture.read_text()


@pytest.mark.slow
def test_the_methods_by_hand_equal_plain_in_less_memory(tmp_path):
    chunked = "chunked_loss=32+chunked_attention=32"
    by_hand = ["accumulate=1", chunked, f"{chunked}+recompute_grad+accumulate=1"]
    arguments = ["llm", "--size", "small", "--rounds", "1", "--json", str(tmp_path / "llm.json")]
    tf_compare.main([*arguments, "--methods", *by_hand])
    plain, *rows = results.load(tmp_path / "llm.json")[0].rows
    assert [row.method for row in rows] == by_hand
    assert all(r.gradient_error < 1e-5 and r.peak_bytes < 0.8 * plain.peak_bytes for r in rows)


@pytest.mark.slow
def test_a_method_that_cannot_run_is_a_row(capsys):
    arguments = "lstm --size small --xla --rounds 1 --methods blocks budget=1KiB"
    tf_compare.main(arguments.split())
    printed = capsys.readouterr().out
    assert "no blocks to wrap" in printed and "no schedule within the budget" in printed
    assert "buffer assignment" in printed


def test_an_unknown_method_is_refused_before_anything_runs(capsys):
    with pytest.raises(SystemExit):
        main(["tf-compare", "gpt", "--methods", "auot"])
    printed = capsys.readouterr().err
    assert "unknown method 'auot'" in printed and "python -m benchmarks tf-compare" in printed


@pytest.mark.parametrize(
    "name",
    [
        "gpt",
        "unet",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("resnet50", "densenet121")),
    ],
)
def test_the_blocks_make_up_the_whole_model(name):
    work = tf_workloads.build(name, SIZES[name]["small"])
    with tf.GradientTape() as tape:
        loss = work.loss(work.x, work.y)
    assert len(tape.watched_variables()) == len(work.trainable)
    assert all(gradient is not None for gradient in tape.gradient(loss, work.trainable))


@pytest.mark.slow
def test_a_step_is_measured_in_a_process_of_its_own(tmp_path):
    arguments = "step lstm --size small --cpu --xla off --rounds 2 --methods plain"
    tf_gpu.main([*arguments.split(), "--json", str(tmp_path / "step.json")])
    (result,) = results.load(tmp_path / "step.json")
    (plain,) = result.rows
    assert plain.peak_bytes > plain.resident_bytes > 0 and len(plain.round_seconds) == 2
    assert "on a CPU" in result.route and result.machine["gpu"] is None


@pytest.mark.slow  # the allocator waits ten seconds before each op gives up
def test_running_out_of_memory_is_a_row(tmp_path):
    arguments = "step gpt --size small --batch 32 --cpu --memory-limit 60 --xla off --rounds 1"
    tf_gpu.main([*arguments.split(), "--methods", "auto", "--json", str(tmp_path / "step.json")])
    (result,) = results.load(tmp_path / "step.json")
    assert result.row("plain").failure == OUT_OF_MEMORY
    assert 0 < result.row("auto").peak_bytes < 60 * results.MIB
    assert "on a CPU" in result.route


@pytest.mark.slow
@pytest.mark.parametrize("question", ["batch", "depth"])
def test_search_runs_real_trials(question, tmp_path):
    arguments = "gpt --size small --cpu --memory-limit 500 --xla on --rounds 1 --most 5"
    tf_gpu.main([question, *arguments.split(), "--methods", "plain", "--json", str(tmp_path / "j")])
    (row,) = results.load(tmp_path / "j")[0].rows
    assert row.largest == 5 and row.failure.startswith("or more")


@pytest.mark.parametrize(("limit", "largest"), [(0, None), (1, 1), (8, 8), (37, 37), (500, 100)])
def test_search_finds_the_largest_size_that_fits(limit, largest):
    def run(size):
        return Row("plain", OUT_OF_MEMORY if size > limit else None)

    assert tf_gpu.find_largest(run, start=8, most=100, tolerance=0).largest == largest


def test_exported_files_hold_no_weights(tmp_path):
    tf_export.main(["lstm", "--size", "medium", "--methods", "plain", "--output", str(tmp_path)])
    work = tf_workloads.build("lstm", SIZES["lstm"]["medium"])
    weights_bytes = tf_workloads.bytes_of(work.variables)
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) < weights_bytes / 10


@pytest.mark.slow
def test_exported_steps_run_under_jax(tmp_path):
    tf_export.main(["gpt", "--size", "small", "--methods", "auto", "--output", str(tmp_path)])
    command = ["tf-run-exported", tmp_path, "--platform", "cpu", "--rounds", 2]
    (result,) = run_in("MEMSAVER_JAX_PYTHON", *command, saved=tmp_path / "run.json")
    plain, auto = result.rows
    assert plain.peak_bytes > plain.temporary_bytes > 0  # the saving is held by the H100 test
    assert auto.gradient_error < 1e-4 and len(auto.round_seconds) == 2
    assert "run by JAX on a CPU" in result.route


@pytest.mark.slow
def test_steps_compile_for_an_h100(tmp_path):
    command = ["tf-h100", "gpt", "--size", "small", "--methods", "auto"]
    (result,) = run_in("MEMSAVER_JAX_PYTHON", *command, saved=tmp_path / "h100.json")
    plain, auto = result.rows
    assert auto.temporary_bytes < 0.7 * plain.temporary_bytes
    assert auto.seconds is None and "not run" in result.route


@pytest.mark.slow
def test_jax_steps_compile_for_an_h100(tmp_path):
    command = "jax-gpu --on h100 --size small --models llama --methods memsaver --largest"
    (result,) = run_in("MEMSAVER_JAX_PYTHON", *command.split(), saved=tmp_path / "h100.json")
    plain, planned = result.rows
    assert planned.peak_bytes < 0.7 * plain.peak_bytes
    assert planned.seconds is None and "not run" in result.route


@pytest.mark.slow
def test_finetuning_without_accuracy_holds_no_metric(tmp_path):
    command = ["finetune", "lora", "--tiny", "--length", 32, "--steps", 2, "--only", "memsaver"]
    graphs = tmp_path / "graphs"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMSAVER_DUMP_GRAPHS", str(graphs))
        run_in("MEMSAVER_FINETUNE_PYTHON", *command, "--no-accuracy", saved=tmp_path / "run.json")
    traced = b"".join(path.read_bytes() for path in graphs.rglob("*") if path.is_file())
    assert b"MatMul" in traced and b"ArgMax" not in traced


@pytest.mark.slow
def test_finetuning_on_jax_keeps_the_loss_in_less_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    command = ["finetune", "lora", "--tiny", "--length", 128, "--steps", 2]
    (result,) = run_in("MEMSAVER_FINETUNE_PYTHON", *command, saved=tmp_path / "finetune.json")
    plain, saving = result.rows
    np.testing.assert_allclose(saving.losses, plain.losses, rtol=1e-4)
    assert saving.peak_bytes < 0.5 * plain.peak_bytes and "by JAX" in result.route


@pytest.mark.slow
def test_finetuning_keeps_the_loss_in_less_memory(tmp_path):
    command = ["finetune", "full", "lora", "--tiny", "--length", 128, "--steps", 3]
    full, lora = run_in("MEMSAVER_FINETUNE_PYTHON", *command, saved=tmp_path / "finetune.json")
    for result in (full, lora):
        plain, saving = result.rows
        np.testing.assert_allclose(saving.losses, plain.losses, rtol=1e-4)
        assert saving.peak_bytes < 0.5 * plain.peak_bytes
        assert result.details["held_at_peak"]
    assert lora.details["gradients_bytes"] < full.details["gradients_bytes"] / 4


@pytest.mark.slow
def test_on_pytorch_a_llama_takes_less_than_by_hand_and_runs_longer(tmp_path):
    command = "torch-compare llama --methods blocks+chunked_loss auto --rounds 1 --longest 64MiB"
    step, longest = run_in("MEMSAVER_TORCH_PYTHON", *command.split(), saved=tmp_path / "found.json")
    plain, by_hand, planned = step.rows
    assert planned.peak_bytes < by_hand.peak_bytes < plain.peak_bytes / 5
    assert max(by_hand.gradient_error, planned.gradient_error) < 1e-4
    assert longest.row("auto").largest > 8 * longest.row("plain").largest


@pytest.mark.slow
def test_on_pytorch_fine_tuning_has_the_loss_curve_of_trl_within_the_limit(tmp_path):
    command = "torch-finetune --model distilbert/distilgpt2 --length 256 --steps 3 --limit 96MiB"
    (found,) = run_in("MEMSAVER_TORCH_PYTHON", *command.split(), saved=tmp_path / "found.json")
    assert [bool(row.failure) for row in found.rows] == [True, True, False]
    for row in found.rows[1:]:
        np.testing.assert_allclose(row.losses, found.rows[0].losses, rtol=1e-3)


@pytest.mark.slow
def test_on_pytorch_ten_other_architectures_equal_plain_in_less_memory(tmp_path):
    command = "torch-compare others --methods auto --rounds 1"
    found = run_in("MEMSAVER_TORCH_PYTHON", *command.split(), saved=tmp_path / "found.json")
    assert len(found) == 10
    for plain, planned in (result.rows for result in found):
        assert planned.peak_bytes < plain.peak_bytes / 2 and planned.gradient_error < 1e-3


@pytest.mark.slow
def test_on_pytorch_a_far_larger_image_trains_within_the_limit(tmp_path):
    pytest.importorskip("torch")
    main(["torch-largest", "image", "--limit", "16MiB", "--json", str(tmp_path / "found.json")])
    plain, blocks, ours = results.load(tmp_path / "found.json")[0].rows
    assert plain.largest < blocks.largest < ours.largest / 2
    assert ours.peak_bytes + ours.resident_bytes <= 16 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "package"), [("tensorflow",) * 2, ("jax",) * 2, ("torch", "transformers")]
)
def test_first_call_has_three_times_by_each_clock(framework, package, capsys):
    pytest.importorskip(package)
    main(["first-call", "--frameworks", framework, "--models", "gpt", "--depth", "1"])
    row = rf"^{framework} +gpt +1 +(\w+) +[\d.]+(?: +[\d.]+ \([\d.]+x\)){{2}}$"
    assert re.findall(row, capsys.readouterr().out, re.M) == ["wall", "CPU"]
