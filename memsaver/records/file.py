"""Plans as JSON files. docs/reference.md describes the format."""

import dataclasses
import json
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from memsaver.core.graph import Reason
from memsaver.core.loops import LoopChoice
from memsaver.records import summary
from memsaver.records.migrations import FORMAT_VERSION, migrate
from memsaver.records.record import Part, Record
from memsaver.search.regions import TileSeed
from memsaver.search.split import Chunking, Split

FORMAT = "memsaver-plan"
_MOST_LABEL_DEPTH = 100  # how deeply tuples may be nested in a node's label
# The range of valid numbers. It starts just below 0, as a zero overhead may round to less.
_LEAST_NUMBER, _MOST_NUMBER = -1e-9, 2.0**80

# The file format: the JSON keys that are stored for each class. A field that is not listed is not
# stored, and so needs a default. Changing a list that has been released needs a migration.
STORED_KEYS: dict[type, str] = {
    Record: "peak_bytes baseline_bytes budget_bytes overhead schedule checkpoints parts loops "
    "summary edition splits ways_out",
    Part: "fingerprint order",
    LoopChoice: "budget_bytes only_marked",
    Split: "least_elements seeds chunkings tiles",
    TileSeed: "value axes stages by_resolution",
    Chunking: "chunk body_bytes body_overhead",
    summary.Summary: "device resident_bytes results_bytes lower_bound_bytes peak_at held_before "
    "held_after made_by recomputed kept before after settings chunked stays_whole inputs "
    "loops_can_shrink",
    summary.Held: "name layer source count bytes what tensor",
    summary.Made: "kind bytes",
    summary.Recomputed: "kind runs bytes overhead layer source tensor",
    summary.Kept: "reason name source count bytes layer tensor",
    summary.Chunked: "name layer source ops chunks bytes tensor cut chunk",
    summary.Whole: "name kind source bytes layer tensor axis is_chunked",
    summary.Remedy: "change peak_bytes overhead",
    summary.Curve: "end bytes recomputing",
    summary.Settings: "model batch inputs targets loss optimizer metrics precision xla device",
}
_FIELD_OF_KEY = {"ways_out": "remedies"}  # any other key is its field's name


def save(record: Record, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **_write(record)}
    Path(path).write_text(json.dumps(document) + "\n", encoding="utf-8")


def load(path: str | os.PathLike[str]) -> Record:
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is cut off or is not JSON ({error}). Plan again, and save that plan."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a memsaver plan: Plan.save() writes those")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this memsaver reads up to "
            f"{FORMAT_VERSION}. Upgrade memsaver, or plan again."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version is {reprlib.repr(version)}")
        migrate(document, version)
        return _read(Record, document, "plan")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}. Plan again, and save that plan.") from None


def _write(item: Any) -> Any:
    if keys := STORED_KEYS.get(type(item)):
        return {key: _write(getattr(item, _FIELD_OF_KEY.get(key, key))) for key in keys.split()}
    if isinstance(item, list | tuple):
        return [_write(part) for part in item]
    if isinstance(item, Reason):
        return item.name
    if item is None or isinstance(item, str | bool | float):
        return item
    return int(item) if isinstance(item, numbers.Integral) else str(item)  # any node label


def _read(kind: Any, item: Any, where: str) -> Any:
    """Convert the JSON `item` to the type `kind`, or raise a `ValueError` that names `where`."""
    if kind is Hashable:
        return _label(item, where)
    if isinstance(kind, types.UnionType):  # `X | None`
        return None if item is None else _read(typing.get_args(kind)[0], item, where)
    if (sequence := typing.get_origin(kind)) in (list, tuple) and isinstance(item, list):
        return sequence(_read(typing.get_args(kind)[0], part, where) for part in item)
    if kind in STORED_KEYS and isinstance(item, dict):
        keys, kinds = STORED_KEYS[kind].split(), {f.name: f.type for f in dataclasses.fields(kind)}
        if missing := [key for key in keys if key not in item]:
            raise ValueError(f"{where} has no {missing[0]!r}")
        fields = ((key, _FIELD_OF_KEY.get(key, key)) for key in keys)
        return kind(**{name: _read(kinds[name], item[k], f"{where}.{k}") for k, name in fields})
    if kind is Reason and isinstance(item, str) and item in Reason.__members__:
        return Reason[item]
    if kind in (int, float):
        if type(item) in (int, kind) and _LEAST_NUMBER <= item < _MOST_NUMBER:
            return item
    elif type(item) is kind:
        return item
    raise ValueError(f"{where} holds {reprlib.repr(item)}")


def _label(item: Any, where: str, depth: int = 0) -> Hashable:
    if isinstance(item, dict) or depth > _MOST_LABEL_DEPTH:
        raise ValueError(f"{where} holds {reprlib.repr(item)}")
    return (
        tuple(_label(part, where, depth + 1) for part in item) if isinstance(item, list) else item
    )
