"""Large outputs cost nothing until they are read, and whoever reads them gets plain's values."""

import copy
import gc
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsaver
from memsaver.torch import deferring
from tests.helpers.tiers import slow_except
from tests.helpers.torch_steps import WIDTH, Layer, assert_equal, peak_of, sentences, state_of

WORDS = 4096
IDS = sentences()
LOGITS_BYTES = IDS.numel() * WORDS * 4


class Model(nn.Module):
    """It returns its logits beside its loss, as a model of Transformers does."""

    def __init__(self, part=None):
        super().__init__()
        torch.manual_seed(3)
        self.table, self.body = nn.Embedding(WORDS, WIDTH), Layer(part=part or nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids, labelled=True):
        hidden = self.body(self.table(ids).flatten(0, 1)).unflatten(0, ids.shape)
        logits = self.head(hidden)
        loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten()) if labelled else None
        return SimpleNamespace(loss=loss, logits=logits, hidden=hidden)


def shifted_loss(logits, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten(), **options)


def update(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.data -= 100 * weight.grad


# Each of these programs never needs the logits whole.


def ignores_them(model):
    (out := model(IDS)).loss.backward()
    return [out.loss.detach(), torch.tensor(out.logits.shape)]


def takes_the_loss_outside(model):
    logits = model(IDS, False).logits.float()
    right = (logits.argmax(-1) == IDS).float().mean()
    (loss := shifted_loss(logits, label_smoothing=0.1)).backward()
    return [right, loss.detach()]


def logs_before_the_backward_pass(model):
    logits = model(IDS, False).logits
    first = logits.detach().max(-1).values.mean().item()
    each = shifted_loss(logits, reduction="none")
    loss = (each * torch.linspace(0, 1, len(each))).mean()
    second = loss.item()
    loss /= 4
    loss.backward()
    return [torch.tensor([first, second])]


def adds_to_the_model_s_loss(model):
    out = model(IDS)
    (0.5 * out.loss + out.logits.logsumexp(-1).square().mean()).backward()


def takes_a_metric_after_the_update(model):
    out = model(IDS)
    out.loss.backward()
    update(model)
    with torch.inference_mode():
        return [out.logits.log_softmax(-1).amax(-1).clone()]


def compares_two_calls(model):
    chosen, rejected = (shifted_loss(model(ids, False).logits) for ids in (IDS, IDS.flip(1)))
    F.logsigmoid(chosen - rejected).backward()


def uses_only_the_hidden_states(model):
    model(IDS).hidden.square().mean().backward()


def learns_a_temperature_outside(model):
    temperature = torch.tensor(2.0, requires_grad=True)
    shifted_loss(model(IDS, False).logits / temperature.exp()).backward()
    return [temperature.grad]


def evaluates(model):
    model(IDS).loss.backward()
    with torch.no_grad():
        return [model(IDS).loss]


def picks_rows_by_a_mask(model):
    logits = (model(IDS, False).logits[:, :-1] / 30).tanh().float() * 30
    F.cross_entropy(logits[IDS[:, 1:] % 7 > 0], IDS[:, 1:][IDS[:, 1:] % 7 > 0]).backward()


def picks_rows_twice_over(model):
    rows = torch.arange(1500) % 900
    scores = model(IDS, False).logits.log_softmax(-1).flatten(0, 1).index_select(0, rows)
    F.nll_loss(scores, IDS.flatten()[rows]).backward()


def loops_over_sentences_and_chunks(model):
    logits = model(IDS, False).logits[:, 1:]
    totals = torch.stack([sentence.logsumexp(-1) for sentence in logits])
    tops = torch.cat(
        [part.softmax(-1).amax(-1) for part in logits.flatten(0, 1).detach().split(128)]
    )
    (logits.gather(-1, IDS[:, 1:, None])[..., 0] - totals).mean().backward()
    return [tops]


def sets_one_half_against_the_other(model):
    first, second = model(IDS, False).logits.chunk(2)
    scores = (F.cross_entropy(half[0, 5:], IDS[0, 5:]) for half in (first, second))
    F.logsigmoid(next(scores) - next(scores)).backward()


SAVING = [
    picks_rows_by_a_mask,
    picks_rows_twice_over,
    loops_over_sentences_and_chunks,
    sets_one_half_against_the_other,
    ignores_them,
    takes_the_loss_outside,
    logs_before_the_backward_pass,
    adds_to_the_model_s_loss,
    takes_a_metric_after_the_update,
    compares_two_calls,
    uses_only_the_hidden_states,
    learns_a_temperature_outside,
    evaluates,
]


def results_of(program, model, steps):
    """Later steps differ from the first, as they go by what the one before did."""
    torch.manual_seed(5)
    seen = []
    for _ in range(steps):
        model.zero_grad()
        seen += [*(program(model) or ()), *state_of(model)]
    return seen


@pytest.mark.parametrize(
    "program",
    slow_except(
        SAVING, picks_rows_by_a_mask, takes_the_loss_outside, takes_a_metric_after_the_update
    ),
)
def test_every_step_equals_plain_without_the_whole_logits(program):
    model, peaks = memsaver.checkpoint_model(Model(), budget="7MiB"), []

    def measured(model):
        found = []
        peaks.append(peak_of(lambda: found.extend(program(model) or ())))
        return found

    assert_equal(results_of(measured, model, 3), results_of(program, Model(), 3), 1e-3)
    assert max(peaks) < 0.6 * LOGITS_BYTES


# These need them whole, or need their gradient.


def reads_them_after_the_update(model):
    out = model(IDS)
    out.loss.backward()
    update(model)
    return [out.logits.detach()]


def reads_them_after_new_weights_and_no_backward_pass(model):
    out = model(IDS)
    for weight in model.parameters():
        weight.data *= 0.5
    return [shifted_loss(out.logits).detach().clone(), out.logits.detach()]


def hands_them_to_other_libraries(model):
    logits, file = model(IDS).logits.detach(), io.BytesIO()
    torch.save(logits[:, :200], file)
    stored = torch.load(io.BytesIO(file.getvalue()))
    assert type(stored) is torch.Tensor and repr(logits).startswith("tensor(")
    return [stored, torch.from_numpy(logits.numpy()), copy.deepcopy(model(IDS).logits.detach())]


def writes_them_in_place(model):
    logits = model(IDS, False).logits
    logits /= 2
    logits[..., 0] = -10
    total = torch.zeros(())
    total += shifted_loss(logits)
    total.backward()


def hooks_their_gradient(model):
    out = model(IDS)
    out.logits.register_hook(lambda gradient: gradient.clamp(min=-1e-4))
    out.hidden.retain_grad()
    (out.loss + shifted_loss(out.logits)).backward()
    return [out.hidden.grad]


def asks_for_their_gradient(model):
    out = model(IDS)
    slope, bias = torch.autograd.grad(2 * out.loss, [out.hidden, model.head.bias])
    out.hidden.backward(slope)
    return [slope, bias]


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(found := logits.softmax(-1))
        return found

    @staticmethod
    def backward(ctx, gradient):
        (found,) = ctx.saved_tensors
        return found * (gradient - (gradient * found).sum(-1, keepdim=True))


def passes_them_to_a_function(model):
    Softmax.apply(model(IDS, False).logits[:, 1:]).square().sum().backward()


def passes_them_to_vmap(model):
    torch.vmap(lambda rows: rows.logsumexp(-1))(model(IDS, False).logits).mean().backward()


def reads_them_in_another_thread(model):
    logits, found = model(IDS, False).logits, []
    thread = threading.Thread(target=lambda: found.append(shifted_loss(logits)))
    thread.start(), thread.join()
    found[0].backward()


def reads_them_token_by_token(model):
    logits = model(IDS).logits
    return [torch.tensor([logits[0, at].max().item() for at in range(40)])]


def feeds_them_to_another_planned_call(model):
    memsaver.torch.compile(shifted_loss)(model(IDS, False).logits).backward()


def compares_the_logits_of_two_calls(model):
    first, second = (model(IDS, False).logits.log_softmax(-1) for _ in range(2))
    F.kl_div(first, second, log_target=True, reduction="batchmean").backward()


def goes_backward_twice(model):
    out = model(IDS)
    shifted_loss(out.logits).backward(retain_graph=True)
    out.loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        shifted_loss(out.logits).backward()


def assigns_data(model):
    logits, centre = model(IDS, False).logits, torch.zeros(WORDS)
    centre.data = 0.9 * centre + logits.detach().mean((0, 1))
    seen = [centre + 1]
    logits.data = logits.data.clamp(min=0)
    shifted_loss(logits).backward()
    return seen


def reuses_a_large_buffer(model):
    shared, seen = np.zeros((*IDS.shape, WORDS), "float32"), []
    for targets in (torch.zeros(shared.shape), torch.from_numpy(shared)):
        model(IDS).loss.backward()
        for _ in range(2):
            with torch.no_grad():
                seen.append(F.mse_loss(model(IDS, False).logits, targets))
            targets.data += 1
    return seen


def compiles_the_loss(model):
    torch.compile(shifted_loss, backend="aot_eager")(model(IDS, False).logits).backward()


def hooks_their_node(model):
    logits, seen = model(IDS, False).logits, []
    logits.grad_fn.register_prehook(lambda _: seen.append(torch.ones(())))
    shifted_loss(logits).backward()
    return seen


def drops_them_between_two_backward_passes(model):
    out = model(IDS)
    loss = out.hidden.square().mean()
    loss.backward(retain_graph=True)
    del out
    loss.backward()


WHOLE = [
    drops_them_between_two_backward_passes,
    assigns_data,
    reuses_a_large_buffer,
    compiles_the_loss,
    hooks_their_node,
    reads_them_after_the_update,
    reads_them_after_new_weights_and_no_backward_pass,
    hands_them_to_other_libraries,
    writes_them_in_place,
    hooks_their_gradient,
    asks_for_their_gradient,
    passes_them_to_a_function,
    passes_them_to_vmap,
    reads_them_in_another_thread,
    reads_them_token_by_token,
    feeds_them_to_another_planned_call,
    compares_the_logits_of_two_calls,
    goes_backward_twice,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:memsaver saved nothing")
@pytest.mark.parametrize("program", WHOLE)
def test_any_other_use_equals_plain(program):
    model = memsaver.checkpoint_model(Model())
    assert_equal(results_of(program, model, 2), results_of(program, Model(), 2), 1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:memsaver saved nothing")
@pytest.mark.parametrize("program", [p for p in SAVING + WHOLE if "no_backward" not in p.__name__])
@pytest.mark.parametrize("part", [None, lambda: nn.BatchNorm1d(WIDTH)], ids=["dropout", "norm"])
def test_a_program_equals_plain_after_a_step_with_the_loss_outside(program, part):
    def results(model):
        return [*results_of(takes_the_loss_outside, model, 1), *results_of(program, model, 1)]

    planned = memsaver.checkpoint_model(Model(part and part()))
    assert_equal(results(planned), results(Model(part and part())), 1e-3)


@pytest.mark.parametrize("in_16_bits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_default_splits_a_loss_that_needs_a_second_pass_over_the_logits(in_16_bits):
    def step():
        with torch.autocast("cpu", torch.float16, enabled=in_16_bits):
            each = shifted_loss(model(IDS, False).logits, reduction="none").view(2, -1).sum(1)
        F.logsigmoid(each[0] - each[1]).backward()

    model = memsaver.checkpoint_model(Model())
    assert peak_of(step) < 0.6 * LOGITS_BYTES


def test_evaluation_is_recorded_only_where_it_would_not_fit():
    def is_recorded(model, *args):
        seen = []
        hook = model.body.register_forward_hook(lambda *_: seen.append(deferring.current()))
        with hook, torch.no_grad():
            model(*args)
        return seen != [None]

    model = memsaver.checkpoint_model(Model(), budget="7MiB")
    assert [is_recorded(model, IDS) for _ in range(2)] == [True, True]
    assert [is_recorded(model, IDS[:, :16]) for _ in range(2)] == [True, False]


def test_a_forward_pass_that_was_put_off_never_reads_newer_weights():
    plain, model = Model().eval(), memsaver.checkpoint_model(Model().eval())
    takes_the_loss_outside(model)
    logits = model(IDS, False).logits
    torch.optim.SGD(model.parameters(), 100).step()
    assert_equal([logits.detach()], [plain(IDS).logits.detach()])

    takes_the_loss_outside(model)
    logits = model(IDS, False).logits
    model.body.linear.bias.data += 1
    with pytest.raises(RuntimeError, match="a weight has been changed"):
        logits.sum().item()


def test_a_hook_on_a_weight_that_the_loss_does_not_use_is_not_called():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = Layer(), Layer()

        def forward(self, x):
            return self.used(x), self.unused(x)

    model, seen = memsaver.checkpoint_model(TwoHeads()), []
    model.unused.linear.weight.register_hook(seen.append)
    model(torch.ones(4096, WIDTH))[0].sum().backward()
    assert seen == [] and model.unused.linear.weight.grad is None


@pytest.mark.parametrize(
    "program", [ignores_them, takes_the_loss_outside, lambda m: m(IDS).logits * 2]
)
@pytest.mark.slow
def test_steps_leave_no_tensor_behind_even_without_the_collector(program):
    def count():
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    model = memsaver.checkpoint_model(Model())
    for _ in range(3):
        program(model)
    gc.collect(), gc.disable()
    try:
        before = count()
        program(model), program(model)
        assert count() == before
    finally:
        gc.enable()
