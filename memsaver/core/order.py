"""Finds orders of the nodes that have a low peak without any recomputation."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import simulate


def topological_order(predecessors: Sequence[Iterable[int]]) -> list[int]:
    """Sort nodes topologically, always taking the lowest-numbered node that is ready.

    Nodes on or after a cycle are left out.
    """
    successors: list[list[int]] = [[] for _ in predecessors]
    waiting = [0] * len(predecessors)
    for node, earlier in enumerate(predecessors):
        for before in earlier:
            successors[before].append(node)
            waiting[node] += 1
    ready = [node for node, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for node in successors[order[-1]]:
            waiting[node] -= 1
            if not waiting[node]:
                heapq.heappush(ready, node)
    return order


def low_peak_order(graph: Graph) -> Schedule:
    """Try three orders that recompute nothing, and return the one with the lowest peak.

    They are the plain order, and two heuristic ones that allocate late and free early.
    """
    read = {before for earlier in graph.predecessors for before in earlier}
    sinks = [node for node in graph.plain if node not in read]
    steady = [node for node in graph.plain if node not in read or not _grows(graph, node)]
    need = _subtree_need(graph)
    candidates = [
        _on_demand(graph, steady, lambda node: node),
        _on_demand(graph, sinks, lambda node: graph.output_bytes[node] - need[node]),
        graph.plain,
    ]
    return min(candidates, key=lambda order: simulate(graph, order).peak_bytes)


def breadth_first_order(graph: Graph) -> Schedule:
    """Return the order in which each node runs as soon as its predecessors have."""
    depth: list[int] = []
    for earlier in graph.predecessors:
        depth.append(1 + max((depth[before] for before in earlier), default=0))
    rest = sorted(graph.plain[graph.fixed_count :], key=depth.__getitem__)
    return (*graph.plain[: graph.fixed_count], *rest)


def _grows(graph: Graph, node: int) -> bool:
    """Return whether the node allocates more bytes than it reads, or reads none."""
    read = sum(graph.values[graph.buffer[value]].bytes for value in graph.nodes[node].inputs)
    return read == 0 or graph.output_bytes[node] > read


def _subtree_need(graph: Graph) -> list[int]:
    """Return the memory to compute each node if the graph were a tree (Sethi and Ullman 1970)."""
    need: list[int] = []
    for node, earlier in enumerate(graph.predecessors):
        held = most = 0
        for before in sorted(earlier, key=lambda n: graph.output_bytes[n] - need[n]):
            most = max(most, held + need[before])
            held += graph.output_bytes[before]
        need.append(max(most, held + graph.output_bytes[node]))
    return need


def _on_demand(graph: Graph, wanted: list[int], priority: Callable[[int], Any]) -> Schedule:
    """Return an order that runs the `wanted` nodes in turn, each after its missing predecessors.

    Predecessors with a lower `priority` run first. A node that frees at least as much as it
    allocates runs as soon as it is ready.
    """
    reads = [{graph.buffer[value] for value in node.inputs} for node in graph.nodes]
    readers: list[set[int]] = [set() for _ in graph.values]
    for node, buffers in enumerate(reads):
        for buffer in buffers:
            readers[buffer].add(node)
    successors: list[list[int]] = [[] for _ in graph.nodes]
    for node, earlier in enumerate(graph.predecessors):
        for before in earlier:
            successors[before].append(node)
    waiting = [len(earlier) for earlier in graph.predecessors]
    results = {graph.buffer[value] for value in graph.results}
    order: dict[int, None] = {}

    def frees_memory(node: int) -> bool:
        last_reads = (b for b in reads[node] if len(readers[b]) == 1 and b not in results)
        return sum(graph.values[b].bytes for b in last_reads) >= graph.output_bytes[node]

    def run(node: int) -> list[int]:
        order[node] = None
        affected = successors[node].copy()
        for later in affected:
            waiting[later] -= 1
        for buffer in reads[node]:
            readers[buffer].discard(node)
            if len(readers[buffer]) == 1:
                affected += readers[buffer]
        return affected

    maybe_free = [later for node in range(graph.fixed_count) for later in run(node)]
    for goal in wanted:
        pending = [goal]
        while pending or maybe_free:
            if maybe_free:
                node = maybe_free.pop()
                if node not in order and not waiting[node] and frees_memory(node):
                    maybe_free += reversed(run(node))
            elif pending[-1] in order:
                pending.pop()
            elif waiting[pending[-1]]:
                lacking = [n for n in graph.predecessors[pending[-1]] if n not in order]
                pending += reversed(sorted(lacking, key=priority))
            else:
                maybe_free += reversed(run(pending.pop()))
    return tuple(order)
