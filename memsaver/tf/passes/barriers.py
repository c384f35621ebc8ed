"""Adds XLA optimization barriers, and finds the tensors that may go through one."""

import warnings
from collections.abc import Sequence

import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.machine.costs import Target
from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shapes
from memsaver.tf.graph import edit, rules
from memsaver.tf.private import op_facts, xla

_SEED_ARGUMENTS = ("seed", "key", "counter")

# Whether barriers work on a CPU. Before TensorFlow 2.22, cpu_compiler.cc removes them ahead of its
# last common subexpression elimination. The GPU compiler removes them last.
HOLD_ON_CPU = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def warn_if_ignored(target: Target) -> None:
    if not (target.is_gpu or HOLD_ON_CPU):
        warnings.warn(
            "memsaver may save little or nothing: before TensorFlow 2.22, XLA on a CPU merges "
            "recomputed ops with their originals. Upgrade TensorFlow, or pass jit_compile=False.",
            NothingSavedWarning,
            stacklevel=2,
        )


def barrier(tensors: Sequence[tf.Tensor], origin: tf.Operation) -> list[tf.Tensor]:
    """Pass the tensors through a barrier, so that none can be read before all are computed."""
    attrs = {
        "T": edit.types_attr(tensors),
        # The barrier op has no gradient of its own.
        "_gradient_op_type": tf.compat.v1.AttrValue(s=b"IdentityN"),
    }
    op = edit.make_op(xla.BARRIER, tensors, attrs, origin=origin, name="barrier")
    for new, old in zip(op.outputs, tensors, strict=True):
        new.set_shape(old.shape)
    return op.outputs


def passable(ops: Sequence[tf.Operation], shapes: Shapes) -> set[int]:
    """Return the ids of the outputs that may go through a barrier.

    XLA must know shapes, axes and whatever they are computed from at compile time, so those bypass
    the barrier.

    Small integer tensors are taken for sizes, unless only random ops read them, as seeds.
    """
    constant: set[tf.Operation] = set()
    for op in ops:
        is_pure = op.type == "Const" or rules.reason_for_type(op.type) is None
        if kernels.reads_only_shapes(op) or (is_pure and all(t.op in constant for t in op.inputs)):
            constant.add(op)

    found: set[int] = set()
    sizes: set[int] = set()
    for op in reversed(ops):
        for tensor in op.outputs:
            dtype, is_small = tensor.dtype, shapes.elements(tensor) <= SHAPE_ELEMENTS
            if is_small and dtype.is_integer and _is_seed(tensor):
                found.add(id(tensor))
            elif is_small and (dtype.is_integer or id(tensor) in sizes):
                if not kernels.reads_only_shapes(op):
                    sizes.update(map(id, op.inputs))
            elif (
                (dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool)
                and op.type != "Const"
                and not (op in constant and (is_small or dtype.is_integer))
                and not _is_intermediate(tensor)
            ):
                found.add(id(tensor))
    return found


def _is_seed(tensor: tf.Tensor) -> bool:
    def reads_as_seed(op: tf.Operation) -> bool:
        if "Random" not in op.type and "Truncated" not in op.type:
            return False
        arguments = zip(op_facts.op_definition(op.type).input_arg, op.inputs, strict=False)
        return all(arg.name in _SEED_ARGUMENTS for arg, given in arguments if given is tensor)

    readers = tensor.consumers()
    return bool(readers) and all(map(reads_as_seed, readers))


def _is_intermediate(tensor: tf.Tensor) -> bool:
    """Return whether a conditional outputs the tensor, and only other conditionals read it.

    That is how activations reach its gradient. One from the branch that was not taken must not be
    read, even by a barrier.
    """
    return tensor.op.type in rules.CONDITIONALS and all(
        reader.type in rules.CONDITIONALS for reader in tensor.consumers()
    )
