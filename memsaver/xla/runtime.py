"""Estimates XLA's buffer assignment, for as long as a step has not been compiled."""

from dataclasses import dataclass

import numpy as np

from memsaver.core.graph import Graph
from memsaver.core.order import breadth_first_order
from memsaver.core.simulator import simulate
from memsaver.machine.runtime import Runtime, Simulated

# XLA reorders each stage, adds copies for layouts, and leaves gaps between its buffers. The
# allowance for that is this share of the simulated peak, plus this many times the largest
# allocation. Both are fitted by `python -m benchmarks tf-refit compiler`.
_EXTRA_SHARE, _EXTRA_BUFFERS = 0.3, 2


@dataclass(frozen=True)
class Xla(Runtime):
    largest_bytes: int  # the step's largest allocation

    compiler = "XLA"

    def peak_bytes(self, run: Simulated) -> int:
        buffers_bytes = _EXTRA_BUFFERS * self.largest_bytes
        return int((1 + _EXTRA_SHARE) * run.timeline.peak_bytes) + buffers_bytes

    def most_bytes(self, run: Simulated, peak_bytes: int) -> int:
        """Return `peak_bytes`, plus an allowance if the step has no schedule.

        Such a step has no barriers, so XLA may run its ops breadth first. The allowance is for that
        order, and for the scratch of a second op.
        """
        if run.schedule is not None:
            return peak_bytes
        graph = run.graph
        early_bytes = simulate(graph, breadth_first_order(graph)).peak_bytes
        scratch_bytes = max((n.scratch_bytes for n in graph.nodes if not n.kept_because), default=0)
        return peak_bytes + max(early_bytes - run.timeline.peak_bytes, 0) + scratch_bytes

    def first_aim(self, budget_bytes: int) -> int:
        room_bytes = budget_bytes - _EXTRA_BUFFERS * self.largest_bytes
        return max(int(room_bytes / (1 + _EXTRA_SHARE)), 0)

    def least_plain_bytes(self, graph: Graph) -> int:
        """Return the plain step's peak, counting only the activations that backward products read.

        XLA computes elementwise ops inside their readers, and may never store their results. A
        matrix product or a convolution reads its operands from memory, however XLA fuses.
        """
        nodes = graph.nodes
        read = {
            graph.buffer[value]
            for node in nodes
            if node.expensive and node.backward
            for value in node.inputs
        }
        change = np.zeros(len(nodes) + 2, np.int64)
        for life in simulate(graph, graph.plain).lifetimes:
            if life.value in read and not nodes[graph.producer[life.value]].backward:
                change[life.first] += graph.values[life.value].bytes
                change[life.last + 1] -= graph.values[life.value].bytes
        return int(change.cumsum().max())
