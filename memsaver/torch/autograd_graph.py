"""The autograd nodes that one call has made, and a walk through them like the engine's.

The engine itself will not do. It would call the hooks of the weights, and go on into older nodes.
"""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from memsaver.torch import private
from memsaver.torch.recurrent import Segment

T = TypeVar("T")
Edge = tuple[Any, int]  # a node, and the index of one of the gradients that it takes
Gradients = Sequence[torch.Tensor | None]


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class AutogradGraph:
    """The nodes behind these edges whose number is at least `first_number`. Leaves are outside."""

    def __init__(self, roots: Iterable[Edge], first_number: int) -> None:
        self.roots, self.first_number = list(roots), first_number
        self.next: dict[Any, Sequence[Edge]] = {}
        self.boundary: dict[Edge, int] = {}  # the edges that leave it, and how often each does
        pending = [node for node, _ in self.roots]
        for node in pending:
            if node not in self.next:
                self.next[node] = node.next_functions
                for edge in self.next[node]:
                    if self.is_inside(edge[0]):
                        pending.append(edge[0])
                    elif edge[0] is not None:
                        self.boundary[edge] = self.boundary.get(edge, 0) + 1

    def is_inside(self, node: Any) -> bool:
        return (
            node is not None
            and not hasattr(node, "variable")
            and private.number_of(node) >= self.first_number
        )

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
        self, given: Gradients, call: Callable[[Any, Gradients], Gradients]
    ) -> list[torch.Tensor | None]:
        """Return the gradient for each edge of `boundary`, from those given for the `roots`.

        `call` runs one node. Of the nodes that are ready the youngest goes first, as in the engine.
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
    pairs = zip(gradients, private.expected_gradients(node), strict=True)
    found = node.apply(
        *(zeros_for(expected) if given is None else given for given, expected in pairs)
    )
    found = found if isinstance(found, tuple | list) else (found,)
    if len(found) < len(node.needs_input_grad):
        raise RuntimeError(f"function {node.name()} returned an incorrect number of gradients")
    needed = iter(
        [each for each, is_needed in zip(found, node.needs_input_grad, strict=False) if is_needed]
    )
    return [None if after is None else next(needed) for after, _ in node.next_functions]


def zeros_for(expected: Any) -> torch.Tensor | None:
    try:
        return torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)
    except RuntimeError:  # the output was no tensor, and so has no dtype
        return None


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
