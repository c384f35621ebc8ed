"""Decides which pure ops must not be recomputed on an accelerator, because their threads race."""

import enum


class Race(enum.Enum):
    """What depends on the order of the threads, when several write to the same element."""

    VALUE = enum.auto()  # they overwrite each other, and any one of them wins
    ROUNDING = enum.auto()  # they add floats, in any order


def must_be_kept(race: Race | None, *, on_accelerator: bool, steers_choices: bool) -> bool:
    """Return whether the op must not be recomputed, because a race could change the gradient.

    On a CPU the answer is always no, since a CPU writes in order. On an accelerator, a race for the
    value always counts. Different rounding is harmless in a sum of gradients, and counts only if
    the result `steers_choices`, as any value of the forward pass may: a sort, a `top_k` or a
    maximum could pick other elements in the backward pass than in the forward one.
    """
    return on_accelerator and (race is Race.VALUE or (race is Race.ROUNDING and steers_choices))
