"""Computes what the user holds of a call, and makes its gradients go through a plan.

This is done when the call returns, and again whenever a value is needed of ops that were recorded
on its `Lazy` outputs since. Each plan starts from the call's inputs.

Which outputs will get gradients is not known yet, so it is guessed, from the step before if there
was one. A wrong guess costs one more forward pass, and no memory.
"""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from memsaver.torch import frontier, lazy, private
from memsaver.torch.autograd_graph import Edge
from memsaver.torch.buffers import Buffer
from memsaver.torch.gradients import BackwardPass
from memsaver.torch.outputs import Outputs
from memsaver.torch.planner import Planner
from memsaver.torch.runs import Call, Run


@dataclass
class Handover:
    """Making one chooses what is computed, and records the backward pass. `run` does the rest."""

    call: Call
    follower: lazy.Follower
    number: int  # how many handovers of this call came before
    returned: Sequence[torch.Tensor]  # or later, the `Lazy` tensors that are alive
    sources: Mapping[Edge, torch.Tensor]
    safe: Collection[int]  # the inputs that a waiting output needs no copy of
    stored: Sequence[torch.Tensor] = ()
    needed: Collection[Buffer] = ()  # computed, whatever their size
    losses: Sequence[torch.Tensor] | None = None  # the outputs that get gradients, if that is known
    may_attach: bool = True  # false where autograd may be using the tensors

    def __post_init__(self) -> None:
        call, self._is_first = self.call, not self.number
        self._buffer_of = call.mode.buffer_of
        self._outputs = Outputs(
            call, self.returned if self.may_attach else (), self.stored, self.sources
        )
        tensors, self._in_use = self._outputs.tensors, call.buffers.in_use()
        self._why_not_whole = self._outputs.why_the_engine_is_needed()
        self._key, self._buffers = (self.number, len(tensors)), list(map(self._buffer_of, tensors))
        self._ends = [at for at in range(len(tensors)) if at not in self._outputs.inner]
        self._scalars = [at for at in self._ends if tensors[at].numel() == 1 and self._buffers[at]]
        self._has_writes = any(buffer.target is not None for buffer in self._in_use)
        may_wait = self._may_wait()
        # Whether the whole forward pass waits, to run in one plan with a loss that comes later.
        self.is_put_off = bool(may_wait) and self._expects_a_loss_outside()
        if self.is_put_off:
            call.planner.takes_the_loss_outside = False  # until this step has shown it again
            self.waiting, self.kept = may_wait, list[int]()
        else:
            roots = {self._buffers[at] for at in self._ends}
            may_rerun = set(may_wait) - roots if self._is_first and tensors else ()
            self.waiting, self.kept = frontier.choose(
                call.recording, may_wait, self.safe, may_rerun
            )
        self._expected = self._guess()
        self.planned = self._recorded_backward_pass()

    @property
    def _computed(self) -> list[Buffer]:
        return [buffer for buffer in self._in_use if buffer not in self.waiting]

    def _may_wait(self) -> list[Buffer]:
        """Return the buffers of which the user holds only tensors that are or can be `Lazy`."""
        if self._is_first and self._why_not_whole:
            return []
        attached = set(map(id, self._outputs.tensors))

        def can_be_lazy(tensor: torch.Tensor) -> bool:
            is_ours = id(tensor) in attached or not tensor.requires_grad
            return type(tensor) is lazy.Lazy or (type(tensor) is torch.Tensor and is_ours)

        held = [*self.returned, *self._outputs.tensors]
        fixed = [t for t in self.stored if id(t) not in attached] + [
            t for t in held if not can_be_lazy(t)
        ]
        others = {*map(self._buffer_of, fixed), *self.needed}
        if self._is_first and not self._scalars and (self._has_writes or self.call.is_dry):
            # With buffers to write, the forward pass runs now and again with the loss. That pays
            # only for the largest tensor. A dry call has no later loss.
            largest_bytes = max(kind.bytes for kind in self.call.recording.types)
            ends = filter(None, (self._buffers[at] for at in self._ends))
            others.update(b for b in ends if self.call.is_dry or b.bytes < largest_bytes)
        found = dict.fromkeys(filter(None, map(self._buffer_of, held)))
        return [buffer for buffer in found if buffer not in others and buffer.target is None]

    def _expects_a_loss_outside(self) -> bool:
        can_wait = self._is_first and bool(self._outputs.tensors) and not self._has_writes
        return can_wait and self.call.planner.takes_the_loss_outside

    def _guess(self) -> tuple[int, ...]:
        """Return the outputs whose gradients to plan now. With none, only the forward pass runs."""
        call, buffers = self.call, self._buffers
        if self._why_not_whole:
            return tuple(self._ends) if self._is_first else ()
        if self.losses is not None:
            wanted = set(map(id, self.losses))
            guess = tuple(at for at, t in enumerate(self._outputs.tensors) if id(t) in wanted)
        elif self._is_first:
            # A large output that no loss has used yet is about to get one.
            is_loss_inside = self._scalars and all(
                buffers[at] not in self.waiting for at in self._ends
            )
            usual = (
                self._scalars if is_loss_inside or (call.is_dry and self._scalars) else self._ends
            )
            guess = call.planner.used_outputs.get(self._key, tuple(usual))
            guess = () if call.planner.whole else guess  # every piece would hold its checkpoints
        else:
            guess = call.planner.used_outputs.get(self._key, tuple(self._scalars))
            guess = guess if all(buffers[at] for at in guess) and not call.freed else ()
        can_run = call.recording.is_unchanged and all(
            buffers[at] not in self.waiting for at in guess
        )
        return guess if can_run else ()

    def _recorded_backward_pass(self) -> Run | None:
        is_all_for_the_engine = self._why_not_whole or not self._outputs.tensors
        if not (
            self._expected
            or (self._is_first and self.call.takes_gradients and is_all_for_the_engine)
        ):
            return None
        values = [*(buffer.value for buffer in self._computed), *self.kept]
        run = Run(self.call, self._outputs.graph.part(self._expected), values, self._why_not_whole)
        if run.joint.gradients is not None or (self._is_first and not self.waiting):
            return run
        if not self._is_first:
            self._expected = ()
            return None
        self._why_not_whole, self.waiting, self.kept = run.why_not_whole, [], []
        return self._recorded_backward_pass()

    @private.seen_by_the_profiler(False)
    def run(self) -> None:
        call, run, tensors = self.call, self.planned, self._outputs.tensors
        if run:
            for earlier in call.passes:
                earlier.free_checkpoints()
        kept = (
            call.fill(self._computed, run.forward())
            if run
            else call.evaluate(self._computed, self.kept)
        )
        is_final = run and len(self._expected) == len(tensors) and not self.waiting
        call.recording.close(run.needed_later if run and is_final else call.recording.known)
        if run:
            run.pause()
        is_for_the_engine = self._why_not_whole or (run and run.joint.gradients is None)
        if not is_for_the_engine and (run or any(call.scope.has(t.grad_fn) for t in tensors)):
            self._attach()
        for tensor in self.returned:
            if not tensor.requires_grad:
                self._settle_class(tensor)
        for value, tensor in zip(self.kept, kept, strict=True):
            call.recording.set_known(value, tensor)

    def _settle_class(self, tensor: torch.Tensor) -> None:
        """A tensor with no history is `Lazy` only while it waits."""
        is_lazy, buffer = type(tensor) is lazy.Lazy, self._buffer_of(tensor)
        if buffer in self.waiting and not is_lazy:
            self._exchange(tensor, lazy.of(tensor))
        elif is_lazy and not buffer and self.may_attach:
            self._exchange(tensor, lazy.without_history(tensor))

    def _attach(self) -> None:
        """Make the outputs lead to the planned backward pass, wherever the user holds them."""
        call, outputs, graph = self.call, self._outputs, self._outputs.graph
        followed = outputs.inner.union(
            at
            for at, tensor in enumerate(outputs.tensors)
            if self._buffer_of(tensor) or private.number_of(graph.roots[at][0]) in call.scope.hooked
        )
        is_outside = not self._is_first and any(map(call.scope.is_of_the_call_itself, graph.next))
        learn = functools.partial(_learn, call.planner, self._key, is_outside)
        backward = BackwardPass(call, graph, outputs.sources, learn, self.planned, self._expected)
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
