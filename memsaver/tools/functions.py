"""Running the `module:function` that the user named as the model. Imports no framework."""

import contextlib
import importlib
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memsaver.keras import versions

OR_A_BATCH = "To train on another batch, name a function that ends in `return model, batch`."
_AFTER_THE_CAUSE = re.compile(r"^\s*(?:Call a|A)rguments received", re.MULTILINE)


@dataclass(frozen=True)
class Built:
    """What such a function has returned. `batch` is `None` if that was only the model."""

    source: str
    model: Any
    batch: Any


def is_function(text: str) -> bool:
    is_a_file = text.lower().endswith(".keras") or os.path.exists(text)
    name = text.rpartition(":")[2].removesuffix("()")
    return ":" in text and name.isidentifier() and not is_a_file


def cause_of(error: BaseException) -> str:
    """Return an error's root cause on one line, without the pages of context that Keras adds."""
    while error.__cause__ or (error.__context__ and not error.__suppress_context__):
        error = error.__cause__ or error.__context__  # type: ignore[assignment]
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line.strip() for line in _AFTER_THE_CAUSE.split(text)[0].splitlines()]
    if text.startswith("in user code"):  # AutoGraph puts the stack first
        del lines[: max((at for at, line in enumerate(lines) if "Error: " in line), default=0)]
    said = " ".join(line for line in lines if line and not line.startswith("Exception encountered"))
    name = type(error).__name__
    return said if said.startswith(name) else f"{name}: {said}"


@contextlib.contextmanager
def precision_of_new_layers(precision: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        for package in versions.imported() if precision else ():
            policies = package.mixed_precision
            restoring.callback(policies.set_global_policy, policies.global_policy())
            policies.set_global_policy(precision)
        yield


def build(source: str, precision: str | None) -> Built:
    source = source.removesuffix("()")
    where, _, name = source.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not os.path.isfile(where):
        raise FileNotFoundError(f"there is no file {where!r}")
    folder = os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd()
    sys.path.insert(0, folder)  # as `python` would, for the script or for `-m`
    arguments, sys.argv = sys.argv, [where]  # a script may parse them as it is imported
    try:
        try:
            names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {where!r} ({cause_of(error)})") from error
        if name not in names:
            raise ValueError(f"{where!r} has no function {name!r}")
        is_a_model = versions.is_model(names[name]) or hasattr(names[name], "named_parameters")
        if (is_a_model and not isinstance(names[name], type)) or not callable(names[name]):
            raise ValueError(f"{source} is not a function: name one that returns the model")
        try:
            built = _built(names[name], precision)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{source}() failed ({cause_of(error)})") from error
    finally:
        sys.path.remove(folder)
        sys.argv = arguments
    model, batch = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    return Built(source, model, batch)


def _built(make: Callable[[], Any], precision: str | None) -> Any:
    before = versions.imported()
    with precision_of_new_layers(precision):
        model = make()
    # If `make` imported a Keras, that still had the default policy, so build again.
    if precision and versions.imported() != before:
        return _built(make, precision)
    return model
