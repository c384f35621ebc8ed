"""The objective of a search."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    """Asks for the fastest schedule within `budget_bytes`, or else the lowest peak in limited time.

    Without a budget, a schedule may take `most_extra_seconds` longer than the plain step.
    `most_seconds_for_peak` keeps the search from spending time on tiny savings: it is the extra
    time that is still worth paying to divide the peak by e.
    """

    budget_bytes: int | None = None
    most_extra_seconds: float = math.inf
    most_seconds_for_peak: float = math.inf

    def excess(self, peak_bytes: float, extra_seconds: float) -> float:
        """Return the bytes over the budget or, with no budget, the seconds over the time limit."""
        if self.budget_bytes is not None:
            return max(peak_bytes - self.budget_bytes, 0)
        return max(extra_seconds - self.most_extra_seconds, 0)

    def rank(self, peak_bytes: float, extra_seconds: float) -> tuple[float, float, float]:
        """Return a sort key that is lower for the better schedule."""
        excess = self.excess(peak_bytes, extra_seconds)
        if self.budget_bytes is not None:
            return excess, extra_seconds, peak_bytes
        worth = math.log(max(peak_bytes, 1)) + extra_seconds / self.most_seconds_for_peak
        return excess, worth, extra_seconds
