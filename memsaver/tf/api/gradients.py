"""`memsaver.gradients`: a replacement for `tf.gradients` that uses less memory."""

from typing import Any

import keras
import tensorflow as tf

from memsaver.core.errors import BudgetError
from memsaver.planning.request import read_request
from memsaver.search.choose import Mode
from memsaver.tf.analysis import input_sizes
from memsaver.tf.analysis.chosen import chosen_ops
from memsaver.tf.api import pipeline, reuse
from memsaver.tf.graph import edit
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.trace_context import TraceContext
from memsaver.tf.private import op_facts, tracing


@tracing.unconverted
def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    checkpoints: Any = "auto",
    *,
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    costs: str = "model",
    max_shapes: Any = None,
    split: bool = True,
    **kwargs: Any,
) -> list[Any]:
    """Return the gradients of `ys` with respect to `xs`, like `tf.gradients` but in less memory.

    The options are those of `memsaver.function`; other keywords are those of `tf.gradients`, or of
    `tf.compat.v1.gradients`. A budget in bytes needs `max_shapes` if a shape has `None` in it. The
    plan covers the ops that exist now, whereas `memsaver.function` plans a whole step.

    >>> @tf.function(autograph=False)
    ... def slope(x):
    ...     return memsaver.gradients(tf.sin(tf.sin(x)), x, checkpoints="memory")[0]
    >>> float(slope(tf.constant(0.0)))
    1.0
    """
    request = read_request(checkpoints, budget, max_overhead, costs, max_shapes, split)
    ys, xs = _as_list(ys), [_unwrapped(x) for x in _as_list(xs)]
    graph = _graph_of(ys)
    if request.mode is Mode.CHOSEN:
        chosen_ops(request.chosen, graph)  # rejects a bad checkpoint before the graph is edited
    input_sizes.input_shapes(graph, request.max_shapes)
    if kwargs.get("stop_gradients") is not None:
        kwargs["stop_gradients"] = [_unwrapped(x) for x in _as_list(kwargs["stop_gradients"])]

    reuse.tie_to_runtime(graph)
    state, count = state_of(graph), op_facts.op_count(graph)
    context = TraceContext(variables=op_facts.passed_handles(graph))
    if state.dry_run:  # `memsaver.plan` is asking what this call would do
        request, context = state.dry_run[0].or_else(request), state.dry_run[1]
    elif state.asked:  # the whole step will be planned
        state.ask(request)
        return _differentiate(graph, ys, xs, grad_ys, kwargs)

    found = _differentiate(graph, ys, xs, grad_ys, kwargs)
    made = op_facts.ops_since(graph, count)
    if results := [t for t in tf.nest.flatten(found, expand_composites=True) if t is not None]:
        if graph.building_function:
            results += [y for y in ys if tf.is_symbolic_tensor(y) and y.graph is graph]
        try:
            pipeline.plan_gradients(results, request, context, op_facts.creation_index(made[0]))
        except BudgetError:
            _take_back(graph, made)
            raise
    return found


def _differentiate(
    graph: tf.Graph, ys: list[Any], xs: list[Any], grad_ys: Any, kwargs: dict[str, Any]
) -> list[Any]:
    state, count = state_of(graph), op_facts.op_count(graph)
    state.is_differentiating = True
    try:
        with graph.as_default():
            found = tf.compat.v1.gradients(ys, xs, grad_ys, **kwargs)
            found = [_own_result(gradient) for gradient in found]
    finally:
        state.is_differentiating = False
    state.backward.update(op.name for op in op_facts.ops_since(graph, count))
    return found


def _take_back(graph: tf.Graph, made: list[tf.Operation]) -> None:
    """Hide the gradient ops in `made` after planning has failed.

    Captures stay, as do the ops that the gradient has wired into the user's loops, and their
    ancestors.
    """
    new = set(made)
    staying = [
        op for op in made if op.type == "Placeholder" or not new.issuperset(edit.consumers(op))
    ]
    edit.hide(graph, new - edit.ancestors(staying))


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _unwrapped(x: Any) -> Any:
    return x.value if isinstance(x, keras.Variable) else x


def _graph_of(ys: list[Any]) -> tf.Graph:
    if tf.inside_function():
        return tf.compat.v1.get_default_graph()
    if tf.executing_eagerly():
        raise RuntimeError(
            "memsaver.gradients needs a graph, and this code runs eagerly. Call it inside a "
            "tf.function; or keep your GradientTape, and decorate the step with "
            "memsaver.function or its blocks with memsaver.checkpointed."
        )
    graphs = [y.graph for y in ys if tf.is_symbolic_tensor(y)]
    return graphs[0] if graphs else tf.compat.v1.get_default_graph()


def _own_result(gradient: Any) -> Any:
    """Return the gradient through a new `Identity`, or `None` if there is no gradient.

    The caller holds this tensor, so the rewrite cannot replace it. But it can point the `Identity`
    at a barrier's output or at a recomputed copy.
    """

    def tagged_identity(tensor: tf.Tensor) -> tf.Tensor:
        result = tf.identity(tensor)
        edit.tag([result.op], result.op.inputs[0].op)
        return result

    if gradient is None:
        return None
    with tf.name_scope("gradients"), tf.device(gradient.device):
        return tf.nest.map_structure(tagged_identity, gradient, expand_composites=True)
