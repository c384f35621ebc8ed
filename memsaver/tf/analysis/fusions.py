"""Finds the ops that Grappler and oneDNN fuse, so that a rewrite does not prevent the fusion."""

from collections.abc import Collection
from dataclasses import dataclass, field

import tensorflow as tf

from memsaver.tf.analysis import kernels
from memsaver.tf.graph.joint import Joint

# `_MOST_REGROUPED` is the most additions in a sum that is left for Grappler to regroup.
_ADDITIONS, _MOST_REGROUPED = frozenset({"Add", "AddV2", "AddN"}), 3

# The chains that remapper.cc fuses into one kernel: a contraction, a bias, a sum, an activation.
# Listing a chain that it does not fuse is harmless: those ops are unfused in the plain step too.
_CONTRACTIONS = frozenset({"MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative"})
_ACTIVATIONS = frozenset({"Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid"})
_FOLLOWERS = (_ADDITIONS | {"BiasAdd", "Mul"}, _ADDITIONS | _ACTIVATIONS, _ACTIVATIONS)


@dataclass(frozen=True)
class Chains:
    """The chains of 16-bit ops that Grappler may fuse into one kernel.

    A fused kernel rounds once, while separate ops each round. A control edge on any op of a chain,
    or a second reader, prevents the fusion. In 16 bits that changes gradients by several per cent.
    In 32 bits the change is lost in the difference between two plain runs.
    """

    inner: set[tf.Operation] = field(default_factory=set)  # all but the last op of each chain
    followers: set[tf.Operation] = field(default_factory=set)  # all but the first

    def starts_at(self, op: tf.Operation) -> bool:
        return op in self.inner and op not in self.followers

    def ends_at(self, op: tf.Operation) -> bool:
        return op in self.followers and op not in self.inner


def find_chains(joint: Joint) -> Chains:
    chains, live, results = Chains(), set(joint.ops), {tensor.op for tensor in joint.results}
    for op in joint.ops:
        is_forward_contraction = op.type in _CONTRACTIONS and op not in joint.backward
        if is_forward_contraction and op.outputs[0].dtype in (tf.float16, tf.bfloat16):
            last = op
            for kinds in _FOLLOWERS:
                readers = _readers(last.outputs[0], live)
                if len(readers) != 1 or readers[0].type not in kinds:
                    break
                if last in results or last.type in _ACTIVATIONS:
                    break
                chains.inner.add(last)
                chains.followers.add(last := readers[0])
    return chains


def _readers(tensor: tf.Tensor, live: Collection[tf.Operation]) -> list[tf.Operation]:
    """Return the readers that remain once Grappler has pruned the graph and folded known shapes."""
    is_known = tensor.shape.is_fully_defined()
    return [
        op
        for op in tensor.consumers()
        if op in live and not (is_known and kernels.reads_only_shapes(op))
    ]


def is_regrouped(op: tf.Operation) -> bool:
    """Return whether the op is in a chain of two or three additions, which Grappler reorders.

    A control edge on any of them prevents that (`AddOpsRewriteStage`). The sum then rounds
    differently, which can move the input of a later ReLU across zero.
    """
    if op.type not in _ADDITIONS:
        return False
    group = [op]
    for member in group:
        inner = [t.op for t in member.inputs if len(t.consumers()) == 1]
        outer = member.outputs[0].consumers() if is_inner_term(member) else []
        group += [o for o in (*inner, *outer) if o.type in _ADDITIONS and o not in group]
        if len(group) > _MOST_REGROUPED:  # as one op, a long sum would hold all its terms at once
            return False
    return len(group) > 1


def is_inner_term(op: tf.Operation) -> bool:
    """Return whether the op's only reader is an addition."""
    readers = op.outputs[0].consumers()
    return len(readers) == 1 and readers[0].type in _ADDITIONS


def is_merged_bias(op: tf.Operation) -> bool:
    """Return whether oneDNN may merge this bias op into a convolution or its gradient.

    Such an op must not be given control inputs. A `BiasAdd` that ends up with its convolution's
    control inputs aborts the process (`MergeConv2DWithBiasAdd` in mkl_layout_pass.cc). A control
    input on a `BiasAddGrad` can create a cycle.
    """
    return op.type == "BiasAddGrad" or (op.type == "BiasAdd" and op.inputs[0].op.type == "Conv2D")
