"""Reads from an op's stack trace which loss, metric or optimizer made it, and at which line.

Names cannot tell, because Keras opens no name scope for a metric, and most libraries none at all.
"""

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from memsaver.machine.step import LOSS, METRIC, OPTIMIZER

_KERAS_PART = re.compile(r"keras[/\\]src[/\\](?:\w+[/\\](compile_utils)|(metrics|optimizers))")
_LOSSES = re.compile(r"keras[/\\]src[/\\]losses")  # a loss function may serve as a metric
_SHARED_FILES = re.compile(
    r"(base_|loss_scale_)?(metric|optimizer)(_v2)?|reduction_metrics|.*utils"
)
_DEFINITION = re.compile(r"(?:class|def) (\w+)")
_LOSS_FUNCTION = re.compile(r"(?!compute|reduce|scale|add|get|_)\w*(_loss|cross_?entropy\w*|Loss)$")
_OPTAX = re.compile(r"[/\\]optax[/\\](losses)?")
# TensorFlow 2.16 leaves some of AutoGraph's lines unmapped.
_OF_A_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen|__autograph_generated_file")
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")),
)


class Frame(NamedTuple):
    path: str
    line: int
    function: str


@functools.lru_cache(4096)
def is_users(path: str) -> bool:
    """Return whether a file is the user's own, and not Python's, memsaver's or a library's."""
    return not (path.startswith(_NOT_THE_USERS) or _OF_A_LIBRARY.search(path))


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame of the user's own code. `frames` has the outermost first."""
    return next((frame for frame in reversed(frames) if is_users(frame.path)), None)


def role_of(frames: Sequence[Frame], scope: str = "") -> str:
    """Return the role in a stack trace, such as "metric AUC", or "" if it shows none.

    `frames` has the outermost first. `scope` is the op's name scope, which names an optimizer.
    """
    role = _in_keras(frames) or _in_a_library(frames)
    if not role.startswith(OPTIMIZER.strip()):
        return role
    # A subclass such as AdamW runs the code of its base class, and has only its own scope.
    name = re.sub(r"_\d+$", "", scope.partition("/")[0])
    is_a_variant = name.lower().replace("_", "") == "adamw"
    return OPTIMIZER + "AdamW" if is_a_variant else role


def is_a_loss(function: str) -> bool:
    return bool(_LOSS_FUNCTION.match(function))


def _in_keras(frames: Iterable[Frame]) -> str:
    role = ""
    for path, number, _ in frames:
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


def _in_a_library(frames: Sequence[Frame]) -> str:
    """Return the loss or the optimizer among the libraries' frames that the user's code calls."""
    last = max((at for at, frame in enumerate(frames) if is_users(frame.path)), default=-1)
    for path, _, function in frames[last + 1 :]:
        optax = _OPTAX.search(path)
        if is_a_loss(function) or (optax and optax[1]):
            return LOSS + function
        if optax:
            return OPTIMIZER.strip()
    return ""


@functools.lru_cache(1024)
def _definition_at(path: str, number: int) -> str:
    """Return the name of the outermost class or function around a line."""
    found = map(_DEFINITION.match, reversed(linecache.getlines(path)[:number]))
    return next((match[1] for match in found if match), "")
