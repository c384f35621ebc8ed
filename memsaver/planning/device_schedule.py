"""One device's schedule, and how it stands to the plain step and to a budget."""

import functools
from dataclasses import dataclass, replace

from memsaver.core.graph import Schedule
from memsaver.core.simulator import Timeline, simulate, simulate_plain
from memsaver.machine.allocator import BfcAllocator
from memsaver.machine.step import Step
from memsaver.machine.waits import unordered_peak_bytes
from memsaver.search.splitting import Split


@dataclass(frozen=True)
class DeviceSchedule:
    """`step` is `original` after its transformations. With no schedule it runs as it likes."""

    original: Step
    step: Step
    schedule: Schedule | None = None
    budget_bytes: int | None = None
    aimed_at_bytes: int = 0  # the simulated peak that the search was allowed
    split: Split | None = None  # of `original`

    @functools.cached_property
    def plain(self) -> Timeline:
        return simulate_plain(self.step.graph)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return self.plain if self.schedule is None else simulate(self.step.graph, self.schedule)

    def fingerprint(self) -> str:
        """A loop over chunks is one op, which does not show the ops that it stands for."""
        return self.step.fingerprint() + (self.original.fingerprint() if self.split else "")

    @property
    def recomputes(self) -> bool:
        return len(self.schedule or ()) > len(self.step.graph.nodes)

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The peak to expect from the device's allocator."""
        graph = self.step.graph
        return self.step.allocator.peak_bytes(graph, self.schedule or graph.plain, self._counted)

    @property
    def likely_bytes(self) -> int:
        """`peak_bytes`, and the small tensors in loops over chunks, which that leaves out."""
        return self.peak_bytes + self.step.allocator.margin_bytes(self.step.graph, self.timeline, 0)

    @functools.cached_property
    def most_bytes(self) -> int:
        """The peak that a budget must allow for."""
        is_unordered = self.schedule is None and self.step.device  # a bare graph runs in its order
        held = unordered_peak_bytes(self.step.graph) if is_unordered else self.timeline.peak_bytes
        return held + self._waste_bytes + self._unlucky_bytes

    @property
    def margin_bytes(self) -> int:
        """The part of `most_bytes` for which no budget is refused.

        That is bad luck, the batch, and the scratch that no peak shows.
        """
        allocator = self.step.allocator
        if not (isinstance(allocator, BfcAllocator) and allocator.incoming):
            return self._unlucky_bytes + self.timeline.peak_bytes - self._counted.peak_bytes
        alone = replace(self, step=replace(self.step, allocator=replace(allocator, incoming=())))
        return max(self.most_bytes - alone.most_bytes + alone.margin_bytes, 0)

    @functools.cached_property
    def _unlucky_bytes(self) -> int:
        allocator = self.step.allocator
        waste_bytes = max(self._waste_bytes - sum(allocator.incoming), 0)
        return allocator.margin_bytes(self.step.graph, self.timeline, waste_bytes)

    @property
    def _waste_bytes(self) -> int:
        return self.peak_bytes - self._counted.peak_bytes

    @functools.cached_property
    def _counted(self) -> Timeline:
        """Less the scratch of lean kernels, which bypasses the allocator."""
        nodes = [self.step.graph.nodes[index] for index in self.schedule or ()]
        unseen = [node.unseen_scratch_bytes for node in nodes]
        return replace(self.timeline, held_bytes=self.timeline.held_bytes - (unseen or 0))

    @property
    def limit_bytes(self) -> int:
        """What the simulated peak may reach when ops run side by side."""
        # More would undo recomputation, or allow orders that no replay of the allocator has seen.
        if self.recomputes or isinstance(self.step.allocator, BfcAllocator):
            return self.timeline.peak_bytes
        return max(self.timeline.peak_bytes, self.aimed_at_bytes)

    @property
    def transformed_overhead(self) -> float:
        """The extra time that the transformations take, as a share of the plain time."""
        seconds = self.original.graph.seconds
        return max(self.step.graph.seconds / seconds - 1, 0.0) if seconds else 0.0

    @property
    def overhead(self) -> float:
        seconds = self.step.graph.seconds
        slowdown = self.timeline.seconds / seconds if self.recomputes and seconds else 1.0
        return slowdown * (1 + self.transformed_overhead) - 1
