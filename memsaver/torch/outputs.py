"""Finds the tensors that the user holds of a call, and what hinders planning their gradients."""

import functools
import sys
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from memsaver.torch import notes, private
from memsaver.torch.autograd_graph import AutogradGraph, Edge, edge_of
from memsaver.torch.buffers import has_storage
from memsaver.torch.lazy import Lazy
from memsaver.torch.runs import Call

_NO_CONTAINERS = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)
_MOST_DEPTH = 4  # of objects in objects: enough for a cache's layers, and short of a whole program


def tensors_in(result: Any) -> list[torch.Tensor]:
    """Return the tensors in a result, also those in an object such as a cache of keys."""
    found: dict[int, Any] = {}
    for _ in range(_MOST_DEPTH):
        new = {id(leaf): leaf for leaf in private.flatten(result)[0] if id(leaf) not in found}
        found |= new
        result = [
            (list(each.values()) if isinstance(each, dict) else (), getattr(each, "__dict__", ()))
            for each in new.values()
            if not isinstance(each, _NO_CONTAINERS)
        ]
    return [each for each in found.values() if isinstance(each, torch.Tensor)]


def stored_beside(returned: Sequence[torch.Tensor], call: Call) -> list[torch.Tensor]:
    """Return what the user holds in another way, as in an attribute or in a list of their own."""
    own = set(map(id, returned))
    bases = {id(private.base_of(tensor)) for tensor in returned} - own
    alive = [ref() for ref in call.mode.results if id(ref()) not in bases or _is_held(ref)]
    return list({id(t): t for t in alive if t is not None and id(t) not in own}.values())


class Outputs:
    """The held tensors whose gradients a plan can take, with the graph behind them.

    A stored tensor counts only if it is a loss of its own, or if nothing is returned.
    """

    def __init__(
        self,
        call: Call,
        returned: Sequence[torch.Tensor],
        stored: Sequence[torch.Tensor],
        sources: Mapping[Edge, torch.Tensor],
    ) -> None:
        self._call = call
        returned, stored = self._with_history(returned), self._with_history(stored)
        extra = [tensor for tensor in stored if not returned or tensor.numel() == 1]
        self.graph = self._graph_of([*returned, *extra])
        self.tensors = [*returned, *(t for t in extra if edge_of(t) not in self.graph.edges)]
        if len(self.tensors) < len(self.graph.roots):
            self.graph = self._graph_of(self.tensors)
        chosen = set(map(id, self.tensors))
        self._others = [tensor for tensor in stored if id(tensor) not in chosen]
        # The outputs from which others were computed.
        self.inner = {at for at, root in enumerate(self.graph.roots) if root in self.graph.edges}
        self.sources = {edge: _source_of(edge, sources) for edge in self.graph.boundary}

    def _with_history(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        scope = self._call.scope
        with scope.extended():  # a view whose base was written gets its node only now
            edges = list(map(edge_of, tensors))
        return [t for t, e in zip(tensors, edges, strict=True) if scope.has(scope.resolved(e)[0])]

    def _graph_of(self, tensors: Iterable[torch.Tensor]) -> AutogradGraph:
        scope = self._call.scope
        return AutogradGraph((scope.resolved(edge_of(tensor)) for tensor in tensors), scope)

    def why_the_engine_is_needed(self) -> str:
        """Return why a plan cannot take the gradients itself, or "" if it can."""
        graph, call, mode = self.graph, self._call, self._call.mode
        for tensor in self._others:
            if tensor.numel() > 1 and edge_of(tensor) in graph.edges:
                return notes.escapes(tensor, self._place_of(tensor.grad_fn))
        for node in graph.next:
            is_new = private.number_of(node) not in call.scope.hooked
            if node in call.escapes.hooked or (is_new and private.has_hooks(node)):
                return notes.hook(self._place_of(node))
        if graph.python_nodes and (mode.has_foreign_hooks or self._shares_a_function()):
            return notes.FUNCTION
        if any(source is None for source in self.sources.values()):
            return notes.LOST_SOURCE
        if self._has_a_hook_that_some_outputs_miss():
            return notes.WEIGHT_HOOK
        if mode.writes_under_foreign_hooks:
            return notes.WRITES_TWICE
        is_usual = all(type(t) in (torch.Tensor, Lazy) and has_storage(t) for t in self.tensors)
        is_usual &= all(value is not None for value, _ in call.saved.every_value)
        return "" if is_usual else notes.UNUSUAL_TENSOR

    def _shares_a_function(self) -> bool:
        """Return whether a gradient that comes by another tensor would call a function again."""
        return not self._graph_of(self._others).next.keys().isdisjoint(self.graph.python_nodes)

    def _has_a_hook_that_some_outputs_miss(self) -> bool:
        """Autograd would call such a hook with `None`, if only those outputs had gradients."""
        hooked = {edge for edge, each in self.sources.items() if private.has_gradient_hooks(each)}
        ends = (at for at in range(len(self.tensors)) if hooked and at not in self.inner)
        return not all(hooked <= self.graph.part([at]).boundary.keys() for at in ends)

    def _place_of(self, node: Any) -> Any:
        return self._call.mode.places.get(private.number_of(node))


def _source_of(edge: Edge, read: Mapping[Edge, torch.Tensor]) -> Any:
    """Return a tensor that has this edge, or `None` if none has it now."""
    tensor = read.get(edge)
    is_current = tensor is not None and edge_of(tensor) == edge
    return getattr(edge[0], "variable", tensor if is_current else None)


def _is_held(base: weakref.ref) -> bool:
    """Return whether a tensor is held by more than its views."""
    return sys.getrefcount(base()) > _references_from_a_view()


@functools.cache
def _references_from_a_view() -> int:
    view = (tensor := torch.empty(1, device="cpu"))[:]
    base = weakref.ref(tensor)
    del tensor
    count = sys.getrefcount(base())
    del view
    return count
