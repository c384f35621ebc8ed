"""`Runtime`: how the memory that a device reports differs from the simulated memory."""

from dataclasses import dataclass
from typing import ClassVar

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import Timeline, simulate


@dataclass(frozen=True)
class Simulated:
    """A graph with its schedule and the result of simulating it.

    With no schedule, the framework orders the ops as it does without memsaver.
    """

    graph: Graph
    schedule: Schedule | None
    timeline: Timeline


class Runtime:
    """Whatever runs one step's ops and allocates their memory.

    This base class is ideal: it runs the ops one by one in order, and wastes nothing. A backend
    overrides what differs in its framework.
    """

    compiler: ClassVar[str] = ""  # the name of the compiler that assigns the buffers, if one does

    def plain_timeline(self, graph: Graph) -> Timeline:
        """Simulate the step without a plan, including any memory that a plan would avoid."""
        return simulate(graph, graph.plain)

    def peak_bytes(self, run: Simulated) -> int:
        """Return the peak to expect from the device."""
        return run.timeline.peak_bytes

    def likely_bytes(self, peak_bytes: int) -> int:
        """Return the expected peak, plus memory that most runs take but the model cannot see."""
        return peak_bytes

    def most_bytes(self, run: Simulated, peak_bytes: int) -> int:
        """Return the peak that a budget should allow for: the expected one, in an unlucky run."""
        return peak_bytes

    def margin_bytes(self, run: Simulated, peak_bytes: int) -> int:
        """Return how many bytes of `most_bytes` are only a safety margin.

        The planner tries to fit the margin too, but raises no `BudgetError` if the rest fits.
        """
        return 0

    def first_aim(self, budget_bytes: int) -> int:
        """Return the simulated peak that the first search should aim at, to fit this budget."""
        return budget_bytes

    def limit_for(self, peak_bytes: int, aimed_at_bytes: int) -> int:
        """Return how high the simulated peak may rise when the runtime reorders or overlaps ops.

        This is asked only for a schedule that recomputes nothing. `peak_bytes` is its simulated
        peak, and `aimed_at_bytes` is the limit that its search was given, or 0.
        """
        return max(peak_bytes, aimed_at_bytes)

    def least_limit(self, run: Simulated, resident_bytes: int) -> int:
        """Return the least device memory in which the step does not run out of memory.

        That is its peak, the resident memory, and any free space that is lost to fragmentation.
        """
        return self.peak_bytes(run) + resident_bytes

    def least_plain_bytes(self, graph: Graph) -> int:
        """Return a peak that the plain step reaches, whatever the runtime optimizes away."""
        return self.plain_timeline(graph).peak_bytes
