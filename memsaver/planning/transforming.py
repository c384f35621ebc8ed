"""Chooses a step's transformations: checkpointed loops, splits, and requests for inner steps."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from memsaver.core.loops import LoopChoice
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import simulate
from memsaver.machine.step import Step
from memsaver.planning.backend import Transformations
from memsaver.planning.request import Request
from memsaver.search import loop_spacing
from memsaver.search.choose import Mode
from memsaver.search.split import Split
from memsaver.search.splitting import choose_split

Limits = Mapping[str, int]
"""The simulated peak to aim at on each device. 0 asks for the lowest. Empty without a budget."""

# The share of the limit that loops get when checkpointing them is not enough, so that the rest of
# the step has to be recomputed too.
_SHARE_FOR_LOOPS = 0.25


def choose_transformations(
    steps: Sequence[Step], request: Request, limits: Limits
) -> Transformations:
    loops = _choose_loops(steps, request, limits)
    return Transformations(
        loops=loops,
        inner_steps=requests_for_inner_steps(steps, request, limits),
        splits=_choose_splits(steps, request, limits, loops),
    )


def requests_for_inner_steps(
    steps: Sequence[Step], request: Request, limits: Limits
) -> tuple[tuple[str, Request], ...]:
    """Return the name of each inner step, and the request with which to plan it.

    An inner step is a whole forward and backward pass that one node calls, such as a loop body that
    takes its own gradient. Its budget is the device's limit minus what the outer step holds
    meanwhile, or `None` with no limits. `Mode.BLOCKS` gets no requests.
    """
    if request.mode is Mode.BLOCKS:
        return ()
    if request.mode is Mode.CHOSEN:  # the user's checkpoints were looked up in the outer step
        request = Request(split=False)
    found = []
    for step in steps:
        for node in step.inner_steps:
            room_bytes = None
            if limits:
                held_bytes = int(step.plain_timeline().held_bytes[node])
                around_bytes = held_bytes - step.graph.nodes[node].scratch_bytes
                room_bytes = max(limits[step.device] - around_bytes, 1)
            own = replace(request, budget=room_bytes, max_shapes=None)
            found.append((str(step.names[node]), own))
    return tuple(found)


def _choose_splits(
    steps: Sequence[Step], request: Request, limits: Limits, loops: LoopChoice | None
) -> tuple[Split | None, ...]:
    """Choose each device's split, on its graph with the loops checkpointed as `loops` says.

    Checkpointing changes only sizes and times there, so nodes and values keep their numbers.
    """
    sizes = [loop.sizes for step in steps for loop in step.loops]
    layouts = iter(loop_spacing.lay_out(sizes, loops) if loops else ())
    found: list[Split | None] = []
    for step in steps:
        own = list(itertools.islice(layouts, len(step.loops)))
        if not (request.may_split and step.splittable):
            found.append(None)
            continue
        graph, splittable, most_overhead = step.graph, step.splittable(), request.max_overhead
        if any(own):
            graph = loop_spacing.checkpointed(graph, step.loops, iter(own))
            splittable = replace(
                splittable, graph=loop_spacing.checkpointed(splittable.graph, step.loops, iter(own))
            )
            if most_overhead is not None:
                most_overhead = max((1 + most_overhead) * step.graph.seconds / graph.seconds - 1, 0)
        limit_bytes = max(limits[step.device], 1) if limits else None
        found.append(choose_split(graph, splittable, request.mode, limit_bytes, most_overhead))
    return tuple(found) if any(found) else ()


def _choose_loops(steps: Sequence[Step], request: Request, limits: Limits) -> LoopChoice | None:
    sizes = [loop.sizes for step in steps for loop in step.loops]
    if not sizes:
        return None
    step = max((s for s in steps if s.loops), key=lambda s: s.plain_timeline().peak_bytes)
    seconds = sum(step.graph.nodes[loop.forward].seconds for loop in step.loops)
    is_too_slow = (
        request.max_overhead is not None and seconds > request.max_overhead * step.graph.seconds
    )
    if request.mode in (Mode.BLOCKS, Mode.SPEED) or is_too_slow:
        choice = LoopChoice(None, only_marked=True)
    elif not limits:
        choice = LoopChoice(None, only_marked=False)
    else:
        choice = _fastest_within(steps, limits)
    return choice if any(loop_spacing.lay_out(sizes, choice)) else None


def _fastest_within(steps: Sequence[Step], limits: Limits) -> LoopChoice:
    sizes = [loop.sizes for step in steps for loop in step.loops]
    for choice in loop_spacing.ladder(sizes) if any(limits.values()) else ():
        layouts = iter(loop_spacing.lay_out(sizes, choice))
        graphs = {
            step.device: loop_spacing.checkpointed(step.graph, step.loops, layouts)
            for step in steps
            if step.loops
        }
        if all(simulate(g, low_peak_order(g)).peak_bytes <= limits[d] for d, g in graphs.items()):
            return choice
    return LoopChoice(int(_SHARE_FOR_LOOPS * max(limits.values())), only_marked=False)
