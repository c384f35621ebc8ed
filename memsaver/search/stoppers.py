"""Finds the op that keeps a large tensor from being split, or from being split further."""

from collections.abc import Collection, Iterator
from fractions import Fraction
from typing import NamedTuple

from memsaver.core.graph import Reason
from memsaver.machine.cuts import Cut, Strip
from memsaver.machine.labels import Combine, Shifted, Sliding
from memsaver.machine.splittable import Splittable
from memsaver.search.regions import made_as
from memsaver.search.split import LEAST_TENSOR_BYTES, Split, loops_of
from memsaver.search.split_loops import Layout

_LEAST_SHARE = 1 / 8  # of the peak, for a tensor to be worth a word
# A cut is followed through tensors that are at most this many times smaller. A loop may end at a
# smaller one, so no op behind that stops it.
_SIMILAR = 2


class Stopper(NamedTuple):
    """An op that cannot run on chunks of a tensor. Both are numbered as in the `Splittable`."""

    node: int
    value: int
    bytes: int  # of the tensor, or of its smallest chunk
    axis: int | None = None  # of the tensor; `None` if the op cannot be split at all
    is_chunked: bool = False  # the tensor is split already, as finely as its loop's axis allows


def what_stopped(
    splittable: Splittable, split: Split | None, peak_bytes: int, ignored: Collection[int] = ()
) -> Stopper | None:
    """Return what stops the split of the largest tensor that is whole, or in the smallest chunks.

    The step's results and the `ignored` values do not count. Returns `None` if the tensor is a
    small part of the peak, or if it could be split and the search chose not to.
    """
    graph = splittable.graph
    layout = loops_of(splittable, split) if split else Layout([], frozenset())
    found: dict[tuple[int, int | None], int] = {  # bytes, by value and the axis that is cut already
        (value, None): graph.values[value].bytes
        for index, node in enumerate(graph.nodes)
        if index not in layout.replaced and index >= graph.fixed_count
        for value in node.outputs
    }
    for loop, chunking in zip(layout.loops, split.chunkings if split else (), strict=True):
        found.update(((value, None), splittable.whole_bytes(value)) for value in loop.outputs)
        for index in loop.axis_splits if chunking.chunk == 1 and not loop.tile_axes else ():
            for value in graph.nodes[index].outputs:
                if isinstance(cut := made_as(splittable, loop.axis_splits, value), Cut):
                    found[value, cut.axis] = graph.values[value].bytes // loop.chunks(1)
    left_out = {*ignored, *(graph.buffer[value] for value in graph.results)}
    candidates = (key for key in found if key[0] not in left_out)
    largest = max(candidates, key=lambda key: (found[key], -key[0]), default=None)
    if largest is None or found[largest] < max(_LEAST_SHARE * peak_bytes, LEAST_TENSOR_BYTES):
        return None
    value, cut_axis = largest
    sizes = list(map(splittable.planned, splittable.shapes[value]))
    axes = [axis for axis, size in enumerate(sizes) if size > 1 and axis != cut_axis]
    nodes = {axis: next(_refusing(splittable, value, Cut(axis)), None) for axis in axes}
    for axis in (axis for axis, node in nodes.items() if _slides(splittable, node)):
        tiled = Cut(axis, strips=(Strip(axis, 1, Fraction(1)),))
        if (further := next(_refusing(splittable, value, tiled), None)) is None:
            return None
        nodes[axis] = further
    if not axes or nodes[axes[0]] is None:
        return None
    # The last axis holds features, which few ops can split. It is of use only if it is alone.
    blocked = [axis for axis in axes[:-1] or axes if nodes[axis] is not None]
    axis = max(blocked, key=sizes.__getitem__)
    node = nodes[axis]
    assert node is not None
    has_a_rule = node in splittable.rules
    return Stopper(node, value, found[largest], axis if has_a_rule else None, cut_axis is not None)


def _slides(splittable: Splittable, node: int | None) -> bool:
    rule = None if node is None else splittable.rules.get(node)
    return bool(rule and any(isinstance(k, Sliding) for own in rule.inputs for k in own))


def _refusing(splittable: Splittable, start: int, first: Cut) -> Iterator[int]:
    """Yield the ops that cannot follow a cut of a tensor, the nearest first."""
    graph, least = splittable.graph, splittable.elements[start] / _SIMILAR
    pending, seen = [(start, first)], {start}
    for value, cut in pending:
        maker = graph.nodes[index := graph.producer[value]]
        slot = len(maker.inputs) + maker.outputs.index(value)
        for index, slot in ((index, slot), *splittable.readers[value]):  # noqa: B020
            node = graph.nodes[index]
            if (axis_split := splittable.split_reading(index, slot, cut)) is None:
                is_idle = index < graph.fixed_count or not graph.output_bytes[index]
                # An op that only hands a result to the user is memsaver's own.
                is_idle |= node.kept_because is Reason.RESULT and index not in splittable.rules
                if not (is_idle or _takes_a_range(splittable, index, slot, cut.axis)):
                    yield index
                continue
            cuts = (*axis_split.inputs, *axis_split.outputs)
            for other, own in zip((*node.inputs, *node.outputs), cuts, strict=True):
                if splittable.elements[other] < max(least, 2):
                    continue
                if isinstance(own, Combine) and not node.backward:  # no smaller than its input
                    yield index
                elif isinstance(own, Cut) and other not in seen:
                    seen.add(other)
                    pending.append((other, own))


def _takes_a_range(splittable: Splittable, index: int, slot: int, axis: int) -> bool:
    """Return whether the op is a slice or the like along this axis, which a loop can follow."""
    rule = splittable.rules.get(index)
    labels = (*rule.inputs, *rule.outputs)[slot] if rule and not rule.reshapes else ()
    return bool(labels) and isinstance(labels[axis], Shifted)
