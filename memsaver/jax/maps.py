"""Gradient checkpointing across a `shard_map` and the one that computes its gradient.

The two bodies are joined by a pause, which stands for whatever runs between them, and are planned
as one step. The plan is then cut at the pause. Whatever is alive there is what the first passes to
the second, in place of all its activations.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import PartitionSpec

from memsaver.core.graph import Reason
from memsaver.core.loops import LoopSizes
from memsaver.jax.bodies import bodies_of, mapped_like
from memsaver.jax.extract import CompileContext, cost_of
from memsaver.jax.program import PAUSE, Op, Program, joined
from memsaver.machine.costs import Cost

# Until the bodies are planned, they are taken to need this share of their plain activations.
_EXPECTED_SHARE = 0.25


@dataclass(frozen=True)
class Pair:
    """A forward `shard_map`, and the one that computes its gradient."""

    forward: Op
    backward: Op
    saved: tuple[int, ...]  # activations that `forward` returns and only `backward` reads
    sizes: LoopSizes  # as for a loop of one iteration


def find_pairs(program: Program) -> list[Pair]:
    maps = [
        op
        for op in program.ops
        if op.kind == "shard_map" and not (op.run or op.has_effects)
        if all(map(program.is_array, op.inputs + op.outputs))
    ]
    found: list[Pair] = []
    for forward in (op for op in maps if not op.backward):
        readers = {op for value in forward.outputs for op in program.readers[value]}
        taken = {pair.backward for pair in found}
        later = (op for op in maps if op.backward and op in readers and op not in taken)
        if pair := next(filter(None, (_pair(program, forward, op) for op in later)), None):
            found.append(pair)
    return found


def _pair(program: Program, forward: Op, backward: Op) -> Pair | None:
    names = ("mesh", "newly_manual_axes", "check_vma")
    if any(forward.params[name] != backward.params[name] for name in names):
        return None
    (body,), read = bodies_of(forward), set(_reads(backward))
    made = zip(forward.outputs, forward.params["out_specs"], body.results, strict=True)
    saved = {
        value: body.bytes(inner)
        for value, spec, inner in made
        if (value, spec) in read
        and program.readers[value] == [backward]
        and backward.inputs.count(value) == 1
        and value not in program.results
    }
    plain_bytes = sum(saved.values())
    sizes = LoopSizes(1, plain_bytes, 0, int(_EXPECTED_SHARE * plain_bytes), 0)
    return Pair(forward, backward, tuple(saved), sizes) if saved else None


def _reads(op: Op) -> list[tuple[int, PartitionSpec]]:
    return list(zip(op.inputs, op.params["in_specs"], strict=True))


def checkpoint(
    program: Program, context: CompileContext, pair: Pair, plan: Callable[[Program], Program]
) -> Program:
    """Return the program with this pair rewritten. `plan` plans the joined bodies."""
    forward, backward = pair.forward, pair.backward
    returned = [at for at, value in enumerate(forward.outputs) if value not in pair.saved]
    own = [read for read in _reads(backward) if read[0] not in pair.saved]
    own = [read for read in own if read not in _reads(forward)]
    both = plan(_with_a_pause(pair, returned, own))
    at, pause = next((at, op) for at, op in enumerate(both.ops) if op.kind == PAUSE)
    needed = {*both.results, *(value for op in both.ops[at + 1 :] for value in op.inputs)}
    passed = [value for op in both.ops[:at] for value in op.outputs if value in needed]
    first = replace(both, ops=both.ops[:at], results=(*pause.inputs, *passed))
    second = replace(both, ops=both.ops[at + 1 :], inputs=(*both.inputs, *pause.outputs, *passed))

    # Outside the bodies, a passed value has a first axis with an entry for each device. It is given
    # the type that it has inside, since the planner counts the bytes of one device.
    outside = range(len(program.types), len(program.types) + len(passed))
    specs = [_stacked_spec(forward, both.types[value]) for value in passed]
    out_specs = [*(forward.params["out_specs"][at] for at in returned), *specs]
    in_specs = [*forward.params["in_specs"], *(spec for _, spec in own), *specs]
    changed = {
        forward: replace(
            forward,
            outputs=(*(forward.outputs[at] for at in returned), *outside),
            run=functools.partial(_run_forward, forward, first, out_specs, len(returned)),
            cost=cost_of(first, context.inside(first, ())),
        ),
        backward: replace(
            backward,
            inputs=(*forward.inputs, *(value for value, _ in own), *outside),
            run=functools.partial(_run_backward, backward, second, in_specs, len(passed)),
            cost=cost_of(second, context.inside(second, ())),
        ),
    }
    types = [*program.types, *(both.types[value] for value in passed)]
    return replace(program, ops=[changed.get(op, op) for op in program.ops], types=types)


def _with_a_pause(pair: Pair, returned: Sequence[int], own: Sequence[tuple]) -> Program:
    """Join the bodies. The pause reads the `returned` results, and makes the gradient's `own`."""
    (first,), (second,), forward = bodies_of(pair.forward), bodies_of(pair.backward), pair.forward
    reads = _reads(pair.backward)
    given = range(len(first.types), len(first.types) + len(own))
    pause = replace(
        forward,
        kind=PAUSE,
        inputs=tuple(first.results[at] for at in returned),
        outputs=tuple(given),
        kept_because=Reason.RESOURCE,
        run=lambda *results: [],  # it is cut out before anything runs
        cost=Cost(0.0),
    )
    sources = dict(zip(_reads(forward), first.inputs, strict=True))
    made = zip(forward.outputs, forward.params["out_specs"], strict=True)
    sources |= dict(zip(made, first.results, strict=True)) | dict(zip(own, given, strict=True))
    paused = replace(
        first,
        ops=[*first.ops, pause],
        types=[*first.types, *(second.types[second.inputs[reads.index(read)]] for read in own)],
        results=tuple(sources[read] for read in reads),
    )
    return joined(paused, second, {value: at for at, value in enumerate(second.inputs)})


def _stacked_spec(op: Op, kind: Any) -> PartitionSpec:
    """Return the spec that stacks a value of the body over the mesh axes along which it varies."""
    manual = op.params["newly_manual_axes"]
    varying = kind.manual_axis_type.varying if op.params["check_vma"] else manual
    names = tuple(name for name in op.params["mesh"].axis_names if name in varying & manual)
    return jax.P(names or None)


def _run_forward(op: Op, body: Program, specs: list[Any], count: int, *operands: Any) -> list[Any]:
    def run(*inputs: Any) -> list[Any]:
        found = body(*inputs)
        return [*found[:count], *(jax.lax.expand_dims(value, [0]) for value in found[count:])]

    return mapped_like(op, run, out_specs=specs)(*operands)


def _run_backward(op: Op, body: Program, specs: list[Any], count: int, *operands: Any) -> list[Any]:
    def run(*inputs: Any) -> list[Any]:
        first = len(inputs) - count
        return body(*inputs[:first], *(jax.lax.squeeze(value, [0]) for value in inputs[first:]))

    return mapped_like(op, run, in_specs=tuple(specs))(*operands)
