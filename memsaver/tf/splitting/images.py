"""The split rules of ops that slide a kernel over images: convolutions, pooling and resizing.

Each can be cut between images, and into tiles.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from memsaver.machine.labels import Combine, Labels, Repeated, Sliding
from memsaver.machine.signatures import Signature, numbered
from memsaver.machine.sliding import Kernel, slid, slid_back_to_maxima
from memsaver.tf.private.op_facts import attribute
from memsaver.tf.splitting.operands import Operands, require
from memsaver.tf.splitting.sizes import Dims, is_known

# The neighbours on each side that a resize mixes.
_RADII = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}


def _spatial_axes(given: Operands, rank: int) -> range:
    is_first = attribute(given.op, "data_format", b"").startswith(b"NC")
    require(attribute(given.op, "data_format", b"") != b"NCHW_VECT_C")
    return range(2, rank) if is_first else range(1, rank - 1)


def _only_images(rank: int) -> Labels:
    return (0, *[None] * (rank - 1))


def _kernels(given: Operands, source: Dims, filters: Sequence[int] = ()) -> tuple[dict, Dims]:
    """Return the kernel on each spatial axis, and the result's sizes on those axes.

    With no `filters`, the op is a pooling. See `GetWindowedOutputSizeVerbose` in TensorFlow.
    """
    op, axes = given.op, _spatial_axes(given, len(source))
    strides, dilations = op.get_attr("strides"), attribute(op, "dilations", [1] * len(source))
    require(strides[0] == 1 and attribute(op, "ksize", [1])[0] == 1 and all(map(is_known, filters)))
    sizes = filters or [op.get_attr("ksize")[axis] for axis in axes]
    margins = attribute(op, "explicit_paddings", None) or [0] * 2 * len(source)
    kernels, result = {}, list(source)
    for axis, size in zip(axes, sizes, strict=False):
        stride, span, length = strides[axis], (size - 1) * dilations[axis], source[axis]
        before, after = margins[2 * axis : 2 * axis + 2]
        kernel = Kernel(stride, -before, span - before)
        if op.get_attr("padding") == b"SAME":
            # The padding depends on what the stride leaves over, which may be unknown.
            rests = [(length - 1) % stride] if is_known(length) else [0, stride - 1]
            befores = [max(span - rest, 0) // 2 for rest in rests]
            kernel, before, after = Kernel(stride, -befores[0], span - befores[-1]), 0, span
        kernels[axis] = kernel
        result[axis] = given.unknowns.strided(length, before + after - span + stride - 1, stride)
    return kernels, tuple(result)


def _signature(inputs: Sequence[Labels], output: Labels, dims: Sequence[int] = ()) -> Signature:
    """Return the signature of an op with one output. `dims` are its sizes, if the op knows all."""
    uncut = {axis: ("size", axis) for axis in range(len(dims)) if output[axis] is None}
    labels = tuple(uncut.get(axis, label) for axis, label in enumerate(output))
    sizes: dict[Hashable, int] = {k: k.length for k in labels if isinstance(k, Sliding)}
    sizes.update(zip(labels, dims, strict=False))
    return Signature(inputs, [labels], None, set(uncut.values()), sizes)


def _forward(given: Operands) -> Signature:
    source = given.dims(0)
    kernels, result = _kernels(given, source, given.dims(1)[:-2] if len(given.all_dims) > 1 else ())
    read, made = slid(kernels, source, result, _only_images(len(source)))
    return _signature([read], made)


def _input_gradient(given: Operands) -> Signature:
    """Label the gradient of a convolution or of an average, whose first input is the shape."""
    last, source = len(given.all_dims) - 1, tuple(given.sizes(0))
    require(len(source) == given.rank(last))
    kernels, _ = _kernels(given, source, given.dims(1)[:-2] if last > 1 else ())
    # An average leaves the padding out of its count.
    has_edges = last == 1 and given.op.get_attr("padding") == b"SAME"
    back = {a: k.transposed_at_edges() if has_edges else k.transposed() for a, k in kernels.items()}
    read, made = slid(back, given.dims(last), source, _only_images(len(source)))
    return _signature([*[()] * last, read], made, source)


def _filter_gradient(given: Operands) -> Signature:
    source, filters = given.dims(0), given.numbers(1)
    require(len(source) == given.rank(2))
    kernels, _ = _kernels(given, source, filters[:-2])
    read, counted = slid(kernels, source, given.dims(2), _only_images(len(source)))
    sizes: dict[Hashable, int] = {("filter", axis): size for axis, size in enumerate(filters)}
    return Signature([read, (), counted], [tuple(sizes)], Combine.SUM, sizes, sizes)


def _maximum_gradient(given: Operands) -> Signature:
    source, result = given.dims(0), given.dims(1)
    require(len(source) == len(result))
    kernels, _ = _kernels(given, source)
    read, pooled, made = slid_back_to_maxima(kernels, source, result, _only_images(len(source)))
    return _signature([read, pooled, pooled], made, source)


def _resize(given: Operands) -> Signature:
    op, source = given.op, given.dims(0)
    name = op.type.removesuffix("Grad")
    is_like_an_input = name != op.type and name != "ResizeNearestNeighbor"
    sizes = given.dims(1)[1:3] if is_like_an_input else given.sizes(1)
    require(len(source) == 4 and len(sizes) == 2)
    result, kernels = (source[0], *sizes, source[3]), dict[int, Kernel | None]()
    for axis in (1, 2):
        old, new = (source[axis], result[axis])[:: 1 if name == op.type else -1]
        kernel = None if op.get_attr("align_corners") else Kernel.of_resize(old, new, _RADII[name])
        if kernel and name != op.type:
            kernel = kernel.transposed_at_edges() if _RADII[name] > 1 else kernel.transposed()
        kernels[axis] = kernel
    read, made = slid(kernels, source, result, _only_images(4))
    return _signature([read, made][: 1 + is_like_an_input], made, result)


def _between_depth_and_space(given: Operands) -> Signature:
    source, block = given.dims(0), given.op.get_attr("block_size")
    axes, result, kernel = _spatial_axes(given, len(source)), list(source), Kernel.of(block, block)
    is_finer = given.op.type == "DepthToSpace"
    for axis in axes:
        result[axis] = (
            source[axis] * block if is_finer else given.unknowns.strided(source[axis], 0, block)
        )
    kernels = dict.fromkeys(axes, kernel.transposed() if is_finer else kernel)
    read, made = slid(kernels, source, result, _only_images(len(source)))
    return _signature([read], made)


def _around_a_dilated_convolution(given: Operands) -> Signature:
    """Label an op that makes an image of each position in a block, or the op that undoes that."""
    blocks, source, is_back = given.numbers(1), given.dims(0), given.op.type == "BatchToSpaceND"
    times, margins, result, kernels = math.prod(blocks), given.sizes(2), list(source), {}
    require(not is_back or source[0] % times == 0)
    for axis, block in enumerate(blocks, start=1):
        before, after = margins[2 * axis - 2 : 2 * axis]
        require(is_known(before) and is_known(after))
        kernel = Kernel.of(block, block, before)
        kernels[axis] = kernel.transposed() if is_back else kernel
        result[axis] = (
            given.unknowns.total(source[axis] * block, -before - after)
            if is_back
            else given.unknowns.strided(source[axis], before + after, block)
        )
    read, made = slid(kernels, source, result, _only_images(len(source)))
    images = (Repeated(0, times), 0)[:: 1 if is_back else -1]
    found = _signature([(images[0], *read[1:])], (images[1], *made[1:]))
    count = source[0] // times if is_back else source[0] * times
    return replace(found, sizes={**found.sizes, images[1]: count})


def _mirror(given: Operands) -> Signature:
    source, margins, is_gradient = given.dims(0), given.sizes(1), given.op.type.endswith("Grad")
    result, kernels = list(source), dict[int, Kernel | None]()
    for axis, pair in enumerate(zip(margins[::2], margins[1::2], strict=True)):
        if any(pair):
            result[axis] = given.unknowns.total(
                source[axis], *(-n if is_gradient else n for n in pair)
            )
            are_known = all(map(is_known, pair))
            kernels[axis] = Kernel.of_mirror(*pair, is_gradient=is_gradient) if are_known else None
    read, made = slid(kernels, source, result, numbered(len(source)))
    return _signature([read], made, result)


_RULES = {
    "Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D": _forward,
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": _input_gradient,
    "AvgPoolGrad AvgPool3DGrad": _input_gradient,
    "Conv2DBackpropFilter Conv3DBackpropFilterV2": _filter_gradient,
    "DepthwiseConv2dNativeBackpropFilter": _filter_gradient,
    "MaxPoolGrad MaxPool3DGrad": _maximum_gradient,
    " ".join(f"{name} {name}Grad" for name in _RADII): _resize,
    "DepthToSpace SpaceToDepth": _between_depth_and_space,
    "SpaceToBatchND BatchToSpaceND": _around_a_dilated_convolution,
    "MirrorPad MirrorPadGrad": _mirror,
}
SIGNATURES: dict[str, Callable[[Operands], Signature]] = {
    name: rule for names, rule in _RULES.items() for name in names.split()
}
