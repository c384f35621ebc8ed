"""Rows that are picked from wide logits are computed by themselves, with plain's gradients."""

import random

import pytest
import torch
from torch import nn

import memsaver
from tests.helpers.tiers import slow_except
from tests.helpers.torch_steps import after_a_step, assert_equal

SHAPE = (3, 100, 1024)


def selection(draw, shape):
    """Return a function that takes whole rows of a tensor of this shape."""
    axis, generator = (
        draw.randrange(len(shape) - 1),
        torch.Generator().manual_seed(draw.randrange(99)),
    )
    size, before = shape[axis], (slice(None),) * axis
    numbers = torch.randint(-size, size, (draw.randint(1, size + 2),), generator=generator)
    mask = torch.rand(shape[: axis + 1], generator=generator) < draw.choice([0, 0.02, 0.9])
    inner = torch.rand(size, generator=generator) < 0.8
    start, step = draw.randrange(size), draw.randint(1, 2)
    return draw.choice([
        lambda x: x[mask],
        lambda x: x[(*before, inner)],
        lambda x: x[(*before, numbers)],
        lambda x: x[(*before, numbers[:, None].expand(-1, 2))],
        lambda x: x.index_select(axis, numbers % size),
        lambda x: x[(*before, slice(start, None, step))],
        lambda x: x.select(axis, start),
        lambda x: torch.cat([part.sin() for part in x.chunk(3, axis)], axis),
        lambda x: torch.stack([part.sin() for part in x.unbind(0)[:3]]),
    ])  # fmt: skip


def by_rows(draw):
    scale = torch.linspace(1, 2, SHAPE[-1])
    choices = [torch.tanh, lambda x: x.log_softmax(-1), lambda x: x.double().float() / 3]
    return draw.choice(
        [*choices, lambda x: x * scale, lambda x: x.softmax(0), lambda x: x + x, lambda x: x]
    )


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("seed", slow_except(range(120), *range(10)))
def test_random_selections_equal_plain(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, SHAPE[-1], bias=bool(seed % 2)))
    x = torch.randn(*SHAPE[:-1], 8)

    def loss():
        draw, total = random.Random(seed), 0
        logits = by_rows(draw)(model(x))
        for _ in range(draw.randint(1, 3)):
            part = logits
            for _ in range(draw.randint(1, 2)):
                if part.dim() > 1 and part.numel():
                    part = by_rows(draw)(selection(draw, part.shape)(part))
            total = total + (part * torch.linspace(0, 1, SHAPE[-1])).square().sum()
        return total

    def results(loss):  # in one tensor, as a softmax over rows leaves a bias only rounding errors
        value, _, *gradients = after_a_step(model, loss)
        return value, torch.cat([gradient.flatten() for gradient in gradients])

    assert_equal(results(memsaver.torch.compile(loss)), results(loss), 2e-4)
