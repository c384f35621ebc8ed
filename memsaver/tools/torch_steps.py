"""Planning and measuring a Keras workload's step on PyTorch."""

from typing import Any

import keras

from memsaver.keras import model as keras_model
from memsaver.keras import torch_training
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.tools import batches
from memsaver.torch import api, devices


class ModelSteps:
    takes_any_batch = xla = False
    withheld_bytes = staticmethod(devices.withheld_bytes)

    def __init__(self, model: Any, device: str | None, xla: bool | None) -> None:
        if xla:
            raise ValueError("Keras is using PyTorch, which has no XLA")
        self.model, self.here = model, devices.name_of(keras.ops.zeros(()).device)
        self.device = device or self.here

    def plan(self, batch: Any, request: Request) -> Plan:
        return torch_training.plan(self.model, batch, request, self.device)

    def measure(self, batch: Any, plan: Plan | None) -> Measurement:
        model, training = self.model, keras_model.training_of(self.model)
        variables = [*model.variables, *model.optimizer.variables]
        before = [keras.ops.copy(variable) for variable in variables]
        keras_model.set_request(model, Request(saved=plan) if plan else None)
        try:
            return api.measure(model.train_on_batch, batches.made_up(batch), runs=3)
        finally:
            keras_model.set_request(model, training.request if training else None)
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
