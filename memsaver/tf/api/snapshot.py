"""Copies the variables that a step may write, so that running out of memory can be undone.

The copies are NumPy arrays, which take no memory from TensorFlow's allocator.
"""

import numpy as np
import tensorflow as tf

from memsaver.core.graph import Reason
from memsaver.tf.graph import edit, functions, rules
from memsaver.tf.private import op_facts
from memsaver.tf.private.op_facts import FuncGraph

# Ops with these words in their type need no undoing: later draws are just as random, and a check
# simply runs again.
_HARMLESS = ("Random", "Truncated", "Multinomial", "Assert", "CheckNumerics", "NoOp")


def cannot_be_undone(graph: FuncGraph) -> str | None:
    """Return the name of an op whose side effect a snapshot cannot undo, or `None`.

    A snapshot restores only captured variables. So if the step may write another resource, such as
    an iterator or a variable passed as an argument, this returns the name of that input.
    """
    ops = functions.whole(graph).ops
    for op in (*ops, *(inner for f in functions.called_by(ops) for inner in f.ops)):
        reason = rules.reason_for_type(op.type)
        is_own = op.name.startswith((edit.OBSERVING_SCOPE, edit.DRAWING_SCOPE))
        has_effect = reason in (Reason.PYTHON, Reason.COLLECTIVE, Reason.STATEFUL, Reason.UNKNOWN)
        if has_effect and not is_own and not any(part in op.type for part in _HARMLESS):
            return op.name
    captured = {id(inner) for _, inner in op_facts.captures(graph)}
    for handle in _written(graph):
        if id(handle) not in captured or op_facts.variable_dtype(handle) is None:
            return handle.op.name
    return None


class Snapshot:
    def __init__(self, graph: FuncGraph) -> None:
        written = {id(handle) for handle in _written(graph)}
        self._values = [
            (outer, _read(outer, op_facts.variable_dtype(inner)))
            for outer, inner in op_facts.captures(graph)
            if id(inner) in written
        ]

    def restore(self) -> None:
        for handle, value in self._values:
            with tf.device(handle.device):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _read(handle: tf.Tensor, dtype: tf.DType) -> np.ndarray:
    with tf.device(handle.device):
        return np.array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def _written(graph: FuncGraph) -> list[tf.Tensor]:
    """Return the graph's resource inputs that may be written: those that are not only read."""
    function = functions.whole(graph)
    return [
        handle
        for handle in graph.inputs
        if handle.dtype == tf.resource
        and not all(
            op and op_facts.only_reads_resources(op.type) for op in function.readers(handle)
        )
    ]
