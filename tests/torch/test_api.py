"""The public functions on PyTorch."""

import copy
import doctest
import functools
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import memsaver
from tests.helpers.terminal import shown_during
from tests.helpers.torch_steps import (
    MIB,
    Layer,
    WordModel,
    after_a_step,
    assert_equal,
    batch,
    loss_of,
    sentences,
    stack,
    step_peak,
)


def test_the_example_of_compile_runs():
    names = {"torch": torch, "memsaver": memsaver}
    test = doctest.DocTestParser().get_doctest(memsaver.torch.compile.__doc__, names, "", "", 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": "lots"}, "budget"),
        ({"backend": "triton"}, '"eager" or "inductor"'),
        ({"checkpoints": "collection"}, "memsaver.keep"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        memsaver.torch.compile(abs, **options)


def test_a_refused_option_leaves_the_model_as_it_was():
    model = stack()
    with pytest.raises(ValueError, match="for TensorFlow"):
        memsaver.checkpoint_model(model, costs="profile")
    assert type(model) is nn.Sequential


def test_a_planned_model_looks_the_same_and_can_be_undone():
    def looks(model):
        return type(model).__name__, inspect.signature(model.forward), [*model.state_dict()]

    before = looks(model := WordModel())
    assert memsaver.checkpoint_model(model) is model and looks(model) == before
    assert type(memsaver.checkpoint_model(model, checkpoints=None)) is WordModel


def test_a_forward_that_is_set_on_the_instance_is_planned_and_can_be_set_back():
    model, ids = memsaver.checkpoint_model(WordModel(), budget="6MiB"), sentences()
    original = model.forward
    model.forward = functools.partial(WordModel.forward, model)
    model.forward = model.forward
    assert step_peak(model, model.forward, ids) <= 6 * MIB
    model.forward = functools.partial(original, ids=ids)
    assert step_peak(model, model) <= 6 * MIB
    model.forward = original
    assert vars(model)["forward"].__func__ is WordModel.forward


def test_a_deep_copy_is_planned_and_a_pickle_is_plain():
    model, ids = memsaver.checkpoint_model(WordModel(), budget="6MiB"), sentences()
    twin = copy.deepcopy(model)
    assert step_peak(twin, twin, ids) <= 6 * MIB and model.head.weight.grad is None
    with pytest.warns(memsaver.NothingSavedWarning, match="pickle"):
        assert type(pickle.loads(pickle.dumps(model))) is WordModel


def test_a_plan_is_made_with_no_run_and_can_be_saved_and_applied(tmp_path):
    model, ids = WordModel(), sentences()
    generator = torch.get_rng_state()
    memsaver.plan(model, ids, budget="6MiB").save(tmp_path / "plan.json")
    assert model.head.weight.grad is None and torch.equal(torch.get_rng_state(), generator)
    expected = after_a_step(model, model, ids)
    memsaver.checkpoint_model(model, checkpoints=memsaver.Plan.load(tmp_path / "plan.json"))
    assert_equal(after_a_step(model, model, ids), expected)
    assert step_peak(model, model, ids) <= 6 * MIB


def test_the_meta_device_gets_the_plan_of_the_cpu():
    with torch.device("meta"):
        model = WordModel()
    on_meta, on_cpu = (
        memsaver.plan(model, sentences().to("meta")),
        memsaver.plan(WordModel(), sentences()),
    )
    assert on_meta.peak_bytes == pytest.approx(on_cpu.peak_bytes, rel=0.1)


class Masked(nn.Sequential):
    def forward(self, ids, mask=None):
        return super().forward(ids)


def words_and_targets():
    return Masked(nn.Embedding(4096, 32), nn.Linear(32, 4096)), (sentences(), sentences())


def test_the_command_takes_a_function_that_returns_a_module_and_a_batch():
    plan = memsaver.commands.plan(f"{__name__}:words_and_targets", batch=4)
    assert "loss cross_entropy" in " ".join(plan.report().split())
    assert plan.peak_bytes < 16 * MIB < plan.baseline_bytes / 4


def test_on_the_meta_device_code_may_read_positions_but_nothing_that_needs_a_weight():
    with torch.device("meta"):
        model, x = stack(), torch.empty(2048, 32)

    def loss(x):
        assert torch.arange(9, device=x.device).diff().tolist() == [1] * 8 and x.sum() > 0
        return model(x).sum()

    assert memsaver.plan(loss, x).peak_bytes > 0
    with pytest.raises(ValueError, match="depends on its weights"):
        memsaver.plan(lambda x: loss(x) * loss(x).item(), x)


def test_measure_agrees_with_the_profiler_and_puts_gradients_back():
    model, ids = memsaver.checkpoint_model(WordModel()), sentences()
    peak_bytes = step_peak(model, model, ids)
    gradient = model.head.weight.grad
    assert memsaver.measure(model, ids, runs=1).peak_bytes == pytest.approx(peak_bytes, rel=0.02)
    assert model.head.weight.grad is gradient


def test_the_report_names_modules_and_the_user_s_lines():
    report = memsaver.plan(WordModel(), sentences()).report()
    assert "body.part" in report and "torch_steps.py" in report


def test_the_report_says_where_the_graph_breaks():
    model = stack()

    def loss(x):
        found = model(x)
        return found.sum() if found.mean() > 0 else found.square().sum()

    report = " ".join(memsaver.plan(loss, batch(), budget=0.5).report().split())
    assert "The graph breaks at" in report and "test_api.py" in report


def test_keep_binds_the_planner():
    def peak_bytes(mark):
        model = stack(lambda: Layer(lambda _, hidden: mark(hidden)))
        loss = memsaver.torch.compile(loss_of(model), checkpoints="memory")
        return step_peak(model, loss, batch())

    assert peak_bytes(memsaver.keep) > 12 * batch().nbytes > peak_bytes(lambda x: x)


@pytest.mark.slow
def test_inductor_keeps_the_planned_peak():
    model, ids = WordModel(), sentences()
    planned = memsaver.torch.compile(lambda ids: model(ids), budget="8MiB", backend="inductor")
    assert_equal(after_a_step(model, planned, ids), after_a_step(model, model, ids))
    assert step_peak(model, planned, ids) <= 8 * MIB


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_user_s_own_compile_around_a_planned_module_keeps_the_plan(backend):
    model, ids = WordModel(), sentences()
    expected = after_a_step(model, model, ids)
    compiled = torch.compile(memsaver.checkpoint_model(model, budget="6MiB"), backend=backend)
    assert_equal(after_a_step(model, compiled, ids), expected)
    assert step_peak(model, compiled, ids) <= 6 * MIB


ALONE = """
import sys, torch

def settings():
    return (
        torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), torch.get_num_threads(),
        torch.get_default_dtype(), torch.autograd._force_original_view_tracking(False).prev,
    )

before = settings()
import memsaver
from tests.helpers.torch_steps import WordModel, sentences

memsaver.checkpoint_model(WordModel())(sentences()).backward()
assert settings() == before
assert not {"tensorflow", "jax", "keras"} & sys.modules.keys()
"""


def test_it_needs_no_other_framework_or_compiler_and_changes_no_setting(monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_planning_shows_progress():
    loss = memsaver.torch.compile(loss_of(stack()))
    assert "planning" in shown_during(lambda: loss(batch()).backward())
