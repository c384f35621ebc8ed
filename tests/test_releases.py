"""What each release stored still opens and saves memory, and what it documented still runs."""

import json
import logging
import runpy
import shutil

import pytest
import tensorflow as tf

import memsaver
from memsaver import Plan
from memsaver.core.graph import Reason
from tests.helpers import DATA, released_programs
from tests.helpers.released_programs import STEPS, X
from tests.helpers.steps import assert_close, peak
from tests.helpers.tiers import slow_except

FORMAT_VERSIONS = {"e36af40": 1, "9129350": 2}


def stored(pattern):
    """Paths such as "e36af40/chain.json", within `DATA`."""
    paths = (path for release in FORMAT_VERSIONS for path in sorted((DATA / release).glob(pattern)))
    return [path.relative_to(DATA).as_posix() for path in paths]


@pytest.mark.parametrize("file", stored("*.json"))
def test_a_plan_opens_whole_and_saves_again(file, tmp_path):
    path = DATA / file
    written, plan = json.loads(path.read_bytes()), Plan.load(path)
    assert written["format_version"] == FORMAT_VERSIONS[path.parent.name]
    for name in ("peak_bytes", "baseline_bytes", "overhead", "schedule", "checkpoints"):
        assert getattr(plan, name) == written[name]
    assert all(kept["source"] in plan.report() for kept in written["summary"]["kept"])
    plan.save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_bytes())
    for new, old in zip(again["summary"]["kept"], written["summary"]["kept"], strict=True):
        assert old["reason"] in (new["reason"], Reason[new["reason"]].value)  # 1 stored the words
        assert {key: new[key] for key in old} | {"reason": ""} == old | {"reason": ""}
    for name in ("held_before", "held_after", "recomputed", "chunked"):
        pairs = zip(again["summary"][name], written["summary"].get(name, ()), strict=True)
        assert all(old.items() <= new.items() for new, old in pairs)
    assert (again["ways_out"] or []) == written.get("ways_out", [])
    assert Plan.load(tmp_path / "again.json") == plan


PLANS_OF_STEPS = [file for name in STEPS for file in stored(f"{name}.json")]


@pytest.mark.parametrize(
    "file", slow_except(PLANS_OF_STEPS, "e36af40/branch.json", "9129350/split.json")
)
def test_the_plan_of_a_function_saves_memory(file):
    step, options = STEPS[(DATA / file).stem]
    jit_compile, plan = options.get("jit_compile"), Plan.load(DATA / file)
    plain = tf.function(step, jit_compile=jit_compile)
    planned = memsaver.function(step, checkpoints=plan, jit_compile=jit_compile)
    assert_close(planned(X), plain(X))
    if not jit_compile or tf.__version__ >= "2.22":
        assert peak(planned, X) < 0.6 * peak(plain, X)


@pytest.mark.parametrize("file", slow_except(stored("model.json"), "e36af40/model.json"))
def test_the_plan_of_a_model_saves_memory(file):
    plain, planned = released_programs.model(), released_programs.model()
    memsaver.checkpoint_model(planned, checkpoints=Plan.load(DATA / file))
    assert peak(planned.train_on_batch, X, X) < 0.6 * peak(plain.train_on_batch, X, X)
    assert_close(planned.get_weights(), plain.get_weights(), 1e-3)


@pytest.mark.parametrize("file", stored("digraph.json"))
def test_the_plan_of_a_bare_graph_gives_its_schedule(file):
    saved = Plan.load(DATA / file)
    plan = memsaver.plan(released_programs.digraph(), checkpoints=saved)
    assert plan.schedule == saved.schedule
    assert plan.peak_bytes <= 700 < plan.baseline_bytes


@pytest.mark.parametrize("file", ["e36af40/chain.json", "9129350/split.json"])
def test_an_older_plan_that_does_not_match_is_planned_anew(file, caplog):
    step, x = STEPS[(DATA / file).stem][0], tf.concat([X, X[:512]], 0)
    planned, plain = memsaver.function(step, checkpoints=Plan.load(DATA / file)), tf.function(step)
    with caplog.at_level(logging.INFO, logger="memsaver"):
        assert_close(planned(x), plain(x))
    assert "from an older memsaver" in caplog.text
    assert peak(planned, x) < 0.6 * peak(plain, x)


@pytest.mark.slow
@pytest.mark.parametrize("file", stored("*_examples.txt"))
def test_the_documented_examples_run(file, tmp_path, monkeypatch):
    """A step that saves nothing warns, which is an error here."""
    if "jax" in file:
        pytest.importorskip("optax")
    monkeypatch.chdir(tmp_path)
    script = shutil.copy(DATA / file, "examples.py")
    assert "memsaver" in runpy.run_path(str(tmp_path / script))
