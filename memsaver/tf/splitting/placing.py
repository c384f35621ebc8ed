"""Gives the ops that a split adds a device, and a position in the program's order."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts


@contextlib.contextmanager
def beside(origin: tf.Operation) -> Iterator[None]:
    """Give the ops created in this context the device and the program position of `origin`."""
    graph = origin.graph
    first = op_facts.op_count(graph)
    with tf.device(origin.device), tf.name_scope("memsaver/"):
        yield
    new = op_facts.ops_since(graph, first)
    edit.tag(new, origin)
    for op in new:
        place = (*functions.position_of(origin), op_facts.creation_index(op))
        state_of(graph).position.setdefault(op.name, place)
