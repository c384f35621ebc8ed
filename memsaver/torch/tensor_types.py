"""`TensorType`: all that is known of a tensor before it is computed."""

import math
from typing import Any, NamedTuple

import torch

from memsaver.machine.arrays import ArrayType


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorType":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def contiguous(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> "TensorType":
        strides = (math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), tuple(strides), dtype, device)

    @property
    def for_users(self) -> ArrayType:
        return ArrayType(self.shape, str(self.dtype).removeprefix("torch."))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements of memory lie between its first and its last, inclusive."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.elements and 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def bytes(self) -> int:
        """The memory that it takes in a storage of its own."""
        return self.span * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a range of memory, each once, in any order of the axes."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_laid_out_like(self.contiguous(self.shape, self.dtype, self.device))

    def is_laid_out_like(self, other: "TensorType") -> bool:
        """Return whether both have the same elements in the same places. An axis of 1 has none."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return self.shape == other.shape and all(size < 2 or a == b for size, a, b in steps)

    def densely(self) -> "TensorType":
        return self if self.is_dense else self.contiguous(self.shape, self.dtype, self.device)

    def empty(self, device: Any = None) -> torch.Tensor:
        where = device or self.device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=where)


# Stands for an input that is no tensor, such as the start of a chunk.
NO_TENSOR = TensorType((0,), (1,), torch.uint8, torch.device("meta"))
