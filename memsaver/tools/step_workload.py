"""The `Workload` for a step of the user's own, in any framework, from a function that makes it."""

from dataclasses import replace

from memsaver import frameworks, planning
from memsaver.core.errors import BudgetError
from memsaver.dispatch import choosing
from memsaver.machine.devices import Measurement, read_device
from memsaver.planning import Plan
from memsaver.planning.request import AS_WRITTEN, Request
from memsaver.records.summary import Settings
from memsaver.report.advice import device_of
from memsaver.tools.announce import announce
from memsaver.tools.dimensions import Dimension
from memsaver.tools.functions import Built, cause_of
from memsaver.tools.options import Options

_OF_A_MODEL = ("input_shapes", "loss", "optimizer", "metrics", "precision", "length", "lora")


class StepWorkload:
    fixed_batch: int | None = None

    def __init__(self, built: Built, options: Options) -> None:
        if "batch" not in built.sizes:
            raise ValueError(
                f"{built.source}() returns a step, so only it can make a batch of another size: "
                "give it a parameter `batch`"
            )
        for name in (name for name in _OF_A_MODEL if getattr(options, name)):
            raise ValueError(f"a step brings its own {name.replace('_', ' ')}: leave that out")
        self._built, self._options = built, options
        self.name = getattr(built.model, "__name__", type(built.model).__name__)
        self.usual_batch = built.sizes["batch"]
        self._entry = choosing.for_step(built.model, built.batch, "the command")
        self.framework = next(
            each
            for each in frameworks.imported()
            if frameworks.load(each.entry_points) is self._entry
        )
        self._device = options.device and read_device(options.device)
        self._latest: Settings | None = None
        self.device = self._device or self.settings(self.usual_batch).device

    def settings(self, batch: int) -> Settings:
        if not (self._latest and self._latest.batch == batch):
            self.plan(batch, AS_WRITTEN)
        assert self._latest
        return self._latest

    def resized(self, dimension: Dimension, size: int) -> "StepWorkload":
        raise ValueError(f"give {self._built.source}() a parameter `{dimension.name}`")

    def plan(self, batch: int, request: Request) -> Plan:
        if batch != self._built.sizes["batch"]:
            self._built = self._built.again(batch=batch)
        announce(f"Tracing the step at batch {batch}")
        built, options = self._built, self._options
        request = replace(request, split=options.split)
        try:
            plan = self._entry.plan(built.model, built.batch, request, self._device, options.xla)
        except BudgetError:
            raise
        except Exception as error:  # anything that the step's code raises
            raise ValueError(f"cannot plan {self.name} ({cause_of(error)})") from error
        summary = planning.summary_of(plan)
        inputs = " and ".join(summary.inputs)
        self._latest = Settings(
            self.name, batch, inputs, "", "", "", "", "", None, device_of(summary)
        )
        return planning.with_settings(plan, self._latest, ["batch"])

    estimate = plan

    def withheld_bytes(self, card_bytes: int) -> int:
        return frameworks.load(self.framework.cards).withheld_bytes(card_bytes)

    def check_can_measure(self) -> None:
        raise ValueError("a step may change its weights, so call memsaver.measure on it yourself")

    def measure(self, batch: int, plan: Plan | None) -> Measurement:
        raise AssertionError("`check_can_measure` has refused")
