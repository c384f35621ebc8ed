"""Loops with no maximum, such as an adaptive solver's, under a budget."""

import warnings
from collections.abc import Collection

import tensorflow as tf

from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph.while_op import COUNTER, MUST_STAY_BOUNDED
from memsaver.tf.loops import pairs
from memsaver.tf.private import graph_edits
from memsaver.tf.private.op_facts import FuncGraph

_NEGLIGIBLE_BYTES = 64  # kept for each iteration, such as a step size or a seed


def bound_memory(graph: FuncGraph, shapes: Shapes) -> frozenset[str]:
    """Have each such loop checkpointed in a fixed number of slots, however the step is planned.

    Returns the counters' names for the loops that then hold nothing more as they run longer.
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
    """`checked` names the counters of the loops that are bounded, or whose length is reported."""
    outer = [op for op in shapes.open_loops if op.outputs[COUNTER].name not in checked]
    if loops := [*outer, *(op for inner in shapes.nested() for op in inner.open_loops)]:
        warnings.warn(
            f"memsaver cannot promise the budget: the loop {loops[0].name} has no maximum, and "
            "keeps tensors for each of its iterations. Give it maximum_iterations.",
            stacklevel=2,
        )
