"""The host's memory: how much more this process may take, its heap, and the CPU's cache."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2 and v1: the mount point, the files that hold the limit and the usage, and the entry
# of memory.stat for the page cache that can be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}
_SC_LEVEL3_CACHE_SIZE = 194  # in glibc; Python has no name for it
_USUAL_L3_BYTES = 32 * 2**20  # assumed where the system reports no size
_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES = -3, 2**20  # an option in glibc's malloc.h, and its value
_MOST_HEAP_GROWTH = 3  # times a step's peak; twice was measured, for tiles of many sizes


@functools.cache
def l3_cache_bytes() -> int:
    """Return the size of the L3 cache. A virtual machine may report that of the whole chip."""
    reported = os.sysconf(_SC_LEVEL3_CACHE_SIZE) if platform.libc_ver()[0] == "glibc" else 0
    return reported if reported > 0 else _USUAL_L3_BYTES


def avoid_holes_if_short_of_memory(peak_bytes: int) -> None:
    """Have glibc give large blocks back to the system, if a step would leave little memory free.

    By default it keeps freed blocks of up to 32 MiB in its heap, where a larger one cannot reuse
    them. Giving them back costs page faults, and holds for the rest of the process.
    """
    is_short = _MOST_HEAP_GROWTH * peak_bytes > min(free_by_each_limit())
    if is_short and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
        libc.malloc_trim(0)


def free_by_each_limit() -> Iterator[int]:
    """Yield the bytes left under each limit: physical memory, cgroups, and those of `ulimit`."""
    yield psutil.virtual_memory().available
    yield from free_in_cgroups(Path("/"))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for limit, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
                yield most - size


def free_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the memory limit of this process's cgroup and of each ancestor.

    A container sets its limit on the top group, and Slurm or systemd on one further down.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / mount / path for path in (own, *own.parents)):
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                used = int((folder / usage).read_text())
                yield int(most) - used + _statistic(folder / "memory.stat", cache)


def _statistic(path: Path, name: str) -> int:
    lines = path.read_text().splitlines() if path.exists() else []
    return int(dict(map(str.split, lines)).get(name, 0))
