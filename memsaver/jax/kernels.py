"""Estimating the arithmetic and the scratch memory of a primitive, as XLA compiles it."""

import math
from collections.abc import Callable
from typing import Any

from jax import lax

from memsaver.jax import cudnn, primitives
from memsaver.jax.program import Op, Program
from memsaver.machine.costs import Kind, Target, Work, estimate

_KINDS = {
    **dict.fromkeys(primitives.CHEAP | primitives.SPREADS | primitives.RESHAPES, Kind.ELEMENTWISE),
    **dict.fromkeys(primitives.PLACEMENTS, Kind.ELEMENTWISE),
    **dict.fromkeys(primitives.SQUASHING, Kind.SQUASHING),
    **dict.fromkeys(primitives.TRANSCENDENTAL, Kind.TRANSCENDENTAL),
    **dict.fromkeys(primitives.REDUCTIONS, Kind.REDUCTION),
    **dict.fromkeys(primitives.MOVES | {"gather"}, Kind.COPY),
    **dict.fromkeys(primitives.DRAWS, Kind.RANDOM),
    "select_and_scatter_add": Kind.POOL_GRADIENT,
}
# The 32-bit words of scratch for each element of a random draw. On a CPU, Threefry is a loop over
# two words per element, with a copy of one of them.
_THREEFRY_WORDS = 3


def arithmetic(program: Program, op: Op) -> tuple[Kind, int]:
    """Return the op's kind of work and its amount: FLOPs for a contraction, or else elements."""
    made = sum(map(program.elements, op.outputs))
    if op.kind == "dynamic_update_slice":
        return Kind.COPY, min(
            size for size in (made, *map(program.elements, op.inputs)) if size > 1 or size == made
        )
    if op.kind == "dot_general":
        (summed, _), (batch, _) = op.params["dimension_numbers"]
        depth = math.prod(program.shape(op.inputs[0])[axis] for axis in summed)
        return Kind.BATCHED_PRODUCT if batch else Kind.PRODUCT, 2 * made * depth
    if op.kind == "ragged_dot_general":
        (summed, _), _ = op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        lhs, rhs = (program.shape(value) for value in op.inputs[:2])
        depth = math.prod(lhs[axis] for axis in summed)
        # A weight's gradient has an axis of groups, and each summed row adds to one group only.
        groups = (
            program.elements(op.inputs[2]) if len(rhs) < len(program.shape(op.outputs[0])) else 1
        )
        return Kind.PRODUCT, 2 * made * depth // max(groups, 1)
    if op.kind == "conv_general_dilated":
        features = program.shape(op.inputs[1])[op.params["dimension_numbers"].rhs_spec[0]]
        patch = program.elements(op.inputs[1]) // max(features, 1)
        return Kind.CONVOLUTION, 2 * made * patch // math.prod(op.params["lhs_dilation"])
    if op.kind in primitives.CUDNN:
        return Kind.BATCHED_PRODUCT, cudnn.operations(program, op)
    kind = _KINDS.get(op.kind, Kind.OTHER)
    return kind, made if kind is Kind.COPY else max(made, 0, *map(program.elements, op.inputs))


def precision_asked(op: Op) -> Any:
    """Return the `precision` of a matrix product, in the form that `jax.lax.dot_general` takes."""
    if op.kind in primitives.CUDNN_LSTM and not op.params["cudnn_allow_tf32"]:
        return lax.Precision.HIGHEST
    return op.params.get("precision")


def serial_seconds(program: Program, op: Op, target: Target) -> float:
    """Return the launch time of an op's kernels after the first, as for an LSTM's time steps."""
    later = cudnn.launches(program, op) - 1
    return later and later * estimate(Work(Kind.ELEMENTWISE, 0, 0), target).seconds


def scratch_bytes(program: Program, op: Op, bytes_of: Callable[[int], int], target: Target) -> int:
    """Return an op's scratch: cuDNN's workspace, or buffers that XLA adds around it on a CPU."""
    if op.kind in primitives.CUDNN:
        return cudnn.workspace_bytes(program, op, bytes_of)
    if target.is_gpu:
        return 0
    if op.kind in primitives.DRAWS:
        output = op.outputs[0]
        return _THREEFRY_WORDS * _as_32_bits(program, output, bytes_of)
    if op.kind not in ("dot_general", "conv_general_dilated"):
        return 0
    narrow = [v for v in (*op.inputs, *op.outputs) if program.types[v].dtype.itemsize < 4]
    if narrow:  # a CPU multiplies narrow types through float32 copies
        return sum(_as_32_bits(program, value, bytes_of) for value in narrow)
    return sum(bytes_of(value) for side, value in enumerate(op.inputs) if _is_moved(op, side))


def _as_32_bits(program: Program, value: int, bytes_of: Callable[[int], int]) -> int:
    return 4 * bytes_of(value) // program.types[value].dtype.itemsize


def _is_moved(op: Op, side: int) -> bool:
    """Return whether XLA first transposes an operand, to the one layout that the kernel takes."""
    operand: Any = op.eqn.invars[side].aval
    numbers, rank = op.params["dimension_numbers"], operand.ndim
    if op.kind == "conv_general_dilated":  # conv_canonicalization.cc: NHWC and HWIO
        wanted = [(0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))]
        return tuple(numbers[side]) != wanted[side]
    summed, batch = (tuple(axes[side]) for axes in numbers)  # dot_decomposer.cc
    free = tuple(axis for axis in range(rank) if axis not in summed + batch)
    return (batch + summed + free if side else batch + free + summed) != tuple(range(rank))
