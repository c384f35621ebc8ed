"""The `Workload` for a PyTorch module."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from memsaver import frameworks, planning
from memsaver.core.errors import BudgetError
from memsaver.machine.devices import Measurement, read_device
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.records.summary import Settings
from memsaver.tools import dimensions, transformers_source
from memsaver.tools.announce import announce
from memsaver.tools.dimensions import Dimension
from memsaver.tools.functions import OR_A_BATCH, Built, cause_of
from memsaver.tools.options import Options, find_name
from memsaver.torch import api, devices, meta, private
from memsaver.torch.planner import Planner

_TARGETS = ("label", "labels", "target", "targets", "y")  # as an optional argument is named
_USUAL_BATCH = 8  # as in Transformers' Trainer
_OWN_LOSS, _MEAN = "the model's own", "the mean of its output"


class TorchWorkload:
    framework, fixed_batch = frameworks.TORCH, None
    withheld_bytes = staticmethod(devices.withheld_bytes)

    def __init__(self, source: str | Built, options: Options) -> None:
        _check(source, options)
        if isinstance(source, str):
            announce("Reading the config")
        model = transformers_source.from_config(source) if isinstance(source, str) else source.model
        given = None if isinstance(source, str) else source.batch
        given = dict(given) if isinstance(given, Mapping) else given
        self.name, self._options = type(model).__name__, options
        if isinstance(source, str) and getattr(model.config, "quantization_config", None):
            self.name += " (as if it were not quantized)"
        precision = options.precision or ""
        self._autocast = getattr(torch, precision[6:]) if precision.startswith("mixed_") else None
        if precision:
            model = model.to(torch.float32 if self._autocast else getattr(torch, precision))
        if not (weights := list(model.parameters())):
            raise ValueError(f"{self.name} has no weights, so it has no training step")
        self._place, self._dtype = weights[0].device, weights[0].dtype
        self._example = _made_up(model, options) if given is None else given
        if not (tensors := private.tensors_among(self._example)) or not tensors[0].dim():
            raise ValueError("the batch has no tensor with a batch axis")
        self._rows = len(tensors[0])
        self.usual_batch = _USUAL_BATCH if given is None else self._rows
        has_no_target = given is None and "labels" not in (
            self._example if isinstance(self._example, dict) else ()
        )
        self._loss: str = (
            _MEAN
            if has_no_target and not options.loss
            else _loss_for(model, self._example, options.loss)
        )
        if options.lora:
            model = transformers_source.with_lora(model, options.lora)
        self.model, self._optimizer = model, _optimizer(options.optimizer or "adamw")
        is_an_object = isinstance(source, Built) and not source.source
        self._changeable = ["batch"] if is_an_object else ["batch", "precision"]
        self._changeable += ["lora"] * (not is_an_object and hasattr(model, "main_input_name"))
        self._here = devices.name_of(self._place)
        is_free = self._place.type == "meta" and torch.accelerator.is_available()
        self.device = read_device(options.device or ("gpu" if is_free else self._here))

    def settings(self, batch: int) -> Settings:
        given = self._batch(batch)
        has_targets = self._loss not in (_OWN_LOSS, _MEAN)
        targets = (
            given.get("labels") if isinstance(given, Mapping) else given[1] if has_targets else None
        )
        adapters = f" with LoRA of rank {self._options.lora}" if self._options.lora else ""
        return Settings(
            model=self.name + adapters,
            batch=batch,
            inputs=_described([t for t in private.tensors_among(given) if t is not targets]),
            targets=_described(targets) or "none",
            loss=self._loss,
            optimizer=self._optimizer.__name__,
            metrics="none",
            precision=self._options.precision or str(self._dtype).removeprefix("torch."),
            xla=None,
            device=self.device,
        )

    def resized(self, dimension: Dimension, size: int) -> "TorchWorkload":
        if dimension is dimensions.LENGTH and hasattr(self.model, "main_input_name"):
            transformers_source.check_length(self.model, size)
        old = [tuple(tensor.shape) for tensor in private.tensors_among(self._example)]
        new = dict(zip(old, dimensions.resized(old, dimension, size), strict=True))

        def repeated(tensor: torch.Tensor) -> torch.Tensor:
            shape = new[tuple(tensor.shape)]
            if dimension is dimensions.LENGTH and shape != tensor.shape:  # the model may read masks
                return tensor[:, torch.arange(size) % tensor.shape[1]]
            return tensor if shape == tensor.shape else tensor.new_zeros(()).expand(shape)

        found = copy.copy(self)
        found._example = private.map_only(torch.Tensor, repeated, self._example)
        return found

    def plan(self, batch: int, request: Request) -> Plan:
        announce(f"Recording the training step at batch {batch}")
        step = functools.partial(self._step, self._batch(batch))
        request, state = replace(request, split=self._options.split), _state_of(self._optimizer)
        try:
            plan = api.plan(step, (), request, self.device, root=self.model, optimizer_state=state)
        except BudgetError:
            raise
        except Exception as error:  # anything that the model's code or its loss raises
            raise ValueError(
                f"cannot plan the training step of {self.name} on a batch of "
                f"{_described(self._batch(batch))} ({cause_of(error)}). {OR_A_BATCH}"
            ) from error
        return planning.with_settings(plan, self.settings(batch), self._changeable)

    estimate = plan

    def check_can_measure(self) -> None:
        if self._place.type == "meta":
            raise ValueError(
                "cannot measure a model with no weights: name a function that loads it"
            )
        if self.device != self._here:
            raise ValueError(f"cannot measure for {self.device}: the model is on {self._here}")

    def measure(self, batch: int, plan: Plan | None) -> Measurement:
        step: Any = functools.partial(self._step, self._batch(batch))
        before = [buffer.clone() for buffer in self.model.buffers()]
        try:
            return api.measure(
                api.PlannedFunction(step, Planner(Request(saved=plan))) if plan else step,
                (),
                runs=3,
            )
        finally:
            for buffer, old in zip(self.model.buffers(), before, strict=True):
                buffer.copy_(old)

    def _batch(self, batch: int) -> Any:
        def resized(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dim() and not any(tensor.stride()):  # untouched zeros take no real memory
                dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
                return torch.zeros(batch, *tensor.shape[1:], dtype=dtype, device=self._place)
            tensor = tensor.to(self._place)
            if tensor.is_floating_point() and self._options.precision:
                tensor = tensor.to(self._dtype)
            rows = torch.arange(batch, device=self._place) % self._rows
            return tensor[rows] if tensor.shape[:1] == (self._rows,) else tensor

        return private.map_only(torch.Tensor, resized, self._example)

    def _casting(self) -> contextlib.AbstractContextManager:
        if self._autocast and self._place.type == "meta":
            return meta.Autocast(self._autocast)
        return (
            torch.autocast(self._place.type, self._autocast)
            if self._autocast
            else contextlib.nullcontext()
        )

    def _step(self, batch: Any) -> Any:
        model: Any = self.model
        with self._casting():
            if self._loss not in (_OWN_LOSS, _MEAN):
                found, targets = model(batch[0]), batch[1]
                if self._loss == "cross_entropy" and found.shape[:-1] == targets.shape:
                    found, targets = found.flatten(0, -2), targets.flatten()
                return getattr(F, self._loss)(found, targets)
            if hasattr(model, "training_step") and self._loss == _OWN_LOSS:
                found = model.training_step(batch, 0)
            elif isinstance(batch, Mapping):
                found = model(**batch)
            else:
                found = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        if self._loss == _MEAN:
            return private.tensors_among(found)[0].mean()
        loss = found.get("loss") if isinstance(found, Mapping) else found
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ValueError("it returns no loss")
        return found if hasattr(found, "loss") else loss  # what is kept for logits counts too


def _check(source: str | Built, options: Options) -> None:
    if options.xla or options.metrics:
        raise ValueError("XLA and metrics are for Keras: leave them out for a PyTorch module")
    if isinstance(source, str):
        return
    if source.batch is not None and (options.input_shapes or options.length):
        raise ValueError("the batch has its shapes: give no input shape and no length")
    if not source.source and (options.precision or options.lora):
        raise ValueError("a model object is never changed: set its precision and its LoRA yourself")


def _made_up(model: torch.nn.Module, options: Options) -> Any:
    if hasattr(model, "main_input_name"):
        return transformers_source.batch_for(model, options)
    if not options.input_shapes:
        raise ValueError(
            f"the inputs of {type(model).__name__} are unknown: return a batch with it, or give "
            'their shape without the batch, as in input_shape="3x224x224"'
        )
    names = [name for name, each in vars(torch).items() if isinstance(each, torch.dtype)]
    dtypes = (
        getattr(torch, find_name(each.dtype or "float32", names, "dtype"))
        for each in options.input_shapes
    )
    return tuple(
        torch.zeros(1, *each.sizes, dtype=dtype)
        for each, dtype in zip(options.input_shapes, dtypes, strict=True)
    )


def _loss_for(model: torch.nn.Module, batch: Any, typed: str | None) -> str:
    """Return the name of the loss to take outside, if the batch is an input and a target."""
    is_a_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if typed:
        if not is_a_pair:
            raise ValueError(
                "a loss needs targets: name a function that ends in `return model, (x, y)`"
            )
        names = [name for name in dir(F) if "loss" in name or "cross_entropy" in name]
        return find_name(
            {"mse": "mse_loss", "mae": "l1_loss"}.get(typed.lower(), typed), names, "loss"
        )
    if not is_a_pair or hasattr(model, "training_step") or _needs_two_arguments(model):
        return _OWN_LOSS
    return "mse_loss" if batch[1].is_floating_point() else "cross_entropy"


def _needs_two_arguments(model: torch.nn.Module) -> bool:
    second = list(inspect.signature(model.forward).parameters.values())[1:2]
    return any(
        each.default is each.empty or each.name in _TARGETS
        for each in second
        if each.kind is each.POSITIONAL_OR_KEYWORD
    )


def _optimizer(typed: str) -> Any:
    names = [name for name in dir(torch.optim) if name[0].isupper()]
    usual = (name for name in names if name not in ("Optimizer", "LBFGS", "SparseAdam"))
    return getattr(torch.optim, find_name(typed, usual, "optimizer"))


@functools.cache
def _state_of(kind: Any) -> float:
    """Return the size of an optimizer's state over that of the weights, from one real step."""
    weight = torch.nn.Parameter(torch.zeros(512, 512, device="cpu"))
    weight.grad, optimizer = torch.ones_like(weight), kind([weight])
    optimizer.step()
    return round(
        sum(t.nbytes for t in private.tensors_among(optimizer.state[weight])) / weight.nbytes, 2
    )


def _described(nest: Any) -> str:
    return " and ".join(
        f"{str(t.dtype).removeprefix('torch.')} {tuple(t.shape)}"
        for t in private.tensors_among(nest)
    )
