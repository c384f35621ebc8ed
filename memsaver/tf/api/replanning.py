"""Keeps the plans of one trace, and picks the one that suits each call.

The user's Python runs only when plain TensorFlow would run it. So when a step needs another plan,
for larger sizes or after exceeding its budget, that plan is made on a copy of the unplanned graph.
"""

import dataclasses
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver.planning.request import Request
from memsaver.planning.sizes import TOLERATED_GROWTH, InputSizes, covers, is_within, with_room
from memsaver.search.choose import Mode
from memsaver.tf.analysis import size_values
from memsaver.tf.analysis.chosen import chosen_ops
from memsaver.tf.analysis.shapes import Shape, Shapes
from memsaver.tf.api.arguments import Call
from memsaver.tf.api.supervisor import SupervisedPlan
from memsaver.tf.graph import drafts
from memsaver.tf.graph.joint import Joint, finished_joint
from memsaver.tf.graph.state import state_of
from memsaver.tf.passes.streams import Streams, number_streams
from memsaver.tf.private import stand_ins
from memsaver.tf.private.op_facts import FuncGraph

# A forecast works out tensor sizes from the values of small arguments and variables. A step may get
# new values at every call, so after this many only clearly larger values get one. Under XLA, which
# compiles for each value, there is no limit.
_MOST_FORECASTS = 32
# A forecast size that outgrew its plan is multiplied by this, to keep the number of new plans low.
_ROOM = 1.3


@dataclass(frozen=True)
class Need:
    """The shapes and values that a call needs a plan for, or that a plan was made for."""

    # False if the function is handed out or traced into another, and so may be saved.
    is_eager: bool
    shapes: InputSizes | None
    values: Mapping[str, np.ndarray]  # see `TraceContext` for this and `foreseen`
    foreseen: Mapping[str, Shape]

    @property
    def key(self) -> tuple[Hashable, Hashable]:
        return self.shapes, tuple(value.tobytes() for value in self.values.values())


@dataclass(eq=False)
class Choice:
    """One plan of the trace, what it was made for, and the concrete function that runs it."""

    supervised: SupervisedPlan
    made_for: Need
    function: Any = None  # `None` for the traced function itself, which holds the first plan


class TracePlans:
    """All the plans of one trace, and the unplanned graph from which to make more."""

    def __init__(
        self,
        graph: FuncGraph,
        joint: Joint,
        asked: Request,
        request: Request,
        call: Call,
        *,
        compiled: bool,
    ) -> None:
        """Start with no plans. `joint` is what `pipeline.run_passes` returned for `graph`.

        `asked` holds the options given to the step's own calls of `memsaver.gradients`.
        """
        self.asked, self.compiled = asked, compiled
        self.choices: list[Choice] = []
        self.has_streams = False
        self._streams: dict[Hashable, Streams] = {}  # by how tapes record a call
        self._lock = threading.Lock()
        self._graph = graph
        self._original: FuncGraph | None = None
        self._has_limit, self._has_budget = request.has_limit_in_bytes, request.budget is not None
        # A saved plan is used for all sizes, unless larger ones could break a limit in bytes.
        self._is_fixed = bool(request.saved) and not self._has_limit
        self._has_max_shapes = request.max_shapes is not None
        self._compiled_for: dict[Hashable, Choice] = {}
        self._forecasts: dict[Hashable, Mapping[str, Shape]] = {}
        self._largest_value = 0.0
        self._deciding: list[str] = []
        self._variables: dict[str, tuple[tf.Tensor, tf.DType]] = {}
        self._chosen = None
        if request.mode is Mode.CHOSEN:
            self._chosen = {op.name for op in chosen_ops(request.chosen, graph)}
        shapes = Shapes(joint.ops, call.given_to(graph))
        if size_values.unknown_sizes(shapes):
            self._find_deciding(joint.ops, call)
        inputs = filter(_is_dense_input, graph.inputs)
        self._has_open_inputs = not all(tensor.shape.is_fully_defined() for tensor in inputs)
        has_open_sizes = self._has_open_inputs or bool(shapes.guessed or self._deciding)
        self._may_need_more = has_open_sizes or self._has_budget or self._has_limit

    def keep_original(self, joint: Joint) -> bool:
        """Save an unplanned copy of the graph, if the step may ever need another plan.

        Call this before the first plan is applied. Without XLA it also numbers the seeded ops, so
        that all plans can share their random streams. Returns whether that has edited the graph.
        """
        if self._may_need_more:
            self.has_streams = not self.compiled and number_streams(self._graph)
            spare = _copy_of(self._graph, None if self.has_streams else joint, is_spare=True)
            self._graph = self._original = spare
        return self.has_streams

    def drawing_twin(self, function: Any, inputs: list[tf.Tensor]) -> Any:
        """Return a cached copy of a planned function that draws from the shared random streams.

        Eager calls run this copy, so a new plan continues the random numbers of the old one. The
        function itself keeps its seeded ops, so that it can be saved or called in a graph.
        """
        way, twins = stand_ins.recording(function, inputs), state_of(function.graph).drawing_twins
        with self._lock:
            if way not in twins:
                graph = _copy_of(function.graph)
                self._streams.setdefault(way, Streams()).attach(graph)
                twins[way] = stand_ins.function_like(function, graph)
            self._streams[way].follow_the_seed()
        return twins[way]

    def unplanned(self, request: Request) -> tuple[FuncGraph, Request]:
        """Return a new copy of the unplanned graph, and the request with which to plan it.

        That is `request`, except that any checkpoints that the user chose refer to the copy's ops.
        """
        assert self._original
        graph = _copy_of(self._original)
        if self._chosen is not None:
            chosen = tuple(op for op in graph.get_operations() if op.name in self._chosen)
            request = dataclasses.replace(request, chosen=chosen)
        return graph, request

    def need_of(self, call: Call, is_eager: bool) -> Need:
        values = self._values_of(call) if self._deciding else {}
        need = Need(is_eager, call.shapes, values, {})
        if not values:
            return need
        if need.key not in self._forecasts:
            largest = max(float(np.abs(value).max(initial=0)) for value in values.values())
            is_like_earlier = largest <= TOLERATED_GROWTH * self._largest_value
            if len(self._forecasts) >= _MOST_FORECASTS and is_like_earlier and not self.compiled:
                return need  # skip the forecast; the run itself still reports its sizes
            self._largest_value = max(self._largest_value, largest)
            ops, named = finished_joint(self._graph).ops, self._graph.get_operation_by_name
            known = {named(name): value for name, value in values.items()}
            self._forecasts[need.key] = size_values.foreseen(ops, call.given_to(self._graph), known)
        return dataclasses.replace(need, foreseen=self._forecasts[need.key])

    def suited_to(self, need: Need, revision: int) -> Choice | None:
        """Return an existing plan that can serve the call, or `None` if a new one is needed.

        Plans made before the supervisor's current `revision` are ignored.
        """
        if self._original is None:
            return self.choices[0]
        # Under XLA a call sticks to the plan it had before. Another plan would be compiled again,
        # which would restart XLA's random state.
        if (
            earlier := self._compiled_for.get(need.key)
        ) and earlier.supervised.revision == revision:
            return earlier
        current = [choice for choice in self.choices if choice.supervised.revision == revision]
        if need.shapes is None:  # the latest plan is for the largest sizes
            current.reverse()
        found = next((choice for choice in current if self._serves(choice, need)), None)
        if found and self.compiled and need.shapes is not None:
            self._compiled_for[need.key] = found
        return found

    def with_room(self, need: Need) -> Need | None:
        """Return `need` with a margin added to each forecast shape that outgrew the latest plan.

        The margin lets the shape grow further without another plan. Returns `None` if no shape
        outgrew the plan, or under XLA.
        """
        before = self.choices[-1].supervised.outcome.guessed
        roomy = {
            name: with_room([shape], [before[name]], _ROOM)[0]
            for name, shape in need.foreseen.items()
            if len(before.get(name, ())) == len(shape) and not is_within([shape], [before[name]])
        }
        if self.compiled or not roomy:
            return None
        return dataclasses.replace(need, foreseen={**need.foreseen, **roomy})

    def add(self, new: Choice, first_need: Need) -> None:
        """Add the plan `new`, and drop the plans that are outdated or that `new` can replace.

        Under a limit in bytes, a current plan for other input shapes is kept, since a plan for
        smaller inputs is likely to be faster. `first_need` is the need that `new` was made to meet.
        Under XLA, later calls with that need stay with `new`.
        """

        def stays(old: Choice) -> bool:
            is_smaller = self._has_limit and old.made_for.shapes != new.made_for.shapes
            is_current = old.supervised.revision == new.supervised.revision
            return is_current and (is_smaller or not self._serves(new, old.made_for))

        self.choices = [*filter(stays, self.choices), new]
        if self.compiled and first_need.shapes is not None:
            self._compiled_for[first_need.key] = new

    def _serves(self, choice: Choice, need: Need) -> bool:
        made_for, guessed = choice.made_for, choice.supervised.outcome.guessed
        runs_only_here = not self.compiled and bool(guessed)
        if runs_only_here and made_for.is_eager != need.is_eager:
            return False
        if self._is_fixed:
            return True
        if self.compiled and self._has_budget and need.values and need.key[1] != made_for.key[1]:
            return False  # XLA compiles for each value, so each is checked
        pairs = [(shape, guessed[name]) for name, shape in need.foreseen.items() if name in guessed]
        if need.shapes is not None and not self._has_max_shapes:
            if made_for.shapes is None and self._has_open_inputs:
                return False
            pairs += zip(need.shapes, made_for.shapes or (), strict=False)
        return all(covers(p, real, has_limit_in_bytes=self._has_limit) for real, p in pairs)

    def _find_deciding(self, ops: Sequence[tf.Operation], call: Call) -> None:
        """Find the small arguments and variables whose values determine the size of a tensor."""
        graph = self._graph
        variables = size_values.small_variables(ops)
        self._variables = {op.name: (h, op.outputs[0].dtype) for op, h in variables.items()}
        self._deciding = [*self._variables, *(op.name for op in call.given_to(graph))]
        values = {graph.get_operation_by_name(n): v for n, v in self._values_of(call).items()}
        self._deciding = [op.name for op in size_values.deciding(ops, call.given_to(graph), values)]

    def _values_of(self, call: Call) -> dict[str, np.ndarray]:
        found = {}
        inputs = [tensor for tensor in self._graph.inputs if _is_dense_input(tensor)]
        for index, tensor in enumerate(inputs[: len(call.shapes or ())]):
            is_number = tensor.dtype.is_integer or tensor.dtype.is_floating or tensor.dtype.is_bool
            if index in call.small and is_number and tensor.op.name in self._deciding:
                found[tensor.op.name] = np.array(call.small[index], tensor.dtype.as_numpy_dtype)
        for name, (handle, dtype) in self._variables.items():
            if name in self._deciding:
                with tf.init_scope(), tf.device(handle.device):
                    found[name] = np.array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        return found


def _is_dense_input(tensor: tf.Tensor) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant)


def _copy_of(graph: FuncGraph, joint: Joint | None = None, *, is_spare: bool = False) -> FuncGraph:
    ops = (joint or finished_joint(graph)).ops
    draft = drafts.draft_of(graph, ops, graph.outputs, is_spare=is_spare)
    stand_ins.make_callable_like(draft.graph, graph, draft.copies.__getitem__)
    return draft.graph
