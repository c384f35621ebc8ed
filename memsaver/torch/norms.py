"""Opens the group and batch norms over large images into ops that can run on tiles.

Each pass becomes a sum over the image, a small op on the sums, and an op on each pixel. The sums
are in float64, so that one pass over the image gives a variance that loses no digits.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memsaver.search.tile_regions import SMALL_BATCH
from memsaver.torch.program import Op, Program
from memsaver.torch.templates import Slot, Template
from memsaver.torch.tensor_types import TensorType

_LEAST_PIXELS = 2**14  # of one image; tiles would be mostly halo in a smaller one
_NORMS = ("native_batch_norm", "native_group_norm")


@dataclass(frozen=True)
class Opened:
    """A program with its norms opened. Each value of the original has kept its number."""

    program: Program
    original: Program
    origins: Sequence[int]  # for each node, the original's node that it is or is a part of

    def ops_beside(self, replaced: Collection[int]) -> dict[int, Op]:
        """Return the ops that are not replaced, by node. A norm of which no part is, is closed."""
        touched = {self.origins[node] for node in replaced}
        first = {origin: node for node, origin in reversed(list(enumerate(self.origins)))}
        return {
            node: op if origin in touched else self.original.ops[origin - 1]
            for node, op in enumerate(self.program.ops, start=1)
            if node not in replaced
            and ((origin := self.origins[node]) in touched or first[origin] == node)
        }


def with_open_norms(program: Program) -> Opened:
    types, ops, origins = list(program.types), list[Op](), [0]
    has_kernels = any(op.kind == "convolution" for op in program.ops)
    for node, op in enumerate(program.ops, start=1):
        parts = [op]
        if has_kernels and op.kind.startswith(_NORMS) and _is_worth_opening(op, types):
            parts = (_backward if op.kind.endswith("backward") else _forward)(_Parts(op, types))
        ops += parts
        origins += [node] * len(parts)
    is_changed = len(ops) > len(program.ops)
    return Opened(
        replace(program, ops=ops, types=types) if is_changed else program, program, origins
    )


def _is_worth_opening(op: Op, types: Sequence[TensorType]) -> bool:
    get, image = op.template.get, types[op.inputs[op.template.slots("input")[0]]]
    made = [
        types[v] for v, at in zip(op.outputs[len(op.written) :], op.made_at, strict=True) if not at
    ]
    return (
        ("group" in op.kind or get("training") or get("train"))
        and not (op.kept_because or op.is_modelled_only)
        and math.prod(image.shape[2:]) >= _LEAST_PIXELS
        and 0 < image.shape[0] <= SMALL_BATCH
        and image.device.type != "mps"  # which has no float64
        and image.is_dense
        and all(kind.is_dense for kind in made)
    )


class _Parts:
    """Collects the ops that stand for one norm."""

    def __init__(self, op: Op, types: list[TensorType]) -> None:
        self.op, self.types, self.found = op, types, list[Op]()
        self.made = dict(zip(op.made_at, op.outputs[len(op.written) :], strict=True))
        self.image = self.named("input")
        kind = types[self.image]
        self.pixels, self.groups = math.prod(kind.shape[2:]), op.template.get("group")
        self._shape = (*kind.shape[:2], *[1] * (len(kind.shape) - 2))
        self.wide = torch.promote_types(kind.dtype, torch.float32)

    def named(self, *names: str) -> Any:
        """Return the value that the norm has as an argument of one of these names, if any."""
        slots = (slot for name in names for slot in self.op.template.slots(name))
        return next((self.op.inputs[slot] for slot in slots), None)

    def per_channel(self, count: int, dtype: torch.dtype) -> list[int]:
        """Return new values that have an element for each channel of each image."""
        kind = TensorType.contiguous(self._shape, dtype, self.types[self.image].device)
        self.types += [kind] * count
        return list(range(len(self.types) - count, len(self.types)))

    def add(
        self, fn: Callable, values: Sequence[int | None], outputs: Sequence[int], *args: Any
    ) -> None:
        inputs = tuple(value for value in values if value is not None)
        slots = iter(range(len(inputs)))
        template = Template(fn, *(None if v is None else Slot(next(slots)) for v in values), *args)
        fields = {"outputs": tuple(outputs), "made_at": tuple(range(len(outputs))), "written": ()}
        self.found.append(replace(self.op, template=template, inputs=inputs, **fields))  # type: ignore[arg-type]

    def like(self, values: Sequence[int]) -> list[TensorType]:
        return [self.types[value] for value in values]


def _forward(parts: _Parts) -> list[Op]:
    op, image, get = parts.op, parts.image, parts.op.template.get
    sums, factors = parts.per_channel(2, torch.float64), parts.per_channel(3, parts.wide)
    parts.add(image_sums, [image, None], sums)
    given = map(parts.named, ("weight", "bias", "running_mean", "running_var"))
    made = [*factors, parts.made[1], parts.made[2], *op.outputs[: len(op.written)]]
    settings = parts.pixels, parts.groups, get("eps"), get("momentum")
    parts.add(norm_factors, [*sums, *given], made, *settings, parts.like(made))
    parts.add(on_each_pixel, [image, *factors, None, None], [parts.made[0]], *_layout(parts))
    return parts.found


def _backward(parts: _Parts) -> list[Op]:
    image, gradient = parts.image, parts.named("grad_out")
    sums, factors = parts.per_channel(2, torch.float64), parts.per_channel(4, parts.wide)
    parts.add(image_sums, [gradient, image], sums)
    given = (
        parts.named("weight"),
        parts.named("mean", "save_mean"),
        parts.named("rstd", "save_invstd"),
    )
    wanted = [at for at in (1, 2) if at in parts.made]
    made = [*factors, *map(parts.made.__getitem__, wanted)]
    settings = parts.pixels, parts.groups, wanted, parts.like(made)
    parts.add(norm_gradient_factors, [*sums, *given], made, *settings)
    if 0 in parts.made:
        parts.add(on_each_pixel, [image, *factors, gradient], [parts.made[0]], *_layout(parts))
    return parts.found


def _layout(parts: _Parts) -> tuple[list[int], torch.dtype]:
    """Return the axes of the norm's result from the outermost in memory inwards, and its dtype."""
    kind = parts.types[parts.made[0]]
    return sorted(range(len(kind.shape)), key=lambda axis: -kind.strides[axis]), kind.dtype


def image_sums(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the sums of `first`, and of its product with `second` or else with itself."""
    axes, wide = tuple(range(2, first.dim())), first.to(torch.float64, copy=True)
    total = wide.sum(axes, keepdim=True)
    return total, wide.mul_(wide if second is None else second).sum(axes, keepdim=True)


def _pooled(sums: Tensor, groups: int | None) -> Tensor:
    """Return the mean of what shares its statistics: a group's channels, or else the batch."""
    if groups is None:
        return sums.mean(0, keepdim=True).expand_as(sums)
    grouped = sums.reshape(len(sums), groups, -1)
    return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(sums.shape)


def _by_channel(given: Tensor | None, like: Tensor, default: float) -> Tensor:
    if given is None:
        return torch.full_like(like, default)
    return given.view(-1, *[1] * (like.dim() - 2)).to(like.dtype).expand_as(like)


def _as_kinds(found: Sequence[Tensor], kinds: Sequence[TensorType]) -> list[Tensor]:
    return [k.empty(t.device).copy_(t.reshape(k.shape)) for t, k in zip(found, kinds, strict=True)]


def norm_factors(
    total: Tensor,
    squares: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    pixels: int,
    groups: int | None,
    eps: float,
    momentum: float,
    kinds: Sequence[TensorType],
) -> list[Tensor]:
    """Return the factors for `on_each_pixel`, the saved statistics, and the running ones."""
    mean = _pooled(total, groups) / pixels
    variance = (_pooled(squares, groups) / pixels - mean * mean).clamp(min=0)
    rstd, count = (variance + eps).rsqrt(), pixels * len(total)
    found = [mean, rstd * _by_channel(weight, mean, 1), _by_channel(bias, mean, 0)]
    found += [t.reshape(len(t), groups, -1)[..., 0] if groups else t[0] for t in (mean, rstd)]
    for old, new in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
        found += [] if old is None else [old.double().lerp(new[0].flatten(), momentum)]
    return _as_kinds(found, kinds)


def norm_gradient_factors(
    total: Tensor,
    products: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    pixels: int,
    groups: int | None,
    wanted: Sequence[int],
    kinds: Sequence[TensorType],
) -> list[Tensor]:
    """Return the factors for `on_each_pixel`, and the `wanted` gradients of weight and bias."""
    mean, rstd = (
        t.double().repeat_interleave(total.shape[1] // groups, 1).view(total.shape)
        if groups
        else _by_channel(t, total, 0)
        for t in (mean, rstd)
    )
    scale, along = _by_channel(weight, total, 1), (products - mean * total) * rstd
    slope, offset = (-rstd * _pooled(scale * t, groups) / pixels for t in (along * rstd, total))
    gradients = {1: along.sum(0), 2: total.sum(0)}
    return _as_kinds(
        [mean, slope, offset, rstd * scale, *map(gradients.__getitem__, wanted)], kinds
    )


def on_each_pixel(
    image: Tensor,
    mean: Tensor,
    slope: Tensor,
    offset: Tensor,
    scale: Tensor | None,
    gradient: Tensor | None,
    layout: list[int],
    dtype: torch.dtype,
) -> Tensor:
    found = torch.empty_permuted(image.shape, layout, dtype=mean.dtype, device=image.device)
    torch.sub(image, mean, out=found).mul_(slope).add_(offset)
    return (found if scale is None or gradient is None else found.addcmul_(gradient, scale)).to(
        dtype
    )
