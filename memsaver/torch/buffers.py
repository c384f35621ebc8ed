"""Tracks which value each tensor has, while a call's ops are recorded and not run.

The result of such an op is a *placeholder*: an ordinary tensor whose storage has no memory. Views
of it are taken as usual. Once its value is computed, the storage gets that memory, and every tensor
that has the storage is real from then on.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from memsaver.torch import private, views
from memsaver.torch.recording import Recording
from memsaver.torch.templates import Template
from memsaver.torch.tensor_types import TensorType
from memsaver.torch.views import Geometry, Step

SMALL_BYTES = 2**18  # up to this size, keeping a tensor costs less than planning it
LEAST_LAZY_BYTES = 2**20  # a smaller output is computed at once
_GROWTH_TO_RECOUNT = 1.1  # `most_held_bytes` may be too low by this factor


@dataclass(eq=False)
class Buffer:
    """A storage whose content is a value that has not been computed yet."""

    storage: Any
    base: Geometry  # the tensor that it was made for
    values: dict[Geometry, int]  # of the base, and of views that were read since the last write
    parents: dict[Geometry, tuple[Geometry, list[Step] | None]] = field(default_factory=dict)
    holders: list[weakref.ref] = field(default_factory=list)  # the placeholder and its views
    target: torch.Tensor | None = None  # set for a real tensor, whose write is still to be made

    @property
    def bytes(self) -> int:
        return self.base.type.bytes

    @property
    def value(self) -> int:
        return self.values[self.base]

    def steps_to(self, view: Geometry) -> list[Step] | None:
        """Return the steps from the base to a view, or `None` if only its strides are known."""
        found: list[Step] = []
        while view != self.base:
            view, steps = self.parents.get(view, (self.base, None))
            if steps is None:
                return None
            found[:0] = steps
        return found


class Buffers:
    def __init__(self, recording: Recording, *, keeps_undo_log: bool) -> None:
        self.recording = recording
        self.deferred: dict[int, Buffer] = {}  # by the storage's address, as are the next three
        self._inputs: dict[int, dict[Geometry, int]] = {}
        self._created: set[int] = set()  # real storages that the call has allocated
        self._undo_log: list[tuple[torch.Tensor, torch.Tensor]] | None = (
            [] if keeps_undo_log else None
        )
        # Set for an op that comes after the call, when the user may change its inputs unseen.
        self.as_lazy: Callable[[torch.Tensor], torch.Tensor] | None = None
        # If set, the most that the user's code has held in placeholders at once, as plain would.
        self.most_held_bytes: int | None = None
        self._held_bytes = 0  # at the last count, and in all placeholders since

    def of(self, tensor: torch.Tensor) -> Buffer | None:
        return self.deferred.get(private.storage_address(tensor))

    def placeholder(self, value: int, kind: TensorType) -> torch.Tensor:
        """Return a new tensor that stands for a value. One with no elements is real."""
        if not kind.elements:
            return kind.empty()
        if kind.device.type == "meta":
            storage = (tensor := kind.empty()).untyped_storage()
        else:
            storage = private.storage_without_memory(kind.bytes, kind.device)
            tensor = torch.empty(0, dtype=kind.dtype, device=kind.device)
            private.forbid_pointer_access(tensor.set_(storage, 0, kind.shape, kind.strides))
        base, tensor = Geometry(kind, 0), self.as_lazy(tensor) if self.as_lazy else tensor
        buffer = Buffer(storage, base, {base: value}, holders=[weakref.ref(tensor)])
        self.deferred[private.address_of(storage)] = buffer
        self._count_held(kind.bytes)
        return tensor

    def _count_held(self, new_bytes: int) -> None:
        self._held_bytes += new_bytes
        most_bytes = self.most_held_bytes
        if most_bytes is not None and self._held_bytes > _GROWTH_TO_RECOUNT * most_bytes:
            self._held_bytes = sum(buffer.bytes for buffer in self.in_use())
            self.most_held_bytes = max(most_bytes, self._held_bytes)

    def value_of(self, tensor: torch.Tensor) -> int:
        address, geometry = private.storage_address(tensor), Geometry.of(tensor)
        if not geometry.type.elements:
            return self.recording.filled(geometry.type, None)
        if (buffer := self.deferred.get(address)) is None:
            if _may_change_unseen(tensor):
                return self.recording.add_input(tensor.clone(), is_allocated=True)
            known = self._inputs.setdefault(address, {})
            if geometry not in known:  # the first view of a storage stands for its memory
                is_allocated = address in self._created and not known
                known[geometry] = self.recording.add_alias(tensor, is_allocated=is_allocated)
                if self.as_lazy:
                    self.recording.protect(known[geometry])
            return known[geometry]
        buffer.holders.append(weakref.ref(tensor))  # a `Parameter` takes a storage with no op
        return self._value_in(buffer, geometry)

    def _value_in(self, buffer: Buffer, view: Geometry) -> int:
        missing = []
        while view not in buffer.values:
            parent, steps = buffer.parents.get(view, (buffer.base, None))
            missing.append((view, steps))
            view = buffer.base if steps is None else parent
        value = buffer.values[view]
        for view, steps in reversed(missing):
            if steps is None:
                value = views.by_strides(self.recording, buffer.value, buffer.base, view)
            else:
                value = views.applied(self.recording, value, steps)
            buffer.values[view] = value
        return value

    def can_follow(self, tensor: torch.Tensor, *, writes: bool = False) -> bool:
        """Return whether the tensor's value, or a write to it, can be recorded."""
        geometry, buffer = Geometry.of(tensor), self.of(tensor)
        if buffer is None:  # a real tensor is written as a whole, or else at once
            kind = geometry.type
            return not writes or (kind.is_dense and kind.bytes == tensor.untyped_storage().nbytes())
        steps = buffer.steps_to(geometry)
        if views.can_be_undone(steps) if writes else steps is not None:
            return True
        is_alike = geometry[2:] == buffer.base[2:] and geometry.type.dtype == buffer.base.type.dtype
        return is_alike and buffer.base.type.is_dense

    def add_views(
        self, template: Template, buffer: Buffer, source: Geometry, made: Sequence[torch.Tensor]
    ) -> None:
        found = list(map(Geometry.of, made))
        buffer.holders += map(weakref.ref, made)
        all_steps = (
            views.steps_of(template, source.type, [view.type for view in found]) if made else []
        )
        for view, steps in zip(found, all_steps, strict=True):
            if view not in (buffer.base, source) and view not in buffer.parents:
                buffer.parents[view] = source, steps
                buffer.parents.setdefault(source, (buffer.base, None))

    def write(self, tensor: torch.Tensor, value: int) -> None:
        """Record that a tensor, real or not, now has this value."""
        geometry, buffer = Geometry.of(tensor), self.of(tensor)
        if not geometry.type.elements:
            return
        if buffer is None:
            self.before_write(tensor, is_made_now=False)
            buffer = Buffer(tensor.untyped_storage(), geometry, {}, target=private.alias_of(tensor))
            self.deferred[private.storage_address(tensor)] = buffer
        whole, steps = value, buffer.steps_to(geometry)
        if steps and views.can_be_undone(steps):
            whole = views.written_back(self.recording, buffer.value, value, steps)
        elif geometry != buffer.base:
            whole = views.by_strides(self.recording, buffer.value, buffer.base, geometry, value)
        buffer.values = {buffer.base: whole, geometry: value}

    def before_write(self, tensor: torch.Tensor, *, is_made_now: bool = True) -> None:
        """Copy a real tensor for the ops that have read it, as it is about to change."""
        address, recording = private.storage_address(tensor), self.recording
        for value in self._inputs.pop(address, {}).values():
            recording.set_known(value, recording.known[value].clone())
        if is_made_now and self._undo_log is not None and address not in self._created:
            self._undo_log.append((tensor, tensor.clone()))

    def is_older_than_the_call(self, tensor: torch.Tensor) -> bool:
        address = private.storage_address(tensor)
        is_placeholder = address in self.deferred and self.deferred[address].target is None
        return not is_placeholder and address not in self._created

    def note_created(self, tensors: Iterable[torch.Tensor]) -> None:
        self._created.update(private.storage_address(t) for t in tensors if has_storage(t))

    def in_use(self) -> list[Buffer]:
        """Return the buffers that something still holds, and forget the others."""
        self.deferred = {
            address: buffer
            for address, buffer in self.deferred.items()
            if private.count_users(buffer.storage)
        }
        return list(self.deferred.values())

    def leave(self) -> None:
        """Forget the real tensors, as the user's code goes on unwatched and may change them."""
        self._inputs, self._created, self._undo_log = {}, set(), None

    def forget_all_but(self, addresses: Collection[int]) -> None:
        self.deferred = {at: each for at, each in self.deferred.items() if at in addresses}

    def fill(self, buffer: Buffer, tensor: torch.Tensor) -> None:
        """Make a buffer real. It takes over the memory of `tensor`, which nothing else may use."""
        del self.deferred[address := private.address_of(buffer.storage)]
        kind = buffer.base.type
        if buffer.target is not None:
            self.before_write(buffer.target)
            buffer.target.data.copy_(tensor)  # autograd has counted the write already
            return
        if kind.device.type == "meta":
            self._created.add(address)
            return
        is_exact = tensor.untyped_storage().nbytes() == kind.bytes and not tensor.storage_offset()
        if (
            tensor.is_conj()
            or tensor.is_neg()
            or not is_exact
            or not kind.is_laid_out_like(TensorType.of(tensor))
        ):
            # An axis that is broadcast has one element in memory.
            first = tuple(slice(None if stride else 1) for stride in kind.strides)
            (whole := kind.empty())[first].copy_(tensor[first])
            tensor = whole
        holders = (holder() for holder in buffer.holders)
        self._created.add(private.move_memory(tensor, buffer.storage, holders))

    def undo(self) -> None:
        """Take back the writes to tensors that are older than the call."""
        self.deferred = {at: each for at, each in self.deferred.items() if each.target is None}
        log, self._undo_log = self._undo_log or [], None
        for tensor, before in reversed(log):
            self.before_write(tensor)
            tensor.data.copy_(before)


def _may_change_unseen(tensor: torch.Tensor) -> bool:
    """Return whether it is a small tensor on the memory of another library, such as NumPy."""
    is_small = tensor.nbytes <= SMALL_BYTES and not tensor.requires_grad
    return is_small and not tensor.untyped_storage().resizable()


def has_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
