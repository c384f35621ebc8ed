"""Choosing which regions of a step run as loops over chunks, and how large the chunks are.

What a backend supplies is a `Splittable` (machine/splittable.py): the shape and item size of each
value, and a `Rule` for each node that it can run on a chunk. Give none to a node that is kept for
any reason, is among the fixed ones, or reads from another device. Scalars need no rule.

`choose_split` returns a `Split`, which is plain data. `loops_of` turns it into a `Layout`. To carry
that out, drop the nodes in `Layout.replaced`, and build each `Loop` with its `Chunking`:

- It runs `loop.instructions` (chunk_loop.py) for each start in `range(0, loop.extent,
  chunking.chunk)`. The last chunk may be shorter. If the loop has windows, the range covers
  them all. A loop with `tile_axes` runs them for each tile instead (tiles.py). `Loop.stretches`
  lists the chunks or the tiles.
- It comes after `loop.after`, and whatever came after `loop.stands_for` comes after it.
- `planning/loop_bodies.py` schedules its body, and gives the cost of the loop as one op. The
  estimates here assume that this op is never recomputed.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from memsaver.core.graph import Graph, Schedule
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import Timeline, lower_bound_bytes, simulate
from memsaver.machine.splittable import Splittable
from memsaver.search.choose import Mode, choose_schedule, goal_for
from memsaver.search.chunk_loop import Loop
from memsaver.search.loop_costs import body_graph, outer_graph, wide_sums_bytes
from memsaver.search.mask_costs import most_skipped_seconds, skipped_seconds
from memsaver.search.regions import Regions, Seed, TileSeed
from memsaver.search.remembering import remembered
from memsaver.search.split_loops import Layout, lay_out
from memsaver.search.tile_regions import add_tiles, grow_tiles, has_few_images
from memsaver.search.tiles import sides_to_try

# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

LEAST_PEAK_BYTES = 16 * 2**20  # a step with a lower plain peak is not worth a loop's overhead
LEAST_TENSOR_BYTES = 2**20  # nor is a step that has no tensor this large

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
_MOST_TILE_TIMES = 3  # of the whole's time; below it, smaller tiles are tried in any case
_MOST_CHUNKS = 1024  # an axis is halved until it has about this many chunks, at most
_MOST_NODES_PER_MEMBER = 4  # caps the nodes in all loop bodies, for each node in a region
_MOST_NODES_PER_TILED_MEMBER = 12  # more, as each norm over an image takes up to four loops
_LEAST_SHRINKING = 0.93  # chunks are halved again only if that cuts the scratch to this share
# Recomputation inside a loop is tried only if its body has this many nodes, and takes this share of
# the step's time.
_LARGE_BODY_NODES, _LARGE_BODY_SHARE = 48, 1 / 3
# A split must beat the unsplit step by this much in log(peak), or by this share of the plain time,
# since the predictions can be off by as much.
_LEAST_MEMORY_GAIN, _LEAST_TIME_GAIN = 0.15, 0.02


@dataclass(frozen=True)
class Chunking:
    """A loop's chunk size, and the limits for recomputation inside its body.

    With neither limit, nothing is recomputed there.
    """

    chunk: int  # how many units of `Loop.extent` one chunk has
    body_bytes: int | None = None
    body_overhead: float | None = None


@dataclass(frozen=True)
class Split:
    """The chosen split, as plain data from which `loops_of` rebuilds the loops."""

    least_elements: int  # `layout_for` explains this and `seeds`
    seeds: tuple[Seed, ...]
    chunkings: tuple[Chunking, ...]  # one for each loop
    tiles: tuple[TileSeed, ...] = ()


@dataclass(frozen=True)
class _Option:
    chunking: Chunking
    scratch_bytes: int
    seconds: float


class _Tiling(NamedTuple):
    least_elements: int
    most_axes: int
    stages: int
    by_resolution: bool


@dataclass(frozen=True)
class _Outcome:
    split: Split | None
    peak_bytes: int
    extra_seconds: float


class _Sketch(NamedTuple):
    """The loops of a split that has no chunk sizes yet, and a bound on what it can reach."""

    split: Split
    layout: Layout
    outer: Graph  # see `outer_graph`, also for `places`
    places: list[int]
    hope: _Outcome


def may_gain(graph: Graph) -> bool:
    """Return whether a step is large enough for splitting to be worth trying."""
    largest = max((value.bytes for value in graph.values), default=0)
    return (
        largest >= LEAST_TENSOR_BYTES
        and simulate(graph, graph.plain).peak_bytes >= LEAST_PEAK_BYTES
    )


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
) -> _Outcome | None:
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
    return _Outcome(split, peak_bytes, extra_seconds)


def layout_for(
    splittable: Splittable,
    least_elements: int,
    seeds: Sequence[Seed],
    tiles: Sequence[TileSeed] = (),
) -> Layout:
    """Return the loops over chunks for the regions that `seeds` describe, one region for each seed.

    A value is large if it has at least `least_elements` elements and its producer can be split. A
    seed is a pair: an index into the list of large values, and an axis of that value. Its region is
    found by following that axis through the neighbouring large values (`Regions.grow`). The regions
    of `tiles` come first.

    Raises `ValueError` if the step has no such value or axis, as when the seeds come from a plan
    for another step. Results are cached on `splittable`.
    """
    if (key := (least_elements, tuple(seeds), tuple(tiles))) in splittable.layouts:
        return splittable.layouts[key]
    regions = Regions(splittable, least_elements)
    for value, axes in [*((v, (axis,)) for v, axis in seeds), *((t.value, t.axes) for t in tiles)]:
        rank = len(splittable.shapes[regions.large[value]]) if value < len(regions.large) else 0
        if value < 0 or not axes or len(set(axes) & set(range(rank))) < len(axes):
            raise ValueError("it splits a tensor that the step does not have")
    for tile_seed in tiles:
        regions.add(grow_tiles(regions, tile_seed))
    for value, axis in seeds:
        regions.add(regions.grow((value, axis)))
    layout = splittable.layouts[key] = lay_out(regions)
    assert layout
    return layout


def loops_of(splittable: Splittable, split: Split) -> Layout:
    """Return the loops of a split.

    Raises `ValueError` if the split does not suit this step: a seed does not exist, or there is not
    exactly one valid chunking for each loop.
    """
    layout = layout_for(splittable, split.least_elements, split.seeds, split.tiles)
    if len(layout.loops) != len(split.chunkings) or any(c.chunk < 1 for c in split.chunkings):
        raise ValueError("it splits the step into other loops")
    return layout


def schedule_body(body: Graph, chunking: Chunking, *, rough: bool = False) -> Schedule:
    if chunking.body_bytes is None and chunking.body_overhead is None:
        return low_peak_order(body)
    limits = chunking.body_bytes, chunking.body_overhead
    return choose_schedule(body, Mode.AUTO, *limits, rough=rough)


class _Search:
    """Searches for the best split, trying several thresholds for what counts as a large tensor.

    It uses rough searches for schedules, as most of them are thrown away.
    """

    def __init__(
        self,
        graph: Graph,
        splittable: Splittable,
        mode: Mode,
        budget_bytes: int | None = None,
        max_overhead: float | None = None,
    ) -> None:
        self.graph, self.splittable, self.mode = graph, splittable, mode
        self.budget_bytes, self.max_overhead = budget_bytes, max_overhead
        self.goal = goal_for(graph, mode, budget_bytes, max_overhead)
        self.most_extra_seconds = self.goal.most_extra_seconds
        if budget_bytes is not None and max_overhead is not None:
            self.most_extra_seconds = max_overhead * graph.seconds
        self._tried: list[set[int]] = []
        self.plain_bytes = simulate(graph, graph.plain).peak_bytes

    def _outcome(self, split: Split | None, peak_bytes: int, extra_seconds: float) -> _Outcome:
        """Return an outcome, whose time is less by the page faults that its lower peak avoids."""
        paging = self.graph.paging_seconds
        avoided_seconds = paging(self.plain_bytes) - paging(peak_bytes)
        return _Outcome(split, peak_bytes, extra_seconds - avoided_seconds)

    def run(self) -> _Outcome | None:
        best = None
        for rungs in (_RUNGS, _LOWER_RUNGS):
            for least_elements, regions in self._ladder(rungs):
                sketch = self._sketch(least_elements, regions)
                outcome = self._price(sketch, best) if sketch else None
                if outcome and (best is None or self._rank(outcome) < self._rank(best)):
                    best = outcome
            if best and best.peak_bytes <= (self.budget_bytes or _GOOD_SHARE * self.plain_bytes):
                break
        if self._may_want_tiles(best):
            best = self._with_tiles(best)
        return best if best and self._beats_no_split(best) else None

    def _may_want_tiles(self, best: _Outcome | None) -> bool:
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

    def _with_tiles(self, rival: _Outcome | None) -> _Outcome | None:
        """Return the best of `rival` and of the splits into tiles.

        It prices the most hopeful thresholds and fences first. For the best it then varies the
        number of axes and of stages.
        """
        seen, best, chosen = set[tuple](), None, None

        def sketched(tiling: _Tiling) -> list[tuple[_Sketch, _Tiling]]:
            regions = Regions(self.splittable, tiling.least_elements)
            add_tiles(regions, tiling.most_axes, tiling.stages, tiling.by_resolution)
            key = tuple((*region.axis_splits.items(), region.fences) for region in regions.found)
            if not regions.found or key in seen:
                return []
            seen.add(key)
            regions.add_the_best()
            sketch = self._sketch(tiling.least_elements, regions)
            return [(sketch, tiling)] if sketch else []

        def price(candidates: list[tuple[_Sketch, _Tiling]]) -> None:
            nonlocal best, chosen
            candidates.sort(key=lambda pair: self._rank(pair[0].hope))
            for sketch, tiling in candidates[:_MOST_PRICED_TILINGS]:
                found = self._price(sketch, best)
                if found and (best is None or self._rank(found) < self._rank(best)):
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
        price(candidates)
        for most_axes in range(1, _MOST_TILE_AXES):
            price(sketched(chosen._replace(most_axes=most_axes)) if chosen else [])
        for stages in _STAGES:
            price(sketched(chosen._replace(stages=stages)) if chosen else [])
        return min(filter(None, (rival, best)), key=self._rank, default=None)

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

    def _ladder(self, rungs: Sequence[float]) -> Iterator[tuple[int, Regions]]:
        """Yield each threshold for a large tensor, in elements, with the regions that it gives.

        The lowest threshold comes first: it may give one loop over the batch, which lets `_price`
        reject the others early. A threshold is skipped if its regions cover no nodes, or the same
        nodes as an earlier one.
        """
        for least in self._thresholds(rungs):
            regions = Regions(self.splittable, least)
            regions.add_the_best()
            if regions.taken and regions.taken not in self._tried:
                self._tried.append(regions.taken)
                yield least, regions

    def _rank(self, outcome: _Outcome) -> tuple[float, ...]:
        is_slow = outcome.extra_seconds > self.most_extra_seconds
        return is_slow, *self.goal.rank(outcome.peak_bytes, outcome.extra_seconds)

    def _beats_no_split(self, best: _Outcome) -> bool:
        if best.extra_seconds > self.most_extra_seconds:
            return False
        graph, is_over = self.graph, best.peak_bytes > (self.budget_bytes or math.inf)
        if self.budget_bytes is None or is_over:
            best = replace(best, peak_bytes=int(best.peak_bytes * math.exp(_LEAST_MEMORY_GAIN)))
        else:
            best = replace(
                best, extra_seconds=best.extra_seconds + _LEAST_TIME_GAIN * graph.seconds
            )

        def beats(peak_bytes: float, extra_seconds: float) -> bool:
            return self._rank(best) < self._rank(
                self._outcome(None, int(peak_bytes), extra_seconds)
            )

        if beats(lower_bound_bytes(graph), 0.0):
            return True
        return beats(self._unsplit.peak_bytes, self._unsplit.seconds - graph.seconds)

    def _sketch(self, least: int, regions: Regions) -> _Sketch | None:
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
        hope = self._outcome(None, lower_bound_bytes(outer), extra_seconds)
        return _Sketch(Split(least, seeds, (), tiles), layout, outer, places, hope)

    def _price(self, sketch: _Sketch, rival: _Outcome | None) -> _Outcome | None:
        """Choose the best chunk sizes for these loops, and return the outcome.

        Returns `None` if they are sure to be too slow or to lose to `rival`.
        """
        bare, layout, outer, places, hope = sketch
        if hope.extra_seconds > self.most_extra_seconds or (
            rival and self._rank(hope) >= self._rank(rival)
        ):
            return None
        base_seconds, floor_bytes = outer.seconds - self.graph.seconds, hope.peak_bytes
        options = [self._options(loop) for loop in layout.loops]
        self.splittable.layouts[bare.least_elements, bare.seeds, bare.tiles] = layout

        def fit(
            peak_bytes: int, around: list[int], seconds: float
        ) -> tuple[_Outcome, list[_Option]]:
            """Pick the best option for each loop, and return the outcome and those options.

            The rest of the step peaks at `peak_bytes`, and holds `around[i]` while loop `i` runs.
            """
            levels = {
                a + o.scratch_bytes for a, each in zip(around, options, strict=True) for o in each
            }
            found = []
            for level in sorted({max(level, peak_bytes) for level in levels}):
                picked = [
                    _fastest(each, level - a) for a, each in zip(around, options, strict=True)
                ]
                held = max(a + o.scratch_bytes for a, o in zip(around, picked, strict=True))
                split = replace(bare, chunkings=tuple(option.chunking for option in picked))
                extra = seconds + sum(option.seconds for option in picked)
                found.append((self._outcome(split, max(held, peak_bytes), extra), picked))
            return min(found, key=lambda pair: self._rank(pair[0]))

        def fit_to(schedule: Schedule) -> _Outcome:
            timeline = simulate(outer, schedule)
            around = [int(timeline.held_bytes[schedule.index(place)]) for place in places]
            return fit(timeline.peak_bytes, around, timeline.seconds - self.graph.seconds)[0]

        order = low_peak_order(outer)
        held_bytes, best = simulate(outer, order).held_bytes, fit_to(order)
        for at, (loop, place, each) in enumerate(zip(layout.loops, places, options, strict=True)):
            around_bytes = int(held_bytes[order.index(place)])
            each += self._with_recomputation(loop, each, at, around_bytes, best)
        best = fit_to(order)
        fits = self.budget_bytes is not None and best.peak_bytes <= self.budget_bytes
        ordered_bytes = int(held_bytes.max())
        is_cheap = best.extra_seconds - hope.extra_seconds < _LEAST_TIME_GAIN * self.graph.seconds
        if ordered_bytes < 1.1 * floor_bytes or (fits and is_cheap):
            return best

        # Choose chunks for a guess at the peak after recomputation, search for a schedule with
        # those, and then choose chunks again for that schedule.
        guess = min(math.isqrt(floor_bytes * ordered_bytes), 3 * floor_bytes)
        if self.budget_bytes is not None:
            guess = max((floor_bytes + 2 * self.budget_bytes) // 3, floor_bytes)
        first, picked = fit(guess, [guess] * len(places), base_seconds)
        priced = outer.with_nodes(
            {
                place: replace(outer.nodes[place], seconds=o.seconds, scratch_bytes=o.scratch_bytes)
                for place, o in zip(places, picked, strict=True)
            }
        )
        spent = max(first.extra_seconds / self.graph.seconds, 1e-9)
        limits = self.budget_bytes, self.max_overhead, spent
        scheduled = fit_to(choose_schedule(priced, self.mode, *limits, rough=True))
        return min(best, scheduled, key=self._rank)

    def _options(self, loop: Loop) -> list[_Option]:
        """Return options with ever smaller chunks, as long as they lower the loop's memory."""
        sizes = _chunk_sizes(extent := self.splittable.planned(loop.extent))
        if loop.tile_axes:
            sizes = [extent, *sides_to_try(loop.tile_axes, self.splittable.planned)]
        found: list[_Option] = []
        order = None
        for chunk in sizes:
            body = body_graph(loop, chunk)
            order = order or low_peak_order(body)
            option = self._option(loop, Chunking(chunk), body, order)
            if found and option.scratch_bytes > _LEAST_SHRINKING * found[-1].scratch_bytes:
                if loop.tile_axes and option.seconds < _MOST_TILE_TIMES * loop.seconds:
                    continue  # another kernel has taken over, and needs more for now
                break
            found.append(option)
            spare_seconds = self.most_extra_seconds + self.graph.paging_seconds(self.plain_bytes)
            if option.seconds - loop.seconds > min(spare_seconds, self.graph.seconds):
                break
        return found

    def _option(self, loop: Loop, chunking: Chunking, body: Graph, order: Schedule) -> _Option:
        timeline = simulate(body, order)
        scratch_bytes = timeline.peak_bytes + wide_sums_bytes(loop)
        seconds = loop.chunks(chunking.chunk) * timeline.seconds
        return _Option(chunking, scratch_bytes, seconds - skipped_seconds(loop, chunking.chunk))

    def _with_recomputation(
        self, loop: Loop, options: list[_Option], at: int, around_bytes: int, without: _Outcome
    ) -> list[_Option]:
        """Return options that also recompute inside the body of the loop, which has index `at`.

        It is tried only for a loop that takes much of the step's time, and much of its peak even
        with the smallest chunk.
        """
        smallest = options[-1]
        if (
            len(loop.axis_splits) < _LARGE_BODY_NODES
            or loop.seconds < _LARGE_BODY_SHARE * self.graph.seconds
            or 3 * smallest.scratch_bytes < without.peak_bytes
            or without.peak_bytes <= (self.budget_bytes or 0)
        ):
            return []
        if self.budget_bytes is not None:
            room_bytes = max(self.budget_bytes - around_bytes - wide_sums_bytes(loop), 1)
            return [self._recomputing(loop, replace(smallest.chunking, body_bytes=room_bytes))]
        assert without.split
        chosen = next(o for o in options if o.chunking == without.split.chunkings[at])
        most_seconds = self.most_extra_seconds - without.extra_seconds + chosen.seconds
        found = []
        # Small chunks may use up the time, which larger ones leave for recomputation.
        for option in (o for o in reversed(options) if o.seconds < most_seconds):
            found.append(self._within(loop, option, most_seconds))
            if len(found) == 2 or 2 * (most_seconds - option.seconds) > self.most_extra_seconds:
                break
        return found

    def _within(self, loop: Loop, option: _Option, most_seconds: float) -> _Option:
        """Return the option with as much recomputation as this time allows."""
        aim_seconds = most_seconds
        for _ in range(2):  # a rough search can pass its limit a little
            share = round(0.99 * max(aim_seconds / option.seconds - 1, 0), 3)
            found = self._recomputing(loop, replace(option.chunking, body_overhead=share))
            if found.seconds <= most_seconds:
                break
            aim_seconds -= 2 * (found.seconds - most_seconds)
        return found

    def _recomputing(self, loop: Loop, chunking: Chunking) -> _Option:
        body = body_graph(loop, chunking.chunk)
        return self._option(loop, chunking, body, schedule_body(body, chunking, rough=True))


def _fastest(options: list[_Option], room_bytes: int) -> _Option:
    """Return the fastest option that fits, or the smallest if none does."""
    return min(options, key=lambda o: (max(o.scratch_bytes - room_bytes, 0), o.seconds))


def _chunk_sizes(extent: int) -> list[int]:
    """Return the chunk sizes to try: half the extent, a quarter, and so on.

    Each is lowered to a divisor of the extent if one is near.
    """
    found = []
    for power in range(1, _MOST_CHUNKS.bit_length()):
        size = -(-extent // 2**power)
        near = range(size, int(0.6 * size), -1)[:4096]
        found.append(next((divisor for divisor in near if extent % divisor == 0), size))
    return list(dict.fromkeys(found))
