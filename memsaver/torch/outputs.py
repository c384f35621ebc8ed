"""Chooses the outputs of a call whose gradients are planned, and finds what stands in the way."""

import functools
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from memsaver.torch import notes, private
from memsaver.torch.autograd_graph import AutogradGraph, edge_of
from memsaver.torch.buffers import has_storage
from memsaver.torch.deferring import Deferring
from memsaver.torch.saved import Saved


class Outputs:
    """`ignored` has, for each count of candidates, those that an earlier step left unused."""

    def __init__(
        self, result: Any, mode: Deferring, first_number: int, ignored: Mapping[int, frozenset[int]]
    ) -> None:
        self._mode, self._first_number = mode, first_number
        returned = self._with_history(private.flatten(result)[0])
        bases = {id(private.base_of(tensor)) for tensor in returned}
        alive = [ref() for ref in mode.results if id(ref()) not in bases or _is_held(ref)]
        own = set(map(id, returned))
        # What the user holds in another way, as in an attribute or in an object of their own.
        stored = [tensor for tensor in self._with_history(alive) if id(tensor) not in own]
        candidates = returned or stored
        self.graph = AutogradGraph(map(edge_of, candidates), first_number)
        pairs = [(at, t) for at, t in enumerate(candidates) if edge_of(t) not in self.graph.edges]
        unused = ignored.get(len(candidates), frozenset())
        pairs = [(at, tensor) for at, tensor in pairs if at not in unused] or pairs
        self.count, self.indices = len(candidates), [at for at, _ in pairs]
        self.tensors = [tensor for _, tensor in pairs]
        if len(pairs) < len(candidates):
            self.graph = AutogradGraph(map(edge_of, self.tensors), first_number)
        chosen = set(map(id, self.tensors))
        self._others = [tensor for tensor in (*returned, *stored) if id(tensor) not in chosen]

    def _with_history(self, things: Sequence[Any]) -> list[torch.Tensor]:
        tensors = {id(each): each for each in things if isinstance(each, torch.Tensor)}.values()
        return [
            t for t in tensors if t.grad_fn and private.number_of(t.grad_fn) >= self._first_number
        ]

    def drop(self) -> None:
        self.tensors, self._others = [], []

    def sources(self) -> list[Any]:
        """Return a tensor for each edge that leaves the graph, or `None` if none has it now."""
        found = []
        for edge in self.graph.boundary:
            read = self._mode.sources.get(edge)
            is_current = read is not None and edge_of(read) == edge
            found.append(getattr(edge[0], "variable", read if is_current else None))
        return found

    def why_the_engine_is_needed(self, saved: Saved, hooked: Collection[Any]) -> str:
        """Return why the plan cannot take the gradients itself, or "" if it can."""
        graph, mode = self.graph, self._mode
        for tensor in self._others:
            if tensor.numel() > 1 and edge_of(tensor) in graph.edges:
                return notes.escapes(tensor, self._place_of(tensor.grad_fn))
        for node in graph.next:
            if node in hooked or private.has_hooks(node):
                return notes.hook(self._place_of(node))
        if graph.python_nodes and (mode.has_foreign_hooks or self._shares_a_function()):
            return notes.FUNCTION
        if any(source is None for source in self.sources()):
            return notes.LOST_SOURCE
        if mode.writes_under_foreign_hooks:
            return notes.WRITES_TWICE
        is_usual = all(type(t) is torch.Tensor and has_storage(t) for t in self.tensors)
        return (
            ""
            if is_usual and all(v is not None for v, _ in saved.every_value)
            else notes.UNUSUAL_TENSOR
        )

    def _shares_a_function(self) -> bool:
        """Return whether a gradient that comes by another tensor would call a function again."""
        beside = AutogradGraph(map(edge_of, self._others), self._first_number)
        return not beside.next.keys().isdisjoint(self.graph.python_nodes)

    def _place_of(self, node: Any) -> Any:
        return self._mode.places.get(private.number_of(node))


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
