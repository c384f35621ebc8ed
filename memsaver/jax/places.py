"""Finding the layer and the source line in the user's program that an op comes from."""

import os
import re
import sysconfig

from memsaver.jax import private
from memsaver.jax.program import Op
from memsaver.machine.roles import role_of
from memsaver.machine.step import Place, source_line

_NOT_THE_USERS = re.compile(r"[/\\](flax|optax|equinox|keras)[/\\](?!examples)|^<frozen")
_OURS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("scripts") + os.sep,
)
_TRANSFORMS = re.compile(r"\w+\(|\)")


def locate(op: Op) -> Place:
    """Return the layer that made the op, and the innermost line of the user's own code.

    The layer is a loss, a metric or an optimizer if the traceback shows one. Otherwise it is the
    op's name scope, which Flax names after the module.
    """
    layer = _TRANSFORMS.sub("", str(op.scope)).strip("/")
    lines = list(private.user_lines(op.eqn))
    sources = (source_line(path, number) for path, number in lines if _is_users(path))
    return Place(role_of(reversed(lines), _is_users) or layer, next(sources, ""))


def _is_users(path: str) -> bool:
    return not (path.startswith(_OURS) or _NOT_THE_USERS.search(path))
