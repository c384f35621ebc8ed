"""Works out, before a run, the sizes that depend on the value of a small argument or variable."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shape, Shapes
from memsaver.tf.private import op_facts

Values = Mapping[tf.Operation, np.ndarray]
Given = Mapping[tf.Operation, Shape]


def small_variables(ops: Sequence[tf.Operation]) -> dict[tf.Operation, tf.Tensor]:
    """Return the variable reads that could supply a size, each with its variable's eager handle.

    Only small variables count, and only reads that no write in the step precedes.
    """
    outside = {id(inner): outer for outer, inner in op_facts.captures(ops[0].graph)}
    found = {}
    for op in ops:
        if op.type == "ReadVariableOp" and not op.control_inputs:
            (read,), handle = op.outputs, outside.get(id(op.inputs[0]))
            most = SHAPE_ELEMENTS if read.dtype.is_integer else 1
            is_small = 0 < (read.shape.num_elements() or 0) <= most
            if is_small and handle is not None and not tf.is_symbolic_tensor(handle):
                found[op] = handle
    return found


def deciding(ops: Sequence[tf.Operation], given: Given, values: Values) -> list[tf.Operation]:
    """Return the ops in `values` whose value is needed to work out some size.

    It tries leaving out a whole group of values at once, and tries each half of the group if a size
    then becomes unknown.
    """
    known = dict(values)
    least_unknown = unknown_sizes(Shapes(ops, given, known))
    groups = [list(values)] if values else []
    while groups:
        group = groups.pop()
        rest = {op: value for op, value in known.items() if op not in group}
        if unknown_sizes(Shapes(ops, given, rest)) == least_unknown:
            known = rest
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return list(known)


def unknown_sizes(shapes: Shapes) -> set[int]:
    """Return the ids of the tensors whose sizes are guessed, also inside called functions."""
    return {id(tensor) for each in (shapes, *shapes.nested()) for tensor in each.guessed}


def foreseen(ops: Sequence[tf.Operation], given: Given, values: Values) -> dict[str, Shape]:
    """Return, by name, the shapes that these values decide and that would otherwise be guessed.

    They are the shapes that a run with these values would report.
    """
    informed = Shapes(ops, given, values)
    unknown = unknown_sizes(informed)
    guessed = Shapes(ops, given).guessed
    return {t.name: informed.guess_for(t) for t in guessed if id(t) not in unknown}
