"""Estimating over which mesh axes each axis of each value is sharded.

XLA decides that only while it compiles. This module propagates the inputs' shardings along the axes
that the split rules tie together, so it errs towards calling an axis sharded. A sharded axis is
never split into chunks.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from networkx.utils import UnionFind

from memsaver.jax import body_axes
from memsaver.jax.bodies import bodies_of
from memsaver.jax.program import Op, Program
from memsaver.jax.rules import rule_of
from memsaver.machine.labels import axis_named

MeshAxes = frozenset[tuple[str, int]]  # the name and the size of each mesh axis
# For each value, the mesh axes that shard each of its axes. A missing value is replicated.
Spreads = Mapping[int, tuple[MeshAxes, ...]]


def spread_of(sharding: Any, shape: Sequence[int]) -> tuple[MeshAxes, ...]:
    """Return the mesh axes that shard each axis of an array, or `()` if none does."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return ()
    found = []
    for entry in getattr(sharding.spec, "partitions", sharding.spec):
        names = entry if isinstance(entry, tuple) else (entry,)
        sizes = sharding.mesh.shape.items()
        found.append(frozenset((name, size) for name, size in sizes if name in names and size > 1))
    return (*found, *[frozenset()] * (len(shape) - len(found))) if any(found) else ()


def count(spread: Sequence[MeshAxes]) -> int:
    """Return the number of shards that a value is divided into."""
    return math.prod(size for _, size in frozenset().union(*spread))


def are_hidden(program: Program) -> bool:
    """Return whether the trace hides how an input is sharded.

    It does if the input's mesh has an automatic axis of more than one device.
    """
    meshes = {program.types[v].sharding.mesh for v in program.inputs if program.is_array(v)}
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


def follow(program: Program, given: Spreads) -> Spreads:
    """Propagate shardings to all values, from `given` and the program's types and constraints."""
    known = [*given.items()]
    for value, kind in enumerate(program.types):
        if program.is_array(value) and not kind.sharding.mesh.empty:
            known.append((value, spread_of(kind.sharding, kind.shape)))
    for op in program.ops:
        if op.kind == "sharding_constraint":
            known.append(
                (op.inputs[0], spread_of(op.params["sharding"], program.shape(op.inputs[0])))
            )
        elif op.kind == "shard_map" and not op.run:
            for value, spec in zip(op.outputs, op.params["out_specs"], strict=True):
                sharding = jax.sharding.NamedSharding(op.params["mesh"], spec)
                known.append((value, spread_of(sharding, program.shape(value))))
    if not any(spread for _, spread in known):
        return {}
    tied = UnionFind()
    for op in program.ops:
        for axes in _ties(program, op):
            tied.union(*axes)
    over: dict[Any, MeshAxes] = defaultdict(frozenset)

    def note(value: int, spread: Sequence[MeshAxes]) -> None:
        for axis, mesh_axes in enumerate(spread):
            over[tied[value, axis]] |= mesh_axes

    def spreads(values: Sequence[int]) -> Spreads:
        found = {v: tuple(over[tied[v, a]] for a in range(len(program.shape(v)))) for v in values}
        return {value: spread for value, spread in found.items() if any(spread)}

    for value, spread in known:
        note(value, spread)
    for op in program.ops:
        if op.kind == "scan" and not op.run:
            (body,) = bodies_of(op)
            inside = follow(body, into(body, op.inputs, spreads(op.inputs)))
            for value, result in zip(op.outputs, body.results, strict=True):
                stacked = len(program.shape(value)) - len(body.shape(result))
                note(value, (*[frozenset()] * stacked, *inside.get(result, ())))
    return spreads(range(len(program.types)))


def into(body: Program, origins: Sequence[int], outside: Spreads) -> Spreads:
    """Return the shardings of a body's last inputs, which are `origins` or rows of them."""
    pairs = zip(reversed(body.inputs), reversed(origins), strict=False)
    return {
        value: outside[origin][-len(body.shape(value)) :]
        for value, origin in pairs
        if origin in outside and body.shape(value)
    }


def _ties(program: Program, op: Op) -> Iterator[list[tuple[int, int]]]:
    """Yield the groups of `(value, axis)` that the op ties together, and so are sharded alike."""
    values, groups = op.inputs + op.outputs, defaultdict(list)
    rule = None if op.kind in body_axes.KINDS else rule_of(program, op)
    for slot, value in enumerate(values):
        for axis, size in enumerate(shape := program.shape(value)):
            label: Any
            if rule is None:  # tie equal shapes, as for a loop's carry or a barrier's operand
                label = (shape, axis)
            elif rule.reshapes:  # tie axes that start at the same place in memory
                label = math.prod(shape[:axis])
            else:
                label = axis_named((rule.inputs + rule.outputs)[slot][axis])
            if label is not None and size > 1:
                groups[label].append((value, axis))
    yield from groups.values()
