"""Runs the backward half of a plan when autograd asks for it.

It is a chain of autograd nodes, each of which runs a part and returns the gradients that are then
complete. So each gradient is accumulated, and its hooks fire, while the rest is still computed.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from memsaver.torch import lazy, private
from memsaver.torch.autograd_graph import (
    AutogradGraph,
    Edge,
    Gradients,
    Scope,
    call_node,
    in_a_backward_pass,
)
from memsaver.torch.runs import Call, Run


class BackwardPass:
    """Takes the gradients of some outputs of a call, until a pass without `retain_graph` ends.

    `graph` has a root for each output, and `sources` a tensor for each edge that leaves it. `run`
    is paused, and is for the outputs in `expected`. If others get gradients, they are planned then.
    `learn` is told which did.
    """

    def __init__(
        self,
        call: Call,
        graph: AutogradGraph,
        sources: dict[Edge, torch.Tensor],
        learn: Callable[[tuple[int, ...]], None],
        run: Run | None,
        expected: tuple[int, ...],
    ) -> None:
        self._call, self._graph, self.sources = call, graph, sources
        self._learn, self._run, self._expected = learn, run, expected
        self._ends = run.ends(sources) if run else {}
        self._links = self._grouped()
        self._found: dict[Edge, torch.Tensor | None] | None = None  # set if all are there at once
        self._followed: Collection[int] = ()
        self._is_spent = self._has_started = False
        call.passes.add(self)

    def _grouped(self) -> list[list[Edge]]:
        """Return the edges whose gradients each link returns, in the order of the backward pass."""
        if self._run is None:
            nodes = sorted(self._graph.next, key=private.number_of, reverse=True)
            last = {edge: at for at, node in enumerate(nodes) for edge in self._graph.next[node]}
            return [[edge] for edge in sorted(self.sources, key=last.__getitem__)] or [[]]
        links, ends, before = list[list[Edge]](), self._ends, 0
        for edge in sorted(ends, key=ends.__getitem__):
            between = self._run.runnable.instructions[before : ends[edge]]
            if not links or not all(e.op.is_view or e.op.kind == "hand_out" for e in between):
                links.append([])
            links[-1].append(edge)
            before = ends[edge]
        others = [edge for edge in self.sources if edge not in ends]
        return [*links[:-1], [*(links[-1] if links else ()), *others]]

    def attached(
        self, outputs: Sequence[torch.Tensor], followed: Collection[int]
    ) -> Sequence[torch.Tensor]:
        """Return the outputs with this as their history. Those in `followed` come back `Lazy`."""
        token = torch.empty(0, device=outputs[0].device)
        for index, edges in reversed(list(enumerate(self._links))):
            token = _Link.apply(self, index, token, *(self.sources[edge] for edge in edges))
        made = [
            (lazy.of if at in followed else lazy.without_history)(output)
            for at, output in enumerate(outputs)
        ]
        self._followed, self._chain = followed, weakref.ref(token.grad_fn)
        return _Head.apply(self, made, token)

    @property
    def chain(self) -> Any:
        """The first link's edge. Autograd starts this pass if it is asked for that gradient."""
        node: Any = self._chain()
        return torch.autograd.graph.GradientEdge(node, 0)

    def recorded_edge(self, scope: Scope, slot: int) -> Edge | None:
        is_open = not self._is_spent and scope is self._call.scope and slot in self._followed
        return self._graph.roots[slot] if is_open else None

    def free_checkpoints(self) -> None:
        """Make room for another plan of the same call. This one can compute them again."""
        if self._run and not self._has_started:
            self._run.execution = None

    def start(self, given: Gradients) -> None:
        used = tuple(at for at, gradient in enumerate(given) if gradient is not None)
        self._found = {}
        if not used:
            return
        if self._is_spent:
            raise _freed()
        call, gradients = self._call, [given[at] for at in used]
        self._run = self._run if used == self._expected else None
        graph = self._run.graph if self._run else self._graph.part(used)
        if not call.freed.isdisjoint(numbers := graph.numbers_with_saved_tensors()):
            raise _freed()
        self._has_started = True
        for other in call.passes:
            other.free_checkpoints()
        for prepare in call.before_backward:
            prepare()
        ending = functools.partial(_end, call, set() if private.keeps_graph() else numbers)
        private.after_this_backward_pass(ending)
        has_hooks = any(private.number_of(node) in call.scope.hooked for node in graph.next)
        if not (torch.is_grad_enabled() or has_hooks):  # the first is on for `create_graph`
            self._learn(used)
            call.saved.check_unchanged(graph.next)
            if self._run or self._plan_for(graph, used):
                assert self._run
                self._run.start_backward(gradients)
                self._found = None
                return
        if self._run:
            self._run.execution = None
        self._found = _walked(graph, gradients)

    def _plan_for(self, graph: AutogradGraph, used: tuple[int, ...]) -> bool:
        run = Run(self._call, graph, ())
        if run.joint.gradients is None:
            return False
        run.forward()
        self._run, self._expected, self._ends = run, used, run.ends(self.sources)
        return True

    def run_link(self, index: int) -> list[torch.Tensor | None]:
        if self._is_spent:  # no output has a gradient
            return [None] * self._link_sizes[index]
        edges, is_last = self._links[index], index == len(self._links) - 1
        if self._found is not None:
            return [self._found.pop(edge, None) for edge in edges]
        assert self._run
        end = max((self._ends.get(edge, 0) for edge in edges), default=0)
        found = self._run.gradients(edges, len(self._run.runnable.instructions) if is_last else end)
        if is_last:
            self._run.end_backward()
        return found

    def end(self) -> None:
        """After a backward pass of the call, let go of everything if no output can have another."""
        if not self._has_started:
            self._learn(())
        if all(self._graph.leads_to(root, self._call.freed) for root in self._graph.roots):
            self._is_spent, self._link_sizes = True, list(map(len, self._links))
            self._call.passes.discard(self)
            del self._call, self._graph, self.sources, self._links, self._ends, self._run


def _end(call: Call, freed: set[int]) -> None:
    call.freed |= freed
    for each in list(call.passes):
        each.end()
    for tidy in call.after_backward:
        tidy()


def _freed() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, which the first pass has freed. Pass "
        "retain_graph=True to that one."
    )


def _walked(graph: AutogradGraph, given: Gradients) -> dict[Edge, torch.Tensor | None]:
    """Call the graph's own nodes, and the hooks of its outputs. The nodes recompute as they go."""
    creates_graph = torch.is_grad_enabled()

    def call(node: Any, gradients: Gradients) -> Gradients:
        is_hooked = private.number_of(node) in graph.scope.hooked
        for hook in private.prehooks_of(node) if is_hooked else ():
            gradients = hook(tuple(gradients)) or gradients
        return call_node(node, gradients)

    def walk() -> Gradients:
        with torch.set_grad_enabled(creates_graph):
            return graph.backpropagate(given, call)

    return dict(zip(graph.boundary, in_a_backward_pass(walk), strict=True))


class _Head(torch.autograd.Function):
    """Gives the outputs their history, and takes their gradients."""

    @staticmethod
    def forward(
        ctx: Any, run: BackwardPass, outputs: list[torch.Tensor], token: torch.Tensor
    ) -> Any:
        ctx.run, ctx.token, ctx.recorded_edge = run, token.detach(), run.recorded_edge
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
