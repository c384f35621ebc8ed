"""Lets another concrete function run in place of the trace that `tf.function` has chosen."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism.function_type import FunctionType, Parameter
from tensorflow.python.eager import context, forwardprop_util
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops import gradients_util

from memsaver.tf.private.op_facts import FuncGraph
from memsaver.tf.private.tracing import HookedFunction, watch_variables

_SHARED_WITH_A_COPY = (
    *("name", "seed", "variables", "structured_input_signature"),
    *("_saveable", "_saving_errors", "memsaver_tie"),
)


class ServedFunction(HookedFunction):
    """A `tf.function` whose subclass can choose which concrete function each call runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _ServingCache(self._function_cache, self)

    @property
    def tracing_lock(self) -> Any:
        """The lock that TensorFlow holds while it chooses a trace, and so during `serve`."""
        return self._lock

    def serve(self, traced: Any) -> Any:
        """Return the concrete function to run in place of `traced`.

        For a trace that has just been made, the result is ignored and the trace itself runs.
        """
        return traced

    def clone(self, fn: Any) -> Any:
        """Return a function like this one that runs the Python function `fn`.

        `strategy.run` makes such a clone, and calls it in place of the original.
        """
        raise NotImplementedError

    def _clone(self, python_function: Any) -> Any:
        return self.clone(python_function or self.python_function)

    def wider_spec(self) -> Any:
        """Return a more general spec to trace the single argument for, or `None` to use its own.

        This works only with `reduce_retracing=True`.
        """


class _ServingCache:
    def __init__(self, cache: Any, owner: ServedFunction) -> None:
        self._cache, self._owner = cache, weakref.proxy(owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def __len__(self) -> int:
        return len(self._cache)

    def __bool__(self) -> bool:
        return True  # TensorFlow does not ask an empty cache to generalize

    def lookup(self, function_type: Any, context: Any = None) -> Any:
        found = self._cache.lookup(self._widened(function_type), context)
        return None if found is None else self._owner.serve(found)

    def add(self, function: Any, context: Any = None) -> None:
        self._cache.add(function, context)
        self._owner.serve(function)

    def generalize(self, context: Any, function_type: Any) -> Any:
        return self._cache.generalize(context, self._widened(function_type))

    def _widened(self, function_type: Any) -> Any:
        if (spec := self._owner.wider_spec()) is None:
            return function_type
        (given,), wide = function_type.parameters.values(), trace_type.from_value(spec)
        if not given.type_constraint.is_subtype_of(wide):
            return function_type
        parameter = Parameter(given.name, given.kind, given.optional, wide)
        return FunctionType([parameter], function_type.captures)


def make_callable_like(
    copy: FuncGraph, source: FuncGraph, counterpart: Callable[[tf.Tensor], tf.Tensor]
) -> None:
    """Give `copy` the captures, outputs and attributes that it needs to be called like `source`."""

    def mapped(nest: Any) -> Any:
        return tf.nest.map_structure(
            lambda t: counterpart(t) if tf.is_symbolic_tensor(t) else t,
            nest,
            expand_composites=True,
        )

    old, new = source.function_captures, copy.function_captures
    for key, inner in old.by_val_internal.items():
        new.add_or_replace(key, old.by_val_external[key], mapped(inner), old.by_val_tracetype[key])
    for key, inner in old.by_ref_internal.items():
        outer, kind = old.by_ref_external[key], old.by_ref_tracetype[key]
        new.add_or_replace(key, outer, mapped(inner), kind, is_by_ref=True)
    new.control = old.control
    copy.structured_outputs = mapped(source.structured_outputs)
    for name in _SHARED_WITH_A_COPY:
        if hasattr(source, name):
            setattr(copy, name, getattr(source, name))


def function_like(traced: Any, graph: FuncGraph) -> Any:
    """Return a concrete function that runs `graph`, and takes the same arguments as `traced`."""
    # `tf.function` sets this only after the end-of-trace hook, in which the graph was copied.
    graph.collective_manager_ids_used = getattr(traced.graph, "collective_manager_ids_used", [])
    function = ConcreteFunction.from_func_graph(
        graph, traced.function_type, traced._attrs, shared_func_graph=False
    )
    function._garbage_collector.release()  # as `tf.function` does, and does again on each call
    tracing_compilation._set_arg_keywords(function)
    function.__class__ = type(traced)
    return function


def recording(function: Any, inputs: list[tf.Tensor]) -> Hashable:
    """Return a key for how the open tapes and accumulators would record this eager call.

    TensorFlow keeps separate kernels, and so separate random state, for each key. As a side effect,
    open tapes watch the function's variables, as they would in the call itself.
    """
    watch_variables(function)
    order = gradients_util.PossibleTapeGradientTypes(inputs)
    return order, order and forwardprop_util.pack_tangents(inputs).indices


def session_config() -> tf.compat.v1.ConfigProto:
    """Return a new session config with the devices and the settings of eager execution."""
    return context.context().config


def seeding() -> object:
    """Return an object that is replaced whenever `tf.random.set_seed` restarts seeded kernels."""
    return getattr(context.context(), "_rng", None)
