"""Applies a budget to loops with no maximum number of iterations, such as an adaptive solver's."""

import warnings
from collections.abc import Collection

import tensorflow as tf

from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph.while_op import COUNTER, MUST_STAY_BOUNDED
from memsaver.tf.loops import pairs
from memsaver.tf.private import graph_edits
from memsaver.tf.private.op_facts import FuncGraph

# A loop counts as bounded if it keeps at most this much per iteration, such as a step size or seed.
_NEGLIGIBLE_BYTES = 64


def bound_memory(graph: FuncGraph, shapes: Shapes) -> frozenset[str]:
    """Mark each loop with no maximum, so that any plan gives it a fixed number of checkpoints.

    Only loops that can be checkpointed are marked. Returns the name of the iteration counter of
    each one whose memory then stays the same at any length, apart from a few bytes per iteration.
    """
    bounded = set()
    for pair in pairs.find_pairs(graph, shapes, compiled=False) if shapes.open_loops else ():
        if (op := pair.refill.loop.op) not in shapes.open_loops:
            continue
        graph_edits.set_attr(op, MUST_STAY_BOUNDED, tf.compat.v1.AttrValue(b=True))
        refilled = {accumulator.forward_slot for accumulator in pair.refill.accumulators}
        kept = (op.outputs[slot] for slot in pair.refill.loop.changing - refilled)
        listed_bytes = sum(shapes.contents(tensor).bytes() for tensor in kept)
        if pair.sizes.stored_bytes + listed_bytes / pair.sizes.iterations <= _NEGLIGIBLE_BYTES:
            bounded.add(op.outputs[COUNTER].name)
    return frozenset(bounded)


def warn_of_unchecked(shapes: Shapes, checked: Collection[str]) -> None:
    """Warn if a loop with no maximum could exceed the budget unnoticed.

    `checked` names the counters of the loops that are bounded, or whose length each run reports.
    """
    outer = [op for op in shapes.open_loops if op.outputs[COUNTER].name not in checked]
    if loops := [*outer, *(op for inner in shapes.nested() for op in inner.open_loops)]:
        warnings.warn(
            f"memsaver cannot promise the budget: the loop {loops[0].name} has no maximum, and "
            "keeps tensors for each of its iterations. Give it maximum_iterations.",
            stacklevel=2,
        )
