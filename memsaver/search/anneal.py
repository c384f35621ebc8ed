"""Searches by simulated annealing for which ops to recompute, and for the order of ops.

The search minimizes `seconds + price * log(peak)`. The price of memory starts low, so the first
rounds take only the cheapest savings, as a greedy planner would. The price then follows the goal:
it rises while the schedule is over its budget or has time to spare, and falls otherwise. In the
last rounds no move may cross the goal's limit. The work is a count of moves, never a time, so a
graph always gets the same plan.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from memsaver.core.graph import Graph, Schedule
from memsaver.core.progress import track
from memsaver.core.simulator import lower_bound_bytes, simulate
from memsaver.search import slots
from memsaver.search.goal import Goal
from memsaver.search.moves import run_moves

# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

_ROUNDS = 160  # the price, the temperature and the softness change between rounds
_FREE_SHARE = 0.8  # in this first share of the rounds, moves may cross the goal's limit
# The moves that one search tries for each node, and the bounds on their total.
_MOVES_PER_NODE, _FEWEST_MOVES, _MOST_MOVES = 600, 300_000, 1_200_000
# Moves are slow on a graph with more nodes than this, so it gets fewer for each node.
_HUGE_NODES, _MOVES_PER_NODE_OF_A_HUGE_GRAPH = 40_000, 16
_TEMPERATURES = 0.6, 0.01  # in the first and the last round, in units of a node's mean time
_SOFTNESS = 0.04, 0.008  # of the soft peak (slots.py), first and last, as shares of the peak
_MOVES_TO_RESPOND = 3  # moves for each node that the peak takes to follow a new price
_FIRST_PRICE = 0.02  # the first round's price, as a share of the plain time
_LONGEST_CHAIN = 48  # the most nodes that one move recomputes
# The softness and the chain length for the extra searches of `squeeze`. Near the lowest peak, many
# positions hold about as much as the peak, and dropping one more checkpoint takes a long chain of
# recomputation.
_WIDE_SOFTNESS, _WIDE_CHAIN = ((0.1, 0.02), (0.2, 0.02), (0.1, 0.02)), 120
_FEWEST_NODES_TO_SQUEEZE = 100  # one search is enough for a smaller graph
# `settle` takes a graph of this many nodes for deep. It searches again if less than this share
# of the extra time allowed is used.
_FEWEST_NODES_TO_SETTLE, _SPENT_SHARE = 500, 0.8
_NEAR_THE_BOUND = 1.01  # within this factor of the lower bound, a search could save 1% at most


def settle(graph: Graph, goal: Goal, start: Schedule) -> Schedule:
    """Return the result of `anneal`, run again if the first run leaves much of the time unused.

    On a deep graph the search can cool down before it has used the extra time that `goal` allows.
    On a shallower one it is stuck, so a wide run gets twice the time, and a last one comes back
    from there. A small or a huge graph gets one run.

    If `start` recomputes nothing and is near the lower bound, there is no search.
    """
    is_lowest = simulate(graph, start).peak_bytes <= _NEAR_THE_BOUND * lower_bound_bytes(graph)
    if is_lowest and len(start) == len(graph.nodes):  # as when one loop makes up the whole peak
        return start
    best = anneal(graph, goal, start)
    if not _FEWEST_NODES_TO_SQUEEZE <= len(graph.nodes) <= _HUGE_NODES:
        return best
    if simulate(graph, best).seconds - graph.seconds >= _SPENT_SHARE * goal.most_extra_seconds:
        return best
    if len(graph.nodes) >= _FEWEST_NODES_TO_SETTLE:
        return anneal(graph, goal, best)
    roomy = replace(goal, most_extra_seconds=2 * goal.most_extra_seconds)
    beyond = anneal(graph, roomy, best, softness=_WIDE_SOFTNESS[1], longest_chain=_WIDE_CHAIN)

    def rank(schedule: Schedule) -> tuple[float, ...]:
        timeline = simulate(graph, schedule)
        return goal.rank(timeline.peak_bytes, timeline.seconds - graph.seconds)

    return min(best, anneal(graph, goal, beyond), key=rank)


def squeeze(graph: Graph, goal: Goal, start: Schedule) -> Schedule:
    """Search hard for the lowest peak: run `anneal`, then three wider searches from its result.

    A small or a huge graph gets only the first search.
    """
    best = anneal(graph, goal, start)
    if _FEWEST_NODES_TO_SQUEEZE <= len(graph.nodes) <= _HUGE_NODES:
        for softness in _WIDE_SOFTNESS:
            best = anneal(graph, goal, best, softness=softness, longest_chain=_WIDE_CHAIN)
    return best


def anneal(
    graph: Graph,
    goal: Goal,
    start: Schedule,
    *,
    reorder_only: bool = False,
    rough: bool = False,
    softness: tuple[float, float] = _SOFTNESS,
    longest_chain: int = _LONGEST_CHAIN,
) -> Schedule:
    """Return the best schedule for `goal` that one search from `start` finds.

    A node in a `checkpointed` block stays recomputed if `start` recomputes it. With `reorder_only`,
    every node runs as often as in `start`. With `reorder_only` or `rough`, the search tries an
    eighth as many moves.
    """
    timeline = simulate(graph, start)
    if not timeline.peak_bytes:
        return start
    runs = Counter(start)
    fewest = [min(runs[i], 2) if node.blocks else 1 for i, node in enumerate(graph.nodes)]
    most = [
        1 if node.kept_because else max(slots.MOST_RUNS, runs[i])
        for i, node in enumerate(graph.nodes)
    ]
    if reorder_only:
        fewest = most = [runs[index] for index in graph.plain]
    state = slots.make_slots(graph, most, fewest)
    # Give even a free node a small cost, so that needless recomputations of it are removed.
    mean_seconds = graph.seconds / len(graph.nodes) or 1.0
    least_seconds = 1e-6 * mean_seconds if graph.seconds else mean_seconds
    state.nodes["seconds"][:-1] = np.maximum(state.nodes["seconds"][:-1], least_seconds)
    plain_seconds = float(state.nodes["seconds"].sum())
    chain = np.zeros((3, longest_chain), np.int64)
    moves = _move_count(len(graph.nodes)) // _ROUNDS
    if reorder_only or rough:
        moves //= 8
    lag = _MOVES_TO_RESPOND * len(graph.nodes) / max(moves, 1)  # in rounds

    schedule = best = np.array(start)
    peak, extra = float(timeline.peak_bytes), timeline.seconds - graph.seconds
    best_rank = goal.rank(peak, extra)
    price = _FIRST_PRICE * plain_seconds
    for turn in track(range(_ROUNDS), "searching"):
        progress = turn / (_ROUNDS - 1)
        walls = math.inf, math.inf
        if progress > _FREE_SHARE:
            walls = float(goal.budget_bytes or math.inf), plain_seconds + goal.most_extra_seconds
        state = slots.load(state, schedule, graph.fixed_count, peak * _between(softness, progress))
        temperature = mean_seconds * _between(_TEMPERATURES, progress)
        run_moves(state, chain, moves, temperature, price, *walls)
        schedule = slots.unload(state)
        earlier_peak, peak = peak, float(state.tree[1, slots.PEAK])
        extra = max(float(state.totals[0]["seconds"]) - plain_seconds, 0.0)
        if (rank := goal.rank(peak, extra)) < best_rank:
            best, best_rank = schedule, rank
        # A large graph follows the price slowly, so steer by where its peak is heading.
        trend = min(peak / earlier_peak, 1.0) ** lag if progress <= _FREE_SHARE else 1.0
        price *= _price_factor(goal, peak * trend, extra, landing=progress > _FREE_SHARE)
        price = min(
            max(price, 1e-6 * plain_seconds), goal.most_seconds_for_peak, 1e3 * plain_seconds
        )
    return tuple(best.tolist())


def _move_count(nodes: int) -> int:
    if nodes > _HUGE_NODES:
        return _MOVES_PER_NODE_OF_A_HUGE_GRAPH * nodes
    return min(max(_MOVES_PER_NODE * nodes, _FEWEST_MOVES), _MOST_MOVES)


def _between(ends: tuple[float, float], progress: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** progress


def _price_factor(goal: Goal, peak_bytes: float, extra_seconds: float, landing: bool) -> float:
    """Return the factor by which to change the price of memory for the next round.

    `landing` is true in the last rounds, in which no move may cross the goal's limit.
    """
    if goal.budget_bytes is not None:
        too_large = math.log(max(peak_bytes, 1) / goal.budget_bytes)
    else:
        too_large = 1 - extra_seconds / goal.most_extra_seconds if goal.most_extra_seconds else 0.0
    if landing:  # in the last rounds, first get within the limit, and then push against it
        is_outside = goal.excess(peak_bytes, extra_seconds) > 0
        return 1.25 if is_outside == (goal.budget_bytes is not None) else 0.9
    return math.exp(min(max(too_large, -0.15), 0.15))
