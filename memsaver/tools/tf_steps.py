"""Planning and measuring a workload's step on TensorFlow."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from memsaver.keras import private
from memsaver.keras.tf_training import one_step, uses_xla, warn_of_cudnn
from memsaver.machine import cards
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.measure import measure
from memsaver.tf.api import pipeline
from memsaver.tf.api.function import planned_function, trace_dry
from memsaver.tf.graph.trace_context import TraceContext
from memsaver.tools import batches


class ModelSteps:
    takes_any_batch = True
    withheld_bytes = staticmethod(cards.withheld_bytes)

    def __init__(self, model: Any, device: str | None, xla: bool | None) -> None:
        self.model, self.here = model, devices.default_device()
        self.device = device or self.here
        self.xla = uses_xla(model, self.device) if xla is None else xla
        self._traced: dict[str, tf.Graph] = {}  # only the latest trace, keyed by its batch
        warn_of_cudnn(model, self.device)

    def plan(self, batch: Any, request: Request) -> Plan:
        """Plan the step for this batch, without applying the plan.

        That leaves the trace unchanged, so one trace serves every request for the same batch.
        """
        if request.max_shapes is not None:
            request = replace(request, max_shapes=_tensor_specs(request.max_shapes))
        if (graph := self._traced.get(key := batches.describe(batch))) is not None:
            with graph.as_default():
                context = TraceContext(self.device, self.xla, True)
                return pipeline.plan_finished(graph, request, context).plan
        step = planned_function(one_step(self.model), request, jit_compile=self.xla)
        self._traced = {}
        plan, self._traced[key] = trace_dry(step, (_tensor_specs(batch),), self.device)
        return plan

    def measure(self, batch: Any, plan: Plan | None) -> Measurement:
        step = one_step(self.model)
        if plan:
            step = planned_function(step, Request(saved=plan), jit_compile=self.xla)
        else:
            step = tf.function(step.python_function, jit_compile=self.xla)
        variables = [*self.model.variables, *private.optimizer_variables(self.model)]
        before = [variable.numpy() for variable in variables]
        try:
            return measure(step, tf.nest.map_structure(tf.constant, batches.made_up(batch)))
        finally:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            self.model.reset_metrics()


def _tensor_specs(specs: Any) -> Any:
    return tf.nest.map_structure(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), specs)
