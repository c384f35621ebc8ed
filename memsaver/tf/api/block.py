"""Runs a function as a gradient checkpointing block, in eager code or in a graph."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.core.wrapping import named_like
from memsaver.tf.api import pipeline, reuse
from memsaver.tf.blocks import lazy_gradient, recording
from memsaver.tf.graph import state
from memsaver.tf.private import op_facts, tapes, tracing


def as_block(fn: Callable[..., Any], *, like: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` so that each call is a checkpointed block. `like` gives the name and signature."""

    # AutoGraph converts this wrapper, and through it `fn`, exactly when it would have converted
    # `fn`. It goes no further into memsaver: it converts no constructor and no `with` method.
    def block(*args: Any, **kwargs: Any) -> Any:
        with _Block():
            return _warn_if_symbolic(fn(*args, **kwargs))

    return named_like(like, block)


def leaves(nest: Any) -> Iterator[Any]:
    """Yield the leaves of nested lists, tuples and dicts.

    Unlike `tf.nest.flatten`, this accepts unsortable dict keys and a list that contains itself.
    """
    waiting, seen = [nest], set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, list | tuple | dict):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            waiting.extend(item.values() if isinstance(item, dict) else item)


@tracing.unconverted
def _warn_if_symbolic(result: Any) -> Any:
    """Return `result`, with a warning if it shows that the block is building a Functional model.

    Such a model records the layers that were called and not the code that called them, so the
    checkpointing is lost.
    """
    # The class is matched by name, since Keras 3 and Keras 2 each have their own.
    if any(cls.__name__ == "KerasTensor" for leaf in leaves(result) for cls in type(leaf).__mro__):
        warnings.warn(
            "This checkpointed function saves no memory: it builds part of a Functional model, "
            "which then calls the layers without it. Make that part a model, as in "
            "checkpointed(keras.Model(inputs, block(inputs))), or use memsaver.checkpoint_model.",
            NothingSavedWarning,
            stacklevel=3,
        )
    return result


class _Block:
    def __enter__(self) -> None:
        self._scope: contextlib.AbstractContextManager[None]
        if not tf.executing_eagerly():
            self._scope = _graph_block(tf.compat.v1.get_default_graph())
        elif tapes.is_recording():
            self._scope = recording.block()
        else:
            self._scope = contextlib.nullcontext()
        self._scope.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)


@contextlib.contextmanager
def _graph_block(graph: tf.Graph) -> Iterator[None]:
    first = op_facts.op_count(graph)
    with state.block(graph):
        yield
    ops = op_facts.ops_since(graph, first)
    reuse.tie_to_runtime(graph)
    lazy_gradient.attach(graph, ops)
    if tracing.is_being_traced(graph):
        pipeline.plan_blocks_when_traced(graph)
    elif not graph.building_function and _is_on_a_tape(ops):
        warnings.warn(
            "A checkpointed block saves no memory under a GradientTape in a tf.Graph. "
            "Use tf.gradients there, or move the step into a tf.function.",
            NothingSavedWarning,
            stacklevel=1,
        )


def _is_on_a_tape(ops: list[tf.Operation]) -> bool:
    return tapes.is_on_a_tape([tensor for op in ops for tensor in op.outputs])
