"""Chooses which regions of a step run as loops over chunks or over tiles."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

from memsaver.core.graph import Graph
from memsaver.core.simulator import Timeline, lower_bound_bytes, simulate
from memsaver.machine.splittable import Splittable
from memsaver.search.choose import Mode, choose_schedule
from memsaver.search.chunk_sizes import LEAST_TIME_GAIN, Outcome, Pricing, Sketch
from memsaver.search.loop_costs import outer_graph
from memsaver.search.mask_costs import most_skipped_seconds
from memsaver.search.regions import Regions, TileSeed
from memsaver.search.remembering import remembered
from memsaver.search.split import Chunking, Split
from memsaver.search.split_loops import lay_out
from memsaver.search.tile_regions import add_tiles, has_few_images

# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

# The three thresholds to try. A value counts as large if the largest has at most this many times
# its elements.
_RUNGS = (4.5, 36, 288)
# Large tensors that only tiny ones connect, as per-example gradients and their norms, need a lower
# threshold to share a loop. It is tried if the best split is over its budget, or else over this
# share of the plain peak.
_LOWER_RUNGS, _GOOD_SHARE = (2**17,), 1 / 8
# For tiles there is a threshold for each resolution, as the halo doubles with each that is added.
_TILE_RUNGS = (1.3, 2.6, 5.2, 10.4, 21, 288)
_MOST_TILE_AXES, _STAGES, _MOST_PRICED_TILINGS = 3, (2, 3, 4, 6, 9), 10
_OVERHEAD_FOR_STAGES = 0.6  # more stages are tried while the loops repeat over this share of a step
# With a small batch, tiles are tried unless the best split is under this share of the plain peak,
# or meets its budget within this overhead. With a larger one, only if nothing else meets a budget.
_SHARE_FOR_TILES, _OVERHEAD_FOR_TILES = 1 / 24, 0.1
_MOST_NODES_PER_MEMBER = 4  # caps the nodes in all loop bodies, for each node in a region
_MOST_NODES_PER_TILED_MEMBER = 12  # more, as each norm over an image takes up to four loops
# A split must beat the unsplit step by this much in log(peak). Predictions can be off by as much.
_LEAST_MEMORY_GAIN = 0.15


class _Tiling(NamedTuple):
    least_elements: int
    most_axes: int
    stages: int
    by_resolution: bool


def choose_split(
    graph: Graph,
    splittable: Splittable,
    mode: Mode,
    budget_bytes: int | None = None,
    max_overhead: float | None = None,
) -> Split | None:
    """Return the best split, or `None` if none clearly beats scheduling `graph` without splitting.

    Splits are ranked by the same goal as schedules. Only `Mode.AUTO` and `Mode.MEMORY` split; any
    other mode gets `None`. Results are cached.
    """
    best = _best_outcome(graph, splittable, mode, budget_bytes, max_overhead)
    return best.split if best else None


def estimate(
    graph: Graph, splittable: Splittable, mode: Mode, budget_bytes: int | None = None
) -> tuple[int, float] | None:
    """Return the simulated peak and overhead of the split that `choose_split` picks, if any."""
    best = _best_outcome(graph, splittable, mode, budget_bytes, None)
    return (best.peak_bytes, max(best.extra_seconds / graph.seconds, 0.0)) if best else None


def _best_outcome(
    graph: Graph,
    splittable: Splittable,
    mode: Mode,
    budget_bytes: int | None,
    max_overhead: float | None,
) -> Outcome | None:
    if mode not in (Mode.AUTO, Mode.MEMORY) or not splittable.rules or not graph.seconds:
        return None

    def search() -> tuple:
        best = _Search(graph, splittable, mode, budget_bytes, max_overhead).run()
        if not (best and best.split):
            return ()
        return *astuple(best.split), int(best.peak_bytes), float(best.extra_seconds)

    found = remembered(
        graph, ("split", splittable.digest, mode, budget_bytes, max_overhead), search
    )
    if not found:
        return None
    least_elements, seeds, chunkings, tiles, peak_bytes, extra_seconds = found
    split = Split(
        least_elements,
        tuple(map(tuple, seeds)),
        tuple(Chunking(*each) for each in chunkings),
        tuple(TileSeed(value, tuple(axes), *fencing) for value, axes, *fencing in tiles),
    )
    return Outcome(split, peak_bytes, extra_seconds)


class _Search(Pricing):
    """Searches for the best split, trying several thresholds for what counts as a large tensor."""

    def run(self) -> Outcome | None:
        best, tried = None, list[set[int]]()
        for rungs in (_RUNGS, _LOWER_RUNGS):
            for least_elements, regions in self._ladder(rungs, tried):
                sketch = self._sketch(least_elements, regions)
                outcome = self.price(sketch, best) if sketch else None
                if outcome and (best is None or self.rank(outcome) < self.rank(best)):
                    best = outcome
            if best and best.peak_bytes <= (self.budget_bytes or _GOOD_SHARE * self.plain_bytes):
                break
        if self._may_want_tiles(best):
            best = self._with_tiles(best)
        return best if best and self._beats_no_split(best) else None

    def _may_want_tiles(self, best: Outcome | None) -> bool:
        """Return whether tiles, which take long to search for, may do better than this."""
        splittable, peak_bytes = self.splittable, best.peak_bytes if best else self.plain_bytes
        if not splittable.sliding_axes:
            return False
        is_few = has_few_images(splittable)
        if self.budget_bytes is None:
            return is_few and peak_bytes > _SHARE_FOR_TILES * self.plain_bytes
        if best and peak_bytes <= self.budget_bytes:
            return is_few and best.extra_seconds > _OVERHEAD_FOR_TILES * self.graph.seconds
        return is_few or self._unsplit.peak_bytes > self.budget_bytes

    @functools.cached_property
    def _unsplit(self) -> Timeline:
        limits = self.budget_bytes, self.max_overhead
        return simulate(self.graph, choose_schedule(self.graph, self.mode, *limits, rough=True))

    def _with_tiles(self, rival: Outcome | None) -> Outcome | None:
        """Return the best of `rival` and of the splits into tiles.

        It prices the most hopeful thresholds and fences first. For the best it then varies the
        number of axes and of stages.
        """
        seen, best, chosen = set[tuple](), None, None

        def sketched(tiling: _Tiling) -> list[tuple[Sketch, _Tiling]]:
            regions = Regions(self.splittable, tiling.least_elements)
            add_tiles(regions, tiling.most_axes, tiling.stages, tiling.by_resolution)
            key = tuple((*region.axis_splits.items(), region.fences) for region in regions.found)
            if not regions.found or key in seen:
                return []
            seen.add(key)
            regions.add_the_best()
            sketch = self._sketch(tiling.least_elements, regions)
            return [(sketch, tiling)] if sketch else []

        def try_the_best(candidates: list[tuple[Sketch, _Tiling]]) -> None:
            nonlocal best, chosen
            candidates.sort(key=lambda pair: self.rank(pair[0].hope))
            for sketch, tiling in candidates[:_MOST_PRICED_TILINGS]:
                found = self.price(sketch, best)
                if found and (best is None or self.rank(found) < self.rank(best)):
                    best, chosen = found, tiling

        candidates = []
        for least in self._thresholds(_TILE_RUNGS):
            tiling = _Tiling(least, _MOST_TILE_AXES, 1, False)
            own = sketched(tiling) + sketched(tiling._replace(by_resolution=True))
            # Behind norms, each loop repeats the ones before it, which stages cut short.
            for stages in _STAGES if own else ():
                if own[-1][0].hope.extra_seconds > _OVERHEAD_FOR_STAGES * self.graph.seconds:
                    own += sketched(tiling._replace(stages=stages))
            candidates += own
        try_the_best(candidates)
        for most_axes in range(1, _MOST_TILE_AXES):
            try_the_best(sketched(chosen._replace(most_axes=most_axes)) if chosen else [])
        for stages in _STAGES:
            try_the_best(sketched(chosen._replace(stages=stages)) if chosen else [])
        return min(filter(None, (rival, best)), key=self.rank, default=None)

    def _thresholds(self, rungs: Sequence[float]) -> list[int]:
        splittable, graph = self.splittable, self.splittable.graph
        sizes = {
            splittable.elements[value]
            for index in splittable.rules
            for value in graph.nodes[index].outputs
            if graph.values[value].bytes
        }
        top = max(sizes, default=0)
        return sorted({min(s for s in sizes if s * rung >= top) for rung in rungs if top})

    def _ladder(
        self, rungs: Sequence[float], tried: list[set[int]]
    ) -> Iterator[tuple[int, Regions]]:
        """Yield each threshold for a large tensor, in elements, with the regions that it gives.

        The lowest threshold comes first: it may give one loop over the batch, which lets `price`
        reject the others early. A threshold is skipped if its regions cover no nodes, or the same
        nodes as one in `tried`, to which it adds.
        """
        for least in self._thresholds(rungs):
            regions = Regions(self.splittable, least)
            regions.add_the_best()
            if regions.taken and regions.taken not in tried:
                tried.append(regions.taken)
                yield least, regions

    def _beats_no_split(self, best: Outcome) -> bool:
        if best.extra_seconds > self.most_extra_seconds:
            return False
        graph, is_over = self.graph, best.peak_bytes > (self.budget_bytes or math.inf)
        if self.budget_bytes is None or is_over:
            best = replace(best, peak_bytes=int(best.peak_bytes * math.exp(_LEAST_MEMORY_GAIN)))
        else:
            best = replace(best, extra_seconds=best.extra_seconds + LEAST_TIME_GAIN * graph.seconds)

        def beats(peak_bytes: float, extra_seconds: float) -> bool:
            return self.rank(best) < self.rank(self.outcome(None, int(peak_bytes), extra_seconds))

        if beats(lower_bound_bytes(graph), 0.0):
            return True
        return beats(self._unsplit.peak_bytes, self._unsplit.seconds - graph.seconds)

    def _sketch(self, least: int, regions: Regions) -> Sketch | None:
        """Lay out these regions' loops, or return `None` if they give no usable ones."""
        tiles = tuple(r.seed for r in regions.found if isinstance(r.seed, TileSeed))
        seeds = tuple(r.seed for r in regions.found if not isinstance(r.seed, TileSeed))
        most_nodes = _MOST_NODES_PER_TILED_MEMBER if tiles else _MOST_NODES_PER_MEMBER
        layout = lay_out(regions, most_nodes * len(regions.taken) + 256)
        if not layout or not layout.loops:
            return None
        outer, places = outer_graph(self.splittable, layout)
        least_seconds = sum(lp.seconds - most_skipped_seconds(lp) for lp in layout.loops)
        extra_seconds = outer.seconds - self.graph.seconds + least_seconds
        hope = self.outcome(None, lower_bound_bytes(outer), extra_seconds)
        return Sketch(Split(least, seeds, (), tiles), layout, outer, places, hope)
