"""Finds the ops to keep when `checkpoints=` names tensors, layers or the graph collection."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from memsaver.tf.graph import edit
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.private import op_facts

COLLECTION = "checkpoints"


def chosen_ops(chosen: Sequence[Any] | None, graph: tf.Graph) -> set[tf.Operation]:
    """Return the ops that `chosen` names, or those in the "checkpoints" collection if it is `None`.

    A layer stands for the ops that make its outputs. Raises `ValueError` if the collection is empty
    or an item is not in this graph, and `TypeError` for anything but a tensor, an op or a layer.
    """
    if chosen is None:
        # A function's graph inherits the outer graph's collections, so drop other graphs' tensors.
        chosen = [
            t for t in graph.get_collection(COLLECTION) if getattr(t, "graph", graph) is graph
        ]
        if not chosen:
            raise ValueError(
                f'the graph collection "{COLLECTION}" is empty. Add tensors to it with '
                f'tf.compat.v1.add_to_collection("{COLLECTION}", tensor), or use '
                'checkpoints="auto".'
            )
    found: set[tf.Operation] = set()
    for item in _flattened(chosen):
        if _is_layer(item):
            found |= _outputs_of(item, graph)
        elif isinstance(item, tf.Tensor | tf.Operation):
            if not _is_in(item, graph):
                raise ValueError(
                    f"the checkpoint {_described(item)} belongs to another graph. Name tensors "
                    "that this trace of the step made, or name layers."
                )
            found.add(edit.as_op(item))
        else:
            raise TypeError(
                f"a checkpoint is a tensor of the graph or a Keras layer, not {item!r:.80}"
            )
    return found


def _is_layer(item: Any) -> bool:
    imported = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    return any(isinstance(item, keras.layers.Layer) for keras in imported)


def _flattened(items: Sequence[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (item if isinstance(item, list | tuple) else [item])]


def _is_in(item: tf.Tensor | tf.Operation, graph: tf.Graph) -> bool:
    return (isinstance(item, tf.Operation) or tf.is_symbolic_tensor(item)) and item.graph is graph


def _described(item: tf.Tensor | tf.Operation) -> str:
    is_named = isinstance(item, tf.Operation) or tf.is_symbolic_tensor(item)
    return repr(item.name) if is_named else f"of shape {item.shape}, an eager tensor,"


def _outputs_of(layer: Any, graph: tf.Graph) -> set[tf.Operation]:
    """Return the layer's output ops: those in its name scopes that a forward op outside reads."""
    forward = {op for op in graph.get_operations() if not makes_gradient(op)}
    # TensorFlow numbers a scope that is opened again, so "dense_1" may be a second call of
    # "dense". The scopes that read the layer's weights are its own; failing that, go by the name.
    numbered = re.compile(rf"(.*/)?{re.escape(layer.name)}(_\d+)?/")
    readers = (op for handle in _handles(layer, graph) for op in handle.consumers())
    scopes = {m[0] for op in readers if op in forward and (m := numbered.match(op.name))}
    if not scopes:
        matches = [m for op in forward if (m := numbered.match(op.name))]
        scopes = {m[0] for m in matches if not m[2]} or {m[0] for m in matches}
    if not scopes:
        raise ValueError(
            f"the checkpoint layer {layer.name!r} is not called in this step. "
            "Name layers of the model that is being trained."
        )
    inside = {op for op in forward if op.name.startswith(tuple(scopes))}
    return {
        op
        for op in inside
        if any(c in forward and c not in inside for t in op.outputs for c in t.consumers())
    }


def _handles(layer: Any, graph: tf.Graph) -> list[tf.Tensor]:
    variables = (w if isinstance(w, tf.Variable) else w.value for w in layer.weights)
    own = {id(getattr(variable, "handle", None)) for variable in variables}
    return [inner for outer, inner in op_facts.captures(graph) if id(outer) in own]
