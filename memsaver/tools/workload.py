"""The `Workload` interface through which the commands use a model, and how to get one."""

import os
from typing import Any, Protocol

from memsaver import frameworks
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.records.summary import Settings
from memsaver.tools import functions
from memsaver.tools.announce import announce
from memsaver.tools.options import Options


class Workload(Protocol):
    """A model that is ready to train, whose step can be planned and measured at any batch size."""

    name: str
    framework: frameworks.Framework
    device: str  # the one to plan for
    usual_batch: int
    fixed_batch: int | None  # the only batch size that the model takes, if it has one

    def settings(self, batch: int) -> Settings: ...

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
    frameworks.first_installed("memsaver.commands")
    if isinstance(source, str) and functions.is_function(source.strip()):
        announce("Loading the model")
        source = functions.build(source.strip(), options.precision)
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
