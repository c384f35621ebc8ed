"""Checkpoints a module by changing it in place, since a wrapper would hide its variables."""

import functools
import inspect
from typing import Any

import tensorflow as tf

from memsaver.core.subclass import derive_in_place, inherited, is_derived, subclass
from memsaver.tf.api.block import as_block, leaves
from memsaver.tf.private import tracing
from memsaver.tf.private.tracking import Trackable


def owns_variables(block: Any) -> bool:
    """Whether TensorFlow tracks `block` or any of its attributes, as it does a variable.

    Lists, tuples and dicts in attributes are searched too. Functions and methods do not count. They
    only use variables, which their owner still tracks.
    """
    if inspect.isroutine(block) or tracing.is_tf_function(block):
        return False
    held = leaves(getattr(block, "__dict__", {}))
    return isinstance(block, Trackable) or any(isinstance(item, Trackable) for item in held)


def checkpoint_module(module: Any) -> Any:
    if not is_derived(module):
        try:
            derive_in_place(module, _checkpointed_class)
        except TypeError as error:
            raise TypeError(
                f"checkpointed() cannot change a {type(module).__name__} in place ({error}), and a "
                "wrapper would hide its variables. Keep the object, and decorate a function that "
                "calls it."
            ) from None
    return module


@functools.cache
def _checkpointed_class(base: Any) -> type:
    call = inspect.getattr_static(base, "__call__")
    if tracing.is_tf_function(call):  # keep it a `tf.function`, so that a SavedModel exports it
        block = as_block(call.python_function, like=call.python_function)
        call = tf.function(block, **tracing.options_of(call))
    else:
        call = as_block(inherited(base, _checkpointed_class, "__call__"), like=base.__call__)
    return subclass(base, _checkpointed_class, {"__call__": call})
