"""From what a schedule holds to the peak that its device will report."""

import itertools
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from memsaver.core.graph import Graph, Schedule
from memsaver.core.simulator import Timeline
from memsaver.machine import bfc
from memsaver.machine.costs import Target

# XLA orders each stage itself, adds copies for layouts, and leaves gaps between its buffers.
_COMPILER_SHARE, _COMPILER_CHUNKS = 0.3, 2

_FIRST_AIM = 0.92  # of a budget; only a first try, which the replay then judges
_HEAPS, _MOST_REPLAYED = 12, 150_000  # allocations, over all heaps
_PIECES = 8  # that stand for the many tensors inside a list or a closed op
_MOST_PIECES, _RESIDENT_PIECES = 64, 24
_LOOP_MARGIN_BYTES = 2**20  # a body's constants and small tensors, which rival tiny chunks
_LIMIT_GROWTH = 1.02  # from one limit that is tried to the next


class Allocator:
    """One that wastes nothing, as for a bare graph."""

    incoming: Sequence[int] = ()  # the arguments that the call itself copies to the device

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        return timeline.peak_bytes

    def first_aim(self, budget_bytes: int) -> int:
        """The simulated peak to search for first."""
        return budget_bytes

    def margin_bytes(self, graph: Graph, timeline: Timeline, waste_bytes: int) -> int:
        """What an unlucky run may waste on top of the predicted `waste_bytes`."""
        return 0

    def least_limit(
        self, graph: Graph, schedule: Schedule, timeline: Timeline, resident_bytes: int
    ) -> int:
        """The memory in which the step runs: its peak, what is resident, and holes of no use."""
        return self.peak_bytes(graph, schedule, timeline) + resident_bytes


@dataclass(frozen=True)
class Compiler(Allocator):
    """An allowance for XLA's buffer assignment, until the compiler itself is asked."""

    largest_bytes: int

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        chunks_bytes = _COMPILER_CHUNKS * self.largest_bytes
        return int((1 + _COMPILER_SHARE) * timeline.peak_bytes) + chunks_bytes

    def first_aim(self, budget_bytes: int) -> int:
        room_bytes = budget_bytes - _COMPILER_CHUNKS * self.largest_bytes
        return max(int(room_bytes / (1 + _COMPILER_SHARE)), 0)


@dataclass(frozen=True)
class BfcAllocator(Allocator):
    """TensorFlow's allocator, replayed over the schedule's allocations and frees.

    What it wastes depends on what the process did before. So the step runs in several heaps, each
    with another past, and the highest peak counts.
    """

    composite: Collection[int] = ()  # nodes whose outputs and scratch are many tensors
    chunked: Mapping[int, int] = field(default_factory=dict)  # the largest in each one's scratch
    incoming: Sequence[int] = ()

    def peak_bytes(self, graph: Graph, schedule: Schedule, timeline: Timeline) -> int:
        sizes, events = self._events(graph, schedule, timeline)
        peaks = (_replay(_used_heap(sizes, draw), sizes, events) for draw in _pasts(sizes))
        return max(timeline.peak_bytes, *peaks) if sizes else timeline.peak_bytes

    def first_aim(self, budget_bytes: int) -> int:
        return max(int(_FIRST_AIM * budget_bytes) - sum(self.incoming), 0)

    def margin_bytes(self, graph: Graph, timeline: Timeline, waste_bytes: int) -> int:
        """Small ops run in any order, so each run finds other holes, and some find worse ones.

        That is as much again, but no more than two more chunks of twice their size.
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
        """The size of each allocation; and in order, `i` to allocate one and `~i` to free it."""
        born: list[list[int]] = [[] for _ in schedule]
        dying: list[list[int]] = [[] for _ in range(len(schedule) + 1)]
        for life in timeline.lifetimes:
            born[life.first].append(life.value)
            dying[life.last].append(life.value)
        sizes = list(self.incoming)
        events = list(range(len(sizes)))
        pieces: dict[int, Sequence[int]] = {}  # of each value's latest run
        held_bytes = 0

        def allocate(size: int, node: int, largest: int | None = None) -> range:
            """In pieces of `largest`, or of the same size, and one for what is left."""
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
    """A seeded source of history for each heap that there is time to replay."""
    count = min(max(_MOST_REPLAYED // max(len(sizes), 1), 1), _HEAPS)
    return list(map(random.Random, range(count)))


def _heap_with_weights(resident_bytes: int, limit_bytes: int, draw: random.Random) -> bfc.Heap:
    """A new process's heap. Each weight was copied from an initial value, which left a hole."""
    heap = bfc.Heap(limit_bytes=limit_bytes)
    cuts = sorted(draw.randint(0, resident_bytes) for _ in range(_RESIDENT_PIECES - 1))
    for start, end in itertools.pairwise([0, *cuts, resident_bytes]):
        initial = heap.allocate(end - start + 1)
        heap.allocate(end - start + 1)
        heap.free(initial)
    return heap


def _used_heap(sizes: Sequence[int], draw: random.Random) -> bfc.Heap:
    """A heap that holds some tensors for good, with the holes that others have left."""
    heap = bfc.Heap(bfc.FIRST_REGION_BYTES << draw.randrange(6))
    earlier = [heap.allocate(draw.choice(sizes) // draw.randint(1, 4) + 1) for _ in range(24)]
    for chunk in draw.sample(earlier, len(earlier) // 2):
        heap.free(chunk)
    return heap


def _replay(heap: bfc.Heap, sizes: Sequence[int], events: Sequence[int]) -> int:
    """Twice, as the first run grows the heap that later ones find."""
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
    """For a step that allocates these sizes."""
    if target.compiled or target.clustered:
        return Compiler(max(allocations, default=0))
    return BfcAllocator(composite, chunked or {})
