"""Runs one op of a JAX program as a loop over chunks, in each way that its rule offers."""

import itertools

from memsaver.jax.splittable import splittable_of
from memsaver.jax.splitting import with_loops
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Chunking
from memsaver.search.split_loops import Layout
from tests.helpers.axis_splits import axis_splits_of, extent_of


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
                extent = extent_of(axis_split)
                layout = Layout(
                    [Loop(splittable, extent, {index: axis_split}, node.outputs, ())],
                    {index},
                )
                yield (
                    axis_split,
                    with_loops(extracted, layout, [uneven_chunking(extent)]),
                )
