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
from memsaver.machine.step import Step
from memsaver.planning import UNCHANGED, DeviceSchedule, Transformations, plan_and_apply
from memsaver.planning.request import Request
from memsaver.search import loop_spacing
from memsaver.search.choose import Mode
from memsaver.search.splitting import loops_of

# The `max_overhead` that "auto" allows inside the body of a checkpointed scan. It is small because
# replaying the scan has already used the extra third of the time that "auto" may spend.
_OVERHEAD_IN_A_SCAN = 0.08


class ProgramBackend:
    """Lets the planner extract, check and rewrite one `Program`.

    `compiled_peak` compiles a program and returns XLA's peak for it, and `runs_on` lists the JAX
    devices that it will run on. After `apply`, `planned` is the program to run.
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
        self._runs_on = runs_on
        self.planned, self.cost = program, Cost(0.0)
        self._compiled_peak = compiled_peak
        self.reuses_what_it_checks = context.is_whole
        self._pairs = scans.find_pairs(program, context)
        self._original = self._latest = self._with_candidates(extract(program, context))
        self._versions = {UNCHANGED: self._original}
        self._enforced: dict[tuple, Program] = {}

    def extract(self, transformations: Transformations) -> Sequence[Step]:
        if transformations not in self._versions:
            self._versions[transformations] = self._transformed(transformations)
        self._latest = self._versions[transformations]
        return [self._latest.step]

    def check(self, planned: Sequence[DeviceSchedule]) -> int | None:
        return self._compiled_peak(self._enforce(*planned)) if self._compiled_peak else None

    def apply(self, planned: Sequence[DeviceSchedule]) -> None:
        self.planned = self._enforce(*planned)
        self.cost = Cost(planned[0].timeline.seconds, planned[0].timeline.peak_bytes)

    def free_bytes(self, device: str) -> int:
        return devices.free_bytes(self._runs_on)

    def _enforce(self, planned: DeviceSchedule) -> Program:
        """Return the latest program, rewritten to follow the schedule.

        The result is cached, so `check` and `apply` get the same object and it is compiled once.
        """
        key = (self._latest.program, planned.schedule, planned.limit_bytes)
        if key not in self._enforced:
            self._enforced[key] = enforce(self._latest, planned)
        return self._enforced[key]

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

    def _transformed(self, transformations: Transformations) -> Extracted:
        program, original = self.program, self._original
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

    def _in_scan(self, pair: scans.Pair, choice: LoopChoice) -> Request:
        """Return the request with which the body of a checkpointed scan is planned."""
        request = replace(self.request, saved=None, budget=None, may_miss_budget=True)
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
        plan_and_apply(inner, request, quietly=True)
        return inner.planned, inner.cost
