"""`Call`: all that is recorded of one planned call. `Run`: one plan's execution of it."""

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from memsaver.machine.arrays import Given
from memsaver.torch import notes, private
from memsaver.torch.autograd_graph import AutogradGraph, Edge, Gradients, Scope
from memsaver.torch.buffers import Buffer, has_storage
from memsaver.torch.deferring import Deferring, NeedsValues
from memsaver.torch.escapes import Escapes
from memsaver.torch.joint import Joiner, Joint, PythonNodes
from memsaver.torch.places import Places
from memsaver.torch.planner import Planned, Planner
from memsaver.torch.running import Execution
from memsaver.torch.saved import Handle, Saved
from memsaver.torch.supervisor import Supervisor
from memsaver.torch.tensor_types import TensorType


class Call:
    """Once it has returned it holds no autograd node: those hold it, in a cycle never collected."""

    def __init__(
        self,
        planner: Planner,
        root: torch.nn.Module | None = None,
        *,
        is_dry: bool = False,
    ) -> None:
        self.planner, self.scope = planner, Scope()
        self.is_dry, self.takes_gradients = is_dry, is_dry or torch.is_grad_enabled()
        can_undo = is_dry or bool(planner.request and planner.request.has_limit)
        self._places = Places(root)
        self._arguments: list[TensorType] = []
        self.mode = Deferring(planner.evaluate, self._places.here, can_undo=can_undo)
        self.recording, self.buffers = self.mode.recording, self.mode.buffers
        self.buffers.most_held_bytes = None if self.takes_gradients else 0
        self.escapes = Escapes(self.mode)
        self.saved = Saved(self.recording, planner, self.scope.first_number)
        self.passes: weakref.WeakSet[Any] = weakref.WeakSet()  # each a `BackwardPass`
        self.freed: set[int] = set()  # the nodes whose saved tensors a backward pass has used up
        self.before_backward: list[Callable[[], object]] = []
        self.after_backward: list[Callable[[], object]] = []

    def record(self, run: Callable[[], Any]) -> Any:
        self._arguments = self._arguments or list(map(TensorType.of, _arguments_of(run)))
        hooks = torch.autograd.graph.saved_tensors_hooks(self.saved.pack, Handle.unpack)
        self.mode.own_pack_hook, self.mode.after_write = hooks.pack_hook, self.saved.after_write
        self._places.stop_at(sys._getframe() if self.buffers.as_lazy is None else None)
        # The cache would hold each weight's cast until autocast ends, and so make it an output.
        was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                self.scope.extended(),
                self.saved.as_placeholders(self.mode),
                hooks,
                private.replaying_views(),
                self.mode,
                self.escapes,
            ):
                return run()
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
            self.planner.note_plain_peak(self.buffers.most_held_bytes or 0)
            if self.planner.request:  # its plan starts from the inputs
                self.mode.computed.clear()

    def given(self, leaves: Sequence[torch.Tensor]) -> Given:
        """Return the batch and the weights. With no arguments, the batch is what else is read."""
        recording = self.recording
        others = recording.known.keys() - recording.trainable - recording.frozen
        read = (recording.types[value] for value in sorted(others - recording.allocated))
        batch = self._arguments or [kind for kind in read if len(kind.shape) > 1][:1]
        return Given(tuple(kind.for_users for kind in batch), self._places.named(leaves))

    def leave(self) -> None:
        """Let go of the user's tensors and nodes, as their code goes on."""
        self.recording.close()
        self.buffers.leave()
        for held in (self.mode.sources, self.mode.results, self.mode.computed, self.escapes.hooked):
            held.clear()

    def evaluate(self, buffers: Sequence[Buffer], also: Sequence[int] = ()) -> list[torch.Tensor]:
        """Fill these buffers, and return the values in `also`."""
        if not (buffers or also):
            return []
        self.recording.context = {}
        values = list(map(self.recording.handed_out, [*(b.value for b in buffers), *also]))
        found = self.recording.evaluate(values, self.planner.evaluate, self.mode.computed)
        return self.fill(buffers, found)

    def fill(
        self, buffers: Sequence[Buffer], tensors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Fill the buffers with the first tensors, and return the others."""
        with private.plain_kernels():
            for buffer, tensor in zip(buffers, tensors, strict=False):
                self.buffers.fill(buffer, tensor)
        return list(tensors[len(buffers) :])


def _arguments_of(run: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors, but for weights, that are bound to a call as its arguments."""
    for each in private.flatten((run.args, run.keywords))[0] if hasattr(run, "keywords") else ():
        if isinstance(each, functools.partial):
            yield from _arguments_of(each)
        elif type(each) is torch.Tensor and has_storage(each):
            yield each


class Run:
    """A forward pass that gives the `values`, a pause, and the backward pass of a graph.

    If there is a `why_not_whole`, PyTorch's engine takes the gradients, and this only recomputes.
    """

    def __init__(
        self, call: Call, graph: AutogradGraph, values: Sequence[int], why_not_whole: str = ""
    ) -> None:
        self.call, self.graph, self.why_not_whole = call, graph, why_not_whole
        self._joiner = Joiner(call.mode, call.saved, graph, values)
        with call.saved.as_placeholders(call.mode):
            self.joint = self._joint()
        self.execution: Execution | None = None
        self._found: dict[Edge, torch.Tensor | None] | None = None  # set if all are there at once
        self._given: Gradients = ()
        self._indices = {  # of each gradient among the results
            edge: at
            for edge, at in zip(graph.boundary, self.joint.gradients or (), strict=False)
            if at is not None
        }

    def _joint(self) -> Joint:
        joiner, recording, planner = self._joiner, self.call.recording, self.call.planner
        is_foreign = self.call.mode.has_foreign_hooks
        key = None if is_foreign else (joiner.key(), bool(self.why_not_whole))
        if found := key and planner.backward_passes.find(key):
            joint, self.why_not_whole = found[0], self.why_not_whole or found[1]
            return joint
        count, first_op, joint, why = len(recording.known), len(recording.ops), None, ""
        if self.graph.roots and not self.why_not_whole:
            try:
                joint = joiner.whole(runs_foreign_hooks=is_foreign)
            except NeedsValues as error:
                why = self.why_not_whole = str(error)
        may_trace = (
            bool(self.graph.roots)
            and not (is_foreign or why)
            and self.why_not_whole != notes.UNUSUAL_TENSOR
        )
        joint = joint or joiner.beside_the_engine(may_trace=may_trace)
        given = self.call.given(self.graph.leaves)
        joint = replace(joint, program=replace(joint.program, given=given))
        recording.forget_ops_from(first_op)
        if key and count == len(recording.known):  # or it reads tensors of this call alone
            planner.backward_passes.add(key, (joint, why))
        return joint

    def plan(self) -> Planned:
        """Raises `BudgetError`, or `ValueError` for a saved plan that is for another step."""
        weights, program, planner = self.graph.leaves, self.joint.program, self.call.planner
        if self.joint.gradients and weights and all(weight.grad is not None for weight in weights):
            program = self.joint.accumulating
        planned = planner.for_step(program, weights)
        reads = self.call.mode.reads
        planner.note(notes.explained(planned.plan, self.joint.program, reads, self.why_not_whole))
        return planned

    def forward(self) -> list[torch.Tensor]:
        """Plan, run up to the pause, and return the values."""
        program = self.joint.program
        held_bytes = sum(program.types[value].bytes for value in program.allocated)
        while True:
            planned = self.plan()
            self.runnable = planned.runnable
            self._supervisor = Supervisor(self.call.planner, planned, held_bytes)
            try:
                with self._supervisor.piece():
                    return self._run_to_the_pause()
            except Exception as error:
                if not self._supervisor.may_try_again(error):
                    raise

    def _run_to_the_pause(self) -> list[torch.Tensor]:
        runnable = self.runnable
        execution = Execution(runnable, self.call.recording.inputs(self.joint.given))
        with private.plain_kernels():
            execution.run_to(runnable.pause)
        self.execution = execution
        self.call.planner.running.add(self)
        outputs = runnable.instructions[runnable.pause].op.inputs
        found = [execution.values[value] for value in outputs]
        for value in outputs:
            execution.values[value] = None
        return found

    @property
    def needed_later(self) -> set[int]:
        """The recording's inputs that the backward pass reads."""
        return {self.joint.given[at] for at in self.runnable.needed_after_pause}

    def pause(self) -> None:
        """Go on from the recording's inputs as they are now: small ones have been copied."""
        assert self.execution
        given = self.joint.given
        self.execution.values[: len(given)] = self.call.recording.inputs(given)
        if self.joint.gradients is None:
            self._supervisor.end()
            self.call.saved.continue_from(self.execution, given)

    def ends(self, sources: dict[Edge, torch.Tensor]) -> dict[Edge, int]:
        """Return the position at which each gradient can be handed over."""
        runnable, known = self.runnable, self.call.recording.known
        made_at = {v: at for at, each in enumerate(runnable.instructions) for v in each.op.outputs}
        # A hook may update a weight once it has its gradient, so that waits for its last reader.
        addresses = [_address_of(known[value]) for value in self.joint.given]
        read_at = {addresses[v]: at for at, read in enumerate(runnable.inputs_read) for v in read}
        return {
            edge: 1
            + max(
                made_at[runnable.program.results[index]],
                runnable.pause,
                read_at.get(_address_of(sources[edge]), 0),
            )
            for edge, index in self._indices.items()
        }

    def start_backward(self, given: Gradients) -> None:
        runnable, joint = self.runnable, self.joint
        self.call.recording.check_unchanged(self.needed_later)
        if self.execution is None:  # the checkpoints have been freed, as by an earlier pass
            self._run_to_the_pause()
        assert self.execution
        if (nodes := self._joiner.python_nodes) in joint.given:
            self.execution.values[joint.given.index(nodes)] = PythonNodes(
                self.graph, self.call.saved, self._in_a_plan
            )
        incoming = runnable.instructions[runnable.pause].op.outputs
        for value, gradient in zip(incoming, given, strict=True):
            self.execution.values[value] = gradient
        self._given, self._found, self._left = given, None, set(self._indices)

    @property
    def held_bytes(self) -> int:
        """The memory that the execution takes now, above what was there before the call."""
        program, values = self.runnable.program, self.execution.values if self.execution else []
        sizes = {_address_of(t): t.untyped_storage().nbytes() for t in values if _address_of(t)}
        for at, given in enumerate(values[: program.input_count]):
            if at not in program.allocated:
                sizes.pop(_address_of(given), None)
        return sum(sizes.values())

    def _in_a_plan(self, run: Callable[[], Gradients]) -> Gradients:
        """Return `run()`, whose ops are recorded first, so that they can be split."""
        call = Call(self.call.planner)
        try:
            with private.with_function_modes():
                return call.record(run)
        finally:
            call.evaluate(call.buffers.in_use())

    def gradients(self, edges: Collection[Edge], end: int) -> list[torch.Tensor | None]:
        """Run up to a position, and hand over the gradients for these edges."""
        if self.execution and end > self.execution.position:
            read = self.runnable.inputs_read_between(self.execution.position, end)
            self.call.recording.check_unchanged(self.joint.given[at] for at in read)
            try:
                with private.plain_kernels(), self._supervisor.piece():
                    self.execution.run_to(end)
            except Exception as error:
                self.execution = None
                # A user's function runs only once.
                if not self._supervisor.may_try_again(error) or self.graph.python_nodes:
                    raise
        if self.execution is None and self._found is None:
            self._found = self._with_a_tighter_plan()
        self._left.difference_update(edges)
        return list(map(self._taken, edges))

    def _taken(self, edge: Edge) -> torch.Tensor | None:
        if self._found is not None:
            return self._found.pop(edge, None)
        if edge not in self._indices:
            return None
        assert self.execution
        values, value = self.execution.values, self.runnable.program.results[self._indices[edge]]
        found, values[value] = values[value], None
        return found

    def _with_a_tighter_plan(self) -> dict[Edge, torch.Tensor | None]:
        program, edges = self.joint.program, [e for e in self._indices if e in self._left]
        rest = program.resumed([program.results[self._indices[edge]] for edge in edges])
        inputs = [*self.call.recording.inputs(self.joint.given), *self._given]
        return dict(zip(edges, self.call.planner.evaluate_until_it_fits(rest, inputs), strict=True))

    def end_backward(self) -> None:
        self.execution, self._found, self._given = None, None, ()
        self._supervisor.end()


def _address_of(tensor: Any) -> int | None:
    is_plain = isinstance(tensor, torch.Tensor) and has_storage(tensor)
    return private.storage_address(tensor) if is_plain else None
