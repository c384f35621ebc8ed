"""Makes a step report the sizes that depend on its data, so that the next plan can use them."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from memsaver.tf.analysis.shapes import Shape, is_loop_counter
from memsaver.tf.graph import edit
from memsaver.tf.private import op_facts
from memsaver.tf.private.op_facts import FuncGraph


class Observer:
    """Records the largest and the latest shape of each watched tensor, by name.

    For a loop's counter, the recorded shape is `(iterations,)`.
    """

    def __init__(self) -> None:
        self.largest: dict[str, Shape] = {}
        self.latest: dict[str, Shape] = {}
        self._lock = threading.Lock()

    def watch(self, graph: FuncGraph, tensors: Sequence[tf.Tensor]) -> None:
        """Add ops to a finished function that report these shapes on each run."""
        names, first = [tensor.name for tensor in tensors], op_facts.op_count(graph)

        def receive(*shapes: np.ndarray) -> bool:
            seen = {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=True)}
            self.latest = self.latest | seen
            self.note(seen)
            return True

        with (
            graph.as_default(),
            tf.control_dependencies(None),
            graph.name_scope(edit.OBSERVING_SCOPE),
        ):
            shapes = []
            for tensor in tensors:
                with graph.device(tensor.device):
                    is_count = is_loop_counter(tensor)
                    shapes.append(tensor[None] if is_count else tf.raw_ops.Shape(input=tensor))
            with graph.device("CPU:0"):
                report = tf.numpy_function(receive, shapes, tf.bool)
        edit.tag(op_facts.ops_since(graph, first), tensors[0].op)
        graph.control_outputs.append(report.op)

    def note(self, shapes: Mapping[str, Sequence[int]]) -> None:
        with self._lock:
            for name, shape in shapes.items():
                seen = tuple(map(int, shape))
                before = self.largest.get(name, seen)
                self.largest[name] = (
                    tuple(map(max, before, seen)) if len(before) == len(seen) else seen
                )
