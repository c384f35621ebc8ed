"""The rule by which an op can be split, and the kinds of label that it gives to axes."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass

Labels = tuple[Hashable | None, ...]
"""A label for each axis of a tensor. `None` is an axis that is never cut, or is broadcast."""


@dataclass(frozen=True)
class Shifted:
    """The label of an axis that is a range of another, as in a slice, a pad or a concatenation.

    Its index 0 is the index `start` of the axis `of`. A chunk takes the same range of `of` from
    each tensor, as far as the tensor has it.
    """

    of: Hashable
    start: int
    length: int


@dataclass(frozen=True)
class Grouped:
    """The label of axes that have `count` groups each, though of different sizes.

    The channels of a grouped convolution are such axes. A chunk holds whole groups.
    """

    count: int


@dataclass(frozen=True)
class Repeated:
    """The label of an axis that holds the axis `of` several times over, one after another."""

    of: Hashable
    times: int


@dataclass(frozen=True)
class Indexed:
    """The label of an axis that the op indexes. A chunk serves only the indices that fall in it."""

    axis: int


@dataclass(frozen=True)
class Sliding:
    """The label of an axis along which a kernel slides, as in a convolution. Only tiles cut it.

    The op goes through positions, and this tensor has `scale` elements for each. The op reads
    `before` and `after` more elements of an input than a position has. Wherever all of those exist,
    the result does not depend on where the tensors start or end.
    """

    of: Hashable
    length: int
    scale: int = 1
    before: int = 0
    after: int = 0
    is_counted: bool = False  # a sum has a term for each element, and reads nothing beside those


def axis_named(label: Hashable) -> Hashable:
    """Return the label by which the axes that are cut together are recognized."""
    return label.of if isinstance(label, Shifted | Repeated | Sliding) else label


def times_of(label: Hashable) -> int:
    return label.times if isinstance(label, Repeated) else 1


def scale_of(label: Hashable) -> int:
    return label.scale if isinstance(label, Sliding) else 1


class Combine(enum.Enum):
    """How the partial results of chunks are reduced to one. For booleans, `MAX` equals `OR`."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    OR = enum.auto()  # bit by bit, as is `AND`
    AND = enum.auto()


@dataclass(frozen=True)
class Rule:
    """The axes along which an op can be split, written like an einsum.

    Axes with the same label have the same size. A rule promises the following, for each label and
    any subset of its indices. Give the op that part of each input that has the label, and the other
    inputs whole. It then returns that part of each output that has the label, and for each other
    output a partial result to reduce with `combine`. With no `combine`, a label that an output
    lacks is cut only if nothing reads that output.

    `Shifted`, `Repeated`, `Grouped`, `Indexed` and `Sliding` are labels that make a different
    promise. `in_tiles` promises that the backend can run the op on a tile, and that a partial
    result ignores the positions at which the inputs hold `combine`'s neutral element.
    """

    inputs: tuple[Labels, ...] = ()  # one for each of `Node.inputs`; `()` means always read whole
    outputs: tuple[Labels, ...] = ()
    combine: Combine | None = None
    reshapes: bool = False  # it reshapes its first input, row-major, and so needs no labels
    most_runs: int | None = None  # the most contiguous pieces of the output that a chunk may span
    launches: int = 1  # kernels that the op runs one after another, for a chunk of any size
    in_tiles: bool = True
