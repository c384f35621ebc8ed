"""The conditions under which every backend plans."""

import contextlib
from collections.abc import Iterator

from memsaver.core import collector, progress


@contextlib.contextmanager
def while_planning() -> Iterator[None]:
    """Pause the garbage collector, and show progress if the `with` block takes long.

    It may be nested. Do not run the user's code in it.
    """
    with collector.paused(), progress.busy("planning"):
        yield
