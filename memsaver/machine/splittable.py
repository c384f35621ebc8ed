"""Describes how a step's ops can be split along an axis, to run as loops over chunks.

A backend fills in a `Splittable`, and `search/splitting.py` chooses the loops from it.
"""

import enum
import functools
import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memsaver.core.graph import Graph
from memsaver.machine.costs import Target
from memsaver.machine.operators import Formula

Labels = tuple[Hashable | None, ...]
"""A label for each axis of a tensor. `None` is an axis that is never cut, or is broadcast."""

_MOST_REAL_SIZE = 2**60  # a larger size has an unknown factor: see `Splittable`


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


def axis_named(label: Hashable) -> Hashable:
    """Return the label by which the axes that are cut together are recognized."""
    return label.of if isinstance(label, Shifted | Repeated) else label


def _times(label: Hashable) -> int:
    return label.times if isinstance(label, Repeated) else 1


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

    `Shifted`, `Repeated`, `Grouped` and `Indexed` are labels that make a different promise.
    """

    inputs: tuple[Labels, ...] = ()  # one for each of `Node.inputs`; `()` means always read whole
    outputs: tuple[Labels, ...] = ()
    combine: Combine | None = None
    reshapes: bool = False  # it reshapes its first input, row-major, and so needs no labels
    most_runs: int | None = None  # the most contiguous pieces of the output that a chunk may span
    launches: int = 1  # kernels that the op runs one after another, for a chunk of any size


class Window(NamedTuple):
    """The range of a loop's axis that a tensor covers, in a loop that follows slices and pads.

    The axis is that of the tensor at which the loop's region started. A window may reach past it.
    """

    terms: tuple[int, ...]  # they add up to its start; each unknown size is a term of its own
    length: int

    @property
    def start(self) -> int:
        """The start as a number, which it is only if no size is unknown."""
        return sum(self.terms)

    def moved(self, forward: int, back: int, length: int) -> "Window":
        """Return a window of this length that starts `forward - back` later."""
        known, unknown = 0, list[int]()
        for term in (*self.terms, forward, -back):
            if abs(term) <= _MOST_REAL_SIZE:
                known += term
            elif -term in unknown:
                unknown.remove(-term)
            else:
                unknown.append(term)
        return Window((*sorted(unknown), *([known] if known else [])), length)


class Cut(NamedTuple):
    """The axis along which a tensor is cut into chunks.

    View `axis` as three axes `[groups, extent, rest]`, where `extent` is the loop's. A chunk is a
    range of the middle one. `groups` is 1 unless a reshape has merged the cut axis with earlier
    ones. With a `window`, the middle axis has the window's length, and a chunk is the part of the
    loop's range that lies in the window, which may be empty.
    """

    axis: int
    groups: int = 1
    window: Window | None = None

    @property
    def grouped_axis(self) -> int:
        """The axis of the `grouped` shape of which a chunk is one range."""
        return self.axis + (self.groups > 1)

    def grouped(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape with the groups, if there are several, as an axis of their own."""
        sizes = (self.groups, shape[self.axis] // self.groups)[self.groups == 1 :]
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])


def matching_cut(label: Hashable, cut: Cut, labels: Labels, shape: Sequence[int]) -> Cut | None:
    """Return how an op cuts a tensor with these labels, if it cuts the axis `label` with `cut`."""
    for axis, own in enumerate(labels):
        if axis_named(own) == axis_named(label):
            window = cut.window
            if window and isinstance(own, Shifted) and isinstance(label, Shifted):
                window = window.moved(own.start, label.start, shape[axis])
            return Cut(axis, cut.groups * _times(own) // _times(label), window)
    return None


class AxisSplit(NamedTuple):
    """How one node runs on a chunk: where each input and output is cut, or how it is combined.

    `None` marks an input that is read whole, or an output that nothing reads.
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Combine | None, ...]
    extent: int  # the node can run in any loop whose extent divides this; 0 with windows

    @property
    def windows(self) -> set[Window]:
        cuts = (cut for cut in (*self.inputs, *self.outputs) if isinstance(cut, Cut))
        return {cut.window for cut in cuts if cut.window}


@dataclass(frozen=True)
class Splittable:
    """A step's graph, with the rules and the shapes that the search for splits needs.

    `graph` has the nodes and values of the step. It may leave out orderings (`Node.after`) that the
    backend removes when it splits. Any ordering that stays keeps its two nodes in different loops.
    If a backend expands an op into several when it splits, `graph` has the expanded ops, and
    `origins` maps them back.

    A size that is not known until the step runs is written as a prime of its own above 2**60, which
    `unknown_sizes` maps to the size to plan for. Products, quotients and common divisors of sizes
    then hold for any real value.
    """

    graph: Graph
    rules: Mapping[int, Rule]  # by node, and only for pure ones
    shapes: Sequence[tuple[int, ...]]  # by value; read only where a rule may cut or combine it
    item_bytes: Sequence[int]  # by value
    target: Target = field(default_factory=Target)
    unknown_sizes: Mapping[int, int] = field(default_factory=dict)
    origins: Sequence[int] = ()  # for each node, the step's node that it is or is a part of
    # For each node that tests floats for equality, the pairs of values that it compares. Chunks of
    # different sizes may round differently, and such a test would notice.
    comparisons: Mapping[int, Sequence[tuple[int, int]]] = field(default_factory=dict)
    # By node. With none, no loop skips the keys that a mask hides.
    formulas: Mapping[int, Formula] = field(default_factory=dict)
    triangles: frozenset[int] = frozenset()  # see `operators.triangles_in`

    def origin(self, node: int) -> int:
        return self.origins[node] if self.origins else node

    def planned(self, size: int) -> int:
        """Return `size`, with each unknown factor replaced by the size to plan for."""
        for prime, stand_in in self.unknown_sizes.items() if size > _MOST_REAL_SIZE else ():
            while size and not size % prime:
                size = size // prime * stand_in
        return size

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that the search for splits can see."""
        parts = self.rules, self.shapes, self.item_bytes, self.target, self.unknown_sizes
        masks = self.formulas, sorted(self.triangles)
        return hashlib.sha256(
            repr((self.graph.digest, parts, self.comparisons, masks)).encode()
        ).hexdigest()

    @functools.cached_property
    def elements(self) -> list[int]:
        return [self.planned(math.prod(shape)) for shape in self.shapes]

    def whole_bytes(self, value: int) -> int:
        """Return the bytes that a value takes in a buffer of its own, even if it is a view."""
        return self.elements[value] * self.item_bytes[value]

    @functools.cached_property
    def readers(self) -> list[list[tuple[int, int]]]:
        """For each value, the nodes that read it, each with the position among its inputs."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.graph.values]
        for index, node in enumerate(self.graph.nodes):
            for slot, value in enumerate(node.inputs):
                found[value].append((index, slot))
        return found

    @functools.cached_property
    def results(self) -> frozenset[int]:
        return frozenset(self.graph.results)

    @functools.cached_property
    def sliced_axes(self) -> set[tuple[int, int]]:
        """Each value and axis of which an op takes a range, or which it joins from ranges."""
        found = set[tuple[int, int]]()
        for index, rule in self.rules.items():
            node, labels = self.graph.nodes[index], (*rule.inputs, *rule.outputs)
            longest: dict[Hashable, tuple[int, int, int]] = {}
            for value, own in zip((*node.inputs, *node.outputs), labels, strict=False):
                for axis, label in enumerate(own):
                    if isinstance(label, Shifted):
                        entry = self.planned(self.shapes[value][axis]), value, axis
                        longest[label.of] = max(longest.get(label.of, entry), entry)
            found.update(entry[1:] for entry in longest.values())
        return found

    @functools.cached_property
    def layouts(self) -> dict[Hashable, Any]:
        """The cache of `layout_for`, which the planner, the backend and the report all call."""
        return {}

    def split_reading(self, node: int, slot: int, cut: Cut) -> AxisSplit | None:
        """Return how the node runs if its input `slot` is cut this way, or `None` if it cannot."""
        return self._axis_split(node, slot, cut)

    def split_making(self, value: int, cut: Cut) -> AxisSplit | None:
        """Return how a value's producer runs to make this cut of it, or `None` if it cannot."""
        node = self.graph.nodes[index := self.graph.producer[value]]
        return self._axis_split(index, len(node.inputs) + node.outputs.index(value), cut)

    @functools.cached_property
    def _axis_splits(self) -> dict[tuple[int, int, Cut], AxisSplit | None]:
        return {}

    def _axis_split(self, node: int, slot: int, cut: Cut) -> AxisSplit | None:
        if (rule := self.rules.get(node)) is None:
            return None
        if (key := (node, slot, cut)) not in self._axis_splits:
            axis_split = self._reshaped(*key) if rule.reshapes else self._labelled(*key)
            if axis_split and cut.window:
                is_usable = axis_split.extent % cut.window.length == 0
                axis_split = axis_split._replace(extent=0)
            else:
                is_usable = axis_split is not None and self.planned(axis_split.extent) > 1
            self._axis_splits[key] = axis_split if is_usable else None
        return self._axis_splits[key]

    def _labelled(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        node, rule = self.graph.nodes[index], self.rules[index]
        labels = (*rule.inputs, *rule.outputs)[slot]
        if not labels or (label := labels[cut.axis]) is None:
            return None
        shape = self.shapes[(*node.inputs, *node.outputs)[slot]]
        runs, size = math.prod(shape[: cut.axis]) * cut.groups, shape[cut.axis]
        if rule.most_runs and self.planned(runs) > rule.most_runs:
            return None
        if isinstance(label, Shifted) and not (cut.window and cut.window.length == size):
            return None
        if cut.groups % _times(label):
            return None
        if isinstance(label, Grouped):
            if cut.window or label.count % cut.groups:
                return None
            size = label.count

        def part(value: int, labels: Labels) -> Cut | None:
            return matching_cut(label, cut, labels, self.shapes[value])

        outputs = tuple(made or rule.combine for made in map(part, node.outputs, rule.outputs))
        for value, made in zip(node.outputs, outputs, strict=True):
            if made is None and (self.readers[value] or value in self.results):
                return None
        return AxisSplit(tuple(map(part, node.inputs, rule.inputs)), outputs, size // cut.groups)

    def _reshaped(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        """Carry a cut through a reshape, or return `None` if no axis on the other side matches.

        Input and output must be cut at the same place in memory, so the number of outer elements
        before the cut must be the same on both sides.
        """
        node = self.graph.nodes[index]
        if 0 < slot < len(node.inputs):
            return None
        ends = self.shapes[node.inputs[0]], self.shapes[node.outputs[0]]
        own, other = ends if slot == 0 else ends[::-1]
        groups = math.prod(own[: cut.axis]) * cut.groups
        for axis, size in enumerate(other):
            if size and groups % size == 0:
                groups //= size
            elif size and size % groups == 0:
                cuts = (cut, Cut(axis, groups, cut.window))[:: 1 if slot == 0 else -1]
                extent = math.gcd(size // groups, own[cut.axis] // cut.groups)
                return AxisSplit((cuts[0], *[None] * (len(node.inputs) - 1)), (cuts[1],), extent)
            else:
                break
        return None
