"""The jobs of benchmarks/ that check the model of memory, and fit its constants."""

import itertools
import json
import pkgutil
import statistics

import pytest

from benchmarks.models.tf_kinds import KINDS
from benchmarks.runners import tf_ablation, tf_budgets, tf_refit
from tests.helpers.peaks import MOST_BY_NOISE, MOST_WITH_A_WARNING


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "entry"), list(zip(KINDS, itertools.cycle(tf_budgets.ENTRIES))))
def test_a_budget_holds_or_memsaver_says_so_on_a_kind_of_model(kind, entry, tmp_path):
    """The job fails any miss. Here a small one with a warning passes, as the allocator's luck."""
    tf_budgets.main([kind, "--entries", entry, "--json", str(saved := tmp_path / "trials.json")])
    trials = [tf_budgets.Trial(**fields) for fields in json.loads(saved.read_bytes())]
    for trial in trials:
        first, *later = trial.peaks
        peak_bytes = max(first - trial.left_bytes, *later)
        allowed = MOST_WITH_A_WARNING if trial.warned else 1
        assert peak_bytes <= allowed * trial.budget_bytes, trial
        assert peak_bytes <= MOST_BY_NOISE * trial.plain_bytes, trial
        assert "more than plain" not in trial.misses, trial  # tighter, once the plan has settled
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


def test_every_switch_of_the_ablation_names_something_that_exists():
    for switch in (tf_ablation.SEARCH | tf_ablation.PASSES).values():
        with tf_ablation.switched_off(switch):
            for name, value in switch.patches.items():
                assert pkgutil.resolve_name(f"memsaver.{name}") is value


@pytest.mark.slow
def test_the_ablation_shows_a_part_that_helps(capsys):
    tf_ablation.main(["search", "--switches", "small_nodes_between", "--models", "grouped_queries"])
    _, _, _, worst_peak, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert float(worst_peak) > 2
