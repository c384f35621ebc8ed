"""`plan` and `plan_of`. They import only the framework that the step is for."""

import sys
from typing import Any

from memsaver import planning
from memsaver.dispatch import choosing
from memsaver.keras import versions
from memsaver.keras.model import check_is_compiled, training_of
from memsaver.machine.devices import read_device
from memsaver.planning import Plan
from memsaver.planning.request import Request, read_request
from memsaver.search.choose import Mode


def plan(
    step: Any,
    *args: Any,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    costs: str = "model",
    max_shapes: Any = None,
    split: bool = True,
    device: str | None = None,
    jit_compile: bool | None = None,
) -> Plan:
    """Return the plan for `step(*args)`, without running the step.

    `args` may be `tf.TensorSpec`s or, for a JAX function, `jax.ShapeDtypeStruct`s. `step` may also
    be a compiled Keras model, with a batch as `args`; or a `networkx.DiGraph` whose nodes have
    `bytes` and `seconds`. `device="GPU"` plans for a GPU, and `jit_compile=True` for XLA, from any
    machine. The other options are those of `memsaver.function`, and take the place of any that the
    step or the model was given.

    >>> import networkx
    >>> graph = networkx.path_graph(12, networkx.DiGraph)
    >>> graph.add_edges_from((node, 11 - node) for node in range(6))
    >>> networkx.set_node_attributes(graph, 100, "bytes")
    >>> networkx.set_node_attributes(graph, 1.0, "seconds")
    >>> found = memsaver.plan(graph, budget=400)
    >>> found.baseline_bytes, found.peak_bytes
    (700, 400)
    """
    request = read_request(checkpoints, budget, max_overhead, costs, max_shapes, split)
    networkx = sys.modules.get("networkx")
    if networkx and isinstance(step, networkx.Graph):
        if args or device or jit_compile or request.profile or max_shapes is not None:
            raise TypeError("a DiGraph is planned with checkpoints, budget and max_overhead only")
        return _plan_digraph(step, request)
    device = device and read_device(device)
    if versions.is_model(step):
        versions.check_backend(step)
        check_is_compiled(step)
        if training := training_of(step):
            request = request.or_else(training.request)
    framework = choosing.for_step(step, args, "memsaver.plan")
    return framework.plan(step, args, request, device, jit_compile)


def plan_of(step_or_model: Any) -> Plan:
    """The latest `Plan` applied to a function, a concrete function, a graph or a Keras model.

    Raises `ValueError` if there is none yet.

    >>> step = memsaver.function(tf.sin)
    >>> _ = step(tf.ones(4))
    >>> memsaver.plan_of(step).overhead
    0.0
    """
    training = training_of(step_or_model)
    step = training.step if training else step_or_model
    found = choosing.for_step(step, (), "memsaver.plan_of").plan_of(step)
    if found is None:
        raise ValueError(
            f"no plan has been applied to {step_or_model!r:.80}. One is made on the first call of "
            "a step that uses memsaver, or on the first batch after checkpoint_model; "
            "memsaver.plan() makes one without running anything."
        )
    return found


def _plan_digraph(digraph: Any, request: Request) -> Plan:
    from memsaver.planning.digraph import DigraphBackend, read_digraph

    if request.mode not in (Mode.AUTO, Mode.MEMORY):
        raise ValueError('a DiGraph takes checkpoints="auto", "memory" or a Plan')
    return planning.decide(DigraphBackend([read_digraph(digraph)]), request).plan
