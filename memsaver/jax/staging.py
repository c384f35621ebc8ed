"""Tracing a Python call into a jaxpr, so that memsaver can run something else in its place."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from memsaver.core.errors import NothingSavedWarning
from memsaver.jax import private
from memsaver.jax.python_state import PythonState, Slot

_TRACED = object()  # stands for a result of the jaxpr, whose tracer must not outlive the trace
_ITEMS_ARE_LOST = (
    " It can reach an iterator, and an item that it takes before that point is skipped on each "
    "call. Take the item outside, and pass it in."
)


class CannotBeTraced(Exception):
    """The call failed while it was traced. Its writes to Python objects have been undone."""


@dataclass
class Notices:
    """Warns that a function runs without saving memory, once for each reason."""

    said: set[str] = field(default_factory=set)

    def runs_plain(self, because: str) -> None:
        if because not in self.said:
            self.said.add(because)
            message = f"memsaver saves nothing here, and runs the function as it is: {because}"
            warnings.warn(message, NothingSavedWarning, stacklevel=3)


@dataclass(frozen=True)
class Staged:
    """A traced call: its jaxpr, and the arrays that the call read, which are the jaxpr's inputs."""

    jaxpr: Any
    inputs: list[Any]
    _leaves: list[Any]
    _structure: Any
    _slots: list[Slot]
    _returned: list[Any]  # has one item, whose arrays the slots fill in
    _state: PythonState

    def finish(self, results: Sequence[Any]) -> Any:
        """Rebuild the call's return value from the jaxpr's results.

        Arrays that the call stored in Python objects are put back there too.
        """
        arrays = map(_as_array, results)
        leaves = [next(arrays) if leaf is _TRACED else leaf for leaf in self._leaves]
        stored = jax.tree.unflatten(self._structure, leaves)
        for slot, value in zip(self._slots, stored, strict=True):
            slot.set(value)
        return self._returned[0]

    def abandon(self) -> None:
        """Undo the call's writes to Python objects, so that it can be made again."""
        self._state.restore()


def stage(call: Callable[[], Any], roots: Iterable[Any] = ()) -> Staged:
    """Trace `call()` into a jaxpr, running its Python once.

    Unlike under `jit`, the call may return any Python value, and may store arrays in objects
    reachable from `roots`. If it raises, this raises `CannotBeTraced`.
    """
    state = PythonState(roots)
    found: list[Any] = []

    def traced_leaves() -> list[Any]:
        state.enter_trace()
        returned = [call()]
        slots, leaves, structure = state.take_tracers(returned)
        marked = [_TRACED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
        found.extend([marked, structure, slots, returned, state])
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        return Staged(*private.with_constants_as_inputs(jax.make_jaxpr(traced_leaves)()), *found)
    except Exception as error:
        state.restore()
        raise CannotBeTraced(_why(error) + _ITEMS_ARE_LOST * state.has_an_iterator) from error
    finally:
        state.enter_trace()


def _why(error: Exception) -> str:
    first_line = next(filter(str.strip, str(error).splitlines()), "")
    raised = f"{type(error).__name__}: {first_line:.200}"
    if not isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return f"it cannot be traced ({raised}). Write it so that jax.jit takes it."
    return (
        f"it needs the values of its arrays ({raised}). "
        "Write it so that jax.jit takes it, with jnp.where or lax.cond."
    )


def _as_array(result: Any) -> Any:
    """Return a result as a JAX array. A constant one may be a NumPy value or a Python number."""
    is_literal = not isinstance(result, jax.Array) and jax.typeof(result).dtype != jax.dtypes.float0
    return jnp.asarray(result) if is_literal else result
