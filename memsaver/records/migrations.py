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


def _from_version_2(document: Document) -> None:
    summary = document["summary"]
    summary.update(inputs=[], loops_can_shrink=True)
    for held in (summary["peak_at"], *summary["held_before"], *summary["held_after"]):
        held.update(what="", tensor="")
    for recomputed in summary["recomputed"]:
        recomputed.update(layer="", source="", tensor="")
    for kept in summary["kept"]:
        kept.update(layer="", tensor="")
    for loop in summary["chunked"]:
        loop.update(tensor="", cut=str(loop["chunks"]), chunk="")
    if summary["stays_whole"] is not None:
        summary["stays_whole"].update(layer="", tensor="", axis=None, is_chunked=False)
    for split in filter(None, document["splits"]):
        split["tiles"] = []
    document["ways_out"] = document["ways_out"] or None  # it may never have been searched for


_STEPS: list[Callable[[Document], None]] = [_from_version_1, _from_version_2]
FORMAT_VERSION = len(_STEPS) + 1


def migrate(document: Document, version: int) -> None:
    for step in _STEPS[version - 1 :]:
        try:
            step(document)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"it is not a whole plan of format version {version}") from error
