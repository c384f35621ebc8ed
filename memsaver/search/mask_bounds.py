"""Decides at run time which keys a chunk can skip, from bounds on its logits.

No mask is recognized by its form. The bounds come from the chunk's own masks, biases, queries and
keys, by interval arithmetic, and need none of its scores. A key is hidden if its highest possible
logit lies so far below every row's maximum that `exp` underflows to 0. So a row that is masked
entirely hides nothing, and neither does a penalty that large scores could outweigh. Nothing is
hidden either if a NaN or an infinity at such a key could reach a result.

One thing is taken on trust: that a tensor without a key axis is finite, if it is computed from the
softmax within the same loop. If it is not, the results are NaN or infinite either way, but the
gradients of skipped keys stay free of that.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from memsaver.machine.operators import Operator
from memsaver.search.key_ranges import Attention, Operand

Array = Any  # a backend's tensor, with the operators of arithmetic, comparison and logic

# Below minus this, `exp` gives 0 even with denormals: in float32 or narrower, and in float64.
_UNDERFLOW, _WIDE_UNDERFLOW = 105.0, 746.0
_SUM_SLACK = 2.0  # allows for the rounding of a long sum


class Interval(NamedTuple):
    """The lowest and the highest possible value, as scalars or with an entry for each key."""

    low: Array
    high: Array


class Arrays(Protocol):
    """The arithmetic of a check. It is done in one float type, as wide as any in the attention.

    Each function must propagate NaN.
    """

    minimum: Callable[[Array, Array], Array]
    maximum: Callable[[Array, Array], Array]
    where: Callable[[Array, Array, Array], Array]

    def read(self, operand: Operand) -> Array:
        """Return the chunk's tensor at all keys, in its own type."""

    def extremes(self, tensor: Array, axes: Sequence[int] | None = None) -> Interval:
        """Return the minimum and the maximum over some axes, or over all, in the check's type."""

    def overall(self, operand: Operand) -> Interval:
        """Return the extremes of all of an operand. One that no chunk cuts needs them only once."""

    def length(self, operand: Operand, axis: int) -> Array: ...

    def constant(self, number: float) -> Array: ...

    def rounded(self, bound: Array, value: int) -> Array:
        """Round a bound as storing it in the type of a value would."""


class _Witness(NamedTuple):
    """In each row, the key at which a mask is highest, or lowest."""

    mask: Operand
    is_highest: bool


# The elements that an interval covers: those at each key, those at a witness, all of them, or all
# at hidden keys. The last takes any boolean to be possible, and so reads no mask.
_Scope = _Witness | Literal["each key", "all", "hidden"]


def hidden_keys(attention: Attention, arrays: Arrays) -> tuple[Array, Array]:
    """Return which keys have a weight of 0 in all rows, and whether skipping them is exact."""
    bounds, logits = _Bounds(attention, arrays), attention.logits
    at_each_key = bounds.of(logits, "each key")
    # No row's maximum is below any of these. The first holds if all rows see one key, and the
    # others if each row sees a key of its own, as under a narrow sliding window.
    floors = [arrays.extremes(at_each_key.low).high]
    for mask, paths in attention.biases(logits).items():
        if mask.cut and paths == 1:
            floors += [bounds.of(logits, _Witness(mask, side)).low for side in (True, False)]
    is_wide = attention.loop.splittable.item_bytes[logits.value] > 4
    gaps = functools.reduce(arrays.maximum, floors) - at_each_key.high
    conditions = [arrays.extremes(at_each_key.high).high < math.inf]
    for kind, factor in attention.factors_of_zeros:
        if kind is Operator.DIVIDE:
            low, high = bounds.of(factor, "hidden")
            conditions.append((low > 0) | (high < 0))
        else:
            size = bounds.magnitude(factor, "hidden")
            if kind is Operator.TANH_GRADIENT:
                size = arrays.rounded(size * size, factor.value)
            conditions.append(size < math.inf)
    is_hidden = gaps > (_WIDE_UNDERFLOW if is_wide else _UNDERFLOW)
    return is_hidden, functools.reduce(operator.and_, conditions)


class _Bounds:
    """Computes intervals for the operands of an attention's nodes, each only once.

    Rounding never reverses an order, so a bound that is rounded like the value stays a bound.
    """

    def __init__(self, attention: Attention, arrays: Arrays) -> None:
        self.attention, self.arrays = attention, arrays
        self.splittable, self.constant = attention.loop.splittable, functools.cache(arrays.constant)
        self._found: dict[tuple[Operand, _Scope], Interval] = {}
        self._biases = attention.biases(attention.logits)

    def of(self, operand: Operand, scope: _Scope) -> Interval:
        biases = self.attention.biases(operand)
        is_apart = isinstance(scope, _Witness) and scope.mask not in biases
        is_plain = not biases and self.attention.maker(operand) not in self.attention.late
        if is_apart or is_plain:
            scope = "all"
        if (operand, scope) not in self._found:
            node = self.attention.maker(operand)
            found = self._given(operand, scope) if node is None else self._made(node, scope)
            self._found[operand, scope] = found
        return self._found[operand, scope]

    def magnitude(self, operand: Operand, scope: _Scope) -> Array:
        low, high = self.of(operand, scope)
        return self.arrays.maximum(-low, high)

    def _given(self, operand: Operand, scope: _Scope) -> Interval:
        """Return the interval of an operand that the attention's own nodes do not make."""
        arrays, keys = self.arrays, operand.key_axis
        if operand.number is not None:
            return Interval(*[self.constant(operand.number)] * 2)
        if self.attention.is_late(operand):
            return Interval(self.constant(-1.0), self.constant(1.0))
        if scope == "hidden":
            is_boolean = self.splittable.item_bytes[operand.value] == 1
            if is_boolean:
                return Interval(self.constant(0.0), self.constant(1.0))
            return self.of(operand, "all")
        if isinstance(scope, _Witness):
            assert keys is not None
            if (operand, other := scope._replace(is_highest=True)) not in self._found:
                lowest, highest = arrays.extremes(arrays.read(operand), [keys])
                self._found[operand, other] = arrays.extremes(highest)
                self._found[operand, other._replace(is_highest=False)] = arrays.extremes(lowest)
            return self._found[operand, scope]
        if scope == "each key":
            rank = len(self.splittable.shapes[operand.value])
            return arrays.extremes(arrays.read(operand), [a for a in range(rank) if a != keys])
        if operand in self._biases:
            low, high = self.of(operand, "each key")
            return Interval(arrays.extremes(low).low, arrays.extremes(high).high)
        return arrays.overall(operand)

    def _made(self, node: int, scope: _Scope) -> Interval:
        kind, operands = self.attention.operator(node), self.attention.operands(node)
        # These two are asked about only at hidden keys, or they would have to precede the logits.
        if kind in (Operator.SOFTMAX, Operator.SOFTMAX_GRADIENT) or kind is Operator.ZEROS:
            return Interval(self.constant(0.0), self.constant(0.0))
        if kind in (Operator.CONTRACT, Operator.TANH, Operator.TANH_GRADIENT):
            size = self._largest(node, "hidden" if scope == "hidden" else "all")
            found = Interval(-size, size)
        else:
            found = self._elementwise(kind, [self.of(operand, scope) for operand in operands])
        return Interval(*(self.arrays.rounded(end, self.attention.output(node)) for end in found))

    def _elementwise(self, kind: Operator, given: list[Interval]) -> Interval:
        arrays, first, last = self.arrays, given[0], given[-1]
        match kind:
            case Operator.COPY:
                return first
            case Operator.NEGATE:
                return Interval(-first.high, -first.low)
            case Operator.ADD:
                sides = zip(*given, strict=True)
                return Interval(*(functools.reduce(operator.add, ends) for ends in sides))
            case Operator.SUBTRACT:
                return Interval(first.low - last.high, first.high - last.low)
            case Operator.MULTIPLY:
                return self._at_the_corners(operator.mul, first, last)
            case Operator.DIVIDE:
                has_one_sign = (last.low > 0) | (last.high < 0)
                usable = (arrays.where(has_one_sign, end, self.constant(math.nan)) for end in last)
                return self._at_the_corners(operator.truediv, first, Interval(*usable))
        assert kind is Operator.SELECT
        # These are the values if the condition is at its lowest, and at its highest.
        conditions = [end > 0 for end in first]
        lows, highs = (
            [arrays.where(condition, if_true, if_false) for condition in conditions]
            for if_true, if_false in zip(given[1], last, strict=True)
        )
        return Interval(arrays.minimum(*lows), arrays.maximum(*highs))

    def _at_the_corners(self, apply: Callable, a: Interval, b: Interval) -> Interval:
        # A scalar's two ends are one tensor, which halves the work.
        ends = [each[:1] if each.low is each.high else each for each in (a, b)]
        corners = [apply(x, y) for x in ends[0] for y in ends[1]]
        return Interval(
            functools.reduce(self.arrays.minimum, corners),
            functools.reduce(self.arrays.maximum, corners),
        )

    def _largest(self, node: int, scope: _Scope) -> Array:
        """Return a bound on the magnitude of a node's output."""
        kind, operands = self.attention.operator(node), self.attention.operands(node)
        sizes = [self.magnitude(operand, scope) for operand in operands]
        if kind is Operator.TANH:
            return self.arrays.where(
                sizes[0] < math.inf, self.constant(1.0), self.constant(math.nan)
            )
        if kind is Operator.TANH_GRADIENT:
            return (1 + sizes[0] * sizes[0]) * sizes[1]
        rule = self.splittable.rules[node]
        summed = {
            label: (operand, axis)
            for operand, labels in zip(self.attention.reads[node], rule.inputs, strict=True)
            for axis, label in enumerate(labels)
            if label is not None and label not in rule.outputs[0]
        }
        lengths = [self.arrays.length(*where) for where in summed.values()]
        return functools.reduce(operator.mul, [*sizes, *lengths]) * _SUM_SLACK
