"""Pauses Python's garbage collector during planning."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn off the garbage collector inside the `with` block.

    Planning creates millions of long-lived objects, and each collection would walk all of them.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
