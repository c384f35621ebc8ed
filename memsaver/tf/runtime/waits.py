"""Finds the control edges that keep TensorFlow's executor within a schedule's peak.

The executor runs any op that is ready. Call a position *due* when every position before it has
finished. While `m` is due, memory is at most what the schedule holds at `m`, plus what later ops
have allocated early. So each op may start as early as keeps that sum within the limit. It waits
only for the ops before that point on which it does not already depend. Where memory allows, ops
still run in parallel.
"""

from dataclasses import dataclass
from typing import NamedTuple

from memsaver.core.coarsen import small_bytes
from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import Timeline

_MOST_LEAD = 256  # the most large ops that an op may run ahead of; it keeps the work linear


class _Finished(NamedTuple):
    """A set of large ops that have finished, each numbered by its order among the large ops.

    It holds every number below `prefix`, and `prefix + i` for each set bit `i` of `more`.
    """

    prefix: int
    more: int

    def last_missing_before(self, end: int) -> int:
        """Return the highest number below `end` that is not in the set, or -1 if there is none."""
        missing = ~self.more & ((1 << max(end - self.prefix, 0)) - 1)
        return self.prefix + missing.bit_length() - 1 if missing else -1

    def union(self, other: "_Finished") -> "_Finished":
        low, high = (self, other) if self < other else (other, self)
        more = high.more | low.more >> (high.prefix - low.prefix)
        run = (~more & (more + 1)).bit_length() - 1
        return _Finished(high.prefix + run, more >> run)


@dataclass(frozen=True)
class Unorderable:
    """The nodes on which a control edge would prevent a fusion, or might never be signalled."""

    cannot_wait: frozenset[int] = frozenset()  # these must not be given a control input
    cannot_be_awaited: frozenset[int] = frozenset()  # these must not be a control input


def find_waits(
    graph: Graph, schedule: Schedule, timeline: Timeline, limit_bytes: int, unorderable: Unorderable
) -> dict[int, list[int]]:
    """Map each position that must be held back to the earlier positions that it waits for."""
    small = small_bytes(graph, timeline.peak_bytes)
    large_positions: list[int] = []
    room: list[int] = []  # the bytes left under the limit while each large position is due
    finished: list[_Finished] = []  # for each position, what must have finished once it has
    last_run: dict[int, int] = {}
    waits: dict[int, list[int]] = {}
    readers_before = _backward_readers_by_write(graph)
    fused_bytes = 0  # a fused kernel peaks at its first op, but control edges start at its last
    for position, index in enumerate(schedule):
        node = graph.nodes[index]
        sources = [last_run[graph.producer[value]] for value in node.inputs]
        known = _Finished(0, 0)
        for source in sources:
            known = known.union(finished[source])
        needed = graph.output_bytes[index] + node.scratch_bytes + graph.copied_bytes.get(index, 0)
        # Grappler merges a copy with its original unless their inputs or control inputs differ.
        twin = last_run.get(index, -1)
        twin = twin if max(sources, default=-1) < twin else -1
        may_wait = index not in unorderable.cannot_wait and position >= graph.fixed_count
        if twin >= 0 or (may_wait and needed > small):
            due = len(large_positions)
            while (due := known.last_missing_before(due)) >= 0:
                is_too_early = (
                    len(large_positions) - due > _MOST_LEAD or large_positions[due] <= twin
                )
                if is_too_early or room[due] < needed:
                    break
                room[due] -= needed
            while due >= 0:
                waits.setdefault(position, []).append(large_positions[due])
                known = known.union(finished[large_positions[due]])
                due = known.last_missing_before(due)
        if node.fused and node.expensive:
            fused_bytes = max(fused_bytes, int(timeline.held_bytes[position]))
        if index not in unorderable.cannot_be_awaited and graph.touched_bytes[index] > small:
            known = known.union(_Finished(known.prefix, 1 << len(large_positions) - known.prefix))
            large_positions.append(position)
            room.append(limit_bytes - max(int(timeline.held_bytes[position]), fused_bytes))
            fused_bytes = 0
        finished.append(known)
        last_run[index] = position
        for reader in readers_before.get(index, ()) if may_wait else ():
            if reader in last_run and reader not in unorderable.cannot_be_awaited:
                waits.setdefault(position, []).append(last_run[reader])
    return waits


def _backward_readers_by_write(graph: Graph) -> dict[int, list[int]]:
    """Map each variable write to the backward nodes that read the variable's old value.

    If the write ran before one of them, it would copy the variable. It already runs after the
    forward readers.
    """
    found: dict[int, list[int]] = {}
    for borrowed in graph.borrowed:
        if borrowed.written_by is not None:
            readers = (node for node in graph.readers_of(borrowed) if graph.nodes[node].backward)
            found.setdefault(borrowed.written_by, []).extend(readers)
    return found
