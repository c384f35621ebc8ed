"""Analyzes a step for splitting: each tensor's sizes for any input, and how each op can be cut."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from memsaver.core.graph import Node
from memsaver.machine.labels import Labels, Rule, Shifted
from memsaver.machine.signatures import Signature
from memsaver.machine.splittable import Splittable
from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shape
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.splitting.arithmetic import Arithmetic
from memsaver.tf.splitting.operands import NoRule, Operands
from memsaver.tf.splitting.operators import formulas_of, triangles_of
from memsaver.tf.splitting.signatures import SIGNATURES
from memsaver.tf.splitting.sizes import Dims, Measured, Sizes

# The dtypes that TensorFlow has the kernels to slice, store and combine.
_PLAIN_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
}


@dataclass(frozen=True)
class SplitAnalysis:
    """The `Splittable` that the search reads, and what else it takes to build the loops.

    It refers to nodes and values by their numbers in the step, so it also holds for a copy of the
    graph.
    """

    splittable: Splittable
    sizes: Sizes
    dims: list[Dims]  # each value's sizes; `splittable` has their nominal sizes (see `sizes.py`)
    planned_shapes: list[Shape]  # by value
    values: dict[int, np.ndarray]  # the contents of small integer tensors, by value
    # Nodes such as `Shape` that a split replaces by computed sizes, so that they wait for no loop.
    shape_readers: list[int]
    checked_at: list[int]  # the node that needs each of `sizes.checks`
    unbroadcasts: set[int]  # nodes that sum a gradient over the axes that the run has broadcast
    hints: dict[int, set[int]]  # for each node, the nodes that it waits for only to save memory


def analyze_splits(extracted: Extracted, opened_from: Extracted | None = None) -> SplitAnalysis:
    """Work out each tensor's sizes and each op's rule for splitting.

    If `extracted` is a draft in which fused softmaxes were expanded into several ops, `opened_from`
    is the user's own step.
    """
    analysis = _Reader(extracted).run()
    if opened_from is None:
        return analysis
    node_of = {edit.origin_of(op): node for node, op in enumerate(opened_from.ops)}
    origins = [node_of[edit.origin_of(op)] for op in extracted.ops]
    return replace(analysis, splittable=replace(analysis.splittable, origins=origins))


def _hints_of(extracted: Extracted) -> dict[tf.Operation, set[tf.Operation]]:
    """Return, for each op, the control inputs that gradient code added only to save memory.

    A split may drop these. The ops of a custom gradient, such as `silu`'s, can be recognized only
    by the gradient ops that they wait for.
    """
    pure_gradients = {
        op
        for op, node in zip(extracted.ops, extracted.step.graph.nodes, strict=True)
        if node.backward and rules.reason_for_type(op.type) is None and not op.control_inputs
    }
    return {
        op: {
            before
            for before in controls
            if before.type in SIGNATURES and (before in pure_gradients or makes_gradient(op))
        }
        for op in extracted.ops
        if (controls := op.control_inputs)
        and (op.type == "Const" or rules.reason_for_type(op.type) is None)
    }


class _Reader:
    def __init__(self, extracted: Extracted) -> None:
        self.extracted, self.graph = extracted, extracted.step.graph
        self.shapes, self.sizes = extracted.shapes, Sizes()
        self.arithmetic = Arithmetic(self.sizes, self.shapes)
        self.value_of = {id(tensor): value for value, tensor in enumerate(extracted.tensors)}
        self.dims: list[Dims | None] = [None] * len(extracted.tensors)
        self.values: dict[int, np.ndarray] = {}
        self.rules: dict[int, Rule] = {}
        self.shape_readers: dict[int, list[int]] = {}  # the values that each such node reads
        self.checked_at: list[int] = []
        self.unbroadcasts: set[int] = set()
        self.data_dependent = set(self.shapes.estimated)
        self.hints = _hints_of(extracted)

    def run(self) -> SplitAnalysis:
        for index, op in enumerate(self.extracted.ops):
            self._visit(index, op)
            self.checked_at += [index] * (len(self.sizes.checks) - len(self.checked_at))
        dims = [self._resolved(each) or () for each in self.dims]
        shapes = [tuple(map(self.sizes.nominal, each)) for each in dims]
        values = {value: self._resolved_array(array) for value, array in self.values.items()}
        self._narrow_rules(dims, shapes)
        nodes = tuple(self._node(index, dims, shapes) for index in self.graph.plain)
        splittable = Splittable(
            replace(self.graph, nodes=nodes),
            self.rules,
            shapes,
            [tensor.dtype.size if _is_plain(tensor) else 0 for tensor in self.extracted.tensors],
            self.extracted.target,
            {p: self.sizes.planned(p) for p in self.sizes.unknown if self.sizes.nominal(p) == p},
            comparisons=self._comparisons(),
            formulas=(formulas := formulas_of(self.extracted, self.rules)),
            triangles=triangles_of(self.extracted.ops, nodes, values) if formulas else frozenset(),
        )
        planned = list(map(self.shapes.of, self.extracted.tensors))
        readers = list(self.shape_readers)
        node_of = {op: index for index, op in enumerate(self.extracted.ops)}
        hints = {  # control edges from other devices are kept
            node_of[op]: here
            for op, each in self.hints.items()
            if (here := {node_of[before] for before in each if before in node_of})
        }
        return SplitAnalysis(
            splittable,
            self.sizes,
            dims,
            planned,
            values,
            readers,
            self.checked_at,
            self.unbroadcasts,
            hints,
        )

    def _comparisons(self) -> dict[int, list[tuple[int, int]]]:
        ops, nodes = self.extracted.ops, self.graph.nodes
        return {
            index: [(nodes[index].inputs[0], nodes[index].inputs[1])]
            for index in self.rules
            if ops[index].type in ("Equal", "NotEqual") and ops[index].inputs[0].dtype.is_floating
        }

    def _resolved(self, dims: Dims | None) -> Dims | None:
        return tuple(map(self.sizes.resolved, dims)) if dims and self.sizes.checks else dims

    def _resolved_array(self, sizes: np.ndarray) -> np.ndarray:
        if not self.sizes.checks:
            return sizes
        return np.array(np.frompyfunc(self.sizes.resolved, 1, 1)(sizes), object)

    def _narrow_rules(self, dims: list[Dims], nominal: list[Dims]) -> None:
        """Remove the cuts that the nominal sizes allow but the real sizes do not.

        An op loses its rule if an output is broadcast at the planned sizes.
        """
        planned = self.sizes.planned
        for index in list(self.rules) if dims != nominal else ():
            outputs = self.graph.nodes[index].outputs
            if any([*map(planned, dims[v])] != [*map(planned, nominal[v])] for v in outputs):
                del self.rules[index]  # an output is broadcast at the planned sizes

    def _visit(self, index: int, op: tf.Operation) -> None:
        node = self.graph.nodes[index]
        inputs = [self.value_of.get(id(tensor)) for tensor in op.inputs]
        dims = [None if value is None else self._resolved(self.dims[value]) for value in inputs]
        values = [None if value is None else self.values.get(value) for value in inputs]
        values = [value if value is None else self._resolved_array(value) for value in values]
        stretched = self.arithmetic.stretched.get(id(op.inputs[1]), {}) if op.type == "Sum" else {}
        if stretched:
            self.unbroadcasts.add(index)
        try:
            if op.type not in SIGNATURES or None in inputs or len(inputs) != len(node.inputs):
                raise NoRule
            signature = SIGNATURES[op.type](Operands(op, dims, values, self.sizes, stretched))
            signature = self._without_late_starts(signature)
            rule, made = self._solved(op, signature, dims)
            is_free = not node.kept_because and index >= self.graph.fixed_count
            if is_free and any(made) | any(dims) and all(map(_is_plain, (*op.inputs, *op.outputs))):
                self.rules[index] = rule
        except NoRule:
            made = [self._own_dims(value, dims) for value in node.outputs]
        for value, own in zip(node.outputs, made, strict=True):
            self.dims[value] = own

        found: Sequence[np.ndarray | None] = ()
        if kernels.reads_only_shapes(op) and None not in dims:
            read = {"Size": math.prod, "Rank": len}.get(op.type, tuple)
            found = [np.array(read(each), object) for each in dims]  # type: ignore[operator, arg-type]
            read_values = [value for value in inputs if value is not None]
            if any(self.graph.producer[value] in self.rules for value in read_values):
                self.shape_readers[index] = read_values
        elif self._carries_sizes(op) and all(value is not None for value in values):
            found = self.arithmetic.outputs(op, [value for value in values if value is not None])
        self.values.update(
            (v, a) for v, a in zip(node.outputs, found, strict=False) if a is not None
        )

    def _without_late_starts(self, signature: Signature) -> Signature:
        """Keep an axis whole if a range of it starts at a size that is no input's.

        Each loop of a region needs that size, and one of them might have to run before it is known.
        """
        late = [
            label.of
            for label in signature.sizes
            if isinstance(label, Shifted)
            if any(
                self.graph.nodes[self.graph.producer[v]].inputs
                for v in self.sizes.sources(label.start)
            )
        ]
        return replace(signature, uncut=[*signature.uncut, *late]) if late else signature

    def _carries_sizes(self, op: tf.Operation) -> bool:
        return all(
            t.dtype in {tf.int32, tf.int64} and self.shapes.elements(t) <= SHAPE_ELEMENTS
            for t in op.outputs
        ) and (op.type == "Const" or rules.reason_to_keep(op) is None)

    def _own_dims(self, value: int, inputs: list[Dims | None]) -> Dims | None:
        """Return the sizes of an output of an op that has no rule, or `None` if they are unusable.

        Each axis without a static size becomes a new unknown size, which the run measures.
        """
        tensor = self.extracted.tensors[value]
        if tensor.shape.is_fully_defined():
            return tuple(tensor.shape.as_list())
        if tensor.op.type == "BroadcastGradientArgs":  # lists of axes, which nothing cuts
            return None
        planned = self.shapes.of(tensor)
        # XLA pads an axis whose size depends on the data, so its real size is not known when the
        # chunks are compiled.
        pairs = zip(inputs, tensor.op.inputs, strict=True)
        is_padded = self.extracted.target.compiled and (
            tensor.op in self.data_dependent or any(d is None and _is_plain(t) for d, t in pairs)
        )
        if tensor.shape.rank != len(planned) or is_padded or not _is_plain(tensor):
            return None
        return tuple(
            self.sizes.new(Measured(value, axis), planned[axis]) if size is None else size
            for axis, size in enumerate(tensor.shape.as_list())
        )

    def _solved(
        self, op: tf.Operation, signature: Signature, dims: list[Dims | None]
    ) -> tuple[Rule, list[Dims | None]]:
        """Return the op's rule and its outputs' sizes.

        Raise `NoRule` unless all axes with the same label have one size, or can be broadcast to it.
        """
        inputs = [*signature.inputs, *[()] * (len(dims) - len(signature.inputs))]
        sizes = dict(signature.sizes)
        for labels, own in zip(inputs, dims, strict=True):
            if labels and (own is None or len(own) != len(labels)):
                raise NoRule
            for label, size in zip(labels, own or (), strict=False):
                if label is None:
                    continue
                if label in signature.broadcasts:
                    if (both := self.sizes.broadcast(sizes.get(label, 1), size)) is None:
                        raise NoRule
                    sizes[label] = signature.sizes.get(label, both)
                elif sizes.get(label, 1) == 1:
                    sizes[label] = size
                elif size != 1 and not self.sizes.equate(size, sizes[label]):
                    raise NoRule
        made = [
            (dims[slot] or ()) if signature.hands_on else self._output_dims(tensor, labels, sizes)
            for slot, (tensor, labels) in enumerate(zip(op.outputs, signature.outputs, strict=True))
        ]
        if signature.reshapes and not self.sizes.equate(
            math.prod(dims[0] or ()), math.prod(made[0])
        ):
            raise NoRule
        return signature.rule([own or () for own in dims], made), list(made)

    def _output_dims(self, tensor: tf.Tensor, labels: Labels, sizes: dict[Hashable, int]) -> Dims:
        """Return an output's sizes, from the labels of its axes.

        Raise `NoRule` if they disagree with TensorFlow's own shape inference, either statically or
        at the planned sizes.
        """
        if tensor.shape.rank not in (None, len(labels)):
            raise NoRule
        found = []
        for label, static in zip(labels, tensor.shape.with_rank(len(labels)), strict=True):
            size = sizes.get(label, static)
            if size is None or size < 0 or not (static is None or self.sizes.equate(size, static)):
                raise NoRule
            found.append(size)
        planned, expected = tuple(map(self.sizes.planned, found)), self.shapes.of(tensor)
        if tensor.op.type == "Sum":  # see `Arithmetic._broadcast_axes`
            planned, expected = (math.prod(planned),), (math.prod(expected),)
        if planned != expected:
            raise NoRule
        return tuple(found)

    def _node(self, index: int, dims: list[Dims], nominal: list[Dims]) -> Node:
        """Return the node as the search for splits should see it.

        It loses the ordering edges that a split drops, and gains edges from the producers of the
        tensors that its unknown sizes are read from.
        """
        node, ops = self.graph.nodes[index], self.extracted.ops
        op, after = ops[index], set(node.after)
        if after:
            controls = set(op.control_inputs)
            dropped = set(self.hints.get(op, ()))
            # It was ordered for oneDNN's sake, and the loop body orders it again.
            if op.type == "BiasAddGrad":
                dropped.update(r for r in op.inputs[0].consumers() if r not in controls)
            if index in self.shape_readers:
                dropped.update(t.op for t in op.inputs if t.op not in controls)
            after = {before for before in after if ops[before] not in dropped}
        sized = self.shape_readers.get(index, ())
        if index in self.rules:
            sized = [*node.inputs, *node.outputs]
        if self.sizes.unknown:
            sizes = {size for value in sized for size in (*dims[value], *nominal[value])}
            checks = zip(self.sizes.checks, self.checked_at, strict=True)
            sizes.update(size for pair, at in checks if at == index for size in pair)
            after.update(self.graph.producer[v] for n in sizes for v in self.sizes.sources(n))
        inputs = () if index in self.shape_readers else node.inputs
        if (inputs, after) == (node.inputs, set(node.after)):
            return node
        return replace(node, inputs=inputs, after=tuple(sorted(after - {index})))


def _is_plain(tensor: tf.Tensor) -> bool:
    return tensor.dtype.name in _PLAIN_DTYPES
