"""Adds the ops of an attention to a loop's body, so that they skip the keys which its mask hides.

The ops get the types that they have at all keys, so the body is planned for a chunk that sees all.
At run time one op finds the `range` of visible keys, and the ops that hold a size read it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from memsaver.machine.costs import Cost
from memsaver.search.chunk_loop import Emitter, Run
from memsaver.search.key_ranges import Attention, Operand
from memsaver.search.mask_bounds import Interval, hidden_keys
from memsaver.torch.inference import Results
from memsaver.torch.program import Builder, aten
from memsaver.torch.templates import FIRST, SECOND, Slot, Template
from memsaver.torch.tensor_types import NO_TENSOR, TensorType

_VECTORS_IN_A_CHECK = 32  # about how many tensors with an entry for each key a check holds


class VisibleKeys:
    """PyTorch's `KeyRange`. `body` adds each op as for all keys, and `types` are the step's."""

    def __init__(
        self,
        builder: Builder,
        types: Sequence[TensorType],
        body: Emitter[int],
        attention: Attention,
        read: Callable[[Operand], int],
    ) -> None:
        self._builder, self._body, self._attention, self._read = builder, body, attention, read
        shapes, given = attention.loop.splittable.shapes, attention.given
        self._keys = shapes[attention.logits.value][-1]
        inputs = list(map(read, given))
        check = _Check(attention, {value: types[value].dtype for value in attention.values})
        template = Template(visible_keys, check, *map(Slot, range(len(inputs))))
        cost = Cost(0.0, _VECTORS_IN_A_CHECK * 4 * self._keys)
        (self._range,) = builder.add_known(template, inputs, _one(NO_TENSOR), cost=cost)

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> int:
        builder, node = self._builder, instruction.node
        pairs = zip(self._attention.reads[node], inputs, strict=True)
        read = [self._narrowed(operand) if own is None else own for operand, own in pairs]
        if read and inputs[0] is None and self._may_be_overwritten(self._attention.reads[node][0]):
            read[0] = builder.one(aten.clone.default, read[0])
        (made,) = self._body.run(instruction, read)
        op = builder.ops[builder.producer[made]]
        if made in read or op.kind not in ("reshape", "expand"):
            return made
        axis, shape = self._attention.key_axis(node), builder.types[made].shape
        template = Template(resized_to_range, FIRST, SECOND, op.kind, shape, axis)
        return self._add(template, op.inputs[0], builder.types[made])

    def padded(self, instruction: Run, output: int) -> int:
        axis, kind = self._attention.key_axis(instruction.node), self._builder.types[output]
        template = Template(padded_to_all_keys, FIRST, SECOND, kind.shape, axis)
        return self._add(template, output, TensorType.contiguous(kind.shape, *kind[2:]))

    def _narrowed(self, operand: Operand) -> int:
        whole = self._read(operand)
        if operand.key_axis is None:
            return whole
        template = Template(at_range, FIRST, SECOND, operand.key_axis)
        return self._add(template, whole, self._builder.types[whole])

    def _may_be_overwritten(self, first: Operand) -> bool:
        """Return whether an op might write its result over this range of a bias.

        The result would have gaps, and a softmax would then make a copy that was not planned.
        """
        splittable, logits = self._attention.loop.splittable, self._attention.logits
        is_alike = splittable.shapes[first.value] == splittable.shapes[logits.value]
        return is_alike and first.key_axis is not None and splittable.item_bytes[first.value] > 1

    def _add(self, template: Template, value: int, kind: TensorType) -> int:
        return self._builder.add_known(template, (value, self._range), _one(kind))[0]


def _one(kind: TensorType) -> Results:
    return Results((kind,), FIRST, (0,))


@dataclass(frozen=True, repr=False, eq=False)
class _Check:
    """Holds an attention among a template's arguments, whose `repr` is the template's key."""

    attention: Attention
    dtypes: Mapping[int, torch.dtype]  # by value


def visible_keys(check: _Check, *tensors: torch.Tensor) -> range:
    attention = check.attention
    keys = attention.loop.splittable.shapes[attention.logits.value][-1]
    arrays = _Arrays(check, dict(zip(attention.given, tensors, strict=True)))
    is_hidden, is_exact = hidden_keys(attention, arrays)
    visible = (~(is_hidden & is_exact)).expand(keys).nonzero()
    first, last = visible[[0, -1], 0].tolist()
    return range(first, last + 1)


def at_range(whole: torch.Tensor, keys: range, axis: int) -> torch.Tensor:
    return whole.narrow(axis, keys.start, len(keys))


def resized_to_range(
    tensor: torch.Tensor, keys: range, method: str, shape: tuple[int, ...], axis: int
) -> torch.Tensor:
    return getattr(tensor, method)((*shape[:axis], len(keys), *shape[axis + 1 :]))


at_range.is_view = resized_to_range.is_view = True  # type: ignore[attr-defined]


def padded_to_all_keys(
    part: torch.Tensor, keys: range, shape: tuple[int, ...], axis: int
) -> torch.Tensor:
    whole = part.new_zeros(shape)
    at_range(whole, keys, axis).copy_(part)
    return whole


class _Arrays:
    """PyTorch's `Arrays`, which computes at once."""

    def __init__(self, check: _Check, tensors: Mapping[Operand, torch.Tensor]) -> None:
        self.minimum: Callable = torch.minimum
        self.maximum: Callable = torch.maximum
        self.where: Callable = torch.where
        self._tensors, self._dtypes = tensors, check.dtypes
        self._shapes = check.attention.loop.splittable.shapes
        self._dtype = functools.reduce(torch.promote_types, check.dtypes.values(), torch.float32)
        self._device = max(tensors.values(), key=torch.Tensor.dim).device

    def read(self, operand: Operand) -> torch.Tensor:
        return self._tensors[operand]

    def extremes(self, tensor: torch.Tensor, axes: Sequence[int] | None = None) -> Interval:
        if not tensor.dim() or axes == []:
            return Interval(*[tensor.to(self._device, self._dtype)] * 2)
        if tensor.dtype == torch.bool:  # ATen reduces bytes faster
            tensor = tensor.view(torch.uint8)
        ends = tensor.amin(tuple(axes or ())), tensor.amax(tuple(axes or ()))
        return Interval(*(end.to(self._dtype) for end in ends))

    def overall(self, operand: Operand) -> Interval:
        return self.extremes(self.read(operand))

    def length(self, operand: Operand, axis: int) -> int:
        return self._shapes[operand.value][axis]  # a chunk has at most this many

    def constant(self, number: float) -> torch.Tensor:
        return torch.tensor(number, dtype=torch.float64).to(self._device, self._dtype)

    def rounded(self, bound: torch.Tensor, value: int) -> torch.Tensor:
        dtype = self._dtypes[value]
        return bound if dtype in (torch.bool, self._dtype) else bound.to(dtype).to(self._dtype)
