"""The `Workload` interface through which the commands use a model, and how to get one."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from memsaver import frameworks
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.records.summary import Settings
from memsaver.tools import functions
from memsaver.tools.announce import announce
from memsaver.tools.dimensions import LENGTH, Dimension
from memsaver.tools.options import Options
from memsaver.tools.step_workload import StepWorkload


class Workload(Protocol):
    """A model that is ready to train, whose step can be planned and measured at any batch size."""

    name: str
    framework: frameworks.Framework
    device: str  # the one to plan for
    usual_batch: int
    fixed_batch: int | None  # the only batch size that the model takes, if it has one

    def settings(self, batch: int) -> Settings: ...

    def resized(self, dimension: Dimension, size: int) -> "Workload":
        """Return the workload for another length or side, or raise `ValueError` if it has none."""

    def plan(self, batch: int, request: Request) -> Plan:
        """Return the plan for exactly the step that training runs at this batch size."""

    def estimate(self, batch: int, request: Request) -> Plan:
        """Return an approximation of `plan`, which may be faster to make."""

    def withheld_bytes(self, card_bytes: int) -> int:
        """Return how much of a GPU of this size the framework's allocator will not hand out."""

    def check_can_measure(self) -> None: ...

    def measure(self, batch: int, plan: Plan | None) -> Measurement:
        """Measure training on made-up data, under `plan` if given. The weights end unchanged."""


def read_workload(source: Any, options: Options) -> Workload:
    """Return the `Workload` for a model, or for the model that a string or a path names.

    Raises `TypeError` if no reader takes it.
    """
    return _read(_called(source, options), options)


def read_resizable(
    source: Any, options: Options, dimension: Dimension
) -> Callable[[int], Workload]:
    """Return a function that gives the `Workload` for each length, or for each side of an image."""
    built = _called(source, options)
    if isinstance(built, functions.Built) and dimension.name in built.sizes:
        return lambda size: _read(built.again(**{dimension.name: size}), options)
    return functools.partial(_read(built, replace(options, varied=dimension)).resized, dimension)


def _called(source: Any, options: Options) -> Any:
    """Return what the function returns, if `source` names one, and else `source` itself."""
    frameworks.first_installed("memsaver.commands")
    if not (isinstance(source, str) and functions.is_function(source.strip())):
        return source
    announce("Loading the model")
    return functions.build(source.strip(), options.precision, options.length)


def _read(source: Any, options: Options) -> Workload:
    if isinstance(source, functions.Built):
        options = replace(options, length=None) if LENGTH.name in source.sizes else options
        if source.is_a_step:
            return StepWorkload(source, options)
    for reader in frameworks.MODEL_READERS:
        try:
            read = frameworks.load(reader).read_workload
        except ModuleNotFoundError as error:
            if error.name != "keras":
                raise
            break
        if workload := read(source, options):
            return workload
    if isinstance(source, functions.Built):
        raise ValueError(
            f"{source.source}() returned a {type(source.model).__name__}: return a Keras model "
            "or a PyTorch module, or that and one batch, as in `return model, (x, y)`"
        )
    if isinstance(source, str | os.PathLike):
        raise ValueError(
            f"{os.fspath(source)!r} is no Transformers folder, no owner/name of the Hub and no "
            "module:function. For a Keras model, run pip install keras"
        )
    raise TypeError(
        f"expected a Keras model, a PyTorch module or a name, got a {type(source).__name__}"
    )
