"""Ops that are recorded as several simpler ones, so that they can be split.

Each function takes the op and its arguments by name, and returns `NotImplemented` to leave it.
"""

from collections.abc import Callable
from typing import Any

import torch

from memsaver.torch.program import aten

_NONE, _MEAN, _SUM = range(3)  # ATen's codes for a loss's reduction
PICKED_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
ELEMENTWISE_LOSSES = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "mse_loss"),
    *("smooth_l1_loss", "soft_margin_loss"),
)


def _picked_mean(op: Any, given: dict[str, Any]) -> Any:
    """Take a sum, and count the labels apart, so that no chunk's gradient waits for the others."""
    scores, labels, weights = given["self"], given["target"], given["weight"]
    if given["reduction"] != _MEAN:
        return NotImplemented
    wide, counted = (
        torch.promote_types(scores.dtype, torch.float32),
        labels != given["ignore_index"],
    )
    total = op(*(given | {"reduction": _NONE}).values())[0].sum(dtype=wide)
    if weights is not None:
        counted = torch.where(counted, weights[(labels * counted).long()], 0)
    count = counted.sum(dtype=wide)
    return (total / count).to(scores.dtype), count.to(scores.dtype)


def _reduced_loss(op: Any, given: dict[str, Any]) -> Any:
    if given["reduction"] == _NONE:
        return NotImplemented
    each = op(*(given | {"reduction": _NONE}).values())
    return each.mean() if given["reduction"] == _MEAN else each.sum()


def _reduced_loss_gradient(op: Any, given: dict[str, Any]) -> Any:
    shape, gradient = given["self"].shape, given["grad_output"]
    if (
        given["reduction"] == _NONE
        or gradient.dtype == torch.float16
        or shape != given["target"].shape
    ):
        return NotImplemented
    if given["reduction"] == _MEAN:
        gradient = gradient / shape.numel()
    return op(*(given | {"reduction": _NONE, "grad_output": gradient.expand(shape)}).values())


def _padded(gradient: torch.Tensor, size: int, axis: int, start: int) -> torch.Tensor:
    later = gradient.dim() - 1 - axis % gradient.dim()
    margins = [*[0, 0] * later, start, size - start - gradient.shape[axis]]
    return aten.constant_pad_nd.default(gradient, margins)


def _slice_gradient(op: Any, given: dict[str, Any]) -> Any:
    if given["step"] != 1:
        return NotImplemented
    size = given["input_sizes"][given["dim"]]
    start = slice(given["start"], None).indices(size)[0]
    return _padded(given["grad_output"], size, given["dim"], start)


def _selection_gradient(op: Any, given: dict[str, Any]) -> Any:
    axis, size = given["dim"], given["input_sizes"][given["dim"]]
    return _padded(given["grad_output"].unsqueeze(axis), size, axis, given["index"] % size)


def _picked_by_masks(op: Any, given: dict[str, Any]) -> Any:
    """Only the masks have to be computed at once, to know the result's shape."""
    source, indices = given["self"], list[Any]()
    for index in given["indices"]:
        is_mask = index is not None and index.dtype == torch.bool
        if is_mask and (
            not index.dim() or index.shape != source.shape[len(indices) :][: index.dim()]
        ):
            return NotImplemented
        indices += index.nonzero().unbind(1) if is_mask else [index]
    has_masks = any(index is not None and index.dtype == torch.bool for index in given["indices"])
    return op(source, indices) if has_masks else NotImplemented


def _added_product(op: Any, given: dict[str, Any]) -> Any:
    """A product by itself can be split along the axis that it sums."""
    if given["beta"] != 1 or given["self"].dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return given["self"].add_(aten.mm.default(given["mat1"], given["mat2"]), alpha=given["alpha"])


def _written_to_out(op: Any, given: dict[str, Any]) -> Any:
    """Compute the result by itself, so that it does not depend on what `out` held."""
    out, operands = given["out"], [each for name, each in given.items() if name != "out"]
    found = op.overloadpacket.default(*operands)
    return (
        out.copy_(found) if (found.shape, found.dtype) == (out.shape, out.dtype) else NotImplemented
    )


DECOMPOSITIONS: dict[Any, Callable[[Any, dict[str, Any]], Any]] = {
    aten.addmm_.default: _added_product,
    aten.bmm.out: _written_to_out,
    aten.mm.out: _written_to_out,
    aten.index.Tensor: _picked_by_masks,
    **dict.fromkeys(PICKED_LOSSES, _picked_mean),
    aten.select_backward.default: _selection_gradient,
    aten.slice_backward.default: _slice_gradient,
    **{getattr(aten, name).default: _reduced_loss for name in ELEMENTWISE_LOSSES},
    **{
        getattr(aten, f"{name}_backward").default: _reduced_loss_gradient
        for name in ELEMENTWISE_LOSSES
        if not name.endswith("logits")  # its gradient is made of simple ops already
    },
}
