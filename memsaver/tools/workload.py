"""The `Workload` interface through which the commands use a model, and how to get one."""

from typing import Any, Protocol

from memsaver import frameworks
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.records.summary import Settings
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

    The reader of each installed framework is asked in turn. Raises `TypeError` if none takes it.
    """
    frameworks.first_installed("memsaver.commands", frameworks.WITH_A_READER)
    # TensorFlow's entry is asked last, because its reader, Keras', accepts every string.
    readers = (each.model_reader for each in reversed(frameworks.ALL) if each.is_installed)
    for reader in filter(None, dict.fromkeys(readers)):
        if workload := frameworks.load(reader).read_workload(source, options):
            return workload
    raise TypeError(f"expected a Keras model, or its name, got a {type(source).__name__}")
