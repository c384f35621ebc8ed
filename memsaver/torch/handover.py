"""Computes what the user holds of a call, and makes its gradients go through a plan.

This is done when the call returns, and again whenever a value is needed of ops that were recorded
on its `Lazy` outputs since. Each plan starts from the call's inputs.

Which outputs will get gradients is not known yet, so it is guessed, from the step before if there
was one. A wrong guess costs one more forward pass, and no memory.
"""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from memsaver.torch import frontier, lazy, private
from memsaver.torch.autograd_graph import Edge
from memsaver.torch.buffers import Buffer, has_storage
from memsaver.torch.gradients import BackwardPass
from memsaver.torch.outputs import Outputs
from memsaver.torch.planner import Planner
from memsaver.torch.runs import Call, Run


@dataclass
class Handover:
    call: Call
    follower: lazy.Follower
    number: int  # how many handovers of this call came before
    returned: Sequence[torch.Tensor]
    stored: Sequence[torch.Tensor] = ()
    sources: Mapping[Edge, torch.Tensor] = field(default_factory=dict)
    needed: Collection[Buffer] = ()  # computed, whatever their size
    safe: Collection[int] = ()  # the inputs that a waiting output needs no copy of
    losses: Sequence[torch.Tensor] | None = None  # the outputs that get gradients, if that is known
    may_attach: bool = True  # false where autograd may be using the tensors

    def __post_init__(self) -> None:
        call = self.call
        held = self.returned if self.may_attach else ()
        self.outputs = Outputs(call, held, self.stored, self.sources)
        self.why_not_whole = self.outputs.why_the_engine_is_needed()
        self.expected: tuple[int, ...] = ()
        self.run: Run | None = None
        self.waiting: list[Buffer] = []
        self.kept: list[int] = []

    @property
    def _key(self) -> Hashable:
        return self.number, len(self.outputs.tensors)

    def _buffer_of(self, tensor: torch.Tensor) -> Buffer | None:
        return self.call.buffers.of(tensor) if has_storage(tensor) else None

    def _may_wait(self) -> list[Buffer]:
        """Return the buffers of which the user holds only tensors that can be made `Lazy`."""
        if self.why_not_whole and not self.number:
            return []
        attached = set(map(id, self.outputs.tensors))
        fixed = [
            tensor
            for tensor in self.returned
            if type(tensor) is not lazy.Lazy
            and (
                type(tensor) is not torch.Tensor
                or (tensor.requires_grad, id(tensor) in attached) == (True, False)
            )
        ]
        others = {*map(self._buffer_of, (*fixed, *self.stored)), *self.needed, None}
        found = dict.fromkeys(map(self._buffer_of, self.returned))
        return [b for b in found if b and b not in others and b.target is None]

    def choose(self, *, is_dry: bool = False) -> None:
        """Choose the outputs that wait, and those whose gradients are planned for."""
        call, tensors, planner = self.call, self.outputs.tensors, self.call.planner
        buffers = list(map(self._buffer_of, tensors))
        ends = [at for at in range(len(tensors)) if at not in self.outputs.inner]
        scalars = [at for at in ends if tensors[at].numel() == 1 and buffers[at]]
        may_wait, has_writes = self._may_wait(), any(b.target is not None for b in self._in_use)
        if not self.number and not scalars and (has_writes or is_dry):
            # With buffers to write the forward pass runs now, and once more for a loss outside.
            largest_bytes = (
                1 + is_dry * 2**62 if is_dry else max(k.bytes for k in call.recording.types)
            )
            small = {b for at in ends if (b := buffers[at]) and b.bytes < largest_bytes}
            may_wait = [buffer for buffer in may_wait if buffer not in small]
        if not (self.number or has_writes) and planner.takes_the_loss_outside and may_wait:
            planner.takes_the_loss_outside, self.waiting, self.is_put_off = False, may_wait, True
            return
        may_rerun = set(may_wait).difference(buffers[at] for at in scalars or ends)
        self.waiting, self.kept = frontier.choose(
            call.recording, may_wait, self.safe, () if self.number else may_rerun
        )
        if self.losses is not None:
            wanted = set(map(id, self.losses))
            guess = [at for at, tensor in enumerate(tensors) if id(tensor) in wanted]
        elif self.number:
            guess = planner.used_outputs.get(self._key, scalars)
            guess = guess if all(buffers[at] for at in guess) else ()
        else:
            guess = planner.used_outputs.get(self._key, scalars or ends)
        if self.number or not self.why_not_whole:
            is_worth_it = (
                not (self.why_not_whole or call.freed and self.losses is None)
                and (self.number or not planner.whole)
                and all(buffers[at] not in self.waiting for at in guess)
                and call.recording.is_unchanged
            )
            self.expected = tuple(guess) if is_worth_it else ()
        else:
            self.expected = tuple(ends)

    is_put_off = False  # whether the forward pass waits too, for a loss that is taken outside

    @functools.cached_property
    def _in_use(self) -> list[Buffer]:
        return self.call.buffers.in_use()

    @property
    def _computed(self) -> list[Buffer]:
        return [buffer for buffer in self._in_use if buffer not in self.waiting]

    def prepare(self) -> None:
        """Record the backward pass of the expected outputs, if there are any."""
        is_first = not self.number
        if not (self.expected or (is_first and (self.why_not_whole or not self.outputs.tensors))):
            return
        values = [*(buffer.value for buffer in self._computed), *self.kept]
        graph = self.outputs.graph.part(self.expected)
        self.run = Run(self.call, graph, values, self.why_not_whole)
        if self.run.joint.gradients is None and not is_first:
            self.run, self.expected = None, ()
        elif self.run.joint.gradients is None and self.waiting:
            self.why_not_whole, self.waiting, self.kept = self.run.why_not_whole, [], []
            self.prepare()

    def compute(self) -> list[torch.Tensor]:
        """Fill the buffers that do not wait, and return the kept values."""
        if self.run is None:
            return self.call.evaluate(self._computed, self.kept)
        for earlier in self.call.passes:
            earlier.free_checkpoints()
        return self.call.fill(self._computed, self.run.forward())

    def hand_over(self) -> None:
        call, run, outputs = self.call, self.run, self.outputs
        may_plan_again = run is None or len(self.expected) < len(outputs.tensors) or self.waiting
        call.recording.close(
            call.recording.known if may_plan_again or not run else run.needed_later
        )
        if run:
            run.pause()
        is_the_engine_s = self.why_not_whole or (run and run.joint.gradients is None)
        attached = [] if is_the_engine_s or not self._has_news else outputs.tensors
        if attached:
            self._attach()
        for tensor in self.returned:
            if not tensor.requires_grad:
                is_waiting = self._buffer_of(tensor) in self.waiting
                if is_waiting and type(tensor) is not lazy.Lazy:
                    self._exchange(tensor, lazy.of(tensor))
                elif self.may_attach and type(tensor) is lazy.Lazy and not self._buffer_of(tensor):
                    self._exchange(tensor, lazy.without_history(tensor))

    @property
    def _has_news(self) -> bool:
        """Whether an output's gradient would not go through a plan yet, or through an older one."""
        return bool(self.run) or any(self.call.scope.has(t.grad_fn) for t in self.outputs.tensors)

    def _attach(self) -> None:
        """Make the outputs lead to the planned backward pass, wherever the user holds them."""
        call, outputs = self.call, self.outputs
        followed = outputs.inner.union(
            at
            for at, (tensor, root) in enumerate(
                zip(outputs.tensors, outputs.graph.roots, strict=True)
            )
            if self._buffer_of(tensor) or private.number_of(root[0]) in call.scope.hooked
        )
        is_outside = bool(self.number) and any(
            private.number_of(node) in call.scope.spans[0] for node in outputs.graph.next
        )
        learn = functools.partial(_learn, call.planner, self._key, is_outside)
        backward = BackwardPass(
            call, outputs.graph, outputs.sources, learn, self.run, self.expected
        )
        with torch.enable_grad():
            attached = backward.attached(outputs.tensors, followed)
        for held, new in zip(outputs.tensors, attached, strict=True):
            self._exchange(held, new)

    def _exchange(self, held: torch.Tensor, new: torch.Tensor) -> None:
        lazy.exchange(held, new)
        if type(held) is lazy.Lazy:
            self.follower.adopt(held)


def _learn(planner: Planner, key: Hashable, is_outside: bool, used: tuple[int, ...]) -> None:
    planner.used_outputs[key] = used
    planner.takes_the_loss_outside |= is_outside and bool(used) and not planner.whole
