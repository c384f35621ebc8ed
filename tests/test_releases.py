"""What that release stored still opens and saves memory, and what it documented still runs."""

import json
import runpy
import shutil

import pytest
import tensorflow as tf

import memsaver
from memsaver import Plan
from tests.helpers import DATA, released_programs
from tests.helpers.released_programs import STEPS, X
from tests.helpers.steps import assert_close, peak

FOLDER = DATA / "e36af40"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_plan_opens_whole_and_saves_again(path, tmp_path):
    stored, plan = json.loads(path.read_bytes()), Plan.load(path)
    assert stored["format_version"] == 1
    for name in ("peak_bytes", "baseline_bytes", "overhead", "schedule", "checkpoints"):
        assert getattr(plan, name) == stored[name]
    reasons = [kept.reason.value for kept in plan._record.summary.kept]
    assert reasons == [kept["reason"] for kept in stored["summary"]["kept"]]
    assert all(kept["source"] in plan.report() for kept in stored["summary"]["kept"])
    plan.save(tmp_path / "again.json")
    assert Plan.load(tmp_path / "again.json") == plan


@pytest.mark.parametrize("name", STEPS)
def test_the_plan_of_a_function_saves_memory(name):
    step, options = STEPS[name]
    jit_compile, plan = options.get("jit_compile"), Plan.load(FOLDER / f"{name}.json")
    plain = tf.function(step, jit_compile=jit_compile)
    planned = memsaver.function(step, checkpoints=plan, jit_compile=jit_compile)
    assert_close(planned(X), plain(X))
    if not jit_compile or tf.__version__ >= "2.22":
        assert peak(planned, X) < 0.6 * peak(plain, X)


def test_the_plan_of_a_model_saves_memory():
    plain, planned = released_programs.model(), released_programs.model()
    memsaver.checkpoint_model(planned, checkpoints=Plan.load(FOLDER / "model.json"))
    assert peak(planned.train_on_batch, X, X) < 0.6 * peak(plain.train_on_batch, X, X)
    assert_close(planned.get_weights(), plain.get_weights(), 1e-3)


def test_the_plan_of_a_bare_graph_gives_its_schedule():
    stored = Plan.load(FOLDER / "digraph.json")
    plan = memsaver.plan(released_programs.digraph(), checkpoints=stored)
    assert plan.schedule == stored.schedule
    assert plan.peak_bytes <= 700 < plan.baseline_bytes


@pytest.mark.slow
@pytest.mark.parametrize("page", ["readme", "reference", "migrating"])
def test_the_documented_examples_run(page, tmp_path, monkeypatch):
    """A step that saves nothing warns, which is an error here."""
    monkeypatch.chdir(tmp_path)
    script = shutil.copy(FOLDER / f"{page}_examples.txt", "examples.py")
    assert "memsaver" in runpy.run_path(str(tmp_path / script))
