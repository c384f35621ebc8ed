"""What a split rule may know of an ATen op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from memsaver.machine.labels import Combine, Labels
from memsaver.machine.signatures import Shape, Signature
from memsaver.torch.program import Op


@dataclass(frozen=True)
class Operands:
    op: Op
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    dtype: torch.dtype  # of the first output

    def __getitem__(self, name: str) -> object:
        return self.op.template.get(name)

    def number(self, name: str) -> int:
        return int(self.op.template.get(name))

    def shape(self, name: str) -> Shape:
        return self.inputs[self.op.template.slots(name)[0]]

    def axis(self, name: str = "dim", rank: int | None = None) -> int:
        return self.number(name) % max(len(self.inputs[0]) if rank is None else rank, 1)

    def axes(self, name: str = "dim") -> set[int]:
        """Return the axes that an argument names. None, or an empty list, means all."""
        rank, given = len(self.inputs[0]), self.op.template.get(name)
        given = (given,) if isinstance(given, int) else given or range(rank)
        return {axis % max(rank, 1) for axis in given}

    def labelled(
        self,
        inputs: Mapping[str, Labels],
        returns: Sequence[Labels],
        combine: Combine | None = None,
    ) -> Signature:
        """Return a signature from the labels of named arguments and of the schema's results."""
        found: list[Labels] = [()] * len(self.inputs)
        for name, labels in inputs.items():
            for slot in self.op.template.slots(name):
                found[slot] = labels
        made = [returns[at] if at < len(returns) else () for at in self.op.made_at]
        return Signature(found, [*(found[slot] for slot in self.op.written), *made], combine)
