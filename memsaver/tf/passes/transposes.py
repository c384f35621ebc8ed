"""Folds large transposes into the `transpose_a` and `transpose_b` flags of matrix products.

Grappler does that for the plain step (`FoldTransposeIntoMatMul`), but not for a product inside a
loop over chunks. With tied embeddings, the transposed copy is as large as the embedding table.
"""

import tensorflow as tf

from memsaver.search.split import LEAST_TENSOR_BYTES
from memsaver.tf.graph import edit, functions
from memsaver.tf.graph.joint import Joint
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import carry_marks, state_of
from memsaver.tf.private import op_facts
from memsaver.tf.private.op_facts import FuncGraph

_FLAGS = ("transpose_a", "transpose_b")


def fold_transposes(graph: FuncGraph, joint: Joint) -> bool:
    """Fold each large transpose that only `MatMul` ops read, and return whether there was one."""
    live, results = set(joint.ops), {tensor.op for tensor in joint.results}
    folded = {
        op
        for op in joint.ops
        if op not in results
        and _turns_a_large_matrix(op)
        and all(
            reader.type == "MatMul" and reader.device == op.device
            for reader in live.intersection(op.outputs[0].consumers())
        )
    }
    readers = (op for op in joint.ops if any(tensor.op in folded for tensor in op.inputs))
    copies = {op: _reading_turned(op, folded) for op in readers}
    carry_marks(graph, graph, {op.name: copy.name for op, copy in copies.items()})
    replace(graph, {op: Replacement(copy.outputs, [copy], [copy]) for op, copy in copies.items()})
    return bool(copies)


def _reading_turned(product: tf.Operation, folded: set[tf.Operation]) -> tf.Operation:
    """Return a copy of the product that reads the inputs of the `folded` transposes directly.

    It has to be a new op, as TensorFlow refuses to give an existing op an input of another shape.
    """
    graph, node_def, inputs = product.graph, product.node_def, list(product.inputs)
    for slot, flag in enumerate(_FLAGS):
        if inputs[slot].op in folded:
            inputs[slot] = inputs[slot].op.inputs[0]
            node_def.attr[flag].b = not product.get_attr(flag)
    node_def.attr[edit.ORIGIN].s = edit.origin_of(product).encode()
    with graph.name_scope(None):
        node_def.name = graph.unique_name(product.name)
    copy = edit.copy_as(node_def, product, graph, inputs, product.control_inputs)
    state_of(graph).position[copy.name] = functions.position_of(product)
    return copy


def _turns_a_large_matrix(op: tf.Operation) -> bool:
    if op.type != "Transpose" or op.name in state_of(op.graph).kept:
        return False
    matrix, order = op.inputs[0], tf.get_static_value(op.inputs[1])
    return (
        order is not None
        and list(order) == [1, 0]
        and (matrix.shape.num_elements() or 0) * matrix.dtype.size >= LEAST_TENSOR_BYTES
        and not (op.control_inputs or op_facts.control_outputs(op))
    )
