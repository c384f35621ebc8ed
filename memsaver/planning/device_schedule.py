"""One device's schedule, with its predicted peak, its margins and its overhead."""

import functools
from dataclasses import dataclass

from memsaver.core.graph import Schedule
from memsaver.core.simulator import Timeline, simulate
from memsaver.machine.runtime import Simulated
from memsaver.machine.step import Step
from memsaver.search.split import Split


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
        return self.step.plain_timeline()

    @functools.cached_property
    def timeline(self) -> Timeline:
        return self.plain if self.schedule is None else simulate(self.step.graph, self.schedule)

    def fingerprint(self) -> str:
        """Return the hash by which a saved plan is matched to this step.

        If the step is split, the hash of `original` is appended, since a loop over chunks is one op
        that hides its body.
        """
        return self.step.fingerprint() + (self.original.fingerprint() if self.split else "")

    @property
    def recomputes(self) -> bool:
        return len(self.schedule or ()) > len(self.step.graph.nodes)

    @property
    def run(self) -> Simulated:
        return Simulated(self.step.graph, self.schedule, self.timeline)

    # `Runtime` describes these four figures.
    @functools.cached_property
    def peak_bytes(self) -> int:
        return self.step.runtime.peak_bytes(self.run)

    @property
    def likely_bytes(self) -> int:
        return self.step.runtime.likely_bytes(self.peak_bytes)

    @functools.cached_property
    def most_bytes(self) -> int:
        return self.step.runtime.most_bytes(self.run, self.peak_bytes)

    @functools.cached_property
    def margin_bytes(self) -> int:
        return self.step.runtime.margin_bytes(self.run, self.peak_bytes)

    @property
    def limit_bytes(self) -> int:
        """The simulated peak that the step may reach when the runtime reorders or overlaps ops."""
        if self.recomputes:  # any more would give up what recomputation has saved
            return self.timeline.peak_bytes
        return self.step.runtime.limit_for(self.timeline.peak_bytes, self.aimed_at_bytes)

    @property
    def transformed_overhead(self) -> float:
        """The extra time that the transformations take, as a share of the plain time."""
        return self._overhead_of(self.step.graph.seconds, self.plain)

    @property
    def overhead(self) -> float:
        graph = self.step.graph
        if not (self.recomputes and graph.seconds):
            return self.transformed_overhead
        if graph.pays_for_pages:
            return self._overhead_of(self.timeline.seconds, self.timeline)
        return self.timeline.seconds / graph.seconds * (1 + self.transformed_overhead) - 1

    def _overhead_of(self, seconds: float, timeline: Timeline) -> float:
        """Return the extra time as a share of the plain time. It is 0 if the plan is faster."""
        graph = self.original.graph
        plain_seconds = graph.seconds
        if graph.pays_for_pages:
            plain_seconds += graph.paging_seconds(self.original.plain_timeline().peak_bytes)
            seconds += graph.paging_seconds(timeline.peak_bytes)
        return max(seconds / plain_seconds - 1, 0.0) if plain_seconds else 0.0
