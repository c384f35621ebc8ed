"""Applies a split: rewrites a program so that each loop over chunks is one op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from memsaver.core.graph import Graph, Reason, Schedule
from memsaver.core.order import topological_order
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.planning import DeviceSchedule
from memsaver.planning.loop_bodies import cost_of_loop, plan_body
from memsaver.search.chunk_loop import Chunk, Loop, Stretch
from memsaver.search.mask_costs import worth_checking
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout
from memsaver.torch.chunks import Body, neutral, total_type
from memsaver.torch.extract import extract
from memsaver.torch.norms import with_open_norms
from memsaver.torch.program import Op, Program
from memsaver.torch.running import Runnable
from memsaver.torch.templates import Slot, Template
from memsaver.torch.tensor_types import TensorType
from memsaver.torch.tiles import TileBody

MakeRunnable = Callable[[Program, Graph, Schedule | None], Runnable]


@dataclass(frozen=True)
class LoopBuilder:
    """Builds the loops of one plan, for any sizes. It remembers the schedule of each body."""

    device: str
    make_runnable: MakeRunnable
    schedules: dict[tuple, Schedule | None]

    def with_loops(
        self, program: Program, layout: Layout, chunkings: Sequence[Chunking]
    ) -> Program:
        # Each loop takes the place of the op that made the last of its outputs.
        opened = with_open_norms(program)
        program, ops = opened.program, opened.ops_beside(layout.replaced)
        types = list(program.types)
        for loop, chunking in zip(layout.loops, chunkings, strict=True):
            home = max(map(loop.splittable.graph.producer.__getitem__, loop.outputs))
            ops[home] = self._loop_op(program, loop, chunking)
            for value in loop.outputs:
                types[value] = types[value].densely()
        found = [ops[node] for node in sorted(ops)]
        maker = {value: at for at, op in enumerate(found) for value in op.outputs}
        order = topological_order([[maker[v] for v in op.inputs if v in maker] for op in found])
        assert len(order) == len(found), "the layout rules out a cycle"
        return replace(program, ops=[found[at] for at in order], types=types)

    def _loop_op(self, program: Program, loop: Loop, chunking: Chunking) -> Op:
        chunk = min(chunking.chunk, loop.extent)
        runs, attentions = loop.stretches(chunk), worth_checking(loop, chunk)
        bodies = [
            Body(program, loop, run.chunk, [a for a in attentions if a.has_rows_in(run.chunk)])
            if isinstance(run.chunk, Chunk)
            else TileBody(program, loop, run.chunk)
            for run in runs
        ]
        plans = [self._planned(body.program, chunking) for body in bodies]
        run = ChunkLoop(
            runs,
            [
                self.make_runnable(b.program, p.step.graph, p.schedule)
                for b, p in zip(bodies, plans, strict=True)
            ],
            [body.given for body in bodies],
            [
                (total_type(program, loop, v), loop.made_as(v), program.types[v].dtype)
                for v in loop.outputs
            ],
        )
        ops = [program.ops[node - 1] for node in loop.axis_splits]
        main = max(loop.axis_splits, key=loop.splittable.graph.output_bytes.__getitem__)
        return Op(
            Template(chunks, run, *map(Slot, range(len(loop.inputs)))),
            loop.inputs,
            loop.outputs,
            made_at=tuple(range(len(loop.outputs))),
            backward=any(op.backward for op in ops),
            place=program.ops[main - 1].place,
            kept_because=Reason.CHUNKED,
            cost=cost_of_loop(loop, chunk, max(plans, key=lambda plan: plan.timeline.peak_bytes)),
        )

    def _planned(self, body: Program, chunking: Chunking) -> DeviceSchedule:
        step = extract(body, self.device).step
        key = body.structure, chunking.body_bytes, chunking.body_overhead
        is_searched = chunking.body_bytes is not None or chunking.body_overhead is not None
        if not (is_searched and key in self.schedules):
            self.schedules[key] = plan_body(step, chunking).schedule
        return DeviceSchedule(step, step, self.schedules[key])


@dataclass(frozen=True, repr=False, eq=False)
class ChunkLoop:
    runs: Sequence[Stretch]
    bodies: Sequence[Runnable]
    given: Sequence[Sequence[int]]  # for each body, which of the start, inputs and totals it takes
    totals: Sequence[tuple[TensorType, Cut | Combine | None, torch.dtype]]


def chunks(loop: ChunkLoop, *inputs: torch.Tensor) -> list[torch.Tensor]:
    offered: list[Any] = [0, *inputs, *(_first_total(kind, made) for kind, made, _ in loop.totals)]
    for run, body, given in zip(loop.runs, loop.bodies, loop.given, strict=True):
        for index in range(run.chunks):
            offered[0] = run.chunk.like + index * run.chunk.size
            body([offered[at] for at in given])
    first = 1 + len(inputs)
    for at, (_, _, dtype) in enumerate(loop.totals, start=first):
        offered[at] = offered[at].to(dtype)
    return offered[first:]


def _first_total(kind: TensorType, made: Cut | Combine | None) -> torch.Tensor:
    return (
        kind.empty().fill_(neutral(made, kind.dtype)) if isinstance(made, Combine) else kind.empty()
    )
