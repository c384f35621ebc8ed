"""Works out where a loop cuts each of its tensors, for any sizes that the step is called with.

The axes that a loop cuts have the same nominal size, but in a given call some may have size 1 and
be broadcast. Such an axis is not cut: every chunk reads or computes all of it. If that would give a
wrong result, as for a gradient that must be summed over all chunks, the loop runs as a single chunk
in that call. A loop that has windows does so whenever any of its axes is broadcast.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from memsaver.machine.cuts import Cut, Window
from memsaver.machine.labels import Combine
from memsaver.search.chunk_loop import Loop
from memsaver.tf.splitting import formulas
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.size_tensors import SizeTensors
from memsaver.tf.splitting.sizes import Dims


class Span(NamedTuple):
    """An axis, viewed as three axes `[groups, extent, rest]`. A chunk is a range of `extent`."""

    groups: int
    extent: int
    rest: int
    # This is 1, or an unknown size that is 0 in calls that do not cut the axis. `rest` is then the
    # whole axis.
    is_cut: int
    window: Window | None = None


class Spans:
    """The extent of one loop, the size of its chunks, and the `Span` of each axis that it cuts.

    Every number here is a size in the sense of `Sizes`, and so may be unknown. Each equals its
    nominal size unless the call broadcasts an unknown size.
    """

    def __init__(self, loop: Loop, analysis: SplitAnalysis, chunk: int) -> None:
        self._loop, self._analysis, self._sizes = loop, analysis, analysis.sizes
        if loop.windows:
            self.extent, self.may_cut = loop.extent, self._has_only_nominal_sizes()
            self.chunk = chunk
            return
        self.extent = self._longest_extent()
        conditions = {pair for index in loop.axis_splits for pair in self._conditions(index)}
        are_met = {self._are_equal(*pair) for pair in sorted(conditions)} - {1}
        self.may_cut = self._sizes.derive(formulas.least, 1, *sorted(are_met))
        self.chunk = self._either(self.may_cut, chunk, self.extent)

    def of(self, dims: Dims, cut: Cut) -> Span:
        size = dims[cut.axis]
        multiple = self._multiple(size, cut.window)
        extent = cut.window.length if cut.window else self.extent
        is_cut = self.may_cut if cut.window else self._are_equal(size, multiple * extent)
        return Span(
            self._either(is_cut, cut.groups, 1),
            self._either(is_cut, extent, 1),
            self._either(is_cut, multiple // cut.groups, size),
            is_cut,
            cut.window,
        )

    def as_one(self) -> "Spans":
        """Return the spans under which one chunk, from the first edge to the last, is the whole."""
        return self

    def edges(self, sizes: SizeTensors) -> list[Size]:
        """Return, in order, where the loop starts, where a window starts or ends, and its end."""
        if not self._loop.windows:
            return [0, sizes[self.extent]]
        ends = [(*w.terms, *more) for w in self._loop.windows for more in ((), (w.length,))]
        totals = dict.fromkeys(self._sizes.total(*terms) for terms in ends)
        first, *others = formulas.in_order([sizes[total] for total in totals])
        if self.may_cut == 1:
            return [first, *others]
        may_cut = sizes[self.may_cut]  # or else there is one chunk, from 0 to 1
        return [may_cut * first, *(formulas.either(may_cut, edge, 1) for edge in others)]

    def _has_only_nominal_sizes(self) -> int:
        """Return 1, or an unknown that is 0 in calls where a cut axis is not as its window says."""
        pairs = set()
        for index in self._loop.axis_splits:
            tensors = self._cut_tensors(index)
            for dims, cut in tensors:
                assert cut.window
                size = dims[cut.axis]
                pairs.add((size, self._multiple(size, cut.window) * cut.window.length))
            if self._loop.splittable.rules[index].reshapes:
                before, after = (math.prod(dims[: c.axis]) * c.groups for dims, c in tensors)
                pairs.add((before, after))
        are_met = {self._are_equal(*pair) for pair in sorted(pairs)} - {1}
        return self._sizes.derive(formulas.least, 1, *sorted(are_met))

    def folded(self, dims: Dims, cut: Cut) -> Dims:
        """Return the shape to reshape a tensor to, so that a chunk is a slice of its axis -2."""
        span = self.of(dims, cut)
        outer, inner = self._outer(dims, cut), span.rest * math.prod(dims[cut.axis + 1 :])
        return (span.extent, inner) if outer == 1 else (outer, span.extent, inner)

    def _outer(self, dims: Dims, cut: Cut) -> int:
        return math.prod(dims[: cut.axis]) * self.of(dims, cut).groups

    def _multiple(self, size: int, window: Window | None = None) -> int:
        """Return an axis's size divided by the loop's extent, assuming that it is not broadcast."""
        return self._sizes.nominal(size) // (window.length if window else self._loop.extent)

    def _cut_tensors(self, index: int) -> list[tuple[Dims, Cut]]:
        """Return the sizes and the cut of each tensor that a node cuts, inputs before outputs."""
        node, axis_split = self._loop.splittable.graph.nodes[index], self._loop.axis_splits[index]
        pairs = zip(
            (*node.inputs, *node.outputs), (*axis_split.inputs, *axis_split.outputs), strict=True
        )
        return [(self._analysis.dims[value], cut) for value, cut in pairs if isinstance(cut, Cut)]

    def _longest_extent(self) -> int:
        sizes = {
            dims[cut.axis] for i in self._loop.axis_splits for dims, cut in self._cut_tensors(i)
        }
        pairs = [(size, self._multiple(size)) for size in sorted(sizes)]
        extents = {
            self._sizes.derive(formulas.rounded_down, size, n) if size % n else size // n
            for size, n in pairs
        }
        if len(extents) == 1 and not any(size % n for size, n in pairs):
            return extents.pop()
        return self._sizes.derive(formulas.most, 1, *sorted(extents))

    def _conditions(self, index: int) -> Iterator[tuple[int, int]]:
        """Pairs of sizes that must be equal for a node to run in more than one chunk."""
        tensors = self._cut_tensors(index)
        are_cut = [self.of(*tensor).is_cut for tensor in tensors]
        for (dims, cut), is_cut in zip(tensors, are_cut, strict=True):
            yield self._either(is_cut, 1, dims[cut.axis]), 1
        if (
            Combine.SUM in self._loop.axis_splits[index].outputs
        ):  # every tensor must be cut, or each chunk would add the same term
            yield from ((is_cut, 1) for is_cut in are_cut)
        reshapes = self._loop.splittable.rules[index].reshapes
        if reshapes or index in self._analysis.unbroadcasts:
            yield are_cut[0], are_cut[-1]
        if reshapes:
            yield self._outer(*tensors[0]), self._outer(*tensors[-1])

    def _are_equal(self, a: int, b: int) -> int:
        return 1 if a == b else self._sizes.derive(formulas.are_equal, a, b)

    def _either(self, condition: int, if_true: int, if_false: int) -> int:
        if condition == 1 or if_true == if_false:
            return if_true
        return self._sizes.derive(formulas.either, condition, if_true, if_false)
