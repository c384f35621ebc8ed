"""Runs `nn.LSTM`, `nn.GRU` and `nn.RNN` in segments of time, each recomputed for its gradient.

Their fused kernels keep several times their output for the backward pass, in one block. A segment
keeps only its inputs, and is an op like any other to the planner.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from memsaver.torch import deferring, private
from memsaver.torch.inference import Results
from memsaver.torch.templates import Template
from memsaver.torch.tensor_types import TensorType

FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_LEAST_STEPS = 16  # of a segment


def in_segments(func: Any, *args: Any) -> tuple[torch.Tensor, ...] | None:
    """Return what one of `FUNCTIONS` returns, or `None` for a call that has to run as it is.

    That is a call on a packed sequence, one with projections, one under autocast, and one with the
    dropout that an accelerator's kernel draws from a hidden state.
    """
    if len(args) != 9 or isinstance(args[3], list | tuple):
        return None
    x, states, weights, has_biases, layers, dropout, is_training, both_ways, batch_first = args
    states, ways = list(states) if func is torch.lstm else [states], 1 + both_ways
    count, drops = 2 + 2 * has_biases, dropout and is_training and layers > 1
    if len(weights) != count * layers * ways or torch.is_autocast_enabled(x.device.type):
        return None
    if (drops and x.device.type != "cpu") or not x.numel():
        return None
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        if layer and drops:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for index in range(layer * ways, (layer + 1) * ways):
            own = [state[index : index + 1] for state in states], weights[index * count :][:count]
            is_reversed = bool(index % ways)
            output, final = _one_way(func, x.flip(0) if is_reversed else x, *own)
            outputs.append(output.flip(0) if is_reversed else output)
            finals.append(final)
        x = torch.cat(outputs, -1) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _one_way(
    func: Any, x: torch.Tensor, states: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    outputs = []
    for part in x.split(max(math.isqrt(len(x)), _LEAST_STEPS)):
        output, *states = Segment.apply(func.__name__, part, *states, *weights)
        outputs.append(output)
    return torch.cat(outputs), states


def recurrent_segment(
    name: str, x: torch.Tensor, *others: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    count = 2 if name == "lstm" else 1
    states, weights = [state.contiguous() for state in others[:count]], others[count:]
    is_training = torch.is_grad_enabled()  # cuDNN gives no gradient otherwise
    options = len(weights) == 4, 1, 0.0, is_training, False, False
    found = getattr(torch, name)(x, states if count == 2 else states[0], weights, *options)
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in found)


def recurrent_segment_backward(name: str, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the gradients of a segment's inputs, given those inputs and its outputs' gradients."""
    count, is_differentiated = 3 if name == "lstm" else 2, torch.is_grad_enabled()
    with (
        private.with_autograd(),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t),
    ):
        inputs = [
            t.view_as(t) if is_differentiated and t.requires_grad else t.detach().requires_grad_()
            for t in tensors[:-count]
        ]
        outputs = recurrent_segment(name, *inputs)
        found = torch.autograd.grad(
            outputs, inputs, tensors[-count:], create_graph=is_differentiated
        )
    # One tensor may be the gradient of both biases.
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in found)


class Segment(torch.autograd.Function):
    """Its backward pass is one op with no effects, so memsaver records it like PyTorch's own."""

    @staticmethod
    def forward(ctx: Any, name: str, *inputs: torch.Tensor) -> Any:
        ctx.function = name
        ctx.save_for_backward(*inputs)
        x, state = inputs[:2]
        shapes = [(len(x), *state.shape[1:]), *[state.shape] * (2 if name == "lstm" else 1)]
        return _recorded(recurrent_segment, name, inputs, shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        inputs = ctx.saved_tensors
        shapes = [tensor.shape for tensor in inputs]
        return None, *_recorded(
            recurrent_segment_backward, ctx.function, (*inputs, *gradients), shapes
        )


def _recorded(fn: Any, name: str, tensors: Sequence[torch.Tensor], shapes: Sequence[Any]) -> Any:
    if (mode := deferring.current()) is None:
        return fn(name, *tensors)
    template, _ = Template.of_call(fn, (name, *tensors), {})
    types = tuple(TensorType.contiguous(s, tensors[0].dtype, tensors[0].device) for s in shapes)
    return tuple(mode.defer(template, tensors, Results(types, None, tuple(range(len(types))))))
