"""Tracking the Python objects that a function can write to while it is traced.

A function may leave arrays behind: batch statistics in a module, a loss in a list. If memsaver has
traced that function, those are tracers, which become invalid when the trace ends. This module finds
them, so that they can be returned from the trace and put back as real values.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from memsaver.jax import private

# The most objects to visit, and the longest container to enter, so that a dataset in a closure does
# not slow every trace down. A tracer stored beyond these limits is not replaced, and JAX raises an
# error when it is used.
_MOST_OBJECTS, _MOST_ITEMS = 100_000, 10_000
_LIBRARIES = frozenset({"jax", "jaxlib", "memsaver", "numpy", "tensorflow", "torch"})
_NOT_ENTERED = _LIBRARIES | sys.stdlib_module_names
_ATOMS = (str, bytes, int, float, complex, type(None), type, types.ModuleType)


class Slot:
    """A place that holds one value: a key of a dict, an index of a list, or an attribute."""

    def __init__(self, owner: Any, key: Any) -> None:
        self._owner, self._key = owner, key

    def set(self, value: Any) -> None:
        if isinstance(self._owner, dict | list):
            self._owner[self._key] = value
        else:  # a frozen object refuses `setattr`
            object.__setattr__(self._owner, self._key, value)


class PythonState:
    """The objects that can be reached from `roots` through containers, attributes and closures."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._before = list(_reachable(self._roots))
        self._guards = _open_guards(self._before)

    def enter_trace(self) -> None:
        """Let the current trace write to the Flax NNX objects that were writable before it."""
        for guard in self._guards:
            private.move_nnx_guard_here(guard)

    def take_tracers(self) -> tuple[list[Slot], list[Any]]:
        """Empty the places that hold tracers of the current trace, and return what they held."""
        reached = list(_reachable(self._roots))
        self._guards = _open_guards(reached)  # the call may have made new NNX objects
        slots, values = [], []
        for owner, entries in reached:
            for key, value in entries.items() if _is_mutable(owner) else ():
                if _holds_a_tracer(value):
                    slots.append(Slot(owner, key))
                    values.append(value)
                    slots[-1].set(None)
        return slots, values

    def restore(self) -> None:
        """Undo what has been written since this object was made."""
        for owner, entries in self._before:
            now = _entries(owner)
            is_same = now.keys() == entries.keys() and all(now[k] is entries[k] for k in now)
            if _is_mutable(owner) and not is_same:
                _set_entries(owner, entries)


def holds_arrays(owner: Any) -> bool:
    """Return whether a JAX array is among the object's attributes, at any depth."""
    held = (value for _, entries in _reachable([owner]) for value in entries.values())
    return any(isinstance(value, jax.Array) for value in held)


def _open_guards(reached: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [owner for owner, _ in reached if private.is_nnx_trace_guard(owner) and owner.is_valid()]


def _holds_a_tracer(value: Any) -> bool:
    """Return whether the value is a tracer of the current trace, or a tuple that contains one.

    A tuple cannot be changed in place, so it is replaced whole.
    """
    if isinstance(value, tuple):
        return any(map(_holds_a_tracer, value))
    return private.is_of_the_current_trace(value)


def _reachable(roots: list[Any]) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Yield each reachable object that can hold others, with a dict of what it holds."""
    queue, seen = list(roots), set()
    for owner in queue:
        if isinstance(owner, _ATOMS) or id(owner) in seen:
            continue
        seen.add(id(owner))
        if isinstance(owner, dict | list | tuple | set) and len(owner) > _MOST_ITEMS:
            continue
        entries = _entries(owner)
        if entries or isinstance(owner, dict | list | set):
            yield owner, entries
        queue += list(entries.values())[: max(_MOST_OBJECTS - len(queue), 0)]


def _entries(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    if isinstance(owner, list | tuple | set):
        return dict(enumerate(owner))
    if isinstance(owner, types.CellType):
        return _attributes(owner, ["cell_contents"])
    if isinstance(owner, types.MethodType):
        return _attributes(owner, ["__self__", "__func__"])
    if isinstance(owner, functools.partial):
        return _attributes(owner, ["func", "args", "keywords"])
    if isinstance(owner, types.FunctionType):
        own = owner.__closure__, owner.__defaults__, owner.__kwdefaults__
        return dict(enumerate([*own, *_globals_named_by(owner)]))
    is_library = _package_of(type(owner).__module__) in _NOT_ENTERED
    if is_library and not isinstance(owner, types.SimpleNamespace):
        return {}
    return _attributes(owner, ["__dict__", *_slot_names(type(owner))])


def _globals_named_by(function: types.FunctionType) -> Iterator[Any]:
    """Yield the globals that a function's code names, unless the function is a library's.

    Functions of other modules are left out, or their whole libraries would be walked.
    """
    is_library = _package_of(function.__globals__.get("__name__")) in _NOT_ENTERED
    for name in () if is_library else function.__code__.co_names:
        found = function.__globals__.get(name)
        if not inspect.isfunction(found) or found.__globals__ is function.__globals__:
            yield found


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


def _is_mutable(owner: Any) -> bool:
    return not isinstance(owner, tuple | types.MethodType | types.FunctionType | functools.partial)


def _set_entries(owner: Any, entries: dict[Any, Any]) -> None:
    if isinstance(owner, list):
        owner[:] = entries.values()
    elif isinstance(owner, dict | set):
        owner.clear()
        owner.update(entries if isinstance(owner, dict) else entries.values())
    else:
        for name, value in entries.items():
            object.__setattr__(owner, name, value)
