"""The `Runtime` of a step that TensorFlow runs op by op, with its BFC allocator."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from memsaver.core.graph import Borrowed, Graph
from memsaver.core.order import breadth_first_order
from memsaver.core.simulator import Timeline, simulate
from memsaver.machine.runtime import Runtime, Simulated
from memsaver.search.remembering import remembered
from memsaver.tf.runtime import replay

_FIRST_AIM = 0.92  # the share of a budget that the first search aims at; a replay then checks it
# For a loop body's constants and small tensors, which count when its chunks are tiny.
_LOOP_MARGIN_BYTES = 2**20


@dataclass(frozen=True)
class Executor(Runtime):
    """TensorFlow's executor, which runs any op that is ready. The mappings are keyed by node."""

    composite: Collection[int] = ()  # nodes whose outputs and scratch are many tensors
    # For each loop over chunks, the bytes of the largest tensor in its scratch.
    chunked: Mapping[int, int] = field(default_factory=dict)
    # For each such loop, what the allocator adds to its body's peak, by a replay of the body.
    wasted_in_loops: Mapping[int, int] = field(default_factory=dict)
    # Further scratch that an op takes without a plan, which would pick a leaner kernel.
    plain_extra_bytes: Mapping[int, int] = field(default_factory=dict)
    # The part of an op's scratch that bypasses the allocator.
    unseen_bytes: Mapping[int, int] = field(default_factory=dict)
    copied_when_plain: Sequence[Borrowed] = ()  # without a plan, each read of these is a copy
    incoming: Sequence[int] = ()  # the bytes of each argument that the call copies to the device

    def plain_timeline(self, graph: Graph) -> Timeline:
        timeline = simulate(graph, graph.plain)
        avoidable = np.array([self.plain_extra_bytes.get(n, 0) for n in graph.plain], np.int64)
        for borrowed in self.copied_when_plain:
            for value in borrowed.values:
                first = graph.producer[value]
                avoidable[first : max(graph.borrowers[value], default=first) + 1] += borrowed.bytes
        return replace(timeline, held_bytes=timeline.held_bytes + avoidable)

    def peak_bytes(self, run: Simulated) -> int:
        seen, order = self._as_seen(run), run.schedule or run.graph.plain
        # The replay takes a loop's scratch at once, so it misses what the body's many ops waste.
        in_loops = (
            int(held_bytes) + self.wasted_in_loops[node] + sum(self.incoming)
            for node, held_bytes in zip(order, seen.timeline.held_bytes, strict=True)
            if node in self.wasted_in_loops
        )
        allocations = self._allocations(seen)
        terms = "replay", hashlib.sha256(repr(allocations).encode()).hexdigest()
        (replayed_bytes,) = remembered(
            run.graph, terms, lambda: (replay.highest_peak(allocations),)
        )
        return max(seen.timeline.peak_bytes, replayed_bytes, *in_loops)

    def likely_bytes(self, peak_bytes: int) -> int:
        return peak_bytes + _LOOP_MARGIN_BYTES * bool(self.chunked)

    def most_bytes(self, run: Simulated, peak_bytes: int) -> int:
        waste_bytes = peak_bytes - self._as_seen(run).timeline.peak_bytes
        held_bytes = self._unordered_bytes(run) if run.schedule is None else run.timeline.peak_bytes
        return self.likely_bytes(held_bytes + waste_bytes) + self._unlucky_bytes(run, waste_bytes)

    def margin_bytes(self, run: Simulated, peak_bytes: int) -> int:
        """Return the part of `most_bytes` that may exceed a budget without a `BudgetError`.

        That is the allowance for worse fragmentation than predicted, the incoming batch, and
        scratch outside the allocator.
        """
        alone = replace(self, incoming=())
        needed_bytes = alone.peak_bytes(run) if self.incoming else peak_bytes
        if run.schedule is None:
            needed_bytes += self._unordered_bytes(run) - run.timeline.peak_bytes
        return max(self.most_bytes(run, peak_bytes) - needed_bytes, 0)

    def first_aim(self, budget_bytes: int) -> int:
        return max(int(_FIRST_AIM * budget_bytes) - sum(self.incoming), 0)

    def limit_for(self, peak_bytes: int, aimed_at_bytes: int) -> int:
        return peak_bytes  # more would allow orders for which the allocator was not replayed

    def least_limit(self, run: Simulated, resident_bytes: int) -> int:
        lowest_bytes = replace(self, unseen_bytes={}).peak_bytes(run) + resident_bytes
        return replay.least_limit(self._allocations(run), resident_bytes, lowest_bytes)

    def _allocations(self, run: Simulated) -> replay.Allocations:
        return replay.allocations(run, self.incoming, self.composite, self.chunked)

    def _as_seen(self, run: Simulated) -> Simulated:
        """Return the run as the allocator sees it, without the scratch that bypasses it."""
        if not (run.schedule and self.unseen_bytes):
            return run
        held_bytes = run.timeline.held_bytes - [self.unseen_bytes.get(n, 0) for n in run.schedule]
        return replace(run, timeline=replace(run.timeline, held_bytes=held_bytes))

    def _unlucky_bytes(self, run: Simulated, waste_bytes: int) -> int:
        """Return the extra bytes to reserve for fragmentation.

        The executor orders small ops freely, so waste varies between runs. The margin is up to the
        predicted waste once more, and at most twice the largest tensor at the peak: enough for two
        more such tensors to get twice what they ask for.
        """
        timeline, waste_bytes = run.timeline, max(waste_bytes - sum(self.incoming), 0)
        alive = timeline.alive_at(timeline.peak_position) if waste_bytes else ()
        largest_bytes = max((run.graph.values[life.value].bytes for life in alive), default=0)
        return max(min(waste_bytes, 2 * largest_bytes, timeline.peak_bytes - waste_bytes), 0)

    def _unordered_bytes(self, run: Simulated) -> int:
        """Return the simulated peak to allow for a step that gets no control edges.

        The executor may run it breadth first, hold the scratch of two ops at once, and copy each
        variable that it writes.
        """
        graph = run.graph
        pure = (index for index, node in enumerate(graph.nodes) if not node.kept_because)
        scratch = (graph.nodes[n].scratch_bytes + self.plain_extra_bytes.get(n, 0) for n in pure)
        early_bytes = simulate(graph, breadth_first_order(graph)).peak_bytes
        peak_bytes = max(early_bytes, run.timeline.peak_bytes)
        return peak_bytes + max(scratch, default=0) + sum(graph.copied_bytes.values())
