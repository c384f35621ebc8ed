"""Reorders a schedule so that DDP can reduce gradients while the rest is still computed.

The search has no reason to, since these orders take the same memory and time.
"""

import torch

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import simulate
from memsaver.torch.program import Program

_NOISE = 1.01  # of a peak, which a few small tensors may add


def for_overlap(program: Program, graph: Graph, schedule: Schedule) -> Schedule:
    if not any(op.kind == "pause" for op in program.ops):
        return schedule
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        schedule = _pausing_early(program, graph, schedule)
    return _handing_out_early(program, graph, schedule)


def _pausing_early(program: Program, graph: Graph, schedule: Schedule) -> Schedule:
    """Leave for `backward()` all that the outputs do not need, unless that raises the peak."""
    pause = schedule.index(1 + [op.kind for op in program.ops].index("pause"))
    early, needed = {0, pause}, set(graph.nodes[schedule[pause]].inputs)
    for at in reversed(range(pause)):
        node = graph.nodes[schedule[at]]
        if not needed.isdisjoint(node.outputs):
            early.add(at)
            needed = needed.difference(node.outputs).union(node.inputs)
    found = tuple(
        schedule[at] for at in sorted(range(len(schedule)), key=lambda at: at not in early)
    )
    is_as_low = simulate(graph, found).peak_bytes <= _NOISE * simulate(graph, schedule).peak_bytes
    return found if is_as_low else schedule


def _handing_out_early(program: Program, graph: Graph, schedule: Schedule) -> Schedule:
    """Hand each gradient out once it is complete."""
    in_place, pause, last_use = simulate(graph, schedule).overwritten, None, dict[int, int]()
    places = []
    for at, index in enumerate(schedule):
        node, kind, place = graph.nodes[index], index and program.ops[index - 1].kind, at
        if kind == "hand_out" and pause is not None and at in in_place:
            place = max(pause, last_use[graph.buffer[node.inputs[0]]])
        pause = at if kind == "pause" else pause
        last_use.update((graph.buffer[value], at) for value in (*node.inputs, *node.outputs))
        places.append((place, at))
    return tuple(schedule[at] for _, at in sorted(places))
