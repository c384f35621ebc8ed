"""Describes how a step's ops can be split along an axis, to run as loops over chunks.

A backend fills in a `Splittable`, and `search/splitting.py` chooses the loops from it.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from memsaver.core.graph import Graph
from memsaver.machine.costs import Target
from memsaver.machine.cuts import MOST_REAL_SIZE, AxisSplit, Cut, Strip, matching_cut
from memsaver.machine.labels import (
    Grouped,
    Indexed,
    Labels,
    Repeated,
    Rule,
    Shifted,
    Sliding,
    axis_named,
    times_of,
)
from memsaver.machine.operators import Formula

# A tile passes a slice or a pad only if the shorter tensor has this share of the longer.
_LEAST_SHARE_OF_A_RANGE = 0.5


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
    # Returns a node's scratch for other shapes of its inputs and outputs, or `None` if that simply
    # shrinks with them. A framework may take another kernel for a small tile.
    scratch_for: Callable[[int, Sequence[tuple[int, ...]]], int | None] | None = None
    # By node. With none, no loop skips the keys that a mask hides.
    formulas: Mapping[int, Formula] = field(default_factory=dict)
    triangles: frozenset[int] = frozenset()  # see `operators.triangles_in`

    def origin(self, node: int) -> int:
        return self.origins[node] if self.origins else node

    def planned(self, size: int) -> int:
        """Return `size`, with each unknown factor replaced by the size to plan for."""
        for prime, stand_in in self.unknown_sizes.items() if size > MOST_REAL_SIZE else ():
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
    def sliding_axes(self) -> dict[int, tuple[int, ...]]:
        """The axes along which a kernel slides, for each value that has some."""
        found = {}
        for index, rule in self.rules.items():
            node, labels = self.graph.nodes[index], (*rule.inputs, *rule.outputs)
            for value, own in zip((*node.inputs, *node.outputs), labels, strict=False):
                if axes := tuple(a for a, label in enumerate(own) if isinstance(label, Sliding)):
                    found[value] = axes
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
        if (key := (node, slot, cut)) not in self._axis_splits and cut.strips:
            is_usable = rule.in_tiles and None not in cut.strips
            tiled = self._reshaped_tile if rule.reshapes else self._labelled_tile
            self._axis_splits[key] = tiled(*key) if is_usable else None
        elif key not in self._axis_splits:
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
        if not labels or isinstance(label := labels[cut.axis], Sliding | None):
            return None
        shape = self.shapes[(*node.inputs, *node.outputs)[slot]]
        runs, size = math.prod(shape[: cut.axis]) * cut.groups, shape[cut.axis]
        if rule.most_runs and self.planned(runs) > rule.most_runs:
            return None
        if isinstance(label, Shifted) and not (cut.window and cut.window.length == size):
            return None
        if cut.groups % times_of(label):
            return None
        if isinstance(label, Grouped):
            if cut.window or label.count % cut.groups:
                return None
            size = label.count
        return self._matched(index, label, cut, size // cut.groups)

    def _matched(self, index: int, label: Hashable, cut: Cut, extent: int) -> AxisSplit | None:
        node, rule = self.graph.nodes[index], self.rules[index]

        def part(value: int, labels: Labels) -> Cut | None:
            return matching_cut(label, cut, labels, self.shapes[value])

        outputs = tuple(made or rule.combine for made in map(part, node.outputs, rule.outputs))
        for value, made in zip(node.outputs, outputs, strict=True):
            if made is None and (self.readers[value] or value in self.results):
                return None
        return AxisSplit(tuple(map(part, node.inputs, rule.inputs)), outputs, extent)

    def _labelled_tile(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        rule = self.rules[index]
        if not (labels := (*rule.inputs, *rule.outputs)[slot]):
            return None
        if not all(s and self._may_tile(rule, labels[s.axis], s) for s in cut.strips):
            return None
        found = self._matched(index, cut.label(labels), cut, 0)
        # An output that lacks only some of the axes would have to be both stored and summed.
        is_mixed = found and any(isinstance(c, Cut) and None in c.strips for c in found.outputs)
        return None if is_mixed else found

    def _may_tile(self, rule: Rule, label: Hashable, strip: Strip) -> bool:
        if label is None or isinstance(label, Grouped | Indexed):
            return False
        inputs, outputs = (
            {own for own in itertools.chain(*each) if axis_named(own) == axis_named(label)}
            for each in (rule.inputs, rule.outputs)
        )
        if not isinstance(label, Shifted | Sliding):
            return not any(isinstance(own, Repeated) for own in inputs | outputs)
        if not inputs or strip.groups > 1 or strip.step.numerator > MOST_REAL_SIZE:
            return False
        if isinstance(label, Sliding):
            return True
        ranges = [own for own in (*inputs, *outputs) if isinstance(own, Shifted)]
        lengths = sorted(self.planned(own.length) for own in ranges)
        return (
            len(inputs) == len(outputs) == len(rule.outputs) == 1  # an empty part has no label
            and all(abs(own.start) <= MOST_REAL_SIZE for own in ranges)
            and lengths[0] >= _LEAST_SHARE_OF_A_RANGE * lengths[1]
        )

    def _reshaped_tile(self, index: int, slot: int, cut: Cut) -> AxisSplit | None:
        node, strips = self.graph.nodes[index], list(filter(None, cut.strips))
        carried = [self._reshaped(index, slot, Cut(s.axis, s.groups)) for s in strips]
        ends = [each and (each.inputs if slot else each.outputs)[0] for each in carried]
        moved = [Strip(e.axis, e.groups, Fraction(1)) for e in ends if isinstance(e, Cut)]
        if len(set(moved)) < len(strips):
            return None
        shapes = self.shapes[node.inputs[0]], self.shapes[node.outputs[0]]
        own, other = shapes[::-1] if slot else shapes
        lengths = cut.lengths(own), Cut(0, strips=tuple(moved)).lengths(other)
        for at, (strip, old, new) in enumerate(zip(strips, *lengths, strict=True)):
            step = strip.step * new / old
            # Unknown sizes may only be whole factors of both the length and the step.
            if max(step.denominator, (step / new).numerator) > MOST_REAL_SIZE:
                return None
            moved[at] = moved[at]._replace(step=step)
        before, after = (cut, Cut.tiled(moved))[:: -1 if slot else 1]
        return AxisSplit((before, *[None] * (len(node.inputs) - 1)), (after,), 0)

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
