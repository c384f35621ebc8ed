"""The facts about a trace that planning needs besides the user's `Request`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from memsaver.planning.request import NO_LEEWAY, Leeway

InputShapes = dict[tf.Operation, tuple[int, ...]]


@dataclass(frozen=True)
class TraceContext:
    device: str | None = None  # for ops with no device set; `None` is TensorFlow's default
    compiled: bool = False  # whether XLA compiles the step
    dry: bool = False  # make a plan, but do not apply it
    leeway: Leeway = NO_LEEWAY
    # Returns sets of real input shapes, best first. The first that fits the budget is planned for.
    real_shapes: Callable[[tf.Graph], list[InputShapes]] = lambda graph: []
    variables: Sequence[tf.Tensor] = ()  # the handles of the variable arguments, in order
    incoming: Sequence[int] = ()  # the bytes of each NumPy argument, which the call copies
    # For tensors whose size depends on the data, `observed` has the shapes to plan for, by name.
    # `watch` adds ops to a graph that report the real shapes on each run.
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    watch: Callable[[tf.Graph, Sequence[tf.Tensor]], None] | None = None
    # `values` has the small arguments and variables that determine tensor sizes, by op name.
    # `foreseen` has the shapes worked out from them, by tensor name.
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    foreseen: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
