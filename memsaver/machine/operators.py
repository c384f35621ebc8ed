"""Describes what an op computes, for the few ops that attention is made of.

With this, `search/key_ranges.py` proves that hidden keys add nothing to a result. A backend gives a
`Formula` only to an op with one output, whose operands and output are floats of at least 16 bits,
or booleans. A boolean counts as 0 or 1.
"""

import enum
from typing import NamedTuple


class Operator(enum.Enum):
    ZEROS = enum.auto()  # it has no operands
    COPY = enum.auto()  # each element is one of the operand's, perhaps rounded to another float
    NEGATE = enum.auto()
    ADD = enum.auto()  # of any number of operands
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()  # also the "and" of booleans
    DIVIDE = enum.auto()
    SELECT = enum.auto()  # of a condition, the value if it holds, and the value if not
    TANH = enum.auto()
    TANH_GRADIENT = enum.auto()  # of the tanh's output, and that output's gradient
    CONTRACT = enum.auto()  # a matrix product or a sum, over the labels that its `Rule` drops
    SOFTMAX = enum.auto()  # over the last axis


class Formula(NamedTuple):
    operator: Operator
    slots: tuple[int, ...]  # the inputs that are its operands; any others hold sizes or axes
