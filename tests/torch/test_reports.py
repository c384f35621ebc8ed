"""What a report says about a model of PyTorch, and whether its advice comes true."""

import pytest
import torch
from torch import nn

import memsaver
from memsaver import commands, planning
from tests.helpers.torch_steps import step_peak


def words(report):
    return " ".join(report.split())


def remedy(plan, word):
    (found,) = (each for each in planning.remedies_of(plan) if word in each.change)
    return found


def one_image(side=256):
    blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16)) for _ in range(4))
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *blocks, nn.Conv2d(16, 2, 1))
    return model, (torch.zeros(1, 3, side, side), torch.zeros(1, side, side, dtype=torch.long))


def test_rows_have_the_module_the_line_and_the_shape_and_no_smaller_batch_is_advised():
    model, batch = one_image()

    def loss(x, y):
        return nn.functional.cross_entropy(model(x), y)

    report = words(memsaver.plan(loss, *batch).report())
    line = f"test_reports.py:{loss.__code__.co_firstlineno + 1}"
    assert f"activations of Conv2d *.0 float32[1,16,256,256] +3 {line}" in report
    assert "the inputs float32[1,3,256,256], int64[1,256,256]" in report
    assert "batch" not in report.partition("These figures")[0]


def test_layers_that_share_the_peak_are_named_together():
    model, (image, _) = one_image()
    for block in model[1:-1]:
        block.extend([nn.SiLU(), nn.GELU()])

    report = words(memsaver.plan(model, image).report())
    title = report.partition("the largest part is ")[2].partition("%")[0]
    assert all(layer in title for layer in ("Conv2d", "GroupNorm", "SiLU", "GELU"))


def test_an_op_that_splits_along_other_axes_is_named_with_the_axis():
    weight = nn.Parameter(torch.ones(1))

    def loss(x):
        return (x * weight).sin().cumsum(1).sin().cumsum(1).sin().sum()

    report = words(memsaver.plan(loss, torch.zeros(1, 2**21), checkpoints="memory").report())
    assert "float32[1,2097152] tensor of 8.00 MiB stays whole" in report
    assert "cannot split the cumsum in loss" in report and "axis 1" in report


@pytest.mark.slow
def test_the_advice_to_mix_precisions_comes_true_and_is_not_repeated():
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(64, 64), nn.Tanh())))
    x = torch.zeros(8192, 64)

    def loss(x, is_mixed=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            return model(x).sum()

    advised = remedy(memsaver.plan(loss, x, split=False), "mixed precision")
    mixed = memsaver.torch.compile(loss, split=False)
    assert step_peak(model, mixed, x, True) <= 1.15 * advised.peak_bytes
    assert "mixed precision" not in memsaver.plan_of(mixed).report()


def test_the_advice_to_freeze_names_the_weight_and_comes_true():
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 4096))

    def loss(x):
        return model(x).square().sum()

    advised = remedy(memsaver.plan(loss, torch.zeros(64, 8), max_overhead=1), "Freeze")
    assert advised.change == "Freeze 2.weight (float32[4096,512])"
    model[2].weight.requires_grad_(False)
    assert memsaver.plan(loss, torch.zeros(64, 8)).peak_bytes <= 1.1 * advised.peak_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", [f"{__name__}:one_image", one_image(8)], ids=["made", "given"])
def test_the_largest_image_trains_within_its_budget(source):
    found = commands.max_image(source, memory="64MiB")
    assert found.size > found.plain_size > 0
    model, (x, y) = one_image(found.size)
    memsaver.checkpoint_model(model, budget=found.budget_bytes)

    def loss():
        return nn.functional.cross_entropy(model(x), y)

    for _ in range(2):
        loss().backward()
        model.zero_grad()
    assert step_peak(model, loss) <= found.budget_bytes
