"""`backend="inductor"`: compiles the runs of cheap ops between the products of a schedule.

Compiling a whole pass would let Inductor order and fuse ops as it likes, and raise the peak. So a
run is compiled alone, and ends before its inputs and outputs together would pass the planned peak.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from memsaver.core import progress
from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import simulate
from memsaver.torch import private, running
from memsaver.torch.program import Op, Program
from memsaver.torch.rules import compares_floats
from memsaver.torch.running import Instruction, Runnable
from memsaver.torch.templates import Template, kinds
from memsaver.torch.tensor_types import TensorType

_LEAST_BYTES = 2**18  # a run on smaller tensors is not worth compiling
_FUSED = kinds(
    "_to_copy _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data sum mean "
    "amax full native_layer_norm native_layer_norm_backward reshape permute expand slice"
)

_compiled: dict[Hashable, Callable[..., Any]] = {}  # equal runs, as of equal layers, share one


def runnable(program: Program, graph: Graph, schedule: Schedule | None) -> Runnable:
    plain = running.runnable(program, graph, schedule)
    # Two runs of an op may be fused and rounded differently, which a test for equality notices.
    if not program.may_split or any(compares_floats(program, op) for op in program.ops):
        return plain
    held_bytes = simulate(graph, schedule or graph.plain).held_bytes
    instructions, found, at = plain.instructions, list[Instruction](), 0
    while at < len(instructions):
        # Position `at` of `held_bytes` is the instruction before, as the inputs come first.
        run = list(_longest_run(graph, instructions[at:], int(held_bytes.max() - held_bytes[at])))
        work = [each.op for each in run if not each.op.is_view]
        if (
            len(work) > 1
            and max(graph.output_bytes[graph.producer[op.outputs[0]]] for op in work)
            >= _LEAST_BYTES
        ):
            found += _fused(run)
        else:
            found += run or [instructions[at]]
        at += max(len(run), 1)
    return Runnable(program, running.with_frees(found, program))


def _longest_run(
    graph: Graph, instructions: Sequence[Instruction], room_bytes: int
) -> Iterator[Instruction]:
    """Yield the first instructions that fit. Inductor may store all that a reduction reads."""
    made: set[int] = set()
    alive: dict[int, int] = {}
    stored: dict[int, int] = {}
    for each in instructions:
        op, facts = each.op, each.op.template.facts
        is_pointwise = torch.Tag.pointwise in facts.tags and facts.is_aten
        if not each.call or op.written or op.redraws or not (is_pointwise or op.kind in _FUSED):
            return
        if not made.isdisjoint(op.outputs):
            return
        made.update(op.outputs)
        if not (is_pointwise or op.is_view):
            stored |= {v: graph.values[v].bytes for v in op.inputs if v in made}
        alive |= {value: graph.values[value].bytes for value in op.outputs}
        viewed = {graph.buffer[value] for value in alive.keys() - set(each.frees)}
        alive = {
            value: size
            for value, size in alive.items()
            if value not in each.frees or value in viewed
        }
        if sum((alive | stored).values()) > room_bytes:
            return
        yield each


def _fused(run: Sequence[Instruction]) -> list[Instruction]:
    """Return one instruction for the run's work, and then its views that are needed afterwards."""
    escaping = {v for each in run for v in each.op.outputs} - {
        v for each in run for v in each.frees
    }
    views = []
    for each in reversed(run):
        if each.op.is_view and not escaping.isdisjoint(each.op.outputs):
            views.append(each)
            escaping.update(each.op.inputs)
    ops = [each.op for each in run]
    outputs = tuple(v for op in ops if not op.is_view for v in op.outputs if v in escaping)
    made, inputs = set[int](), dict[int, None]()
    for op in ops:
        inputs.update(dict.fromkeys(value for value in op.inputs if value not in made))
        made.update(op.outputs)
    if not made.isdisjoint(inputs) or not inputs:  # it makes a value again that it has read
        return list(run)
    number = {
        value: at for at, value in enumerate((*inputs, *(v for op in ops for v in op.outputs)))
    }
    steps = tuple((op.template, tuple(number[v] for v in op.inputs), op.made_at) for op in ops)
    call = functools.partial(_run, steps, tuple(number[value] for value in outputs))
    return [Instruction(Op(Template(_run), tuple(inputs), outputs), call), *reversed(views)]


def _run(
    steps: tuple, results: tuple[int, ...], inputs: list[torch.Tensor]
) -> Sequence[torch.Tensor]:
    def function(*values: Any) -> list[torch.Tensor]:
        for template, read, made_at in steps:
            found = template([values[at] for at in read])
            found = found if isinstance(found, tuple | list) else (found,)
            values += tuple(found[at] for at in made_at)
        return [values[at] for at in results]

    key = (
        tuple((template.key, read) for template, read, _ in steps),
        results,
        *map(TensorType.of, inputs),
    )
    if key not in _compiled:
        with progress.busy("compiling with Inductor"):
            examples = [each.detach() for each in inputs]
            _compiled[key] = private.compiled_by_inductor(function, examples)
    return _compiled[key](*inputs)
