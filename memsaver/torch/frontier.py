"""Chooses the outputs that are left uncomputed, and the smaller tensors that are kept for them.

Those include a copy of each trainable weight on the way, so that an output is right also if it is
read after the optimizer's step.
"""

import heapq
from collections.abc import Collection, Sequence

from memsaver.torch.buffers import LEAST_LAZY_BYTES, Buffer
from memsaver.torch.program import Op
from memsaver.torch.recording import Recording

_MOST_SHARE = 1 / 2  # of an output's size, that may be kept in its place
_SMALL_SHARE = 1 / 8  # the search goes no further back than to this, as a read would take longer
_MOST_OPS = 256  # that the search passes for one output


def choose(
    recording: Recording, buffers: Sequence[Buffer], safe: Collection[int], may_rerun: Collection
) -> tuple[list[Buffer], list[int]]:
    """Return the buffers that can wait, and the values to keep. Inputs in `safe` need no copy.

    A read of a buffer in `may_rerun` may take the whole forward pass.
    """
    waiting, kept, others = list[Buffer](), set[int](), list[Buffer]()
    for buffer in sorted(buffers, key=lambda each: -each.bytes):
        is_large = buffer.bytes > LEAST_LAZY_BYTES
        if is_large and (found := _nearby(recording, buffer, {*safe, *kept})) is not None:
            waiting.append(buffer)
            kept |= found
        elif buffer in may_rerun:
            others.append(buffer)
    if (total_bytes := sum(buffer.bytes for buffer in others)) > LEAST_LAZY_BYTES:
        found = inputs_for(recording, others).difference(safe, kept)
        if sum(recording.types[value].bytes for value in found) <= _MOST_SHARE * total_bytes:
            return waiting + others, sorted(kept | found)
    return waiting, sorted(kept)


def inputs_for(recording: Recording, buffers: Sequence[Buffer]) -> set[int]:
    values = [buffer.value for buffer in buffers]
    ops = recording.needed_for(values, recording.known)
    return recording.known.keys() & {*values, *(v for at in ops for v in recording.ops[at].inputs)}


def _maker_of(recording: Recording, value: int) -> Op | None:
    return None if value in recording.known else recording.ops[recording.producer[value]]


def _nearby(recording: Recording, buffer: Buffer, free: Collection[int]) -> set[int] | None:
    """Replace the largest value by those that it is made from, and return the smallest set seen."""
    frontier, seen, largest_first = dict[int, int](), set[int](), list[tuple[int, int]]()

    def add(value: int) -> None:
        while (op := _maker_of(recording, value)) and op.is_view:
            value = op.inputs[0]
        if value not in seen and value not in free:
            seen.add(value)
            frontier[value] = recording.types[value].bytes
            if op and not op.kept_because:
                heapq.heappush(largest_first, (-frontier[value], -value))

    add(buffer.value)
    best, best_bytes = None, _MOST_SHARE * buffer.bytes + 1
    for _ in range(_MOST_OPS):
        if (size := sum(frontier.values())) < best_bytes:
            best, best_bytes = set(frontier), size
        if size <= _SMALL_SHARE * buffer.bytes or not largest_first:
            break
        del frontier[value := -heapq.heappop(largest_first)[1]]
        for each in recording.ops[recording.producer[value]].inputs:
            add(each)
    return best
