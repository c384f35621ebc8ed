"""Runs a scheduled program: a flat list of calls, each of which frees what it was last to need."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import simulate
from memsaver.torch import draws, kernels, private
from memsaver.torch.overlap import for_overlap
from memsaver.torch.program import Op, Program, aten
from memsaver.torch.templates import Template

Call = Callable[[list[Any]], Sequence[Any]]  # from an op's inputs to its outputs
# Half of all instructions are these views, and a method is called much faster than an op.
_METHODS: dict[Any, Callable[[Any, Any], torch.Tensor]] = {
    aten.reshape.default: torch.Tensor.reshape,
    aten.permute.default: torch.Tensor.permute,
}


class Instruction(NamedTuple):
    op: Op
    call: Call | None  # `None` if the op only marks a place
    frees: tuple[int, ...] = ()


@dataclass(frozen=True)
class Runnable:
    program: Program
    instructions: Sequence[Instruction]

    @functools.cached_property
    def pause(self) -> int:
        """The position at which the forward pass ends, or 0 if the program has no such mark."""
        return next((at for at, each in enumerate(self.instructions) if each.op.kind == "pause"), 0)

    @functools.cached_property
    def inputs_read(self) -> list[list[int]]:
        """For each instruction, the inputs whose memory it reads, also through a view."""
        owner, found = {value: value for value in range(self.program.input_count)}, []
        for op, _, _ in self.instructions:
            found.append([owner[value] for value in op.inputs if value in owner])
            if op.is_view and op.inputs[0] in owner:
                owner.update(dict.fromkeys(op.outputs, owner[op.inputs[0]]))
        return found

    def inputs_read_between(self, start: int, end: int) -> set[int]:
        return {value for read in self.inputs_read[start:end] for value in read}

    @functools.cached_property
    def needed_after_pause(self) -> set[int]:
        return self.inputs_read_between(self.pause, len(self.instructions))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        execution = Execution(self, inputs)
        execution.run_to(len(self.instructions))
        return [execution.values[value] for value in self.program.results]


class Execution:
    """One run of a program, which can stop and go on. Call it under `plain_kernels`."""

    def __init__(self, runnable: Runnable, inputs: Sequence[Any]) -> None:
        self.runnable, self.position = runnable, 0
        self.values: list[Any] = [*inputs, *[None] * (len(runnable.program.types) - len(inputs))]

    @private.seen_by_the_profiler(True)
    def run_to(self, end: int) -> None:
        """Run the instructions before this position that have not run yet."""
        values = self.values
        for op, call, frees in self.runnable.instructions[self.position : end]:
            if call:
                try:
                    self._store(op.outputs, call([values[value] for value in op.inputs]))
                except Exception as error:
                    # The traceback ends at the planned call, as the user's code has long returned.
                    line = op.place.library_source or op.place.source
                    if line and not getattr(error, "__notes__", None):
                        error.add_note(f"in {op.kind}, which was called at {line}")
                    raise
            for value in frees:
                values[value] = None
            self.position += 1

    def _store(self, outputs: Sequence[int], tensors: Sequence[Any]) -> None:
        for value, tensor in zip(outputs, tensors, strict=True):
            self.values[value] = tensor


def runnable(program: Program, graph: Graph, schedule: Schedule | None) -> Runnable:
    """`graph` is the program's. An op runs in place exactly where the simulator lets it."""
    schedule = for_overlap(program, graph, schedule or graph.plain)
    in_place = simulate(graph, schedule).overwritten
    call_for = functools.cache(functools.partial(_call, program))
    runs = [(program.ops[node - 1], at in in_place) for at, node in enumerate(schedule) if node]
    return Runnable(
        program, with_frees([Instruction(op, call_for(op, flag)) for op, flag in runs], program)
    )


def with_frees(instructions: Sequence[Instruction], program: Program) -> list[Instruction]:
    needed, found = set(program.results), []
    for each in reversed(instructions):
        op = each.op
        frees = {value for value in (*op.inputs, *op.outputs) if value not in needed}
        found.append(each._replace(frees=tuple(frees)))
        needed.difference_update(op.outputs)
        needed.update(op.inputs)
    return found[::-1]


def _call(program: Program, op: Op, is_in_place: bool) -> Call | None:
    if op.is_modelled_only or op.kind in ("pause", "unpack"):
        return None
    template, written, made_at = op.template, op.written, op.made_at
    if is_in_place and not written:
        template = Template(
            kernels.in_place_variant(template.fn), *template.args, **template.kwargs
        )
    if method := _METHODS.get(template.fn):
        sizes = template.args[1]
        return lambda inputs: (method(inputs[0], sizes),)
    run = template.prepared()
    if op.redraws:
        run = functools.partial(draws.redraw, template, program.types[op.outputs[0]].device)
    copied = written[is_in_place:]

    def call(inputs: list[Any]) -> Sequence[Any]:
        for slot in copied:
            inputs[slot] = None if inputs[slot] is None else inputs[slot].clone()
        found = run(inputs)
        found = found if isinstance(found, tuple | list) else (found,)
        made = [found[at] for at in made_at]
        return [*(inputs[slot] for slot in written), *made] if written else made

    return call
