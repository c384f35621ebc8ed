"""The table of how each op can be split. Most entries fill in a shared constructor's arguments.

An op that is not listed here is never split.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from memsaver.machine import signatures
from memsaver.machine.labels import Combine, Indexed, Labels, Shifted
from memsaver.machine.signatures import Signature, numbered
from memsaver.tf.private.op_facts import attribute, captured_constants
from memsaver.tf.splitting import images
from memsaver.tf.splitting.operands import NoRule, Operands, require
from memsaver.tf.splitting.sizes import Dims, is_known

# How many uniform values one increment of the Philox counter yields (random_distributions.h).
VALUES_PER_COUNT = {tf.float16: 4, tf.bfloat16: 4, tf.float32: 4, tf.float64: 2}
_PHILOX, _AUTO_SELECT = 1, 3  # algorithm ids; auto-select picks Philox on a CPU and on a GPU
_MOST_DRAWS = 256  # the most contiguous pieces of a random tensor that one chunk draws
# Each dtype represents every count below this exactly.
_EXACT_COUNTS = {tf.int32: 2**31, tf.int64: 2**63, tf.float32: 2**24, tf.float64: 2**53}


SIGNATURES: dict[str, Callable[[Operands], Signature]] = dict(images.SIGNATURES)

# For each of these ops, the index of the input that gives its output's shape.
SHAPE_INPUT = {
    "BroadcastTo": 1,
    "Fill": 0,
    "ScatterNd": 2,
    "Slice": 2,
    "StridedSliceGrad": 0,
    "Conv2DBackpropInput": 0,
    "Conv3DBackpropInputV2": 0,
    "DepthwiseConv2dNativeBackpropInput": 0,
    "AvgPoolGrad": 0,
    "AvgPool3DGrad": 0,
}


def _rule_of(names: str) -> Callable[[Callable[[Operands], Signature]], Callable]:
    def register(function: Callable[[Operands], Signature]) -> Callable:
        SIGNATURES.update(dict.fromkeys(names.split(), function))
        return function

    return register


_ELEMENTWISE_NAMES = (
    "Identity StopGradient PreventGradient Snapshot Cast ZerosLike OnesLike Abs Neg Square Sign "
    "Floor Ceil Round Rint Reciprocal Inv Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos "
    "Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Ndtri Lgamma Digamma Sigmoid Relu Relu6 "
    "LeakyRelu Elu Selu Softplus Softsign IsFinite IsNan IsInf LogicalNot Invert ReluGrad "
    "Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad SigmoidGrad "
    "SqrtGrad RsqrtGrad ReciprocalGrad InvGrad Add AddV2 AddN Sub Mul MulNoNan Div RealDiv "
    "DivNoNan FloorDiv FloorMod Pow Atan2 Xlogy Xlog1py Xdivy Maximum Minimum SquaredDifference "
    "Greater GreaterEqual Less LessEqual Equal NotEqual LogicalAnd LogicalOr BitwiseAnd BitwiseOr "
    "BitwiseXor LeftShift RightShift SelectV2 ClipByValue Real Imag Conj Angle ComplexAbs Complex"
)
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


@_rule_of(_ELEMENTWISE_NAMES)
def _elementwise(given: Operands) -> Signature:
    op = given.op
    # `==` on shapes that do not match gives a scalar, where other ops fail.
    if not attribute(op, "incompatible_shape_error", True):
        for a, b in zip(given.dims(0)[::-1], given.dims(1)[::-1], strict=False):
            require(given.unknowns.broadcast(a, b) is not None)
            given.unknowns.check_broadcast(a, b)
    takes_one_shape = op.type.endswith("Grad") or op.type in ("AddN", "ClipByValue")
    return signatures.elementwise(given.ranks(), broadcasts=not takes_one_shape)


@_rule_of("Bitcast")
def _bitcast(given: Operands) -> Signature:
    require(given.op.inputs[0].dtype.size == given.op.outputs[0].dtype.size)
    return _elementwise(given)


@_rule_of("Select")
def _select(given: Operands) -> Signature:
    return Signature([given.axes(slot) for slot in range(3)], [given.axes(1)])


@_rule_of("IdentityN")
def _identities(given: Operands) -> Signature:
    """Label the `IdentityN` of a custom gradient. Only tensors shaped like the first can be cut."""
    shapes = [[*map(given.unknowns.nominal, given.dims(s))] for s in range(len(given.all_dims))]
    labels = [
        tuple(a if shape == shapes[0] else (slot, a) for a in given.axes(slot))
        for slot, shape in enumerate(shapes)
    ]
    uncut = {label for each in labels for label in each} - {*labels[0]}
    return Signature(labels, labels, uncut=uncut, broadcasts=labels[0], hands_on=True)


def _channels(given: Operands) -> int:
    return 1 if given.op.get_attr("data_format").startswith(b"NC") else given.rank(0) - 1


@_rule_of("BiasAdd")
def _bias(given: Operands) -> Signature:
    return Signature([given.axes(0), (_channels(given),)], [given.axes(0)])


@_rule_of("BiasAddGrad")
def _bias_gradient(given: Operands) -> Signature:
    return Signature([given.axes(0)], [(_channels(given),)], Combine.SUM)


@_rule_of("L2Loss")
def _squares(given: Operands) -> Signature:
    return signatures.reduction(given.rank(0), given.axes(0), Combine.SUM)


@_rule_of("Sum Mean Max Min Any All Prod ArgMax ArgMin")
def _reduction(given: Operands) -> Signature:
    op, axes = given.op, given.axes(0)
    require(axes)
    reduced = {axis % len(axes) for axis in given.numbers(1)}
    combine = {
        "Sum": Combine.SUM,
        "Mean": None if op.outputs[0].dtype.is_integer else Combine.SUM,
        "Max": Combine.MAX,
        "Any": Combine.MAX,
        "Min": Combine.MIN,
        "All": Combine.MIN,
    }.get(op.type)
    keeps = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    found = signatures.reduction(len(axes), reduced, combine, keeps_axes=keeps)
    sizes = dict(found.sizes)
    for axis, (own, broadcast) in given.stretched.items():
        require(axis in axes and given.unknowns.equate(given.dims(0)[axis], broadcast))
        sizes[axis] = own
    return replace(found, sizes=sizes, broadcasts=given.stretched)


@_rule_of("Softmax LogSoftmax")
def _softmax(given: Operands) -> Signature:
    return signatures.along(given.ranks(), given.axes(0)[-1:])


@_rule_of("SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits")
def _cross_entropy(given: Operands) -> Signature:
    if given.op.type.startswith("Sparse"):
        return Signature([(0, 1), (0,)], [(0,), (0, 1)], uncut=[1])
    return Signature([(0, 1), (0, 1)], [(0,), (0, 1)], uncut=[1], broadcasts=(0, 1))


@_rule_of("TopKV2")
def _top(given: Operands) -> Signature:
    output = (*given.axes(0)[:-1], None)
    return Signature([output], [output, output])


@_rule_of("InTopKV2")
def _in_top(given: Operands) -> Signature:
    return Signature([(0, None), (0,)], [(0,)])


@_rule_of("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def _product(given: Operands) -> Signature:
    op = given.op
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        turns_left, turns_right = map(op.get_attr, names)
        equation = f"...{'ki' if turns_left else 'ik'},...{'jk' if turns_right else 'kj'}->...ij"
    if (found := signatures.einsum(equation, given.ranks())) is None:
        raise NoRule
    return replace(found, broadcasts=()) if op.type == "BatchMatMul" else found


@_rule_of("Transpose")
def _transpose(given: Operands) -> Signature:
    require(given.rank(0) == len(permutation := given.numbers(1)))
    return signatures.transpose(permutation)


@_rule_of("Reshape ExpandDims Squeeze")
def _reshape(given: Operands) -> Signature:
    op, dims = given.op, list(given.dims(0))
    if op.type == "ExpandDims":
        dims.insert(given.axis(1, len(dims) + 1), 1)
    elif op.type == "Squeeze":
        named = {axis % len(dims) for axis in op.get_attr("squeeze_dims")}
        require(named or all(map(is_known, dims)))
        named = named or {axis for axis, size in enumerate(dims) if size == 1}
        dims = [size for axis, size in enumerate(dims) if axis not in named]
    else:
        total, dims = math.prod(dims), given.sizes(1)
        if -1 in dims:
            rest = -math.prod(dims)
            if rest <= 0 or (size := given.unknowns.quotient(total, rest)) is None:
                raise NoRule
            dims[dims.index(-1)] = size
    return signatures.reshape(dims)


@_rule_of("Tile")
def _tile(given: Operands) -> Signature:
    pairs = list(enumerate(zip(given.dims(0), given.sizes(1), strict=True)))
    repeated = {axis for axis, (_, times) in pairs if times != 1}
    return Signature(
        [numbered(given.rank(0), but=repeated)],
        [given.axes(0)],
        uncut={axis for axis, (size, _) in pairs if axis in repeated and size != 1},
        sizes={axis: size * times for axis, (size, times) in pairs},
    )


@_rule_of("BroadcastTo")
def _broadcast(given: Operands) -> Signature:
    rank = len(shape := given.sizes(1))
    return signatures.broadcast(shape, range(rank - given.rank(0), rank))


@_rule_of("Fill")
def _fill(given: Operands) -> Signature:
    return signatures.broadcast(given.sizes(0))


@_rule_of("StatelessRandomUniformV2")
def _draw(given: Operands) -> Signature:
    require(given.numbers(3) in ([_PHILOX], [_AUTO_SELECT]) and given.dims(2) == (2,))
    require(given.op.outputs[0].dtype in VALUES_PER_COUNT)
    return replace(signatures.broadcast(given.sizes(0)), most_runs=_MOST_DRAWS, in_tiles=False)


@_rule_of("MatrixBandPart")
def _band(given: Operands) -> Signature:
    require(given.numbers(1) and given.numbers(2))
    return replace(signatures.along([given.rank(0)]), in_tiles=False)


@_rule_of("Cumsum")
def _running_sum(given: Operands) -> Signature:
    """Label a `Cumsum`. The summed axis can be cut only if the input is all ones.

    The result is then each element's position, which a chunk can compute without the other chunks.
    """
    op, axes = given.op, given.axes(0)
    axis = given.axis(1, len(axes))
    counts = given.unknowns.planned(given.dims(0)[axis]) < _EXACT_COUNTS.get(op.outputs[0].dtype, 0)
    counts = counts and not op.get_attr("reverse") and _is_all_ones(op.inputs[0])
    return replace(signatures.along([len(axes)], [] if counts else [axis]), in_tiles=not counts)


def _is_all_ones(tensor: tf.Tensor) -> bool:
    while tensor.op.type in ("Fill", "Identity", "Cast"):
        tensor = tensor.op.inputs[-1]
    if tensor.op.type == "Const" and tensor.op not in captured_constants(tensor.graph):
        return bool(np.all(tf.make_ndarray(tensor.op.get_attr("value")) == 1))
    return tensor.op.type == "OnesLike"


@_rule_of("ConcatV2")
def _concatenation(given: Operands) -> Signature:
    count = len(given.all_dims) - 1
    axis, parts = given.axis(count, given.rank(0)), [given.dims(slot) for slot in range(count)]
    *starts, size = _running_totals(given, [part[axis] for part in parts])
    return signatures.parts_of(_with_size(parts[0], axis, size), parts, {axis: starts}, joins=True)


@_rule_of("Split SplitV")
def _split(given: Operands) -> Signature:
    data, slot = (1, 0) if given.op.type == "Split" else (0, 2)
    whole, count = given.dims(data), len(given.op.outputs)
    axis = given.axis(slot, len(whole))
    require(given.op.type == "SplitV" or whole[axis] % count == 0)
    sizes = [whole[axis] // count] * count if given.op.type == "Split" else given.sizes(1)
    rest = given.unknowns.total(whole[axis], *(-size for size in sizes if size != -1))
    sizes = [rest if size == -1 else size for size in sizes]
    *starts, size = _running_totals(given, sizes)
    require(given.unknowns.equate(size, whole[axis]))
    found = signatures.parts_of(whole, [_with_size(whole, axis, n) for n in sizes], {axis: starts})
    return replace(found, inputs=[*[()] * data, *found.inputs])


def _running_totals(given: Operands, sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, given.unknowns.total, initial=0))


def _with_size(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


@_rule_of("Pack")
def _stack(given: Operands) -> Signature:
    axis = given.op.get_attr("axis") % (given.rank(0) + 1)
    return signatures.stack(given.rank(0), axis, len(given.all_dims))


@_rule_of("Unpack")
def _unstack(given: Operands) -> Signature:
    axis = given.op.get_attr("axis") % given.rank(0)
    return signatures.unstack(given.rank(0), axis, len(given.op.outputs))


@_rule_of("Pad PadV2")
def _pad(given: Operands) -> Signature:
    margins, part = given.sizes(1), given.dims(0)
    before, after = margins[::2], margins[1::2]
    whole = list(map(given.unknowns.total, before, part, after))
    starts = {axis: [before[axis]] for axis in given.axes(0) if before[axis] or after[axis]}
    return signatures.parts_of(whole, [part], starts, joins=True)


@_rule_of("Roll")
def _roll(given: Operands) -> Signature:
    axes = given.axes(0)
    return signatures.along([len(axes)], [axes[axis] for axis in given.numbers(2)])


@_rule_of("ReverseV2")
def _reverse(given: Operands) -> Signature:
    axes = given.axes(0)
    return signatures.along([len(axes)], [axes[axis] for axis in given.numbers(1)])


@_rule_of("Slice")
def _slice(given: Operands) -> Signature:
    whole, begins = given.dims(0), given.sizes(1)
    part = [
        given.unknowns.total(size, -begin) if length == -1 else length
        for size, begin, length in zip(whole, begins, given.sizes(2), strict=True)
    ]
    starts = {a: [begins[a]] for a in given.axes(0) if begins[a] or part[a] != whole[a]}
    return signatures.parts_of(whole, [part], starts)


@_rule_of("StridedSlice StridedSliceGrad")
def _strided_slice(given: Operands) -> Signature:
    """Label a strided slice or its gradient. An axis with a stride or an index is never cut.

    The axis of a range is named `("entry", i)`, for its index in the op's `begin` and `end`.
    """
    op, strides = given.op, given.numbers(3)
    is_gradient = op.type.endswith("Grad")
    dims = given.sizes(0) if is_gradient else given.dims(0)
    begin, end, dots, new, shrink = (
        op.get_attr(f"{name}_mask")
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    entries = [1 << index for index in range(len(strides))]
    named = sum(not (dots | new) & bit for bit in entries)
    whole: list[Hashable] = []
    part: list[Hashable] = []
    sizes: dict[Hashable, int] = {"one": 1}
    strided: list[Hashable] = []

    def take_whole(count: int) -> None:
        part.extend(labels := range(len(whole), len(whole) + count))
        whole.extend(labels)

    for index, bit in enumerate(entries):
        if dots & bit:
            take_whole(len(dims) - named)
        elif new & bit:
            part.append("one")
        elif begin & end & bit and strides[index] == 1 and not shrink & bit:
            take_whole(1)
        elif shrink & bit:
            sizes[label := ("indexed", index)] = dims[len(whole)]
            whole.append(label)
        else:
            size, name = dims[len(whole)], ("entry", index)
            first = None if begin & bit else given.sizes(1)[index]
            last = None if end & bit else given.sizes(2)[index]
            if strides[index] == 1:
                start, length = given.unknowns.sliced(size, first, last)
            else:
                require(all(is_known(each or 0) for each in (size, first, last)))
                start, length = 0, len(range(size)[first : last : strides[index]])
                strided.append(name)
            whole.append(Shifted(name, 0, size))
            part.append(Shifted(name, start, length))
            sizes |= {whole[-1]: size, part[-1]: length}
    take_whole(len(dims) - len(whole))
    uncut = [*strided, *(label for label in sizes if not isinstance(label, Shifted))]
    inputs: list[Labels] = [(), (), (), (), tuple(part)] if is_gradient else [tuple(whole)]
    return Signature(inputs, [tuple(whole if is_gradient else part)], None, uncut, sizes)


@_rule_of("GatherV2")
def _gather(given: Operands) -> Signature:
    require((shared := given.op.get_attr("batch_dims")) >= 0)
    return signatures.gather(given.rank(0), given.rank(1), given.axis(2, given.rank(0)), shared)


@_rule_of("GatherNd ScatterNd")
def _by_coordinates(given: Operands) -> Signature:
    """Label a lookup by rows of coordinates, or the scatter that is its gradient."""
    is_gather = given.op.type == "GatherNd"
    table = given.dims(0) if is_gather else given.sizes(2)
    *rows, depth = given.dims(1 if is_gather else 0)
    require(0 < depth <= len(table))
    dtype = given.op.outputs[0].dtype
    combine = None if dtype.is_bool or "float8" in dtype.name else Combine.SUM  # as they cannot add
    in_table = (*map(Indexed, range(depth)), *range(depth, len(table)))
    indices = tuple(("row", axis) for axis in range(len(rows)))
    moved, planned = (*indices, *in_table[depth:]), given.unknowns.planned
    is_sparse = signatures.is_sparse_lookup(
        planned(math.prod(table[:depth])), planned(math.prod(rows))
    )
    uncut = () if is_sparse else in_table[:depth]
    if is_gather:
        return Signature([in_table, (*indices, None)], [moved], combine, uncut)
    sizes = dict[Hashable, int](zip(in_table, table, strict=True))
    return Signature([(*indices, None), moved], [in_table], combine, uncut, sizes)


@_rule_of("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _frozen_norm(given: Operands) -> Signature:
    """Label a batch normalization with given statistics, which treats each element alone."""
    require(not given.op.get_attr("is_training"))
    channels = (_channels(given),)
    reserve = [()] * (len(given.op.outputs) - 5)
    return Signature([given.axes(0), *[channels] * 4], [given.axes(0), *[channels] * 4, *reserve])


@_rule_of("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _frozen_norm_gradient(given: Operands) -> Signature:
    require(not given.op.get_attr("is_training"))
    axes, channels = given.axes(0), (_channels(given),)
    unused = [(None,) * tensor.shape.rank for tensor in given.op.outputs[3:]]
    return Signature(
        [axes, axes, *[channels] * 3], [axes, channels, channels, *unused], Combine.SUM
    )


@_rule_of("Cumprod CumulativeLogsumexp")
def _running(given: Operands) -> Signature:
    return signatures.along([given.rank(0)], [given.axis(1, given.rank(0))])


@_rule_of("UnsortedSegmentSum")
def _segment_sum(given: Operands) -> Signature:
    output, (count,) = ("segment", *given.axes(0)[given.rank(1) :]), given.sizes(2)
    inputs = [given.axes(0), given.axes(1)]
    return Signature(inputs, [output], Combine.SUM, ["segment"], {"segment": count})


@_rule_of("OneHot")
def _one_hot(given: Operands) -> Signature:
    axes, (depth,) = given.axes(0), given.sizes(1)
    axis = given.op.get_attr("axis") % (len(axes) + 1)
    output = (*axes[:axis], "class", *axes[axis:])
    return Signature([axes], [output], None, ["class"], {"class": depth})
