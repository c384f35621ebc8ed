"""Looks up and registers functions in a graph's function library."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
)
from tensorflow.python.framework import (
    function_def_to_graph,
)
from tensorflow.python.ops import (
    control_flow_util_v2,
)

from memsaver.tf.private.op_facts import FuncGraph


def library_function(graph: tf.Graph, name: str) -> Any:
    """Find the named function in the library of the graph or of an enclosing graph."""
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return function


def add_to_library(graph: tf.Graph, function: Any) -> None:
    if not graph._is_function(function.name):
        graph._add_function_recursive(function)


def traced_graph(function: Any) -> FuncGraph | None:
    """Return the graph that a library function was traced in, or `None` if it no longer exists.

    Unlike a rebuilt graph, it has the Python stacks of its ops.
    """
    if isinstance(function, atomic_function.AtomicFunction):
        graph = function.graph
        if getattr(graph, "outputs", None) is not None and graph.num_operations():
            return graph
    return None


def rebuilt_graph(function: Any, caller: tf.Graph) -> FuncGraph:
    with caller.as_default():
        return function_def_to_graph.function_def_to_graph(
            function.cached_definition, propagate_device_spec=True
        )


def register(graph: FuncGraph) -> str:
    """Add a finished graph to the library of the graph around it, and return its name."""
    return control_flow_util_v2.create_new_tf_function(graph)


def unique_function_name(stem: str) -> str:
    return control_flow_util_v2.unique_fn_name("", stem)
