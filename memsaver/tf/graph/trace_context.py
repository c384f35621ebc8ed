"""What an entry point knows about a trace, besides what the user asks of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

InputShapes = dict[tf.Operation, tuple[int, ...]]


@dataclass(frozen=True)
class TraceContext:
    device: str | None = None  # of the ops that name none; by default, TensorFlow's choice here
    compiled: bool = False
    dry: bool = False  # plan, and leave the graph as it is
    # Real shapes of the inputs, best first: the first that fits the budget is planned for.
    real_shapes: Callable[[tf.Graph], list[InputShapes]] = lambda graph: []
    variables: Sequence[tf.Tensor] = ()  # the handles among the call's arguments, in their order
    incoming: Sequence[int] = ()  # the bytes of each NumPy argument, which the call copies
    # For sizes that depend on the data: what runs have shown, and how to have a graph report them.
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    watch: Callable[[tf.Graph, Sequence[tf.Tensor]], None] | None = None
    # The small arguments and variables that sizes come from, by their ops' names, and those sizes.
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    foreseen: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
