"""How much of a plain step's memory a compiler cannot fuse away."""

import numpy as np

from memsaver.core.graph import Graph
from memsaver.core.simulator import simulate


def unfusable_bytes(graph: Graph) -> int:
    """Return the plain step's peak, counting only activations that backward products read.

    XLA computes elementwise ops inside their readers, and may never store their results. A matrix
    product or a convolution reads its operands from memory, so those are stored however XLA fuses.
    """
    nodes = graph.nodes
    read = {
        graph.buffer[value]
        for node in nodes
        if node.expensive and node.backward
        for value in node.inputs
    }
    change = np.zeros(len(nodes) + 2, np.int64)
    for life in simulate(graph, graph.plain).lifetimes:
        if life.value in read and not nodes[graph.producer[life.value]].backward:
            change[life.first] += graph.values[life.value].bytes
            change[life.last + 1] -= graph.values[life.value].bytes
    return int(change.cumsum().max())
