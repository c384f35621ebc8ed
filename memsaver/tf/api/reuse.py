"""A trace that memsaver has edited, when it is called both with and without XLA.

A `tf.function` is traced once for each. So is a concrete function, but that stands for one program:
its second trace is used only if its Python still builds that program.
"""

import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memsaver.core.errors import BudgetError, NothingSavedWarning
from memsaver.tf.graph import programs
from memsaver.tf.private import runtimes, tracing, xla
from memsaver.tf.private.op_facts import FuncGraph


def tie_to_runtime(graph: tf.Graph) -> None:
    """Say that the graph which is being traced will suit only XLA, or only the executor."""
    runtimes.tie(graph, _substitute)


def _substitute(
    graph: FuncGraph, as_traced: runtimes.Call, retrace: Callable[[], Any]
) -> runtimes.Call:
    try:
        twin = retrace()
    except BudgetError:
        raise
    except Exception as error:  # the user's code, which plain TensorFlow would not run again
        change = f"now raises {error!r:.200}"
    else:
        if programs.are_the_same(graph, twin.graph):
            return lambda inputs: tracing.call(twin, inputs)
        change = "now builds other ops"
    if not xla.is_compiled_by_xla():  # only XLA can run the barriers, and they still save there
        return tf.function(as_traced, jit_compile=True, autograph=False)
    warnings.warn(
        f"memsaver may save nothing in the concrete function {graph.name!r} under XLA. It was "
        f"traced without XLA, and cannot be traced again, as its Python code {change}. "
        "Call the tf.function itself, or give it jit_compile=True.",
        NothingSavedWarning,
        stacklevel=2,
    )
    return as_traced
