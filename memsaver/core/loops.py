"""A loop and its gradient loop, as a backend offers them to be checkpointed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopSizes:
    """What a loop costs, in bytes for one iteration."""

    iterations: int
    plain_bytes: int  # what the plain loop saves for its gradient
    carry_bytes: int  # a checkpoint
    refilled_bytes: int  # saved again while a leaf is replayed
    stored_bytes: int  # cannot be recomputed, and is saved at every iteration
    length_is_known: bool = True
    is_marked: bool = False  # it lies in a `checkpointed` block
    is_held_by_caller: bool = False  # which keeps the forward loop's checkpoints until the very end
    must_stay_bounded: bool = False  # it has no maximum, and a budget must hold at any length

    @property
    def ratio(self) -> float:
        """How many replayed iterations weigh as much as one checkpoint."""
        return min(max(self.carry_bytes, 1) / max(self.refilled_bytes, 1), 64.0)

    @property
    def all_plain_bytes(self) -> int:
        return self.iterations * self.plain_bytes


@dataclass(frozen=True)
class LoopCandidate:
    forward: int  # nodes
    backward: int
    saved: tuple[int, ...]  # the values in which the one hands its iterations to the other
    sizes: LoopSizes


@dataclass(frozen=True)
class LoopChoice:
    """Which loops are checkpointed, and how tightly. `search.loop_spacing` lays each one out."""

    budget_bytes: int | None  # for all of them; without one, each iteration is replayed once
    only_marked: bool
