"""Picks the searches that suit a mode and a budget, and checks the schedules that they return."""

import enum
import functools
import math
from collections import Counter
from dataclasses import replace

from memsaver.core.coarsen import Coarse, coarsen
from memsaver.core.graph import Graph, Reason, Schedule
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import lower_bound_bytes, simulate
from memsaver.search.goal import Goal
from memsaver.search.remembering import remembered
from memsaver.search.segments import block_inputs, recompute_between


class Mode(enum.Enum):
    AUTO = "auto"
    MEMORY = "memory"
    SPEED = "speed"
    CHOSEN = "chosen"  # keep the nodes marked `REQUESTED`, recompute all the others
    BLOCKS = "blocks"  # recompute the `checkpointed` blocks alone


# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

# For each mode, as shares of the plain time: the most extra time, and the most extra time that is
# worth paying to divide the peak by e.
_TIME_LIMITS = {Mode.AUTO: (0.34, 1.0), Mode.MEMORY: (0.85, 4.0)}
_LAST_RESORT = (3.0, 30.0)  # the same two limits, for when the search misses a budget
# A budget below this share of the lowest peak that one search finds is given up on, without the
# five harder searches.
_WITHIN_REACH = 0.8
# Most of the saving comes only when the last layers are recomputed too. So where the forward pass
# is unusually long, "auto" may still recompute this share of it, up to this overhead.
_AUTO_FORWARD_SHARE, _AUTO_MOST_OVERHEAD = 0.77, 0.45


def choose_schedule(
    graph: Graph,
    mode: Mode,
    budget_bytes: int | None = None,
    max_overhead: float | None = None,
    spent_overhead: float = 0.0,
    *,
    rough: bool = False,
) -> Schedule:
    """Return the best schedule found, or the one with the lowest peak if none fits the budget.

    That lowest peak then succeeds as a budget. Only `Mode.AUTO` and `Mode.MEMORY` use the budget
    and the overheads; any other mode fixes what is recomputed, and only the order is searched.
    `spent_overhead` is the overhead that transformations have already added, and it is taken off
    the time allowed. A `rough` search does a fraction of the work. Results are cached.
    """
    if spent_overhead and mode in _TIME_LIMITS:
        if max_overhead is not None:
            max_overhead = max((1 + max_overhead) / (1 + spent_overhead) - 1, 0.0)
        elif budget_bytes is None:
            max_overhead = max((1 + _TIME_LIMITS[mode][0]) / (1 + spent_overhead) - 1, 0.05)
    return remembered(
        graph,
        (mode, budget_bytes, max_overhead, rough),
        lambda: _search(graph, mode, budget_bytes, max_overhead, rough),
    )


def goal_for(
    graph: Graph, mode: Mode, budget_bytes: int | None, max_overhead: float | None
) -> Goal:
    """Return the goal by which "auto" or "memory" ranks schedules.

    With a budget, that is the least time within it, whatever `mode` and `max_overhead` are. Without
    one, it is the lowest peak within `max_overhead`, or else within the mode's own time limit.
    """
    if budget_bytes is not None:
        return Goal(budget_bytes)
    return _in_time(graph, _time_limits(graph, mode), max_overhead)


def _search(
    fine: Graph, mode: Mode, budget_bytes: int | None, max_overhead: float | None, rough: bool
) -> Schedule:
    from memsaver.search import anneal as annealing  # Numba takes half a second to import
    from memsaver.search.chain import is_chain

    anneal = functools.partial(annealing.anneal, rough=rough)
    settle, squeeze = (anneal, anneal) if rough else (annealing.settle, annealing.squeeze)
    coarse = coarsen(fine, simulate(fine, fine.plain).peak_bytes, keep_nodes=is_chain(fine))
    graph = coarse.graph
    if mode not in _TIME_LIMITS:
        drops = {
            Mode.SPEED: lambda node: not node.expensive,
            Mode.CHOSEN: lambda node: True,
            Mode.BLOCKS: lambda node: False,
        }[mode]
        start = recompute_between(graph, drops)
        return coarse.expand(anneal(graph, Goal(), start, reorder_only=True))

    start = recompute_between(graph, lambda node: False)
    if start == graph.plain:
        start = low_peak_order(graph)
        if budget_bytes is not None and simulate(graph, start).peak_bytes <= budget_bytes:
            in_order = coarse.expand(start)
            if simulate(fine, in_order).peak_bytes <= budget_bytes:
                return in_order
    else:
        as_marked = coarse.expand(start)
        if budget_bytes is not None and simulate(fine, as_marked).peak_bytes <= budget_bytes:
            return as_marked
        bound = block_inputs(graph) - {n for n, runs in Counter(start).items() if runs > 1}
        graph = graph.with_nodes(
            {n: replace(graph.nodes[n], kept_because=Reason.REQUESTED) for n in bound}
        )
        coarse = replace(coarse, graph=graph)
    if budget_bytes is None:
        search = squeeze if mode is Mode.MEMORY else settle
        return coarse.expand(search(graph, goal_for(fine, mode, None, max_overhead), start))

    most_seconds = math.inf if max_overhead is None else (1 + max_overhead) * fine.seconds
    if (fitted := _fit(coarse, start, budget_bytes, most_seconds, rough)) is not None:
        return fitted

    def peak_of(schedule: Schedule) -> int:
        return simulate(fine, coarse.expand(schedule)).peak_bytes

    def find_smallest() -> Schedule:
        # Start from the schedule that "memory" finds, so that its peak succeeds as a budget too.
        tight = squeeze(graph, _in_time(fine, _time_limits(fine, Mode.MEMORY), max_overhead), start)
        return min(smallest, tight, anneal(graph, last_resort, tight), key=peak_of)

    last_resort, key = _in_time(fine, _LAST_RESORT, max_overhead), (max_overhead, rough)
    smallest = remembered(fine, (*key, "small"), lambda: anneal(graph, last_resort, start))
    if budget_bytes >= _WITHIN_REACH * peak_of(smallest):
        smallest = remembered(fine, (*key, "smallest"), find_smallest)
    lowest = coarse.expand(smallest)
    if simulate(fine, lowest).peak_bytes > budget_bytes:
        return lowest
    return _fit(coarse, smallest, budget_bytes, simulate(fine, lowest).seconds, rough) or lowest


def _in_time(graph: Graph, limits: tuple[float, float], max_overhead: float | None) -> Goal:
    """Return a goal that asks for the lowest peak in limited time.

    `limits` is a pair as in `_TIME_LIMITS`. A `max_overhead` replaces the first of the two, and may
    raise the second.
    """
    if max_overhead is not None:
        limits = (max_overhead, max(limits[1], 10 * max_overhead))
    seconds = graph.seconds
    return Goal(None, limits[0] * seconds, limits[1] * seconds) if seconds else Goal()


def _time_limits(graph: Graph, mode: Mode) -> tuple[float, float]:
    most, most_for_peak = _TIME_LIMITS[mode]
    if backward_seconds := sum(node.seconds for node in graph.nodes if node.backward):
        forward_share = 1 - backward_seconds / graph.seconds
        most = max(most, min(_AUTO_FORWARD_SHARE * forward_share, _AUTO_MOST_OVERHEAD))
    return most, most_for_peak


def _fit(
    coarse: Coarse, start: Schedule, budget_bytes: int, most_seconds: float, rough: bool
) -> Schedule | None:
    """Return a schedule of the full graph within the budget and the time, or else `None`."""
    from memsaver.search.anneal import anneal
    from memsaver.search.chain import solve_chain

    graph = coarse.graph
    limit_bytes = budget_bytes - coarse.left_out_bytes
    while limit_bytes > 0 and limit_bytes >= lower_bound_bytes(graph):
        goal = Goal(limit_bytes)
        start = anneal(graph, goal, solve_chain(graph, goal, start), rough=rough)
        if simulate(graph, start).peak_bytes > limit_bytes:
            break
        schedule = coarse.expand(start)
        timeline = simulate(coarse.fine, schedule)
        if timeline.peak_bytes <= budget_bytes:
            return schedule if timeline.seconds <= most_seconds else None
        limit_bytes -= 2 * (timeline.peak_bytes - budget_bytes)
    return None
