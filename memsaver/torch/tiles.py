"""Builds the body of a loop over tiles. `search/tiles.py` explains tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from memsaver.machine.cuts import Cut
from memsaver.search.chunk_loop import Run, Slice, Store
from memsaver.search.tiles import Side
from memsaver.torch.chunks import START, Body, neutral
from memsaver.torch.inference import Results
from memsaver.torch.program import Op
from memsaver.torch.templates import FIRST, SECOND, THIRD, Template

Sides = Sequence[Side]


class TileBody(Body):
    """The `Emitter` for a loop over tiles. The body's first input is the tile's number."""

    def slice(self, instruction: Slice) -> int:
        _, value, cut = instruction
        whole = self._outer.shape(value)
        part = self._tile_of(self._whole[value], whole, cut)
        return self._builder.reshaped(part, self._chunk.shape(whole, cut))

    def _tile_of(self, tensor: int, whole: Sequence[int], cut: Cut) -> int:
        """Add a view of the tile's part of a whole tensor, with an axis for each strip."""
        builder, sides = self._builder, self._chunk.sides(whole, cut)
        view = builder.reshaped(tensor, self._chunk.view(whole, cut)[0])
        kind = builder.types[view]._replace(shape=self._chunk.unfolded(whole, cut))
        return self._call(tile, view, kind, sides)

    def _call(self, fn: Any, value: int, kind: Any, *args: Any) -> int:
        template, found = Template(fn, FIRST, SECOND, *args), Results((kind,), FIRST, (0,))
        return self._builder.add_known(template, (value, START), found)[0]

    def run(self, instruction: Run, inputs: Sequence[int | None]) -> Sequence[int]:
        builder, outer, op = self._builder, self._outer, self._outer.ops[instruction.node - 1]
        read = [self._operand(instruction, slot, own) for slot, own in enumerate(inputs)]
        shapes = [
            self._chunk.shape(outer.shape(v), made) if isinstance(made, Cut) else outer.shape(v)
            for v, made in instruction.makes
        ]
        if op.kind == "reshape":
            return [builder.reshaped(read[0], shapes[0])]
        if _pools_maxima(op, "backward") and not self._stays_local(op.inputs[-1]):
            read[-1] = self._renumbered(op, read[-1], *instruction.reads[1])
        made = list(self._add(op, instruction, read, shapes))
        if _pools_maxima(op, "indices") and not self._stays_local(op.outputs[1]):
            made[1] = self._renumbered(op, made[1], *instruction.reads[0])
        if "output_mask" not in op.template.facts.names:
            return made
        found = dict(zip(builder.ops[builder.producer[made[0]]].made_at, made, strict=True))
        return [found.get(at, made[0]) for at in op.made_at]  # nothing reads an unwanted output

    def _operand(self, instruction: Run, slot: int, part: int | None) -> int:
        (value, cut), builder = instruction.reads[slot], self._builder
        if part is None or not (cut and instruction.masked):
            return self._whole[value] if part is None else part
        whole, rule = self._outer.shape(value), self._loop.splittable.rules[instruction.node]
        sides = self._chunk.sides(whole, cut, cut.label(rule.inputs[slot]))
        view = builder.reshaped(part, self._chunk.unfolded(whole, cut))
        kind = builder.types[view].densely()
        # To `any`, the lowest number is as true as every other one but zero.
        is_any = self._outer.ops[instruction.node - 1].kind == "any"
        filler = 0 if is_any else neutral(instruction.masked, kind.dtype)
        masked = self._call(masked_tile, view, kind, sides, filler)
        return builder.reshaped(masked, builder.types[part].shape)

    def _stays_local(self, indices: int) -> bool:
        """Return whether a pooling's indices only go to its gradient, on the same tile."""
        loop, ops = self._loop, self._outer.ops
        producer = loop.splittable.graph.producer[indices]
        if producer not in loop.axis_splits or not _pools_maxima(ops[producer - 1], "indices"):
            return False
        readers = [ops[r - 1] for r, _ in loop.splittable.readers[indices] if r in loop.axis_splits]
        source = ops[producer - 1].inputs[0]
        return indices not in loop.outputs and all(
            _pools_maxima(op, "backward") and op.inputs[1] == source for op in readers
        )

    def _renumbered(self, op: Op, indices: int, source: int, cut: Cut | None) -> int:
        """Add the indices into the whole after a pooling, or into the tile before its gradient."""
        assert cut
        whole, kind = self._outer.shape(source), self._builder.types[indices].densely()
        # An index counts through the pooled axes alone, which are the last ones in the view too.
        pooled = int(op.kind.removeprefix("max_pool")[0])
        first = len(self._chunk.view(whole, cut)[0]) - pooled
        sides = [replace(s, axis=s.axis - first) for s in self._chunk.sides(whole, cut)]
        where = tuple(side for side in sides if side.axis >= 0), whole[-pooled:]
        return self._call(renumbered, indices, kind, *where, op.kind.endswith("backward"))

    def _resized(
        self, op: Op, run: Run, inputs: Sequence[tuple], outputs: Sequence[tuple]
    ) -> Template:
        template, names, shape = op.template, op.template.facts.names, outputs[0]
        if op.kind.startswith("native_group_norm"):  # the batch may hold the frames of a video
            template = template.changed(N=inputs[0][0])
        if "output_mask" in names:
            wanted = {at for at, (_, made) in zip(op.made_at, run.makes, strict=True) if made}
            count = len(template.get("output_mask"))
            return template.changed(output_mask=tuple(at in wanted for at in range(count)))
        if op.kind in ("expand", "full", "empty"):
            return template.changed(size=shape)
        if "input_size" in names:
            return template.changed(input_size=shape, output_size=inputs[0][2:])
        if "upsample" in op.kind:
            return template.changed(output_size=shape[2:])
        if op.kind == "slice":
            start, step = template.get("start"), template.get("step")
            return template.changed(end=start + (shape[template.get("dim")] - 1) * step + 1)
        return template

    def store(self, instruction: Store, total: int, part: int) -> int:
        _, value, cut = instruction
        whole = self._outer.shape(value)
        target = self._tile_of(total, whole, cut)
        part = self._builder.reshaped(part, self._chunk.unfolded(whole, cut))
        template = Template(store_owned, FIRST, SECOND, THIRD, self._chunk.sides(whole, cut))
        self._update(template, target, part, START)
        return total


def _pools_maxima(op: Op, ending: str) -> bool:
    return op.kind.startswith("max_pool") and op.kind.endswith(ending)


def tile(whole: torch.Tensor, number: int, sides: Sides) -> torch.Tensor:
    for side in sides:
        whole = whole.narrow(side.axis, side.start(number), side.length)
    return whole


tile.is_view = True  # type: ignore[attr-defined]


def store_owned(target: torch.Tensor, part: torch.Tensor, number: int, sides: Sides) -> None:
    for side in sides:
        first, end = side.kept(number)
        target, part = (each.narrow(side.axis, first, end - first) for each in (target, part))
    target.copy_(part)


def masked_tile(part: torch.Tensor, number: int, sides: Sides, filler: float) -> torch.Tensor:
    found = part.clone()
    for side in sides:
        first, end = side.kept(number)
        found.narrow(side.axis, 0, first).fill_(filler)
        found.narrow(side.axis, end, side.length - end).fill_(filler)
    return found


def renumbered(
    indices: torch.Tensor, number: int, sides: Sides, whole: Sequence[int], to_tile: bool
) -> torch.Tensor:
    """Turn a pooling's indices into the whole source into indices into its tile, or the other way.

    An index that lies outside the tile moves to its edge, where the gradient is not used.
    """
    starts, lengths = [0] * len(whole), list(whole)
    for side in sides:
        starts[side.axis], lengths[side.axis] = side.start(number), side.length
    old, new = (whole, lengths) if to_tile else (lengths, whole)
    found = torch.zeros_like(indices)
    for axis in range(len(whole)):
        place = indices // math.prod(old[axis + 1 :]) % old[axis]
        place += -starts[axis] if to_tile else starts[axis]
        found += place.clamp_(0, new[axis] - 1) * math.prod(new[axis + 1 :])
    return found
