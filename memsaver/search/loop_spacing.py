"""Chooses at which iterations a loop keeps checkpoints.

The gradient loop replays a few iterations at a time, called a *leaf*. A *slot* holds one
checkpoint. With a checkpoint before each leaf, memory grows as the square root of the length (Chen
et al. 2016). With fewer, the loop follows the binomial schedule of Griewank and Walther 2000, which
repeats the fewest iterations for a given number of slots.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from memsaver.core.graph import Graph, Value
from memsaver.core.loops import LoopCandidate, LoopChoice, LoopSizes

# The most slots of a binomial schedule, whose table is a constant in the graph. `within` caps a
# leaf's iterations at the same number.
_MOST_SLOTS = 1024
# Copies of the carry beyond the slots: one for the start of the last leaf, and one that the forward
# loop overwrites.
_SPARE_CARRIES = 2
# Extra slots for a loop that runs longer than expected. Eight cover 3,003 more leaves at six
# repeats.
_MOST_SLOTS_IN_RESERVE = 8
_WORTHWHILE = 0.75  # replaying a loop is worth it if that cuts its memory to below this share
_RUNG = 0.85  # the factor by which `ladder` lowers the loops' budget at each step


@dataclass(frozen=True)
class Layout:
    """How one loop is checkpointed: how many checkpoints it holds, and how much it replays at once.

    The iterations are grouped into leaves of `leaf` iterations each. A checkpoint is the loop's
    state at the start of a leaf, and `slots` of them are held at once. The gradient loop takes the
    leaves from last to first, and replays each one to get its activations back.

    Unless the layout `is_binomial`, every leaf has a checkpoint. A binomial layout can have more
    leaves than slots, and reaches a leaf that has none by running on from an earlier checkpoint.
    """

    leaf: int  # iterations that the gradient loop replays at a time
    slots: int  # checkpoints held at once
    is_binomial: bool = False  # memory stays fixed at any length, as more iterations are repeated
    even_slots: int = 0  # in a binomial layout, this many slots are first filled one leaf apart

    def checkpoint_bytes(self, sizes: LoopSizes) -> int:
        """Return the bytes that the forward loop saves for the gradient loop."""
        stacks = 2 if self.is_binomial and sizes.is_held_by_caller else 1
        carries = stacks * (self.slots + _SPARE_CARRIES)
        return carries * sizes.carry_bytes + sizes.iterations * sizes.stored_bytes

    def held_bytes(self, sizes: LoopSizes) -> int:
        """Return `checkpoint_bytes` plus the activations of the leaf that is being replayed."""
        return self.checkpoint_bytes(sizes) + self.leaf * sizes.refilled_bytes

    def leaves(self, iterations: int) -> int:
        return -(-iterations // self.leaf)

    def skipped_iterations(self, iterations: int) -> int:
        """Count the iterations that run only to reach a checkpoint, the forward loop's included."""
        leaves, repeats = self.leaves(iterations), 1
        if leaves <= self.even_slots:
            return iterations
        while math.comb(self.slots + repeats, repeats) < leaves:
            repeats += 1
        # Proposition 1 of Griewank and Walther.
        return self.leaf * max(repeats * leaves - math.comb(self.slots + repeats, repeats - 1), 0)


def square_root(sizes: LoopSizes) -> Layout:
    """Return the layout with the least memory that replays each iteration only once.

    A loop that `must_stay_bounded` also gets spare slots and a binomial layout, in case it runs
    longer than expected.
    """
    leaf = max(math.ceil(math.sqrt(sizes.iterations * sizes.ratio)), 1)
    if not sizes.must_stay_bounded:
        return Layout(leaf, max(-(-sizes.iterations // leaf), 1))
    # Iterations past the expected ones share the slots in reserve, by the binomial schedule.
    leaf = max(leaf, 2)
    leaves = max(-(-sizes.iterations // leaf), 2)
    slots = leaves + min(leaves, _MOST_SLOTS_IN_RESERVE)
    return Layout(leaf, slots, is_binomial=True, even_slots=leaves)


def smallest(sizes: LoopSizes) -> Layout:
    """Return the smallest layout, whose memory and repeats grow as the logarithm of the length."""
    return Layout(1, max(math.ceil(math.log2(max(sizes.iterations, 1)) / 2), 2), is_binomial=True)


def within(sizes: LoopSizes, budget_bytes: int, *, at_any_length: bool = False) -> Layout:
    """Return the fastest layout that fits the budget, or the smallest if none does.

    With `at_any_length`, the layout is always binomial, so that it fits however long the loop runs.
    The one with the largest `leaf * slots` is then taken, since the fastest depends on the length.
    """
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
    """Return the binomial schedule's table of how many leaves a number of slots can handle.

    `table[s][r]` is the most leaves that `s` slots can reverse if no leaf is skipped over more than
    `r` times. Entries are capped, so that their sums fit an int32.
    """
    return [[min(math.comb(s + r, r), 2**29) for r in range(repeats)] for s in range(slots + 1)]


def is_worthwhile(layout: Layout, sizes: LoopSizes) -> bool:
    return layout.held_bytes(sizes) < _WORTHWHILE * sizes.all_plain_bytes


def lay_out(loops: Sequence[LoopSizes], choice: LoopChoice) -> list[Layout | None]:
    """Return a layout for each loop, or `None` for a loop that is not checkpointed.

    The largest loops are checkpointed first. If checkpointing all of them does not meet the budget,
    each is shrunk by the same factor. A saved plan stores only `choice`, so what this function
    returns is part of the file format.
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
    """Yield choices that take ever less memory and more time, down to the smallest."""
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
    """Return the graph with the memory and the time that its loops take once checkpointed.

    Each candidate takes the next item of `layouts`.
    """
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
