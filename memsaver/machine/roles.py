"""Finds which Keras metric or optimizer created an op, from the op's stack trace.

Names cannot tell, because Keras opens no name scope for a metric, on any backend.
"""

import linecache
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath

from memsaver.machine.step import METRIC, OPTIMIZER

_KERAS_PART = re.compile(r"keras[/\\]src[/\\](?:\w+[/\\](compile_utils)|(metrics|optimizers))")
_LOSSES = re.compile(r"keras[/\\]src[/\\]losses")  # a loss function may serve as a metric
_SHARED_FILES = re.compile(
    r"(base_|loss_scale_)?(metric|optimizer)(_v2)?|reduction_metrics|.*utils"
)
_DEFINITION = re.compile(r"(?:class|def) (\w+)")


def role_of(lines: Iterable[tuple[str, int]], is_users: Callable[[str], bool]) -> str:
    """Return the metric or optimizer in a stack trace, such as "metric AUC", or "" if none is.

    `lines` holds the file path and line number of each frame, the outermost first. `is_users` says
    whether a path is the user's own code, which may define the metric or the optimizer.
    """
    role = ""
    for path, number in lines:
        part = _KERAS_PART.search(path)
        if part and not role:
            if part[2] == "optimizers":
                role = OPTIMIZER
            elif part[2] or "Metric" in _definition_at(path, number):
                role = METRIC
        is_particular = (part or _LOSSES.search(path)) and not _SHARED_FILES.fullmatch(
            PurePath(path).stem
        )
        if role and (is_particular or is_users(path)):
            return f"{role}{_definition_at(path, number)}".strip()
    return role.strip()


def _definition_at(path: str, number: int) -> str:
    """Return the name of the outermost class or function around a line."""
    found = map(_DEFINITION.match, reversed(linecache.getlines(path)[:number]))
    return next((match[1] for match in found if match), "")
