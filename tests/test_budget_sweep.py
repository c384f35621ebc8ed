"""The jobs of benchmarks/ that check the model of memory, and fit its constants."""

import itertools
import json
import statistics

import pytest

from benchmarks.models.tf_kinds import KINDS
from benchmarks.runners import tf_budgets, tf_refit


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "entry"), list(zip(KINDS, itertools.cycle(tf_budgets.ENTRIES))))
def test_a_budget_holds_or_memsaver_says_so_on_a_kind_of_model(kind, entry, tmp_path):
    """The script also fails a miss with a warning. Those are a matter of the allocator's luck."""
    tf_budgets.main([kind, "--entries", entry, "--json", str(saved := tmp_path / "trials.json")])
    trials = [tf_budgets.Trial(**fields) for fields in json.loads(saved.read_bytes())]
    for trial in trials:
        first, *later = trial.peaks
        assert trial.warned or max(first - trial.left_bytes, *later) <= trial.budget_bytes, trial
        assert trial.left_bytes < trial.plain_bytes / 10, trial  # or the peaks would hide it
    assert statistics.median(trial.settled_bytes / trial.budget_bytes for trial in trials) <= 1


@pytest.mark.parametrize(
    ("peaks", "warned", "misses"),
    [
        ([90, 90, 90, 90], False, []),
        ([110, 110, 90, 90], True, []),
        ([110, 90, 90, 90], False, ["passed in silence"]),
        ([90, 90, 90, 110], True, ["passed after the second step"]),
        ([90, 90, 210, 90], True, ["passed after the second step", "more than plain"]),
        ([], False, ["refused"]),
    ],
)
def test_the_sweep_names_each_kind_of_miss(peaks, warned, misses):
    trial = tf_budgets.Trial("", budget_bytes=100, plain_bytes=200, peaks=peaks, warned=warned)
    assert trial.misses == misses


@pytest.mark.slow
@pytest.mark.parametrize(("constants", "name"), [("rates", "PRODUCT"), ("compiler", "_SHARE")])
def test_constants_can_be_fitted_again(constants, name, capsys):
    tf_refit.main([constants, "--workloads", "gpt", "--size", "small"])
    printed = capsys.readouterr().out
    assert name in printed and "nan" not in printed.split()
