"""Frees the gradient of a frozen `FusedBatchNormV3` from the forward op's reserve space.

The gradient's kernels ignore that input unless they are training (fused_batch_norm_op.cc). It has
no known shape, and would keep both ops from running on chunks.
"""

from memsaver.tf.graph.joint import Joint
from memsaver.tf.private import graph_edits
from memsaver.tf.private.op_facts import FuncGraph

_RESERVE, _MEAN = 5, 3  # inputs of the gradient, which have the same dtype


def drop_unused_reserves(graph: FuncGraph, joint: Joint) -> bool:
    """Give each such gradient another input in its place, and return whether there was one."""
    gradients = [
        op
        for op in joint.ops
        if op.type == "FusedBatchNormGradV3" and not op.get_attr("is_training")
        if op.inputs[_RESERVE].op.type == "FusedBatchNormV3"
    ]
    for op in gradients:
        graph_edits.replace_input(op, _RESERVE, op.inputs[_MEAN])
    return bool(gradients)
