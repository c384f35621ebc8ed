"""Letting another function serve a call in place of the trace that `tf.function` has chosen."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism.function_type import FunctionType, Parameter
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from memsaver.tf.private.op_facts import FuncGraph
from memsaver.tf.private.tracing import HookedFunction

_SHARED_WITH_A_COPY = (
    *("name", "seed", "variables", "structured_input_signature"),
    *("_saveable", "_saving_errors", "memsaver_tie"),
)


class ServedFunction(HookedFunction):
    """A `tf.function` whose subclass has the last word on what runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _ServingCache(self._function_cache, self)

    @property
    def tracing_lock(self) -> Any:
        """TensorFlow holds this while it chooses a trace, and so during `serve`."""
        return self._lock

    def serve(self, traced: Any) -> Any:
        """The concrete function to run in place of this trace. A new trace always runs itself."""
        return traced

    def wider_spec(self) -> Any:
        """The specs to trace the only argument for, if not its own. Needs `reduce_retracing`."""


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
    """Give the copy of a finished graph all that it takes to call it as the source is called."""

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
    """A concrete function that runs this graph, and is called as `traced` is."""
    # `tf.function` lists these only after the hook in which the graph was copied.
    graph.collective_manager_ids_used = getattr(traced.graph, "collective_manager_ids_used", [])
    function = ConcreteFunction.from_func_graph(
        graph, traced.function_type, traced._attrs, shared_func_graph=False
    )
    function._garbage_collector.release()  # as `tf.function` does, and does again on each call
    tracing_compilation._set_arg_keywords(function)
    function.__class__ = type(traced)
    return function


def seeding() -> object:
    """Stays the same object until `tf.random.set_seed` starts all seeded kernels afresh."""
    return getattr(context.context(), "_rng", None)
