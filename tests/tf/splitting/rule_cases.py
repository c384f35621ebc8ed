"""One call of each op that has a split rule, for operands of any dtype.

A case takes `t`: `t(*shape)` is an operand, `t.positive(*shape)` one that may be a divisor or an
exponent, and `t.indices(shape, count)` holds indices. `t.ints(...)` is a constant of axes or sizes.
"""

import tensorflow as tf

raw = tf.raw_ops

BOX = (3, 4, 5)
IMAGES, VOLUMES = (3, 4, 4, 4), (3, 2, 4, 4, 4)
POOLED_IMAGES, POOLED_VOLUMES = (3, 2, 2, 4), (3, 1, 2, 2, 4)
WINDOW_2D, WINDOW_3D = [1, 2, 2, 1], [1, 2, 2, 2, 1]
FILTER_2D, FILTER_3D, FILTER_DEPTHWISE = (2, 2, 4, 4), (2, 2, 2, 4, 4), (2, 2, 4, 1)


def call(name, *arguments, **attrs):
    """`tf.raw_ops` takes only keywords, whose names differ from op to op."""
    return getattr(raw, name).__wrapped__(*arguments, **attrs)


def same(names, case):
    return {name: lambda t, name=name: case(name, t) for name in names.split()}


def reduction(name, t):
    return [call(name, t(*BOX), t.ints([0, -1])), call(name, t(*BOX), t.ints(1), keep_dims=True)]


def draw(t):
    key, counter = raw.StatelessRandomGetKeyCounter(seed=t.indices((2,), 99))
    return call("StatelessRandomUniformV2", t.ints(BOX), key, counter, 3, t.dtype)


def pool(name, *operands):
    window = WINDOW_3D if "3D" in name else WINDOW_2D
    return call(name, *operands, window, window, "VALID")


def max_pool_gradient(name, t, shape):
    given = t(*shape)
    pooled = pool(name.removesuffix("Grad"), given)
    return pool(name, given, pooled, t(*pooled.shape))


def convolutions(name, data, weights, result, window):
    """A convolution and its two gradients."""
    suffix, attrs = "V2" if "3D" in name else "", {"strides": window, "padding": "VALID"}
    for_input, for_filter = f"{name}BackpropInput{suffix}", f"{name}BackpropFilter{suffix}"
    return {
        name: lambda t: call(name, t(*data), t(*weights), **attrs),
        for_input: lambda t: call(for_input, data, t(*weights), t(*result), **attrs),
        for_filter: lambda t: call(for_filter, t(*data), weights, t(*result), **attrs),
    }


def frozen_norm(name, t):
    return call(name, t(*IMAGES), *[tf.constant([0.5, 1, 2, 3])] * 4, is_training=False)[0]


def frozen_norm_gradient(name, t):
    statistics = [tf.constant([0.5, 1, 2, 3])] * (3 + name.endswith("V3"))
    return call(name, t(*IMAGES), t(*IMAGES), *statistics, is_training=False)[:3]


def strided(t):
    return {
        "begin": t.ints([0, 0, 1]),
        "end": t.ints([0, 0, 5]),
        "strides": t.ints([1, 1, 2]),
        "begin_mask": 3,
        "end_mask": 3,
    }


CASES = {
    **same(
        "Identity StopGradient PreventGradient Snapshot ZerosLike OnesLike Abs Neg Square Sign "
        "Floor Ceil Round Rint Reciprocal Inv Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos "
        "Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Ndtri Lgamma Digamma Sigmoid Relu "
        "Relu6 LeakyRelu Elu Selu Softplus Softsign IsFinite IsNan IsInf LogicalNot Invert Conj "
        "L2Loss Softmax LogSoftmax BiasAddGrad",
        lambda name, t: call(name, t(*BOX)),
    ),
    **same(
        "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad "
        "SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad",
        lambda name, t: call(name, t(*BOX), t(*BOX)),
    ),
    **same(
        "Add AddV2 Sub Mul MulNoNan DivNoNan Atan2 Xlogy Xlog1py Xdivy Maximum Minimum "
        "SquaredDifference Greater GreaterEqual Less LessEqual Equal NotEqual LogicalAnd LogicalOr "
        "BitwiseAnd BitwiseOr BitwiseXor",
        lambda name, t: call(name, t(*BOX), t(4, 1)),
    ),
    **same(
        "Div RealDiv FloorDiv FloorMod Pow LeftShift RightShift",
        lambda name, t: call(name, t(*BOX), t.positive(4, 1)),
    ),
    **same("Real Imag Angle ComplexAbs", lambda name, t: call(name, t(*BOX), t.dtype.real_dtype)),
    "Complex": lambda t: call(
        "Complex", t(*BOX), t(4, 1), tf.complex128 if t.dtype == tf.float64 else tf.complex64
    ),
    "Cast": lambda t: [
        call("Cast", t.positive(*BOX), tf.float32),
        call("Cast", tf.cast(t.indices(BOX, 9), tf.float32), t.dtype),
    ],
    "Bitcast": lambda t: call(
        "Bitcast", t(*BOX), f"int{8 * t.dtype.size}".replace("int128", "complex128")
    ),
    "AddN": lambda t: call("AddN", [t(*BOX), t(*BOX), t(*BOX)]),
    "IdentityN": lambda t: call("IdentityN", [t(*BOX), t(*BOX)]),
    "ClipByValue": lambda t: call("ClipByValue", t(*BOX), t.positive(), t.positive(*BOX)),
    "Select": lambda t: call("Select", t.indices((3,), 2) > 0, t(*BOX), t(*BOX)),
    "SelectV2": lambda t: call("SelectV2", t.indices((4, 1), 2) > 0, t(*BOX), t()),
    "BiasAdd": lambda t: call("BiasAdd", t(*BOX), t(5)),
    **same("Sum Mean Max Min Any All Prod", reduction),
    **same("ArgMax ArgMin", lambda name, t: call(name, t(*BOX), t.ints(1))),
    "SparseSoftmaxCrossEntropyWithLogits": lambda t: call(
        "SparseSoftmaxCrossEntropyWithLogits", t(5, 4), t.indices((5,), 4)
    ),
    "SoftmaxCrossEntropyWithLogits": lambda t: call(
        "SoftmaxCrossEntropyWithLogits", t(5, 4), t(5, 4)
    ),
    "TopKV2": lambda t: call("TopKV2", t(*BOX), 2),
    "InTopKV2": lambda t: call("InTopKV2", t(5, 4), t.indices((5,), 4), t.ints(2)),
    "MatMul": lambda t: call("MatMul", t(3, 4), t(5, 4), transpose_b=True),
    "BatchMatMul": lambda t: call("BatchMatMul", t(*BOX), t(3, 4, 3), adj_x=True),
    "BatchMatMulV2": lambda t: call("BatchMatMulV2", t(*BOX), t(1, 3, 5), adj_y=True),
    "BatchMatMulV3": lambda t: call(
        "BatchMatMulV3", t(*BOX), t(5, 3), tf.int32 if t.dtype in (tf.int8, tf.uint8) else t.dtype
    ),
    "Einsum": lambda t: call("Einsum", [t(*BOX), t(5, 3, 3)], "abc,cda->dab"),
    "Transpose": lambda t: call("Transpose", t(*BOX), t.ints([2, 0, 1])),
    "Reshape": lambda t: call("Reshape", t(*BOX), t.ints([-1, 5])),
    "ExpandDims": lambda t: call("ExpandDims", t(*BOX), t.ints(1)),
    "Squeeze": lambda t: call("Squeeze", t(3, 1, 5)),
    "Tile": lambda t: call("Tile", t(3, 1, 5), t.ints([1, 3, 2])),
    "BroadcastTo": lambda t: call("BroadcastTo", t(4, 1), t.ints(BOX)),
    "Fill": lambda t: call("Fill", t.ints(BOX), t()),
    "StatelessRandomUniformV2": draw,
    "MatrixBandPart": lambda t: call("MatrixBandPart", t(*BOX), t.ints(1), t.ints(0)),
    "Cumsum": lambda t: [
        call("Cumsum", operand, t.ints(1)) for operand in (t(*BOX), tf.constant(1, t.dtype, BOX))
    ],
    "ConcatV2": lambda t: call("ConcatV2", [t(*BOX), t(3, 2, 5)], t.ints(1)),
    "Split": lambda t: call("Split", 1, t(*BOX), 2),
    "SplitV": lambda t: call("SplitV", t(*BOX), t.ints([2, -1]), 2, 2),
    "Pack": lambda t: call("Pack", [t(*BOX), t(*BOX)], 1),
    "Unpack": lambda t: call("Unpack", t(*BOX), 4, 1),
    "Pad": lambda t: call("Pad", t(*BOX), t.ints([[0, 0], [1, 2], [0, 0]])),
    "PadV2": lambda t: call("PadV2", t(*BOX), t.ints([[0, 0], [1, 2], [0, 0]]), t()),
    "MirrorPad": lambda t: call("MirrorPad", t(*BOX), t.ints([[0, 0], [1, 2], [0, 0]]), "REFLECT"),
    "MirrorPadGrad": lambda t: call(
        "MirrorPadGrad", t(*BOX), t.ints([[0, 0], [1, 0], [0, 0]]), "SYMMETRIC"
    ),
    **same("Cumprod CumulativeLogsumexp", lambda name, t: call(name, t(*BOX), t.ints(1))),
    **same("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", frozen_norm),
    **same("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", frozen_norm_gradient),
    "GatherNd": lambda t: call("GatherNd", t(7, 8, 3), t.indices((3, 2), 7)),
    "ScatterNd": lambda t: call("ScatterNd", t.indices((3, 2), 7), t(3, 3), t.ints([7, 8, 3])),
    "ResizeBicubic": lambda t: call("ResizeBicubic", t(*IMAGES), [6, 6]),
    "ResizeBicubicGrad": lambda t: call("ResizeBicubicGrad", tf.ones(POOLED_IMAGES), t(*IMAGES)),
    "SpaceToBatchND": lambda t: call("SpaceToBatchND", t(*BOX), t.ints([2]), t.ints([[1, 1]])),
    "BatchToSpaceND": lambda t: call("BatchToSpaceND", t(6, 2, 5), t.ints([2]), t.ints([[1, 0]])),
    "Roll": lambda t: call("Roll", t(*BOX), t.ints([3]), t.ints([1])),
    "ReverseV2": lambda t: call("ReverseV2", t(*BOX), t.ints([1])),
    "Slice": lambda t: call("Slice", t(*BOX), t.ints([0, 1, 0]), t.ints([-1, 2, 5])),
    "StridedSlice": lambda t: raw.StridedSlice(input=t(*BOX), **strided(t)),
    "StridedSliceGrad": lambda t: raw.StridedSliceGrad(
        shape=t.ints(BOX), dy=t(3, 4, 2), **strided(t)
    ),
    "GatherV2": lambda t: call("GatherV2", t(*BOX), t.indices((3, 3), 4), t.ints(1), 1),
    "UnsortedSegmentSum": lambda t: call(
        "UnsortedSegmentSum", t(*BOX), t.indices((3, 4), 2), t.ints(3)
    ),
    "OneHot": lambda t: call("OneHot", t.indices((3, 5), 4), 4, t(), t(), 1),
    **convolutions("Conv2D", IMAGES, FILTER_2D, POOLED_IMAGES, WINDOW_2D),
    **convolutions("Conv3D", VOLUMES, FILTER_3D, POOLED_VOLUMES, WINDOW_3D),
    **convolutions("DepthwiseConv2dNative", IMAGES, FILTER_DEPTHWISE, POOLED_IMAGES, WINDOW_2D),
    **same("MaxPool AvgPool", lambda name, t: pool(name, t(*IMAGES))),
    **same("MaxPool3D AvgPool3D", lambda name, t: pool(name, t(*VOLUMES))),
    "MaxPoolGrad": lambda t: max_pool_gradient("MaxPoolGrad", t, IMAGES),
    "MaxPool3DGrad": lambda t: max_pool_gradient("MaxPool3DGrad", t, VOLUMES),
    "AvgPoolGrad": lambda t: pool("AvgPoolGrad", IMAGES, t(*POOLED_IMAGES)),
    "AvgPool3DGrad": lambda t: pool("AvgPool3DGrad", VOLUMES, t(*POOLED_VOLUMES)),
    **same(
        "ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad",
        lambda name, t: call(name, t(*IMAGES), [3, 5]),
    ),
    "ResizeBilinearGrad": lambda t: call(
        "ResizeBilinearGrad", tf.cast(t.indices(POOLED_IMAGES, 9), tf.float32), t(*IMAGES)
    ),
    **same("DepthToSpace SpaceToDepth", lambda name, t: call(name, t(*IMAGES), 2)),
}
