"""Simulates how much memory a schedule holds at each of its positions.

A buffer lives from the position that writes it to the last one that reads it or a view of it. A
node holds its inputs, its outputs and its scratch together, minus one input if it runs in place.
"""

from dataclasses import dataclass

import numpy as np

from memsaver.core.graph import Graph, Schedule


@dataclass(slots=True)
class Lifetime:
    """One allocation, and the first and last position that hold it."""

    value: int
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    """The result of simulating a schedule. `held_bytes` has an entry for each position."""

    held_bytes: np.ndarray
    seconds: float
    lifetimes: list[Lifetime]
    overwritten: dict[int, int]  # for each position that runs in place, the value it overwrites

    @property
    def peak_bytes(self) -> int:
        return int(self.held_bytes.max(initial=0))

    @property
    def peak_position(self) -> int:
        return int(self.held_bytes.argmax())

    def alive_at(self, position: int) -> list[Lifetime]:
        return [life for life in self.lifetimes if life.first <= position <= life.last]


def simulate(graph: Graph, schedule: Schedule) -> Timeline:
    """Return the bytes held at each position of a schedule, and its estimated total time.

    Raises `ValueError` if the schedule is not valid.
    """
    if schedule not in graph.timelines:
        graph.timelines[schedule] = _replay(graph, schedule)
    return graph.timelines[schedule]


def _replay(graph: Graph, schedule: Schedule) -> Timeline:
    _check(graph, schedule)
    nodes, values = graph.nodes, graph.values
    current: list[Lifetime | None] = [None] * len(values)
    lifetimes: list[Lifetime] = []
    overwritable: list[tuple[int, Lifetime]] = []
    for position, index in enumerate(schedule):
        node = nodes[index]
        for value in node.inputs:
            if life := current[value]:
                life.last = position
                if value in node.overwrites:
                    overwritable.append((position, life))
        for value in node.outputs:
            if (viewed := values[value].view_of) is not None:
                current[value] = current[viewed]
            elif values[value].bytes:
                current[value] = life = Lifetime(value, position, position)
                lifetimes.append(life)
    for value in graph.results:
        if life := current[value]:
            life.last = len(schedule)

    change = [0] * (len(schedule) + 2)
    for life in lifetimes:
        change[life.first] += values[life.value].bytes
        change[life.last + 1] -= values[life.value].bytes
    held_bytes = np.cumsum(change[:-2], dtype=np.int64)
    held_bytes += np.array([nodes[index].scratch_bytes for index in schedule], np.int64)
    reused = {position: life.value for position, life in overwritable if life.last == position}
    for position, value in reused.items():
        held_bytes[position] -= values[value].bytes
    _add_copies_of_written(graph, schedule, held_bytes)
    return Timeline(held_bytes, sum(nodes[index].seconds for index in schedule), lifetimes, reused)


def _add_copies_of_written(graph: Graph, schedule: Schedule, held_bytes: np.ndarray) -> None:
    """Add to `held_bytes` a copy of each variable, from its write to the old value's last read."""
    if not graph.borrowed:
        return
    last_run = {node: position for position, node in enumerate(schedule)}
    returned = {graph.buffer[value] for value in graph.results}
    for borrowed in graph.borrowed:
        if borrowed.written_by is not None:
            last = max((last_run[node] for node in graph.readers_of(borrowed)), default=-1)
            last = last if returned.isdisjoint(borrowed.values) else len(schedule)
            held_bytes[last_run[borrowed.written_by] : last + 1] += borrowed.bytes


def lower_bound_bytes(graph: Graph) -> int:
    """Return a peak that no schedule can beat: what the largest op or the results need."""

    def held(values: tuple[int, ...]) -> int:
        return sum(graph.values[owner].bytes for owner in {graph.buffer[v] for v in values})

    largest_op = max(
        (
            held(node.inputs + node.outputs) + node.scratch_bytes - held(node.overwrites[:1])
            for node in graph.nodes
        ),
        default=0,
    )
    return max(largest_op, held(graph.results))


def _check(graph: Graph, schedule: Schedule) -> None:
    if set(schedule) != set(range(len(graph.nodes))):
        raise ValueError("the schedule does not run exactly the nodes of the graph")
    if schedule[: graph.fixed_count] != graph.plain[: graph.fixed_count]:
        raise ValueError("the schedule changes the fixed start of the graph")
    done = [False] * len(graph.nodes)
    for index in schedule:
        if done[index]:
            if reason := graph.nodes[index].kept_because:
                raise ValueError(f"the schedule repeats node {index}, which {reason.value}")
        elif not all(done[before] for before in graph.predecessors[index]):
            raise ValueError(f"the schedule runs node {index} before one that it depends on")
        done[index] = True
