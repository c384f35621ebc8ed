"""The autograd nodes that one call has made, and a walk through them like the engine's.

The engine itself will not do. It would call the hooks of the weights, and go on into older nodes.
"""

import bisect
import contextlib
import functools
import heapq
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import torch

from memsaver.torch import private
from memsaver.torch.recurrent import Segment

T = TypeVar("T")
Edge = tuple[Any, int]  # a node, and the index of one of the gradients that it takes
Gradients = Sequence[torch.Tensor | None]


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class Scope:
    """Tells the autograd nodes of one call's recorded ops from all others, by their numbers."""

    def __init__(self) -> None:
        self.first_number = private.next_node_number()
        self.spans: list[range] = []
        self.hooked: set[int] = set()  # the nodes of outputs that got a hook after the call

    @contextlib.contextmanager
    def extended(self) -> Iterator[None]:
        """Count the nodes that are made inside this as the call's."""
        start = private.next_node_number()
        try:
            yield
        finally:
            if span := range(start, private.next_node_number()):
                is_adjacent = self.spans and self.spans[-1].stop == start
                self.spans.append(range(self.spans.pop().start, span.stop) if is_adjacent else span)

    def has(self, node: Any) -> bool:
        if node is None or hasattr(node, "variable"):
            return False
        number = private.number_of(node)
        at = bisect.bisect_right(self.spans, number, key=lambda span: span.start)
        return bool(at) and number in self.spans[at - 1]

    def is_of_the_call_itself(self, node: Any) -> bool:
        """Return false for the node of an op that was recorded on a `Lazy` output."""
        return private.number_of(node) in self.spans[0]

    def recorded(self, edge: Edge) -> Edge | None:
        """Return the edge that an output had when it was recorded, if this is a `Lazy` output's."""
        node, slot = private.edge_behind_ddp(*edge) or edge
        find = getattr(node, "recorded_edge", None)  # see `_Head` in `gradients.py`
        return find(self, slot) if find and not private.has_hooks(node) else None

    def resolved(self, edge: Edge) -> Edge:
        """Return the edge to follow. A hook has to get its tensor's whole gradient, and once."""
        return edge if self.hooked else self.recorded(edge) or edge


class AutogradGraph:
    """The nodes of a scope that lie behind these edges. Leaves are outside."""

    def __init__(self, roots: Iterable[Edge], scope: Scope, within: Self | None = None) -> None:
        """`within` is a graph that holds this one, and whose edges it takes."""
        self.roots, self.scope = list(roots), scope
        self.next: dict[Any, Sequence[Edge]] = {}
        self.boundary: dict[Edge, int] = {}  # the edges that leave it, and how often each does
        pending = [node for node, _ in self.roots]
        for node in pending:
            if node not in self.next:
                self.next[node] = within.next[node] if within else self._edges_of(node)
                for edge in self.next[node]:
                    if scope.has(edge[0]):
                        pending.append(edge[0])
                    elif edge[0] is not None:
                        self.boundary[edge] = self.boundary.get(edge, 0) + 1

    def _edges_of(self, node: Any) -> Sequence[Edge]:
        edges = node.next_functions
        is_early = self.scope.is_of_the_call_itself(node)
        return edges if is_early else list(map(self.scope.resolved, edges))

    def part(self, indices: Sequence[int]) -> "AutogradGraph":
        """Return the graph behind some of the roots."""
        if len(indices) == len(self.roots):
            return self
        return AutogradGraph([self.roots[at] for at in indices], self.scope, self)

    def numbers_with_saved_tensors(self) -> set[int]:
        return {private.number_of(node) for node in self.next if private.saves_tensors(node)}

    def leads_to(self, root: Edge, numbers: Collection[int]) -> bool:
        """Return whether a gradient from this root would pass a node with one of these numbers."""
        pending, seen = [root[0]], {root[0]}
        for node in pending:
            if private.number_of(node) in numbers:
                return True
            new = {after for after, _ in self.next[node] if after in self.next} - seen
            pending += new
            seen |= new
        return False

    @functools.cached_property
    def edges(self) -> set[Edge]:
        """The edges to which a node of the graph passes a gradient."""
        return {edge for edges in self.next.values() for edge in edges}

    @property
    def leaves(self) -> list[torch.Tensor]:
        """The tensors with no history, such as weights, to which the graph passes a gradient."""
        return [node.variable for node, _ in self.boundary if hasattr(node, "variable")]

    @functools.cached_property
    def python_nodes(self) -> list[Any]:
        """The nodes of the user's own `autograd.Function`s."""
        return [node for node in self.next if private.function_of(node) not in (None, Segment)]

    def signature(self) -> Hashable:
        """Equal for graphs of the same nodes, joined in the same way."""
        index = {node: at for at, node in enumerate(self.next)}
        outside = {edge: ~at for at, edge in enumerate(self.boundary)}
        return tuple((index[node], slot) for node, slot in self.roots), *(
            (type(node), *((index.get(edge[0], outside.get(edge)), edge[1]) for edge in edges))
            for node, edges in self.next.items()
        )

    def backpropagate(
        self,
        given: Gradients,
        call: Callable[[Any, Gradients], Gradients],
        factor: torch.Tensor | None = None,
    ) -> list[torch.Tensor | None]:
        """Return the gradient for each edge of `boundary`, from those given for the `roots`.

        `call` runs one node. Of the nodes that are ready the youngest goes first, as in the engine.
        All gradients so far are multiplied by `factor` before the first of the `python_nodes`.
        """
        waiting = Counter(node for edges in self.next.values() for node, _ in edges)
        arrived: dict[Any, dict[int, torch.Tensor]] = {}
        order = {node: (-private.number_of(node), at, node) for at, node in enumerate(self.next)}
        ready = sorted(order[node] for node in self.next if not waiting[node])

        def pass_on(edge: Edge, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                node, slot = edge
                gradient, own = (
                    conformed(gradient, private.expected_gradients(node)[slot]),
                    arrived.setdefault(node, {}),
                )
                own[slot] = own[slot] + gradient if slot in own else gradient

        for root, gradient in zip(self.roots, given, strict=True):
            pass_on(root, gradient)
        while ready:
            node = heapq.heappop(ready)[2]
            if factor is not None and node in self.python_nodes:
                arrived = {
                    n: {at: g * factor for at, g in own.items()} for n, own in arrived.items()
                }
                factor = None
            found: Gradients = [None] * len(self.next[node])
            if own := arrived.pop(node, None):
                found = call(
                    node, [own.get(at) for at in range(len(private.expected_gradients(node)))]
                )
            for edge, gradient in zip(self.next[node], found, strict=True):
                if edge[0] is not None:
                    pass_on(edge, gradient)
                    waiting[edge[0]] -= 1
                    if edge[0] in order and not waiting[edge[0]]:
                        heapq.heappush(ready, order[edge[0]])
            own = gradient = found = None  # type: ignore[assignment]
        return [arrived.get(node, {}).get(slot) for node, slot in self.boundary]


def conformed(gradient: torch.Tensor, expected: Any) -> torch.Tensor:
    """Sum a gradient over the axes that its tensor was broadcast along, and give it that dtype."""
    if list(gradient.shape) != list(expected.shape):
        gradient = gradient.sum_to_size(expected.shape)
    if (gradient.dtype, gradient.device) != (expected.dtype, expected.device):
        gradient = gradient.to(expected.device, expected.dtype)
    return gradient


def call_node(node: Any, gradients: Gradients) -> Gradients:
    """Run one node, and return a gradient or `None` for each of its `next_functions`."""
    if private.function_of(node) is None:
        found = node(*gradients)
        return found if isinstance(found, tuple) else (found,)
    found = node.apply(*_as_the_function_takes_them(node, gradients))
    found = found if isinstance(found, tuple | list) else (found,)
    if len(found) < len(node.needs_input_grad):
        raise RuntimeError(f"function {node.name()} returned an incorrect number of gradients")
    needed = iter(
        [each for each, is_needed in zip(found, node.needs_input_grad, strict=False) if is_needed]
    )
    return [None if after is None else next(needed) for after, _ in node.next_functions]


class _Seen(Exception):
    pass


def _as_the_function_takes_them(node: Any, gradients: Gradients) -> Gradients:
    """Return the gradients with zeros for `None`, unless the function has asked for no zeros.

    That setting cannot be read. So the engine is started on the node, and stopped at its door.
    """
    pairs = list(zip(gradients, private.expected_gradients(node), strict=True))
    if all(given is not None or not private.is_for_a_tensor(kind) for given, kind in pairs):
        return gradients
    at, kind = next((at, kind) for at, (given, kind) in enumerate(pairs) if given is not None)
    takes_none: list[bool] = []

    def look(*taken: Any) -> None:
        takes_none.extend(each is None for each in private.flatten(taken)[0])
        raise _Seen

    vars(node).update(apply=look, apply_boxed=look)
    try:
        with contextlib.suppress(_Seen), private.without_modes():
            edge = torch.autograd.graph.GradientEdge(node, at)
            zero = torch.zeros((), dtype=kind.dtype, device=kind.device).expand(kind.shape)
            torch.autograd.backward([edge], [zero], retain_graph=True)
    finally:
        del node.apply, node.apply_boxed
    return [
        zeros_for(kind) if given is None and not is_none else given
        for (given, kind), is_none in zip(pairs, takes_none, strict=True)
    ]


def zeros_for(expected: Any) -> torch.Tensor | None:
    if not private.is_for_a_tensor(expected):
        return None
    return torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)


def leaves_behind(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors with no history to which a gradient from this one would go."""
    pending, seen = list[Any]([tensor.grad_fn]), {tensor.grad_fn, None}
    for node in filter(None, pending):
        new = {after for after, _ in node.next_functions} - seen
        pending += new
        seen |= new
    return [node.variable for node in pending if hasattr(node, "variable")]


def in_a_backward_pass(work: Callable[[], T]) -> T:
    """Call `work` from a backward pass of its own, on this thread.

    A node asks the running pass which gradients are needed, and `torch.utils.checkpoint` keeps what
    it has recomputed for the length of one.
    """
    found: list[T] = []
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: found.append(work()))
    leaf.backward()
    return found.pop()
