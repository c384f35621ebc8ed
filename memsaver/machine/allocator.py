"""Predicts the peak that a device will report: the simulated peak plus the allocator's waste."""

import itertools
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import Timeline
from memsaver.machine import bfc
from memsaver.machine.costs import Target

# XLA reorders each stage, adds copies for layouts, and leaves gaps between its buffers. The
# allowance for that is this share of the simulated peak, plus this many times the largest
# allocation.
_COMPILER_SHARE, _COMPILER_CHUNKS = 0.3, 2

_FIRST_AIM = 0.92  # the share of a budget that the first search aims at; a replay then checks it
# The most heaps to replay a step in. Fewer are used if the allocations in all of them together
# would exceed the second number.
_HEAPS, _MOST_REPLAYED = 12, 150_000
_PIECES = 8  # allocations that stand for the many tensors inside a list or an opaque op
# The most pieces to divide one allocation into, and the number of tensors that stand for the
# resident memory.
_MOST_PIECES, _RESIDENT_PIECES = 64, 24
# For a loop body's constants and small tensors, which count when its chunks are tiny.
_LOOP_MARGIN_BYTES = 2**20
_LIMIT_GROWTH = 1.02  # the factor by which `least_limit` raises a limit that ran out of memory


class Allocator:
    """An ideal allocator that wastes nothing. It serves graphs that run on no device."""

    incoming: Sequence[int] = ()  # the bytes of each argument that the call copies to the device

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        return timeline.peak_bytes

    def first_aim(self, budget_bytes: int) -> int:
        """Return the simulated peak that the first search should aim at, to fit this budget."""
        return budget_bytes

    def margin_bytes(self, graph: Graph, timeline: Timeline, waste_bytes: int) -> int:
        """Return the bytes that an unlucky run may waste on top of the predicted `waste_bytes`."""
        return 0

    def least_limit(
        self, graph: Graph, schedule: Schedule, timeline: Timeline, resident_bytes: int
    ) -> int:
        """Return the least device memory in which the step does not run out of memory.

        That is its peak, the resident memory, and any free space that is lost to fragmentation.
        """
        return self.peak_bytes(graph, schedule, timeline) + resident_bytes


@dataclass(frozen=True)
class Compiler(Allocator):
    """An estimate of XLA's buffer assignment, which is used until the step has been compiled."""

    largest_bytes: int

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        chunks_bytes = _COMPILER_CHUNKS * self.largest_bytes
        return int((1 + _COMPILER_SHARE) * timeline.peak_bytes) + chunks_bytes

    def first_aim(self, budget_bytes: int) -> int:
        room_bytes = budget_bytes - _COMPILER_CHUNKS * self.largest_bytes
        return max(int(room_bytes / (1 + _COMPILER_SHARE)), 0)


@dataclass(frozen=True)
class BfcAllocator(Allocator):
    """A model of TensorFlow's allocator, which replays the schedule's allocations and frees.

    Fragmentation depends on what the process allocated before. So the step is replayed in several
    heaps, each with a different history, and the highest peak counts.
    """

    composite: Collection[int] = ()  # nodes whose outputs and scratch are many tensors
    # For each loop over chunks, the bytes of the largest tensor in its scratch.
    chunked: Mapping[int, int] = field(default_factory=dict)
    incoming: Sequence[int] = ()

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        sizes, events = self._events(graph, schedule, timeline)
        peaks = (_replay(_used_heap(sizes, draw), sizes, events) for draw in _pasts(sizes))
        return max(timeline.peak_bytes, *peaks) if sizes else timeline.peak_bytes

    def first_aim(self, budget_bytes: int) -> int:
        return max(int(_FIRST_AIM * budget_bytes) - sum(self.incoming), 0)

    def margin_bytes(self, graph: Graph, timeline: Timeline, waste_bytes: int) -> int:
        """Return the extra bytes to reserve for fragmentation.

        The executor orders small ops freely, so waste varies between runs. The margin is up to the
        predicted waste once more, and at most twice the largest tensor at the peak: enough for two
        more such tensors to get twice what they ask for. A step with loops over chunks gets a fixed
        amount on top.
        """
        alive = timeline.alive_at(timeline.peak_position) if waste_bytes else ()
        largest_bytes = max((graph.values[life.value].bytes for life in alive), default=0)
        margin = max(min(waste_bytes, 2 * largest_bytes, timeline.peak_bytes - waste_bytes), 0)
        return margin + _LOOP_MARGIN_BYTES * bool(self.chunked)

    def least_limit(
        self, graph: Graph, schedule: Schedule, timeline: Timeline, resident_bytes: int
    ) -> int:
        sizes, events = self._events(graph, schedule, timeline)
        limit_bytes = super().least_limit(graph, schedule, timeline, resident_bytes)
        while True:
            try:
                for draw in _pasts(sizes):
                    _replay(_heap_with_weights(resident_bytes, limit_bytes, draw), sizes, events)
            except bfc.Refused:
                limit_bytes = int(_LIMIT_GROWTH * limit_bytes) + 1
            else:
                return limit_bytes

    def _events(
        self, graph: Graph, schedule: Schedule, timeline: Timeline
    ) -> tuple[list[int], list[int]]:
        """Return the size of each allocation, and the events in order.

        Event `i` makes allocation `i`, and event `~i` frees it.
        """
        born: list[list[int]] = [[] for _ in schedule]
        dying: list[list[int]] = [[] for _ in range(len(schedule) + 1)]
        for life in timeline.lifetimes:
            born[life.first].append(life.value)
            dying[life.last].append(life.value)
        sizes = list(self.incoming)
        events = list(range(len(sizes)))
        pieces: dict[int, Sequence[int]] = {}  # the allocations that hold each value's latest copy
        held_bytes = 0

        def allocate(size: int, node: int, largest: int | None = None) -> range:
            """Allocate `size` bytes in pieces of `largest`, or else in equal pieces.

            The last piece takes what is left. Returns the numbers of the new allocations.
            """
            count = _PIECES if node in self.composite else 1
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
            scratch = allocate(scratch_bytes, node, self.chunked.get(node))
            events.extend(~piece for piece in scratch)
            for value in dying[position]:
                events.extend(~piece for piece in pieces[value])
                held_bytes -= graph.values[value].bytes
        events.extend(~piece for value in dying[-1] for piece in pieces[value])
        events.extend(~index for index in range(len(self.incoming)))
        return sizes, events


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


def allocator_for(
    allocations: Sequence[int],
    target: Target,
    composite: Collection[int] = (),
    chunked: Mapping[int, int] | None = None,
) -> Allocator:
    """Return the allocator model for a step that makes allocations of these sizes on `target`."""
    if target.compiled or target.clustered:
        return Compiler(max(allocations, default=0))
    return BfcAllocator(composite, chunked or {})
