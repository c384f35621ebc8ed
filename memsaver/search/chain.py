"""The exact dynamic program for a chain (Griewank and Walther 2000; Gruslys et al. 2016).

Forward node `i` reads forward node `i - 1`. Backward node `i` reads forward node `i` and
backward node `i + 1`. The result is the fastest schedule in which a checkpoint, once taken, is
held until its own backward node has run.
"""

import math

import numpy as np

from memsaver.core.graph import Graph, Schedule
from memsaver.search.compiling import cached
from memsaver.search.goal import Goal

_MOST_WORK = 2e9  # the most inner-loop steps to fill the table with, which take a few seconds
_MOST_ENTRIES = 3e7  # the largest table to allocate
_MOST_LEVELS = 500  # the budget is divided into at most this many units; sizes are rounded up


def solve_chain(graph: Graph, goal: Goal, start: Schedule) -> Schedule:
    """Return the fastest schedule of a chain within the goal's budget.

    Returns `start` if there is no budget, the graph is not a chain or is too large, or nothing
    fits.
    """
    length = len(graph.nodes) // 2
    if goal.budget_bytes is None or not is_chain(graph):
        return start
    sizes = np.array(graph.output_bytes, np.int64)
    unit = max(int(np.gcd.reduce(sizes)), math.ceil(goal.budget_bytes / _MOST_LEVELS))
    levels, sizes = goal.budget_bytes // unit, -(-sizes // unit)
    forward, backward = sizes[:length], np.append(sizes[length:][::-1], 0)
    seconds = np.array([node.seconds for node in graph.nodes[:length]], np.float64)
    # On a uniform chain all segments of one length have the same answer, so one row is enough.
    is_uniform = np.ptp(sizes) == 0 and np.ptp(seconds) == 0
    rows = 1 if is_uniform else length
    entries = rows * (length + 1) * (levels + 1)
    if entries > _MOST_ENTRIES or entries * length / (2 if is_uniform else 6) > _MOST_WORK:
        return start
    if is_uniform:
        backward[-1] = backward[0]
    first_kept = _fill_table(forward, backward, seconds, rows, levels)
    if not first_kept[0, length, levels]:
        return start

    schedule: list[int] = []
    pending: list[tuple[int, int, int] | int] = [(0, length, levels)]
    while pending:
        task = pending.pop()
        if isinstance(task, int):
            schedule.append(2 * length - 1 - task)
            continue
        first, count, room = task
        if count:
            steps = int(first_kept[first % rows, count, room])
            kept = first + steps - 1
            schedule += range(first, kept + 1)
            rest = (kept + 1, count - steps, room - int(forward[kept]))
            pending += [(first, steps - 1, room), kept, rest]
    return tuple(schedule)


def is_chain(graph: Graph) -> bool:
    count = len(graph.nodes)
    if count % 2 or not count or graph.fixed_count:
        return False
    for index, node in enumerate(graph.nodes):
        expected = {index - 1, count - 1 - index} if 2 * index >= count else {index - 1} - {-1}
        if (
            set(graph.predecessors[index]) != expected
            or len(node.outputs) != 1
            or (node.after or node.scratch_bytes or node.blocks)
            or (node.kept_because and 2 * index < count)
        ):
            return False
    return True


@cached()
def _fill_table(
    forward: np.ndarray, backward: np.ndarray, seconds: np.ndarray, rows: int, levels: int
) -> np.ndarray:
    """Return the table of how many forward nodes to run up to a segment's first checkpoint.

    It is indexed by the segment's first node, its length and the memory available, and holds 0
    where nothing fits. That memory has to hold the gradient that enters the segment, but not the
    segment's input.
    """
    length = len(forward)
    cost = np.full((rows, length + 1, levels + 1), np.inf)
    cost[:, 0, :] = 0
    first_kept = np.zeros(cost.shape, np.int32)
    for count in range(1, length + 1):
        for first in range(min(rows, length - count + 1)):
            best, choice = cost[first, count], first_kept[first, count]
            spent, widest = 0.0, 0
            for steps in range(1, count + 1):
                kept = first + steps - 1
                spent += seconds[kept]
                pair = forward[kept] + (forward[kept - 1] if steps > 1 else 0)
                widest = max(widest, pair + backward[first + count])
                need = max(widest, forward[kept] + backward[kept] + backward[kept + 1])
                after, before = cost[(kept + 1) % rows, count - steps], cost[first, steps - 1]
                for room in range(need, levels + 1):
                    total = spent + after[room - forward[kept]] + before[room]
                    if total < best[room]:
                        best[room], choice[room] = total, steps
    return first_kept
