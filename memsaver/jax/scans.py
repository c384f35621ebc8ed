"""Gradient checkpointing for a `scan` and the backward scan that computes its gradient.

A leaf is the run of iterations between two checkpoints. The forward scan stores its carry before
each leaf, and at every iteration whatever cannot be recomputed. The backward scan replays one leaf
at a time. With a leaf of one iteration, as in a scan over the layers of a model, the replay and the
gradient form one body, which is planned like a step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import unmapped_aval

from memsaver.core.loops import LoopSizes
from memsaver.jax.bodies import Arity, bodies_of, is_repeatable, scan_like
from memsaver.jax.chunks import as_output
from memsaver.jax.extract import CompileContext, cost_of
from memsaver.jax.program import Op, Program, joined, zeros_after
from memsaver.jax.races import with_races_kept
from memsaver.machine.costs import Cost
from memsaver.search.loop_spacing import Layout, square_root

# Leaves of one iteration are chosen if they hold at most this multiple of the memory of longer
# leaves. They are preferred because only their bodies are planned.
_PLANNED_BODY_IS_WORTH = 1.5


@dataclass(frozen=True)
class Pair:
    """A forward scan, the backward scan that computes its gradient, and how to replay it."""

    forward: Op
    backward: Op
    saved: tuple[int, ...]  # activations that `forward` stacks and only `backward` reads
    # The forward body. It returns the carry, the outputs other than `saved`, and the stored values:
    # those that the replay needs and cannot recompute.
    advance: Program
    # The body that recomputes. It also takes the stored values, and returns the carry and `saved`.
    replay: Program
    stored_count: int
    sizes: LoopSizes


def find_pairs(program: Program, context: CompileContext) -> list[Pair]:
    scans = [op for op in program.ops if op.kind == "scan" and _has_only_arrays(program, op)]
    found: list[Pair] = []
    paired: set[Op] = set()
    for forward in scans:
        saved_for: dict[Op, list[int]] = {}
        for value in Arity.of(forward).results(forward.outputs)[1]:
            readers = program.readers[value]
            if len(readers) == 1 and value not in program.results and readers[0] in scans:
                constants, carry, _ = Arity.of(readers[0]).operands(readers[0].inputs)
                if value not in constants + carry:
                    saved_for.setdefault(readers[0], []).append(value)
        for backward, saved in saved_for.items():
            is_opposite = backward.params["reverse"] != forward.params["reverse"]
            is_free = paired.isdisjoint((forward, backward))
            if (
                is_opposite
                and is_free
                and (pair := _pair(program, context, forward, backward, saved))
            ):
                found.append(pair)
                paired |= {forward, backward}
    return found


def _has_only_arrays(program: Program, op: Op) -> bool:
    values = (*op.inputs[Arity.of(op).constants :], *op.outputs)
    return not op.run and op.params["length"] > 1 and all(map(program.is_array, values))


def _pair(
    program: Program, context: CompileContext, forward: Op, backward: Op, saved: list[int]
) -> Pair | None:
    (body,), arity, length = bodies_of(forward), Arity.of(forward), forward.params["length"]
    body = with_races_kept(body, context.target.is_gpu)
    kept = [op for op in body.ops if not is_repeatable(op, context.target.is_gpu)]
    inside = dict(zip(forward.outputs, body.results, strict=True))
    carry = body.results[: arity.carries]
    replay = replace(
        body,
        ops=[op for op in body.ops if op not in kept],
        results=(*carry, *(inside[value] for value in saved)),
    ).pruned()
    needed = {*replay.results, *(value for op in replay.ops for value in op.inputs)}
    stored = [v for op in kept for v in op.outputs if v in needed]
    if not all(map(body.is_array, stored)):
        return None
    others = [inside[value] for value in forward.outputs if value not in saved]
    saved_bytes = sum(context.bytes(program, value) for value in saved) // length
    sizes = LoopSizes(
        iterations=length,
        plain_bytes=saved_bytes,
        carry_bytes=sum(context.bytes(program, v) for v in forward.outputs[: arity.carries]),
        refilled_bytes=saved_bytes,
        stored_bytes=sum(map(body.bytes, stored)),
    )
    advance = replace(body, results=(*others, *stored)).pruned()
    replay = replace(replay, inputs=(*body.inputs, *stored))
    return Pair(forward, backward, tuple(saved), advance, replay, len(stored), sizes)


def leaf_of(pair: Pair) -> int:
    """Return the number of iterations between two checkpoints.

    That is the square-root spacing, or 1 if a checkpoint at every iteration takes little more
    memory. The budget plays no part, and each iteration is replayed only once.
    """
    sizes = pair.sizes
    layout, each = square_root(sizes), Layout(1, sizes.iterations)
    is_close = each.held_bytes(sizes) <= _PLANNED_BODY_IS_WORTH * layout.held_bytes(sizes)
    return 1 if is_close else layout.leaf


PlanBody = Callable[[Program, Sequence[int]], tuple[Program, Cost]]
"""Plans a body whose inputs come from these values, and says what one run of it costs."""


def checkpoint(
    program: Program, context: CompileContext, pair: Pair, plan_body: PlanBody
) -> Program:
    """Return the program with this pair of scans rewritten to store checkpoints and replay."""
    forward, backward, leaf, length = (
        pair.forward,
        pair.backward,
        leaf_of(pair),
        pair.sizes.iterations,
    )
    arity, types = Arity.of(forward), list(program.types)

    def stacked(count: int, kind: Any) -> int:
        types.append(unmapped_aval(count, 0, kind))
        return len(types) - 1

    advance, (gradient,) = pair.advance, bodies_of(backward)
    constants, _, xs = arity.operands(forward.inputs)
    slots = -(-(length - 1) // leaf) + 1
    checkpoints = [stacked(slots, advance.types[v]) for v in arity.operands(advance.inputs)[1]]
    stored_inside = advance.results[len(advance.results) - pair.stored_count :]
    stored = [stacked(length, advance.types[value]) for value in stored_inside]
    own = [value for value in backward.inputs if value not in pair.saved]
    for_replay = [*constants, *checkpoints, *xs, *stored]

    # Maps each input of the gradient's body that the replay computes to that result's index.
    links = {
        inner: arity.carries + pair.saved.index(outer)
        for inner, outer in zip(gradient.inputs, backward.inputs, strict=True)
        if outer in pair.saved
    }
    if leaf == 1:
        advance, forward_cost = plan_body(advance, forward.inputs)
        origins = [*forward.inputs, *stored, *own]
        both, cost = plan_body(joined(pair.replay, gradient, links), origins)
        reverse = functools.partial(_reverse_each, pair, both)
    else:
        forward_cost = cost_of(advance, context.inside(advance, forward.inputs))
        cost = cost_of(gradient, context.inside(gradient, backward.inputs))
        cost = Cost(
            cost.seconds + forward_cost.seconds,
            cost.scratch_bytes + leaf * pair.sizes.refilled_bytes,
        )
        stacks = [types[value] for value in Arity.of(backward).results(backward.outputs)[1]]
        reverse = functools.partial(_reverse_leaves, pair, gradient, links, leaf, stacks)

    kinds = [types[value] for value in checkpoints]
    changed = {
        forward: replace(
            forward,
            outputs=(*(v for v in forward.outputs if v not in pair.saved), *stored, *checkpoints),
            run=functools.partial(_advance, forward, advance, leaf, kinds),
            cost=replace(forward_cost, seconds=length * forward_cost.seconds),
        ),
        backward: replace(
            backward,
            inputs=(*for_replay, *own),
            run=reverse,
            cost=replace(cost, seconds=length * cost.seconds),
        ),
    }
    return replace(program, ops=[changed.get(op, op) for op in program.ops], types=types)


def _advance(op: Op, body: Program, leaf: int, kinds: list[Any], *operands: Any) -> list[Any]:
    """Run the forward scan, and also return its checkpoints."""
    arity = Arity.of(op)
    constants, carry, xs = arity.operands(operands)

    def step(state: tuple, x: list[Any]) -> tuple:
        count, carry, checkpoints = state
        # Of the carries written to one slot, the last is the one that starts its leaf.
        checkpoints = _put(checkpoints, carry, (count + leaf - 1) // leaf)
        carry, y = arity.results(body(*constants, *carry, *x))
        return (count + 1, carry, checkpoints), y

    if leaf == 1:

        def stacking(carry: list[Any], x: list[Any]) -> tuple:
            after, y = arity.results(body(*constants, *carry, *x))
            return after, [*y, *carry]

        carry, ys = scan_like(op, stacking, carry, xs)
        return [*carry, *ys]
    checkpoints, carry = zeros_after(kinds, carry)
    (_, carry, checkpoints), ys = scan_like(op, step, (jnp.int32(0), carry, checkpoints), xs)
    return [*carry, *ys, *checkpoints]


def _reverse_each(pair: Pair, body: Program, *operands: Any) -> list[Any]:
    """Run the backward scan for leaves of one iteration. `body` replays and differentiates one."""
    split = len(pair.replay.inputs)
    first = Arity.of(pair.forward).constants
    arity = Arity.of(pair.backward)
    constants, carry, xs = arity.operands(operands[split:])

    def step(carry: list[Any], scanned: tuple) -> tuple:
        return arity.results(body(*operands[:first], *scanned[0], *constants, *carry, *scanned[1]))

    carry, ys = scan_like(pair.backward, step, carry, (operands[first:split], xs))
    return [*carry, *ys]


def _reverse_leaves(
    pair: Pair,
    gradient: Program,
    links: dict[int, int],
    leaf: int,
    kinds: list[Any],
    *operands: Any,
) -> list[Any]:
    """Run the backward scan leaf by leaf: replay a leaf, then step back through its iterations."""
    length, split = pair.sizes.iterations, len(pair.replay.inputs)
    forward, backward = Arity.of(pair.forward), Arity.of(pair.backward)
    replay_constants, checkpoints, replay_xs = forward.operands(operands[:split])
    constants, carry, xs = backward.operands(operands[split:])

    def position(count: Any) -> Any:
        return length - 1 - count if pair.forward.params["reverse"] else count

    def replay(carry: list[Any], count: Any) -> tuple:
        found = pair.replay(*replay_constants, *carry, *_take(replay_xs, position(count)))
        return found[: forward.carries], {index: found[index] for index in links.values()}

    def step_back(state: tuple, scanned: tuple) -> tuple:
        (carry, ys), (count, saved) = state, scanned
        own = iter([*constants, *carry, *_take(xs, position(count))])
        inputs = [saved[links[v]] if v in links else next(own) for v in gradient.inputs]
        carry, y = backward.results(gradient(*inputs))
        return (carry, _put(ys, y, position(count))), None

    def reverse_leaf(state: tuple, slot: Any, size: int = leaf) -> tuple:
        counts = slot * leaf + jnp.arange(size, dtype=jnp.int32)
        saved: Any = jax.lax.scan(replay, _take(checkpoints, slot), counts)[1]
        return jax.lax.scan(step_back, state, (counts, saved), reverse=True)

    ys, carry = zeros_after(kinds, carry)
    state, (whole, rest) = (carry, ys), divmod(length, leaf)
    if rest:
        state, _ = reverse_leaf(state, whole, rest)
    state, _ = jax.lax.scan(reverse_leaf, state, jnp.arange(whole, dtype=jnp.int32), reverse=True)
    return [*state[0], *map(as_output, state[1], kinds)]


def _take(stacks: Sequence[Any], index: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(stack, index, keepdims=False) for stack in stacks]


def _put(stacks: Sequence[Any], rows: Sequence[Any], index: Any) -> list[Any]:
    pairs = zip(stacks, rows, strict=True)
    return [jax.lax.dynamic_update_index_in_dim(stack, row, index, 0) for stack, row in pairs]
