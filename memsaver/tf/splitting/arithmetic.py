"""Follows symbolic sizes through the small integer ops that compute shapes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from memsaver.tf.analysis.shapes import Shapes, attributes
from memsaver.tf.private import eager, op_facts
from memsaver.tf.splitting import formulas
from memsaver.tf.splitting.sizes import Sizes, all_known, is_known

Stretched = dict[int, tuple[int, int]]
"""An operand's size and the result's, for each axis where only the run tells if they differ."""

# Ops that only select or rearrange the elements of their data inputs.
_MOVERS = {
    *("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Slice"),
    *("Pack", "Unpack", "ConcatV2", "Split", "GatherV2", "DynamicStitch", "ReverseV2"),
}
_BINARY = ("Add", "AddV2", "Sub", "Mul", "FloorDiv", "Maximum", "Minimum")


class Arithmetic:
    """Evaluates small integer ops on symbolic sizes, where the result holds for any input."""

    def __init__(self, sizes: Sizes, shapes: Shapes) -> None:
        self.sizes, self.shapes = sizes, shapes
        # Keyed by the id of an output of `BroadcastGradientArgs`.
        self.stretched: dict[int, Stretched] = {}
        self._moved: dict[tuple, list[np.ndarray]] = {}

    def outputs(self, op: tf.Operation, given: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        if all(map(all_known, given)):
            return self._as_planned(op)
        if op.type in _MOVERS:
            return self._move(op, given)
        if op.type == "Cast":
            return given
        if op.type == "Prod" and given[0].ndim == 1 and given[1].size == 1:
            shape = (1,) if op.get_attr("keep_dims") else ()
            return [np.full(shape, math.prod(given[0]), object)]
        if op.type == "ConcatOffset" and all_known(given[0]):
            return self._offsets(given[0].item(), given[1:])
        if op.type == "Neg":
            return [np.array(np.frompyfunc(lambda n: self.sizes.total(-n), 1, 1)(*given), object)]
        if op.type == "BroadcastGradientArgs":
            return self._broadcast_axes(op, *map(list, given))
        if op.type in _BINARY:
            found = np.array(
                np.frompyfunc(lambda a, b: self._binary(op.type, a, b), 2, 1)(*given), object
            )
            if None not in list(found.flat):
                return [found]
        return [None] * len(op.outputs)

    def _offsets(self, axis: int, shapes: Sequence[np.ndarray]) -> list[np.ndarray]:
        found = [np.zeros(len(shape), object) for shape in shapes]
        for at, offset in enumerate(found):
            offset[axis] = self.sizes.total(*(shape[axis] for shape in shapes[:at]))
        return found

    def _as_planned(self, op: tf.Operation) -> list[np.ndarray | None]:
        values = map(self.shapes.value, op.outputs)
        return [None if value is None else np.asarray(value).astype(object) for value in values]

    def _move(self, op: tf.Operation, given: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        """Evaluate an op of `_MOVERS` by running it, with a small integer code for each size."""
        is_data = []
        for argument in op_facts.op_definition(op.type).input_arg:
            count = op.get_attr(argument.number_attr) if argument.number_attr else 1
            is_data += [argument.type_attr in ("T", "Tparams")] * count
        if not all(data or all_known(array) for data, array in zip(is_data, given, strict=True)):
            return [None] * len(op.outputs)
        key = (op.type, attributes(op), *((array.shape, *array.flat) for array in given))
        if key not in self._moved:
            table = list(
                {size for array in itertools.compress(given, is_data) for size in array.flat}
            )
            encode = np.vectorize(table.index, otypes=[int])
            with eager.eager_mode(), tf.device("CPU:0"):
                inputs = [
                    tf.constant(encode(array) if data else array.astype(int), tensor.dtype)
                    for data, array, tensor in zip(is_data, given, op.inputs, strict=True)
                ]
                try:
                    codes = [tensor.numpy() for tensor in eager.run_eagerly(op, inputs)]
                except tf.errors.OpError:  # the step itself will fail here too
                    return [None] * len(op.outputs)
            self._moved[key] = [np.array(np.array(table, object)[code], object) for code in codes]
        return self._moved[key]

    def _broadcast_axes(
        self, op: tf.Operation, left: list[int], right: list[int]
    ) -> Sequence[np.ndarray | None]:
        """Evaluate `BroadcastGradientArgs`: return the axes that each operand always sums over.

        Axes that only some runs sum go in `stretched`. At run time the op may also list axes of
        size 1 in both operands. That is harmless as long as each sum is then reshaped, which is
        checked.
        """
        sums = [reader for tensor in op.outputs for reader in tensor.consumers()]
        after = [reader for each in sums for t in each.outputs for reader in t.consumers()]
        rank = max(len(left), len(right))
        both = [[1] * (rank - len(dims)) + dims for dims in (left, right)]
        if any(r.type != "Sum" for r in sums) or any(r.type != "Reshape" for r in after):
            return [None, None]
        result = [self.sizes.broadcast(a, b) for a, b in zip(*both, strict=True)]
        if None in result:
            return [None, None]
        for axes, dims in zip(op.outputs, both, strict=True):
            pairs = enumerate(zip(dims, result, strict=True))
            self.stretched[id(axes)] = {a: (n, m) for a, (n, m) in pairs if m and n not in (1, m)}
        return [np.array([a for a in range(rank) if dims[a] == 1], object) for dims in both]

    def _binary(self, op_type: str, a: int, b: int) -> int | None:
        are_known = is_known(a) and is_known(b)
        if op_type == "Mul":
            return a * b
        if op_type == "FloorDiv":
            return (
                self.sizes.quotient(a, b)
                if are_known or not self.sizes.may_be_negative(b)
                else None
            )
        if op_type == "Maximum" and min(a, b) == 1 and not self.sizes.may_be_negative(max(a, b)):
            return max(a, b)  # it only guards against dividing by 0
        if op_type in ("Maximum", "Minimum"):
            return self.sizes.derive(
                formulas.most if op_type == "Maximum" else formulas.least, a, b
            )
        return self.sizes.total(a, -b if op_type == "Sub" else b)
