"""Finds the values of a step that belong to its weights, and names those weights."""

from collections.abc import Iterable, Mapping, Sequence

from memsaver.core.graph import Graph, Reason
from memsaver.machine.arrays import Weight

Sizes = tuple[int, ...]


def layout_free(shape: Iterable[int]) -> Sizes:
    """Return the sizes that a weight shares with its gradient, however that is transposed."""
    return tuple(sorted(size for size in shape if size != 1))


def values_of_weights(
    graph: Graph, shapes: Mapping[int, Sequence[int]], weights: Iterable[Weight]
) -> tuple[dict[int, Sizes], dict[int, Sizes]]:
    """Return the weights' copies and their gradients among `shapes`, with each weight's sizes.

    An activation may have a weight's shape by chance. But it is computed by a product, which a copy
    is not, and its gradient is read by one, which a weight's is not. The optimizer's temporary
    tensors count as gradients.
    """
    known = {layout_free(weight.type.shape) for weight in weights} - {()}
    alike = {v: sizes for v, shape in shapes.items() if (sizes := layout_free(shape)) in known}
    if not alike:
        return {}, {}
    is_product = [
        n.expensive or n.kept_because in (Reason.CHUNKED, Reason.LOOP) for n in graph.nodes
    ]
    after, before = set[int](), set[int]()
    for index, node in enumerate(graph.nodes):
        if is_product[index] or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    for index in reversed(graph.plain):
        if is_product[index] or not before.isdisjoint(graph.nodes[index].outputs):
            before.update(graph.nodes[index].inputs)
    copies, gradients = {}, {}
    for value, sizes in alike.items():
        node = graph.nodes[graph.producer[value]]
        if not (value in after or node.backward) and (value in before or node.kept_because):
            copies[value] = sizes
        elif value not in before:
            gradients[value] = sizes
    return copies, gradients


def name_of(weights: Iterable[Weight], sizes: Sizes) -> str:
    """Name the weights that have these sizes, which a graph cannot tell apart."""
    names = [weight.name for weight in weights if layout_free(weight.type.shape) == sizes]
    if len(names) > 2 or len(set(names)) < len(names):
        return f"{names[0]} and {len(names) - 1} more of its shape"
    return " and ".join(names)
