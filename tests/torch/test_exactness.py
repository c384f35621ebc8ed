"""A program gives the same results and side effects planned as plain, in less memory."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsaver
from tests.helpers.torch_steps import (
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
    state_of,
    step_peak,
)


class RoundedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (8 * x).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def writes_through_a_view(layer, hidden):
    hidden = hidden.clone()
    hidden.view(-1, 2)[:, 0].mul_(3)
    return hidden.clamp_(max=2)


def in_16_bits(layer, hidden):
    with torch.autocast("cpu", torch.bfloat16):
        return layer.linear(hidden).float()


def reads_its_own_counter(layer, hidden):
    layer.count = getattr(layer, "count", 0) + 1
    return hidden * layer.count


def has_a_hook(layer, hidden):
    hidden.register_hook(lambda gradient: gradient.clamp(-1e-5, 1e-5))
    return hidden


LAYERS = {
    "dropout": lambda: Layer(part=nn.Dropout(0.25)),
    "noise": lambda: Layer(lambda _, h: h + torch.rand_like(h)),
    "batch_norm": lambda: Layer(part=nn.BatchNorm1d(WIDTH)),
    "spectral_norm": lambda: Layer(part=nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "in_place": lambda: Layer(writes_through_a_view),
    "autocast": lambda: Layer(in_16_bits),
    "custom_function": lambda: Layer(lambda _, h: RoundedForward.apply(h)),
    "python_state": lambda: Layer(reads_its_own_counter),
    "hook": lambda: Layer(has_a_hook),
    "reads_a_value": lambda: Layer(lambda _, h: h / h.max().item()),
    "size_from_data": lambda: Layer(lambda _, h: h - h[h[:, 1] > 0.5].mean(0)),
    "checkpointed_by_hand": lambda: Layer(
        lambda _, h: checkpoint(F.dropout, h, use_reentrant=False)
    ),
}


def blocks(model):
    for layer in model:
        memsaver.checkpointed(layer)
    return loss_of(model)


ENTRIES = {
    "compile": lambda model: memsaver.torch.compile(loss_of(model)),
    "checkpoint_model": lambda model: loss_of(memsaver.checkpoint_model(model)),
    "checkpointed": blocks,
}


QUICK = [
    *((layer, "compile") for layer in ("dropout", "batch_norm", "in_place", "custom_function")),
    *((layer, "compile") for layer in ("spectral_norm", "hook", "reads_a_value")),
    ("dropout", "checkpointed"),
]


@pytest.mark.parametrize(
    ("layer", "entry"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(LAYERS, ENTRIES)
    ],
)
def test_two_steps_equal_plain_in_less_memory(layer, entry):
    def train(enter):
        model, seen = stack(LAYERS[layer]), []
        loss, optimizer = enter(model), torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(2):
            seen += after_a_step(model, loss, batch())
            optimizer.step()
        return seen, step_peak(model, loss, batch())

    (expected, plain_bytes), (found, peak_bytes) = train(loss_of), train(ENTRIES[entry])
    assert_equal(found, expected, 2e-2 if layer == "autocast" else 1e-3)
    assert peak_bytes < 0.6 * plain_bytes


@pytest.mark.filterwarnings("ignore:An output with one or more", "ignore:memsaver saved nothing")
@pytest.mark.parametrize("op", [torch.exp, torch.bernoulli])
@pytest.mark.parametrize("rows", [0, 5])
def test_an_op_may_resize_the_tensor_that_it_writes(op, rows):
    def gated(layer, hidden):
        op(hidden.detach().sigmoid(), out=(gate := 2 * hidden.detach()[:rows]))
        return hidden * gate

    def step(enter):
        model = stack(lambda: Layer(gated))
        return after_a_step(model, enter(model), batch())

    assert_equal(step(ENTRIES["compile"]), step(loss_of), 1e-3)


def accumulates(model):
    for rows in (2048, 700):
        (loss_of(model)(batch(rows)) / 2).backward()


def retains_the_graph(model):
    found = model(batch())
    found.sum().backward(retain_graph=True)
    found[0].sum().backward()


def creates_a_graph(model):
    slopes = torch.autograd.grad(model(batch()).mean(), [*model.parameters()], create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()


def draws_before_the_backward_pass(model):
    loss = model(batch()).mean()
    (loss * torch.rand(())).backward()


def freezes_half(model):
    model(batch()).mean().backward()
    model[6:].requires_grad_(False).eval()
    model(batch()).mean().backward()


@pytest.mark.parametrize(
    "program",
    [accumulates, retains_the_graph, creates_a_graph, draws_before_the_backward_pass, freezes_half],
)
def test_autograd_works_as_it_does_plain(program):
    program(plain := stack(LAYERS["dropout"]))
    expected = state_of(plain)
    program(planned := memsaver.checkpoint_model(stack(LAYERS["dropout"])))
    assert_equal(state_of(planned), expected)


def test_the_logits_of_a_shifted_loss_never_exist_whole():
    model, ids = WordModel(), sentences()
    planned = memsaver.torch.compile(lambda ids: model(ids))
    assert_equal(after_a_step(model, planned, ids), after_a_step(model, model, ids))
    assert step_peak(model, planned, ids) < ids.numel() * 4096 * 4 / 2


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_stock_recurrent_layer_saves(kind):
    model, x = kind(8, 64, bidirectional=True), torch.randn(300, 16, 8)

    def loss(x):
        return model(x)[0].square().mean()

    planned = memsaver.torch.compile(loss)
    assert_equal(after_a_step(model, planned, x), after_a_step(model, loss, x))
    assert step_peak(model, planned, x) < 0.6 * step_peak(model, loss, x)


def test_a_gradient_is_added_to_the_last_one_as_soon_as_it_is_complete():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))), torch.randn(256, 256)
    model(x).sum().backward()
    memsaver.checkpoint_model(model, checkpoints="memory")(x).sum().backward()
    assert (
        peak_of(lambda: model(x).sum().backward()) < sum(w.nbytes for w in model.parameters()) / 2
    )


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model = memsaver.checkpoint_model(stack())
    loss = model(batch()).sum()
    with torch.no_grad():
        model[3].linear.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        loss.backward()


@pytest.mark.parametrize("wants_zeros", [True, False])
def test_a_function_gets_zeros_or_none_for_an_unused_output_as_it_has_asked(wants_zeros):
    seen = []

    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(wants_zeros)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            seen.append(second is not None)
            return 2 * first

    model = stack()
    memsaver.torch.compile(lambda x: Two.apply(model(x))[0].sum())(batch()).backward()
    assert seen == [wants_zeros]


def test_an_error_in_the_user_s_code_leaves_real_tensors_behind():
    model, stored = stack(), []

    def fails(x):
        stored.append(model(x).detach())
        raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        memsaver.torch.compile(fails)(batch())
    assert_equal(stored, [model(batch()).detach()])
