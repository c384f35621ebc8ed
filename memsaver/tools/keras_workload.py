"""The `Workload` for a Keras model, on any of its backends."""

import copy
import inspect
import os
from dataclasses import replace
from typing import Any, Protocol

from keras import tree

from memsaver import frameworks, planning
from memsaver.core.errors import BudgetError
from memsaver.keras import private, versions
from memsaver.keras.model import check_is_compiled
from memsaver.machine.devices import Measurement, read_device
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.records.summary import Settings
from memsaver.tools import batches, dimensions
from memsaver.tools.announce import announce
from memsaver.tools.dimensions import Dimension
from memsaver.tools.functions import OR_A_BATCH, Built, cause_of, precision_of_new_layers
from memsaver.tools.model_source import is_an_application, load_model
from memsaver.tools.options import InputShape, Options, find_name

# The default batch size, unless the user's function returns a batch.
_USUAL_BATCH = 32


class Steps(Protocol):
    """A model's training step in one framework. A batch is a nest of `batches.Spec`s."""

    device: str
    here: str  # the device that steps run on here; `device` is the one planned for
    xla: bool
    takes_any_batch: bool  # whether a trace may leave the batch size open

    def plan(self, batch: Any, request: Request) -> Plan: ...

    def measure(self, batch: Any, plan: Plan | None) -> Measurement: ...

    def withheld_bytes(self, card_bytes: int) -> int: ...


def read_workload(source: Any, options: Options) -> "KerasWorkload | None":
    model = source.model if isinstance(source, Built) else source
    is_for_keras = versions.is_model(model) or isinstance(source, str | os.PathLike)
    if is_for_keras and (options.length or options.lora):
        raise ValueError(
            "a length and LoRA are for a model of Transformers: give a Keras model an input shape"
        )
    return KerasWorkload(source, options) if is_for_keras else None


class KerasWorkload:
    def __init__(self, source: Any, options: Options) -> None:
        device = options.device and read_device(options.device)
        with precision_of_new_layers(options.precision):
            model, given = _model_of(source, options)
        self.name, self.framework = model.name, versions.framework_of(model)
        was_compiled, self.model = private.is_compiled(model), model
        # The policy is set again: building may make more layers, and loading may have imported
        # Keras 2.
        with precision_of_new_layers(options.precision):
            specs, outputs = _specs_of(model, given, options)
        self._steps: Steps = frameworks.load(versions.modules_for(model).steps).ModelSteps(
            model, device, options.xla
        )
        self.device = self._steps.device

        if not was_compiled or options.loss or options.optimizer or options.metrics is not None:
            loss = model.loss if was_compiled else None
            if not was_compiled and outputs is not None:
                loss = batches.default_loss(model, _parts(specs)[0], outputs)
            _compile(model, options, loss)
        if given is None:
            if (targets := batches.target_specs(model, outputs)) is not None:
                specs = (*specs, targets)
            if not getattr(model.optimizer, "built", True):  # else the step is traced twice
                model.optimizer.build(model.trainable_variables)

        self._specs, first = specs, tree.flatten(specs)[0].shape[0]
        self.usual_batch: int = _USUAL_BATCH if given is None else first or _USUAL_BATCH
        # Keras takes any batch size, whatever an `Input` says, unless a layer is stateful.
        is_stateful = any(getattr(layer, "stateful", False) for layer in private.all_layers(model))
        self.fixed_batch: int | None = first if is_stateful else None
        self._takes_any_batch, self._split = self._steps.takes_any_batch, options.split
        self._latest_batch: int | None = 0
        self._source, self._options, self._is_batch_given = source, options, given is not None
        self._changeable = ["batch"] if versions.is_model(source) else ["batch", "precision"]

    def settings(self, batch: int) -> Settings:
        model = self.model
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        weighted = (layer for layer in model.layers if layer.weights)
        inputs, *targets = _parts(self._batch(batch))
        return Settings(
            model=model.name,
            batch=batch,
            inputs=batches.describe(inputs),
            targets=batches.describe(targets) or "none",
            loss=" and ".join(map(batches.name_of, tree.flatten(model.loss))),
            optimizer=type(optimizer).__name__,
            metrics=" and ".join(_metric_names(model)) or "none",
            precision=next(weighted, model).dtype_policy.name,
            xla=self._steps.xla,
            device=self.device,
        )

    def resized(self, dimension: Dimension, size: int) -> "KerasWorkload":
        specs = tree.flatten(self._specs)
        shapes = dimensions.resized([spec.shape for spec in specs], dimension, size)
        if is_an_application(self._source):
            shape = InputShape(shapes[0][1:])
            return KerasWorkload(self._source, replace(self._options, input_shapes=(shape,)))
        new = [replace(spec, shape=shape) for spec, shape in zip(specs, shapes, strict=True)]
        found = copy.copy(self)
        found._specs, found._latest_batch = tree.pack_sequence_as(self._specs, new), 0
        inputs, *targets = _parts(found._specs)
        batches.check_takes(self.model, inputs, dimension)
        if targets and not self._is_batch_given:  # the outputs may be smaller than the inputs
            outputs = batches.output_specs(self.model, inputs)
            found._specs = inputs, batches.target_specs(self.model, outputs)
        return found

    def plan(self, batch: int, request: Request) -> Plan:
        if self.fixed_batch not in (None, batch):
            raise ValueError(
                f"{self.name!r} fixes its batch size at {self.fixed_batch}, not {batch}"
            )
        plan = self._planned(batch, request)
        return planning.with_settings(plan, self.settings(batch), self._changeable)

    def estimate(self, batch: int, request: Request) -> Plan:
        """Return an approximation of `plan`, from one trace that leaves the batch size unknown.

        If the framework or the model's code needs a known batch size, this calls `plan`.
        """
        if self._takes_any_batch:
            sized = replace(request, max_shapes=tree.flatten(self._batch(batch)))
            try:
                return self._planned(None, sized)
            except _CannotTrace:  # the model's code may need a number for the batch size
                self._takes_any_batch = False
        return self.plan(batch, request)

    def withheld_bytes(self, card_bytes: int) -> int:
        return self._steps.withheld_bytes(card_bytes)

    def check_can_measure(self) -> None:
        if self.device != (here := self._steps.here):
            raise ValueError(f"cannot measure for {self.device}: steps run on {here} here")

    def measure(self, batch: int, plan: Plan | None) -> Measurement:
        return self._steps.measure(self._batch(batch), plan)

    def _batch(self, batch: int | None) -> Any:
        return batches.with_batch(self._specs, batch)

    def _planned(self, batch: int | None, request: Request) -> Plan:
        if batch != self._latest_batch:
            announce("Tracing the training step" + (f" at batch {batch}" if batch else ""))
        self._latest_batch = batch
        try:
            return self._steps.plan(self._batch(batch), replace(request, split=self._split))
        except BudgetError:
            raise
        except Exception as error:  # anything that the model's code or its loss raises
            raise _CannotTrace(
                f"cannot plan the training step of {self.name!r} on a batch of "
                f"{batches.describe(self._batch(batch))} ({cause_of(error)}). " + OR_A_BATCH
            ) from error


class _CannotTrace(ValueError):
    pass


def _specs_of(model: Any, given: Any, options: Options) -> tuple[Any, Any]:
    """Return the specs of the batch, and those of the model's outputs or `None`.

    With no `given` batch, the batch's specs hold only the inputs, and no targets. The outputs are
    worked out only if they may be needed to choose a loss or the targets.
    """
    if given is None:
        if not private.has_call(model):
            raise ValueError(
                f"{model.name!r} has no `call`, so only you know what its `train_step` takes. "
                "Name a function that ends in `return model, batch`."
            )
        inputs = batches.input_specs(model, options.input_shapes, options.varied)
        outputs = batches.output_specs(model, inputs)
        if not model.trainable_weights:
            raise ValueError(f"{model.name!r} has no trainable weights, so it has no training step")
        return (inputs,), outputs
    if options.input_shapes:
        raise ValueError("the function returns a batch, which has its shapes: give no input shape")
    specs = batches.specs_of(given)
    if private.is_compiled(model) or not private.has_call(model) or len(_parts(specs)) == 1:
        return specs, None
    return specs, batches.output_specs(model, specs[0])


def _parts(batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def _model_of(source: Any, options: Options) -> tuple[Any, Any]:
    if versions.is_model(source):
        _check_is_ready(source, options)
        return source, None
    if isinstance(source, Built):
        return source.model, source.batch
    announce("Loading the model")
    return load_model(source, options), None


def _check_is_ready(model: Any, options: Options) -> None:
    """Raise `ValueError` if a model object is not compiled, or if an option would change it.

    The caller's own model is never compiled or rebuilt behind their back.
    """
    check_is_compiled(model)
    for name in ("loss", "optimizer", "metrics", "precision"):
        if getattr(options, name) is not None:
            raise ValueError(f"a model object brings its own {name}: set that on {model.name!r}")


def _compile(model: Any, options: Options, loss: Any) -> None:
    keras = versions.keras_of(model)
    # Whether the step is planned under XLA is decided by `Steps.xla`, not by this setting.
    arguments = private.compile_arguments(model) | {"jit_compile": False}
    if options.optimizer or arguments.get("optimizer") is None:
        arguments["optimizer"] = _optimizer(keras, options.optimizer or "adam")
    arguments["loss"] = _loss(keras, options.loss) if options.loss else loss
    if options.metrics is not None:
        arguments["metrics"] = [_metric(keras, name) for name in options.metrics]
        if arguments.get("weighted_metrics"):
            arguments["weighted_metrics"] = []
    try:
        model.compile(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot compile {model.name!r} ({cause_of(error)})") from error


def _optimizer(keras: Any, typed: str) -> Any:
    abstract = ("Optimizer", "LossScaleOptimizer")
    names = [name for name in dir(keras.optimizers) if name[0].isupper() and name not in abstract]
    return getattr(keras.optimizers, find_name(typed, names, "optimizer"))()


def _loss(keras: Any, typed: str) -> str:
    return find_name(typed, [*_functions(keras.losses), "mse", "mae", "bce"], "loss")


def _metric(keras: Any, typed: str) -> str:
    classes = [name for name in dir(keras.metrics) if name[0].isupper()]
    names = ["accuracy", "acc", "mse", "mae", *_functions(keras.metrics), *classes]
    return find_name(typed, names, "metric")


def _functions(module: Any) -> list[str]:
    found = inspect.getmembers(module, inspect.isfunction)
    return [name for name, _ in found if name not in ("get", "serialize", "deserialize")]


def _metric_names(model: Any) -> list[str]:
    """Return the names of the metrics passed to `compile`, or else of those that the model holds.

    The metrics with which Keras tracks the mean of each loss are left out.
    """
    arguments = private.compile_arguments(model)
    given = tree.flatten([arguments.get("metrics"), arguments.get("weighted_metrics")])
    held = (m.name for m in model.metrics if not m.name.endswith(("loss", "compile_metrics")))
    return [batches.name_of(metric) for metric in given if metric] or list(held)
