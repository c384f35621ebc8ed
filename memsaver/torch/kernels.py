"""Estimates the work and the scratch memory of an ATen op, following its kernel's source."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from memsaver.machine.accelerators import precision_of
from memsaver.machine.costs import CONTRACTIONS, Cost, Kind, Target, Work, estimate
from memsaver.torch import private
from memsaver.torch.program import Op, Program, aten
from memsaver.torch.templates import Template, kinds
from memsaver.torch.tensor_types import TensorType


def _each(kind: Kind, names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


_KINDS = {
    **_each(Kind.PRODUCT, "mm addmm mv addmv dot accumulate_product"),
    **_each(Kind.BATCHED_PRODUCT, "bmm baddbmm _grouped_mm"),
    **_each(Kind.CONVOLUTION, "convolution"),
    **_each(Kind.INPUT_GRADIENT, "convolution_backward"),
    **_each(Kind.SOFTMAX, "_softmax _log_softmax _safe_softmax logsumexp"),
    **_each(Kind.TRANSCENDENTAL, "exp log log1p sin cos erf gelu gelu_backward pow softplus tanh"),
    **_each(Kind.TRANSCENDENTAL, "_log_softmax_backward_data silu silu_backward sigmoid"),
    **_each(Kind.REDUCTION, "sum mean amax amin max min argmax var_mean var linalg_vector_norm"),
    **_each(Kind.REDUCTION, "native_layer_norm native_layer_norm_backward _softmax_backward_data"),
    **_each(Kind.REDUCTION, "native_batch_norm native_batch_norm_backward unpack_bits"),
    **_each(
        Kind.REDUCTION, "native_group_norm native_group_norm_backward image_sums on_each_pixel"
    ),
    **_each(Kind.SELECT, "where masked_fill"),
    **_each(
        Kind.COPY, "cat stack embedding index_select constant_pad_nd slice_scatter masked_tile"
    ),
    **_each(Kind.ELEMENTWISE, "_to_copy full empty nll_loss_backward accumulate store store_owned"),
}
_LOOKUPS = ("embedding", "index_select", "gather", "index", "nll_loss_forward")
# These first copy each large operand that is not contiguous.
_NEED_CONTIGUOUS = kinds(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data "
    "native_layer_norm native_layer_norm_backward nll_loss_forward"
)
# The queries and the keys in a block of the CPU's fused attention (FlashAttentionKernel.cpp).
_QUERY_BLOCK, _KEY_BLOCK = 256, 512
# Timed on a CPU: drawing an element of a mask, packing it as a bit, and recording an op.
_CPU_DRAW_SECONDS, _CPU_PACKING_SECONDS, _RECORDING_SECONDS = 7e-9, 1.5e-9, 2e-4
# The gates, and their multiple that a fused recurrent kernel keeps for each unit of its output.
_GATES, _KEPT_PER_GATE = {"lstm": 4, "gru": 3}, 6


def is_attention(kind: str) -> bool:
    return kind.startswith("_scaled_dot_product") and "attention" in kind


def is_expensive(op: Op) -> bool:
    return _kind_of(op) in CONTRACTIONS


def _kind_of(op: Op) -> Kind:
    if op.redraws:
        return Kind.RANDOM
    if is_attention(op.kind) or op.kind.startswith("recurrent_segment"):
        return Kind.BATCHED_PRODUCT
    is_pointwise = torch.Tag.pointwise in op.template.facts.tags
    return _KINDS.get(op.kind, Kind.ELEMENTWISE if is_pointwise else Kind.OTHER)


def cost_of(
    op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType], target: Target
) -> Cost:
    if op.cost or op.is_view or op.kind in ("pause", "unpack", "hand_out"):
        return op.cost or Cost(0.0)
    outputs = outputs or inputs[:1]  # an op with no result writes a loop's total
    kind, read = _kind_of(op), outputs if op.kind in _LOOKUPS else inputs
    moved_bytes = sum(min(t.elements * t.dtype.itemsize, t.bytes) for t in (*read, *outputs))
    work = Work(kind, moved_bytes, max((t.elements for t in (*read, *outputs)), default=0))
    if kind in CONTRACTIONS:
        dtype = outputs[0].dtype
        may_round = kind is Kind.CONVOLUTION or torch.backends.cuda.matmul.fp32_precision == "tf32"
        precision = precision_of(str(dtype).removeprefix("torch."), dtype.itemsize, may_round)
        work = Work(kind, moved_bytes, _operations(op, inputs, outputs), precision)
    cost = Cost(draw_seconds(work.amount, target)) if op.redraws else estimate(work, target)
    return Cost(cost.seconds, cost.scratch_bytes + _scratch_bytes(op, inputs, outputs, target))


def draw_seconds(elements: int, target: Target) -> float:
    """Return the time to draw random numbers, which ATen does on one thread of a CPU."""
    if target.is_gpu and elements:
        return estimate(Work(Kind.RANDOM, 4 * elements, elements), target).seconds
    return elements * _CPU_DRAW_SECONDS


def recording_seconds(program: Program) -> float:
    """Return the time that each call takes to record the forward pass and pack its masks."""
    ops = sum(not op.backward for op in program.ops)
    is_on_cpu = all(kind.device.type in ("cpu", "meta") for kind in program.types)
    return ops * _RECORDING_SECONDS + is_on_cpu * program.drawn_elements * _CPU_PACKING_SECONDS


def _named(op: Op, inputs: Sequence[TensorType], name: str) -> TensorType:
    return inputs[op.template.slots(name)[0]]


def _operations(op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
    """Return the floating-point operations of a product, a convolution or a fused kernel."""
    template, named = op.template, functools.partial(_named, op, inputs)
    if is_attention(op.kind):
        query, keys = named("query"), named("key").shape[-2]
        products = 5 if op.kind.endswith("backward") else 2
        return 2 * products * query.elements * keys // (2 if template.get("is_causal") else 1)
    if op.kind.startswith("recurrent_segment"):
        weights = sum(kind.elements for kind in inputs if len(kind.shape) == 2)
        return 2 * math.prod(inputs[0].shape[:2]) * weights * (3 if "backward" in op.kind else 1)
    if op.kind.startswith("convolution"):
        is_backward, weight = op.kind.endswith("backward"), named("weight")
        images = named("grad_output") if is_backward else outputs[0]
        images = named("input") if template.get("transposed") else images
        passes = sum(template.get("output_mask")[:2]) if is_backward else 1
        return 2 * passes * images.elements * weight.elements // max(weight.shape[0], 1)
    if op.kind == "_grouped_mm":  # each element of a matrix meets one group of the other operand
        left, right = inputs[:2]
        is_left_flat = len(left.shape) <= len(right.shape)
        return 2 * (
            left.elements * right.shape[-1] if is_left_flat else right.elements * left.shape[-2]
        )
    return 2 * outputs[0].elements * inputs[-2].shape[-1]


def _scratch_bytes(
    op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType], target: Target
) -> int:
    kind, named = op.kind, functools.partial(_named, op, [t.densely() for t in inputs])
    copied = [t for t in inputs if not t.is_contiguous] if kind in _NEED_CONTIGUOUS else []
    if kind in ("mm", "addmm"):
        copied = [t for t in inputs[-2:] if not _suits_blas(t)]
    found = sum(t.elements * t.dtype.itemsize for t in copied)
    if kind == "_safe_softmax":  # a softmax, and a mask of its rows that are all -inf
        return found + outputs[0].elements
    if kind == "unpack_bits":
        return 4 * inputs[0].elements + outputs[0].bytes * bool(outputs[0].shape[-1] % 8)
    if kind == "image_sums":  # a float64 copy of each operand
        return 8 * sum(t.elements for t in inputs)
    if kind == "on_each_pixel":  # 16 bits are computed in float32
        return 4 * len(inputs[::4]) * outputs[0].elements * (outputs[0].dtype.itemsize < 4)
    if kind == "logsumexp":
        return inputs[0].densely().bytes
    if kind.startswith("recurrent_segment"):
        gates, output = _GATES.get(op.template.args[0], 1), inputs[0].shape[0] * inputs[1].bytes
        return _KEPT_PER_GATE * gates * output * (2 if "backward" in kind else 1)
    if is_attention(kind):
        return _attention_scratch_bytes(
            named("query"), named("key"), kind.endswith("backward"), target
        )
    if target.is_gpu:
        return found
    if kind == "native_batch_norm_backward":  # makes the input's gradient, and drops a first one
        return named("input").bytes
    if kind in ("convolution", "convolution_backward"):
        result = named("grad_output") if kind.endswith("backward") else outputs[0]
        found = sum(t.densely().bytes for t in inputs if not t.is_dense)
        return found + _convolution_scratch_bytes(op, named("input"), named("weight"), result)
    if torch.Tag.pointwise in op.template.facts.tags and kind not in ("where", "masked_fill"):
        # `TensorIterator` casts each operand to the common dtype first.
        common = max(
            inputs, key=lambda t: (t.dtype.is_floating_point, t.dtype.itemsize), default=None
        )
        cast = (t for t in inputs if common and t.dtype != common.dtype and t.shape)
        return sum(t.elements * common.dtype.itemsize for t in cast if common)
    return found


def _convolution_scratch_bytes(
    op: Op, images: TensorType, weight: TensorType, result: TensorType
) -> int:
    """oneDNN works on copies in a layout of its own. ATen's kernels copy each patch of the input.

    They run in float64, on a small image, and in 16 bits if the processor lacks those.
    """
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    settings, is_backward = map(op.template.get, names), op.kind.endswith("backward")
    if not private.convolves_by_patches(images.shape, weight.shape, images.dtype, *settings):
        operands = images.bytes + weight.bytes
        return operands + result.bytes if is_backward else max(result.bytes, operands)
    coarse = images if op.template.get("transposed") else result
    patches = coarse.elements // coarse.shape[1] * math.prod(weight.shape[1:])
    is_pointwise = math.prod(weight.shape[2:]) == 1 and images.shape[2:] == result.shape[2:]
    return patches * (is_backward or not is_pointwise) * images.dtype.itemsize


def _suits_blas(matrix: TensorType) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or 1 in matrix.shape


def _attention_scratch_bytes(
    query: TensorType, key: TensorType, is_backward: bool, target: Target
) -> int:
    if target.is_gpu:
        # The query's gradient is summed in float32. Shared keys first get a gradient for each head.
        shared = 2 * query.elements * key.shape[-2] // query.shape[-2] * key.dtype.itemsize
        return is_backward * (4 * query.elements + shared * (key.shape[1] < query.shape[1]))
    rows = min(query.shape[-2], _QUERY_BLOCK if query.shape[-2] >= 768 else 64)
    scores = rows * min(key.shape[-2], _KEY_BLOCK)
    return (
        4
        * torch.get_num_threads()
        * (2 * scores if is_backward else scores + rows * query.shape[-1])
    )


@functools.cache
def in_place_variant(fn: Any) -> Any:
    """Return the overload that writes a pointwise op's result over its first operand, if any."""
    if not isinstance(fn, private.OpOverload) or torch.Tag.pointwise not in fn.tags:
        return None
    template = Template(fn)
    found = getattr(getattr(aten, f"{template.facts.kind}_", None), private.overload_name(fn), None)
    is_alike = found is not None and Template(found).facts.names == template.facts.names
    return found if is_alike and template.facts.is_aten and not template.facts.writes else None
