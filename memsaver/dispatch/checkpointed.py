"""`checkpointed`: keep the inputs of a block and recompute its inside."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from memsaver.core.wrapping import named_like
from memsaver.dispatch import choosing
from memsaver.keras import versions
from memsaver.keras.layers import checkpoint_layer

F = TypeVar("F", bound=Callable[..., Any])


@choosing.unconverted
def checkpointed(fn_or_layer: F) -> F:
    """Apply gradient checkpointing to a function, a method, a layer or a module.

    The block keeps its inputs, and recomputes its activations in the backward pass. It works on
    PyTorch and JAX, and on TensorFlow under a `GradientTape` (eagerly, in a `tf.function` or under
    XLA) or `tf.gradients`. Its Python runs once for each call and only pure ops run again, so
    random masks, moving statistics and gradients are the same as without it.

    Args:
        fn_or_layer: A function or a method, which is wrapped. Or an object that owns variables,
            which is changed in place and returned, so that it keeps them, its name and its weights
            files: a PyTorch module, a layer or a model of Keras 3 or Keras 2, a `tf.Module` or a
            loaded SavedModel.
            A layer is still checkpointed when a process that has imported memsaver loads it.
            A module of Flax or Equinox, or any other callable pytree, is returned as one too.

    >>> @memsaver.checkpointed
    ... def block(x):
    ...     return tf.sin(tf.sin(x))
    >>> x = tf.Variable(0.0)
    >>> with tf.GradientTape() as tape:
    ...     y = block(x)
    >>> float(tape.gradient(y, x))
    1.0
    >>> layer = keras.layers.Dense(8)
    >>> memsaver.checkpointed(layer) is layer
    True
    """
    if isinstance(fn_or_layer, staticmethod | classmethod):
        return cast(F, type(fn_or_layer)(checkpointed(fn_or_layer.__func__)))
    _check_is_a_block(fn_or_layer)
    if versions.keras_of(fn_or_layer):
        return checkpoint_layer(fn_or_layer)
    for framework in choosing.in_use():
        if (module := framework.checkpoint_module(fn_or_layer)) is not None:
            return module
    return cast(F, _as_block(fn_or_layer))


def _as_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function for whichever framework is recording when it is called."""
    block_on = functools.cache(lambda framework: framework.as_block(fn))

    @choosing.unconverted
    def for_this_call(args: Any) -> Callable[..., Any]:
        framework: Any = choosing.recording(args)
        return block_on(framework) if framework else fn

    def block(*args: Any, **kwargs: Any) -> Any:
        return for_this_call((args, kwargs))(*args, **kwargs)

    return named_like(fn, block)


def _check_is_a_block(fn: object) -> None:
    if isinstance(fn, type):
        raise TypeError(
            f"checkpointed() takes a function or a layer, got the class {fn.__name__}. Pass an "
            f"instance, checkpointed({fn.__name__}(...)), or decorate its `call` method."
        )
    if not callable(fn):
        hint = "Pass the block itself and then call the result: checkpointed(block)(x)."
        if isinstance(fn, list | tuple):
            hint = "Wrap each one, or make one block of them with keras.Sequential."
        raise TypeError(
            f"checkpointed() takes a function or a layer, got {type(fn).__name__}. {hint}"
        )
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_kind(fn) for is_kind in kinds):
        raise TypeError(
            "checkpointed() cannot take a generator or a coroutine, whose ops run after the call "
            "has returned. Decorate a plain function that it calls."
        )
