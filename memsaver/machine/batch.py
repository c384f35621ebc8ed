"""Guesses which values grow with the batch size. A graph does not say which axis is the batch."""

from collections import Counter
from collections.abc import Collection, Sequence

from memsaver.core.graph import Graph

Shape = tuple[int, ...]


def likely_batch_size(graph: Graph, shapes: Sequence[Shape], data: Collection[int]) -> int:
    """Return the first size of one of the `data` values: the one that most bytes start with."""
    leading: Counter[Shape] = Counter()
    for value, shape in zip(graph.values, shapes, strict=False):
        leading[shape[:1]] += value.bytes
    sizes = sorted({size for value in data for size in shapes[value][:1]})
    return max(sizes, key=lambda size: leading[size,], default=0)


def per_example(
    graph: Graph,
    shapes: Sequence[Shape],
    data: Collection[int],
    batch_size: int,
    weights: Collection[Shape],
) -> frozenset[int]:
    """Return the values that appear to grow with the batch size.

    A value counts if it depends on `data`, has an axis that is a multiple of the batch size, and is
    not shaped like one of the `weights`.
    """
    if batch_size < 2:
        return frozenset()
    derived, derived_nodes = set(data), set[int]()
    for index, node in enumerate(graph.nodes):
        # An op that reads only a tensor's shape has no inputs, and has its producer in `after`.
        reads_a_shape = not node.inputs and not derived_nodes.isdisjoint(node.after)
        if reads_a_shape or not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
        if not derived.isdisjoint(node.outputs):
            derived_nodes.add(index)
    return frozenset(
        value
        for value in derived
        if shapes[value] not in weights and any(size % batch_size == 0 for size in shapes[value])
    )
