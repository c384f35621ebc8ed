"""The ways of computing a loss that are compared on PyTorch."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import memsaver

_ROWS_OF_A_CHUNK, _MICRO_BATCHES = 256, 8


def loss_under(method: str, model: Any, loss: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """Return `loss(model, ...)` as the method computes it. This may change the model."""
    (name, _, value), plain = method.partition("="), functools.partial(loss, model)
    if name.startswith("blocks"):
        _checkpoint_blocks(model)
    if name == "blocks+micro_batches":
        return functools.partial(_in_micro_batches, plain)
    if name == "blocks+chunked_loss":
        return functools.partial(_chunked_loss, model)
    if name == "activation_memory_budget":
        compiled = torch.compile(plain)
        return torch._functorch.config.patch(activation_memory_budget=float(value))(compiled)
    if name == "budget":
        is_share = value.replace(".", "", 1).isdigit() and float(value) <= 1
        return memsaver.torch.compile(plain, budget=float(value) if is_share else value)
    if name == "inductor":
        return memsaver.torch.compile(plain, backend="inductor")
    return memsaver.torch.compile(plain, checkpoints=name) if name in ("auto", "memory") else plain


def _checkpoint_blocks(model: Any) -> None:
    """Use the library's own switch. A model with none has each of its "layers" wrapped."""
    if hasattr(model, "enable_gradient_checkpointing"):  # Diffusers' name for it
        model.enable_gradient_checkpointing()
    elif model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        for path, block in model.named_modules():
            if re.search(r"(layers|blocks?)(\.\d+)+$", path) and not isinstance(
                block, torch.nn.ModuleList
            ):
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _in_micro_batches(loss: Callable[..., torch.Tensor], **inputs: torch.Tensor) -> torch.Tensor:
    """Accumulate the gradients of all micro-batches but the last, and return that one's loss."""
    parts = zip(*(tensor.chunk(_MICRO_BATCHES) for tensor in inputs.values()), strict=True)
    *earlier, last = batches = [dict(zip(inputs, part, strict=True)) for part in parts]
    for batch in earlier:
        (loss(**batch) / len(batches)).backward()
    return loss(**last) / len(batches)


def _chunked_loss(model: Any, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return a causal model's loss, with the logits of only a few positions alive at a time."""
    states = model.base_model(input_ids).last_hidden_state[:, :-1].flatten(0, 1)
    next_words, total = labels[:, 1:].flatten(), 0

    def part(start: int, states: torch.Tensor) -> torch.Tensor:
        words = next_words[start : start + len(states)]
        logits = model.lm_head(states).float()
        return torch.nn.functional.cross_entropy(logits, words, reduction="sum")

    for index, chunk in enumerate(states.split(_ROWS_OF_A_CHUNK)):
        total += checkpoint(part, index * _ROWS_OF_A_CHUNK, chunk, use_reentrant=False)
    return total / len(next_words)
