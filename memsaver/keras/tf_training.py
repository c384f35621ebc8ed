"""A Keras model's steps on TensorFlow, in Keras 3 and Keras 2."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from memsaver.keras import private, versions
from memsaver.keras.tf_first_trace import without_needless_updates
from memsaver.planning.request import Request
from memsaver.planning.saved import PlanMismatch
from memsaver.tf.api.function import PlannedFunction, planned_function


def planned_step(model: Any, request: Request) -> PlannedFunction:
    check_can_be_planned(model)
    step = planned_function(_one_step(model, "train"), request)
    step.around_trace = functools.partial(without_needless_updates, model)
    return step


class _Runner:
    """Runs a step on one batch, in a trace that leaves the same sizes unknown as Keras' own would.

    Where Keras would draw the batches inside its graph, one trace serves a whole dataset, and the
    caller passes that dataset's `element_spec` as `spec`. A second trace would run the layers'
    Python again, and Keras 2's dropout takes new seeds each time.
    """

    def __init__(self, model: Any, step: PlannedFunction) -> None:
        self.model, self.step = model, step
        self._saved_plan_is_general = False

    def __call__(self, batch: Any, spec: Any) -> Any:
        batch, step = private.without_optionals(self.model, batch), self.step
        if spec is not None and step.request.saved and not self._saved_plan_is_general:
            # A saved plan from `memsaver.plan` is for the exact shapes of one batch, while one from
            # `fit` is for the general trace. Try the exact shapes first.
            try:
                return step(batch)
            except PlanMismatch:
                if step.latest_plan:
                    raise
        results = step.call_as(spec, batch)
        self._saved_plan_is_general = spec is not None
        return results


def train_function(model: Any, step: PlannedFunction) -> Callable[[Iterator[Any]], Any]:
    """Return the function that Keras calls with an iterator, to run `steps_per_execution` steps.

    Batches are drawn in Python and not inside the graph, so that their real sizes are known.
    """
    run = _Runner(model, step)

    def keras_3(batches: Iterator[Any]) -> Any:
        spec = getattr(batches, "element_spec", None) if model.steps_per_execution > 1 else None
        logs = run(next(batches), spec)
        for batch in itertools.islice(batches, model.steps_per_execution - 1):
            logs = run(batch, spec)
        return logs

    # Keras 2's `fit` expects an error when the data ends, so this uses `get_next`.
    def keras_2(batches: Any) -> Any:
        for _ in range(model.steps_per_execution.numpy()):
            logs = run(batches.get_next(), batches.element_spec)
        return logs

    return keras_2 if versions.is_keras_2(model) else keras_3


runs_op_by_op = private.runs_eagerly


def validation_function(model: Any, kind: str, request: Callable[[], Request]) -> tuple[Any, Any]:
    """Return the planned step of `evaluate` or `predict`, and the function that Keras calls there.

    Each trace is planned with whatever `request()` returns at that time.
    """
    planned = planned_function(_one_step(model, kind), request())
    run = _Runner(model, planned)

    def predict(batches: Any) -> Any:
        spec = None
        if versions.is_keras_2(model):  # `steps_per_execution` is `None` until `compile`
            count = 1 if model.steps_per_execution is None else model.steps_per_execution.numpy()
            spec = batches.element_spec
            batches = map(type(batches).get_next, [batches] * count)
        first, *others = (run(batch, spec) for batch in batches)
        if not others:
            return first
        return tf.nest.map_structure(lambda *t: private.concatenated(model, [*t]), first, *others)

    execute = predict if kind == "predict" else train_function(model, planned)

    def with_the_latest_request(batches: Any) -> Any:
        planned.request = request()
        return execute(batches)

    return planned, with_the_latest_request


def one_step(model: Any) -> Any:
    """Return an untraced `tf.function` that trains on one batch, as Keras' own step does."""
    check_can_be_planned(model)
    return _one_step(model, "train")


def _one_step(model: Any, kind: str) -> Any:
    untraced = private.bare_function(model, kind)
    # Keras 2, and `predict` in Keras 3, compile each replica's step with XLA. That equals compiling
    # the whole step only if there is no strategy.
    by_replica = versions.is_keras_2(model) or kind == "predict"
    each_replica = bool(model.jit_compile) and by_replica and private.has_strategy(model)

    def keras_2(data: Any) -> Any:  # under AutoGraph, like Keras 2's own
        with private.compiling_each_replica(model, each_replica):
            return untraced(iter([data]))

    @tf.autograph.experimental.do_not_convert
    def keras_3(data: Any) -> Any:
        return untraced([data] if kind == "predict" else iter([data]))

    step = keras_2 if versions.is_keras_2(model) else keras_3
    step.__name__ = f"{kind}_step"
    whole = bool(model.jit_compile) and not each_replica
    return tf.function(step, reduce_retracing=True, jit_compile=whole)


def check_can_be_planned(model: Any, request: Request | None = None) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError(
            "with eager execution disabled, Keras trains in a Session, out of memsaver's reach. "
            "Enable it, or build the step with memsaver.gradients."
        )
    if private.runs_eagerly(model):
        raise ValueError(
            "the model is compiled with run_eagerly=True, so there is no graph to plan. Compile "
            "it without that, or wrap its blocks in memsaver.checkpointed, which works eagerly."
        )
    if isinstance(model.distribute_strategy, tf.distribute.experimental.ParameterServerStrategy):
        raise ValueError(
            "under ParameterServerStrategy the workers draw the batches, so their sizes are "
            "unknown here. Wrap the model's blocks in memsaver.checkpointed."
        )


def uses_xla(model: Any, device: str) -> bool:
    """Return whether Keras would compile the step with XLA on `device`, which may be absent here.

    This follows Keras' `_resolve_auto_jit_compile`.
    """
    if versions.is_keras_2(model):  # Keras 2 compiles only when asked
        return bool(model.jit_compile)
    # On a machine with no GPU, `compile` turns "auto" into `False`. That does not say what Keras
    # would choose on a GPU.
    if model.compiled and (model.jit_compile or tf.config.get_visible_devices("GPU")):
        return bool(model.jit_compile)
    return (
        device.startswith("GPU")
        and not (private.has_strategy(model) or tf.distribute.has_strategy())
        and private.supports_xla(model)
    )


def warn_of_cudnn(model: Any, device: str) -> None:
    """Warn if a plan for an absent GPU has a recurrent layer that may use cuDNN there.

    Keras picks cuDNN only if it sees a GPU, so a trace made without one has a loop in its place.
    """
    if not device.startswith("GPU") or tf.config.get_visible_devices("GPU"):
        return
    if layer := next(filter(private.may_use_cudnn, private.all_layers(model)), None):
        where = "without cuDNN" if versions.is_keras_2(model) else "with use_cudnn=False"
        warnings.warn(
            f"on a GPU, Keras may run {layer.name!r} as cuDNN's fused op, which memsaver "
            f"cannot recompute. These figures hold {where}.",
            stacklevel=2,
        )
