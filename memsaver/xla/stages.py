"""Divides a schedule into stages, between which optimization barriers make XLA keep the order.

Within a stage XLA orders ops freely. At worst it runs them breadth first, each as soon as its
inputs are ready, and it merges a recomputed op with an earlier run in the same stage. But each
barrier slows the compiler and prevents fusion. So a stage grows until breadth-first order would
exceed the limit or a recomputation would be merged, and is then cut where the least memory is
alive.
"""

import numpy as np

from memsaver.core.coarsen import small_bytes
from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import Timeline

# The share by which a stage may exceed the limit, as fused ops hold less than the simulator counts.
_TOLERANCE = 0.3
_MOST_DEPTH = 512  # the longest chain of large ops in one stage; it keeps the work linear


def find_stages(
    graph: Graph, schedule: Schedule, timeline: Timeline, limit_bytes: int
) -> list[int]:
    """Return the positions in the schedule at which a new stage starts, other than 0."""
    small = small_bytes(graph, timeline.peak_bytes)
    is_large = [graph.touched_bytes[node] > small for node in schedule]
    writers: list[list[int]] = []  # for each position, those that wrote the buffers it reads
    previous: list[int] = []  # for each position, its node's previous run; -1 if none or small
    last_run: dict[int, int] = {}
    for position, node in enumerate(schedule):
        buffers = (graph.buffer[value] for value in graph.nodes[node].inputs)
        writers.append([last_run[graph.producer[buffer]] for buffer in buffers])
        previous.append(last_run.get(node, -1) if graph.output_bytes[node] > small else -1)
        last_run[node] = position
    dying: list[list[tuple[int, int]]] = [[] for _ in range(len(schedule) + 1)]
    change = np.zeros(len(schedule) + 2, np.int64)
    for life in timeline.lifetimes:
        size = graph.values[life.value].bytes
        dying[life.last].append((life.first, size))
        change[life.first + 1] += size
        change[life.last + 1] -= size
    alive_before = change.cumsum()

    def first_misfit(start: int) -> tuple[int, int] | None:
        """Return the first position that cannot join the stage, and the earliest cut that helps.

        The stage begins at `start`. Returns `None` if the rest of the schedule fits in it.
        """
        room = np.full(_MOST_DEPTH + 2, limit_bytes * (1 + _TOLERANCE) - alive_before[start])
        depth: dict[int, int] = {}
        read_until: dict[int, int] = {}
        for position in range(start, len(schedule)):
            node = graph.nodes[schedule[position]]
            at = depth[position] = is_large[position] + max(
                (depth.get(w, 0) for w in writers[position]), default=0
            )
            if previous[position] >= start:
                return position, previous[position] + 1
            if at > _MOST_DEPTH:
                return position, start + 1
            for writer in (position, *writers[position]):
                read_until[writer] = max(read_until.get(writer, 0), at)
            for writer, size in dying[position]:
                room[read_until[writer] + (not node.overwrites or read_until[writer] > at) :] += (
                    size
                )
            room[at:] -= graph.output_bytes[schedule[position]]
            room[at] -= node.scratch_bytes
            if is_large[position] and position > start and room.min() < 0:
                return position, start + 1
        return None

    starts = [0]
    while misfit := first_misfit(starts[-1]):
        position, earliest = misfit
        cuts = [
            s
            for s in range(position, max(earliest, (starts[-1] + position) // 2) - 1, -1)
            if is_large[s]
        ]
        starts.append(min(cuts, key=alive_before.__getitem__, default=position))
    return starts[1:]
