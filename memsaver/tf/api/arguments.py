"""Reads the real shapes of a step's arguments, for traces that have `None` in a shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver.planning.sizes import InputSizes
from memsaver.tf.analysis import input_sizes
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shape
from memsaver.tf.graph.trace_context import InputShapes
from memsaver.tf.private import tracing


@dataclass(frozen=True)
class Call:
    """The tensor arguments of one call, in the order of the placeholders."""

    shapes: InputSizes | None = None  # `None` unless all are fully known
    # The arguments small enough to hold a size, by their index.
    small: Mapping[int, Any] = field(default_factory=dict)

    def given_to(self, graph: tf.Graph) -> InputShapes:
        """Map the graph's placeholders to the call's shapes. Returns `{}` if they do not match."""
        inputs = input_sizes.placeholders(graph)[: len(self.shapes or ())]
        traced = [op.outputs[0].shape for op in inputs]
        if self.shapes is None or not _suit(traced, self.shapes):
            return {}
        return dict(zip(inputs, self.shapes, strict=True))

    def each_given_to(self, graph: tf.Graph, options: Sequence[InputSizes]) -> list[InputShapes]:
        """Return a map from placeholder to shape for each of `options`, without duplicates.

        An option supplies only the sizes that the trace left as `None`. Returns `[]` if this call
        does not match the graph's placeholders.
        """
        inputs = list(self.given_to(graph))
        traced = [op.outputs[0].shape for op in inputs]
        distinct = dict.fromkeys(tuple(map(input_sizes.filled, traced, each)) for each in options)
        return [dict(zip(inputs, option, strict=True)) for option in distinct if inputs]


def read_call(function: Any, args: tuple, kwargs: dict[str, Any]) -> Call:
    try:
        values = tracing.arguments_of(function, args, kwargs)
        if signature := function.input_signature:  # it turns lists and numbers into tensors too
            leaves = tracing.flatten_up_to(list(signature), values[: len(signature)], False)
            values = [
                np.asarray(v) if isinstance(v, list | tuple | int | float) else v for v in leaves
            ]
    except (TypeError, ValueError):
        return Call()  # `tf.function` will raise a clearer error
    leaves = [leaf for value in tf.nest.flatten(values) for leaf in _components(value)]
    shapes = [tf.TensorShape(leaf.shape) for leaf in leaves]
    if not all(shape.is_fully_defined() for shape in shapes):
        return Call()
    small = {
        index: leaf
        for index, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True))
        if shape.num_elements() <= SHAPE_ELEMENTS
        and not (isinstance(leaf, tf.TensorSpec) or tf.is_symbolic_tensor(leaf))
    }
    return Call(tuple(tuple(shape.as_list()) for shape in shapes), small)


def variables_of_call(function: Any, args: tuple, kwargs: dict[str, Any]) -> list[tf.Tensor]:
    """Return the handles of the variables among the arguments, in order and without duplicates."""
    try:
        leaves = tf.nest.flatten(tracing.arguments_of(function, args, kwargs))
    except (TypeError, ValueError):
        return []
    return list({id(v): v.handle for v in leaves if isinstance(v, tf.Variable)}.values())


def array_bytes_of_call(args: tuple, kwargs: dict[str, Any]) -> tuple[int, ...]:
    leaves = tf.nest.flatten((args, kwargs))
    return tuple(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.nbytes)


def _components(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return [value]
    if isinstance(value, tf.Variable):
        return []
    parts = tf.nest.flatten(value, expand_composites=True)
    dense = [part for part in parts if isinstance(part, tf.Tensor | tf.TensorSpec)]
    return [part for part in dense if part.dtype not in (tf.resource, tf.variant)]


def _suit(traced: Sequence[tf.TensorShape], shapes: Sequence[Shape]) -> bool:
    return len(traced) == len(shapes) and all(
        map(tf.TensorShape.is_compatible_with, traced, shapes)
    )
