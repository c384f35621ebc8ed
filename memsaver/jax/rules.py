"""The table of how each primitive can be split. Most entries fill in a shared constructor."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp

from memsaver.jax import cudnn, draws, primitives
from memsaver.jax.program import Op, Program
from memsaver.machine import signatures
from memsaver.machine.signatures import Signature, numbered
from memsaver.machine.splittable import Combine, Labels, Rule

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
    if op.kind in primitives.CUDNN_LSTM:
        return cudnn.lstm_rule(program, op)
    is_attention = op.kind in primitives.CUDNN_ATTENTION
    if not (op.kind in SIGNATURES or is_attention):
        return None
    inputs, outputs = ([program.shape(v) for v in values] for values in (op.inputs, op.outputs))
    used = inputs[:3] if is_attention else inputs
    if not all(map(program.is_array, op.inputs + op.outputs)) or 0 in map(math.prod, used):
        return None
    if is_attention:
        return cudnn.attention_rule(op, inputs, outputs)
    signature = SIGNATURES[op.kind](op, inputs, outputs)
    return signature.rule(inputs, outputs) if signature else None


def params_for(op: Op, shape: Shape, axis: int) -> dict[str, Any]:
    """Return the op's parameters for one chunk, whose output is split along `axis` to `shape`."""
    changed: dict[str, Any] = {}
    if op.kind in ("broadcast_in_dim", "reshape", "dynamic_slice"):
        changed = {
            name: shape for name in ("shape", "new_sizes", "slice_sizes") if name in op.params
        }
    elif op.kind == "slice":
        limits = op.params["limit_indices"]
        changed = {"limit_indices": (*limits[:axis], shape[axis], *limits[axis + 1 :])}
    return op.params | changed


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


def _padded(op: Op, shapes: list[Shape]) -> set[int]:
    return {axis for axis, padding in enumerate(op.params["padding_config"]) if any(padding)}


def _windowed(op: Op, shapes: list[Shape]) -> set[int]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    sizes = [op.params[name] for name in names if name in op.params]
    return {
        axis
        for axis, padding in enumerate(op.params["padding"])
        if any(padding) or any(each[axis] != 1 for each in sizes)
    }


def _elementwise(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if op.kind == "bitcast_convert_type" and inputs != outputs:
        return None
    if op.kind == "clamp" and _dtypes(op)[0].kind in "bc":
        return None  # XLA on a CPU clamps booleans and complex numbers alone, but not in a loop
    return signatures.elementwise(list(map(len, inputs)))


def _spread(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    return signatures.broadcast(outputs[0], op.params.get("broadcast_dimensions", ()))


def _reshape(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    if op.kind == "reshape" and op.params["dimensions"] is not None:
        return None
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
    batch = "batch" if op.params["batch_group_count"] == 1 else None
    summed = "sum" if op.params["feature_group_count"] == 1 else None
    features = "features" if batch and summed else None

    def labels(spec: Shape, *first_two: str | None) -> Labels:
        return tuple(map(dict(zip(spec, first_two, strict=False)).get, range(len(spec))))

    images, kernel, result = op.params["dimension_numbers"]
    operands = labels(images, batch, summed), labels(kernel, features, summed)
    # Integers may be convolved as floats. The whole sum then saturates, while adding partial sums
    # would wrap around, so an integer convolution is not split along the summed axis.
    combine = Combine.SUM if jnp.issubdtype(_dtypes(op)[-1], jnp.inexact) else None
    return Signature(operands, (labels(result, batch, features),), combine)


def _indexed(operand: Shape, batched: Collection[tuple[int, int]]) -> Labels:
    """Label each batching axis of the operand with the axis of the indices that it matches."""
    return tuple(map(dict(batched).get, range(len(operand))))


def _around_windows(shape: Shape, windows: Collection[int], labels: Labels) -> Labels:
    rest = iter(labels)
    return tuple(None if axis in windows else next(rest) for axis in range(len(shape)))


def _gather(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    numbers, indices = (
        op.params["dimension_numbers"],
        numbered(len(inputs[1]), [len(inputs[1]) - 1]),
    )
    pairs = list(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    output = _around_windows(outputs[0], numbers.offset_dims, indices)
    return Signature((_indexed(inputs[0], pairs), indices), (output,))


def _scatter(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature:
    numbers = op.params["dimension_numbers"]
    batched = numbers.scatter_indices_batching_dims
    operand = _indexed(inputs[0], list(zip(numbers.operand_batching_dims, batched, strict=True)))
    indices = tuple(axis if axis in batched else None for axis in range(len(inputs[1])))
    updates = _around_windows(inputs[2], numbers.update_window_dims, indices)
    return Signature((operand, indices, updates), (operand,))


def _draw(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Signature | None:
    """Label a random draw. Under `vmap`, the axes of its keys are its first ones."""
    return signatures.broadcast(outputs[0], range(len(inputs[0]))) if draws.has_parts(op) else None


SIGNATURES: dict[str, Callable[[Op, list[Shape], list[Shape]], Signature | None]] = {
    **dict.fromkeys(primitives.ELEMENTWISE | primitives.PLACEMENTS, _elementwise),
    **dict.fromkeys(primitives.SPREADS, _spread),
    **dict.fromkeys(primitives.RESHAPES, _reshape),
    **dict.fromkeys(primitives.REDUCTIONS, _reduction),
    **dict.fromkeys(primitives.CUMULATIVE, _along(lambda op, _: [op.params["axis"]])),
    **dict.fromkeys(primitives.WINDOWS | {"select_and_scatter_add"}, _along(_windowed)),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice"), _along(_resized)),
    **dict.fromkeys(primitives.UPDATES - {"dynamic_update_slice"}, _scatter),
    **dict.fromkeys(("stack", "unstack"), _stack),
    "concatenate": _along(lambda op, _: [op.params["dimension"]]),
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _gather,
    "pad": _along(_padded),
    "random_bits": _draw,
    "rev": _along(lambda op, _: op.params["dimensions"]),
    "sort": _along(lambda op, _: [op.params["dimension"]]),
    "split": _along(lambda op, _: [op.params["axis"]]),
    "transpose": lambda op, *_: signatures.transpose(op.params["permutation"]),
}
