"""Applying a schedule: repeating the recomputed ops, in stages with barriers between them."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from memsaver.core.coarsen import small_bytes
from memsaver.jax.blocking import one_at_a_time
from memsaver.jax.extract import Extracted
from memsaver.jax.fusion import is_regrouping
from memsaver.jax.program import Op, Program, as_barrier
from memsaver.planning import DeviceSchedule
from memsaver.xla.stages import find_stages


def enforce(extracted: Extracted, planned: DeviceSchedule) -> Program:
    """Return the program, rewritten so that XLA follows the schedule."""
    if (schedule := planned.schedule) is None:
        return extracted.program
    graph = extracted.step.graph
    starts = find_stages(graph, schedule, planned.timeline, planned.limit_bytes)
    writer = _Writer(extracted, small_bytes(graph, planned.timeline.peak_bytes))
    stages = [
        writer.stage(extracted.ops[node - 1] for node in schedule[start:end] if node)
        for start, end in itertools.pairwise([0, *starts, len(schedule)])
    ]
    ending: list[Op] = []
    results = [writer.read(value, ending, {}) for value in extracted.program.results]
    stages[-1] += ending
    program = writer.with_barriers([stage for stage in stages if stage], results).pruned()
    return program if extracted.context.target.is_gpu else one_at_a_time(program)


class _Writer:
    """Writes the scheduled program. Each run of an op, and each barrier, makes new values."""

    def __init__(self, extracted: Extracted, small: int) -> None:
        self.extracted, self.program, self.small = extracted, extracted.program, small
        self.original = list(range(len(self.program.types)))  # maps a value to the one it copies
        self.latest: dict[int, int] = {}

    def stage(self, ops: Iterable[Op]) -> list[Op]:
        stage: list[Op] = []
        made: dict[tuple, int] = {}
        for op in ops:
            if is_regrouping(self.program, op):
                continue
            inputs = tuple(self.read(value, stage, made) for value in op.inputs)
            stage.append(replace(op, inputs=inputs, outputs=tuple(map(self._new, op.outputs))))
            self.latest.update(zip(op.outputs, stage[-1].outputs, strict=True))
        return stage

    def read(self, value: int, stage: list[Op], made: dict[tuple, int]) -> int:
        """Return the latest copy of a value.

        Fused ops and views are not scheduled, so they are added to each stage that reads them.
        """
        fusion, op = self.extracted.fusion, self.program.producer.get(value)
        behind = [op] if op and is_regrouping(self.program, op) else fusion.ops_behind([value])
        for op in behind:
            inputs = tuple(
                self.latest[v]
                if self.program.producer.get(v) in behind
                else self.read(v, stage, made)
                for v in op.inputs
            )
            if (op, inputs) not in made:
                made[op, inputs] = self._new(op.outputs[0])
                stage.append(replace(op, inputs=inputs, outputs=(made[op, inputs],)))
            self.latest[op.outputs[0]] = made[op, inputs]
        return self.latest.get(value, value)

    def with_barriers(self, stages: list[list[Op]], results: list[int]) -> Program:
        """Join the stages into one program, with an optimization barrier before each.

        A value passes the barrier after the stage that makes it, so that it is made in time, and
        the barrier before each stage that reads it, so that its readers wait.
        """
        last_stage = {v: at for at, stage in enumerate(stages) for op in stage for v in op.inputs}
        last_stage |= dict.fromkeys(results, len(stages))
        ops: list[Op] = []
        passed: dict[int, int] = {}
        passing: set[int] = set()
        for at, stage in enumerate(stages):
            if at:
                alive = [value for value in sorted(passing) if last_stage[value] >= at]
                passing = set(alive[-1:])  # ties this barrier to the one before
                passing.update(v for v in self._heavy(stages[at - 1]) if last_stage.get(v, 0) >= at)
                passing |= self._awaited(stage, passing)
            if values := sorted(passing):
                inputs = [passed.get(value, value) for value in values]
                passed.update((value, self._new(value)) for value in values)
                ops.append(as_barrier(stage[0], inputs, (passed[value] for value in values)))
            ops += [replace(op, inputs=tuple(passed.get(v, v) for v in op.inputs)) for op in stage]
        return replace(
            self.program,
            ops=ops,
            types=[self.program.types[value] for value in self.original],
            results=tuple(passed.get(value, value) for value in results),
        )

    def _heavy(self, stage: list[Op]) -> Iterable[int]:
        """Return the stage's arrays that must be computed before the next stage starts.

        They are the outputs of each op that reads or makes a large value, and whatever the stage
        computes from those. If XLA delayed one, a large value could stay alive.
        """
        found: set[int] = set()
        for op in stage:
            if not found.isdisjoint(op.inputs) or any(map(self._is_large, op.inputs + op.outputs)):
                found.update(op.outputs)
        return filter(self._may_pass, found)

    def _awaited(self, stage: list[Op], passing: set[int]) -> set[int]:
        """Return the values that must pass the barrier before a stage, to hold its ops back.

        These are `passing`, the stage's large inputs, and one small input for each large op that
        depends on none of those. Without that small input, a random draw would run at the very
        start, and XLA would merge a recomputed op with its original.
        """
        made = {value for op in stage for value in op.outputs}
        given = {v for op in stage for v in op.inputs if v not in made and self._may_pass(v)}
        found = passing | set(filter(self._is_large, given))
        source = {value: value for value in given}  # for each value, an input that it depends on
        for op in stage:
            if sources := [source[value] for value in op.inputs if value in source]:
                best = min(sources, key=lambda v: (v not in found, v in self.program.constants))
                source.update(dict.fromkeys(op.outputs, best))
                if any(map(self._is_stored_and_large, op.outputs)):
                    found.add(best)
        return found

    def _new(self, value: int) -> int:
        self.original.append(self.original[value])
        return len(self.original) - 1

    def _may_pass(self, value: int) -> bool:
        return self.program.is_array(self.original[value])

    def _is_large(self, value: int) -> bool:
        return self.extracted.bytes(self.original[value]) > self.small

    def _is_stored_and_large(self, value: int) -> bool:
        return self._is_large(value) and self.original[value] not in self.extracted.fusion.inside
