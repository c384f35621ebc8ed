"""Caches the results of searches in memory, and on disk for later processes."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from memsaver.core import cache
from memsaver.core.graph import Graph

_MOST_IN_MEMORY = 128  # with more results than this in memory, the oldest is dropped
_FEWEST_NODES_FOR_DISK = 100  # a smaller graph is quick to search again
# An edit of these may change a result.
_DECIDING_PACKAGES = ("core", "machine", "search", "tf/runtime")

_schedules: OrderedDict[tuple, tuple] = OrderedDict()


def remembered(graph: Graph, terms: tuple, search: Callable[[], tuple]) -> tuple:
    """Return the cached result of `search`, and call it only if there is none.

    `terms` must hold all that the result depends on besides the graph. The result must be storable
    as JSON.
    """
    key = (graph.digest, *terms)
    if (found := _schedules.get(key)) is None:
        is_large = len(graph.nodes) >= _FEWEST_NODES_FOR_DISK
        found = _schedules[key] = (
            _from_disk(repr((_version(), key)), search) if is_large else search()
        )
        if len(_schedules) > _MOST_IN_MEMORY:
            _schedules.popitem(last=False)
    return found


def forget() -> None:
    """Drop the results that are in memory."""
    _schedules.clear()


def _from_disk(key: str, search: Callable[[], tuple]) -> tuple:
    if (found := cache.load("schedule", key)) is None:
        cache.store("schedule", key, found := search())
    return tuple(found)


@functools.cache
def _version() -> str:
    """Return a hash of the search's source code, for the cache key.

    The version number would not do, since two commits may share one.
    """
    root = Path(__file__).parent.parent
    files = sorted(file for name in _DECIDING_PACKAGES for file in (root / name).glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
