"""Describes a step's tensors as its user knows them: by shape and dtype, and a weight by name."""

import math
from typing import NamedTuple


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Weight(NamedTuple):
    name: str
    type: ArrayType


class Given(NamedTuple):
    """What a step starts from."""

    batch: tuple[ArrayType, ...] = ()
    weights: tuple[Weight, ...] = ()  # the trainable ones

    @property
    def batch_size(self) -> int:
        """The first size of the batch's first array, or 0 if there is none."""
        return next((each.shape[0] for each in self.batch if each.shape), 0)


NOTHING_GIVEN = Given()
