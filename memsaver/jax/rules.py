"""The table of how each primitive can be split. Most entries fill in a shared constructor."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from memsaver.jax import body_axes, cudnn, draws, indexing, primitives
from memsaver.jax.program import Op, Program
from memsaver.machine import signatures
from memsaver.machine.labels import Combine, Grouped, Labels, Rule
from memsaver.machine.signatures import Signature, numbered
from memsaver.machine.sliding import Kernel, slid, slid_back_to_maxima, with_kernels

Shape = tuple[int, ...]
_COMBINES = {
    "reduce_sum": Combine.SUM,
    "reduce_max": Combine.MAX,
    "reduce_min": Combine.MIN,
    "reduce_or": Combine.OR,
    "reduce_and": Combine.AND,
}


def rule_of(program: Program, op: Op) -> Rule | None:
    """Return the op's split rule, or `None` if it cannot be split.

    The rule labels the op's own operands. `splittable.node_rule` extends it through fused ops.
    """
    if op.run or op.has_effects or primitives.draws_unseen(op.kind, op.params):
        return None
    if op.kind in body_axes.KINDS:
        return _for_chunks_alone(body_axes.rule_from_bodies(program, op, rule_of))
    if op.kind in primitives.CUDNN_LSTM:
        return _for_chunks_alone(cudnn.lstm_rule(program, op))
    is_attention = op.kind in primitives.CUDNN_ATTENTION
    if not (op.kind in SIGNATURES or is_attention):
        return None
    inputs, outputs = ([program.shape(v) for v in values] for values in (op.inputs, op.outputs))
    used = inputs[:3] if is_attention else inputs
    if op.kind in ("concatenate", "pad"):  # they take empty operands
        used = outputs
    if not all(map(program.is_array, op.inputs + op.outputs)) or 0 in map(math.prod, used):
        return None
    if is_attention:
        return _for_chunks_alone(cudnn.attention_rule(op, inputs, outputs))
    signature = SIGNATURES[op.kind](op, inputs, outputs)
    return signature.rule(inputs, outputs) if signature else None


def _for_chunks_alone(rule: Rule | None) -> Rule | None:
    return rule and replace(rule, in_tiles=False)


def _along(touched: Callable[[Op, list[Shape]], Collection[int]]) -> Callable:
    """Return a `SIGNATURES` entry that splits an op along any axis but those `touched` returns."""
    return lambda op, inputs, outputs: signatures.along(
        list(map(len, inputs)), touched(op, inputs + outputs), outputs=len(outputs)
    )


def _resized(op: Op, shapes: list[Shape]) -> set[int]:
    return {
        axis
        for axis, sizes in enumerate(zip(*filter(None, shapes), strict=True))
        if len(set(sizes)) > 1
    }


def _slice(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    starts, strides = op.params["start_indices"], op.params["strides"] or ()
    axes = {axis: [starts[axis]] for axis in _resized(op, inputs + outputs)}
    kernels = {a: Kernel(n, starts[a], starts[a]) for a, n in enumerate(strides) if n != 1}
    return with_kernels(
        signatures.parts_of(inputs[0], outputs, axes), kernels, inputs[0], outputs[0]
    )


def _pad(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    paddings = list(enumerate(op.params["padding_config"]))
    starts = {axis: [padding[0]] for axis, padding in paddings if any(padding)}
    kernels = {a: Kernel.of(1, 1, low, gap=1 + holes) for a, (low, _, holes) in paddings if holes}
    found = signatures.parts_of(outputs[0], inputs[:1], starts, joins=True)
    return with_kernels(found, kernels, inputs[0], outputs[0])


def _joined(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    joins = op.kind == "concatenate"
    (whole,), parts = (outputs, inputs) if joins else (inputs, outputs)
    axis = op.params["dimension" if joins else "axis"]
    starts = list(itertools.accumulate((part[axis] for part in parts), initial=0))
    return signatures.parts_of(whole, parts, {axis: starts}, joins=joins)


def _tile(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    is_aligned = len(inputs[0]) == len(outputs[0])
    return _along(_resized)(op, inputs, outputs) if is_aligned else None


def _on_each_matrix(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    count = len(inputs[0]) - primitives.LINEAR_ALGEBRA[op.kind]

    def labels(shape: Shape) -> Labels:
        return numbered(len(shape), but=range(count, len(shape)))

    return Signature(list(map(labels, inputs)), list(map(labels, outputs)))


def _transformed(op: Op, shapes: list[Shape]) -> range:
    return range(len(shapes[0]) - len(op.params["fft_lengths"]), len(shapes[0]))


def _pooling(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    names = ("window_dimensions", "window_strides", "padding", "window_dilation", "base_dilation")
    (result,), axes = outputs, numbered(len(outputs[0]))
    settings = zip(*(op.params.get(name, [1] * len(axes)) for name in names), strict=True)
    kernels = {
        axis: Kernel.of(size, stride, padding[0], dilation, gap)
        for axis, (size, stride, padding, dilation, gap) in enumerate(settings)
        if any(padding) or {size, stride, dilation, gap} != {1}
    }
    if op.kind == "select_and_scatter_add":
        read, given, made = slid_back_to_maxima(kernels, result, inputs[0], axes)
        return Signature([given, read], [made])
    read, made = slid(kernels, inputs[0], result, axes)
    return Signature([read] * len(inputs), [made])


def _elementwise(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if op.kind == "bitcast_convert_type" and inputs != outputs:
        return None
    if op.kind == "clamp" and _dtypes(op)[0].kind in "bc":
        return None  # XLA on a CPU clamps booleans and complex numbers alone, but not in a loop
    return signatures.elementwise(list(map(len, inputs)))


def _spread(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    return signatures.broadcast(outputs[0], op.params.get("broadcast_dimensions", ()))


def _reshape(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if primitives.regroups(inputs[0], outputs[0]):
        return signatures.reshape(outputs[0])

    # It only adds or drops axes of size 1. XLA may fuse it, and a fused op needs labels.
    def labels(shape: Shape) -> Labels:
        return tuple(math.prod(shape[:axis]) for axis in range(len(shape)))

    return Signature([labels(inputs[0])], [labels(outputs[0])])


def _reduction(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    return signatures.reduction(len(inputs[0]), op.params["axes"], _COMBINES.get(op.kind))


def _stack(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    constructor = signatures.stack if op.kind == "stack" else signatures.unstack
    return constructor(len(inputs[0]), op.params["axis"], max(len(inputs), len(outputs)))


def _drops_digits(op: Op) -> bool:
    """Return whether a product's result is of a lower kind than one of its operands.

    The kinds, from low to high, are bool, integer, float and complex. Such a product is not split,
    because each partial sum would be truncated separately.
    """
    kinds = (jnp.number, jnp.inexact, jnp.complexfloating)
    *operands, result = (
        sum(jnp.issubdtype(dtype, kind) for kind in kinds) for dtype in _dtypes(op)
    )
    return result < max(operands)


def _dtypes(op: Op) -> list[Any]:
    variables: list[Any] = [*op.eqn.invars, *op.eqn.outvars]
    return [variable.aval.dtype for variable in variables]


def _product(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if _drops_digits(op):
        return None
    return signatures.contraction(list(map(len, inputs)), *op.params["dimension_numbers"])


def _convolution(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if _drops_digits(op):
        return None
    by_batch, by_feature = op.params["batch_group_count"], op.params["feature_group_count"]
    # `vmap` makes each example a group. The kernel's features and the result's then lie in groups.
    features = Grouped(by_batch * by_feature) if by_batch * by_feature > 1 else "features"
    batch = "batch" if by_batch == 1 else None
    summed = "sum" if by_feature == 1 else None

    images, kernel, result = op.params["dimension_numbers"]
    roles: list[list[Hashable]] = [
        [batch or features, summed or features],
        [features, summed],
        [batch, features],
    ]
    names = ("window_strides", "padding", "rhs_dilation", "lhs_dilation")
    for at, (stride, (low, _), dilation, gap) in enumerate(
        zip(*map(op.params.get, names), strict=True), start=2
    ):
        length, size, made = inputs[0][images[at]], inputs[1][kernel[at]], outputs[0][result[at]]
        if size <= made:
            read, slides = Kernel.of(size, stride, low, dilation, gap).labels(at, length, made)
            found: Labels = read, None, slides
        else:  # as in a weight's gradient, where the second operand is an image too
            found = *Kernel.of(made, dilation, low, stride, gap).labels(at, length, size), None
        for own, label in zip(roles, found, strict=True):
            own.append(label)
    *operands, output = (
        tuple(label for _, label in sorted(zip(spec, own, strict=True), key=lambda pair: pair[0]))
        for spec, own in zip((images, kernel, result), roles, strict=True)
    )
    # Integers may be convolved as floats. The whole sum then saturates, while adding partial sums
    # would wrap around, so an integer convolution is not split along the summed axis.
    combine = Combine.SUM if jnp.issubdtype(_dtypes(op)[-1], jnp.inexact) else None
    return Signature(operands, [output], combine)


def _draw(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    """Label a random draw. Under `vmap`, the axes of its keys are its first ones."""
    return signatures.broadcast(outputs[0], range(len(inputs[0]))) if draws.has_parts(op) else None


SIGNATURES: dict[str, Callable[[Op, list[Shape], list[Shape]], Signature | None]] = {
    **dict.fromkeys(primitives.ELEMENTWISE | primitives.PLACEMENTS, _elementwise),
    **dict.fromkeys(primitives.SPREADS, _spread),
    **dict.fromkeys(primitives.RESHAPES, _reshape),
    **dict.fromkeys(primitives.REDUCTIONS, _reduction),
    **dict.fromkeys(primitives.CUMULATIVE, _along(lambda op, _: [op.params["axis"]])),
    **dict.fromkeys(primitives.WINDOWS | {"select_and_scatter_add"}, _pooling),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _along(_resized)),
    **dict.fromkeys(primitives.UPDATES - {"dynamic_update_slice"}, indexing.scatter_signature),
    **dict.fromkeys(("stack", "unstack"), _stack),
    **dict.fromkeys(("concatenate", "split"), _joined),
    **dict.fromkeys(primitives.LINEAR_ALGEBRA, _on_each_matrix),
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "fft": _along(_transformed),
    "gather": indexing.gather_signature,
    "pad": _pad,
    "random_bits": _draw,
    "rev": _along(lambda op, _: op.params["dimensions"]),
    "slice": _slice,
    "sort": _along(lambda op, _: [op.params["dimension"]]),
    "tile": _tile,
    "top_k": _along(lambda op, shapes: [op.params["axis"] % len(shapes[0])]),
    "transpose": lambda op, *_: signatures.transpose(op.params["permutation"]),
}
