"""Runs the backward half of a plan when autograd asks for it.

It is a chain of autograd nodes, each of which runs a part and returns the gradients that are then
complete. So each gradient is accumulated, and its hooks fire, while the rest is still computed.
"""

from collections.abc import Sequence
from typing import Any

import torch

from memsaver.torch import private
from memsaver.torch.autograd_graph import Gradients, call_node, in_a_backward_pass
from memsaver.torch.buffers import has_storage
from memsaver.torch.joint import Joint, PythonNodes
from memsaver.torch.running import Execution
from memsaver.torch.supervisor import Supervisor


class BackwardPass:
    """The state of one call between its forward pass and the end of its last backward pass."""

    def __init__(
        self,
        joint: Joint,
        execution: Execution,
        nodes: PythonNodes,
        nodes_value: int,
        supervisor: Supervisor,
    ) -> None:
        assert joint.gradients is not None
        self._joint, self._runnable, self._supervisor = joint, execution.runnable, supervisor
        self._execution: Execution | None = execution
        self._nodes: PythonNodes | None = nodes
        self._nodes_value = nodes_value
        self._by_edge: dict[int, torch.Tensor | None] | None = None  # set if all are there at once
        self._given: Gradients = ()
        results = self._runnable.program.results
        self._values = {
            edge: results[at] for edge, at in enumerate(joint.gradients) if at is not None
        }
        # Each link has the position to run to, and the edges whose gradients it returns.
        self.links: list[tuple[int, list[int]]] = []
        self._spent: set[int] = set()  # the outputs that a pass without `retain_graph` has used

    def _add_links(self, sources: Sequence[torch.Tensor]) -> None:
        assert self._execution
        runnable, instructions = self._runnable, self._runnable.instructions
        made_at = {value: at for at, each in enumerate(instructions) for value in each.op.outputs}
        # A hook may update a weight once it has its gradient, so that waits for its last reader.
        addresses = list(map(_address_of, self._execution.values[: runnable.program.input_count]))
        read_at = {addresses[v]: at for at, read in enumerate(runnable.inputs_read) for v in read}
        ends = {
            edge: 1
            + max(made_at[value], runnable.pause, read_at.get(_address_of(sources[edge]), 0))
            for edge, value in self._values.items()
        }
        for edge in sorted(ends, key=ends.__getitem__):
            between = instructions[self.links[-1][0] : ends[edge]] if self.links else ()
            if self.links and all(e.op.is_view or e.op.kind == "hand_out" for e in between):
                self.links[-1] = ends[edge], [*self.links[-1][1], edge]
            else:
                self.links.append((ends[edge], [edge]))
        others = [edge for edge in range(len(sources)) if edge not in self._values]
        self.links[-1:] = [
            (len(instructions), [*(self.links[-1][1] if self.links else ()), *others])
        ]

    def attached(
        self, outputs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], note_ignored: Any
    ) -> Sequence[torch.Tensor]:
        """Return the outputs with this as their history. `sources` has a tensor for each edge."""
        self._add_links(sources)
        self._note_ignored, token = note_ignored, torch.empty(0, device=outputs[0].device)
        for index, (_, edges) in reversed(list(enumerate(self.links))):
            token = _Link.apply(self, index, token, *(sources[edge] for edge in edges))
        return _Head.apply(self, [output.detach() for output in outputs], token)

    def start(self, given: Gradients) -> None:
        used = {at for at, gradient in enumerate(given) if gradient is not None}
        if self._nodes is None or used & self._spent:
            raise RuntimeError(
                "Trying to backward through the graph a second time, which the first pass has "
                "freed. Pass retain_graph=True to that one."
            )
        self._spent |= set() if private.keeps_graph() else used
        graph, saved, execution = self._nodes.graph, self._nodes.saved, self._execution
        self._execution, self._by_edge, self._given = None, None, given
        creates_graph = torch.is_grad_enabled()
        if creates_graph or any(gradient is None for gradient in given):
            execution = None
            if not creates_graph:
                self._note_ignored([at for at, gradient in enumerate(given) if gradient is None])

            def walk() -> Gradients:
                with torch.set_grad_enabled(creates_graph):
                    return graph.backpropagate(given, call_node)

            self._by_edge = dict(enumerate(in_a_backward_pass(walk)))
            return
        saved.check_unchanged()
        joint, runnable = self._joint, self._runnable
        saved.recording.check_unchanged(joint.given[at] for at in runnable.needed_after_pause)
        if execution is None:  # an earlier backward pass has freed the checkpoints
            execution = Execution(runnable, saved.recording.inputs(joint.given))
            with private.plain_kernels():
                execution.run_to(runnable.pause)
        if self._nodes_value in joint.given:
            execution.values[joint.given.index(self._nodes_value)] = self._nodes
        for value, gradient in zip(
            runnable.instructions[runnable.pause].op.outputs, given, strict=True
        ):
            execution.values[value] = gradient
        self._execution = execution

    def run_link(self, index: int) -> list[torch.Tensor | None]:
        end, edges = self.links[index]
        if self._by_edge is None:
            assert self._execution and self._nodes
            read = self._runnable.inputs_read_between(self._execution.position, end)
            self._nodes.saved.recording.check_unchanged(self._joint.given[at] for at in read)
            try:
                with private.plain_kernels(), self._supervisor.piece():
                    self._execution.run_to(end)
            except Exception as error:
                if not self._may_start_again(error):
                    raise
        if self._by_edge is None and self._execution is None:
            self._by_edge = self._with_a_tighter_plan(
                [e for _, own in self.links[index:] for e in own]
            )
        if self._by_edge is not None:
            found = [self._by_edge.pop(edge, None) for edge in edges]
        else:
            found = [self._taken(edge) for edge in edges]
        if index == len(self.links) - 1:
            if len(self._spent) == len(self._given):
                self._nodes = None
            self._execution, self._given = None, ()
            self._supervisor.end()
        return found

    def _taken(self, edge: int) -> torch.Tensor | None:
        assert self._execution
        values, value = self._execution.values, self._values.get(edge)
        if value is None:
            return None
        found, values[value] = values[value], None
        return found

    def _may_start_again(self, error: Exception) -> bool:
        """Return whether to compute the other gradients anew. A user's function runs only once."""
        assert self._nodes
        self._execution = None
        return self._supervisor.may_try_again(error) and not self._nodes.graph.python_nodes

    def _with_a_tighter_plan(self, edges: Sequence[int]) -> dict[int, torch.Tensor | None]:
        assert self._nodes
        saved, joint = self._nodes.saved, self._joint
        assert joint.gradients
        wanted = {edge: at for edge in edges if (at := joint.gradients[edge]) is not None}
        program = joint.program.resumed([joint.program.results[at] for at in wanted.values()])
        found = saved.planner.evaluate(
            program, [*saved.recording.inputs(joint.given), *self._given]
        )
        return dict(zip(wanted, found, strict=True))


def _address_of(tensor: Any) -> int | None:
    is_plain = isinstance(tensor, torch.Tensor) and has_storage(tensor)
    return private.storage_address(tensor) if is_plain else None


class _Head(torch.autograd.Function):
    """Gives the outputs their history, and takes their gradients."""

    @staticmethod
    def forward(
        ctx: Any, run: BackwardPass, outputs: list[torch.Tensor], token: torch.Tensor
    ) -> Any:
        ctx.run, ctx.token = run, token.detach()
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        ctx.run.start(given)
        return None, None, ctx.token


class _Link(torch.autograd.Function):
    """The empty token that it takes and gives makes the links run one after another."""

    @staticmethod
    def forward(
        ctx: Any, run: BackwardPass, index: int, token: torch.Tensor, *sources: torch.Tensor
    ) -> Any:
        ctx.run, ctx.index = run, index
        return token.clone()

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> Any:
        return None, None, token, *ctx.run.run_link(ctx.index)
