"""Tracking the Python objects that a function can write to while it is traced.

A function may leave arrays behind: batch statistics in a module, a loss in a list. If memsaver has
traced that function, those are tracers, which become invalid when the trace ends. This module finds
them, so that they can be returned from the trace and put back as real values.
"""

import contextlib
import functools
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from memsaver.jax import private

# The most objects to visit, and the longest container to enter, so that a dataset in a closure does
# not slow every trace down. A tracer stored beyond these limits is not replaced, and JAX raises an
# error when it is used.
_MOST_OBJECTS, _MOST_ITEMS = 100_000, 10_000
_LIBRARIES = frozenset({"jax", "jaxlib", "memsaver", "numpy", "tensorflow", "torch"})
_NOT_ENTERED = _LIBRARIES | sys.stdlib_module_names
_ATOMS = (str, bytes, int, float, complex, type(None), types.ModuleType)
_CONTAINERS = (dict, list, deque, set)


class _Global(str):
    """The name of a global variable, as a key of a function that uses it."""


class Slot:
    """A place that holds one value: a key of a dict, an index of a list, or an attribute."""

    def __init__(self, owner: Any, key: Any) -> None:
        self._owner, self._key = owner, key

    def set(self, value: Any) -> None:
        """Store the value, bypassing the owner's own setters, which a frozen object makes raise."""
        owner, key = self._owner, self._key
        if isinstance(key, _Global):
            owner.__globals__[str(key)] = value
        elif isinstance(owner, functools.partial):
            partial: Any = functools.partial
            func, _, *rest = partial.__reduce__(owner)[2]
            partial.__setstate__(owner, (func, value or (), *rest))
        elif container := next((c for c in (dict, list, deque) if isinstance(owner, c)), None):
            container.__setitem__(owner, key, value)
        else:
            (type if isinstance(owner, type) else object).__setattr__(owner, key, value)


class PythonState:
    """A snapshot of the objects reachable from `roots` through containers, attributes and closures.

    It finds the tracers that a call has left in those objects, and can undo the call's writes.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._before = list(_reachable(self._roots))
        self._guards = _open_guards(self._before)
        generators = [random, np.random, *(owner for owner, _ in self._before)]
        self._rewinds = list(filter(None, map(_rewinder, generators)))

    @property
    def has_an_iterator(self) -> bool:
        """Whether an iterator can be reached. `restore` cannot put its items back."""
        return any(issubclass(type(owner), Iterator) for owner, _ in self._before)

    def enter_trace(self) -> None:
        """Let the current trace write to the Flax NNX objects that were writable before it."""
        for guard in self._guards:
            private.move_nnx_guard_here(guard)

    def take_tracers(self, returned: list[Any]) -> tuple[list[Slot], list[Any], Any]:
        """Empty the places that hold tracers of the current trace, also those inside `returned`.

        Returns the places, and what they held as the leaves and the structure of a pytree. Only
        what cannot be changed in place, such as a tuple, is taken apart. So dicts keep their order,
        and an object that the function both changes and returns stays one object.
        """
        reached = list(_reachable([returned, *self._roots]))
        self._guards = _open_guards(reached)  # the call may have made more
        mutable = {id(owner) for owner, entries in reached if _is_mutable(owner, entries)}
        before = {id(owner): entries for owner, entries in self._before}

        def is_leaf(value: Any) -> bool:
            return id(value) in mutable

        slots, values = [], []
        for owner, entries in reached:
            for key, value in entries.items() if is_leaf(owner) else ():
                is_new = before.get(id(owner), {}).get(key) is not value
                leaves = jax.tree.leaves(value, is_leaf) if is_new else ()
                if any(map(private.is_of_the_current_trace, leaves)):
                    slots.append(Slot(owner, key))
                    values.append(value)
        leaves, structure = jax.tree.flatten(values, is_leaf)
        for slot in slots:
            slot.set(None)
        return slots, leaves, structure

    def restore(self) -> None:
        """Undo the writes since the snapshot, and rewind Python's and NumPy's random generators."""
        for owner, entries in self._before:
            now = _entries(owner)
            is_same = now.keys() == entries.keys() and all(now[k] is entries[k] for k in now)
            if _is_mutable(owner, entries) and not is_same:
                _set_entries(owner, entries, now)
        for rewind in self._rewinds:
            rewind()


def holds_arrays(owner: Any, kinds: tuple[type, ...]) -> bool:
    """Whether an array of one of these types is among the object's attributes, at any depth."""
    held = (value for _, entries in _reachable([owner]) for value in entries.values())
    return any(isinstance(value, kinds) for value in held)


def _rewinder(source: Any) -> Callable[[], None] | None:
    """Return a function that undoes later draws from a Python or NumPy generator, or `None`."""
    if source is random or type(source) is random.Random:
        return functools.partial(source.setstate, source.getstate())
    if source is np.random or isinstance(source, np.random.RandomState):
        return functools.partial(source.set_state, source.get_state(legacy=False))
    if isinstance(source, np.random.Generator):
        return functools.partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    return None


def _open_guards(reached: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [owner for owner, _ in reached if private.is_nnx_trace_guard(owner) and owner.is_valid()]


def _reachable(roots: list[Any]) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Yield each reachable object that can hold others, with a dict of what it holds."""
    queue, seen = list(roots), set()
    for owner in queue:
        if isinstance(owner, _ATOMS) or id(owner) in seen:
            continue
        seen.add(id(owner))
        if isinstance(owner, (*_CONTAINERS, tuple)) and len(owner) > _MOST_ITEMS:
            continue
        entries = _entries(owner)
        yield owner, entries
        queue += list(entries.values())[: max(_MOST_OBJECTS - len(queue), 0)]


def _entries(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    if isinstance(owner, list | deque | tuple | set):
        return dict(enumerate(owner))
    if isinstance(owner, types.CellType):
        return _attributes(owner, ["cell_contents"])
    if isinstance(owner, types.MethodType):
        return _attributes(owner, ["__self__", "__func__"])
    if isinstance(owner, functools.partial):
        return _attributes(owner, ["func", "args", "keywords"])
    if isinstance(owner, types.FunctionType):
        own = _attributes(owner, ["__closure__", "__defaults__", "__kwdefaults__"])
        return own | dict(_globals_named_by(owner))
    if isinstance(owner, type):
        own = {} if _package_of(owner.__module__) in _NOT_ENTERED else dict(vars(owner))
        return {k: v for k, v in own.items() if not (k.startswith("__") or callable(v))}
    is_library = _package_of(type(owner).__module__) in _NOT_ENTERED
    if is_library and not isinstance(owner, types.SimpleNamespace):
        return {}
    return _attributes(owner, ["__dict__", *_slot_names(type(owner))])


def _globals_named_by(function: types.FunctionType) -> Iterator[tuple[_Global, Any]]:
    """Yield the name and value of each global that a function uses, or none if it is a library's.

    A global that is itself a function of another module is left out, or that module's whole library
    would be walked.
    """
    is_library = _package_of(function.__globals__.get("__name__")) in _NOT_ENTERED
    for name in () if is_library else _names_in(function.__code__):
        if name not in function.__globals__:
            continue
        found = function.__globals__[name]
        if not inspect.isfunction(found) or found.__globals__ is function.__globals__:
            yield _Global(name), found


def _names_in(code: types.CodeType) -> list[str]:
    """Return the names that code uses, also in its lambdas, inner functions and comprehensions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _slot_names(cls: type) -> list[str]:
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    members = (item for namespace in slotted for item in namespace.items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _attributes(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot, an empty cell
            found[name] = object.__getattribute__(owner, name)
    return found


def _is_mutable(owner: Any, entries: dict[Any, Any]) -> bool:
    is_open = bool(entries) or isinstance(owner, _CONTAINERS)
    return is_open and not isinstance(owner, tuple | types.MethodType)


def _set_entries(owner: Any, entries: dict[Any, Any], now: dict[Any, Any]) -> None:
    if isinstance(owner, list | deque):
        owner.clear()
        owner.extend(entries.values())
    elif isinstance(owner, dict | set):
        owner.clear()
        owner.update(entries if isinstance(owner, dict) else entries.values())
    else:
        for key, value in entries.items():
            if key not in now or now[key] is not value:
                Slot(owner, key).set(value)
