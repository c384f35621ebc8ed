"""The planner's `Backend` for JAX. It holds one program, for one set of shapes and shardings."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from memsaver.core.loops import LoopCandidate, LoopChoice
from memsaver.jax import devices, maps, scans
from memsaver.jax.bodies import (
    holds_a_step,
    operands_of,
    with_bodies,
    with_its_forward_pass,
    with_pure_bodies_free,
)
from memsaver.jax.extract import CompileContext, Extracted, cost_of_caller, extract
from memsaver.jax.program import Op, Program
from memsaver.jax.races import with_races_kept
from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.jax.stages import enforce
from memsaver.machine.costs import Cost
from memsaver.planning import DeviceSchedule, Transformations, decide
from memsaver.planning.request import FOR_AN_INNER_STEP, Request
from memsaver.search import loop_spacing
from memsaver.search.choose import Mode
from memsaver.search.split import loops_of

# The `max_overhead` that "auto" allows inside the body of a checkpointed scan. It is small because
# replaying the scan has already used the extra third of the time that "auto" may spend.
_OVERHEAD_IN_A_SCAN = 0.08

Pair = scans.Pair | maps.Pair


class ProgramBackend:
    """Lets the planner read, transform and schedule one `Program`.

    `compiled_peak` compiles a program and returns XLA's peak for it, and `runs_on` lists the JAX
    devices that it will run on.
    """

    def __init__(
        self,
        program: Program,
        context: CompileContext,
        request: Request,
        compiled_peak: Callable[[Program], int | None] | None = None,
        runs_on: Collection[Any] = (),
    ) -> None:
        is_gpu = context.target.is_gpu
        program = with_pure_bodies_free(with_races_kept(program, is_gpu), is_gpu)
        self.program, self.context, self.request = program, context, request
        self._compiled_peak, self._runs_on = compiled_peak, runs_on
        self._pairs: list[Pair] = [*scans.find_pairs(program, context), *maps.find_pairs(program)]
        self.runs_what_it_compiles = context.is_whole
        self.original = self._with_candidates(extract(program, context))

    @property
    def can_compile(self) -> bool:
        return self._compiled_peak is not None

    def transform(self, transformations: Transformations, *, in_place: bool) -> Extracted:
        program, original, choice = self.program, self.original, transformations.loops
        sizes = [pair.sizes for pair in self._pairs]
        spacings = loop_spacing.lay_out(sizes, choice) if choice else []
        chosen = list(itertools.compress(self._pairs, spacings))

        def with_scans_checkpointed(body: Program, context: CompileContext) -> Program:
            """Checkpoint the scans in the body of a loop over chunks, if any were chosen."""
            pairs = scans.find_pairs(body, context) if chosen else []
            spacings = loop_spacing.lay_out([p.sizes for p in pairs], LoopChoice(None, False))
            return self._checkpointed(body, context, itertools.compress(pairs, spacings), choice)

        for split in filter(None, transformations.splits):
            assert original.step.splittable
            layout = loops_of(original.step.splittable(), split)
            program = with_loops(original, layout, split.chunkings, with_scans_checkpointed)
        unsplit = [pair for pair in chosen if {pair.forward, pair.backward} <= set(program.ops)]
        program = self._checkpointed(program, self.context, unsplit, choice)
        callers = dict(zip(original.step.names[1:], original.ops, strict=True))
        requests = {callers[name]: request for name, request in transformations.inner_steps}
        ops = [self._plan_inside(op, requests[op]) if op in requests else op for op in program.ops]
        program = replace(program, ops=ops)
        return extract(program.pruned() if requests else program, self.context)

    def schedule(self, version: Extracted, planned: Sequence[DeviceSchedule]) -> Program:
        return enforce(version, planned[0])

    def compiled_peak(self, program: Program) -> int | None:
        assert self._compiled_peak
        return self._compiled_peak(program)

    def free_bytes(self, device: str) -> int:
        return devices.free_bytes(self._runs_on)

    def _with_candidates(self, extracted: Extracted) -> Extracted:
        """Add what the planner may transform: scans, splittable ops and nested training steps."""
        node = {op: index for index, op in enumerate(extracted.ops, start=1)}
        step = replace(
            extracted.step,
            loops=tuple(
                LoopCandidate(node[pair.forward], node[pair.backward], pair.saved, pair.sizes)
                for pair in self._pairs
            ),
            splittable=functools.cache(functools.partial(splittable_of, extracted)),
            inner_steps=tuple(node[op] for op in extracted.ops if holds_a_step(op)),
        )
        return replace(extracted, step=step)

    def _checkpointed(
        self,
        program: Program,
        context: CompileContext,
        pairs: Iterable[Pair],
        choice: LoopChoice | None,
    ) -> Program:
        for pair in pairs:
            assert choice
            if isinstance(pair, scans.Pair):
                plan_body = functools.partial(_plan_body, context, self._in_scan(pair, choice))
                program = scans.checkpoint(program, context, pair, plan_body)
            else:
                plan = functools.partial(_planned, context, self._in_map(pair, choice))
                program = maps.checkpoint(program, context, pair, plan)
        return program

    def _in_map(self, pair: maps.Pair, choice: LoopChoice) -> Request:
        """Return the request for a `shard_map`. A budget is at most what the search expected."""
        room_bytes = choice.budget_bytes
        if room_bytes is not None:
            room_bytes = max(min(room_bytes, pair.sizes.refilled_bytes), 1)
        return replace(self.request, saved=None, budget=room_bytes)

    def _in_scan(self, pair: scans.Pair, choice: LoopChoice) -> Request:
        """Return the request with which the body of a checkpointed scan is planned.

        Under a budget, the body gets what the scan's checkpoints and stored values leave of it.
        """
        request = replace(self.request, saved=None, budget=None)
        if choice.budget_bytes is not None:
            held_bytes = pair.sizes.iterations * (pair.sizes.carry_bytes + pair.sizes.stored_bytes)
            return replace(request, budget=max(choice.budget_bytes - held_bytes, 1))
        if request.max_overhead is not None:
            return replace(request, max_overhead=0.0)
        is_auto = request.mode is Mode.AUTO
        return replace(request, max_overhead=_OVERHEAD_IN_A_SCAN if is_auto else None)

    def _plan_inside(self, op: Op, request: Request) -> Op:
        op, own = with_its_forward_pass(op, self.program)
        planned = [_plan_body(self.context, request, body, operands_of(op)) for body in own]
        bodies, costs = zip(*planned, strict=True)
        return replace(with_bodies(op, bodies), cost=cost_of_caller(op, costs))


def _plan_body(
    context: CompileContext, request: Request, body: Program, origins: Sequence[int]
) -> tuple[Program, Cost]:
    inner = ProgramBackend(body, context.inside(body, origins), request)
    decision = decide(inner, request, FOR_AN_INNER_STEP)
    timeline = decision.devices[0].timeline
    return decision.program(), Cost(timeline.seconds, timeline.peak_bytes)


def _planned(context: CompileContext, request: Request, body: Program) -> Program:
    return _plan_body(context, request, body, ())[0]
