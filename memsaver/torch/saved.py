"""The tensors that autograd saves in a call. Each is saved as a value, and recomputed when read."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from memsaver.torch import private
from memsaver.torch.buffers import has_storage
from memsaver.torch.deferring import Deferring, has_its_own_ops
from memsaver.torch.planner import Planner
from memsaver.torch.program import unpack
from memsaver.torch.recording import Recording, check_version
from memsaver.torch.running import Execution, Runnable
from memsaver.torch.templates import Template
from memsaver.torch.tensor_types import TensorType


@dataclass(eq=False, slots=True, weakref_slot=True)
class Handle:
    """What autograd holds in place of a tensor. Those of one node are in the same group."""

    saved: "Saved"
    value: int | None  # `None` for a tensor that memsaver cannot follow, such as a sparse one
    type: TensorType | None
    group: int
    real: torch.Tensor | None = None
    version: int = 0

    def unpack(self) -> torch.Tensor:
        return self.saved.unpack(self)


class Saved:
    def __init__(self, recording: Recording, planner: Planner, first_number: int) -> None:
        self.deferring: Deferring | None = None  # set while ops are being recorded
        self.recording = recording
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()  # the first of each group
        self.planner, self._first_number = planner, first_number
        self.groups: dict[int, list[int]] = defaultdict(list)  # the values that are not real
        self.every_value: list[tuple[int | None, int]] = []
        self.real: list[tuple[torch.Tensor, int, int]] = []  # each with its version and its group
        self.read: list[Handle] | None = None  # collects the handles that are unpacked, if set
        self._latest: list[tuple[Handle, int]] = []  # each with its storage's address
        self._lent: Mapping[int, torch.Tensor] = {}
        self._replay: Replay | None = None

    @contextlib.contextmanager
    def as_placeholders(self, deferring: Deferring) -> Iterator[None]:
        before, self.deferring = self.deferring, deferring
        try:
            yield
        finally:
            self.deferring = before

    def pack(self, tensor: torch.Tensor) -> Handle:
        handle = Handle(self, None, None, private.next_node_number() - self._first_number)
        if self._latest and self._latest[-1][0].group != handle.group:
            self.settle()
        self._latest.append((handle, private.storage_address(tensor) if has_storage(tensor) else 0))
        self._fill_in(handle, tensor)
        return handle

    def _fill_in(self, handle: Handle, tensor: torch.Tensor) -> None:
        assert self.deferring
        buffers = self.deferring.buffers
        if not has_storage(tensor) or has_its_own_ops(tensor):
            handle.real, handle.version = tensor.detach(), private.version_of(tensor)
            return
        with self.deferring.paused():
            if not buffers.can_follow(tensor):
                self.deferring.make_real([tensor])
            handle.value, handle.type = buffers.value_of(tensor), TensorType.of(tensor)
            handle.real = None if buffers.of(tensor) else tensor.detach()
            handle.version = private.version_of(tensor)

    def after_write(self, tensor: torch.Tensor) -> None:
        """Follow a write by the op that has just saved the tensor, as `rrelu` writes its noise."""
        group = private.next_node_number() - self._first_number
        for handle, address in self._latest:
            is_unseen = handle.group == group and handle.version == private.version_of(tensor)
            if is_unseen and (address, handle.type) == (
                private.storage_address(tensor),
                TensorType.of(tensor),
            ):
                with private.with_autograd():  # or the alias would not share the version counter
                    self._fill_in(handle, tensor)

    def settle(self) -> None:
        """Enter the handles of the latest node, whose op has run by now."""
        self.handles.update(handle for handle, _ in self._latest[:1])
        for handle, _ in self._latest:
            self.every_value.append((handle.value, handle.group))
            if handle.real is not None:
                self.real.append((handle.real, handle.version, handle.group))
            elif handle.value is not None:
                self.groups[handle.group].append(handle.value)
        self._latest.clear()

    def unpack(self, handle: Handle) -> torch.Tensor:
        if self.read is not None:
            self.read.append(handle)
        if handle.real is not None:
            check_version(handle.real, handle.version)
        if self.deferring and handle.value is not None and handle.type:
            with self.deferring.paused():
                return self.deferring.buffers.placeholder(handle.value, handle.type)
        if handle.real is not None:
            return handle.real
        assert handle.value is not None
        if handle.value in self._lent:
            return self._lent[handle.value]
        if torch.is_grad_enabled():  # with `create_graph`, the new graph would hold them all anyway
            values = list({value for own in self.groups.values() for value in own})
            self._lent = dict(
                zip(values, self.recording.evaluate(values, self.planner.evaluate), strict=True)
            )
            self._replay = None
            return self._lent[handle.value]
        if self._replay is None or not self._replay.serves(handle.group):
            self._replay = self._replay_in_reverse()
        return self._replay.take(handle.group, handle.value)

    def check_unchanged(self, nodes: Iterable[Any]) -> None:
        """Raise, as plain autograd does, if a tensor that one saved has been changed in place."""
        changed = [each for each in self.real if private.version_of(each[0]) != each[1]]
        if changed:
            groups = {private.number_of(node) + 1 - self._first_number for node in nodes}
            for tensor, version, group in changed:
                if group in groups:
                    check_version(tensor, version)

    @contextlib.contextmanager
    def lending(self, tensors: Mapping[int, torch.Tensor]) -> Iterator[None]:
        before, self._lent = self._lent, {**self._lent, **tensors}
        try:
            yield
        finally:
            self._lent = before

    def add_unpacking(self, group: int) -> int:
        """Record that a node reads its saved tensors, and return the index of that op."""
        self.recording.add_marker(Template(unpack, group), self.groups[group], backward=True)
        return len(self.recording.ops) - 1

    def continue_from(self, execution: Execution, given: list[int]) -> None:
        """Recompute by the rest of a plan, whose forward pass has run."""
        self._replay = Replay(self.recording, self.groups, execution.runnable, given, execution)

    def _replay_in_reverse(self) -> "Replay":
        """Plan for nodes that read their tensors in the reverse order of saving them."""
        ops = [self.add_unpacking(group) for group in reversed(self.groups)]
        program, given = self.recording.program_for((), ops)
        return Replay(self.recording, self.groups, self.planner.for_part(program), given, None)


class Replay:
    """Runs a plan's recomputation as far as each node of PyTorch's backward pass needs it."""

    def __init__(
        self,
        recording: Recording,
        groups: Mapping[int, list[int]],
        runnable: Runnable,
        given: list[int],
        execution: Execution | None,
    ) -> None:
        self._recording, self._groups, self._runnable = recording, groups, runnable
        self._given, self._execution = given, execution
        marks = ((at, each.op) for at, each in enumerate(runnable.instructions))
        self._positions = {op.template.args[0]: at for at, op in marks if op.kind == "unpack"}
        self._group, self._ready = -1, list[tuple[int, torch.Tensor]]()
        self._is_in_a_pass = False

    def serves(self, group: int) -> bool:
        return group in self._positions

    def take(self, group: int, value: int) -> torch.Tensor:
        if group != self._group or all(own != value for own, _ in self._ready):
            self._ready.clear()
            self._group, self._ready = group, self._computed(group)
        at = [own for own, _ in self._ready].index(value)
        # A node of PyTorch's own reads each tensor once, so it need not be kept for that node.
        is_python = private.function_of(private.running_node()) is not None
        return (self._ready[at] if is_python else self._ready.pop(at))[1]

    def _computed(self, group: int) -> list[tuple[int, torch.Tensor]]:
        instructions, position = self._runnable.instructions, self._positions[group]
        if not self._is_in_a_pass:
            self._is_in_a_pass = True
            private.after_this_backward_pass(self._end_pass)
        if self._execution is None or self._execution.position > position:
            self._execution = None  # which frees its tensors first
            self._execution = Execution(self._runnable, self._recording.inputs(self._given))
        execution = self._execution
        read = self._runnable.inputs_read_between(execution.position, position)
        self._recording.check_unchanged(self._given[at] for at in read)
        with private.plain_kernels():
            execution.run_to(position)
            found = [execution.values[value] for value in instructions[position].op.inputs]
            # Pass the ops that the engine is about to run, so that only it holds these tensors.
            position += 1
            while position < len(instructions) and instructions[position].op.is_modelled_only:
                position += 1
            execution.run_to(position)
        return list(zip(self._groups[group], found, strict=True))

    def _end_pass(self) -> None:
        self._is_in_a_pass = False
        self._ready.clear()
