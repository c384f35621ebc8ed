"""Describes the loops, such as an RNN's, to which gradient checkpointing can be applied."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopSizes:
    """The memory that a loop and its gradient loop need. The byte counts are for one iteration."""

    iterations: int
    plain_bytes: int  # what the plain loop saves for its gradient
    carry_bytes: int  # the state passed to the next iteration, which is what a checkpoint holds
    refilled_bytes: int  # activations that are saved again when the gradient loop replays it
    stored_bytes: int  # values that cannot be recomputed, and so are saved at every iteration
    length_is_known: bool = True
    is_marked: bool = False  # the loop is inside a `checkpointed` block
    is_held_by_caller: bool = False  # the caller keeps the forward loop's checkpoints to the end
    # It has no maximum length, and a budget must hold at any length.
    must_stay_bounded: bool = False

    @property
    def ratio(self) -> float:
        """How many replayed iterations take as much memory as one checkpoint, capped at 64."""
        return min(max(self.carry_bytes, 1) / max(self.refilled_bytes, 1), 64.0)

    @property
    def all_plain_bytes(self) -> int:
        return self.iterations * self.plain_bytes


@dataclass(frozen=True)
class LoopCandidate:
    """A forward loop and its gradient loop, which the planner may choose to checkpoint."""

    forward: int  # the node of the forward loop
    backward: int  # the node of the gradient loop
    saved: tuple[int, ...]  # the values in which the forward loop passes on its activations
    sizes: LoopSizes


@dataclass(frozen=True)
class LoopChoice:
    """The settings from which `search.loop_spacing.lay_out` derives each loop's checkpoints."""

    budget_bytes: int | None  # for all loops together; with `None`, each iteration is replayed once
    only_marked: bool  # checkpoint only the loops with `is_marked` or `must_stay_bounded`
