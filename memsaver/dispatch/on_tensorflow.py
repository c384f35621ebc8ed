"""TensorFlow's `EntryPoints`.

Keras imports TensorFlow wherever it finds it, also on JAX. So the backend, which is large, is
imported only once a call needs it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from memsaver.keras import versions
from memsaver.keras.model import batch_of
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request

T = TypeVar("T")


def owns_step(step: Any) -> bool:
    return hasattr(step, "get_concrete_function")


def owns_arguments(args: tuple[Any, ...]) -> bool:
    return False  # as the first framework, it gets every step that no other owns


def may_be_recording() -> bool:
    return True


def plan(
    step: Any, args: tuple, request: Request, device: str | None, jit_compile: bool | None
) -> Plan:
    from memsaver.keras.tf_training import one_step, uses_xla, warn_of_cudnn
    from memsaver.tf.analysis import devices
    from memsaver.tf.api.function import PlannedFunction, planned_function, trace_dry

    is_planned_whole = versions.is_model(step) or isinstance(step, PlannedFunction)
    if versions.is_model(step):
        warn_of_cudnn(step, device or devices.default_device())
        if jit_compile is None and device and not step.jit_compile and uses_xla(step, device):
            jit_compile = True
        step, args = one_step(step), (batch_of(step, args),)
    elif isinstance(step, PlannedFunction):
        request = request.or_else(step.request)
    options = {} if jit_compile is None else {"jit_compile": jit_compile}
    traced = planned_function(step, request, **options)
    return trace_dry(traced, args, device, plans_whole_step=is_planned_whole)[0]


def plan_of(step: Any) -> Plan | None:
    import tensorflow as tf

    from memsaver.tf.api.function import PlannedFunction
    from memsaver.tf.graph.state import state_of
    from memsaver.tf.private import tracing

    if isinstance(step, PlannedFunction):
        return step.latest_plan
    if tracing.is_tf_function(step):
        plans = (state_of(graph).plan for graph in reversed(tracing.traced_graphs(step)))
        return next(filter(None, plans), None)
    graph = getattr(step, "graph", step)
    return state_of(graph).plan if isinstance(graph, tf.Graph) else None


def measure(step: Any, args: tuple[Any, ...], runs: int) -> Measurement:
    from memsaver.tf.analysis import measure

    return measure.measure(step, *args, runs=runs)


def checkpoint_module(module: Any) -> Any | None:
    from memsaver.tf.api import modules

    return modules.checkpoint_module(module) if modules.owns_variables(module) else None


def as_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    from memsaver.tf.api import block

    return block.as_block(fn, like=fn)


def keep(x: T) -> T:
    from memsaver.tf.blocks import keep

    return keep.keep(x)
