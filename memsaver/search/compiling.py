"""Compiling with Numba, behind a disk cache that may be missing, full or damaged."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from memsaver.core import progress

F = TypeVar("F", bound=Callable[..., Any])

# Numba compiles a function once for each type of its arguments, so indices are widened to one.
int64 = cast(Callable[[Any], int], np.int64)


class _ShowsCompiles(event.Listener):
    """Shows a progress message while Numba compiles the search.

    Numba sends an event for each function that is in no cache. The events nest, and only the
    outermost is shown.
    """

    def __init__(self) -> None:
        self._shown: list[contextlib.ExitStack] = []

    def on_start(self, started: Any) -> None:
        self._shown.append(stack := contextlib.ExitStack())
        function = started.data["dispatcher"].py_func
        if len(self._shown) == 1 and function.__module__.startswith(__package__):
            stack.enter_context(progress.busy("compiling the planner, on its first use only"))

    def on_end(self, ended: Any) -> None:
        if self._shown:
            self._shown.pop().close()


event.register("numba:compile", _ShowsCompiles())


class CachedFunction:
    """A function that Python calls, compiled on its first call or loaded from Numba's disk cache.

    Compiled code cannot call a `CachedFunction`. The `jit` functions that it calls are cached as
    part of it.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self.dispatcher: Any = None

    def __call__(self, *args: Any) -> Any:
        if self.dispatcher is None:
            try:
                self.dispatcher = self._through_the_cache(tuple(map(numba.typeof, args)))
            except (RuntimeError, OSError):  # no folder can be written
                self.dispatcher = numba.njit(**self._options)(self._function)
        return self.dispatcher(*args)

    def _through_the_cache(self, signature: tuple[Any, ...]) -> Any:
        dispatcher: Any = numba.njit(cache=True, **self._options)(self._function)
        try:
            dispatcher.compile(signature)
        except Exception:  # unpickling a damaged file can raise anything
            if not dispatcher.signatures:  # or else the code is there, and only saving it failed
                dispatcher.recompile()  # which empties this function's cache
                dispatcher.compile(signature)
        return dispatcher


def cached(**options: Any) -> Callable[[F], F]:
    """Like `numba.njit(cache=True)`, but compiles anew where the cache cannot be used."""

    def decorate(function: F) -> F:
        return cast(F, CachedFunction(function, options))

    return decorate


def jit(**options: Any) -> Callable[[F], F]:
    """`numba.njit`, for a function that only compiled code calls."""
    return cast(Callable[[F], F], numba.njit(**options))
