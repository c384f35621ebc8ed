"""Shortens the trace that only creates a Keras optimizer's variables.

An optimizer is built in the first step. `tf.function` throws away a trace that has created
variables, and traces the step again. The update of the weights is often half of a trace, and with
one of Keras' own optimizers it has no effect but to add ops. So the first trace leaves it out. All
the user's Python runs as often as without memsaver.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from memsaver.keras import private, versions
from memsaver.tf.api.function import PlannedFunction


@contextlib.contextmanager
def without_needless_updates(model: Any, step: PlannedFunction) -> Iterator[None]:
    """Trace the model's step in this block. It updates no weight if the trace will never run."""
    optimizer = model.optimizer
    if not _is_stock(model) or optimizer.built:
        yield
        return
    update_step, count_before = optimizer.update_step, len(optimizer.variables)

    def update_unless_needless(*args: Any, **kwargs: Any) -> Any:
        # The optimizer's variables start from constants. A layer's may start from the batch, and
        # TensorFlow then runs the first trace after all.
        own_count = len(optimizer.variables) - count_before
        if not (step.is_making_variables() and step.count_of_made_variables() == own_count):
            return update_step(*args, **kwargs)
        step.is_first_trace_partial = True
        return None

    vars(optimizer)["update_step"] = update_unless_needless
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]


def _is_stock(model: Any) -> bool:
    """Return whether only Keras 3's own code updates the weights, and runs after that."""
    if versions.is_keras_2(model):
        return False
    methods = model.train_step, model.compute_metrics, model.optimizer.update_step
    metrics = [metric for metric in private.given_metrics(model) if not isinstance(metric, str)]
    return "update_step" not in vars(model.optimizer) and all(
        getattr(code, "__module__", "").startswith(f"{versions.KERAS_3}.")
        for code in (*methods, *metrics, type(model.optimizer))
    )
