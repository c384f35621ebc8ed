"""Works out the concrete shape of every tensor in a graph, given the shapes of its inputs.

A graph traced with `None` in a shape computes its sizes at run time, so shape inference alone does
not find them. `Shapes` therefore also evaluates the small integer ops that compute sizes, and
follows sizes into `TensorList`s and through loop bodies, branches and called functions.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from memsaver.tf.analysis import contents
from memsaver.tf.analysis.contents import Contents
from memsaver.tf.graph import functions, rules
from memsaver.tf.graph.functions import Function
from memsaver.tf.graph.while_op import COUNTER, Loop, Trips
from memsaver.tf.private import eager, graph_edits, op_facts

Shape = tuple[int, ...]

# Stand-ins for unknown sizes: one for the first axis, and one for other axes and for the length of
# a loop. They serve only to compare tensors with each other.
NOMINAL_BATCH, NOMINAL_LENGTH = 32, 128

SHAPE_ELEMENTS = 64  # a tensor with at most this many elements may describe a shape
_SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
# Ops whose output sizes are estimated well, or are too small to matter. No run has to report them.
_GUESSED_WELL = ("Unique", "BroadcastGradientArgs", "FusedBatchNorm")
_UNSIZED = frozenset({tf.resource, tf.variant})

_Outputs = list[tuple[tf.TensorShape, np.ndarray | None]]


class Shapes:
    """The shapes of the tensors of `ops`, and the values of the small constant ones.

    `ops` must be in topological order. `given` holds shapes for placeholders, and `given_values`
    holds values. `observed` holds the shapes that tensors have had in a run, by name, in the form
    that `guess_for` returns. Only `inside` passes `given_contents` and `caller`. A size that cannot
    be worked out is guessed without an error, and its op is listed in `assumed` or `estimated`.
    """

    def __init__(
        self,
        ops: Iterable[tf.Operation],
        given: Mapping[tf.Operation, Shape] | None = None,
        given_values: Mapping[tf.Operation, np.ndarray] | None = None,
        *,
        given_contents: Mapping[tf.Operation, Contents] | None = None,
        caller: "Shapes | None" = None,
        observed: Mapping[str, Shape] | None = None,
    ) -> None:
        self.assumed: list[tf.Operation] = []  # placeholders whose size is a stand-in
        self.estimated: list[tf.Operation] = []  # ops whose size depends on the data
        self.guessed: list[tf.Tensor] = []  # those of their outputs whose size a run can report
        self.open_loops: list[tf.Operation] = []  # loops with no maximum whose lists grow
        self._observed = observed or {}
        self._given, self._given_values = given or {}, given_values or {}
        self._shapes: dict[int, Shape] = {}
        self._values: dict[int, np.ndarray | None] = {}
        self._contents = {id(op.outputs[0]): held for op, held in (given_contents or {}).items()}
        self._trips: dict[tf.Operation, Trips] = {}
        self._inferred: dict[Hashable, _Outputs] = caller._inferred if caller else {}
        self._functions: dict[Hashable, Shapes] = caller._functions if caller else {}
        self._scratch: tf.Graph = caller._scratch if caller else tf.Graph()
        self._stand_ins: dict[Hashable, tf.Tensor] = caller._stand_ins if caller else {}
        self._ops = list(ops)  # keeps alive the tensors whose ids are the keys above
        for op in self._ops:
            self._visit(op)

    def of(self, tensor: tf.Tensor) -> Shape:
        shape = self._shapes.get(id(tensor))
        return _filled(tensor.shape) if shape is None else shape

    def guess_for(self, tensor: tf.Tensor) -> Shape:
        """Return the shape that is assumed for a tensor in `guessed`.

        For the counter of a loop with no maximum, this is `(iterations,)`.
        """
        if is_loop_counter(tensor):
            return (self.trips(tensor.op).count,)
        return self.of(tensor)

    def nested(self) -> list["Shapes"]:
        """The shapes inside the functions that the ops call, at any depth."""
        return list(self._functions.values())

    def elements(self, tensor: tf.Tensor) -> int:
        return math.prod(self.of(tensor))

    def bytes(self, tensor: tf.Tensor) -> int:
        """The size of a dense tensor; 0 for a handle or a list."""
        dtype = tensor.dtype
        return 0 if dtype in _UNSIZED else self.elements(tensor) * dtype.size

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """Return a small tensor's value if shapes and constants alone decide it, or else `None`."""
        pending = [tensor]
        while pending:
            top = pending[-1]
            if id(top) not in self._values:
                missing = self._missing_inputs(top.op)
                if missing:
                    pending += missing
                    continue
                self._evaluate(top.op)
            pending.pop()
        return self._values[id(tensor)]

    def contents(self, tensor: tf.Tensor) -> Contents:
        """What a list or an optional holds."""
        return self._contents.get(id(tensor), contents.NOTHING)

    def inside(self, op: tf.Operation, function: Function) -> "Shapes":
        """Return the shapes in a function that `op` calls; for a loop, in its first iteration.

        The result is cached, so callers with equal arguments share it.
        """
        arguments = op.inputs[1:] if op.type in rules.CONDITIONALS else op.inputs
        changing = Loop(op).changing if op.type in rules.LOOPS else ()
        given, values, held = {}, {}, {}
        for index, (inner, outer) in enumerate(zip(function.inputs, arguments, strict=True)):
            shape = self.of(outer)
            if inner.shape.is_compatible_with(shape):
                given[inner.op] = shape
            if outer.dtype == tf.variant:
                held[inner.op] = self.contents(outer)
            is_fixed = outer.dtype.is_integer and index not in changing
            if is_fixed and (value := self.value(outer)) is not None:
                values[inner.op] = value
        frozen = tuple((op, value.tobytes()) for op, value in values.items())
        key = (function, tuple(given.items()), tuple(held.items()), frozen)
        if key not in self._functions:
            ops = [*(tensor.op for tensor in function.inputs), *function.ops]
            self._functions[key] = Shapes(ops, given, values, given_contents=held, caller=self)
        return self._functions[key]

    def trips(self, loop: tf.Operation) -> Trips:
        """Return how many iterations a loop runs, or is assumed to run if the data decides that."""
        if loop not in self._trips:
            parts = Loop(loop)
            cond, body = (self.inside(loop, f).value for f in (parts.cond, parts.body))
            (seen,) = self._observed.get(loop.outputs[COUNTER].name, (NOMINAL_LENGTH,))
            self._trips[loop] = parts.trips(self.value, cond, body, max(seen, 1))
        return self._trips[loop]

    def _visit(self, op: tf.Operation) -> None:
        outputs, is_loop = op.outputs, op.type in rules.LOOPS
        if (
            len(outputs) == 1
            and not (is_loop or op in self._given)
            and self._note_if_static(outputs[0])
        ):
            return
        self._visit_shapes(op)
        if is_loop:
            self._visit_loop(op)
        elif any(t.dtype == tf.variant and id(t) not in self._contents for t in outputs):
            found: Sequence[Contents] = [contents.after(op, self)] * len(outputs)
            if returned := self._returned(op):
                options = ([inner.contents(t) for t in tensors] for inner, tensors in returned)
                found = [max(each, key=contents.weight) for each in zip(*options, strict=True)]
            elif op.type == "TensorListPopBack":
                found = [found[0], self.contents(op.inputs[0]).nested or contents.NOTHING]
            elif op.type == "IdentityN":
                found = [self.contents(tensor) for tensor in op.inputs]
            self._contents.update(zip(map(id, outputs), found, strict=True))

    def _note_if_static(self, tensor: tf.Tensor) -> bool:
        """Note the shape of a tensor that is no list and has only known sizes, as most have."""
        shape = tensor.shape
        if shape.rank is None or None in (sizes := shape.as_list()) or tensor.dtype == tf.variant:
            return False
        self._shapes[id(tensor)] = tuple(sizes)
        return True

    def _returned(self, op: tf.Operation) -> list[tuple["Shapes", Sequence[tf.Tensor]]]:
        """Return the shapes and the outputs of each function that a call or a conditional runs."""
        return [(self.inside(op, f), f.outputs) for f in functions.functions_of(op)]

    def _visit_loop(self, op: tf.Operation) -> None:
        loop, trips = Loop(op), self.trips(op)
        if not trips.is_known:
            self.estimated.append(op)
        body, grows = self.inside(op, loop.body), False
        for index, (first, last) in enumerate(zip(op.inputs, op.outputs, strict=True)):
            is_constant = index not in loop.changing and first.dtype.is_integer
            self._values[id(last)] = self.value(first) if is_constant else None
            if first.dtype == tf.variant:
                second = body.contents(loop.body.outputs[index])
                self._contents[id(last)] = self.contents(first).repeated(second, trips.count)
                grows |= second.count > self.contents(first).count
        if loop.counts_steps:
            self._values[id(op.outputs[0])] = np.array(trips.count, np.int32)
            if grows and not trips.has_maximum:
                self.open_loops.append(op)
                self.guessed.append(op.outputs[COUNTER])

    def _visit_shapes(self, op: tf.Operation) -> None:
        outputs = op.outputs
        static = [tensor.shape for tensor in outputs]
        if op in self._given:
            static = [tf.TensorShape(self._given[op])]
        elif not all(
            s.is_fully_defined() or t.dtype in _UNSIZED
            for s, t in zip(static, outputs, strict=True)
        ):
            if op.type in rules.INPUTS and not op.inputs:
                self.assumed.append(op)
            else:
                static = self._infer(op, static)
        for tensor, shape in zip(outputs, static, strict=True):
            self._shapes[id(tensor)] = _filled(shape)

    def _infer(self, op: tf.Operation, static: list[tf.TensorShape]) -> list[tf.TensorShape]:
        if op.type in rules.LOOPS:
            found = [tf.TensorShape(self.of(tensor)) for tensor in op.inputs]
        elif returned := self._returned(op):
            options = ([inner.of(t) for t in tensors] for inner, tensors in returned)
            found = [tf.TensorShape(max(o, key=math.prod)) for o in zip(*options, strict=True)]
        elif (taken := contents.shape_taken(op, self)) is not None:
            found = [*static[:-1], tf.TensorShape(taken)]
        elif op_facts.op_definition(op.type) is None or op.type in rules.V1_CONTROL_FLOW:
            found = static
        elif op.type == "BroadcastGradientArgs" and self.value(op.outputs[0]) is not None:
            found = [tf.TensorShape(np.asarray(self._values[id(t)]).shape) for t in op.outputs]
        else:
            found = [shape for shape, _ in self._run_shape_function(op)]
        found = [
            s.merge_with(f) if s.is_compatible_with(f) else s
            for s, f in zip(static, found, strict=True)
        ]
        unknown = [
            i
            for i, t in enumerate(op.outputs)
            if not found[i].is_fully_defined() and t.dtype not in _UNSIZED
        ]
        if unknown:
            self.estimated.append(op)
        for index in unknown:
            tensor, partial = op.outputs[index], found[index]
            if partial.rank is not None and not op.type.startswith(_GUESSED_WELL):
                self.guessed.append(tensor)
            seen = self._observed.get(tensor.name)
            if seen is not None and len(seen) == partial.rank:
                pairs = zip(partial, seen, strict=True)
                found[index] = tf.TensorShape(
                    [max(new, 1) if old is None else old for old, new in pairs]
                )
            else:
                found[index] = self._estimate(op, partial)
        return found

    def _estimate(self, op: tf.Operation, partial: tf.TensorShape) -> tf.TensorShape:
        """Guess the shape of an output that depends on the data.

        Use the shape of the largest compatible input. If there is none, fill in the unknown sizes
        so that the output has about as many elements as the largest input.
        """
        if op.type.startswith("FusedBatchNorm") and partial.rank is None:
            return partial  # reserve space, which only cuDNN's fused activations fill
        inputs = sorted((self.of(tensor) for tensor in op.inputs), key=math.prod, reverse=True)
        for shape in inputs:
            if partial.is_compatible_with(shape):
                return tf.TensorShape(shape)
        if not inputs or partial.rank is None or math.prod(inputs[0]) <= SHAPE_ELEMENTS:
            return partial
        dims = partial.as_list()
        known = math.prod(dim for dim in dims if dim) if op.type != "Where" else 1
        dims[dims.index(None)] = max(math.prod(inputs[0]) // known, 1)
        return tf.TensorShape([1 if dim is None else dim for dim in dims])

    def _run_shape_function(self, op: tf.Operation) -> _Outputs:
        values = [self.value(t) if t.dtype.is_integer else None for t in op.inputs]
        key = ("shape", *self._signature(op, values))
        if key not in self._inferred:
            node_def = op.node_def
            node_def.name = self._scratch.unique_name(op.type)
            node_def.ClearField("input")
            for name in [name for name in node_def.attr if name.startswith("_")]:
                del node_def.attr[name]
            with self._scratch.as_default():
                inputs = [self._stand_in(t, v) for t, v in zip(op.inputs, values, strict=True)]
            try:
                outputs = graph_edits.create_op(
                    self._scratch, node_def, inputs, stack_of=op
                ).outputs
            except (ValueError, TypeError):  # the op rejects a stand-in size
                outputs = op.outputs
            self._inferred[key] = [(tensor.shape, None) for tensor in outputs]
        return self._inferred[key]

    def _stand_in(self, tensor: tf.Tensor, value: np.ndarray | None) -> tf.Tensor:
        dtype, shape = tensor.dtype.base_dtype, self.of(tensor)
        key = (dtype, self._described(tensor), None if value is None else value.tobytes())
        if key not in self._stand_ins:
            is_known = value is not None
            made = tf.constant(value, dtype) if is_known else tf.compat.v1.placeholder(dtype, shape)
            if dtype == tf.resource:
                graph_edits.copy_handle_data(tensor, made)
            self._stand_ins[key] = made
        return self._stand_ins[key]

    def _described(self, tensor: tf.Tensor) -> Hashable:
        """Return a tensor's shape or, for a resource handle, the shape of its variable.

        The shape function of an embedding lookup needs the variable's shape.
        """
        return op_facts.behind_handle(tensor) if tensor.dtype == tf.resource else self.of(tensor)

    def _signature(self, op: tf.Operation, values: list[np.ndarray | None]) -> tuple:
        """Return a cache key for the op's outputs, so that repeated layers share one result."""
        inputs = tuple(
            (self._described(tensor), None if value is None else value.tobytes())
            for tensor, value in zip(op.inputs, values, strict=True)
        )
        return op.type, attributes(op), inputs

    def _is_foldable(self, op: tf.Operation) -> bool:
        visited = [t for t in (*op.inputs, *op.outputs) if id(t) in self._shapes]
        return rules.reason_to_keep(op, "CPU:0") is None and all(
            self.elements(t) <= SHAPE_ELEMENTS and t.dtype != tf.string for t in visited
        )

    def _missing_inputs(self, op: tf.Operation) -> list[tf.Tensor]:
        if op.type in _SHAPE_READERS or not self._is_foldable(op):
            return []
        return [tensor for tensor in op.inputs if id(tensor) not in self._values]

    def _evaluate(self, op: tf.Operation) -> None:
        found: list[np.ndarray | None] = [None] * len(op.outputs)
        if op in self._given_values:
            found = [np.asarray(self._given_values[op])]
        elif op.type == "Const":
            if self.elements(op.outputs[0]) <= SHAPE_ELEMENTS and op.outputs[0].dtype != tf.variant:
                found = [tf.make_ndarray(op.node_def.attr["value"].tensor)]
        elif op.type == "TensorListLength":
            length = self.contents(op.inputs[0]).length
            found = [None if length is None else np.array(length, np.int32)]
        elif op.type in _SHAPE_READERS:
            read = {"Size": math.prod, "Rank": len}.get(op.type, tuple)
            dtype = op.outputs[0].dtype.as_numpy_dtype
            found = [np.array(read(self.of(tensor))).astype(dtype) for tensor in op.inputs]  # type: ignore[operator]
        elif self._is_foldable(op):
            values = [self._values[id(tensor)] for tensor in op.inputs]
            if all(value is not None for value in values):
                found = [value for _, value in self._fold(op, values)]
        self._values.update(zip(map(id, op.outputs), found, strict=True))

    def _fold(self, op: tf.Operation, values: list[np.ndarray | None]) -> _Outputs:
        key = ("value", *self._signature(op, values))
        if key not in self._inferred:
            with eager.eager_mode(), tf.device("CPU:0"):
                inputs = [tf.constant(v, t.dtype) for t, v in zip(op.inputs, values, strict=True)]
                try:
                    outputs = eager.run_eagerly(op, inputs)
                    self._inferred[key] = [(t.shape, np.array(t)) for t in outputs]
                except tf.errors.OpError:  # the op rejects a stand-in size
                    self._inferred[key] = [(t.shape, None) for t in op.outputs]
        return self._inferred[key]


def is_loop_counter(tensor: tf.Tensor) -> bool:
    return tensor.op.type in rules.LOOPS and tensor.value_index == COUNTER


def attributes(op: tf.Operation) -> tuple[tuple[str, bytes], ...]:
    """The attributes that decide what an op computes, in a form that can be hashed."""
    attrs = op.node_def.attr
    return tuple(
        (name, attrs[name].SerializeToString(deterministic=True))
        for name in sorted(attrs)
        if not name.startswith("_")
    )


def _filled(shape: tf.TensorShape) -> Shape:
    if shape.rank is None:
        return ()
    return tuple(
        dim if dim is not None else NOMINAL_LENGTH if axis else NOMINAL_BATCH
        for axis, dim in enumerate(shape.as_list())
    )
