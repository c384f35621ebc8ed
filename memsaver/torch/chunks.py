"""Builds the body of a loop over chunks, in which each op runs on a chunk of its operands."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine, Indexed
from memsaver.search.chunk_loop import (
    SUM_ITEM_BYTES,
    Accumulate,
    Loop,
    Lowering,
    Run,
    Slice,
    Store,
    local_indices,
)
from memsaver.search.key_ranges import Attention, with_checks_first
from memsaver.search.skipping import Skipping
from memsaver.torch.inference import Results
from memsaver.torch.masks import VisibleKeys
from memsaver.torch.program import Builder, Op, Program, aten
from memsaver.torch.templates import FIRST, SECOND, THIRD, Slot, Template
from memsaver.torch.tensor_types import NO_TENSOR, TensorType

START = 0  # the body's first input, which is a number
_NO_TERM = -1  # stands for the partial result of a chunk that has no part of the op's tensors


def total_type(program: Program, loop: Loop, value: int) -> TensorType:
    """Return the type in which a loop collects an output. Narrow floats add up in float32."""
    kind = program.types[value].densely()
    is_narrow = kind.dtype.is_floating_point and kind.dtype.itemsize < SUM_ITEM_BYTES
    return (
        kind._replace(dtype=torch.float32)
        if is_narrow and loop.made_as(value) is Combine.SUM
        else kind
    )


def neutral(combine: Combine, dtype: torch.dtype) -> float:
    """Return the number that leaves a reduction as it is."""
    if combine is Combine.SUM:
        return 0
    lowest, highest = (False, True) if dtype == torch.bool else (-math.inf, math.inf)
    if dtype != torch.bool and not dtype.is_floating_point:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return lowest if combine is Combine.MAX else highest


class Body:
    """The `Emitter` that builds the computation of one chunk as a `Program`.

    That takes the chunk's start, the loop's inputs, and the totals, which it writes in place.
    """

    def __init__(
        self, outer: Program, loop: Loop, chunk: Any, attentions: Sequence[Attention] = ()
    ) -> None:
        self._outer, self._loop, self._chunk = outer, loop, chunk
        self._builder = builder = Builder()
        builder.new(NO_TENSOR)
        self._whole = {value: builder.new(outer.types[value]) for value in loop.inputs}
        totals = {value: builder.new(total_type(outer, loop, value)) for value in loop.outputs}
        count, self._shares, self._updates = len(builder.types), dict[int, float](), list[int]()
        find_range = functools.partial(VisibleKeys, builder, outer.types, self)
        lowering = Lowering(Skipping(self, attentions, self._whole.__getitem__, find_range), totals)
        for instruction in with_checks_first(loop, attentions).instructions:
            op = outer.ops[instruction.node - 1]
            builder.context = {"backward": op.backward, "place": op.place}
            lowering.emit(instruction)
        program, given = builder.program((), range(count), self._updates)
        self.program, self.given = program, given  # `given` has the index of each input it takes

    def slice(self, instruction: Slice) -> int:
        _, value, cut = instruction
        shape = self._outer.shape(value)
        grouped = self._builder.reshaped(self._whole[value], cut.grouped(shape))
        return self._builder.reshaped(
            self._window(grouped, shape, cut), self._chunk.shape(shape, cut)
        )

    def _window(self, grouped: int, shape: Sequence[int], cut: Cut) -> int:
        """Add a view of the chunk's part of a whole tensor, which has the shape `cut.grouped`."""
        builder, (scale, offset, length) = self._builder, self._range(shape, cut)
        kind, axis = builder.types[grouped], cut.grouped_axis
        part = kind._replace(shape=(*kind.shape[:axis], length, *kind.shape[axis + 1 :]))
        template = Template(window, FIRST, SECOND, axis, scale, offset, length)
        return builder.add_known(template, (grouped, START), Results((part,), FIRST, (0,)))[0]

    def _range(self, shape: Sequence[int], cut: Cut) -> tuple[int, int, int]:
        """Return a scale, an offset and a length. A chunk begins at `start * scale + offset`."""
        chunk, unit = self._chunk, self._chunk.unit(shape, cut)
        length = chunk.covered(cut) * unit
        return (unit, chunk.first(cut, 0) * unit, length) if length else (0, 0, 0)

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> Sequence[int]:
        builder, outer, op = self._builder, self._outer, self._outer.ops[instruction.node - 1]
        read = [
            self._whole[v] if own is None else own for v, own in zip(op.inputs, inputs, strict=True)
        ]
        cuts = [
            (v, cut) for v, cut in (*instruction.reads, *instruction.makes) if isinstance(cut, Cut)
        ]
        shapes = [
            self._chunk.shape(outer.shape(v), made) if isinstance(made, Cut) else outer.shape(v)
            for v, made in instruction.makes
        ]
        if not any(self._chunk.covered(cut) for _, cut in cuts):  # it lies outside their windows
            return [
                builder.filled(outer.types[v]._replace(shape=shape), None)
                if isinstance(made, Cut)
                else _NO_TERM
                for (v, made), shape in zip(instruction.makes, shapes, strict=True)
            ]
        if op.kind == "reshape":
            return [builder.reshaped(read[0], shapes[0])]
        labels = self._loop.splittable.rules[instruction.node].inputs
        first = instruction.reads[0][1] if instruction.reads else None
        if first and (
            isinstance(labels[0][first.axis], Indexed) or op.kind.startswith(("tril", "triu"))
        ):
            return self._by_position(op, first, read, shapes)
        return self._add(op, instruction, read, shapes)

    def _add(
        self, op: Op, instruction: Run, read: list[int], shapes: Sequence[tuple]
    ) -> Sequence[int]:
        """Add the op itself, on these values of the body."""
        builder, outer = self._builder, self._outer
        template = self._resized(op, instruction, [builder.types[v].shape for v in read], shapes)
        for slot, value in enumerate(op.inputs if _expects_its_layout(op) else ()):
            # A group norm refuses a chunk whose layout is neither of the two that it knows.
            is_needed = outer.types[value].is_contiguous or op.kind.startswith("native_group_norm")
            if is_needed and not builder.types[read[slot]].is_contiguous:
                read[slot] = builder.one(
                    aten.clone.default, read[slot], memory_format=torch.contiguous_format
                )
        for slot in op.written:
            if not builder.types[read[slot]].is_dense:
                read[slot] = builder.one(aten.clone.default, read[slot])
        made = builder.add(template, *read)
        if op.kind == "mean" and instruction.makes[0][1] is Combine.SUM:
            self._shares[made[0]] = (
                builder.types[read[0]].elements / outer.types[op.inputs[0]].elements
            )
        return made

    def _resized(
        self, op: Op, run: Run, inputs: Sequence[tuple], outputs: Sequence[tuple]
    ) -> Template:
        """Return the op's call with the sizes that it has as arguments changed to the chunk's."""
        template, kind, shape, made = op.template, op.kind, outputs[0], run.makes[0][1]
        if kind.startswith("native_group_norm"):
            return template.changed(N=inputs[0][0])
        if not isinstance(made, Cut):
            return template
        if kind in ("expand", "full", "empty"):
            return template.changed(size=shape)
        if "input_size" in template.facts.names:
            return template.changed(input_size=shape)
        source, axis = run.reads[0][1], made.axis
        lead = self._chunk.lead(made, source) if source else 0
        if kind == "slice" and axis == template.get("dim"):
            return template.changed(start=lead, end=lead + shape[axis])
        if kind == "constant_pad_nd":
            margins = [*template.get("pad"), *[0] * 2 * len(shape)][: 2 * len(shape)]
            at = 2 * (len(shape) - 1 - axis)
            margins[at : at + 2] = -lead, shape[axis] - inputs[0][axis] + lead
            return template.changed(pad=tuple(margins))
        return template

    def _by_position(
        self, op: Op, cut: Cut, read: Sequence[int], shapes: Sequence[tuple]
    ) -> Sequence[int]:
        """Add an op whose result depends on where the chunk lies: a triangle, or an index."""
        whole, types = self._outer.shape(op.inputs[0]), [self._builder.types[v] for v in read]
        where = cut.axis, cut.groups, whole[cut.axis], *self._range(whole, cut)
        slots = tuple(map(Slot, range(1, 1 + len(read))))
        fn = triangle_part if op.kind.startswith(("tril", "triu")) else indexed_part
        template = Template(fn, FIRST, slots, _Inner(op.template), where)
        kind = TensorType.contiguous(shapes[0], types[0].dtype, types[0].device)
        return self._builder.add_known(template, (START, *read), Results((kind,), FIRST, (0,)))

    def store(self, instruction: Store, total: int, part: int) -> int:
        _, value, cut = instruction
        builder, shape = self._builder, self._outer.shape(value)
        # Dividing one axis in two is a view for any strides.
        target = self._window(builder.reshaped(total, cut.grouped(shape)), shape, cut)
        self._update(
            Template(store, FIRST, SECOND),
            target,
            builder.reshaped(part, builder.types[target].shape),
        )
        return total

    def accumulate(self, instruction: Accumulate, total: int, term: int) -> int:
        if term == _NO_TERM:
            return total
        builder, is_sum = self._builder, instruction.combine is Combine.SUM
        maker = builder.ops[builder.producer[term]]
        if (
            is_sum
            and maker.template.fn is aten.mm.default
            and builder.types[term].dtype == builder.types[total].dtype
        ):
            # The product is added as it is computed, so the term never exists.
            self._update(Template(accumulate_product, FIRST, SECOND, THIRD), total, *maker.inputs)
        else:
            how = self._shares.get(term, 1) if is_sum else instruction.combine.name
            self._update(Template(accumulate, FIRST, SECOND, how), total, term)
        return total

    def _update(self, template: Template, *inputs: int) -> None:
        self._updates.append(len(self._builder.ops))
        self._builder.add_marker(template, inputs)


def _expects_its_layout(op: Op) -> bool:
    """Return whether the kernel may ignore strides, as it gets only what PyTorch has prepared.

    That of a layer norm's gradient reads its statistics so.
    """
    is_internal = "backward" in op.kind or op.kind.startswith(("native_", "_fused"))
    return is_internal and torch.Tag.pointwise not in op.template.facts.tags


class _Inner:
    """Holds a template inside another's arguments, where its slots must stay as they are."""

    def __init__(self, template: Template) -> None:
        self.template = template

    def __repr__(self) -> str:
        return repr(self.template.key)


def window(
    whole: torch.Tensor, start: int, axis: int, scale: int, offset: int, length: int
) -> torch.Tensor:
    return whole.narrow(axis, start * scale + offset, length)


window.is_view = True  # type: ignore[attr-defined]


def store(target: torch.Tensor, part: torch.Tensor) -> None:
    target.copy_(part)


def accumulate(total: torch.Tensor, term: torch.Tensor, how: float | str) -> None:
    """`how` is the weight of a term in a sum, or else "MAX" or "MIN"."""
    if isinstance(how, str):
        (torch.maximum if how == "MAX" else torch.minimum)(total, term, out=total)
    else:
        total.add_(term, alpha=how)


def accumulate_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    total.addmm_(left, right)


def triangle_part(
    start: int, inputs: Sequence[torch.Tensor], inner: _Inner, where: tuple
) -> torch.Tensor:
    (part,), (axis, groups, size, scale, offset, length) = inputs, where
    positions = [torch.arange(n, device=part.device) for n in part.shape[-2:]]
    if (own := axis - part.dim()) >= -2:
        within, group = positions[own] % length, positions[own] // length
        positions[own] = group * (size // groups) + start * scale + offset + within
    rows, columns = positions[0][:, None] + inner.template.get("diagonal"), positions[1]
    is_kept = columns <= rows if inner.template.facts.kind.startswith("tril") else columns >= rows
    return torch.where(is_kept, part, part.new_zeros(())).contiguous()


def indexed_part(
    start: int, inputs: Sequence[torch.Tensor], inner: _Inner, where: tuple
) -> torch.Tensor:
    """Run an `index`, or an `index_put` that adds, on a chunk of an axis that it indexes.

    The indices in other chunks read or add zeros.
    """
    template, given, (axis, groups, size, scale, offset, length) = (
        inner.template,
        list(inputs),
        where,
    )
    indices = template.get("indices")
    slot = indices[axis].index
    index = torch.where(given[slot] < 0, given[slot] + size, given[slot])
    inside, local = local_indices(index, groups, size // groups, start * scale + offset, length)
    # An index that is out of range stays so, and the op raises its error.
    given[slot] = torch.where((index >= 0) & (index < size), local * inside, size)
    inside = inside.view(*inside.shape, *[1] * (given[0].dim() - _last_used(indices) - 1))
    if template.facts.kind == "index":
        return template(given).masked_fill(~inside, 0).contiguous()
    given[0] = given[0].clone(memory_format=torch.contiguous_format)
    given[-1] = torch.where(inside, given[-1], given[-1].new_zeros(()))
    return template(given)


def _last_used(indices: Sequence[Any]) -> int:
    return max(axis for axis, index in enumerate(indices) if index is not None)
