"""Shows progress bars and spinners during long work."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 2.0  # how long work may take before a bar appears


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield the items. After a few seconds, show a bar if standard error is a terminal."""
    began = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - began > PATIENCE_SECONDS and sys.stderr.isatty():
            from rich import console, progress

            yield from progress.track(
                items[done:],
                description,
                console=console.Console(stderr=True),
                transient=True,
            )
            return
        yield item


@contextlib.contextmanager
def busy(description: str) -> Iterator[None]:
    """Show a spinner while the `with` block runs, if standard error is a terminal.

    In a notebook, print the description instead, once for each process.
    """
    from rich import console

    shown = console.Console(stderr=True)
    if shown.is_jupyter:
        _say_once(description)
    with shown.status(description) if sys.stderr.isatty() else contextlib.nullcontext():
        yield


@functools.cache
def _say_once(description: str) -> None:
    print(f"{description}...", file=sys.stderr, flush=True)
