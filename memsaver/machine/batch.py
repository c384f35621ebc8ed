"""Guesses which values grow with the batch size. A graph does not say which axis is the batch."""

from collections import Counter
from collections.abc import Collection, Sequence

from memsaver.core.graph import Graph

Shape = tuple[int, ...]


def likely_batch_size(graph: Graph, shapes: Sequence[Shape], data: Collection[int]) -> int:
    """Guess the batch size from the leading axes of the `data` values, or return 0 if none has one.

    If their leading sizes differ, take the size that leads the most bytes in the whole graph.
    """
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
    not shaped like one of the `weights`. With a batch size below 2 the shapes show nothing, and the
    set is empty.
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
