"""Predicting which ops XLA fuses into their readers, so that their outputs are never stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from memsaver.jax import primitives
from memsaver.jax.program import Op, Program
from memsaver.machine.costs import Target

_VIEWS = primitives.RESHAPES | primitives.PLACEMENTS
_CHEAP = primitives.CHEAP | primitives.SPREADS | _VIEWS | {"transpose"}
_FUSIBLE = _CHEAP | primitives.ELEMENTWISE
_FUSING = _FUSIBLE | primitives.MOVES
# The most fused ops that may compute one value. The limit keeps the work linear in the program.
_MOST_INSIDE = 24
# An op is not fused if the stored values that it reads exceed this multiple of its output's size.
_MOST_GROWTH = 1.1


@dataclass(frozen=True)
class Fusion:
    """The fused ops of a program. Both dicts are keyed by the output of a fused op.

    `inside` lists, in order, the fused ops that compute that output. `sources` lists the stored
    values that they read.
    """

    inside: dict[int, tuple[Op, ...]]
    sources: dict[int, tuple[int, ...]]

    def is_fused(self, op: Op) -> bool:
        return bool(op.outputs) and op.outputs[0] in self.inside

    def ops_behind(self, values: Iterable[int]) -> tuple[Op, ...]:
        """Return the fused ops that compute these values, in order."""
        return tuple(dict.fromkeys(op for value in values for op in self.inside.get(value, ())))

    def stored_behind(self, values: Iterable[int]) -> tuple[int, ...]:
        """Return these values, with each fused one replaced by the stored values that it needs."""
        return tuple(dict.fromkeys(s for v in values for s in self.sources.get(v, (v,))))


def find_fusion(program: Program, bytes_of: Callable[[int], int], target: Target) -> Fusion:
    # On a CPU a reduction is a library call or a `reduce-window`, and nothing fuses into it.
    fusing = _FUSING | primitives.REDUCTIONS if target.is_gpu else _FUSING
    stored = set(program.results)  # values that must be stored, or that have a view that must be
    for op in reversed(program.ops):
        fuses = op.kind in fusing and not is_regrouping(program, op)
        if not fuses or (is_view(program, op) and op.outputs[0] in stored):
            stored.update(op.inputs)

    fusion = Fusion({}, {})
    for op in program.ops:
        if op.kept_because or op.kind not in _FUSIBLE or is_regrouping(program, op):
            continue
        (value,) = op.outputs
        inside, sources = (*fusion.ops_behind(op.inputs), op), fusion.stored_behind(op.inputs)
        is_cheap = all(o.kind in _CHEAP or _divides_by_scalar(program, o) for o in inside)
        is_fused = (
            value not in stored
            and (is_cheap or len(program.readers[value]) == 1)
            and sum(map(bytes_of, sources)) <= _MOST_GROWTH * bytes_of(value)
        )
        is_free = is_view(program, op) and all(is_view(program, o) for o in inside)
        if (is_fused or is_free) and len(inside) <= _MOST_INSIDE:
            fusion.inside[value], fusion.sources[value] = inside, sources
    return fusion


def is_regrouping(program: Program, op: Op) -> bool:
    """Return whether the op is a reshape that merges or divides axes, and moves no data.

    Such a reshape stays a node of its own, so that the region search can see it.
    """
    return op.kind == "reshape" and primitives.regroups(
        program.shape(op.inputs[0]), program.shape(op.outputs[0])
    )


def is_view(program: Program, op: Op) -> bool:
    """Return whether the op leaves its operand's elements where they are in memory."""
    if op.kind == "transpose":
        shape = program.shape(op.inputs[0])
        moved = [axis for axis in op.params["permutation"] if shape[axis] != 1]
        return moved == sorted(moved)
    if op.kind == "broadcast_in_dim":
        return program.elements(op.inputs[0]) == program.elements(op.outputs[0])
    return op.kind in _VIEWS


def _divides_by_scalar(program: Program, op: Op) -> bool:
    return op.kind == "div" and op.inputs[1] in program.constants
