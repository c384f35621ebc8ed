"""Applying a split: rewriting a program so that each loop over chunks is one op."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.core.graph import Reason
from memsaver.core.order import topological_order
from memsaver.jax import cudnn
from memsaver.jax.chunks import Body, as_output, total_type
from memsaver.jax.convolutions import with_fast_convolutions
from memsaver.jax.extract import CompileContext, Extracted, extract
from memsaver.jax.program import Op, Program, barrier, zeros_after
from memsaver.jax.stages import enforce
from memsaver.jax.tiles import TileBody
from memsaver.planning import DeviceSchedule
from memsaver.planning.loop_bodies import cost_of_loop, plan_body
from memsaver.search.chunk_loop import Loop, Stretch
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout

Rewrite = Callable[[Program, CompileContext], Program]


def with_loops(
    extracted: Extracted,
    layout: Layout,
    chunkings: Sequence[Chunking],
    rewrite_body: Rewrite = lambda body, context: body,
) -> Program:
    """Return the program with these loops. Each body passes `rewrite_body` before it is planned."""
    program = extracted.program
    # Each loop takes the place of the op that made the last of its outputs.
    instead: dict[Op, list[Op]] = {extracted.ops[node - 1]: [] for node in layout.replaced}
    for loop, chunking in zip(layout.loops, chunkings, strict=True):
        if outputs := tuple(v for v in loop.outputs if not cudnn.is_reserve(program, v)):
            last = extracted.ops[max(map(loop.splittable.graph.producer.__getitem__, outputs)) - 1]
            loop = replace(loop, outputs=outputs)
            instead[last].append(_loop_op(extracted, loop, chunking, rewrite_body))
    types = list(program.types)
    for op in program.ops:
        if op.kind == "rnn_bwd" and op not in instead and cudnn.forward_of(program, op) in instead:
            instead[op] = [_for_its_reserve(cudnn.forward_again(program, op), types), op]
    ops = [each for op in program.ops for each in instead.get(op, [op])]

    position = {value: index for index, op in enumerate(ops) for value in op.outputs}
    earlier = [[position[value] for value in op.inputs if value in position] for op in ops]
    ordered = [index for index, op in enumerate(ops) if op.is_ordered]
    for before, after in itertools.pairwise(ordered):
        earlier[after].append(before)
    order = topological_order(earlier)
    assert len(order) == len(ops), "the layout rules out a cycle"
    return replace(program, ops=[ops[index] for index in order], types=types).pruned()


def _for_its_reserve(forward: Op, types: list[Any]) -> Op:
    """Return a copy of an LSTM's forward op that is run only for its reserve space.

    Its other outputs become new values that nothing reads, and their types are added to `types`.
    """
    *others, reserve = forward.outputs
    unread = range(len(types), len(types) + len(others))
    types += [types[value] for value in others]
    return replace(forward, outputs=(*unread, reserve))


def _loop_op(extracted: Extracted, loop: Loop, chunking: Chunking, rewrite_body: Rewrite) -> Op:
    program, chunk = extracted.program, min(chunking.chunk, loop.extent)
    runs = loop.stretches(chunk)
    bodies = [
        (TileBody if loop.tile_axes else Body)(extracted, loop, run.chunk, runs[0].chunk.like)
        for run in runs
    ]
    planned = (_planned(extracted, body, chunking, rewrite_body) for body in bodies)
    programs, plans = zip(*planned, strict=True)
    main = max(loop.axis_splits, key=lambda node: loop.splittable.graph.nodes[node].seconds)
    totals = [total_type(program, loop, value) for value in loop.outputs]
    kinds = [program.types[value] for value in loop.outputs]
    return replace(
        extracted.ops[main - 1],
        kind="chunks",
        inputs=tuple(bodies[0].given),
        outputs=loop.outputs,
        backward=any(extracted.ops[node - 1].backward for node in loop.axis_splits),
        kept_because=Reason.CHUNKED,
        blocks_a_thread=any(extracted.ops[node - 1].blocks_a_thread for node in loop.axis_splits),
        run=functools.partial(_run, programs, runs, totals, kinds),
        cost=cost_of_loop(loop, chunk, max(plans, key=lambda plan: plan.timeline.peak_bytes)),
    )


def _planned(
    outer: Extracted, body: Body, chunking: Chunking, rewrite: Rewrite
) -> tuple[Program, DeviceSchedule]:
    program, spreads = body.program.pruned(), outer.context.spreads
    context = CompileContext(
        outer.context.device,
        is_whole=True,
        donated=program.inputs[-len(program.results) :],
        spreads={value: spreads[whole] for value, whole in body.origin.items() if whole in spreads},
    )
    extracted = extract(rewrite(program, context), context)
    planned = plan_body(extracted.step, chunking)
    program = enforce(extracted, planned)
    return program if context.target.is_gpu else with_fast_convolutions(program), planned


def _run(
    bodies: Sequence[Program],
    runs: Sequence[Stretch],
    total_kinds: Sequence[Any],
    kinds: Sequence[Any],
    *operands: Any,
) -> list[Any]:
    totals, given = zeros_after(total_kinds, operands)

    def step(body: Program, run: Stretch, index: Any, totals: list[Any]) -> list[Any]:
        return body(run.chunk.like + index * run.chunk.size, *given, *totals)

    for at, (body, run) in enumerate(zip(bodies, runs, strict=True)):
        if at:  # or XLA could start on a lone chunk while it still holds another
            passed = barrier(*totals, *given)
            totals, given = passed[: len(totals)], passed[len(totals) :]
        each = functools.partial(step, body, run)
        totals = jax.lax.fori_loop(jnp.int32(0), jnp.int32(run.chunks), each, totals)
    return [as_output(total, kind) for total, kind in zip(totals, kinds, strict=True)]
