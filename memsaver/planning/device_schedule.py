"""One device's schedule, with its predicted peak, its margins and its overhead."""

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
    """The schedule of one device's step.

    `step` is `original` after its transformations. With no schedule, the framework orders the ops.
    """

    original: Step
    step: Step
    schedule: Schedule | None = None
    budget_bytes: int | None = None
    aimed_at_bytes: int = 0  # the limit on the simulated peak that the search was given
    split: Split | None = None  # the split that was applied to `original`

    @functools.cached_property
    def plain(self) -> Timeline:
        return simulate_plain(self.step.graph)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return self.plain if self.schedule is None else simulate(self.step.graph, self.schedule)

    def fingerprint(self) -> str:
        """Return the hash by which a saved plan is matched to this step.

        A split step adds the original's, since a loop over chunks is one op that hides its body.
        """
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
        """`peak_bytes` plus an allowance for the small tensors in loops over chunks."""
        return self.peak_bytes + self.step.allocator.margin_bytes(self.step.graph, self.timeline, 0)

    @functools.cached_property
    def most_bytes(self) -> int:
        """The peak that a budget should allow for, including the margin for an unlucky run."""
        is_unordered = self.schedule is None and self.step.device  # a bare graph runs in its order
        held = unordered_peak_bytes(self.step.graph) if is_unordered else self.timeline.peak_bytes
        return held + self._waste_bytes + self._unlucky_bytes

    @property
    def margin_bytes(self) -> int:
        """The part of `most_bytes` that may exceed a budget without a `BudgetError`.

        It covers unlucky fragmentation, the batch that the call copies to the device, and scratch
        that bypasses the allocator.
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
        """The timeline as the allocator sees it, without the scratch that bypasses it."""
        nodes = [self.step.graph.nodes[index] for index in self.schedule or ()]
        unseen = [node.unseen_scratch_bytes for node in nodes]
        return replace(self.timeline, held_bytes=self.timeline.held_bytes - (unseen or 0))

    @property
    def limit_bytes(self) -> int:
        """The simulated peak that the step may reach when the runtime reorders or overlaps ops."""
        # A limit above the schedule's own peak would give up what recomputation saved, or allow
        # orders for which the allocator has not been replayed.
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
