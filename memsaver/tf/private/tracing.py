"""Hooks into the tracing of `tf.function`, and traces functions without it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.eager import lift_to_graph
from tensorflow.python.eager.polymorphic_function import (
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import (
    func_graph,
    ops,
)
from tensorflow.python.ops import (
    control_flow_ops,
    resource_variable_ops,
    while_v2,
)

from memsaver.tf.private import runtimes
from memsaver.tf.private.op_facts import FuncGraph, creation_index

T = TypeVar("T")


class _ControlOutputs(list):
    """A list of control outputs that runs a callback when the graph's trace ends.

    This works because `func_graph_from_py_func` extends the list as its very last step. A scope
    exit callback would not do: it also fires when tracing fails, and at the end of each replica's
    thread under `tf.distribute`.
    """

    def __init__(self, graph: FuncGraph, callback: Callable[[], None]) -> None:
        super().__init__(graph.control_outputs)
        self.graph, self.callback = graph, callback

    def extend(self, more: Iterable[tf.Operation]) -> None:
        self.graph.control_outputs = [*self, *sorted(more, key=creation_index)]
        with self.graph.as_default():
            self.callback()


def is_being_traced(graph: tf.Graph) -> bool:
    """Whether this is a function graph whose side effects `tf.function` has yet to order."""
    return isinstance(graph, func_graph.FuncGraph) and graph.experimental_acd_manager is not None


def when_traced(graph: FuncGraph, callback: Callable[[], None]) -> None:
    """Run `callback` when the trace ends, once the graph has its outputs and its control edges.

    It never runs if tracing fails. A graph has one callback: a later one replaces an earlier one.
    """
    graph.control_outputs = _ControlOutputs(graph, callback)


def awaits_end_of_trace(graph: FuncGraph) -> bool:
    return isinstance(graph.control_outputs, _ControlOutputs)


@functools.cache
def hooks_fire() -> bool:
    """Whether the `before_trace` and `when_traced` hooks work on this TensorFlow.

    Both depend on the order of `tf.function`'s internal steps.
    """
    fired = []

    class Probe(HookedFunction):
        def before_trace(self, graph: FuncGraph) -> None:
            graph.control_outputs = _ControlOutputs(graph, lambda: fired.append(graph))

    with ops.init_scope():
        Probe(lambda: None, "memsaver_probe", autograph=False).get_concrete_function()
    return bool(fired)


def arguments_of(function: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Return the value of each parameter of a `tf.function` call, in order, defaults included."""
    bound = function.function_type.bind_with_defaults(args, kwargs, function._default_values)
    return [bound.arguments[name] for name in bound.signature.parameters if name in bound.arguments]


flatten_up_to = tf.__internal__.nest.flatten_up_to


class HookedFunction(polymorphic_function.Function):
    """A `tf.function` object with hooks that a subclass can override."""

    autograph_info__ = None  # AutoGraph leaves it unconverted, like any `tf.function`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Given this function, a context in which the user's code is traced.
        self.around_trace: Callable[[Any], contextlib.AbstractContextManager[Any]] = (
            contextlib.nullcontext
        )
        self._function_cache: Any = _VariantCache(weakref.WeakMethod(self.variant))

    @classmethod
    def like(cls, function: Any) -> Any:
        """A new, untraced function with the Python code and the options of a `tf.function`."""
        hooked = cls(function.python_function, function.name, **options_of(function))
        return tf.__internal__.decorator.make_decorator(function.python_function, hooked)

    def before_trace(self, graph: FuncGraph) -> None:
        """Called with each new graph, before the user's code runs."""

    def count_of_made_variables(self) -> int:
        return len(self._created_variables or ())

    def is_making_variables(self) -> bool:
        """Whether the current trace has created variables, so that a second one will replace it."""
        return bool(self._created_variables) and self._no_variable_creation_config is None

    def on_running_first_trace(self) -> None:
        """Called if the trace that made variables must run after all, to initialize them."""

    def _initialize_uninitialized_variables(self, initializers: Any) -> None:
        try:
            super()._initialize_uninitialized_variables(initializers)
        except lift_to_graph.UnliftableError:
            self.on_running_first_trace()
            raise

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        concrete = super().get_concrete_function(*args, **kwargs)
        concrete.memsaver_owner = self  # a retrace for the other runtime needs these hooks
        return concrete

    def variant(self) -> Hashable:
        """Return an extra cache key. A trace is reused only while the key stays the same."""

    def _generate_tracing_options(self, *args: Any, **kwargs: Any) -> Any:
        options = super()._generate_tracing_options(*args, **kwargs)
        inner, owner = options.python_function, weakref.ref(self)

        def traced(*args: Any, **kwargs: Any) -> Any:
            if (function := owner()) is None:
                return inner(*args, **kwargs)
            function.before_trace(ops.get_default_graph())
            with function.around_trace(function):
                return inner(*args, **kwargs)

        traced = tf.__internal__.decorator.make_decorator(inner, traced)
        return dataclasses.replace(options, python_function=traced)


class _VariantCache(runtimes.RuntimeCache):
    def __init__(self, variant: Callable[[], Any]) -> None:
        super().__init__()
        self._variant = variant

    def _key(self, context: Any) -> Any:
        context = context or function_cache.FunctionContext()
        return context._replace(context=(context.context, self._variant()()))

    def lookup(self, function_type: Any, context: Any = None) -> Any:
        return super().lookup(function_type, self._key(context))

    def add(self, function: Any, context: Any = None) -> None:
        super().add(function, self._key(context))

    def generalize(self, context: Any, function_type: Any) -> Any:
        return super().generalize(self._key(context), function_type)


def is_tf_function(step: object) -> bool:
    return isinstance(step, polymorphic_function.Function)


def options_of(function: Any) -> dict[str, Any]:
    """The keywords that a `tf.function` was made with."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_attributes": function._attributes,
        "experimental_autograph_options": function._experimental_autograph_options,
    }


def traced_graphs(function: Any) -> list[FuncGraph]:
    """The graphs of a `tf.function`, oldest first."""
    return [concrete.graph for concrete in function._function_cache.values()]


def trace(name: str, function: Callable[..., Any], args: Sequence[Any]) -> FuncGraph:
    """Trace `function` on placeholders like `args`, and return its graph, unregistered."""
    return func_graph.func_graph_from_py_func(name, function, tuple(args), {})


def concrete_function_of(name: str, function: Callable[[], Any]) -> Any:
    """Trace `function` exactly once, and return the concrete function.

    A `tf.function` would trace it twice if it makes variables.
    """
    options = tracing_compilation.TracingOptions(function, name, autograph=False)
    return tracing_compilation.trace_function(tracing_options=options)


def call(concrete: Any, inputs: Sequence[tf.Tensor] = ()) -> Any:
    """Call a concrete function on a flat list of tensors. Open tapes record the call as usual."""
    return concrete._call_flat(list(inputs), concrete.captured_inputs)


def watch_variables(concrete: Any) -> None:
    for variable in concrete.graph.variables:
        resource_variable_ops.variable_accessed(variable)


def unconverted(function: T) -> T:
    """Stop AutoGraph converting a function.

    `do_not_convert` would also switch AutoGraph off for the user's code that the function calls.
    """
    return autograph_api.autograph_artifact(function)


def as_the_caller_converts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert the function with AutoGraph, unless the calling code has disabled AutoGraph."""
    return autograph_api.tf_convert(function, tf.__internal__.autograph.control_status_ctx())


@contextlib.contextmanager
def building_loops(graph: tf.Graph, for_xla: bool) -> Iterator[None]:
    """Make `tf.while_loop` build its loops for XLA, or for the ordinary executor."""
    context = control_flow_ops.XLAControlFlowContext()
    with graph.as_default():
        if for_xla:
            context.Enter()
        try:
            yield
        finally:
            if for_xla:
                context.Exit()


while_loop = while_v2.while_loop  # builds a `While` op, even where v1 control flow is the default
