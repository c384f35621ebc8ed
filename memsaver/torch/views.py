"""Views as a few simple steps, each of which can be split and can be undone for a write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from memsaver.torch import private
from memsaver.torch.program import Builder, aten
from memsaver.torch.templates import FIRST, SECOND, Template
from memsaver.torch.tensor_types import TensorType

_ALIASES = ("alias", "detach", "lift_fresh")
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


class Geometry(NamedTuple):
    """Which elements of a storage a tensor has. Tensors that agree in both have the same value."""

    type: TensorType
    offset: int
    is_conjugate: bool = False
    is_negative: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(
            TensorType.of(tensor), int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
        )


class Step(NamedTuple):
    kind: str  # "reshape", "permute", "expand", "slice", or "other" with a template and an index
    args: tuple[Any, ...]


def steps_of(
    template: Template, source: TensorType, views: Sequence[TensorType]
) -> list[list[Step] | None]:
    """Return the steps that lead to each result of a view op. `None` says to go by its strides."""
    kind, rank, shape = template.facts.kind.removesuffix("_"), len(source.shape), views[0].shape
    axis = (template.get("dim") or 0) if kind in ("slice", "select", "unbind", *_SPLITS) else 0
    axis %= max(rank, 1)

    def selected(index: int) -> list[Step]:
        return [Step("slice", (axis, index % source.shape[axis], 1, 1)), Step("reshape", (shape,))]

    if kind in _ALIASES or (kind in ("t", "transpose") and rank < 2):
        return [[]]
    if kind in _RESHAPES and private.overload_name(template.fn) != "dtype":
        return [[Step("reshape", (shape,))]]
    if kind in ("t", "transpose"):
        order, a, b = list(range(rank)), template.get("dim0", 0), template.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
        return [[Step("permute", (tuple(order),))]]
    if kind == "permute":
        return [[Step("permute", (tuple(each % rank for each in template.get("dims")),))]]
    if kind == "expand":
        return [[Step("expand", (shape,))]]
    if kind == "slice":
        start = slice(template.get("start"), None).indices(source.shape[axis])[0]
        return [[Step("slice", (axis, start, shape[axis], template.get("step")))]]
    if kind in ("select", "unbind"):
        return list(
            map(selected, [template.get("index")] if kind == "select" else range(len(views)))
        )
    if kind in _SPLITS:
        found, start = list[list[Step] | None](), 0
        for view in views:
            found.append([Step("slice", (axis, start, view.shape[axis], 1))])
            start += view.shape[axis]
        return found
    if kind == "as_strided" or template.facts.writes:
        return [None]
    return [[Step("other", (template, index))] for index in range(len(views))]


def applied(builder: Builder, value: int, steps: Sequence[Step]) -> int:
    for kind, args in steps:
        if kind == "reshape":
            value = builder.reshaped(value, *args)
        elif kind == "slice":
            value = builder.sliced(value, *args)
        elif kind == "permute":
            value = builder.one(aten.permute.default, value, *args)
        elif kind == "expand" and args[0] != builder.types[value].shape:
            value = builder.one(aten.expand.default, value, *args)
        elif kind == "other":
            if not builder.types[value].is_dense or "view" in args[0].facts.kind:
                value = builder.one(aten.contiguous.default, value)  # it reads another dtype's bits
            value = builder.add(args[0], value)[args[1]]
    return value


def can_be_undone(steps: Sequence[Step] | None) -> bool:
    return steps is not None and all(step.kind in ("reshape", "permute", "slice") for step in steps)


def written_back(builder: Builder, whole: int, part: int, steps: Sequence[Step]) -> int:
    """Return `whole` with `part` in place of the view that the steps lead to."""
    for count in reversed(range(len(steps))):
        (kind, args), outer = steps[count], applied(builder, whole, steps[:count])
        shape = builder.types[outer].shape
        if kind == "reshape":
            part = builder.reshaped(part, shape)
        elif kind == "permute":
            part = builder.one(
                aten.permute.default, part, tuple(map(args[0].index, range(len(shape))))
            )
        elif builder.types[part].shape != shape:
            part = builder.with_slice(outer, part, args[0], args[1], args[3])
    return part


def by_strides(
    builder: Builder, whole: int, base: Geometry, view: Geometry, part: int | None = None
) -> int:
    """Return a view of `whole` by its strides, or with a `part` the whole after a write to it."""
    args = base.type, view.type.shape, view.type.strides, view.offset - base.offset
    if part is None:
        return builder.add(Template(strided_copy, FIRST, *args), whole)[0]
    return builder.add(Template(strided_write, FIRST, SECOND, *args), whole, part)[0]


def strided_copy(whole: torch.Tensor, layout: TensorType, *view: Any) -> torch.Tensor:
    if not TensorType.of(whole).is_laid_out_like(layout):
        whole = layout.empty().copy_(whole)
    shape, strides, offset = view
    return whole.as_strided(shape, strides, whole.storage_offset() + offset).clone()


def strided_write(
    whole: torch.Tensor, part: torch.Tensor, layout: TensorType, *view: Any
) -> torch.Tensor:
    found = layout.empty().copy_(whole)
    found.as_strided(*view).copy_(part)
    return found
