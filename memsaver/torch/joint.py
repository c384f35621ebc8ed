"""Records a call's backward pass ahead of time, so that both passes can be planned as one program.

PyTorch's own nodes are called on placeholders. The backward pass of an `autograd.Function` is the
user's Python, and so becomes one op, which calls it when the real gradients are there.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from memsaver.core.graph import Reason
from memsaver.torch import private
from memsaver.torch.autograd_graph import (
    AutogradGraph,
    Edge,
    Gradients,
    call_node,
    conformed,
    in_a_backward_pass,
    zeros_for,
)
from memsaver.torch.deferring import Deferring, NeedsValues
from memsaver.torch.escapes import Escapes
from memsaver.torch.program import NOWHERE, Program, pause
from memsaver.torch.saved import Saved
from memsaver.torch.templates import FIRST, Slot, Template
from memsaver.torch.tensor_types import NO_TENSOR, TensorType

_OF_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
_WORTH_PLANNING = 4  # times the tensors that a function's backward pass is given


@dataclass(frozen=True)
class Joint:
    """A call's forward pass, a pause, and its backward pass."""

    program: Program
    given: list[int]  # the recording's values that are its inputs
    # For each edge of the graph's boundary, its gradient's index among the results, if it has one.
    # `None` if the program only recomputes, while PyTorch's engine takes the gradients.
    gradients: list[int | None] | None

    @functools.cached_property
    def accumulating(self) -> Program:
        return replace(self.program, accumulates=True)


@dataclass(frozen=True)
class PythonNodes:
    """The input through which a program reaches the nodes of the user's functions."""

    graph: AutogradGraph
    saved: Saved
    in_a_plan: Callable[[Callable[[], Gradients]], Gradients]


class Joiner:
    """Makes the `Joint` of one call. `outputs` are the values that its forward pass has to give."""

    def __init__(
        self, deferring: Deferring, saved: Saved, graph: AutogradGraph, outputs: Sequence[int]
    ) -> None:
        self.deferring, self.saved, self.graph, self.outputs = deferring, saved, graph, outputs
        self.recording = deferring.recording
        self.python_nodes = self.recording.new(NO_TENSOR)  # the value of the `PythonNodes`
        self.recording.known[self.python_nodes] = None
        self._fixed: list[int] = []  # the ops that run though no result depends on them
        self._unpacked: set[int] = set()
        self._factor: int | None = None  # the loss's own gradient, if it is applied last

    def key(self) -> Hashable:
        """Equal for calls that have the same `Joint`, unless the user's hooks recompute."""
        recording = self.recording
        known = tuple((value, recording.types[value]) for value in recording.known)
        ops, saved = tuple(op.key for op in recording.ops), tuple(self.saved.every_value)
        nodes = self.graph.signature(), tuple(self.deferring.differentiated)
        return ops, known, saved, tuple(self.outputs), nodes, recording.may_split

    def whole(self, *, runs_foreign_hooks: bool) -> Joint:
        """Return a program that takes the gradients itself, or raise `NeedsValues`."""
        found = self._traced(runs_foreign_hooks, is_modelled_only=False)
        values = [self.recording.handed_out(v, self._factor) for v in found if v is not None]
        numbers = iter(range(len(values)))
        gradients = [None if value is None else next(numbers) for value in found]
        return Joint(*self.recording.program_for(values, self._fixed), gradients)

    def beside_the_engine(self, *, may_trace: bool) -> Joint:
        """Return a program that recomputes for the engine, with the engine's ops as a model."""
        if may_trace:
            with contextlib.suppress(NeedsValues):
                found = [v for v in self._traced(False, is_modelled_only=True) if v is not None]
                return Joint(*self.recording.program_for(found, self._fixed), None)
        self._fixed = []
        self._add_pause([])
        self._fixed += map(self.saved.add_unpacking, reversed(self.saved.groups))
        return Joint(*self.recording.program_for((), self._fixed), None)

    def _add_pause(self, gradients: Sequence[TensorType]) -> Sequence[int]:
        recording = self.recording
        recording.context = {}
        outputs = list(map(recording.handed_out, self.outputs))
        self._fixed.append(len(recording.ops))
        return recording.add_marker(Template(pause), outputs, gradients)

    def _traced(self, runs_foreign_hooks: bool, *, is_modelled_only: bool) -> list[int | None]:
        deferring, buffers = self.deferring, self.deferring.buffers
        types = list(map(_gradient_type, self.graph.roots))
        self._fixed, self._unpacked, count = [], set(), len(self.recording.ops)
        before = set(buffers.deferred)
        incoming, self._factor = self._add_pause(types), None
        if not is_modelled_only and self._may_scale_last(types):
            self._factor, incoming = incoming[0], [self.recording.filled(types[0], 1)]
        given, factor = list(map(buffers.placeholder, incoming, types)), None
        if self._factor is not None and self.graph.python_nodes:
            # A user's function may not be linear in its gradient, so it gets the real one.
            factor, self._factor = buffers.placeholder(self._factor, types[0]), None
        fields: dict[str, Any] = {"backward": True}
        if is_modelled_only:
            fields |= {"is_modelled_only": True, "kept_because": Reason.RESULT}

        def call(node: Any, gradients: Gradients) -> Gradients:
            place = deferring.places.get(private.number_of(node), NOWHERE)
            self.recording.context = {"place": place, **fields}
            if node in self.graph.python_nodes:
                return self._add_python_node(node, gradients, is_modelled_only)
            with self._unpacking() if is_modelled_only else contextlib.nullcontext():
                return call_node(node, gradients)

        def walk() -> list[int | None]:
            with private.without_autocast(), deferring, Escapes(deferring):
                found = self.graph.backpropagate(
                    given, call, factor if factor is None else factor.view(())
                )
            return [None if gradient is None else buffers.value_of(gradient) for gradient in found]

        deferring.is_backward, deferring.defers_all = True, not runs_foreign_hooks
        try:
            return in_a_backward_pass(walk)
        except (NeedsValues, RuntimeError) as error:
            # A node may read a tensor's memory itself. If it has another fault, the engine says so.
            why = (
                str(error) if isinstance(error, NeedsValues) else "a node of it needs real tensors"
            )
        finally:
            deferring.is_backward = deferring.defers_all = False
        self.recording.forget_ops_from(count)
        buffers.forget_all_but(before)
        raise NeedsValues(why)

    def _may_scale_last(self, incoming: Sequence[TensorType]) -> bool:
        """Return whether to start from a gradient of 1, and multiply by the real one at the end.

        The backward pass then need not wait for `backward()`, so one loop can run both passes on a
        chunk. Float16 needs the loss's scale from the start, or small gradients vanish.
        """
        if len(incoming) != 1:
            return False
        loss, types = incoming[0], [kind for kind in self.recording.types if kind is not NO_TENSOR]
        floats = [kind for kind in types if kind.dtype.is_floating_point and kind.shape]
        return (
            loss.elements == 1
            and loss.dtype.is_floating_point
            and all(kind.dtype in _OF_WIDE_RANGE for kind in (loss, *floats))
            and all(kind.device == loss.device for kind in floats)
        )

    @contextlib.contextmanager
    def _unpacking(self) -> Any:
        """Mark that the node that runs inside this reads its saved tensors before its first op."""
        recording, first, self.saved.read = self.recording, len(self.recording.ops), []
        try:
            yield
            groups = {each.group for each in self.saved.read if each.real is None} - self._unpacked
        finally:
            self.saved.read = None
        self._unpacked |= groups
        context, recording.context = recording.context, {"place": recording.context["place"]}
        for group in sorted(groups):
            self.saved.add_unpacking(group)
            recording.move_last_op_to(first)
        recording.context = context
        self._fixed += range(first, first + len(groups))

    def _add_python_node(
        self, node: Any, gradients: Gradients, is_modelled_only: bool
    ) -> Gradients:
        saved, buffers = self.saved, self.deferring.buffers
        with self._unpacking() if is_modelled_only else contextlib.nullcontext():
            read = saved.read = []
            node.saved_tensors  # noqa: B018
        saved.read = None
        with self.deferring.paused():
            lent = tuple(h.value for h in read if h.real is None and h.value is not None)
            present = [gradient for gradient in gradients if gradient is not None]
            inputs = [self.python_nodes, *lent, *map(buffers.value_of, present)]
            types = [_gradient_type(edge) for edge in self.graph.next[node] if edge[0] is not None]
            where = (
                self.graph.python_nodes.index(node),
                lent,
                tuple(g is not None for g in gradients),
                self._makes_large_tensors(node, inputs[1:]),
            )
            template = Template(python_backward, FIRST, *where, *map(Slot, range(1, len(inputs))))
            self._fixed.append(len(self.recording.ops))
            values = self.recording.add_marker(template, inputs, types, kept_because=Reason.PYTHON)
            made = iter(list(map(buffers.placeholder, values, types)))
        return [None if after is None else next(made) for after, _ in self.graph.next[node]]

    def _makes_large_tensors(self, node: Any, given: Sequence[int]) -> bool:
        """Guess from a function's forward pass whether its backward pass is worth planning."""
        given_bytes = sum(self.recording.types[value].bytes for value in given)
        largest_bytes = self.deferring.largest_bytes.get(private.number_of(node), 0)
        return largest_bytes > _WORTH_PLANNING * given_bytes


def _gradient_type(edge: Edge) -> TensorType:
    expected = private.expected_gradients(edge[0])[edge[1]]
    return TensorType.contiguous(expected.shape, expected.dtype, expected.device)


def python_backward(
    nodes: PythonNodes,
    index: int,
    lent: tuple[int, ...],
    are_given: tuple[bool, ...],
    is_planned: bool,
    *tensors: torch.Tensor,
) -> list[torch.Tensor | None]:
    """Run the backward pass of a user's function, on its saved tensors and its gradients."""
    graph, given = nodes.graph, iter(tensors[len(lent) :])
    node = graph.python_nodes[index]
    gradients = [next(given) if is_given else None for is_given in are_given]
    run = functools.partial(call_node, node, gradients)
    with nodes.saved.lending(dict(zip(lent, tensors, strict=False))):
        found = nodes.in_a_plan(run) if is_planned else run()
    results = []
    for edge, gradient in zip(graph.next[node], found, strict=True):
        if edge[0] is not None:
            expected = private.expected_gradients(edge[0])[edge[1]]
            # `None` can go on only to a tensor outside the call that gets no other gradient.
            absent = (
                None
                if gradient is not None or graph.boundary.get(edge) == 1
                else zeros_for(expected)
            )
            results.append(absent if gradient is None else conformed(gradient, expected))
    return results
