"""Edits a core graph as a change to the user's program would, so that its peak can be estimated."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from memsaver.core.graph import Graph, Reason

# Ops that mixed precision computes in float32, on a float32 copy of their input.
STAYS_IN_FLOAT32 = re.compile(
    r"softmax|(layer|group|rms)_norm|loss|entropy|mean|reduce_|^(exp|log|pow|square\w*)$",
    re.IGNORECASE,
)


def resized(graph: Graph, sizes: Mapping[int, int]) -> Graph:
    """Return the graph with new bytes for some values."""
    values = (replace(old, bytes=sizes.get(v, old.bytes)) for v, old in enumerate(graph.values))
    return replace(graph, values=tuple(values))


def scaled(graph: Graph, values: Collection[int], share: float) -> Graph:
    """Scratch stays as it is, since a kernel's or a loop's may not shrink with its tensors."""
    return resized(graph, {value: int(share * graph.values[value].bytes) for value in values})


def without(graph: Graph, nodes: Collection[int]) -> Graph:
    idle = {
        index: replace(graph.nodes[index], inputs=(), overwrites=(), seconds=0, scratch_bytes=0)
        for index in nodes
    }
    made = [value for index in nodes for value in graph.nodes[index].outputs]
    values = [
        replace(old, view_of=None) if v in made else old for v, old in enumerate(graph.values)
    ]
    return scaled(replace(graph.with_nodes(idle), values=tuple(values)), made, 0)


def repeatable(graph: Graph, reason: Reason) -> Graph:
    return graph.with_nodes(
        {
            index: replace(node, kept_because=None)
            for index, node in enumerate(graph.nodes)
            if node.kept_because is reason and graph.output_bytes[index]
        }
    )


def in_mixed_precision(graph: Graph, floats: Collection[int], exact: Collection[int]) -> Graph:
    """Return the graph with half the bytes for those of `floats` that would have 16 bits.

    Those are the results of products, and whatever is computed from such results alone. The `exact`
    nodes stay in float32, and what they read counts in full, for the copy that they make.
    """
    buffer, halved, loops = graph.buffer, set[int](), {}
    copied = {buffer[value] for index in exact for value in graph.nodes[index].inputs}
    for index, node in enumerate(graph.nodes):
        read = {buffer[value] for value in node.inputs if buffer[value] in floats}
        is_a_loop = node.kept_because is Reason.CHUNKED
        if index not in exact and (node.expensive or is_a_loop or (read and read <= halved)):
            halved.update(v for v in node.outputs if v in floats and v not in copied)
            if is_a_loop:
                loops[index] = replace(node, scratch_bytes=node.scratch_bytes // 2)
    return scaled(graph.with_nodes(loops), halved, 0.5)
