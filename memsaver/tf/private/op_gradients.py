"""Looks up and overrides the gradient functions of single ops."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
)
from tensorflow.python.framework import (
    ops,
)
from tensorflow.python.ops import (
    custom_gradient,
)

from memsaver.tf.private.op_facts import FuncGraph

GradientFunction = Callable[..., Any]

OVERRIDE = "_gradient_op_type"  # the attribute that names a gradient in place of the op's own


def registered_gradient(op_type: str) -> GradientFunction | None:
    """Return the op type's gradient function, or `None` if it is declared not differentiable.

    Raises `LookupError` if nothing is registered for the type.
    """
    return ops.gradient_registry.lookup(op_type)


def own_gradient(op: tf.Operation) -> GradientFunction | str | None:
    """Return the function or registered name that overrides this op's gradient, or `None`."""
    if op._gradient_function is not None:
        return op._gradient_function
    try:
        return op.get_attr(OVERRIDE).decode()
    except ValueError:
        return None


def set_gradient(op: tf.Operation, function: GradientFunction | None) -> None:
    """Override the op's gradient for `tf.gradients` and backward functions, though not tapes."""
    op._gradient_function = function


def set_custom_gradient(op: tf.Operation, function: GradientFunction) -> None:
    """Override the op's gradient, and register it like `tf.custom_gradient` so it can be saved.

    Saving a model calls the function with `None` for the op. The registry holds it weakly, and the
    entry is removed when the function is freed.
    """
    name, reference = custom_gradient.generate_name(), weakref.ref(function)

    @tf.autograph.experimental.do_not_convert
    def registered(*arguments: Any) -> Any:
        return reference()(*arguments)  # type: ignore[misc]

    ops.gradient_registry.register(registered, name)
    weakref.finalize(function, ops.gradient_registry._registry.pop, name, None)
    op._set_attr(OVERRIDE, tf.compat.v1.AttrValue(s=name.encode()))
    op._gradient_function = function


def in_control_flow_context(graph: tf.Graph) -> bool:
    """Whether new ops fall inside a `Switch`/`Merge` conditional or loop, or an XLA cluster."""
    return graph._get_control_flow_context() is not None


gradient_function_of = ops.get_gradient_function


def has_gradient_of_its_function(call: tf.Operation) -> bool:
    """Whether the call has the default gradient, which differentiates the called function."""
    function = call._gradient_function
    owner = getattr(function, "__self__", None)
    return function is None or isinstance(owner, concrete_function._DelayedRewriteGradientFunctions)


def overrides_gradient(op: tf.Operation) -> bool:
    return op._gradient_function is not None


def has_own_functions(op: tf.Operation) -> bool:
    """Whether a loop or a conditional holds its own function graphs, for its gradient to edit.

    A copied op has none until `give_own_functions` sets them.
    """
    return any(hasattr(op, name) for name in ("_body_graph", "_true_graph", "_branch_graph_0"))


def give_own_functions(op: tf.Operation, graphs: Sequence[FuncGraph]) -> None:
    names = [f"_branch_graph_{index}" for index in range(len(graphs))]
    if op.type.endswith("While"):
        names = ["_cond_graph", "_body_graph"]
    elif op.type.endswith("If"):
        names = ["_true_graph", "_false_graph"]
    for name, graph in zip(names, graphs, strict=True):
        setattr(op, name, graph)
