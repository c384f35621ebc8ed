"""The one place where a budget, in any of its forms, becomes bytes."""

from collections.abc import Callable
from typing import NamedTuple

from memsaver.core.units import Budget, FreeOnDevice, Share


class PlainPeak(NamedTuple):
    """The range of peaks that a run of the plain step may measure."""

    least_bytes: int
    expected_bytes: int
    most_bytes: int


def budget_in_bytes(
    budget: Budget, plain_peak: Callable[[], PlainPeak], free_bytes: Callable[[], int]
) -> int:
    if isinstance(budget, FreeOnDevice):
        return free_bytes()
    if isinstance(budget, Share):
        # A small share is taken of about the lowest plain peak, so that it holds against any plain
        # run. A share of 1 is the highest plain peak, so that any plain run fits.
        least, expected, most = plain_peak()
        share = budget.fraction
        return max(most if share == 1 else int(share * (least + share * (expected - least))), 1)
    return budget
