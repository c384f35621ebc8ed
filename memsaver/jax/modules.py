"""`checkpointed` for a callable object that holds weights, which a wrapper function would hide."""

import copy
import functools
import inspect
import sys
from typing import Any

import jax
import numpy as np

from memsaver.core.subclass import inherited, is_derived, set_class, subclass
from memsaver.core.wrapping import named_like
from memsaver.jax import private
from memsaver.jax.blocks import as_block
from memsaver.jax.python_state import holds_arrays

_call_as_a_block = as_block(lambda block, /, *args, **kwargs: block(*args, **kwargs))


def holds_weights(block: Any) -> bool:
    """Return whether `block` is an object that owns weights.

    Functions and methods do not count. They only use weights, which their owner goes on holding.
    """
    if any(_is_module(block, library) for library in ("equinox", "flax.linen", "flax.nnx")):
        return True  # first, as `isroutine` takes a module with `__get__` for a method
    if inspect.isroutine(block) or isinstance(block, jax.stages.Wrapped):
        return False
    if _is_pytree(block):
        return bool(jax.tree.leaves(block))
    # An object that has only NumPy arrays may be TensorFlow's, if that is imported.
    kinds = (jax.Array,) if "tensorflow" in sys.modules else (jax.Array, np.ndarray)
    return not isinstance(block, functools.partial) and holds_arrays(block, kinds)


def checkpoint_module(module: Any) -> Any:
    """Make the module recompute its activations, and return it.

    It is changed in place where possible. A module that its library treats as immutable is copied
    first, and any other pytree is wrapped in a `CheckpointedTree`.
    """
    if is_derived(module) or isinstance(module, CheckpointedTree):
        return module
    derive = _checkpointed_class
    if _is_module(module, "equinox"):
        module = copy.copy(module)
    elif _is_module(module, "flax.linen"):
        # Inside a parent's method it has been registered under that parent already.
        if module.parent is None and module.scope is None:
            module = private.linen_twin(module)
    elif _is_module(module, "flax.nnx"):
        derive = _checkpointed_class if _is_pytree(module) else _checkpointed_graph_class
    elif _is_pytree(module):  # a subclass would not be registered as a pytree
        return CheckpointedTree(module)
    try:
        set_class(module, derive(module.__class__))
    except TypeError as error:
        raise TypeError(
            f"checkpointed() cannot change a {type(module).__name__} in place ({error}), and a "
            "wrapper would hide its weights. Keep the object, and decorate a function that "
            "calls it."
        ) from None
    return module


@jax.tree_util.register_pytree_with_keys_class
class CheckpointedTree:
    """Checkpoints a callable pytree. It has the leaves and the attributes of the original."""

    def __init__(self, block: Any) -> None:
        vars(self)["block"] = block

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_as_a_block(self.block, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "block" or name.startswith("__"):  # `block` is unset during a copy
            raise AttributeError(name)
        return getattr(self.block, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.block, name, value)

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        return [(jax.tree_util.GetAttrKey("block"), self.block)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "CheckpointedTree":
        return cls(*children)


def _is_module(block: Any, library: str) -> bool:
    return library in sys.modules and isinstance(block, sys.modules[library].Module)


def _is_pytree(block: Any) -> bool:
    return not jax.tree_util.all_leaves([block])


def _with_recomputing_call(base: type, derive: Any, **class_keywords: Any) -> type:
    call = as_block(inherited(base, derive, "__call__"))
    cls: Any = subclass(base, derive, {}, **class_keywords)
    # Set after the class is made, or Linen would wrap it too, and record each call twice.
    cls.__call__ = named_like(base.__call__, call)
    return cls


@functools.cache
def _checkpointed_class(base: type) -> type:
    return _with_recomputing_call(base, _checkpointed_class)


@functools.cache
def _checkpointed_graph_class(base: type) -> type:
    """Return the checkpointed subclass of a Flax NNX module that is not a pytree.

    NNX makes every subclass a pytree, unless it is told not to.
    """
    return _with_recomputing_call(base, _checkpointed_graph_class, pytree=False)
