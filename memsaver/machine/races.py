"""Which pure ops an accelerator may not run twice, because its threads race."""

import enum


class Race(enum.Enum):
    """What the order of the threads decides, where several write to one element."""

    VALUE = enum.auto()  # they overwrite each other, and any one of them wins
    ROUNDING = enum.auto()  # they add floats, in any order


def must_be_kept(race: Race | None, *, on_accelerator: bool, steers_choices: bool) -> bool:
    """Whether a second run of the op could give another gradient. A CPU writes in order.

    Other rounding is harmless in a sum of gradients. It is not where the result `steers_choices`,
    as any value of the forward pass may: a sort, a `top_k` or a maximum could pick other elements
    in the backward pass than it did in the forward one.
    """
    return on_accelerator and (race is Race.VALUE or (race is Race.ROUNDING and steers_choices))
