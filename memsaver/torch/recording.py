"""`Recording`: the ops of one call, and the tensors that they start from."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from memsaver.torch import private
from memsaver.torch.program import Builder, Program
from memsaver.torch.tensor_types import TensorType

# An input up to this size is copied if the backward pass needs it, so that the user may change it.
_MOST_COPIED_BYTES = 2**16

Evaluate = Callable[[Program, Sequence[Any]], list[torch.Tensor]]


class Recording(Builder):
    """It holds no autograd node, since the nodes hold it, and such a cycle is never collected."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Any] = {}  # the tensor of each input
        self.allocated: set[int] = set()  # the inputs that the call itself has allocated
        self.trainable: set[int] = set()  # those that get a gradient
        self.transient_bytes = self.drawn_elements = 0
        self.may_split = True
        self._versions: dict[int, int] = {}

    def add_input(self, tensor: torch.Tensor, *, is_allocated: bool) -> int:
        value = self.new(TensorType.of(tensor))
        self.set_known(value, tensor, is_allocated=is_allocated)
        return value

    def add_alias(self, tensor: torch.Tensor, *, is_allocated: bool) -> int:
        """Add an input for one of the user's tensors, whose `data` may later be assigned."""
        value = self.add_input(private.alias_of(tensor), is_allocated=is_allocated)
        if tensor.requires_grad:
            self.trainable.add(value)
        return value

    def set_known(self, value: int, tensor: torch.Tensor, *, is_allocated: bool = True) -> None:
        self.known[value] = tensor
        if is_allocated:
            self.allocated.add(value)

    def program_for(
        self, results: Sequence[int], ops: Iterable[int] = (), also_known: Collection[int] = ()
    ) -> tuple[Program, list[int]]:
        """Return a program as `Builder.program` does, which may also start from `also_known`."""
        program, given = self.program(results, {*self.known, *also_known}, ops)
        own = [
            at for at, value in enumerate(given) if value in self.allocated or value in also_known
        ]
        return replace(
            program,
            allocated=frozenset(own),
            transient_bytes=self.transient_bytes,
            drawn_elements=self.drawn_elements,
            may_split=self.may_split,
        ), given

    def evaluate(
        self, values: Sequence[int], run: Evaluate, also_known: Mapping[int, Any] | None = None
    ) -> list[torch.Tensor]:
        """Compute values. A result may share its memory with an input, or with another result."""
        program, given = self.program_for(values, also_known=also_known or ())
        program = replace(program, transient_bytes=0, drawn_elements=0)
        return run(program, self.inputs(given, also_known))

    def inputs(
        self, values: Iterable[int], also_known: Mapping[int, Any] | None = None
    ) -> list[Any]:
        """Return the tensors of these inputs. Raises if one has been changed since the call."""
        values = list(values)
        self.check_unchanged(values)
        return [self.known[v] if v in self.known else (also_known or {})[v] for v in values]

    def close(self, needed_later: Collection[int] = ()) -> None:
        """Note each input as it is at the end of the call, and let go of its autograd history."""
        for value, tensor in self.known.items():
            if isinstance(tensor, torch.Tensor):
                is_small = self.types[value].bytes <= _MOST_COPIED_BYTES
                is_copied = is_small and value in needed_later and value not in self.trainable
                self.known[value] = tensor = tensor.clone() if is_copied else tensor.detach()
                self._versions[value] = private.version_of(tensor)

    def check_unchanged(self, values: Iterable[int]) -> None:
        for value in values:
            if value in self._versions:
                check_version(self.known[value], self._versions[value])


def check_version(tensor: torch.Tensor, version: int) -> None:
    if private.version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that the backward pass needs has been "
            "modified by an inplace operation since the forward pass. memsaver recomputes from the "
            "weights and the inputs, so change those only after backward(), or change a copy."
        )
