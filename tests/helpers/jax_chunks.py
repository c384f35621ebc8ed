"""Runs one op of a JAX program as a loop over chunks, in each way that its rule offers."""

import itertools

from memsaver.jax.offer import offer_of
from memsaver.jax.splitting import with_loops
from memsaver.machine.splittable import Cut
from memsaver.search.split_loops import Layout, Loop
from memsaver.search.splitting import Chunking


def ways_of(offer, index):
    """Along each axis of each operand and output, also as a merged axis of two groups."""
    node = offer.graph.nodes[index]
    ways = (
        offer.way_to_read(index, slot, Cut(axis, groups))
        for slot, value in enumerate((*node.inputs, *node.outputs))
        for axis, size in enumerate(offer.shapes[value])
        for groups in (1, 2)
        if size % groups == 0
    )
    return [way for way in dict.fromkeys(ways) if way]


def uneven_chunking(extent):
    """The smallest chunks that leave a shorter last one."""
    return Chunking(next(size for size in itertools.count(2) if extent % size) if extent > 2 else 1)


def split_programs(extracted, kind):
    """Yields a way and its program, for each node that is of this kind or has such an op fused."""
    offer = offer_of(extracted)
    for index in offer.rules:
        node, op = offer.graph.nodes[index], extracted.ops[index - 1]
        if any(each.kind == kind for each in (op, *extracted.fusion.ops_behind(op.inputs))):
            for way in ways_of(offer, index):
                layout = Layout([Loop(offer, way.extent, {index: way}, node.outputs, ())], {index})
                yield way, with_loops(extracted, layout, [uneven_chunking(way.extent)])
