"""Where a loop keeps its checkpoints.

The backward loop replays a leaf of a few iterations at a time. With a checkpoint before each leaf,
memory grows as the square root of the length (Chen et al. 2016). With fewer, it follows the
binomial schedule of Griewank and Walther 2000, which repeats the fewest iterations for its slots.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from memsaver.core.graph import Graph, Value
from memsaver.core.loops import LoopCandidate, LoopChoice, LoopSizes

_MOST_SLOTS = 1024  # of a binomial schedule, whose table is a constant of the graph
_SPARE_CARRIES = 2  # the start of the last leaf, and the place that the forward loop overwrites
_MOST_SLOTS_IN_RESERVE = 8  # enough for 3,003 leaves more than expected, at six repeats
_WORTHWHILE = 0.75  # the most that a loop may still hold, of what it held, to be run twice
_RUNG = 0.85  # of the one before, on the ladder of what loops may hold


@dataclass(frozen=True)
class Layout:
    leaf: int  # iterations
    slots: int  # checkpoints held at once
    is_binomial: bool = False  # holds its memory at any length, by repeating more iterations
    even_slots: int = 0  # of a binomial layout: the slots that are first filled one leaf apart

    def checkpoint_bytes(self, sizes: LoopSizes) -> int:
        """What the forward loop leaves for the gradient loop."""
        stacks = 2 if self.is_binomial and sizes.is_held_by_caller else 1
        carries = stacks * (self.slots + _SPARE_CARRIES)
        return carries * sizes.carry_bytes + sizes.iterations * sizes.stored_bytes

    def held_bytes(self, sizes: LoopSizes) -> int:
        """The same, with the leaf that the gradient loop refills."""
        return self.checkpoint_bytes(sizes) + self.leaf * sizes.refilled_bytes

    def leaves(self, iterations: int) -> int:
        return -(-iterations // self.leaf)

    def skipped_iterations(self, iterations: int) -> int:
        """The iterations that are run only to reach a checkpoint, the forward loop's among them."""
        leaves, repeats = self.leaves(iterations), 1
        if leaves <= self.even_slots:
            return iterations
        while math.comb(self.slots + repeats, repeats) < leaves:
            repeats += 1
        # Proposition 1 of Griewank and Walther.
        return self.leaf * max(repeats * leaves - math.comb(self.slots + repeats, repeats - 1), 0)


def square_root(sizes: LoopSizes) -> Layout:
    """The least memory at which each iteration is replayed once."""
    leaf = max(math.ceil(math.sqrt(sizes.iterations * sizes.ratio)), 1)
    if not sizes.must_stay_bounded:
        return Layout(leaf, max(-(-sizes.iterations // leaf), 1))
    # Iterations past the expected ones share the slots in reserve, by the binomial schedule.
    leaf = max(leaf, 2)
    leaves = max(-(-sizes.iterations // leaf), 2)
    slots = leaves + min(leaves, _MOST_SLOTS_IN_RESERVE)
    return Layout(leaf, slots, is_binomial=True, even_slots=leaves)


def smallest(sizes: LoopSizes) -> Layout:
    """Memory and repeats that both grow as the logarithm of the length."""
    return Layout(1, max(math.ceil(math.log2(max(sizes.iterations, 1)) / 2), 2), is_binomial=True)


def within(sizes: LoopSizes, budget_bytes: int, *, at_any_length: bool = False) -> Layout:
    """The fastest layout that fits, or else the smallest."""
    simple, least = square_root(sizes), smallest(sizes)
    if not at_any_length and simple.held_bytes(sizes) <= max(budget_bytes, least.held_bytes(sizes)):
        return simple
    fitting = []
    for slots in range(least.slots, _MOST_SLOTS + 1):
        room = budget_bytes - Layout(0, slots, is_binomial=True).held_bytes(sizes)
        if (leaf := min(room // max(sizes.refilled_bytes, 1), _MOST_SLOTS)) >= 1:
            fitting.append(Layout(leaf, slots, is_binomial=True))
    if at_any_length:
        return max(fitting, key=lambda layout: layout.leaf * layout.slots, default=least)
    return min(
        fitting, key=lambda layout: layout.skipped_iterations(sizes.iterations), default=least
    )


def reach_table(slots: int, repeats: int = 32) -> list[list[int]]:
    """`table[s][r]`: the most leaves that `s` slots reverse if none is skipped over more than
    `r` times. Capped, so that sums of entries fit an int32."""
    return [[min(math.comb(s + r, r), 2**29) for r in range(repeats)] for s in range(slots + 1)]


def is_worthwhile(layout: Layout, sizes: LoopSizes) -> bool:
    return layout.held_bytes(sizes) < _WORTHWHILE * sizes.all_plain_bytes


def lay_out(loops: Sequence[LoopSizes], choice: LoopChoice) -> list[Layout | None]:
    """Take the largest loops first. If all are not enough, shrink each by the same factor.

    `None` leaves a loop plain. A saved plan holds the choice, so the answer is part of its format.
    """
    found: list[Layout | None] = [None] * len(loops)
    eligible = {
        i: sizes
        for i, sizes in enumerate(loops)
        if sizes.is_marked or sizes.must_stay_bounded or not choice.only_marked
    }
    budget_bytes, total = choice.budget_bytes, sum(s.all_plain_bytes for s in eligible.values())
    for index, sizes in sorted(eligible.items(), key=lambda item: -item[1].all_plain_bytes):
        layout = square_root(sizes)
        is_needed = budget_bytes is None or total > budget_bytes or not sizes.length_is_known
        if sizes.must_stay_bounded or (is_needed and is_worthwhile(layout, sizes)):
            found[index] = layout
            total -= sizes.all_plain_bytes - layout.held_bytes(sizes)
    if budget_bytes is None or total <= budget_bytes:
        return found
    held = {i: min(s.all_plain_bytes, square_root(s).held_bytes(s)) for i, s in eligible.items()}
    for index, sizes in eligible.items():
        layout = within(sizes, budget_bytes * held[index] // max(sum(held.values()), 1))
        is_smaller = layout.held_bytes(sizes) < sizes.all_plain_bytes
        found[index] = layout if is_smaller or sizes.must_stay_bounded else None
    return found


def ladder(loops: Sequence[LoopSizes]) -> Iterator[LoopChoice]:
    """Ever smaller and slower choices, down to the smallest."""
    least = lay_out(loops, LoopChoice(0, only_marked=False))
    budget_bytes, earlier = sum(sizes.all_plain_bytes for sizes in loops), None
    while earlier != least:
        choice = LoopChoice(budget_bytes, only_marked=False)
        if (layouts := lay_out(loops, choice)) != earlier:
            yield choice
        budget_bytes, earlier = int(_RUNG * budget_bytes), layouts


def checkpointed(
    graph: Graph, candidates: Sequence[LoopCandidate], layouts: Iterator[Layout | None]
) -> Graph:
    """The graph as the simulator is to see it, with the next layout for each offer."""
    nodes, values = list(graph.nodes), list(graph.values)
    for candidate, layout in zip(candidates, layouts, strict=False):
        if layout is None:
            continue
        sizes, backward = candidate.sizes, nodes[candidate.backward]
        for value in candidate.saved:
            values[value] = Value(
                layout.checkpoint_bytes(sizes) if value == candidate.saved[0] else 0
            )
        repeats = max(layout.skipped_iterations(sizes.iterations) / max(sizes.iterations, 1), 1)
        nodes[candidate.backward] = replace(
            backward,
            seconds=backward.seconds + repeats * nodes[candidate.forward].seconds,
            scratch_bytes=backward.scratch_bytes + layout.leaf * sizes.refilled_bytes,
        )
    return replace(graph, nodes=tuple(nodes), values=tuple(values))
