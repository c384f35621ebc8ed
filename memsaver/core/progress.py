"""Shows what memsaver is doing, once it has kept the user waiting for two seconds.

The line appears on a terminal or in a notebook, and is erased afterwards. A thread writes it, since
the work may be one long call of a compiler. Nothing is written to a file or a pipe.
"""

import contextlib
import math
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 2.0  # how long work may take before the line appears
_REFRESH_SECONDS = 0.25
_LONGEST_BREAK_SECONDS = 0.25  # work that resumes this soon counts as the same wait


@dataclass(eq=False)
class _Activity:
    description: str


@dataclass
class _Wait:
    """The user's current wait. All threads share it, as they share the screen."""

    activities: list[_Activity] = field(default_factory=list)  # the innermost is last
    began: float = 0.0
    ended: float = -math.inf
    ticker: "_Ticker | None" = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    def add(self, activity: _Activity) -> None:
        with self.lock:
            self.activities.append(activity)
            if len(self.activities) == 1 and (line := _line()):
                if time.monotonic() - self.ended > _LONGEST_BREAK_SECONDS:
                    self.began = time.monotonic()
                self.ticker = _Ticker(self, line)
                self.ticker.start()

    def remove(self, activity: _Activity) -> None:
        with self.lock:
            self.activities.remove(activity)
            if not self.activities and (ticker := self.ticker):
                self.ticker, self.ended = None, time.monotonic()
                ticker.is_over.set()
                ticker.join()


class _TerminalLine:
    def __init__(self) -> None:
        self._stream, self._length = sys.stderr, 0

    def show(self, text: str) -> None:
        # A line that wraps could not be overwritten. The cursor goes back to its start, so that
        # other output replaces the line.
        text = text[: shutil.get_terminal_size().columns - 1]
        print(f"\r{text:{self._length}}\r", end="", file=self._stream, flush=True)
        self._length = len(text)


class _NotebookLine:
    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str) -> None:
        if self._handle:
            self._handle.update({"text/plain": text}, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._handle = display({"text/plain": text}, raw=True, display_id=True)


class _Ticker(threading.Thread):
    def __init__(self, wait: _Wait, line: _TerminalLine | _NotebookLine) -> None:
        super().__init__(name="memsaver progress", daemon=True)
        self._wait, self._line, self.is_over = wait, line, threading.Event()

    def run(self) -> None:
        wait = self._wait
        if self.is_over.wait(wait.began + PATIENCE_SECONDS - time.monotonic()):
            return
        with contextlib.suppress(OSError, ValueError):  # the terminal or the stream was closed
            while not self.is_over.is_set():
                doing = ", ".join(dict.fromkeys(each.description for each in [*wait.activities]))
                self._line.show(f"memsaver, {time.monotonic() - wait.began:.0f} s: {doing}")
                self.is_over.wait(_REFRESH_SECONDS)
            self._line.show("")


_WAIT = _Wait()


@contextlib.contextmanager
def busy(description: str) -> Iterator[_Activity]:
    """Show the description if the `with` block takes long. Nested blocks share one line."""
    _WAIT.add(activity := _Activity(description))
    try:
        yield activity
    finally:
        _WAIT.remove(activity)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield the items. If that takes long, show the description and the share that is done."""
    with busy(description) as activity:
        for done, item in enumerate(items):
            activity.description = f"{description} {done / len(items):.0%}"
            yield item


def _line() -> _TerminalLine | _NotebookLine | None:
    """Return the line on which the user would see progress, or `None` if nobody is watching."""
    if type(sys.stderr).__module__.startswith("ipykernel") and "IPython.display" in sys.modules:
        return _NotebookLine()
    with contextlib.suppress(AttributeError, ValueError):  # there is no stream, or it was closed
        return _TerminalLine() if sys.stderr.isatty() else None
    return None
