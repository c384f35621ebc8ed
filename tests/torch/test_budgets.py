"""Budgets on PyTorch, against measured peaks."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import memsaver
from memsaver.torch import devices
from tests.helpers.torch_steps import (
    MIB,
    WIDTH,
    Layer,
    WordModel,
    after_a_step,
    assert_equal,
    batch,
    loss_of,
    peak_of,
    sentences,
    stack,
    step_peak,
)


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_a_budget_holds_and_is_predicted_within_five_per_cent(share):
    model, ids = WordModel(), sentences()
    budget = int(share * step_peak(model, model, ids))
    planned = memsaver.torch.compile(lambda ids: model(ids), budget=budget)
    planned(ids).backward()
    assert (peak_bytes := step_peak(model, planned, ids)) <= budget
    assert peak_bytes == pytest.approx(memsaver.plan_of(planned).peak_bytes, rel=0.05)


@pytest.mark.slow
def test_a_refusal_changes_nothing_and_names_a_budget_that_holds():
    model = stack(lambda: Layer(part=nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())))
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(memsaver.BudgetError) as refusal:
        memsaver.torch.compile(loss_of(model), budget="2 kb")(batch())
    assert_equal(
        [*model.state_dict().values(), torch.get_rng_state()], [*before.values(), generator]
    )
    planned = memsaver.torch.compile(loss_of(model), budget=refusal.value.lowest_peak_bytes)
    assert step_peak(model, planned, x := batch()) <= refusal.value.lowest_peak_bytes + x.nbytes


@pytest.mark.slow
def test_other_lengths_keep_the_budget_and_shorter_ones_reuse_a_plan():
    model = WordModel()
    planned, plans = memsaver.torch.compile(lambda ids: model(ids), budget="6MiB"), []
    for length in (300, 512, 490, 401, 333):
        ids = sentences(length)
        assert_equal(after_a_step(model, planned, ids), after_a_step(model, model, ids))
        assert step_peak(model, planned, ids) <= 6 * MIB
        plans.append(memsaver.plan_of(planned))
    assert all(plan is plans[1] for plan in plans[2:])


@torch.library.custom_op("memsaver_tests::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(12, 1)[: len(x)].clone()


wasteful.register_fake(torch.empty_like)
wasteful.register_autograd(lambda ctx, gradient: gradient)


def test_a_run_that_passes_its_budget_warns():
    model = stack()
    planned = memsaver.torch.compile(lambda x: wasteful(model(x)).square().sum(), budget="3MiB")
    with pytest.warns(UserWarning, match="budget"):
        planned(batch()).backward()


def test_the_device_s_budget_leaves_room_for_state_that_the_optimizer_has_yet_to_make():
    model = memsaver.checkpoint_model(stack(), budget="device")
    weights = [*model.parameters()]
    optimizer = torch.optim.Adam(weights)
    assert devices.missing_state_bytes(weights) == 2 * sum(weight.nbytes for weight in weights)
    model(batch()).sum().backward()
    optimizer.step()
    assert devices.missing_state_bytes(weights) == 0


class HoldsEveryActivation(nn.Sequential):
    """As a functional model of Keras does, until its call returns."""

    def forward(self, x):
        held = [x]
        for layer in self:
            held.append(layer(held[-1]))
        return held[-1].mean()


def test_every_evaluation_keeps_the_budget_where_the_model_s_code_holds_tensors():
    model, x = HoldsEveryActivation(*stack()), batch(8192)
    with torch.no_grad():
        budget = peak_of(lambda: model(x)) // 2
        memsaver.checkpoint_model(model, budget=budget)
        assert max(peak_of(lambda: model(x)) for _ in range(3)) <= budget


UNDER_A_LIMIT = """
import resource, psutil, torch, memsaver
from tests.helpers.torch_steps import WordModel, after_a_step, assert_equal, sentences

torch.set_num_threads(1)
model, ids = WordModel(), sentences(8192)  # the logits take 256 MiB
expected = after_a_step(model, memsaver.torch.compile(lambda ids: model(ids)), ids)
most = psutil.Process().memory_info().vms + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (most, most))
planned = memsaver.torch.compile(lambda ids: model(ids), budget="2GiB")
assert_equal(after_a_step(model, planned, ids), expected)
print(memsaver.plan_of(planned).peak_bytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces that limit")
def test_a_forward_pass_that_runs_out_of_memory_is_planned_tighter_and_run_again():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 400 * MIB
    assert "runs again under a smaller plan" in done.stderr


TILES_UNDER_A_LIMIT = """
import resource, psutil, torch, memsaver
from torch import nn

def stage(given, made):
    return nn.Conv2d(given, made, 3), nn.GroupNorm(4, made), nn.SiLU(), nn.MaxPool2d(2)

model, image = nn.Sequential(*stage(3, 16), *stage(16, 24)), torch.randn(1, 3, 2000, 2200)
planned = memsaver.torch.compile(lambda x: model(x).mean(), budget="450MiB")
before = psutil.Process().memory_info().data
resource.setrlimit(resource.RLIMIT_DATA, (before + 800 * 2**20,) * 2)
for _ in range(2):
    planned(image).backward()
print(psutil.Process().memory_info().data - before)
"""

A_BACKWARD_PASS_UNDER_A_LIMIT = """
import resource, psutil, torch, memsaver
from tests.helpers.torch_steps import WordModel, assert_equal, sentences

torch.set_num_threads(1)
model, ids = WordModel(), sentences(8192)
weights = [*model.parameters()]
torch.manual_seed(0)
expected = torch.autograd.grad(memsaver.torch.compile(lambda ids: model(ids))(ids), weights)
torch.manual_seed(0)
loss = memsaver.torch.compile(lambda ids: model(ids), budget="2GiB")(ids)
most = psutil.Process().memory_info().vms + 16 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (most, most))
assert_equal(torch.autograd.grad(loss, weights), expected)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces that limit")
def test_tiles_leave_no_holes_in_the_heap_where_memory_is_short():
    done = subprocess.run(
        [sys.executable, "-c", TILES_UNDER_A_LIMIT], capture_output=True, text=True
    )
    assert done.returncode == 0 and "runs again" not in done.stderr, done.stderr
    assert int(done.stdout) < 200 * MIB


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces that limit")
def test_a_backward_pass_is_planned_tighter_until_it_fits():
    command = [sys.executable, "-c", A_BACKWARD_PASS_UNDER_A_LIMIT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("runs again under a smaller plan") > 1
