"""Merges equal constant tensors, such as the causal mask that each layer builds for itself.

Grappler does that for the plain step, but not for ops with different control inputs, which a
schedule gives them.
"""

from collections.abc import Hashable

import tensorflow as tf

from memsaver.search.split import LEAST_TENSOR_BYTES
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.joint import Joint
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.passes.unfolding import LEAST_CONSTANT_BYTES
from memsaver.tf.private.op_facts import FuncGraph, captured_constants


def merge_constants(graph: FuncGraph, joint: Joint) -> bool:
    """Compute equal constants only once, and return whether any were merged.

    Only tensors that are computed from constants are merged, not `Const` ops or tiny tensors. Those
    large enough to be split into chunks are left alone too: layers that shared one could no longer
    be split separately.
    """
    state, captured = state_of(graph), captured_constants(graph)
    constant: set[tf.Operation] = set()
    for op in joint.ops:
        if rules.follows_from(constant, op) and not (
            op in captured or op.control_inputs or op.name in state.kept or op.name in state.blocks
        ):
            constant.add(op)
    wanted = {op for op in constant if _is_worth_merging(op)}
    needed = edit.ancestors(wanted)
    first: dict[Hashable, tf.Operation] = {}
    equal: dict[tf.Operation, tf.Operation] = {}
    for op in filter(needed.__contains__, joint.ops):
        inputs = tuple((equal[tensor.op], tensor.value_index) for tensor in op.inputs)
        equal[op] = first.setdefault((_definition(op), inputs), op)
    repeats = {op: kept for op, kept in equal.items() if op in wanted and op is not kept}
    replace(graph, {op: Replacement(kept.outputs, [kept]) for op, kept in repeats.items()})
    return bool(repeats)


def _is_worth_merging(op: tf.Operation) -> bool:
    size = sum((tensor.shape.num_elements() or 0) * tensor.dtype.size for tensor in op.outputs)
    return bool(op.inputs) and LEAST_CONSTANT_BYTES < size < LEAST_TENSOR_BYTES


def _definition(op: tf.Operation) -> bytes:
    node_def = op.node_def
    for field in ("name", "input", "experimental_debug_info"):
        node_def.ClearField(field)
    node_def.attr.pop(edit.ORIGIN, None)
    return node_def.SerializeToString(deterministic=True)
