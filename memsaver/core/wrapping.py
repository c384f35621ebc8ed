"""Makes a wrapper look like the function that it wraps, to frameworks that inspect it."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


def named_like(like: Callable[..., Any], block: Callable[..., Any]) -> Callable[..., Any]:
    """Give `block` the name and the signature of `like`, and return it."""
    # Copy attributes only from a function. Those of a callable object are state, and would go
    # stale.
    functools.update_wrapper(block, like, updated=("__dict__",) if inspect.isfunction(like) else ())
    # Keras 2 does not follow `__wrapped__` to see whether to pass `training` and `mask`.
    with contextlib.suppress(ValueError):  # a built-in may have no signature
        vars(block)["__signature__"] = inspect.signature(like)
    return block
