"""Inspects a `While` op: which of its loop variables change, and how many iterations it runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from memsaver.tf.graph import functions
from memsaver.tf.graph.functions import Function, source_of
from memsaver.tf.private import op_facts

EXPECTED_TRIPS = "_memsaver_trips"
"""The attribute with the iteration count of a loop that memsaver builds.

The count cannot be worked out from such a loop's condition.
"""

MUST_STAY_BOUNDED = "_memsaver_bounded"
"""The attribute that marks a loop with no maximum that must fit its budget at any length."""

COUNTER, MAXIMUM = 0, 1  # the slots that `tf.while_loop` puts first
TOTAL = 2  # the slot of a gradient loop that holds the forward loop's iteration count

Values = Callable[[tf.Tensor], np.ndarray | None]

# Each comparison is read as `low + gap <= high`, and maps to the input index of `low` and the gap.
_COMPARISONS = {
    "Less": (0, 1),
    "LessEqual": (0, 0),
    "Greater": (1, 1),
    "GreaterEqual": (1, 0),
}


@dataclass(frozen=True)
class Trips:
    """The number of iterations of a loop.

    If that depends on the data, `count` is the loop's maximum, or a guess if it has none.
    """

    count: int
    is_known: bool
    has_maximum: bool = True


class Loop:
    """A `While` op with its condition and body.

    A slot is the index of a loop variable, which is the same in the inputs and outputs of the op
    and of its body.
    """

    def __init__(self, op: tf.Operation) -> None:
        self.op = op
        self.cond: Function = functions.function_of(op, "cond")
        self.body: Function = functions.function_of(op, "body")

    @functools.cached_property
    def changing(self) -> frozenset[int]:
        """The slots that the body does not pass through unchanged."""
        pairs = enumerate(zip(self.body.inputs, self.body.outputs, strict=True))
        return frozenset(slot for slot, (first, last) in pairs if source_of(last) is not first)

    @functools.cached_property
    def terms(self) -> list[tf.Operation]:
        """The ops whose results the condition joins with "and"."""
        found, pending = [], [self.cond.outputs[0]]
        while pending:
            op = source_of(pending.pop()).op
            if op.type in ("LogicalAnd", "Squeeze"):
                pending += op.inputs
            else:
                found.append(op)
        return found

    @property
    def counts_steps(self) -> bool:
        """Whether the first slot is an iteration counter that goes 0, 1, 2 and so on."""
        if not self.op.inputs or self.op.inputs[COUNTER].dtype != tf.int32:
            return False
        start = tf.get_static_value(self.op.inputs[COUNTER])
        return np.array_equal(start, 0) and self._stride(COUNTER, tf.get_static_value) == 1

    def stops_at(self, slot: int) -> bool:
        """Whether the condition requires `counter < x`, for an unchanging `x` in `slot`."""
        if slot >= len(self.op.inputs) or slot in self.changing:
            return False
        low, high = self.cond.inputs[COUNTER], self.cond.inputs[slot]
        return any(
            term.type == "Less"
            and source_of(term.inputs[0]) is low
            and source_of(term.inputs[1]) is high
            for term in self.terms
        )

    def trips(self, outside: Values, in_cond: Values, in_body: Values, stand_in: int) -> Trips:
        """Return the iteration count, worked out from the integer comparisons in the condition.

        A comparison sets a limit only if each side is constant or changes by a fixed stride.
        `outside`, `in_cond` and `in_body` look up known values in the outer graph, the condition
        and the body. `stand_in` is the count to assume if no limit is found.
        """
        expected = op_facts.attribute(self.op, EXPECTED_TRIPS)
        if expected is not None:
            return Trips(expected, is_known=True)
        slots = {id(tensor): slot for slot, tensor in enumerate(self.cond.inputs)}

        def line(tensor: tf.Tensor) -> tuple[int, int] | None:
            slot = slots.get(id(source_of(tensor)))
            if slot is not None and slot in self.changing:
                start, stride = outside(self.op.inputs[slot]), self._stride(slot, in_body)
            else:
                start, stride = in_cond(tensor), 0
            if start is None or stride is None or start.size != 1:
                return None
            return int(start.item()), stride

        limits = []
        for term in self.terms:
            if term.type in _COMPARISONS and term.inputs[0].dtype.is_integer:
                index, gap = _COMPARISONS[term.type]
                low, high = line(term.inputs[index]), line(term.inputs[1 - index])
                if low and high and low[1] > high[1]:
                    limits.append(max((high[0] - low[0] - gap) // (low[1] - high[1]) + 1, 0))
        # A constant term comes from `while True` with a maximum, and sets no limit.
        open_terms = [t for t in self.terms if t.type != "Const"]
        is_known = 0 < len(limits) == len(open_terms)
        return Trips(min(limits, default=stand_in), is_known, has_maximum=bool(limits))

    def _stride(self, slot: int, value_of: Values) -> int | None:
        op = source_of(self.body.outputs[slot]).op
        if op.type not in ("Add", "AddV2", "Sub"):
            return None
        for index in (0,) if op.type == "Sub" else (0, 1):
            if source_of(op.inputs[index]) is self.body.inputs[slot]:
                stride = value_of(op.inputs[1 - index])
                if stride is not None and np.size(stride) == 1:
                    return int(np.ravel(stride)[0]) * (-1 if op.type == "Sub" else 1)
        return None
