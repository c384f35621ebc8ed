"""Makes a user's `tf.function` keep one trace for XLA and one for the ordinary executor.

TensorFlow gives the same trace to both runtimes. But memsaver's edits to a trace suit only one: XLA
ignores control edges, and the executor has no kernel for a barrier. Such a trace is "tied" to its
runtime. Only the functions with tied traces are changed here, and nothing global.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import func_graph

from memsaver.tf.private import xla
from memsaver.tf.private.op_facts import FuncGraph

Call = Callable[[list[tf.Tensor]], Any]
# Returns what the other runtime should call in place of a tied trace. Its arguments are the trace's
# graph, a function that calls the trace, and a function that traces it again.
Substitute = Callable[[FuncGraph, Call, Callable[[], ConcreteFunction]], Call]


@dataclasses.dataclass
class _Tie:
    """Marks a graph that suits one runtime only."""

    substitute: Substitute
    is_compiled: bool = False
    # Traces the function again. It is set only if the graph is that of a whole `tf.function`.
    retrace: Callable[[], ConcreteFunction] | None = None
    other: Call | None = None


def tie(graph: tf.Graph, substitute: Substitute) -> None:
    """Tie the graph being traced, and the graphs of its callers, to the current runtime.

    This stops at a function with `jit_compile=True`, whose callers may use either runtime.
    """
    while isinstance(graph, func_graph.FuncGraph) and not _tie_of(graph):
        graph.memsaver_tie = found = _Tie(substitute)
        if trace := _trace_under_way(graph):
            options = trace["tracing_options"]
            if (options.attributes or {}).get("_XlaMustCompile"):
                return  # XLA compiles this function whichever runtime calls it
            found.retrace = _retracer(trace["function_type"], trace["type_context"], options)
            if type(options.function_cache) is function_cache.FunctionCache:
                options.function_cache.__class__ = RuntimeCache
        graph = graph.outer_graph


def _tie_of(graph: tf.Graph) -> _Tie | None:
    return getattr(graph, "memsaver_tie", None)


def _trace_under_way(graph: FuncGraph) -> dict[str, Any] | None:
    """Return the local variables of the TensorFlow call that is tracing the graph, or `None`.

    They are read from the call stack, since a graph has no reference to its `tf.function`.
    """
    code = tracing_compilation._create_concrete_function.__code__
    calls = (frame.f_locals for frame in _frames() if frame.f_code is code)
    return next((dict(call) for call in calls if call.get("func_graph") is graph), None)


def _frames() -> Iterator[FrameType]:
    """Yield the stack frames of all threads, since `tf.distribute` traces replicas in threads."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            yield frame
            frame = frame.f_back


def _retracer(function_type: Any, context: Any, options: Any) -> Callable[[], ConcreteFunction]:
    options = dataclasses.replace(options, function_cache=None, lock=None)
    variables = weakref.WeakValueDictionary(context.get_placeholder_mapping())

    def retrace() -> ConcreteFunction:
        fresh = trace_type.InternalTracingContext()
        for alias, variable in variables.items():
            fresh.add_placeholder(alias, variable)
        status = ag_ctx.Status.ENABLED if options.autograph else ag_ctx.Status.DISABLED
        with ag_ctx.ControlStatusCtx(status, options.autograph_options):
            graph = FuncGraph(options.name)
            concrete = tracing_compilation._create_concrete_function(
                function_type, fresh, graph, options
            )
        concrete._garbage_collector.release()  # its callers' graphs may outlive it
        return concrete

    return retrace


class RuntimeCache(function_cache.FunctionCache):
    """A trace cache that adds the runtime to the key of each tied trace."""

    __slots__ = ()  # so that an existing cache's `__class__` can be set to this class

    def lookup(self, function_type: Any, context: Any = None) -> Any:
        found = super().lookup(function_type, _with_runtime(context))
        return super().lookup(function_type, context) if found is None else found

    def add(self, function: Any, context: Any = None) -> None:
        if (found := _tie_of(function.graph)) and found.retrace:
            function.__class__, found.is_compiled = _TiedFunction, xla.is_compiled_by_xla()
            context = _with_runtime(context)
        super().add(function, context)

    def generalize(self, context: Any, function_type: Any) -> Any:
        function_type = super().generalize(context, function_type)
        return super().generalize(_with_runtime(context), function_type)


def _with_runtime(context: Any) -> Any:
    context = context or function_cache.FunctionContext()
    return context._replace(context=(context.context, xla.is_compiled_by_xla()))


class _TiedFunction(ConcreteFunction):
    """A concrete function that is tied to one runtime, and ties any trace that calls it.

    A user who holds it may call it from the other runtime. A substitute then runs in its place.
    """

    # Given this function and all its inputs, the one that an eager call is to run.
    for_eager_call: Callable[[Any, list[tf.Tensor]], Any] | None = None

    def _call_flat(self, tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]) -> Any:
        own = self.graph.memsaver_tie
        if not tf.executing_eagerly():
            tie(tf.compat.v1.get_default_graph(), own.substitute)
        elif self.for_eager_call and not xla.is_compiled_by_xla():
            stand_in = self.for_eager_call(self, [*tensor_inputs, *captured_inputs])
            return ConcreteFunction._call_flat(stand_in, tensor_inputs, captured_inputs)
        # A caller that passes other captures, as SavedModel export does, needs this exact graph.
        if own.is_compiled == xla.is_compiled_by_xla() or not self._has(captured_inputs):
            return super()._call_flat(tensor_inputs, captured_inputs)
        if own.other is None:
            as_traced: Any = weakref.WeakMethod(self._call_as_traced)
            own.other = own.substitute(self.graph, lambda inputs: as_traced()(inputs), own.retrace)
        return own.other(tensor_inputs)

    def _call_as_traced(self, inputs: list[tf.Tensor]) -> Any:
        return super()._call_flat(inputs, self.captured_inputs)

    def _has(self, captures: list[tf.Tensor]) -> bool:
        own = self.graph.external_captures  # deferred captures, read at each call, come after these
        return all(first is second for first, second in zip(own, captures, strict=False))
