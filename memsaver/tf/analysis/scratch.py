"""Estimates scratch: the temporary memory that a kernel takes beside its inputs and outputs.

Each rule follows the TensorFlow source file that it names. tests/helpers/lone_ops.py runs a wide
range of ops one at a time, to check the rules against the allocator's statistics. Ops that have no
rule took no scratch there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import tensorflow as tf

from memsaver.machine import host
from memsaver.machine.costs import Target
from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.private import eager, op_facts

_HALVES = (tf.float16, tf.bfloat16)
_PATCH_BUFFER_BYTES = 30 * 2**20  # `target_working_set_size` in conv_grad_filter_ops.cc
_THREAD_WORK_BYTES = 2 * 256 * 2**10  # `l2_cache_size` in conv_grad_input_ops.h, for two threads
_MOST_3D_OVERHEAD = 25  # `kMaxTempAllocationOverhead` in conv_grad_filter_ops_3d.cc
_PACKET_CHANNELS = 8  # floats in an AVX register; a strided lean kernel is slow on fewer channels
_RNN_GATES = {b"lstm": 4, b"gru": 3}


@dataclass(frozen=True)
class Scratch:
    plain_bytes: int = 0  # what the default kernel takes from TensorFlow's allocator
    # What the lean kernel (Eigen's, for a convolution gradient) takes from `malloc` instead. `None`
    # if there is no such kernel, or it is not worth choosing.
    lean_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class KernelCost:
    """An op's time and scratch memory under a plan.

    A plan gives a convolution gradient on a CPU the *lean* kernel, where that takes less scratch
    than the default one and is not much slower.
    """

    seconds: float
    scratch_bytes: int = 0
    plain_extra_scratch_bytes: int = 0  # what the default kernel takes on top of a lean one
    unseen_scratch_bytes: int = 0  # the part of `scratch_bytes` that bypasses the allocator


def scratch_of(op: tf.Operation, shapes: Shapes, target: Target) -> Scratch:
    if target.compiled:
        return Scratch(0 if target.is_gpu else _dense_filter(op, shapes))
    if not target.is_gpu and op.type.startswith(("Conv2DBackprop", "Conv3DBackprop")):
        is_replaced = target.clustered or _is_onednns(op, target)
        return Scratch() if is_replaced else _convolution_gradient(op, shapes)
    rule = (_ON_GPU if target.is_gpu else _ON_CPU).get(op.type)
    if rule is None or (op.type in _REPLACED_BY_ONEDNN and _is_onednns(op, target)):
        return Scratch()
    return Scratch(rule(op, shapes))


def reserve_bytes(op: tf.Operation, shapes: Shapes) -> int:
    """Estimate cuDNN's reserve space for a recurrent op: the gates and two states per time step."""
    return (_gates(op) + 2) * _all_states(op, shapes) if op.get_attr("is_training") else 0


def _is_onednns(op: tf.Operation, target: Target) -> bool:
    """Return whether oneDNN runs the op. Its kernels take their large temporaries from `malloc`."""
    return target.onednn and eager.onednn_takes(op.outputs[0].dtype)


def _convolution_gradient(op: tf.Operation, shapes: Shapes) -> Scratch:
    """Return the scratch of a convolution gradient on a CPU, with its default and its lean kernel.

    The default kernels copy the patches of a few images at a time into a buffer (im2col), whose
    size does not grow with the batch.
    """
    is_filter = "Filter" in op.type
    kernel, result = op.outputs[0] if is_filter else op.inputs[1], op.inputs[2]
    weights, item = shapes.of(kernel), kernel.dtype.size
    if len(weights) < 4 or not shapes.elements(result) or not shapes.elements(kernel):
        return Scratch()
    if not op_facts.has_lean_kernel(op.type, kernel.dtype):  # this dtype has only one kernel
        return Scratch()
    images, channels, patch = (shapes.of(result) or (1,))[0], weights[-1], math.prod(weights[:-1])
    pixels = shapes.elements(result) // (images * channels)
    patches = pixels * patch * item
    image = patches + (pixels + patch) * channels * item
    operands = sum(shapes.bytes(tensor) for tensor in (*op.inputs, *op.outputs))
    if len(weights) == 4:
        is_alone = not is_filter and (images == 1 or image >= _THREAD_WORK_BYTES)
        patches *= 1 if is_alone else math.ceil(_PATCH_BUFFER_BYTES / image)
    else:
        patches *= 1 if images == 1 and not is_filter else math.ceil(host.l3_cache_bytes() / image)
        if patches // operands > _MOST_3D_OVERHEAD:  # TensorFlow itself then uses Eigen's kernel
            return Scratch()
    # Eigen's kernels need no patch buffer, but the filter gradient first transposes its operands.
    # With a stride they are up to three times slower, and over ten times slower if the input has
    # only a few channels, as an image does.
    lean = operands if is_filter else shapes.bytes(kernel)
    is_strided = max(op.get_attr("strides")) > 1
    is_slow = is_strided and (weights[-2] < _PACKET_CHANNELS or patches < operands)
    return Scratch(patches, None if is_slow or patches < 1.5 * lean else lean)


def _einsum(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch of an `Einsum`, which its kernel computes as a batched matrix product.

    The kernel transposes and sums each operand into a matrix, and transposes the product into the
    order of the result. Axes with the same role are ordered as the equation first names them
    (einsum_op_impl.h).
    """
    terms, result = op.get_attr("equation").decode().replace("...", ".").split("->")
    operands, held, peak = terms.split(","), 0, 0
    broadcast, batch, free, contracted, summed = range(5)

    def role(label: str) -> int:
        is_shared = sum(label in operand for operand in operands) > 1
        if label in result:
            return broadcast if label == "." else batch if is_shared else free
        return contracted if is_shared else summed

    def in_order(labels: str, roles: tuple[int, ...] = tuple(range(5))) -> str:
        return "".join(sorted(labels, key=lambda a: (roles.index(role(a)), terms.index(a))))

    for labels, tensor in zip(operands, op.inputs, strict=True):
        ready = in_order(labels), in_order(labels, (broadcast, batch, contracted, free, summed))
        copied = 0 if labels in ready else shapes.bytes(tensor)
        sizes = kernels.einsum_axes(labels, shapes.of(tensor))
        terms_in_sum = math.prod(size for label, size in sizes if role(label) == summed)
        reduced = shapes.bytes(tensor) // terms_in_sum if terms_in_sum > 1 else 0
        peak = max(peak, held + copied + reduced)
        held += reduced or copied
    product = in_order("".join(a for a in set(result) if role(a) < free))
    product += "".join(a for labels in operands for a in in_order(labels) if role(a) == free)
    output = shapes.bytes(op.outputs[0])
    held += output * ((len(operands) > 1) + (product != result))
    return max(peak, held, output) - output


def _reduction(op: tf.Operation, shapes: Shapes) -> int:
    """Return the size of the transposed copy that a reduction makes of its input, or 0.

    The kernel merges adjacent axes that are all reduced or all kept. It transposes if more than
    three axes remain (reduction_ops_common.h).
    """
    shape, axes = shapes.of(op.inputs[0]), shapes.value(op.inputs[1])
    if axes is None or not shape:
        return 0
    summed = {axis % len(shape) for axis in axes.reshape(-1).tolist()}
    runs = list(groupby(axis in summed for axis, size in enumerate(shape) if size != 1))
    return shapes.bytes(op.inputs[0]) if len(runs) > 3 else 0


def _widened_product(op: tf.Operation, shapes: Shapes) -> int:
    """Return the size of the float32 copies that a CPU makes to multiply 16-bit matrices.

    See matmul_op_impl.h.
    """
    return sum(_widened(tensor, shapes) for tensor in (*op.inputs, *op.outputs))


def _widened(tensor: tf.Tensor, shapes: Shapes) -> int:
    return tf.float32.size * shapes.elements(tensor) if tensor.dtype in _HALVES else 0


def _grouped_convolution(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch of a grouped convolution, or 0 for an ordinary one.

    The kernel shuffles its input, filter and output into copies ordered by group (conv_ops_impl.h).
    """
    is_grouped = shapes.of(op.inputs[0])[-1:] != shapes.of(op.inputs[1])[-2:-1]
    is_grouped &= op.get_attr("data_format") == b"NHWC"
    return sum(shapes.bytes(t) for t in (*op.inputs, *op.outputs)) if is_grouped else 0


def _pooling_again(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch of a max pooling gradient, which runs the pooling again.

    It stores the pooled output, and an int64 index for each of its elements (maxpooling_op.cc).
    """
    return shapes.bytes(op.inputs[1]) + tf.int64.size * shapes.elements(op.inputs[1])


def _batch_norm(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch of a fused batch norm, or of its gradient, on a CPU.

    The kernel transposes channels-first tensors to channels-last, and the gradient converts 16-bit
    inputs to float32 (fused_batch_norm_op.cc).
    """
    is_gradient, is_first = "Grad" in op.type, op.get_attr("data_format").startswith(b"NC")
    transposed = (2 + is_gradient) * shapes.bytes(op.inputs[0]) if is_first else 0
    return transposed + (_widened(op.inputs[0], shapes) if is_gradient else 0)


def _resampled_rows(op: tf.Operation, shapes: Shapes) -> int:
    """Return the bytes of a resize's intermediate image: float32, new height by old width.

    The kernel resamples the rows first, and then the columns (scale_and_translate_op.cc).
    """
    given, made = shapes.of(op.inputs[0]), shapes.of(op.outputs[0])
    return tf.float32.size * math.prod(made[:2]) * math.prod(given[2:])


def _dense_filter(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch that XLA takes on a CPU for the gradient of a depthwise filter.

    XLA computes the gradient of a dense filter, and masks it into a second buffer.
    """
    if op.type not in ("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter"):
        return 0
    images, weights = shapes.of(op.inputs[0]), shapes.of(op.outputs[0])
    if len(images) != 4 or len(weights) != 4:
        return 0
    channels = images[op.get_attr("data_format").index(b"C")]
    is_depthwise = channels > 1 and (op.type.startswith("Depthwise") or weights[2] == 1)
    return 2 * channels * shapes.bytes(op.outputs[0]) if is_depthwise else 0


def _softmax_on_gpu(op: tf.Operation, shapes: Shapes) -> int:
    """Return the scratch of a softmax on a GPU.

    The row maxima and the row sums each get a buffer with as many elements as the input
    (softmax_op_gpu.cu.cc).
    """
    size = shapes.bytes(op.outputs[0])
    return size + (_widened(op.outputs[0], shapes) or size)


def _rnn_workspace(op: tf.Operation, shapes: Shapes) -> int:
    """Estimate cuDNN's workspace for a recurrent op: each time step's gates or their gradients."""
    return _gates(op) * _all_states(op, shapes)


def _gates(op: tf.Operation) -> int:
    return _RNN_GATES.get(op.get_attr("rnn_mode"), 1)


def _all_states(op: tf.Operation, shapes: Shapes) -> int:
    """Return the bytes of the hidden states of all layers and directions, over all time steps."""
    axis = 0 if op_facts.attribute(op, "time_major", True) else 1
    return math.prod(shapes.of(op.inputs[0])[axis : axis + 1]) * shapes.bytes(op.inputs[1])


_Rules = dict[str, Callable[[tf.Operation, Shapes], int]]
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_BATCH_NORMS = [f"FusedBatchNorm{grad}{v}" for grad in ("", "Grad") for v in ("", "V2", "V3")]
_REPLACED_BY_ONEDNN = frozenset({*_PRODUCTS, *_BATCH_NORMS, "Conv2D"})
_ANYWHERE: _Rules = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "All", "Any"), _reduction),
    "Einsum": _einsum,
    "MirrorPadGrad": lambda op, shapes: shapes.bytes(op.inputs[0]),  # mirror_pad_op.cc
}
_ON_CPU: _Rules = {
    **_ANYWHERE,
    **dict.fromkeys(_PRODUCTS, _widened_product),
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradV2"), _pooling_again),
    **dict.fromkeys(("ScaleAndTranslate", "ScaleAndTranslateGrad"), _resampled_rows),
    "Conv2D": _grouped_convolution,
    "ResizeBilinearGrad": lambda op, shapes: _widened(op.outputs[0], shapes),
}
_ON_GPU: _Rules = {
    **_ANYWHERE,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax_on_gpu),
    **{f"CudnnRNN{b}{v}": _rnn_workspace for b in ("", "Backprop") for v in ("", "V2", "V3")},
}
