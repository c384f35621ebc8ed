"""Runs one op of a JAX program as a loop over chunks, in each way that its rule offers."""

import itertools

from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.machine.splittable import Cut
from memsaver.search.chunk_loop import Loop
from memsaver.search.split_loops import Layout
from memsaver.search.splitting import Chunking


def axis_splits_of(splittable, index):
    """Along each axis of each operand and output, also as a merged axis of two groups."""
    node = splittable.graph.nodes[index]
    axis_splits = (
        splittable.split_reading(index, slot, Cut(axis, groups))
        for slot, value in enumerate((*node.inputs, *node.outputs))
        for axis, size in enumerate(splittable.shapes[value])
        for groups in (1, 2)
        if size % groups == 0
    )
    return [axis_split for axis_split in dict.fromkeys(axis_splits) if axis_split]


def uneven_chunking(extent):
    """The smallest chunks that leave a shorter last one."""
    return Chunking(next(size for size in itertools.count(2) if extent % size) if extent > 2 else 1)


def split_programs(extracted, kind):
    """Yields a way and its program, for each node that is of this kind or has such an op fused."""
    splittable = splittable_of(extracted)
    for index in splittable.rules:
        node, op = splittable.graph.nodes[index], extracted.ops[index - 1]
        if any(each.kind == kind for each in (op, *extracted.fusion.ops_behind(op.inputs))):
            for axis_split in axis_splits_of(splittable, index):
                layout = Layout(
                    [Loop(splittable, axis_split.extent, {index: axis_split}, node.outputs, ())],
                    {index},
                )
                yield (
                    axis_split,
                    with_loops(extracted, layout, [uneven_chunking(axis_split.extent)]),
                )
