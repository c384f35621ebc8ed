"""The planner's `Backend` for PyTorch, and the reuse of its plan for other sizes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from memsaver.core.graph import Schedule
from memsaver.machine.splittable import Splittable
from memsaver.planning import DeviceSchedule, Plan, Transformations
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Split, loops_of
from memsaver.torch.extract import Extracted, extract, graph_of
from memsaver.torch.norms import with_open_norms
from memsaver.torch.operators import formulas_of
from memsaver.torch.program import Program
from memsaver.torch.rules import rules_of, splittable_of
from memsaver.torch.running import Runnable, runnable
from memsaver.torch.splitting import LoopBuilder, MakeRunnable


class ProgramBackend:
    can_compile = runs_what_it_compiles = False

    def __init__(
        self,
        program: Program,
        device: str,
        make_runnable: MakeRunnable,
        free_bytes: Callable[[str], int],
        state_bytes: int,
    ) -> None:
        """`state_bytes` are the optimizer's, which the program does not show."""
        self._extract = functools.partial(extract, device=device, state_bytes=state_bytes)
        # A compiler would compile an attention again for each range of keys.
        splittable = functools.partial(splittable_of, skips_keys=make_runnable is runnable)
        self.original = self._extract(program, splittable=splittable)
        self.loop_builder = LoopBuilder(device, make_runnable, {})
        self._free_bytes = free_bytes

    def transform(self, transformations: Transformations, *, in_place: bool) -> Extracted:
        (split,), step = transformations.splits, self.original.step
        assert split and step.splittable
        layout = loops_of(step.splittable(), split)
        program = self.loop_builder.with_loops(self.original.program, layout, split.chunkings)
        return self._extract(program)

    def schedule(self, version: Extracted, planned: Sequence[DeviceSchedule]) -> Runnable:
        return self.loop_builder.make_runnable(
            version.program, version.step.graph, planned[0].schedule
        )

    def compiled_peak(self, program: Runnable) -> int | None:
        return None

    def free_bytes(self, device: str) -> int:
        return self._free_bytes(device)


@dataclass(frozen=True)
class Reusable:
    """A plan, with what it takes to apply it to a program of the same structure with no search."""

    plan: Plan
    shapes: Sequence[tuple[int, ...]]  # of each value
    schedule: Schedule | None
    order: Sequence[tuple[int, ...]]  # the outputs of each op that the schedule is for
    loop_builder: LoopBuilder
    split: Split | None
    splittable: Splittable | None

    @classmethod
    def of(cls, plan: Plan, backend: ProgramBackend, planned: DeviceSchedule) -> "Reusable":
        original = backend.original
        assert original.step.splittable
        return cls(
            plan,
            [kind.shape for kind in original.program.types],
            planned.schedule,
            [node.outputs for node in planned.step.graph.nodes[1:]],
            backend.loop_builder,
            planned.split,
            original.step.splittable() if planned.split else None,
        )

    def applied_to(self, program: Program) -> Runnable | None:
        """Return the program under this plan, or `None` if its sizes need other loops."""
        if self.split and self.splittable:
            opened = with_open_norms(program).program
            if len(opened.ops) + 1 != len(self.splittable.graph.nodes):
                return None
            shapes = [kind.shape for kind in opened.types]
            formulas = formulas_of(opened) if self.splittable.formulas else {}
            resized = replace(
                self.splittable, rules=rules_of(opened), shapes=shapes, formulas=formulas
            )
            vars(resized)["elements"] = self.splittable.elements  # so the same tensors are large
            try:
                before, now = loops_of(self.splittable, self.split), loops_of(resized, self.split)
            except ValueError:
                return None
            pairs = list(zip(before.loops, now.loops, self.split.chunkings, strict=True))
            if any(old.axis_splits.keys() != new.axis_splits.keys() for old, new, _ in pairs):
                return None
            sizes = [replace(c, chunk=_resized(old, new, c.chunk)) for old, new, c in pairs]
            if not all(chunking.chunk for chunking in sizes):
                return None
            program = self.loop_builder.with_loops(program, now, sizes)
        if [op.outputs for op in program.ops] != self.order:
            return None
        graph = graph_of(program, self.loop_builder.device)
        return self.loop_builder.make_runnable(program, graph, self.schedule)


def _resized(old: Loop, new: Loop, chunk: int) -> int:
    """Return a chunk size for other sizes, with no larger share of its axis, or no larger tile."""
    if not old.tile_axes:
        return chunk * new.extent // old.extent
    most = old.tile(chunk).grids
    fitting = (
        side
        for side in range(chunk, 0, -1)
        if all(a.size <= b.size for a, b in zip(new.tile(side).grids, most, strict=True))
    )
    return next(fitting, 0)
