"""Classic gradient checkpointing: keeps the chosen checkpoints, and recomputes between them."""

from collections.abc import Callable

from memsaver.core.graph import Graph, Node, Schedule


def recompute_between(graph: Graph, drops: Callable[[Node], bool]) -> Schedule:
    """Return a schedule that recomputes each forward node for which `drops` is true.

    A node is recomputed when the backward pass first needs it. The nodes inside `checkpointed`
    blocks are recomputed too. A nested block's activations are dropped once more after the outer
    block has been recomputed.
    """
    level = _levels(graph)
    dropped = [
        not (node.kept_because or node.backward) and bool(level[value] or drops(node))
        for value, node in enumerate(graph.nodes[producer] for producer in graph.producer)
    ]
    schedule: list[int] = []
    restored: set[int] = set()
    for index in graph.plain:
        if graph.nodes[index].backward and index >= graph.fixed_count:
            for value in graph.nodes[index].inputs:
                copies = _lacking(
                    graph, value, lambda v: dropped[v] and graph.producer[v] not in restored
                )
                schedule += copies
                restored.update(n for n, v in copies.items() if len(level[v]) <= len(level[value]))
        schedule.append(index)
    return tuple(schedule)


def block_inputs(graph: Graph) -> set[int]:
    """Return the nodes whose outputs enter an outermost `checkpointed` block."""
    return {
        producer
        for node in graph.nodes
        for producer in (graph.producer[value] for value in node.inputs)
        if node.blocks and graph.nodes[producer].blocks[:1] != node.blocks[:1]
    }


def _levels(graph: Graph) -> list[tuple[int, ...]]:
    """Return for each value the blocks that it stays inside, outermost first.

    A block's results leave it, and so belong to the block around it.
    """
    level = [graph.nodes[producer].blocks for producer in graph.producer]
    for node in graph.nodes:
        if not node.backward:
            for value in node.inputs:
                while level[value] != node.blocks[: len(level[value])]:
                    level[value] = level[value][:-1]
    return level


def _lacking(graph: Graph, wanted: int, is_missing: Callable[[int], bool]) -> dict[int, int]:
    """Return the nodes to run, in order, to compute `wanted` and the missing values it needs.

    Each node is mapped to the value that it is run for.
    """
    order: dict[int, int] = {}
    pending = [wanted] if is_missing(wanted) else []
    while pending:
        node = graph.producer[pending[-1]]
        inputs = graph.nodes[node].inputs
        if needed := [v for v in inputs if graph.producer[v] not in order and is_missing(v)]:
            pending += sorted(needed, key=graph.producer.__getitem__, reverse=True)
        else:
            order.setdefault(node, pending.pop())
    return order
