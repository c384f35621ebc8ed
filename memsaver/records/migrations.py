"""Upgrades the JSON of an older plan file, one format version at a time.

A migration that has been released never changes. To change the format, add one to `_STEPS`, which
raises the version.
"""

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]

_REASONS_IN_VERSION_1 = {
    "has side effects or draws random numbers from a hidden state": "STATEFUL",
    "reads or writes a variable or another resource": "RESOURCE",
    "calls Python": "PYTHON",
    "communicates with other devices": "COLLECTIVE",
    "calls a function that could not be opened": "CALL",
    "is a conditional": "CONDITIONAL",
    "is a loop": "LOOP",
    "is cuDNN's fused recurrent op; use_cudnn=False lets memsaver recompute the loop": "FUSED_RNN",
    "may give another result when run again": "UNREPEATABLE",
    "holds a list or another value of unknown size": "OPAQUE",
    "is an op that TensorFlow does not define": "UNKNOWN",
    "was marked to be kept": "REQUESTED",
}


def _from_version_1(document: Document) -> None:
    document.update(edition=1, splits=[], ways_out=[])
    for kept in document["summary"]["kept"]:
        kept["reason"] = _REASONS_IN_VERSION_1[kept["reason"]]
    document["summary"].update(chunked=[], stays_whole=None)


_STEPS: list[Callable[[Document], None]] = [_from_version_1]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(document: Document, version: int) -> None:
    for step in _STEPS[version - 1 :]:
        try:
            step(document)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not a whole plan of format version {version}") from error
