"""Simulates TensorFlow's BFC (best fit with coalescing) allocator, after bfc_allocator.cc.

The allocator counts the whole chunk that it hands out as in use, and splits a free chunk only if
the remainder is large.
"""

import bisect
import sys

_GRAIN_BYTES = 256  # `kMinAllocationSize`
_MOST_WASTED_BYTES = 128 * 2**20  # `kMaxInternalFragmentation`
FIRST_REGION_BYTES = 2 * 2**20  # the size at which a heap's regions start

Chunk = tuple[int, int]  # size and address, the order in which the allocator's bins sort chunks


class Refused(Exception):
    """Out of memory: no free chunk is large enough, and the limit allows no region that is."""


class Heap:
    """A heap that grows by adding regions of doubling size. Regions never merge."""

    def __init__(
        self, first_region_bytes: int = FIRST_REGION_BYTES, limit_bytes: int = sys.maxsize
    ) -> None:
        self.in_use_bytes, self._left_bytes = 0, limit_bytes // _GRAIN_BYTES * _GRAIN_BYTES
        self._next_region_bytes, self._end = first_region_bytes, 0
        self._free: list[Chunk] = []
        self._size_from: dict[int, int] = {}  # the size of each free chunk, by its start address
        self._size_up_to: dict[int, int] = {}  # the same, by its end address

    def allocate(self, size: int) -> Chunk:
        size = -(-size // _GRAIN_BYTES) * _GRAIN_BYTES
        if not self._free or self._free[-1][0] < size:
            self._extend(size)
        whole, address = self._free[bisect.bisect_left(self._free, (size, 0))]
        self._remove(whole, address)
        if whole >= 2 * size or whole - size >= _MOST_WASTED_BYTES:
            self._insert(whole - size, address + size)
            whole = size
        self.in_use_bytes += whole
        return whole, address

    def free(self, chunk: Chunk) -> None:
        size, address = chunk
        self.in_use_bytes -= size
        if following := self._size_from.get(address + size):
            self._remove(following, address + size)
            size += following
        if preceding := self._size_up_to.get(address):
            self._remove(preceding, address - preceding)
            size, address = size + preceding, address - preceding
        self._insert(size, address)

    def _extend(self, size: int) -> None:
        if size > self._left_bytes:
            raise Refused
        has_grown = self._next_region_bytes < size
        while self._next_region_bytes < size:
            self._next_region_bytes *= 2
        region_bytes = min(self._next_region_bytes, self._left_bytes)
        self._insert(region_bytes, self._end)
        self._left_bytes -= region_bytes
        self._end += region_bytes + _GRAIN_BYTES  # the gap keeps regions apart
        self._next_region_bytes *= 1 if has_grown else 2

    def _insert(self, size: int, address: int) -> None:
        bisect.insort(self._free, (size, address))
        self._size_from[address] = self._size_up_to[address + size] = size

    def _remove(self, size: int, address: int) -> None:
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._size_from[address], self._size_up_to[address + size]


def most_lost_at_region_ends(size: int, heap_bytes: int) -> int:
    """Return the most bytes that tensors of one size can waste in a heap of `heap_bytes`.

    The last tensor in each region may be given up to twice its size.
    """
    return min(size, _MOST_WASTED_BYTES) * (1 + (heap_bytes // FIRST_REGION_BYTES).bit_length())
