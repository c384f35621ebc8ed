"""Finding the layer and the source line in the user's program that an op comes from."""

import linecache
import re
from collections.abc import Iterator, Sequence
from typing import Any

from memsaver.jax import private
from memsaver.jax.program import Op
from memsaver.machine.roles import Frame, is_users, role_of, users_frame
from memsaver.machine.step import LOSS, OPTIMIZER, Place, source_line

_TRANSFORMS = re.compile(r"\w+\(|\)")
_LIBRARY_SCOPE = re.compile(r"eqx\.|.*->")  # Equinox's name only a class, and einsum's its formula
_CALLED = re.compile(r"(?:self\.)?([\w.]+(?:\[\w+\])?)\(")
_KERAS_LOSS = re.compile(r"^compile_loss/([^/]+).*")


def locate(op: Op) -> Place:
    """Return the layer that made the op, and the innermost line of the user's own code.

    The layer is a loss, a metric or an optimizer if the traceback shows one. Otherwise it is the
    op's name scope, which Keras and Flax Linen name after the layer, or else the path of the
    modules that are being called.
    """
    # The traceback of an equation inside a `jit` ends at that function.
    calls = [call for eqn in (*op.callers, op.eqn) for call in private.user_frames(eqn)[::-1]]
    frames = [Frame(c.file_name, c.start_line, c.function_name.rpartition(".")[2]) for c in calls]
    parts = _TRANSFORMS.sub("", str(op.scope)).split("/")
    scope = "/".join(part for part in parts if part and not _LIBRARY_SCOPE.match(part))
    role = role_of(frames, scope)
    if role.startswith(OPTIMIZER.strip()) and "jvp(" in str(op.scope):  # its helper, in a model
        role = ""
    own = users_frame(frames)
    return Place(
        _KERAS_LOSS.sub(rf"{LOSS}\1", scope)
        if _KERAS_LOSS.match(scope)
        else role or scope or ".".join(_modules_in(calls)),
        source_line(own.path, own.line) if own else "",
        own.function if own else "",
    )


def _modules_in(calls: Sequence[Any]) -> Iterator[str]:
    """Yield the name by which each module is called, such as "attention" for `self.attention(x)`.

    Flax NNX and Equinox record no path. If the source is not there, the name is the module's class.
    """
    caller = None
    for call in calls:
        kind, _, method = call.function_name.rpartition(".")
        if method == "__call__" and "<locals>" not in kind[-8:] and not _is_a_wrapper(call):
            yield (caller and _name_called_at(caller)) or kind.rpartition(".")[2]
            caller = call
        elif is_users(call.file_name):
            caller = call


def _is_a_wrapper(call: Any) -> bool:
    """Return whether a `__call__` is that of a library's transformation, and not of a layer."""
    return not (is_users(call.file_name) or re.search(r"[/\\](nn|models?)[/\\]", call.file_name))


def _name_called_at(call: Any) -> str:
    line = linecache.getline(call.file_name, call.start_line).encode()
    found = _CALLED.match(line[call.start_column :].decode(errors="replace"))
    return found[1] if found and not found[1].startswith(("jax.", "nnx.", "eqx.")) else ""
