"""The table of what each op of an attention computes. See `machine/operators.py`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from memsaver.core.graph import Node
from memsaver.machine.operators import Formula, Operator, triangles_in
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.private.op_facts import captured_constants

_FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)

_NAMES = {
    Operator.ZEROS: "ZerosLike",
    Operator.COPY: "Identity StopGradient Cast Reshape ExpandDims Squeeze Transpose "
    "BroadcastTo Fill",
    Operator.NEGATE: "Neg",
    Operator.ADD: "Add AddV2 AddN",
    Operator.SUBTRACT: "Sub",
    Operator.MULTIPLY: "Mul LogicalAnd",
    Operator.DIVIDE: "RealDiv",
    Operator.SELECT: "Select SelectV2",
    Operator.TANH: "Tanh",
    Operator.TANH_GRADIENT: "TanhGrad",
    Operator.CONTRACT: "Sum MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    Operator.SOFTMAX: "Softmax",
}
_ORDERS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_OPERATORS = {name: operator for operator, names in _NAMES.items() for name in names.split()}


def formulas_of(extracted: Extracted, with_rules: Collection[int]) -> dict[int, Formula]:
    """Return the formulas of a step's nodes, or none where no loop could skip keys.

    That is so without a softmax, and under XLA, which needs the same shapes for every chunk.
    """
    ops, target = extracted.ops, extracted.target
    if target.compiled or target.clustered or not any(op.type == "Softmax" for op in ops):
        return {}
    found, captured = {}, captured_constants(ops[0].graph)
    for index, op in enumerate(ops):
        if op.type == "Const" and op not in captured and _is_zero(op.outputs[0]):
            found[index] = Formula(Operator.ZEROS, ())
        elif op.type in _OPERATORS and (index in with_rules or _is_scalar_cast(op)):
            operator = _OPERATORS[op.type]
            slots = tuple(slot for slot, t in enumerate(op.inputs) if not t.dtype.is_integer)
            if operator is Operator.ZEROS:
                found[index] = Formula(operator, ())
            elif slots and _keeps_order(op, slots):
                found[index] = Formula(operator, slots)
    return found


def triangles_of(
    ops: Sequence[tf.Operation], nodes: Sequence[Node], values: Mapping[int, np.ndarray]
) -> frozenset[int]:
    """Return a step's fixed causal masks. `values` has the contents of small integer tensors."""
    makers, spoilers = set(), set()
    for index, (op, node) in enumerate(zip(ops, nodes, strict=True)):
        if op.type == "MatrixBandPart":
            if any(value in values and values[value] == 0 for value in node.inputs[1:]):
                makers.add(index)
        elif op.type in _ORDERS and all(tensor.shape.rank for tensor in op.inputs):
            makers.add(index)
        elif op.type == "LogicalOr" or (node.kept_because and op.type != "Const"):
            spoilers.add(index)
    # A size depends on the shapes of the data at most.
    sizes = {
        index for index, node in enumerate(nodes) if node.outputs[:1] and node.outputs[0] in values
    }
    nodes = [
        replace(node, inputs=()) if index in sizes else node for index, node in enumerate(nodes)
    ]
    return triangles_in(nodes, makers, spoilers)


def _is_scalar_cast(op: tf.Operation) -> bool:
    return op.type == "Cast" and op.outputs[0].shape.rank == 0


def _is_zero(constant: tf.Tensor) -> bool:
    return (
        constant.shape.rank == 0
        and constant.dtype in _FLOATS
        and tf.get_static_value(constant) == 0
    )


def _keeps_order(op: tf.Operation, slots: tuple[int, ...]) -> bool:
    """Return whether an op has only floats and booleans, and makes no boolean of a float."""
    made, read = op.outputs[0].dtype, {op.inputs[slot].dtype for slot in slots}
    if op.type == "Cast" and op.get_attr("Truncate"):
        return False
    if op.type == "BatchMatMulV3" and len(slots) < 2:  # it can multiply by integers
        return False
    return read <= {tf.bool, *_FLOATS} and (made in _FLOATS or {made} == read == {tf.bool})
