"""Describes what an op computes, for the few ops that attention is made of.

With this, `search/key_ranges.py` proves that hidden keys add nothing to a result. A backend gives a
`Formula` only to an op with one output, whose operands and output are floats of at least 16 bits,
or booleans. A boolean counts as 0 or 1.
"""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from memsaver.core.graph import Node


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
    SOFTMAX_GRADIENT = enum.auto()  # of such a softmax's output, and that output's gradient


class Formula(NamedTuple):
    operator: Operator
    # An `int` is the index of an input, and a `float` is a number that the op holds itself.
    operands: tuple[int | float, ...]


def triangles_in(
    nodes: Sequence[Node], makers: Collection[int], spoilers: Collection[int]
) -> frozenset[int]:
    """Return the values that are, or come from, a triangle that is the same in every call.

    `makers` are the nodes that keep one side of a diagonal, or compare the order of positions.
    `spoilers` are those that bring in data, or may open a mask again, as an "or" does.
    """
    found, spoiled = set[int](), set[int]()
    for index, node in enumerate(nodes):
        if index in spoilers or not spoiled.isdisjoint(node.inputs):
            spoiled.update(node.outputs)
        elif index in makers or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return frozenset(found)
