"""Random draws, which are made while a call is recorded, so that generators advance as in plain.

A mask of a dropout is kept as bits. Any other draw is made again from its generator's state.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from memsaver.torch.templates import Template, kinds
from memsaver.torch.tensor_types import TensorType

OWN_GENERATOR = "own"  # stands in a template for a generator that the user has passed

# These take a tensor only for its shape, or to write all of it.
IGNORE_THEIR_INPUT = kinds(
    "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_ rand_like "
    "randint_like randn_like"
)
# How far these advance a generator depends on their shapes alone.
_BY_SHAPE = IGNORE_THEIR_INPUT | {"bernoulli", "normal", "rand", "randint", "randn", "randperm"}
# Multiplying by this gathers the lowest bits of an int64's eight bytes in its highest byte.
_GATHERS_BITS = 0x0102040810204080


def is_draw(template: Template) -> bool:
    facts = template.facts
    if torch.Tag.nondeterministic_seeded not in facts.tags or facts.kind.endswith("_backward"):
        return False
    return facts.kind != "_fused_sdp_choice" and template.get("dropout_p") != 0


def advances_by_shape(template: Template) -> bool:
    return template.facts.kind in _BY_SHAPE or template.facts.kind.startswith("_scaled_dot_product")


def state_of(device: torch.device, generator: torch.Generator | None = None) -> torch.Tensor:
    if generator is not None:
        return generator.get_state()
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_state(
    state: torch.Tensor, device: torch.device, generator: torch.Generator | None = None
) -> None:
    if generator is not None:
        generator.set_state(state)
    elif device.type in ("cpu", "meta"):
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def without_generator(template: Template) -> Template:
    has_own = template.get("generator") is not None
    return template.changed(generator=OWN_GENERATOR) if has_own else template


def redraw(template: Template, device: torch.device, inputs: Sequence[Any]) -> Any:
    """Run a draw from the state that is its last input, and leave every generator as it was."""
    if template.get("generator") == OWN_GENERATOR:
        generator = torch.Generator(device).set_state(inputs[-1])
        return template.changed(generator=generator)(inputs)
    with _restoring(device):
        set_state(inputs[-1], device)
        return template(inputs)


@contextlib.contextmanager
def _restoring(device: torch.device) -> Iterator[None]:
    before = state_of(device)
    try:
        yield
    finally:
        set_state(before, device)


def drawn_mask(template: Template, kind: TensorType) -> tuple[torch.Tensor, int]:
    """Draw the mask of a `bernoulli_` or a `native_dropout`. Returns its bits and peak bytes."""
    if template.facts.kind == "native_dropout":
        return _packed(template([kind.empty()])[1]), 2 * kind.bytes + 2 * kind.elements
    # A CPU draws the same bits for any dtype, and for all but int32 through a copy in that.
    kind = kind._replace(dtype=torch.int32) if kind.device.type == "cpu" else kind
    return _packed(template([kind.empty()]).bool()), kind.bytes + kind.elements


def _packed(mask: torch.Tensor) -> torch.Tensor:
    """Pack a mask along its last axis, eight elements to a byte."""
    if spare := -mask.shape[-1] % 8:
        mask = F.pad(mask, (0, spare))
    words = (
        mask.contiguous().flatten().view(torch.int64).mul_(_GATHERS_BITS).bitwise_right_shift_(56)
    )
    return words.to(torch.uint8).view(*mask.shape[:-1], -1)


def unpack_bits(bits: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a packed mask as zeros and ones, with a last axis of this length."""
    # A table that is made for tensors with no data must not be remembered.
    make = _bits_of_each_byte if type(bits) is torch.Tensor else _bits_of_each_byte.__wrapped__
    mask = torch.embedding(make(dtype, bits.device), bits.int()).flatten(-2)
    return mask[..., :length].contiguous() if length % 8 else mask


@functools.cache
def _bits_of_each_byte(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    byte = torch.arange(256, device=device)
    return (byte[:, None] >> byte[:8] & 1).to(dtype)
