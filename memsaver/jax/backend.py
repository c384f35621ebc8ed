"""The planner's `Backend` for JAX. It holds one program, for one set of shapes and shardings."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from memsaver.core.loops import LoopCandidate, LoopChoice
from memsaver.jax import devices, scans
from memsaver.jax.bodies import bodies_of, holds_a_step, operands_of, with_bodies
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
from memsaver.search.splitting import loops_of

# The `max_overhead` that "auto" allows inside the body of a checkpointed scan. It is small because
# replaying the scan has already used the extra third of the time that "auto" may spend.
_OVERHEAD_IN_A_SCAN = 0.08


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
        program = with_races_kept(program, context.target.is_gpu)
        self.program, self.context, self.request = program, context, request
        self._compiled_peak, self._runs_on = compiled_peak, runs_on
        self._pairs = scans.find_pairs(program, context)
        self.runs_what_it_compiles = context.is_whole
        self.original = self._with_candidates(extract(program, context))

    @property
    def can_compile(self) -> bool:
        return self._compiled_peak is not None

    def transform(self, transformations: Transformations, *, in_place: bool) -> Extracted:
        program, original = self.program, self.original
        for split in filter(None, transformations.splits):
            assert original.step.splittable
            layout = loops_of(original.step.splittable(), split)
            program = with_loops(original, layout, split.chunkings)
        if choice := transformations.loops:
            layouts = loop_spacing.lay_out([pair.sizes for pair in self._pairs], choice)
            for pair, spacing in zip(self._pairs, layouts, strict=True):
                if spacing:
                    plan_body = functools.partial(self._plan_body, self._in_scan(pair, choice))
                    program = scans.checkpoint(program, self.context, pair, plan_body)
        callers = dict(zip(original.step.names[1:], original.ops, strict=True))
        requests = {callers[name]: request for name, request in transformations.inner_steps}
        ops = [self._plan_inside(op, requests[op]) if op in requests else op for op in program.ops]
        return extract(replace(program, ops=ops), self.context)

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
        planned = [self._plan_body(request, body, operands_of(op)) for body in bodies_of(op)]
        bodies, costs = zip(*planned, strict=True)
        return replace(with_bodies(op, bodies), cost=cost_of_caller(op, costs))

    def _plan_body(
        self, request: Request, body: Program, origins: Sequence[int]
    ) -> tuple[Program, Cost]:
        inner = ProgramBackend(body, self.context.inside(body, origins), request)
        decision = decide(inner, request, FOR_AN_INNER_STEP)
        timeline = decision.devices[0].timeline
        return decision.program(), Cost(timeline.seconds, timeline.peak_bytes)
