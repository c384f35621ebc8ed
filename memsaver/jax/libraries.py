"""Lets `jit`, `grad` and `value_and_grad` take the objects of Flax NNX and of Equinox.

Each library has its own `jit`, which takes its objects apart, calls a `jax.jit`, and puts the
results back. memsaver uses that very function, with a planned `jit` inside it.
"""

import enum
import functools
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from memsaver.jax import private
from memsaver.jax.traced import Options
from memsaver.jax.whole import PlannedJit
from memsaver.planning import Plan
from memsaver.planning.request import Request

# `eqx.filter_jit` has none of these. Whoever passes one has written the step for `jax.jit`.
_NOT_FOR_EQUINOX = {
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("in_shardings", "out_shardings"),
}


class Library(enum.Enum):
    NONE = "jax"
    NNX = "flax.nnx"
    EQUINOX = "equinox"

    @property
    def module(self) -> Any:
        """The library's module, or `None` if it has not been imported."""
        return sys.modules.get(self.value)


def _library_of(arguments: Sequence[Any]) -> Library:
    """Return the library whose objects are among the arguments, or nested in them.

    NNX's `State` does not count, as it is what a step written for `jax.jit` takes.
    """
    nnx, equinox = Library.NNX.module, Library.EQUINOX.module
    if not (nnx or equinox):
        return Library.NONE
    of_nnx = (nnx.Pytree, nnx.Variable) if nnx else ()
    of_equinox = (equinox.Module,) if equinox else ()
    whole = (*of_nnx, *of_equinox, *([nnx.State] if nnx else []))
    leaves = jax.tree.leaves(arguments, lambda node: isinstance(node, whole))
    if any(isinstance(leaf, of_nnx) for leaf in leaves):
        return Library.NNX
    return Library.EQUINOX if any(isinstance(leaf, of_equinox) for leaf in leaves) else Library.NONE


def _has_a_float_beside_modules(tree: Any) -> bool:
    """`eqx.filter_grad` would give such a number no gradient, while `jax.grad` gives it one."""
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, Library.EQUINOX.module.Module))
    return any(isinstance(leaf, float) for leaf in leaves)


def gradient_of(name: str, fun: Any, argnums: Any, *others: Any, **keywords: Any) -> Callable:
    """Return `jax.grad` or `jax.value_and_grad` of `fun`, by `name`, or a library's counterpart."""
    named = keywords | dict(zip(("has_aux", "holomorphic", "allow_int"), others, strict=False))
    if _holds_nnx_option(argnums, "DiffState"):
        return getattr(Library.NNX.module, name)(fun, argnums=argnums, **named)
    for_arrays = getattr(jax, name)(fun, argnums, *others, **keywords)

    @functools.wraps(for_arrays)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        chosen = for_arrays
        if _library_of([*args, *kwargs.values()]) is Library.NNX:
            chosen = getattr(Library.NNX.module, name)(fun, argnums=argnums, **named)
        elif (
            argnums == 0
            and _library_of(args[:1]) is Library.EQUINOX
            and not _has_a_float_beside_modules(args[0])
        ):
            chosen = getattr(Library.EQUINOX.module, f"filter_{name}")(fun, **named)
        return chosen(*args, **kwargs)

    return gradient


def _holds_nnx_option(options: Any, class_name: str) -> bool:
    kind = getattr(Library.NNX.module, class_name, ())
    leaves = jax.tree.leaves(options, lambda node: isinstance(node, kind))
    return any(isinstance(leaf, kind) for leaf in leaves)


class Jit:
    """What `memsaver.jax.jit` returns: `jax.jit`, `nnx.jit` or `eqx.filter_jit`, under a plan.

    Its keywords say which, or else the arguments of each call.
    """

    def __init__(self, fn: Callable[..., Any], request: Request, keywords: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.request, self.keywords = fn, request, keywords
        self._memsaver_jax = Options(request)
        self._jits: dict[Library, Any] = {}
        self._planned: list[PlannedJit] = []
        self._is_of_equinox = _library_of([getattr(fn, "__self__", fn)]) is Library.EQUINOX
        self._fixed: Library | None = None
        if "donate" in keywords:
            self._fixed = Library.EQUINOX
        elif keywords.keys() & {"graph", "graph_updates"} or _holds_nnx_option(
            list(keywords.values()), "StateSharding"
        ):
            self._fixed = Library.NNX
        if self._fixed and not self._fixed.module:
            raise TypeError(f"these keywords are for {self._fixed.value}, which is not imported")
        self._jit_for((), {})  # so that a bad keyword is refused at once

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit_for(args, kwargs)(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jit":
        """Return `self`. A copy of a `jax.jit` also shares its function and its executables."""
        return self

    def __reduce__(self) -> tuple:
        return Jit, (self.fn, self.request, self.keywords)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._library(args, kwargs) is Library.EQUINOX:  # whose `filter_jit` has no `trace`
            return self._jit_for((), {}).trace(*args, **kwargs)
        return self._jit_for(args, kwargs).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit_for(args, kwargs).lower(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        if (library := self._library(args, kwargs)) is Library.EQUINOX:
            return library.module.filter_eval_shape(self.fn, *args, **kwargs)
        return self._jit_for(args, kwargs).eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        for planned in self._planned:
            planned.clear_cache()

    def plan(self, args: tuple, request: Request, device: str | None) -> Plan:
        """Return a plan for these arguments, without applying it."""
        if (library := self._library(args, {})) is Library.NONE:
            return self._jit_for(args, {}).plan(args, request, device)
        if library is Library.EQUINOX:  # which takes anything but an array for static
            args = jax.tree.map(_as_array_without_memory, args)
        probes: list[_Probe] = []

        def probe(fn: Callable[..., Any], keywords: dict[str, Any]) -> _Probe:
            probes.append(_Probe(PlannedJit(fn, request, keywords), device))
            return probes[0]

        self._library_jit(library, probe).lower(*args)
        assert probes[0].plan
        return probes[0].plan

    def _library(self, args: tuple, kwargs: dict[str, Any]) -> Library:
        found = self._fixed or _library_of([*args, *kwargs.values()])
        if found is Library.NONE and self._is_of_equinox:
            found = Library.EQUINOX
        is_for_jax = (
            found is Library.EQUINOX and not self._fixed and self.keywords.keys() & _NOT_FOR_EQUINOX
        )
        return Library.NONE if is_for_jax else found

    def _jit_for(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (library := self._library(args, kwargs)) not in self._jits:
            self._jits[library] = self._library_jit(library, self._planned_jit)
        return self._jits[library]

    def _planned_jit(self, fn: Callable[..., Any], keywords: dict[str, Any]) -> PlannedJit:
        self._planned.append(PlannedJit(fn, self.request, keywords, self._memsaver_jax))
        return self._planned[-1]

    def _library_jit(self, library: Library, jit: Callable[[Any, dict[str, Any]], Any]) -> Any:
        """Return the library's jitted function, with what `jit` makes in place of its `jax.jit`."""
        if library is Library.NONE:
            return jit(self.fn, self.keywords)
        keywords = dict(self.keywords)
        options = {"compiler_options": keywords.pop("compiler_options", None)}
        wrap = library.module.jit if library is Library.NNX else library.module.filter_jit
        wrapper = wrap(self.fn, **keywords)
        private.replace_inner_jit(wrapper, lambda fn, own: jit(fn, own | options))
        return wrapper


@dataclass(eq=False)
class _Probe:
    """Stands in for the `jax.jit` inside a library's, and plans what it is asked to lower."""

    planned: PlannedJit
    device: str | None
    plan: Plan | None = None

    def lower(self, *args: Any) -> None:
        self.plan = self.planned.plan(args, self.planned.request, self.device)


def _as_array_without_memory(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.numpy.zeros(leaf.shape, leaf.dtype)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
