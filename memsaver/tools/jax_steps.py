"""Planning and measuring a workload's step on JAX."""

from typing import Any

import jax
import keras
import numpy as np

from memsaver.jax import compiler, devices, measuring
from memsaver.keras import jax_training
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.tools import batches


class ModelSteps:
    takes_any_batch = False
    xla = True
    withheld_bytes = staticmethod(devices.withheld_bytes)

    def __init__(self, model: Any, device: str | None, xla: bool | None) -> None:
        if xla is False:
            raise ValueError("Keras is using JAX, where XLA compiles every step that is planned")
        self.model, self.here = model, compiler.name_of(jax.default_backend())
        self.device = device or self.here
        self._step: Any = None  # reused, so that JAX keeps its trace for each batch size

    def plan(self, batch: Any, request: Request) -> Plan:
        args = jax_training.arguments_for(self.model, batch)
        self._step = self._step or jax_training.one_step(self.model, request)
        return self._step.plan(args, request, self.device)

    def measure(self, batch: Any, plan: Plan | None) -> Measurement:
        state, shapes = jax_training.arguments_for(self.model, batch)
        data = keras.tree.map_structure(_on_device, batches.made_up(batch), shapes)
        if plan:
            step = jax_training.one_step(self.model, Request(saved=plan))
        else:
            step = jax_training.plain_step(self.model)
        return measuring.measure(step, (state, data), runs=3)


def _on_device(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.device_put(array.astype(like.dtype), like.sharding)
