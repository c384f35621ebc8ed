"""Keeps the seeded random draws of a loop in the order of its iterations.

A seeded op stores its generator state in its kernel, which all iterations share. `tf.function`
orders other side effects across iterations, but not such draws (`LEGACY_RANDOM_OPS` in
auto_control_deps.py). So iterations that overlap race for the next numbers.
"""

import tensorflow as tf

from memsaver.tf.graph import functions, rules
from memsaver.tf.graph.functions import Function
from memsaver.tf.private import graph_edits, op_facts


def is_seeded(op: tf.Operation) -> bool:
    if not op_facts.has_attribute(op, "seed2"):
        return False
    return op_facts.has_attribute(op, "seed") and any(map(op.get_attr, ("seed", "seed2")))


def has_seeded_ops(function: Function) -> bool:
    """Whether the function has a seeded random op, itself or in any function that it calls."""
    return any(map(is_seeded, (*function.ops, *function.nested_ops)))


def keep_in_order(op: tf.Operation) -> None:
    """If the op is a loop with seeded draws, make it run one iteration at a time."""
    if op.type in rules.LOOPS and any(map(has_seeded_ops, functions.functions_of(op))):
        graph_edits.set_attr(op, "parallel_iterations", tf.compat.v1.AttrValue(i=1))
