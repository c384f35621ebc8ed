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
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Evaluate = Callable[[Program, Sequence[Any]], list[torch.Tensor]]


class ChangedInput(RuntimeError):
    """A tensor that something has still to be computed from has been written."""


class Recording(Builder):
    """It holds no autograd node, since the nodes hold it, and such a cycle is never collected."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Any] = {}  # the tensor of each input
        self.allocated: set[int] = set()  # the inputs that the call itself has allocated
        self.trainable: set[int] = set()  # those that get a gradient
        self.frozen: set[int] = set()  # the weights that get none
        self.transient_bytes = self.drawn_elements = 0
        self.may_split = True
        self._versions: dict[int, int] = {}
        self._checksums: dict[int, torch.Tensor] = {}

    def add_input(self, tensor: torch.Tensor, *, is_allocated: bool) -> int:
        value = self.new(TensorType.of(tensor))
        self.set_known(value, tensor, is_allocated=is_allocated)
        return value

    def add_alias(self, tensor: torch.Tensor, *, is_allocated: bool) -> int:
        """Add an input for one of the user's tensors, whose `data` may later be assigned."""
        value = self.add_input(private.alias_of(tensor), is_allocated=is_allocated)
        if tensor.requires_grad:
            self.trainable.add(value)
        elif isinstance(private.base_of(tensor), torch.nn.Parameter):
            self.frozen.add(value)
        return value

    def set_known(self, value: int, tensor: torch.Tensor, *, is_allocated: bool = True) -> None:
        self.known[value] = tensor
        self._versions.pop(value, None)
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
        self._check_sums()
        return [self.known[v] if v in self.known else (also_known or {})[v] for v in values]

    def close(self, needed_later: Collection[int] = ()) -> None:
        """Note each new input as it is now, and let go of its autograd history."""
        for value, tensor in self.known.items():
            if isinstance(tensor, torch.Tensor) and value not in self._versions:
                is_small = self.types[value].bytes <= _MOST_COPIED_BYTES
                is_copied = is_small and value in needed_later and value not in self.trainable
                self.known[value] = tensor = tensor.clone() if is_copied else tensor.detach()
                self._versions[value] = private.version_of(tensor)

    def protect(self, value: int) -> None:
        """Keep an input as it is now, whatever the user writes to their tensor."""
        tensor = self.known[value]
        with private.without_modes():
            found = private.snapshot_of(tensor) if tensor.nbytes > _MOST_COPIED_BYTES else None
            copy = tensor.detach().clone() if found is None else found
        self.set_known(value, copy, is_allocated=found is None)

    def seal(self) -> None:
        """Protect the data, and watch the weights also for a write that no version counts."""
        for value, tensor in list(self.known.items()):
            is_a_weight = value in self.trainable or value in self.frozen
            if tensor is not None and not is_a_weight and value not in self.allocated:
                self.protect(value)
        self._checksums = {value: _checksum(self.known[value]) for value in self.trainable}

    def unseal(self) -> None:
        self._check_sums()
        self._checksums = {}

    @property
    def is_sealed(self) -> bool:
        return bool(self._checksums)

    def _check_sums(self) -> None:
        differ = [_checksum(self.known[value]) != old for value, old in self._checksums.items()]
        if any(differ):
            raise ChangedInput(
                "a weight has been changed in place between a planned call and the first use of "
                "its outputs, which are computed only then. Use them first, or make that call "
                "under torch.no_grad()."
            )

    @property
    def is_unchanged(self) -> bool:
        pairs = ((self.known[value], version) for value, version in self._versions.items())
        return all(private.version_of(t) == version and not _is_freed(t) for t, version in pairs)

    def forget(self, values: Iterable[int]) -> None:
        for value in values:
            self.known.pop(value, None)
            self._versions.pop(value, None)

    def check_unchanged(self, values: Iterable[int]) -> None:
        for value in values:
            if value in self._versions:
                check_version(self.known[value], self._versions[value])
                if _is_freed(self.known[value]):
                    raise RuntimeError(
                        "a weight that memsaver has to compute from has been freed, as a sharded "
                        "one is. Call checkpoint_model on the module that holds the sharded blocks."
                    )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Add up the bits as integers. A sum of floats could round a small change away."""
    numbers = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = numbers.view(_INTEGERS[numbers.element_size()])
    return bits.sum(dtype=bits.dtype)


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees a weight's memory between the passes, and leaves its shape."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def check_version(tensor: torch.Tensor, version: int) -> None:
    if private.version_of(tensor) != version:
        raise ChangedInput(
            f"a tensor of shape {list(tensor.shape)} that the backward pass needs has been "
            "modified by an inplace operation since the forward pass. memsaver recomputes from the "
            "weights and the inputs, so change those only after backward(), or change a copy."
        )
