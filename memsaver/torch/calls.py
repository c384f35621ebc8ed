"""One planned call: record its ops, plan them with their backward pass, and run to the pause."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from memsaver.core.errors import NothingSavedWarning
from memsaver.core.graph import Reason
from memsaver.planning import Plan
from memsaver.torch import deferring, notes, private
from memsaver.torch.buffers import Buffer, has_storage
from memsaver.torch.deferring import Deferring, NeedsValues
from memsaver.torch.escapes import Escapes
from memsaver.torch.gradients import BackwardPass
from memsaver.torch.joint import Joiner, Joint, PythonNodes
from memsaver.torch.outputs import Outputs
from memsaver.torch.places import Places
from memsaver.torch.planner import Planned, Planner
from memsaver.torch.running import Execution
from memsaver.torch.saved import Handle, Saved
from memsaver.torch.supervisor import Supervisor


@private.hidden_from_dynamo
def call_planned(
    run: Callable[[], Any], planner: Planner, root: torch.nn.Module | None = None
) -> Any:
    """Return `run()`, computed under a plan. A planner with no request makes it one block."""
    if mode := deferring.current():  # the call around this one plans both
        with contextlib.nullcontext() if planner.request else _marking_a_block(mode):
            return run()
    if not torch.is_grad_enabled():
        return run()
    if cause := private.what_forbids_deferring():
        planner.warn_once(
            f"memsaver saves nothing under {cause}, and runs the function as it is.",
            NothingSavedWarning,
        )
        return run()
    call = _Call(planner, root)
    with call.filling_what_is_left():
        call.record(run)
        return call.finish() if planner.request else call.finish_as_a_block()


@private.hidden_from_dynamo
def plan_of_call(
    run: Callable[[], Any], planner: Planner, root: torch.nn.Module | None = None
) -> Plan:
    """Return the plan for `run()` and its backward pass. No tensor or generator changes."""
    call = _Call(planner, root, is_dry=True)
    with call.filling_what_is_left(), torch.enable_grad():
        call.record(run)
        call.plan()
        call.give_up()
    assert planner.latest_plan
    return planner.latest_plan


@contextlib.contextmanager
def _marking_a_block(mode: Deferring) -> Iterator[None]:
    before = mode.blocks
    mode.blocks = (*before, len(mode.recording.ops))
    try:
        yield
    finally:
        mode.blocks = before


def keep(x: Any) -> Any:
    if (mode := deferring.current()) is None:
        return x
    recording = mode.recording
    with mode.paused():
        for tensor in private.flatten(x)[0]:
            if (
                isinstance(tensor, torch.Tensor)
                and has_storage(tensor)
                and (buffer := mode.buffers.of(tensor))
            ):
                op = recording.ops[recording.producer[buffer.value]]
                op.kept_because = op.kept_because or Reason.REQUESTED
    return x


class _Call:
    # `plan` sets these.
    buffers: list[Buffer]  # the placeholders that the user holds when the call ends
    outputs: Outputs
    joiner: Joiner
    joint: Joint
    why_not_whole: str  # why PyTorch's own engine takes the gradients, if it does

    def __init__(
        self, planner: Planner, root: torch.nn.Module | None, *, is_dry: bool = False
    ) -> None:
        self.planner, self.first_number = planner, private.next_node_number()
        can_undo = is_dry or bool(planner.request and planner.request.has_limit)
        places = Places(sys._getframe(1), root)
        self.mode = Deferring(planner.evaluate, places.here, can_undo=can_undo)
        self.recording, self.escapes = self.mode.recording, Escapes(self.mode)
        self.saved = Saved(self.mode, planner, self.first_number)
        self.result: Any = None
        self._needed_later: set[int] = set()

    def record(self, run: Callable[[], Any]) -> None:
        hooks = torch.autograd.graph.saved_tensors_hooks(self.saved.pack, Handle.unpack)
        self.mode.own_pack_hook, self.mode.after_write = hooks.pack_hook, self.saved.after_write
        # The cache would hold each weight's cast until autocast ends, and so make it an output.
        was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with hooks, private.replaying_views(), self.mode, self.escapes:
                self.result = run()
        except RuntimeError as error:
            if "torch.func" in str(error) and "saved tensor hooks" in str(error):
                error.add_note(
                    "memsaver sets those hooks. Call torch.func outside the planned function, or "
                    "use torch.autograd.grad inside it."
                )
            raise
        finally:
            torch.set_autocast_cache_enabled(was_cached)
            self.mode.own_pack_hook = self.mode.after_write = None
            self.saved.settle()
        if self.planner.request:  # its plan starts from the inputs
            self.mode.computed.clear()

    @contextlib.contextmanager
    def filling_what_is_left(self) -> Iterator[None]:
        """Make sure that no placeholder outlives the call, even if that ends with an error."""
        try:
            yield
        finally:
            self.result = None
            try:
                self._evaluate(self.mode.buffers.in_use())
            finally:
                for buffer in self.mode.buffers.in_use():  # only if computing them has failed too
                    self.mode.buffers.fill(buffer, buffer.base.type.empty())
                self.saved.deferring = None
                self.recording.close(self._needed_later)

    def _evaluate(self, buffers: Sequence[Buffer], also: Sequence[int] = ()) -> list[torch.Tensor]:
        """Fill these buffers, and return the values in `also`."""
        if not (buffers or also):
            return []
        self.recording.context = {}
        values = list(map(self.recording.handed_out, [*(b.value for b in buffers), *also]))
        found = self.recording.evaluate(values, self.planner.evaluate, self.mode.computed)
        self._fill(buffers, found)
        return found[len(buffers) :]

    def _fill(self, buffers: Sequence[Buffer], tensors: Sequence[torch.Tensor]) -> None:
        with private.plain_kernels():
            for buffer, tensor in zip(buffers, tensors, strict=False):
                self.mode.buffers.fill(buffer, tensor)

    def finish_as_a_block(self) -> Any:
        """Compute the outputs, and what is marked to be kept. The rest is recomputed on demand."""
        ops = self.recording.ops
        kept = [v for op in ops if op.kept_because is Reason.REQUESTED for v in op.outputs]
        self.recording.known.update(
            zip(kept, self._evaluate(self.mode.buffers.in_use(), kept), strict=True)
        )
        self._needed_later = set(self.recording.known)
        return self.result

    def give_up(self) -> None:
        """Drop the result, and put the tensors and the generators back as they were."""
        self.result = None
        self.outputs.drop()
        self.mode.undo()

    def plan(self) -> Planned:
        """Find the outputs and their backward pass, and plan both. Raises `BudgetError`."""
        self.buffers = self.mode.buffers.in_use()
        self.outputs = Outputs(
            self.result, self.mode, self.first_number, self.planner.ignored_outputs
        )
        self.why_not_whole = self.outputs.why_the_engine_is_needed(self.saved, self.escapes.hooked)
        self.joiner = Joiner(
            self.mode, self.saved, self.outputs.graph, [b.value for b in self.buffers]
        )
        self.joint = self._joint()
        try:
            return self._planned()
        except ValueError:  # a `BudgetError`, or a saved plan for another step
            self.give_up()
            raise

    def _planned(self) -> Planned:
        weights, program = self.outputs.graph.leaves, self.joint.program
        if self.joint.gradients and weights and all(weight.grad is not None for weight in weights):
            program = self.joint.accumulating
        planned = self.planner.for_step(program, weights)
        self.planner.latest_plan = notes.explained(
            planned.plan, self.joint.program, self.mode.reads, self.why_not_whole
        )
        return planned

    def _joint(self) -> Joint:
        joiner, is_foreign = self.joiner, self.mode.has_foreign_hooks
        key = None if is_foreign else (joiner.key(), bool(self.why_not_whole))
        if found := key and self.planner.backward_passes.find(key):
            joint, self.why_not_whole = found[0], self.why_not_whole or found[1]
            return joint
        count, joint, why = len(self.recording.known), None, ""
        if self.outputs.tensors and not self.why_not_whole:
            try:
                joint = joiner.whole(runs_foreign_hooks=is_foreign)
            except NeedsValues as error:
                why = self.why_not_whole = str(error)
        may_trace = (
            bool(self.outputs.tensors)
            and not (is_foreign or why)
            and self.why_not_whole != notes.UNUSUAL_TENSOR
        )
        joint = joint or joiner.beside_the_engine(may_trace=may_trace)
        if key and count == len(self.recording.known):  # or it reads tensors of this call alone
            self.planner.backward_passes.add(key, (joint, why))
        return joint

    def finish(self) -> Any:
        if not (self.recording.ops and (self.saved.groups or self.mode.buffers.in_use())):
            return self.result
        planned, execution = self.plan(), None
        joint, recording = self.joint, self.recording
        held_bytes = sum(joint.program.types[value].bytes for value in joint.program.allocated)
        while execution is None:
            supervisor = Supervisor(self.planner, planned, held_bytes)
            execution = Execution(planned.runnable, recording.inputs(joint.given))
            try:
                with private.plain_kernels(), supervisor.piece():
                    execution.run_to(planned.runnable.pause)
            except Exception as error:
                execution = None
                if not supervisor.may_try_again(error):
                    self.give_up()
                    raise
            planned = planned if execution else self._planned()
        runnable = planned.runnable
        self._fill(
            self.buffers,
            [execution.values[v] for v in runnable.instructions[runnable.pause].op.inputs],
        )
        self.saved.deferring = None
        recording.close({joint.given[at] for at in runnable.needed_after_pause})
        execution.values[: len(joint.given)] = recording.inputs(joint.given)
        if joint.gradients is None:
            supervisor.end()
            self.saved.continue_from(execution, joint.given)
            return self.result
        nodes = PythonNodes(self.outputs.graph, self.saved)
        self._attach(BackwardPass(joint, execution, nodes, self.joiner.python_nodes, supervisor))
        return self.result

    def _attach(self, backward: BackwardPass) -> None:
        """Make the outputs lead to the planned backward pass, wherever the user holds them."""
        outputs, ignored = self.outputs, self.planner.ignored_outputs
        count, indices = outputs.count, outputs.indices

        def note_ignored(positions: Sequence[int]) -> None:
            used = (index for at, index in enumerate(indices) if at not in positions)
            ignored[count] = frozenset(range(count)).difference(used)

        attached = backward.attached(outputs.tensors, outputs.sources(), note_ignored)
        for old, new in zip(outputs.tensors, attached, strict=True):
            private.swap_contents(old, new)
