"""A real terminal for standard error."""

import contextlib
import os
import sys

import pytest

from memsaver.core import progress


@contextlib.contextmanager
def impatient_terminal():
    """Show progress at once. Yields a function that reads until a text has appeared."""
    if not hasattr(os, "openpty"):
        pytest.skip("needs a pseudo-terminal")
    reading, writing = os.openpty()

    def read_until(text):
        seen = ""
        while text not in seen:
            seen += os.read(reading, 4096).decode()
        return seen

    with open(reading), open(writing, "w") as stream, pytest.MonkeyPatch.context() as patches:
        patches.setattr(progress, "PATIENCE_SECONDS", 0.0)
        with contextlib.redirect_stderr(stream):
            yield read_until


def shown_during(work):
    """Return all that an impatient terminal shows while `work()` runs."""
    with impatient_terminal() as read_until:
        work()
        print("the end", end="", file=sys.stderr, flush=True)
        return read_until("the end").removesuffix("the end")
