"""Lets a step be planned on the `meta` device, where tensors have shapes and no data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from memsaver.torch import private
from memsaver.torch.program import Program
from memsaver.torch.templates import Template

_CPU, _META = torch.device("cpu"), torch.device("meta")
_HALVES = (torch.float16, torch.bfloat16)
_MOST_MADE_UP_BYTES = 2**28


def is_used_by(template: Template, tensors: Sequence[torch.Tensor]) -> bool:
    return template.get("device") == _META or any(tensor.is_meta for tensor in tensors)


def on_the_cpu(
    program: Program, inputs: Sequence[Any], *, reads_weights: bool
) -> tuple[Program, list[Any]]:
    """Return a program whose values the model's code can read, with ones for the data.

    Models ask about positions and masks. Ones make a batch with no padding.
    """
    if reads_weights or sum(t.nbytes for t in inputs if t.is_meta) > _MOST_MADE_UP_BYTES:
        raise ValueError(
            "the model's code reads a value that depends on its weights, and on the meta device it "
            "has none. Plan it with real weights."
        )
    ops = [
        replace(op, template=op.template.changed(device=_CPU))
        if op.template.get("device") == _META
        else op
        for op in program.ops
    ]
    types = [kind._replace(device=_CPU) if kind.elements else kind for kind in program.types]
    given = [torch.ones_like(each, device=_CPU) if each.is_meta else each for each in inputs]
    return replace(program, ops=ops, types=types), given


class Attention(TorchFunctionMode):
    """Picks the fused kernel that the real device would. `meta` would build all the scores."""

    def __init__(self, is_for_a_gpu: bool) -> None:
        super().__init__()
        self._is_for_a_gpu = is_for_a_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is F.scaled_dot_product_attention
        found = self._fused(*args, **kwargs or {}) if is_attention else None
        return func(*args, **kwargs or {}) if found is None else found

    def _fused(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor | None:
        if not query.is_meta or query.dim() != 4:
            return None
        given, mask = (query, key, value), attn_mask
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
        if not self._is_for_a_gpu:
            if dropout_p or (mask is not None and mask.requires_grad):
                return None
            return private.CPU_ATTENTION(*given, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
        if mask is None and query.dtype in _HALVES:
            return private.FLASH_ATTENTION(*given, dropout_p, is_causal, scale=scale)[0]
        if query.shape[1] != key.shape[1]:  # only the kernel above takes groups of queries
            return None
        mask = mask if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        return private.EFFICIENT_ATTENTION(*given, mask, True, dropout_p, is_causal, scale=scale)[0]


class Autocast(TorchFunctionMode):
    """Casts as CUDA's autocast does for the usual ops. PyTorch has none for `meta`."""

    _NARROW = frozenset({
        *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention),
        *(torch.matmul, torch.Tensor.matmul, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    })  # fmt: skip
    _WIDE = frozenset({F.layer_norm, F.group_norm, F.softmax, F.log_softmax, F.cross_entropy})

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = self._dtype if func in self._NARROW else func in self._WIDE and torch.float32

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

        args, kwargs = private.map_only(torch.Tensor, cast, (args, kwargs or {}))
        return func(*args, **kwargs)
