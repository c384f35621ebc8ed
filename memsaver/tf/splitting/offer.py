"""Reading a step for splitting: the size of each tensor for any input, and the rule of each op."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from memsaver.core.graph import Node
from memsaver.machine.splittable import Labels, Rule, Splittable
from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.analysis.shapes import Shape
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.joint import makes_gradient
from memsaver.tf.splitting.signatures import SIGNATURES, NoRule, Operands, Signature
from memsaver.tf.splitting.sizes import Arithmetic, Dims, Sizes, Unknown

_SIZE_ELEMENTS = 64  # of a tensor that may carry sizes


@dataclass(frozen=True)
class Offer:
    """Nodes and values are numbered as in the step, so it holds for a copy of the graph too."""

    splittable: Splittable
    sizes: Sizes
    planned_shapes: list[Shape]  # by value
    values: dict[int, np.ndarray]  # of small integer tensors
    shape_readers: list[int]  # nodes that give way to their values, so as to wait for no loop
    assumed_at: dict[int, int]  # the node that first takes each of `sizes.equal` to hold
    hints: dict[int, set[int]]  # by node, those that it waits for only to save memory


def offer_of(extracted: Extracted, opened_from: Extracted | None = None) -> Offer:
    """`opened_from` is the user's step, if `extracted` is a draft of it with more ops."""
    offer = _Reader(extracted).run()
    if opened_from is None:
        return offer
    node_of = {edit.origin_of(op): node for node, op in enumerate(opened_from.ops)}
    origins = [node_of[edit.origin_of(op)] for op in extracted.ops]
    return replace(offer, splittable=replace(offer.splittable, origins=origins))


def _hints_of(extracted: Extracted) -> dict[tf.Operation, set[tf.Operation]]:
    """The control inputs by which gradients delay each op, only to save memory.

    The ops of a custom gradient, such as `silu`'s, show only by what they wait for.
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
        self.shape_readers: dict[int, list[int]] = {}  # with the values that they read
        self.assumed_at: dict[int, int] = {}
        self.data_dependent = set(self.shapes.estimated)
        self.hints = _hints_of(extracted)

    def run(self) -> Offer:
        for index, op in enumerate(self.extracted.ops):
            self._visit(index, op)
            for unknown in list(self.sizes.equal)[len(self.assumed_at) :]:
                self.assumed_at[unknown] = index
        shapes = [self._resolved(dims) or () for dims in self.dims]
        resolve = np.frompyfunc(self.sizes.resolved, 1, 1)
        values = self.values
        if self.sizes.equal:
            values = {value: np.array(resolve(array), object) for value, array in values.items()}
        nodes = tuple(self._node(index, shapes) for index in self.graph.plain)
        splittable = Splittable(
            replace(self.graph, nodes=nodes),
            self.rules,
            shapes,
            [tensor.dtype.size if _is_plain(tensor) else 0 for tensor in self.extracted.tensors],
            self.extracted.target,
            {prime: unknown.planned for prime, unknown in self.sizes.unknown.items()},
        )
        planned = list(map(self.shapes.of, self.extracted.tensors))
        readers = list(self.shape_readers)
        node_of = {op: index for index, op in enumerate(self.extracted.ops)}
        hints = {  # an order across devices stays
            node_of[op]: here
            for op, each in self.hints.items()
            if (here := {node_of[before] for before in each if before in node_of})
        }
        return Offer(splittable, self.sizes, planned, values, readers, self.assumed_at, hints)

    def _resolved(self, dims: Dims | None) -> Dims | None:
        return tuple(map(self.sizes.resolved, dims)) if dims and self.sizes.equal else dims

    def _visit(self, index: int, op: tf.Operation) -> None:
        node = self.graph.nodes[index]
        inputs = [self.value_of.get(id(tensor)) for tensor in op.inputs]
        dims = [None if value is None else self._resolved(self.dims[value]) for value in inputs]
        values = [None if value is None else self.values.get(value) for value in inputs]
        if self.sizes.equal:
            resolve = np.frompyfunc(self.sizes.resolved, 1, 1)
            values = [v if v is None else np.array(resolve(v), object) for v in values]
        try:
            if op.type not in SIGNATURES or None in inputs or len(inputs) != len(node.inputs):
                raise NoRule
            signature = SIGNATURES[op.type](Operands(op, dims, values, self.sizes.planned))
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

    def _carries_sizes(self, op: tf.Operation) -> bool:
        return all(
            t.dtype in {tf.int32, tf.int64} and self.shapes.elements(t) <= _SIZE_ELEMENTS
            for t in op.outputs
        ) and (op.type == "Const" or rules.reason_to_keep(op) is None)

    def _own_dims(self, value: int, inputs: list[Dims | None]) -> Dims | None:
        """Of the output of an op with no rule."""
        tensor = self.extracted.tensors[value]
        if tensor.shape.is_fully_defined():
            return tuple(tensor.shape.as_list())
        if tensor.op.type == "BroadcastGradientArgs":  # lists of axes, which nothing cuts
            return None
        planned = self.shapes.of(tensor)
        # XLA pads a size that depends on the data, so it is not there when chunks are compiled.
        pairs = zip(inputs, tensor.op.inputs, strict=True)
        is_padded = self.extracted.target.compiled and (
            tensor.op in self.data_dependent or any(d is None and _is_plain(t) for d, t in pairs)
        )
        if tensor.shape.rank != len(planned) or is_padded or not _is_plain(tensor):
            return None
        return tuple(
            self.sizes.new(Unknown(value, axis, planned[axis])) if size is None else size
            for axis, size in enumerate(tensor.shape.as_list())
        )

    def _solved(
        self, op: tf.Operation, signature: Signature, dims: list[Dims | None]
    ) -> tuple[Rule, list[Dims | None]]:
        """The rule and the sizes of the outputs, if the axes of each label have one size."""
        inputs = [*signature.inputs, *[()] * (len(dims) - len(signature.inputs))]
        sizes = dict(signature.sizes)
        for labels, own in zip(inputs, dims, strict=True):
            if labels and (own is None or len(own) != len(labels)):
                raise NoRule
            for label, size in zip(labels, own or (), strict=False):
                if label is None:
                    continue
                if sizes.get(label, 1) == 1:
                    sizes[label] = size
                elif size != 1 and not self.sizes.equate(size, sizes[label]):
                    raise NoRule
        made = [
            self._output_dims(tensor, labels, sizes)
            for tensor, labels in zip(op.outputs, signature.outputs, strict=True)
        ]
        if signature.reshapes:
            if not self.sizes.equate(math.prod(dims[0] or ()), math.prod(made[0])):
                raise NoRule
            return Rule(reshapes=True), list(made)

        def cut(labels: Labels, own: Dims | None) -> Labels:
            pairs = zip(labels, own or (), strict=False)
            return tuple(None if size == 1 or k in signature.uncut else k for k, size in pairs)

        outputs = tuple(map(cut, signature.outputs, made))
        rule = Rule(tuple(map(cut, inputs, dims)), outputs, signature.combine)
        return replace(rule, most_runs=signature.most_runs), list(made)

    def _output_dims(self, tensor: tf.Tensor, labels: Labels, sizes: dict[Hashable, int]) -> Dims:
        """They must agree with TensorFlow's own inference, both static and at the planned sizes."""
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

    def _node(self, index: int, shapes: list[Dims]) -> Node:
        """Less the orderings that a split drops, and after the tensors that tell its sizes."""
        node, ops = self.graph.nodes[index], self.extracted.ops
        op, after = ops[index], set(node.after)
        if after:
            controls = set(op.control_inputs)
            dropped = set(self.hints.get(op, ()))
            if op.type == "BiasAddGrad":  # ordered for oneDNN's sake, which a body does again
                dropped.update(r for r in op.inputs[0].consumers() if r not in controls)
            if index in self.shape_readers:
                dropped.update(t.op for t in op.inputs if t.op not in controls)
            after = {before for before in after if ops[before] not in dropped}
        sized = self.shape_readers.get(index, ())
        if index in self.rules:
            sized = [*node.inputs, *node.outputs]
        if self.sizes.unknown:
            sizes = [size for value in sized for size in shapes[value]]
            assumed = [prime for prime, at in self.assumed_at.items() if at == index]
            sizes += [prime * self.sizes.equal[prime] for prime in assumed]
            primes = {prime for size in sizes for prime in self.sizes.factors(size)[1]}
            after.update(self.graph.producer[self.sizes.unknown[p].value] for p in primes)
        inputs = () if index in self.shape_readers else node.inputs
        if (inputs, after) == (node.inputs, set(node.after)):
            return node
        return replace(node, inputs=inputs, after=tuple(sorted(after - {index})))


def _is_plain(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
