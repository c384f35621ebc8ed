"""Progress of a command, as one line for each stage of its work."""

import sys


def announce(stage: str) -> None:
    """Print the current stage of the work to stderr, if that is a terminal.

    The planner's progress bar also shows only there. The line is ended, to leave room for the bar.
    """
    if sys.stderr.isatty():
        print(f"{stage}...", file=sys.stderr, flush=True)
