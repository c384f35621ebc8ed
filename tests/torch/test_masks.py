"""A chunk of queries skips the keys that a mask hides, and only where that is exact."""

import math

import pytest
import torch
import torch.nn.functional as F

import memsaver
from memsaver.search.split import loops_of
from tests.helpers.masks import HEADS, LENGTH, MASKS, OUTLIERS, WINDOW, by_queries
from tests.helpers.torch_chunks import Case
from tests.helpers.torch_steps import assert_equal


def filled(scores, mask, bias):
    return scores.masked_fill(~mask, -1e9).softmax(-1)


# Each makes the weights from the scores, a boolean mask and a learned bias.
KINDS = {
    "fill": filled,
    "minus 1e4": lambda s, m, b: (s + (1 - m.float()) * -1e4).softmax(-1),
    "dropout": lambda s, m, b: F.dropout(filled(s, m, b), 0.25),
    "bias": lambda s, m, b: (b + s + torch.where(m, 0.0, -1e9)).softmax(-1),
    "in place": lambda s, m, b: s.masked_fill_(~m, -math.inf).div_(0.7).softmax(-1),
    "capped": lambda s, m, b: torch.where(m, 5 * torch.tanh(s / 5), -1e9).softmax(-1),
    "double": lambda s, m, b: (s + ~m * -1e4).softmax(-1, dtype=torch.float64).float(),
    "bfloat16": lambda s, m, b: filled(s.bfloat16(), m, b).float(),
}


def leaves():
    torch.manual_seed(1)
    shapes = [*[(2, HEADS // 2, LENGTH, 64)] * 3, (LENGTH, LENGTH)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def allocated_bytes(run):
    """Return the sum of all allocations, which shrinks with the keys that the ops run on."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


class Attention:
    """An attention that is split by queries, and whose mask can be changed."""

    def __init__(self, kind, given=None, also=lambda scores, weights: (), tolerance=1e-4):
        (q, k, v, bias), self.mask = given or leaves(), torch.tensor(WINDOW)

        def attend():
            weights = kind(scores := q @ k.mT / 8, self.mask, bias)
            return (weights @ v).sin(), *also(scores, weights)

        self.case = Case(attend, [q, k, v, bias], tolerance)
        split = by_queries(splittable := self.case.splittable())
        self.loops = loops_of(splittable, split), split.chunkings

    def check(self, mask):
        """Compare it with the plain step, and return the bytes that it allocates in all."""
        self.mask.copy_(torch.tensor(mask))
        self.case.expect_again()
        return allocated_bytes(lambda: self.case.check(self.loops))


def test_a_window_skips_keys_unless_a_row_sees_none():
    attention = Attention(filled)
    assert attention.check(WINDOW) < 0.9 * attention.check(MASKS["closed"])


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_hidden_keys_are_skipped_and_every_mask_gives_the_plain_result(name):
    tolerance = 1e-2 if name == "bfloat16" else 1e-4
    attention = Attention(KINDS[name], tolerance=tolerance)
    sizes = {what: attention.check(mask) for what, mask in MASKS.items()}
    assert sizes["window"] < sizes["causal"] < 0.9 * sizes["open"]


@pytest.mark.slow
@pytest.mark.parametrize(("slot", "number"), OUTLIERS)
def test_a_score_that_outweighs_the_penalty_or_is_not_finite_reaches_the_results(slot, number):
    given = leaves()
    given[slot].detach()[0, 0, 550, 0] = number
    Attention(KINDS["minus 1e4"], given).check(MASKS["right padding"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "also",
    [
        lambda scores, weights: [weights],
        lambda scores, weights: [scores.sum(-1)],
        lambda scores, weights: [(weights * (weights + 1e-3).log()).sum(-1)],
    ],
    ids=["weights", "scores", "entropy"],
)
def test_other_readers_of_the_scores_and_weights_see_all_keys(also):
    Attention(filled, also=also).check(WINDOW)


@pytest.mark.slow
def test_a_planned_attention_skips_within_its_budget_and_at_other_lengths():
    torch.manual_seed(1)
    weight = torch.randn(3, 64, 64, requires_grad=True)

    def loss(x, mask):
        q, k, v = (x @ weight / 8).split(1, -3)
        return (filled(q @ k.mT / 8, mask, None) @ v).sin().sum()

    def run(fn, length, is_causal=True):
        torch.manual_seed(2)
        mask = torch.ones(length, length, dtype=torch.bool)
        value = fn(torch.randn(2, 1, length, 64), mask.tril() if is_causal else mask)
        return value.detach(), *torch.autograd.grad(value, weight)

    planned = memsaver.torch.compile(loss, budget=0.35)
    for length in (2048, 2000):
        assert_equal(run(planned, length), run(loss, length))
    causal, full = (allocated_bytes(lambda f=f: run(planned, 2048, f)) for f in (True, False))
    assert causal < 0.9 * full
