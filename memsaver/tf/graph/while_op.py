"""Reading a `While` op: which of its slots change, and how often it runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from memsaver.tf.graph import functions
from memsaver.tf.graph.functions import Function, source_of
from memsaver.tf.private import op_facts

EXPECTED_TRIPS = "_memsaver_trips"
"""An attribute of a loop that memsaver builds, whose condition would not tell."""

MUST_STAY_BOUNDED = "_memsaver_bounded"
"""An attribute of a loop without a maximum, whose length must not decide whether a budget holds."""

COUNTER, MAXIMUM = 0, 1  # the slots that `tf.while_loop` puts first
TOTAL = 2  # in a gradient loop: the steps that the forward loop took

Values = Callable[[tf.Tensor], np.ndarray | None]

_COMPARISONS = {  # each as `low + gap <= high`: the index of `low`, and the gap
    "Less": (0, 1),
    "LessEqual": (0, 0),
    "Greater": (1, 1),
    "GreaterEqual": (1, 0),
}


@dataclass(frozen=True)
class Trips:
    """How often a loop runs. If that depends on the data, its maximum or else a stand-in."""

    count: int
    is_known: bool
    has_maximum: bool = True


class Loop:
    """A slot is one position among the inputs and outputs of the op and of its body."""

    def __init__(self, op: tf.Operation) -> None:
        self.op = op
        self.cond: Function = functions.function_of(op, "cond")
        self.body: Function = functions.function_of(op, "body")

    @functools.cached_property
    def changing(self) -> frozenset[int]:
        """The slots that the body does not just hand on."""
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
        """Whether the first slot goes 0, 1, 2 and so on."""
        if not self.op.inputs or self.op.inputs[COUNTER].dtype != tf.int32:
            return False
        start = tf.get_static_value(self.op.inputs[COUNTER])
        return np.array_equal(start, 0) and self._stride(COUNTER, tf.get_static_value) == 1

    def stops_at(self, slot: int) -> bool:
        """Whether the condition holds the counter below a slot that does not change."""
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
        """Solve the terms that compare integers which move by a fixed stride."""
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
        open_terms = [t for t in self.terms if t.type != "Const"]  # `while True` under a maximum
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
