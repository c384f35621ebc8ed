"""Running the `module:function` that the user named as the model. Imports no framework."""

import contextlib
import functools
import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from memsaver.keras import versions
from memsaver.tools.dimensions import BATCH, LENGTH, SIDE

OR_A_BATCH = "To train on another batch, name a function that ends in `return model, batch`."
_AFTER_THE_CAUSE = re.compile(r"^\s*(?:Call a|A)rguments received", re.MULTILINE)


@dataclass(frozen=True)
class Built:
    """What such a function has returned. `batch` is `None` if that was only the model."""

    source: str
    model: Any
    batch: Any
    sizes: Mapping[str, Any] = field(default_factory=dict)  # those that the function has taken
    make: Callable[..., "Built"] | None = None

    def again(self, **sizes: int) -> "Built":
        """Call the function again, with other values for some of the sizes that it takes."""
        assert self.make
        return self.make(**{**self.sizes, **sizes})

    @property
    def is_a_step(self) -> bool:
        """Whether the function has returned a step and its arguments, in place of a model."""
        return callable(self.model) and not _is_a_model(self.model) and type(self.batch) is tuple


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


def build(source: str, precision: str | None, length: int | None) -> Built:
    """Call the function. Its parameters for sizes get their defaults, or else usual values."""
    source = source.removesuffix("()")
    where, _, name = source.rpartition(":")
    if where.endswith(".py") and not os.path.isfile(where):
        raise FileNotFoundError(f"there is no file {where!r}")
    try:
        with _as_a_script(where):
            is_file = where.endswith(".py")
            names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot import {where!r} ({cause_of(error)})") from error
    if name not in names:
        raise ValueError(f"{where!r} has no function {name!r}")
    function = names[name]
    if (_is_a_model(function) and not isinstance(function, type)) or not callable(function):
        raise ValueError(f"{source} is not a function: name one that returns the model")

    def make(**sizes: Any) -> Built:
        try:
            with _as_a_script(where):
                built = _built(functools.partial(function, **sizes), precision)
        except (Exception, SystemExit) as error:
            given = ", ".join(f"{name}: {size}" for name, size in sizes.items())
            raise ValueError(f"{source}({given}) failed ({cause_of(error)})") from error
        model, batch = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        return Built(source, model, batch, sizes, make)

    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    sizes = {
        each.name: each.first if own.default is own.empty else own.default
        for each in (BATCH, LENGTH, SIDE)
        if (own := parameters.get(each.name))
    }
    return make(**sizes | ({LENGTH.name: length} if length and LENGTH.name in sizes else {}))


def _is_a_model(thing: Any) -> bool:
    return versions.is_model(thing) or hasattr(thing, "named_parameters")


@contextlib.contextmanager
def _as_a_script(where: str) -> Iterator[None]:
    folder = os.path.dirname(os.path.abspath(where)) if where.endswith(".py") else os.getcwd()
    sys.path.insert(0, folder)  # as `python` would, for the script or for `-m`
    arguments, sys.argv = sys.argv, [where]  # a script may parse them as it is imported
    try:
        yield
    finally:
        sys.path.remove(folder)
        sys.argv = arguments


def _built(make: Callable[[], Any], precision: str | None) -> Any:
    before = versions.imported()
    with precision_of_new_layers(precision):
        model = make()
    # If `make` imported a Keras, that still had the default policy, so build again.
    if precision and versions.imported() != before:
        return _built(make, precision)
    return model
