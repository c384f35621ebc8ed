"""Handles a trace that memsaver has edited and that is called both with and without XLA.

The edits suit only one of the two runtimes, so a `tf.function` is traced once for each. A concrete
function is traced again too. But it stands for one fixed program, so the second trace is used only
if the Python code still builds that program.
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
    """Mark the graph being traced as valid only for its runtime: XLA or the ordinary executor."""
    runtimes.tie(graph, _substitute)


def _substitute(
    graph: FuncGraph, as_traced: runtimes.Call, retrace: Callable[[], Any]
) -> runtimes.Call:
    """Return what to call when a concrete function is used on the runtime it was not traced for.

    That is a new trace, if the Python code still builds the same program. Otherwise it is the old
    trace: compiled if it was made for XLA, and else unchanged, with a warning.
    """
    try:
        twin = retrace()
    except BudgetError:
        raise
    except Exception as error:  # plain TensorFlow would not rerun the user's code, so do not fail
        change = f"now raises {error!r:.200}"
    else:
        if programs.are_the_same(graph, twin.graph):
            return lambda inputs: tracing.call(twin, inputs)
        change = "now builds other ops"
    # The trace has barriers, which only XLA can run. Compiling it also keeps the memory saving.
    if not xla.is_compiled_by_xla():
        return tf.function(as_traced, jit_compile=True, autograph=False)
    warnings.warn(
        f"memsaver may save nothing in the concrete function {graph.name!r} under XLA. It was "
        f"traced without XLA, and cannot be traced again, as its Python code {change}. "
        "Call the tf.function itself, or give it jit_compile=True.",
        NothingSavedWarning,
        stacklevel=2,
    )
    return as_traced
