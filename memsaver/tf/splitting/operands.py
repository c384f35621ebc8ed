"""What a split rule may know of an op's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from memsaver.tf.splitting.arithmetic import Stretched
from memsaver.tf.splitting.sizes import Dims, Sizes, all_known


class NoRule(Exception):
    """Raised when an op cannot be split, or what its rule depends on is not known for sure."""


@dataclass(frozen=True)
class Operands:
    """What is known of an op's inputs, whatever the step is called with."""

    op: tf.Operation
    all_dims: Sequence[Dims | None]
    values: Sequence[np.ndarray | None]
    unknowns: Sizes
    stretched: Stretched  # set only for the `Sum` in the gradient of a broadcast

    def dims(self, slot: int) -> Dims:
        if (dims := self.all_dims[slot]) is None:
            raise NoRule
        return dims

    def rank(self, slot: int) -> int:
        return len(self.dims(slot))

    def ranks(self) -> list[int]:
        return list(map(self.rank, range(len(self.all_dims))))

    def axes(self, slot: int) -> tuple[int, ...]:
        return tuple(range(len(self.dims(slot))))

    def sizes(self, slot: int) -> list[int]:
        """Return a small integer input's elements, which may be symbolic, or raise `NoRule`."""
        if (value := self.values[slot]) is None:
            raise NoRule
        return list(value.flat)

    def numbers(self, slot: int) -> list[int]:
        if (value := self.values[slot]) is None or not all_known(value):
            raise NoRule
        return list(value.flat)

    def axis(self, slot: int, rank: int) -> int:
        (axis,) = self.numbers(slot)
        return axis % rank


def require(condition: object) -> None:
    if not condition:
        raise NoRule
