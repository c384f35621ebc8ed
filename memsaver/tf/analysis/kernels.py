"""Tells from an op and its shapes which buffers its kernel reuses, and how much work it does."""

import math

import tensorflow as tf

from memsaver.machine.accelerators import Precision, precision_of
from memsaver.machine.costs import Kind, Work
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import views


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIGNMENT_BYTES = 64  # a slice of whole rows is a view if rows are aligned

_UNARY = _names(
    "Abs Neg Square Sign Floor Ceil Round Rint Relu Relu6 LeakyRelu LogicalNot ZerosLike OnesLike "
    "Snapshot IsFinite IsNan IsInf Reciprocal Inv Sqrt Rsqrt BiasAdd ClipByValue IdentityN "
    "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad TanhGrad SigmoidGrad SqrtGrad RsqrtGrad "
    "ReciprocalGrad SoftsignGrad Softsign AddN"
)
_BROADCASTING = _names(
    "Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan Maximum Minimum SquaredDifference FloorDiv "
    "FloorMod Greater GreaterEqual Less LessEqual Equal NotEqual LogicalAnd LogicalOr Select "
    "SelectV2 BitwiseAnd BitwiseOr BitwiseXor"
)
_TRANSCENDENTAL = _names(
    "Exp Expm1 Log Log1p Tanh Sigmoid Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Erf Erfc Pow Elu "
    "Selu Softplus SoftplusGrad Xlogy Xlog1py Lgamma Digamma"
)
_SOFTMAX = _names(
    "Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"
)
_REDUCTIONS = _names("Sum Mean Max Min Prod All Any ArgMax ArgMin BiasAddGrad L2Loss")
_COPIES = _names(
    "Cast Fill ConcatV2 Pack Unpack Slice Split SplitV GatherV2 ResourceGather AssignVariableOp "
    "AssignAddVariableOp AssignSubVariableOp"
)
_SHUFFLES = _names("Transpose ConjugateTranspose ReverseV2 Pad PadV2 StridedSlice StridedSliceGrad")
_SPREADS = _names("Tile BroadcastTo")
_PRODUCTS = _names("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
_CONVOLUTIONS = _names(
    "Conv Conv2D Conv2DBackpropInput Conv2DBackpropInputV2 Conv2DBackpropFilter "
    "Conv2DBackpropFilterV2 Conv3D Conv3DBackpropInput Conv3DBackpropInputV2 Conv3DBackpropFilter "
    "Conv3DBackpropFilterV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
    "DepthwiseConv2dNativeBackpropFilter"
)
_SHAPE_READERS = _names("Shape ShapeN Size Rank")

_ELEMENTWISE = _UNARY | _BROADCASTING | _TRANSCENDENTAL
_FUSED_READERS = _ELEMENTWISE | _REDUCTIONS | _SHAPE_READERS
# An operand at least this many times smaller than the output counts as free for XLA to keep alive.
_BROADCAST_FACTOR = 64
_PRICED_BY_TYPES = _ELEMENTWISE - {"IdentityN"} | _names(
    "Const Placeholder ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp"
)
_IN_PLACE = _ELEMENTWISE | _SOFTMAX | _names("FusedBatchNormV3")


def is_priced_by_types(op: tf.Operation) -> bool:
    """Return whether the op's type and its tensors' shapes and dtypes decide its work and memory.

    Such an op has no attribute or operand value that matters, and its outputs are not views.
    """
    return op.type in _PRICED_BY_TYPES


def viewed_input(op: tf.Operation, shapes: Shapes) -> tf.Tensor | None:
    """Return the input whose buffer all the op's outputs share, or `None` if there is none."""
    kind = op.type
    if kind in views.ALWAYS:
        return op.inputs[0]
    if kind in views.IF_SAME_SIZE and shapes.elements(op.inputs[0]) == shapes.elements(
        op.outputs[0]
    ):
        return op.inputs[0]
    if kind == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype:
        return op.inputs[0]
    if kind == "Transpose" and (order := shapes.value(op.inputs[1])) is not None:
        shape = shapes.of(op.inputs[0])
        moved = [axis for axis in order.tolist() if axis < len(shape) and shape[axis] != 1]
        return op.inputs[0] if moved == sorted(moved) else None
    if kind in views.SLICED_INPUT:
        whole = op.inputs[views.SLICED_INPUT[kind]]
        row = shapes.of(whole)[1:]
        is_aligned = math.prod(row) * whole.dtype.size % _ALIGNMENT_BYTES == 0
        if is_aligned and row == shapes.of(op.outputs[0])[1:]:
            return whole
    return None


def overwritable_inputs(op: tf.Operation, shapes: Shapes) -> list[tf.Tensor]:
    """Return the inputs that the kernel overwrites with its output, if nothing else uses them."""
    if op.type not in _IN_PLACE:
        return []
    is_loss = op.type.endswith("WithLogits")
    output = op.outputs[1 if is_loss else 0]
    return [
        tensor
        for tensor in (op.inputs[:1] if is_loss else op.inputs)
        if tensor.dtype == output.dtype and shapes.elements(tensor) == shapes.elements(output)
    ]


def is_spread(op: tf.Operation) -> bool:
    """Return whether the op only broadcasts or tiles a tensor. XLA fuses that into each reader."""
    return op.type in _SPREADS or op.type == "Fill"


def fused_input(op: tf.Operation, shapes: Shapes) -> tf.Tensor | None:
    """Return the one large input of a cheap op that XLA fuses into all its readers, or `None`.

    XLA never stores the output of such an op, so the op is priced as a view of that input.
    """
    if op.type not in _UNARY | _BROADCASTING or len(op.outputs) != 1:
        return None
    output = op.outputs[0]
    large = [
        t for t in op.inputs if shapes.elements(t) * _BROADCAST_FACTOR > shapes.elements(output)
    ]
    if len(large) != 1 or shapes.bytes(large[0]) != shapes.bytes(output):
        return None
    is_fused = all(reader.type in _FUSED_READERS for reader in output.consumers())
    return large[0] if is_fused else None


def reads_only_shapes(op: tf.Operation) -> bool:
    return op.type in _SHAPE_READERS


def einsum_axes(labels: str, shape: tuple[int, ...]) -> list[tuple[str, int]]:
    """Return the label and size of each axis of an einsum operand, except those under `...`."""
    head, tail = labels.partition(".")[0], labels.rpartition(".")[2] if "." in labels else ""
    return [*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)]


def work_of(op: tf.Operation, shapes: Shapes) -> Work:
    """The amount and the kind of an op's work, for the cost model."""
    if op.type in _SHAPE_READERS or not op.inputs:
        return Work(Kind.COPY, 0, 0)
    tensors = [*op.inputs, *op.outputs]
    moved = sum(shapes.bytes(tensor) for tensor in tensors)
    elements = max(shapes.elements(tensor) for tensor in tensors)
    if op.type in _PRODUCTS:
        kind = Kind.PRODUCT if op.type == "MatMul" else Kind.BATCHED_PRODUCT
        return Work(kind, moved, _product_flops(op, shapes), _precision(op))
    if op.type in _CONVOLUTIONS:
        return _convolution(op, shapes, moved)
    if op.type in ("GatherV2", "Slice", "StridedSlice"):
        elements = shapes.elements(op.outputs[0])
        moved = 2 * shapes.bytes(op.outputs[0])
    return Work(_kind_of(op, shapes), moved, elements)


def _precision(op: tf.Operation) -> Precision:
    """Return the precision in which a matrix product or a convolution computes.

    The dtype comes from the last input, because the first may be a shape.
    """
    dtype = op.inputs[-1].dtype
    may_round = tf.config.experimental.tensor_float_32_execution_enabled()
    return precision_of(dtype.name, dtype.size, may_round)


def _kind_of(op: tf.Operation, shapes: Shapes) -> Kind:
    if op.type in _BROADCASTING:
        simple = (1, shapes.elements(op.outputs[0]))
        is_simple = all(shapes.elements(tensor) in simple for tensor in op.inputs)
        if op.type == "SelectV2":
            is_simple = shapes.elements(op.inputs[1]) == shapes.elements(op.inputs[2]) == simple[1]
            return Kind.ELEMENTWISE if is_simple else Kind.SELECT
        return Kind.ELEMENTWISE if is_simple else Kind.BROADCAST
    for names, kind in (
        (_UNARY, Kind.ELEMENTWISE),
        ({"Tanh", "Sigmoid"}, Kind.SQUASHING),  # cheaper, as they use a rational approximation
        (_TRANSCENDENTAL, Kind.TRANSCENDENTAL),
        (_SOFTMAX, Kind.SOFTMAX),
        (_REDUCTIONS, Kind.REDUCTION),
        (_COPIES, Kind.COPY),
        (_SHUFFLES, Kind.SHUFFLE),
        (_SPREADS, Kind.BROADCAST),
        ({"MaxPoolGrad"}, Kind.POOL_GRADIENT),
    ):
        if op.type in names:
            return kind
    return Kind.RANDOM if "Random" in op.type or "Truncated" in op.type else Kind.OTHER


def _product_flops(op: tf.Operation, shapes: Shapes) -> int:
    left, elements = shapes.of(op.inputs[0]), shapes.elements(op.outputs[0])
    if op.type == "Einsum":
        operands, result = op.get_attr("equation").decode().split("->")
        labelled = einsum_axes(operands.split(",")[0], left)
        return 2 * elements * math.prod(size for label, size in labelled if label not in result)
    is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
    return 2 * elements * (left[-2 if is_transposed else -1] if len(left) > 1 else 1)


def _convolution(op: tf.Operation, shapes: Shapes, moved: int) -> Work:
    if "BackpropFilter" in op.type:
        kind, kernel, result = Kind.FILTER_GRADIENT, op.outputs[0], op.inputs[2]
    elif "BackpropInput" in op.type:
        kind, kernel, result = Kind.INPUT_GRADIENT, op.inputs[1], op.inputs[2]
    else:
        kind, kernel, result = Kind.CONVOLUTION, op.inputs[1], op.outputs[0]
    weights = shapes.of(kernel) or (1,)
    is_depthwise = op.type.startswith("Depthwise")
    channels = max(math.prod(weights[-2:]) if is_depthwise else weights[-1], 1)
    pixels = shapes.elements(result) // channels
    flops = 2 * pixels * math.prod(weights)
    if is_depthwise:
        return Work(Kind.OTHER, moved, flops // 16)
    return Work(kind, moved, flops, _precision(op))
