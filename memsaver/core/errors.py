"""The error and the warning that memsaver adds to Python's own."""

from memsaver.core.units import format_bytes


class BudgetError(ValueError):
    """No schedule was found within the budget. It is raised before anything runs.

    Passing `lowest_peak_bytes` as the budget for the same step succeeds.
    """

    ag_pass_through = True  # or AutoGraph raises a StagingError in its place

    def __init__(
        self,
        message: str,
        budget_bytes: int = 0,
        lowest_peak_bytes: int = 0,
        baseline_bytes: int = 0,
    ) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.lowest_peak_bytes = lowest_peak_bytes
        self.baseline_bytes = baseline_bytes


def over_budget(
    budget_bytes: int,
    lowest_peak_bytes: int,
    baseline_bytes: int,
    *,
    cause: str,
    smaller: str,
    terms: str = "",
) -> BudgetError:
    """Build a `BudgetError` and its message.

    `terms` is appended to the sentence about the budget, and `cause` to the one about the lowest
    peak. `smaller` is what the user could use in place of a larger budget, such as "a smaller
    batch".
    """
    needed = format_bytes(lowest_peak_bytes, round_up=True)
    return BudgetError(
        f"no schedule found within {format_bytes(budget_bytes)}{terms}. The lowest peak found is "
        f"{needed} (plain: {format_bytes(baseline_bytes)}), {cause}. "
        f'Pass budget="{needed.replace(" ", "")}" or more, or use {smaller}.',
        budget_bytes,
        lowest_peak_bytes,
        baseline_bytes,
    )


class NothingSavedWarning(UserWarning):
    """The plan saves next to no memory, though the step has some to save. The message says why."""
