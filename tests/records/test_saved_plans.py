import codecs
import dataclasses
import json
import re
import subprocess
import sys

import pytest
import tensorflow as tf

import memsaver
from memsaver import Plan
from memsaver.records.file import STORED_KEYS
from tests.helpers import DATA
from tests.helpers.graphs import chain
from tests.helpers.steps import X, assert_close, chain_step, peak, tape_step


@pytest.fixture
def saved(tmp_path):
    plan = memsaver.plan(chain(12), budget=6)
    plan.save(tmp_path / "plan.json")
    return plan, tmp_path / "plan.json"


def test_plan_comes_back_whole(saved):
    plan, path = saved
    assert Plan.load(path) == plan
    assert memsaver.plan(chain(12), checkpoints=Plan.load(path)).schedule == plan.schedule


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plan_saved_again_on_windows_is_the_same(saved, encoding):
    plan, path = saved
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(codecs.encode(text, encoding))
    assert Plan.load(str(path)) == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: "[1, 2]", "not a memsaver plan"),
        (
            lambda text: text.replace('"format_version": 3', '"format_version": 7'),
            "Upgrade memsaver",
        ),
        (lambda text: text.replace('"parts"', '"arts"'), "damaged: plan has no 'parts'"),
        (lambda text: text.replace('"peak_bytes": 6', '"peak_bytes": "6"'), "damaged"),
        (lambda text: re.sub(r'"overhead": [^,}]*', '"overhead": NaN', text), "overhead holds nan"),
        (lambda text: re.sub(r'"overhead": [^,}]*', '"overhead": 1e999', text), "damaged"),
        (lambda text: text.replace('"order": [', '"order": [-1, '), "order holds -1"),
        (
            lambda text: text.replace('"schedule": [', f'"schedule": [{"[" * 600}{"]" * 600}, '),
            "damaged",
        ),
    ],
)
def test_unusable_file_gets_a_clear_error(saved, change, message):
    _, path = saved
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=message):
        Plan.load(path)


def test_plan_of_format_version_1_still_opens_and_applies():
    plan = Plan.load(DATA / "plan_version_1.json")
    assert "Tanh" in plan.report()
    step = memsaver.function(tape_step, checkpoints=plan)
    assert peak(step, X) <= plan.peak_bytes < plan.baseline_bytes / 2
    assert memsaver.plan_of(step).schedule == plan.schedule


@pytest.mark.slow
def test_plan_from_another_process_applies_under_other_names(tmp_path):
    code = (
        "import memsaver, sys\nfrom tests.helpers import steps\n"
        "memsaver.plan(steps.tape_step, steps.X, budget='14MiB').save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "plan.json"], check=True)
    plan = Plan.load(tmp_path / "plan.json")

    @memsaver.function(checkpoints=plan)
    def renamed(x):
        with tf.name_scope("elsewhere"):
            return tape_step(x)

    assert peak(renamed, X) <= 14 * 2**20
    assert_close(renamed(X), tape_step(X))


def test_plan_for_a_step_applies_through_gradients():
    plan = memsaver.plan(chain_step(length=30), X, checkpoints="memory")
    assert peak(chain_step(length=30, checkpoints=plan), X) <= plan.peak_bytes < 12 * 2**20


@pytest.mark.parametrize("call", [(X[:1024], 40), (X, 41)], ids=["shape", "depth"])
def test_plan_for_another_graph_says_to_plan_again(call):
    step = memsaver.function(tape_step, checkpoints=memsaver.plan(tape_step, X))
    with pytest.raises(ValueError, match=r"another graph.*Plan again"):
        step(*call)


def test_a_field_that_is_not_stored_has_a_default():
    for kind, keys in STORED_KEYS.items():
        needed = {f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING}
        assert needed <= set(keys.split())
