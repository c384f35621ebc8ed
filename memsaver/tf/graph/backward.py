"""Tells the ops of a backward pass from those of the forward pass."""

import re

import tensorflow as tf

from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts

# A tape and `tf.gradients` make their ops in these name scopes. Nothing else marks those ops.
GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)(?=/)")
_TAPE_SCOPE = "gradient_tape"
_FIRST_GRADIENTS = ("grad_ys_0", "grad_ys_0_values")  # `tf.gradients` starts by making one


def makes_gradient(op: tf.Operation) -> bool:
    """Whether a tape or `tf.gradients` made the op.

    The op's name alone does not settle it, since the user may have a scope called "gradients" or
    "gradient_tape" too.
    """
    name, graph = op.name, op.graph
    if name in state_of(graph).backward:
        return True
    for scope in GRADIENT_SCOPE.finditer(name) if "gradient" in name else ():
        if scope[2] != _TAPE_SCOPE:
            if any(_has_op(graph, f"{name[: scope.end()]}/{seed}") for seed in _FIRST_GRADIENTS):
                return True
        elif scope.start() == 0 and (  # a tape's scope is always at the top level
            not op_facts.is_name_taken(graph, _TAPE_SCOPE) or op_facts.was_made_by_a_tape(op)
        ):
            return True
    return False


def _has_op(graph: tf.Graph, name: str) -> bool:
    try:
        return bool(graph.get_operation_by_name(name))
    except KeyError:
        return False
