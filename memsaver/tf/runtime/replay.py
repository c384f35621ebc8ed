"""Replays a step's allocations in simulated heaps, to predict what the allocator wastes.

Fragmentation depends on what the process allocated before. So a step is replayed in several heaps,
each with a different history, and the worst one counts.
"""

import itertools
import random
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from memsaver.machine.runtime import Simulated
from memsaver.tf.runtime import bfc

# The most heaps to replay a step in. Fewer are used if the allocations in all of them together
# would exceed the second number.
_HEAPS, _MOST_REPLAYED = 12, 150_000
_PIECES = 8  # allocations that stand for the many tensors inside a list or an opaque op
# The most pieces to divide one allocation into, and the number of tensors that stand for the
# resident memory.
_MOST_PIECES, _RESIDENT_PIECES = 64, 24
_LIMIT_GROWTH = 1.02  # the factor by which `least_limit` raises a limit that ran out of memory


class Allocations(NamedTuple):
    sizes: list[int]
    events: list[int]  # event `i` makes allocation `i`, and event `~i` frees it


def highest_peak(step: Allocations) -> int:
    heaps = (_used_heap(step.sizes, draw) for draw in _pasts(step.sizes) if step.sizes)
    return max((_replay(heap, *step) for heap in heaps), default=0)


def least_limit(step: Allocations, resident_bytes: int, limit_bytes: int) -> int:
    """Return the least memory, from `limit_bytes` up, in which the step fits in every heap.

    Each heap holds `resident_bytes` of weights first. The result is exact to about 2%.
    """
    while True:
        try:
            for draw in _pasts(step.sizes):
                _replay(_heap_with_weights(resident_bytes, limit_bytes, draw), *step)
        except bfc.Refused:
            limit_bytes = int(_LIMIT_GROWTH * limit_bytes) + 1
        else:
            return limit_bytes


def allocations(
    run: Simulated, incoming: Sequence[int], composite: Collection[int], chunked: Mapping[int, int]
) -> Allocations:
    """List what a run allocates and frees. `Executor` describes the other arguments."""
    graph, timeline, schedule = run.graph, run.timeline, run.schedule or run.graph.plain
    born: list[list[int]] = [[] for _ in schedule]
    dying: list[list[int]] = [[] for _ in range(len(schedule) + 1)]
    for life in timeline.lifetimes:
        born[life.first].append(life.value)
        dying[life.last].append(life.value)
    sizes = list(incoming)
    events = list(range(len(sizes)))
    pieces: dict[int, Sequence[int]] = {}  # the allocations that hold each value's latest copy
    held_bytes = 0

    def allocate(size: int, node: int, largest: int | None = None) -> range:
        """Allocate `size` bytes in pieces of `largest`, or else in equal pieces.

        The last piece takes what is left. Returns the numbers of the new allocations.
        """
        count = _PIECES if node in composite else 1
        piece = max(largest or -(-size // count), -(-size // _MOST_PIECES), 1)
        first = len(sizes)
        sizes.extend(min(piece, size - start) for start in range(0, size, piece))
        events.extend(made := range(first, len(sizes)))
        return made

    for position, node in enumerate(schedule):
        overwritten = timeline.overwritten.get(position)
        for value in born[position]:
            size = graph.values[value].bytes
            if overwritten is not None and graph.values[overwritten].bytes == size:
                pieces[value], pieces[overwritten], overwritten = pieces[overwritten], (), None
            else:
                pieces[value] = allocate(size, node)
            held_bytes += size
        reused = timeline.overwritten.get(position)
        reused_bytes = 0 if reused is None else graph.values[reused].bytes
        scratch_bytes = int(timeline.held_bytes[position]) - held_bytes + reused_bytes
        scratch = allocate(scratch_bytes, node, chunked.get(node))
        events.extend(~piece for piece in scratch)
        for value in dying[position]:
            events.extend(~piece for piece in pieces[value])
            held_bytes -= graph.values[value].bytes
    events.extend(~piece for value in dying[-1] for piece in pieces[value])
    events.extend(~index for index in range(len(incoming)))
    return Allocations(sizes, events)


def _pasts(sizes: Sequence[int]) -> list[random.Random]:
    """Return a seeded random generator for each heap to replay in. A large step gets fewer."""
    count = min(max(_MOST_REPLAYED // max(len(sizes), 1), 1), _HEAPS)
    return list(map(random.Random, range(count)))


def _heap_with_weights(resident_bytes: int, limit_bytes: int, draw: random.Random) -> bfc.Heap:
    """Return the heap of a new process that has only created its weights.

    Each weight was copied from an initial value, which left a hole when it was freed.
    """
    heap = bfc.Heap(limit_bytes=limit_bytes)
    cuts = sorted(draw.randint(0, resident_bytes) for _ in range(_RESIDENT_PIECES - 1))
    for start, end in itertools.pairwise([0, *cuts, resident_bytes]):
        initial = heap.allocate(end - start + 1)
        heap.allocate(end - start + 1)
        heap.free(initial)
    return heap


def _used_heap(sizes: Sequence[int], draw: random.Random) -> bfc.Heap:
    """Return a fragmented heap, in which some earlier tensors are alive and others left holes."""
    heap = bfc.Heap(bfc.FIRST_REGION_BYTES << draw.randrange(6))
    earlier = [heap.allocate(draw.choice(sizes) // draw.randint(1, 4) + 1) for _ in range(24)]
    for chunk in draw.sample(earlier, len(earlier) // 2):
        heap.free(chunk)
    return heap


def _replay(heap: bfc.Heap, sizes: Sequence[int], events: Sequence[int]) -> int:
    """Replay the events, and return the peak above what the heap already held.

    They run twice, because the first step grows the heap that later steps start from.
    """
    chunks: dict[int, bfc.Chunk] = {}
    resident_bytes = peak_bytes = heap.in_use_bytes
    for event in (*events, *events):
        if event < 0:
            heap.free(chunks[~event])
        else:
            chunks[event] = heap.allocate(sizes[event])
            peak_bytes = max(peak_bytes, heap.in_use_bytes)
    return peak_bytes - resident_bytes
