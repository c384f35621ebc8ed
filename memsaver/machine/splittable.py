"""What a backend says of a step, so that regions of it can run as loops over chunks."""

import enum
import functools
import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memsaver.core.graph import Graph
from memsaver.machine.costs import Target

Labels = tuple[Hashable | None, ...]
"""A label for each axis of a tensor. `None` is an axis that is never cut, or is broadcast."""

_MOST_REAL_SIZE = 2**60


class Combine(enum.Enum):
    """How the results of chunks make the whole result. For booleans, `MAX` equals `OR`."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    OR = enum.auto()  # bit by bit, as is `AND`
    AND = enum.auto()


@dataclass(frozen=True)
class Rule:
    """The ways to split an op, written like an einsum. Axes with one label have one size.

    It promises, for each label and any subset of its indices: given that part of each input with
    the label, and the other inputs whole, the op gives that part of each output with the label,
    and one term to `combine` of each other output. With no `combine`, a label that an output
    lacks is cut only if nothing reads that output.
    """

    inputs: tuple[Labels, ...] = ()  # one for each of `Node.inputs`; `()` is always read whole
    outputs: tuple[Labels, ...] = ()
    combine: Combine | None = None
    reshapes: bool = False  # the first input, in row-major order, into the one output; no labels
    most_runs: int | None = None  # contiguous pieces of the output that one chunk may consist of
    launches: int = 1  # kernels that the op runs one after another, for a chunk of any size


class Cut(NamedTuple):
    """The part of a tensor that a chunk is.

    See `axis` as `[groups, extent, rest]`, where `extent` is the loop's: a chunk is a range of the
    middle one. `groups` is 1 unless a reshape has merged the cut axis with earlier ones.
    """

    axis: int
    groups: int = 1


class AxisSplit(NamedTuple):
    """How one node runs on a chunk. An input with `None` is whole, and an output unread."""

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Combine | None, ...]
    extent: int  # it allows any loop whose extent divides this


@dataclass(frozen=True)
class Splittable:
    """`graph` has the nodes and values of the step. It may leave out orderings (`Node.after`)
    that the backend removes when it splits; any that stays keeps two nodes in different loops.
    A backend that opens ops into several when it splits offers that graph, with `origins`.

    A size that is not known until the step runs is written as a prime of its own above 2**60,
    which `unknown_sizes` maps to the size to plan for. Products, quotients and common
    divisors of sizes then hold for any real value.
    """

    graph: Graph
    rules: Mapping[int, Rule]  # by node, and only for pure ones
    shapes: Sequence[tuple[int, ...]]  # by value; read only where a rule may cut or combine it
    item_bytes: Sequence[int]  # by value
    target: Target = field(default_factory=Target)
    unknown_sizes: Mapping[int, int] = field(default_factory=dict)
    origins: Sequence[int] = ()  # for each node, the step's node that it is or is a part of

    def origin(self, node: int) -> int:
        return self.origins[node] if self.origins else node

    def planned(self, size: int) -> int:
        """A size, with what is planned in place of each unknown factor."""
        for prime, stand_in in self.unknown_sizes.items() if size > _MOST_REAL_SIZE else ():
            while size and not size % prime:
                size = size // prime * stand_in
        return size

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that the search for splits can see."""
        parts = self.rules, self.shapes, self.item_bytes, self.target, self.unknown_sizes
        return hashlib.sha256(repr((self.graph.digest, parts)).encode()).hexdigest()

    @functools.cached_property
    def elements(self) -> list[int]:
        return [self.planned(math.prod(shape)) for shape in self.shapes]

    def whole_bytes(self, value: int) -> int:
        """The size of a value in a buffer of its own, even if it is a view."""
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
    def layouts(self) -> dict[Hashable, Any]:
        """What `layout_for` has found so far. The planner, the backend and the report all ask."""
        return {}

    def split_reading(self, node: int, slot: int, cut: Cut) -> AxisSplit | None:
        """The way in which a node takes this part of an input, if it has one."""
        return self._axis_split(node, slot, cut)

    def split_making(self, value: int, cut: Cut) -> AxisSplit | None:
        """The way in which a value's producer makes this part of it, if it has one."""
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
            self._axis_splits[key] = (
                axis_split if axis_split and self.planned(axis_split.extent) > 1 else None
            )
        return self._axis_splits[key]

    def _labelled(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        node, rule = self.graph.nodes[index], self.rules[index]
        labels = (*rule.inputs, *rule.outputs)[slot]
        if not labels or (label := labels[cut.axis]) is None:
            return None
        shape = self.shapes[(*node.inputs, *node.outputs)[slot]]
        if rule.most_runs and math.prod(shape[: cut.axis]) * cut.groups > rule.most_runs:
            return None

        def part(labels: Labels) -> Cut | None:
            return Cut(labels.index(label), cut.groups) if label in labels else None

        outputs = tuple(part(labels) or rule.combine for labels in rule.outputs)
        for value, made in zip(node.outputs, outputs, strict=True):
            if made is None and (self.readers[value] or value in self.results):
                return None
        return AxisSplit(tuple(map(part, rule.inputs)), outputs, shape[cut.axis] // cut.groups)

    def _reshaped(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        """Both sides are cut at the same place in memory: after as many outer elements."""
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
                cuts = (cut, Cut(axis, groups))[:: 1 if slot == 0 else -1]
                extent = math.gcd(size // groups, own[cut.axis] // cut.groups)
                return AxisSplit((cuts[0], *[None] * (len(node.inputs) - 1)), (cuts[1],), extent)
            else:
                break
        return None
