"""Gives fresh seeds to a graph that is traced again on each call.

A seeded op keeps its position in its stream of random numbers in its kernel. Every new graph gets
new kernels, so without new seeds each call would draw the same numbers.
"""

import tensorflow as tf

from memsaver.tf.graph import draws, functions, rules, splice
from memsaver.tf.passes import calls
from memsaver.tf.private import eager, graph_edits, libraries, xla
from memsaver.tf.private.op_facts import FuncGraph


def reseed(graph: FuncGraph) -> None:
    """Give a new seed to each seeded op of a finished graph and of the functions that it calls.

    Raises `ValueError` if a seeded op is in a call that cannot be inlined. Calls that XLA compiles
    are skipped instead, since XLA keeps its own random state.
    """
    if not draws.has_seeded_ops(functions.whole(graph)):
        return
    with graph.as_default():
        # A call's gradient would use the original function, with the old seeds.
        calls.inline_calls(graph)
    for op in functions.whole(graph).ops:
        if draws.is_seeded(op):
            graph_edits.set_attr(op, "seed2", tf.compat.v1.AttrValue(i=_next_seed(op)))
        elif xla.is_compiled_call(op):
            continue  # XLA has a state of its own, which moves on with each run
        elif any(map(draws.has_seeded_ops, functions.functions_of(op))):
            draws.keep_in_order(op)  # draw in the same order as the equivalent eager loop
            _reseed_functions(op)


def _next_seed(op: tf.Operation) -> int:
    """Draw a new seed from the eager kernel that has the op's seeds.

    `tf.random.set_seed` resets that kernel, so the new seeds are reproducible.
    """
    seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
    with eager.eager_mode(), tf.device("CPU:0"):
        return int(tf.raw_ops.RandomUniformInt(shape=[1], minval=1, maxval=2**31 - 1, **seeds)[0])


def _reseed_functions(op: tf.Operation) -> None:
    if op.type in rules.CALLS:
        raise ValueError(
            f"scan() would repeat the seeded random numbers of {op.name} on every call, as that "
            "function cannot be opened. Call scan() inside a tf.function."
        )
    for attribute, _ in functions.function_attributes(op.type):
        value = op.node_def.attr[attribute]
        for entry in value.list.func or [value.func]:
            copy = splice.copy_of(functions.function_named(entry.name, op.graph), op.graph)
            reseed(copy)
            entry.name = libraries.register(copy)
        graph_edits.set_attr(op, attribute, value)
