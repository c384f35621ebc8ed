"""Reads the real shapes of a step's arguments, for traces that have `None` in a shape."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver.core.shapes import is_within
from memsaver.tf.analysis import input_sizes
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shape
from memsaver.tf.graph.trace_context import InputShapes
from memsaver.tf.private import tracing

# When an axis has grown, planning tries these multiples of its new size, in this order. The extra
# room keeps the number of new plans low.
_GROWTHS = (2, 1.3)

InputSizes = tuple[Shape, ...]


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
    """Return the handles of the variables among the arguments, each once, as the trace has them."""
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


class ShapeHistory:
    """Remembers the largest input shapes seen so far, and proposes shapes to plan for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Both tables are keyed by the ranks of the inputs.
        self._largest: dict[tuple[int, ...], InputSizes] = {}  # the maximum of each axis
        self._heaviest: dict[tuple[int, ...], InputSizes] = {}  # the call with the most elements
        self._outgrown: InputSizes | None = None

    def note(self, shapes: InputSizes | None) -> None:
        if shapes is None:
            return
        ranks = _ranks(shapes)
        with self._lock:
            before = self._largest.get(ranks, shapes)
            if not is_within(shapes, before):
                self._outgrown = before
            self._largest[ranks] = tuple(
                tuple(map(max, old, new)) for old, new in zip(before, shapes, strict=True)
            )
            self._heaviest[ranks] = max(self._heaviest.get(ranks, shapes), shapes, key=_elements)

    def candidates(
        self, graph: tf.Graph, call: Call, needs_room: bool, outgrown: InputSizes | None = None
    ) -> list[InputShapes]:
        """Return the sets of input shapes to try planning for, largest first.

        `needs_room` means that there is a limit in bytes, which a larger batch would exceed.
        `outgrown` holds the shapes of the graph's latest plan, if it has one.
        """
        if call.shapes is None or not (inputs := list(call.given_to(graph))):
            return []
        ranks, outgrown = _ranks(call.shapes), outgrown or self._outgrown
        largest, heaviest = self._largest[ranks], self._heaviest[ranks]
        # With no limit in bytes, plan for a call that really happened, so that the plan's figures
        # are true.
        options = [heaviest if is_within(call.shapes, heaviest) else call.shapes]
        if needs_room:
            options = [largest, call.shapes]
        if needs_room and outgrown and _ranks(outgrown) == ranks:
            options[:0] = [with_room(largest, outgrown, growth) for growth in _GROWTHS]
        traced = [op.outputs[0].shape for op in inputs]
        distinct = dict.fromkeys(
            tuple(map(input_sizes.filled, traced, option)) for option in options
        )
        return [dict(zip(inputs, option, strict=True)) for option in distinct]


def with_room(shapes: Sequence[Shape], before: Sequence[Shape], growth: float) -> InputSizes:
    """Return the larger of each pair of sizes, times `growth` where `shapes` exceeds `before`."""
    return tuple(
        tuple(math.ceil(new * growth) if new > old else old for new, old in zip(*pair, strict=True))
        for pair in zip(shapes, before, strict=True)
    )


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _ranks(shapes: Sequence[Shape]) -> tuple[int, ...]:
    return tuple(map(len, shapes))


def _suit(traced: Sequence[tf.TensorShape], shapes: Sequence[Shape]) -> bool:
    return len(traced) == len(shapes) and all(
        map(tf.TensorShape.is_compatible_with, traced, shapes)
    )
