"""The split rules of ATen ops that slide a kernel over images: convolutions, pooling and resizing.

Each can be cut between images, and all but adaptive pooling into tiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from memsaver.machine.labels import Combine, Labels, Sliding
from memsaver.machine.signatures import Signature
from memsaver.machine.sliding import Kernel, slid, slid_back_to_maxima
from memsaver.torch.operands import Operands

# The neighbours on each side that a resize mixes.
_RADII = {
    **{f"{name}{n}d": 0 for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), 1),
    "upsample_bicubic2d": 2,
}


def only_images(rank: int) -> Labels:
    return (0, *[None] * (rank - 1))


def _is_backward(given: Operands) -> bool:
    return given.op.kind.endswith("backward")


def _spatial_axes(given: Operands) -> range:
    """Return the last axes, of which an op such as `avg_pool2d` has as many as its name says."""
    rank = len(given.inputs[0])
    return range(rank - int(next(filter(str.isdigit, given.op.kind))), rank)


def _each(given: Operands, name: str, axes: range, default: Sequence[int] = (1,)) -> list[int]:
    """Return an argument's number for each axis. One number stands for all."""
    found = given.op.template.get(name) or default
    found = [found] if isinstance(found, int) else list(found)
    return found * len(axes) if len(found) == 1 else found


def _kernels(
    given: Operands, axes: range, sizes: Sequence[int], strides: Sequence[int]
) -> dict[int, Kernel]:
    margins, dilations = _each(given, "padding", axes, [0]), _each(given, "dilation", axes)
    return dict(zip(axes, map(Kernel.of, sizes, strides, margins, dilations), strict=True))


def _convolution(given: Operands) -> Signature:
    source = given.shape("input")
    axes, others = range(2, len(source)), only_images(len(source))
    kernels = _kernels(given, axes, given.shape("weight")[2:], _each(given, "stride", axes))
    if given["transposed"]:
        kernels = {axis: kernel.transposed() for axis, kernel in kernels.items()}
    if not _is_backward(given):
        read, made = slid(kernels, source, given.outputs[0], others)
        return given.labelled({"input": read}, [made])
    result, wanted = given.shape("grad_output"), given.op.template.get("output_mask")
    read, counted = slid(kernels, source, result, others)
    back, made = slid({a: k.transposed() for a, k in kernels.items()}, result, source, others)
    if wanted[0]:
        counted = tuple(replace(k, is_counted=True) if isinstance(k, Sliding) else k for k in back)
    inputs = {"input": read if wanted[1] else made, "grad_output": counted}
    return given.labelled(inputs, [made], Combine.SUM)


def _pooling(given: Operands) -> Signature:
    source, axes = given.shape("self"), _spatial_axes(given)
    sizes, others = _each(given, "kernel_size", axes), only_images(len(source))
    kernels = _kernels(given, axes, sizes, _each(given, "stride", axes, sizes))
    if not _is_backward(given):
        read, made = slid(kernels, source, given.outputs[0], others)
        return given.labelled({"self": read}, [made, made])
    result = given.shape("grad_output")
    if given.op.kind.startswith("max"):
        read, back, made = slid_back_to_maxima(kernels, source, result, others)
        return given.labelled({"self": read, "grad_output": back, "indices": back}, [made])
    # The count of an average may leave out what lies beyond an edge.
    has_edges = given["ceil_mode"] or any(_each(given, "padding", axes, [0]))
    kernels = {
        a: k.transposed_at_edges() if has_edges else k.transposed() for a, k in kernels.items()
    }
    back, made = slid(kernels, result, source, others)
    return given.labelled({"self": made, "grad_output": back}, [made])


def _resize(given: Operands) -> Signature:
    (source,), (result,), kernels = given.inputs, given.outputs, dict[int, Kernel | None]()
    radius = _RADII[given.op.kind.removesuffix("_backward")]
    scales = [given[name] for name in given.op.template.facts.names if name.startswith("scale")]
    for axis, scale in zip(_spatial_axes(given), scales, strict=True):
        before, after = (source[axis], result[axis])[:: -1 if _is_backward(given) else 1]
        is_even = not given["align_corners"] and scale in (None, after / before)
        kernel = Kernel.of_resize(before, after, radius) if is_even else None
        if kernel and _is_backward(given):
            kernel = kernel.transposed_at_edges() if radius > 1 else kernel.transposed()
        kernels[axis] = kernel
    read, made = slid(kernels, source, result, only_images(len(source)))
    return Signature([read], [made])


def _mirror(given: Operands) -> Signature:
    margins, axes = given.op.template.get("padding"), reversed(_spatial_axes(given))
    kernels = {
        axis: Kernel.of_mirror(*pair, is_gradient=_is_backward(given)) if min(pair) >= 0 else None
        for axis, *pair in zip(axes, margins[::2], margins[1::2], strict=True)
    }
    read, made = slid(kernels, given.inputs[0], given.outputs[0], only_images(len(given.inputs[0])))
    return Signature([read, made][: len(given.inputs)], [made])


def _shuffle(given: Operands) -> Signature:
    (source,), (result,), is_finer = given.inputs, given.outputs, given.op.kind == "pixel_shuffle"
    factor, rank = given.number("upscale_factor" if is_finer else "downscale_factor"), len(source)
    kernel = Kernel.of(factor, factor)
    kernels = dict.fromkeys((rank - 2, rank - 1), kernel.transposed() if is_finer else kernel)
    read, made = slid(kernels, source, result, only_images(rank) if rank > 3 else (None,) * 3)
    return Signature([read], [made])


def _adaptive_pooling(given: Operands) -> Signature:
    labels = only_images(len(given.inputs[0]))
    return Signature([labels] * len(given.inputs), [labels] * len(given.outputs))


_RULES = {
    "convolution": _convolution,
    "avg_pool{}d max_pool{}d_with_indices": _pooling,
    "adaptive_max_pool{}d _adaptive_avg_pool{}d": _adaptive_pooling,
    "reflection_pad{}d replication_pad{}d": _mirror,
    "pixel_shuffle pixel_unshuffle": _shuffle,
    " ".join(_RADII): _resize,
}
SIGNATURES: dict[str, Callable[[Operands], Signature]] = {
    name.format(dimensions) + suffix: rule
    for names, rule in _RULES.items()
    for name in names.split()
    for dimensions in (1, 2, 3)
    for suffix in ("", "_backward")
}
