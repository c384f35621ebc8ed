"""Programs that reach into autograd or into a tensor's memory. Each runs plain and planned.

A program takes `wrap`, which plans a function or leaves it, and returns tensors to compare.
"""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsaver
from tests.helpers.torch_steps import (
    ROWS,
    WIDTH,
    Layer,
    WordModel,
    assert_equal,
    batch,
    loss_of,
    sentences,
    stack,
    state_of,
    step_peak,
)

pytestmark = pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")


def slices_a_weight_elsewhere_in_each_step(wrap):
    model, table = stack(), torch.randn(3, WIDTH, requires_grad=True)
    loss = wrap(lambda task: loss_of(model)(batch() + table[task]))
    return [torch.autograd.grad(loss(task), table)[0] for task in (0, 2, 1)]


def updates_each_weight_in_the_backward_pass(wrap):
    model = stack()

    def update(weight):
        weight.detach().sub_(weight.grad.sign() / 4)

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    wrap(lambda x: model(x))(batch()).square().mean().backward()
    return state_of(model)


def changes_an_input_that_has_a_history(wrap):
    model = stack()
    wrap(lambda hidden: loss_of(model[1:])(hidden.mul_(3)))(model[0](batch())).backward()
    return state_of(model)


def assigns_data_after_reading_it(wrap):
    model, centre = stack(), torch.ones(WIDTH)

    def loss(x):
        found = ((hidden := model(x)) - centre).square().mean()
        centre.data = hidden.detach().mean(0)
        return found

    (value := wrap(loss)(batch())).backward()
    return [value.detach(), centre, *state_of(model)]


def refills_a_numpy_array(wrap):
    model, array = stack(), np.zeros(WIDTH, "float32")

    def loss(x):
        for index, layer in enumerate(model):
            array[:] = index
            x = layer(x) + torch.from_numpy(array)
        return x.square().mean()

    (value := wrap(loss)(batch())).backward()
    return [value.detach(), *state_of(model)]


def pools_a_frozen_encoder_over_padding(wrap):
    model = stack(depth=1)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), 2)
    padding = torch.arange(16) >= torch.randint(4, 16, (ROWS // 16, 1))

    def loss(x):
        with torch.no_grad():
            hidden = encoder.eval()(x.view(-1, 16, WIDTH), src_key_padding_mask=padding)
        return loss_of(model)(hidden.mean(1))

    return [wrap(loss)(batch()).detach()]


def asks_for_the_gradient_of_a_stored_output(wrap):
    model, stored = stack(), []
    model.register_forward_hook(lambda module, args, output: stored.append(output))
    found = [wrap(fn)(batch()) for fn in (lambda x: model(x), lambda x: model(x).flatten())]
    return torch.autograd.grad(sum(each.square().sum() for each in found), stored)


class ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sign()


def stores_a_second_loss_behind_a_custom_function(wrap):
    model, stored = stack(), []

    def loss(x):
        hidden = ClipsItsGradient.apply(model(x))
        stored.append(hidden.square().mean())
        return hidden.mean()

    (wrap(loss)(batch()) + stored[0]).backward()
    return state_of(model)


def checkpoints_a_batch_norm_by_hand(wrap):
    model = stack(lambda: Layer(part=nn.BatchNorm1d(WIDTH)), 3)
    wrap(lambda x: checkpoint(model, x, use_reentrant=False).square().mean())(batch()).backward()
    return state_of(model)


def packs_sequences_of_other_lengths(wrap):
    model = nn.ModuleList([stack(depth=2), nn.GRU(WIDTH, 4)])

    @wrap
    def loss(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(model[0](x).view(-1, 4, WIDTH)[:6], lengths)
        return model[1](packed)[1].square().mean()

    for lengths in ([6, 4, 3, 1], [6, 3, 3, 2]):
        loss(batch(), lengths).backward()
    return state_of(model)


def takes_two_losses_one_after_the_other(wrap):
    model = stack()
    losses = wrap(lambda x: (loss_of(model[:6])(x), loss_of(model[6:])(x)))(batch())
    for loss in losses:
        loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        losses[0].backward()
    return state_of(model)


def learns_its_quantization(wrap):
    model = stack(depth=2)
    observer = torch.ao.quantization.default_fused_per_channel_wt_fake_quant()
    wrap(lambda x: F.linear(model(x), observer(model[0].linear.weight)).mean())(batch()).backward()
    return [observer.scale, *state_of(model)]


def logs_through_lists(wrap):
    model, logged = stack(), []

    def loss(x):
        found = loss_of(model)(x)
        logged.extend([torch.as_tensor([found.detach() + 1]), torch.Tensor([found.detach() * 2])])
        return found

    wrap(loss)(batch()).backward()
    return [*logged, *state_of(model)]


def runs_a_teacher_in_inference_mode(wrap):
    model = stack(lambda: Layer(part=nn.Dropout()))

    def loss(x):
        with torch.inference_mode():
            target = model(x.repeat(2, 1)).double().T.reshape(2, -1)[0].float()
        return F.mse_loss(model(x).flatten(), target.clone())

    (value := wrap(loss)(batch())).backward()
    return [value.detach(), *state_of(model)]


def aligns_labels_of_other_lengths(wrap):
    model = stack()

    @wrap
    def loss(x, lengths):
        scores = model(x).view(-1, 2, WIDTH)[:30].log_softmax(-1)
        return F.ctc_loss(scores, torch.arange(1, 17).view(2, 8), torch.tensor([30, 20]), lengths)

    for lengths in ([8, 3], [2, 5]):
        loss(batch(), torch.tensor(lengths)).backward()
    return state_of(model)


def routes_rows_to_experts(wrap):
    model, experts = stack(), torch.randn(2, WIDTH, 8, requires_grad=True)
    ends = torch.tensor([600, ROWS], dtype=torch.int32)
    wrap(lambda x: F.grouped_mm(model(x), experts, offs=ends).square().mean())(batch()).backward()
    return [experts.grad, *state_of(model)]


def weighs_classes_and_scales_the_loss(wrap):
    model, weights = stack(), torch.rand(WIDTH)
    labels = torch.randint(WIDTH, (ROWS,)).masked_fill(torch.rand(ROWS) < 0.3, -100)
    (value := wrap(lambda x: F.cross_entropy(model(x), labels, weights))(batch())).mul(
        -3
    ).backward()
    return [value.detach(), *state_of(model)]


@pytest.mark.parametrize(
    "program",
    [
        slices_a_weight_elsewhere_in_each_step,
        updates_each_weight_in_the_backward_pass,
        changes_an_input_that_has_a_history,
        assigns_data_after_reading_it,
        refills_a_numpy_array,
        pools_a_frozen_encoder_over_padding,
        asks_for_the_gradient_of_a_stored_output,
        stores_a_second_loss_behind_a_custom_function,
        checkpoints_a_batch_norm_by_hand,
        packs_sequences_of_other_lengths,
        takes_two_losses_one_after_the_other,
        learns_its_quantization,
        logs_through_lists,
        aligns_labels_of_other_lengths,
        routes_rows_to_experts,
        runs_a_teacher_in_inference_mode,
        weighs_classes_and_scales_the_loss,
    ],
)
def test_a_program_equals_plain(program):
    assert_equal(program(memsaver.torch.compile), program(lambda fn: fn))


def test_a_loss_in_an_object_of_the_user_s_own_is_split():
    model, ids = WordModel(), sentences()
    planned = memsaver.torch.compile(lambda ids: types.SimpleNamespace(loss=model(ids)))
    assert step_peak(model, lambda: planned(ids).loss) < step_peak(model, model, ids) / 4


def test_a_loss_in_float16_is_split_and_scaled_from_the_start():
    model, ids = WordModel().half(), sentences()
    planned, found = memsaver.torch.compile(lambda ids: model(ids), budget=0.3), []
    for loss in (planned, model):
        model.zero_grad()
        torch.manual_seed(0)
        (loss(ids).float() * 2**12).backward()
        found.append(state_of(model))
    assert_equal(*found, tolerance=1e-2)


def test_a_kernel_s_error_names_the_user_s_line():
    with pytest.raises(IndexError) as caught:
        memsaver.torch.compile(lambda ids: WordModel()(ids))(sentences() + 1000)
    assert "torch_steps.py" in caught.value.__notes__[0]
