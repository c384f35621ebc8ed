"""Parsing the options of the commands, in the forms that people type. Imports no framework."""

import difflib
import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from memsaver.core.units import parse_bytes
from memsaver.planning.request import read_request
from memsaver.tools.dimensions import Dimension

_USUAL_RANK = 8  # of LoRA, as in PEFT
_PRECISIONS = {
    **{name: name for name in ("float32", "float64", "float16", "bfloat16")},
    **{name: name for name in ("mixed_float16", "mixed_bfloat16")},
    **{"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"},
}


@dataclass(frozen=True)
class InputShape:
    """One input of a model, without the batch axis."""

    sizes: tuple[int, ...]
    dtype: str | None = None


@dataclass(frozen=True)
class Options:
    """How to train the model. `None` leaves a choice to the model, or else to a default."""

    input_shapes: tuple[InputShape, ...] = ()
    loss: str | None = None
    optimizer: str | None = None
    metrics: tuple[str, ...] | None = None
    precision: str | None = None
    xla: bool | None = None
    device: str | None = None
    split: bool = True
    length: int | None = None  # in tokens
    lora: int | None = None  # the adapters' rank
    varied: Dimension | None = None  # a search will set it, so the model may leave it open


def read_options(
    *,
    input_shape: Any = None,
    loss: str | None = None,
    optimizer: str | None = None,
    metrics: str | Sequence[str] | None = None,
    precision: str | None = None,
    xla: bool | None = None,
    device: str | None = None,
    split: bool = True,
    length: int | str | None = None,
    lora: bool | int | str | None = None,
) -> Options:
    for name, given in (("loss", loss), ("optimizer", optimizer), ("precision", precision)):
        if not isinstance(given, str | None):
            raise TypeError(f"{name} takes a name, not an object: compile the model with it")
    if isinstance(metrics, str):
        metrics = metrics.replace(",", " ").split()
    if precision is not None:
        precision = _PRECISIONS[find_name(precision, _PRECISIONS, "precision")]
    return Options(
        _read_input_shapes(input_shape),
        loss,
        optimizer,
        None if metrics is None else tuple(metrics),
        precision,
        xla,
        device,
        read_request(split=split).split,
        None if length is None else _read_length(length),
        _read_rank(lora),
    )


def find_name(typed: str, names: Iterable[str], what: str) -> str:
    """Return the one of `names` that `typed` means, ignoring letter case and separators.

    If none matches, raises a `ValueError` that suggests close ones. `what` is their kind, such as
    "loss".
    """
    known: dict[str, str] = {}
    for name in names:
        known.setdefault(_bare(name), name)
    if _bare(typed) in known:
        return known[_bare(typed)]
    if close := [known[key] for key in difflib.get_close_matches(_bare(typed), known)]:
        raise ValueError(f"unknown {what} {typed!r}: did you mean {' or '.join(close)}?")
    some = ", ".join(list(known.values())[:9]) + (" and others" if len(known) > 9 else "")
    raise ValueError(f"unknown {what} {typed!r}: there are {some}")


def read_count(count: Any, what: str) -> int:
    if isinstance(count, str) and re.fullmatch(r"\d+(_\d+)*|\d{1,3}(,\d{3})+", count.strip()):
        count = int(count.replace(",", ""))
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ValueError(f"{what} must be a whole number, 1 or more, not {count!r}")
    return int(count)


def read_memory(memory: Any) -> int:
    return parse_bytes(memory) if isinstance(memory, str) else read_count(memory, "memory in bytes")


def read_overhead(overhead: Any) -> Any:
    """Parse a `max_overhead` such as "20%" or "0.2". Anything but a string is returned as it is.

    Raises `ValueError` for other text, and for 5 or more without "%", which may mean a percentage.
    """
    if not isinstance(overhead, str):
        return overhead
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", overhead.strip())
    if not found:
        raise ValueError(f"cannot read {overhead!r} as extra time: write it like 20% or 0.2")
    share = float(found[1]) / (100 if found[2] else 1)
    if share >= 5 and not found[2]:
        raise ValueError(f"the extra time {overhead!r} is ambiguous: write {found[1]}%")
    return share


def _read_length(length: Any) -> int:
    """Read a number of tokens. For those, "8k" means 8,192."""
    found = isinstance(length, str) and re.fullmatch(r"(\d+)\s*k", length.strip().lower())
    return read_count(1024 * int(found[1]) if found else length, "the length")


def _read_rank(lora: Any) -> int | None:
    """Read LoRA's rank. The command passes "" for a `--lora` with none."""
    if lora is None or lora is False:
        return None
    return _USUAL_RANK if lora is True or lora == "" else read_count(lora, "LoRA's rank")


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _read_input_shapes(given: Any) -> tuple[InputShape, ...]:
    if given is None:
        return ()
    is_many = isinstance(given, list | tuple) and any(
        isinstance(part, str | list | tuple) for part in given
    )
    return tuple(map(_read_input_shape, given if is_many else [given]))


def _read_input_shape(given: Any) -> InputShape:
    sizes, dtype = given, ""
    if isinstance(given, str):
        text, _, dtype = given.lower().partition(":")
        sizes = re.split(r"\s*[,x*\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip(" \t()[],"))
    sizes = [str(size).lower() for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
    if sizes[:1] == ["none"]:  # the batch axis, as Keras prints it
        del sizes[0]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(
            f"cannot read {given!r} as an input shape: give each size but the batch, "
            "as in 224x224x3, or 128:int32 with a dtype"
        )
    return InputShape(tuple(map(int, sizes)), dtype.strip() or None)
