"""Chooses the chunk sizes for a set of loops, and estimates the peak and the time of the step."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsaver.core.graph import Graph, Schedule
from memsaver.core.order import low_peak_order
from memsaver.core.simulator import simulate
from memsaver.machine.splittable import Splittable
from memsaver.search.choose import Mode, choose_schedule, goal_for
from memsaver.search.chunk_loop import Loop
from memsaver.search.loop_costs import body_graph, wide_sums_bytes
from memsaver.search.mask_costs import skipped_seconds
from memsaver.search.split import Chunking, Split, schedule_body
from memsaver.search.split_loops import Layout
from memsaver.search.tiles import sides_to_try

# Tuned on the benchmark models. docs/benchmarks.md shows what each part buys.

_MOST_TILE_TIMES = 3  # of the whole's time; below it, smaller tiles are tried in any case
_MOST_CHUNKS = 1024  # an axis is halved until it has about this many chunks, at most
_LEAST_SHRINKING = 0.93  # chunks are halved again only if that cuts the scratch to this share
# Recomputation inside a loop is tried only if its body has this many nodes, and takes this share of
# the step's time.
_LARGE_BODY_NODES, _LARGE_BODY_SHARE = 48, 1 / 3
LEAST_TIME_GAIN = 0.02  # of the plain time; predictions can be off by as much


@dataclass(frozen=True)
class _Option:
    chunking: Chunking
    scratch_bytes: int
    seconds: float


@dataclass(frozen=True)
class Outcome:
    split: Split | None
    peak_bytes: int
    extra_seconds: float


class Sketch(NamedTuple):
    """The loops of a split that has no chunk sizes yet, and a bound on what it can reach."""

    split: Split
    layout: Layout
    outer: Graph  # see `outer_graph`, also for `places`
    places: list[int]
    hope: Outcome


class Pricing:
    """Prices splits for one goal, by rough searches for schedules, as most are thrown away."""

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
        self.plain_bytes = simulate(graph, graph.plain).peak_bytes

    def outcome(self, split: Split | None, peak_bytes: int, extra_seconds: float) -> Outcome:
        """Return an outcome, whose time is less by the page faults that its lower peak avoids."""
        paging = self.graph.paging_seconds
        avoided_seconds = paging(self.plain_bytes) - paging(peak_bytes)
        return Outcome(split, peak_bytes, extra_seconds - avoided_seconds)

    def rank(self, outcome: Outcome) -> tuple[float, ...]:
        is_slow = outcome.extra_seconds > self.most_extra_seconds
        return is_slow, *self.goal.rank(outcome.peak_bytes, outcome.extra_seconds)

    def price(self, sketch: Sketch, rival: Outcome | None) -> Outcome | None:
        """Choose the best chunk sizes for these loops, and return the outcome.

        Returns `None` if they are sure to be too slow or to lose to `rival`.
        """
        bare, layout, outer, places, hope = sketch
        if hope.extra_seconds > self.most_extra_seconds or (
            rival and self.rank(hope) >= self.rank(rival)
        ):
            return None
        base_seconds, floor_bytes = outer.seconds - self.graph.seconds, hope.peak_bytes
        options = [self._options(loop) for loop in layout.loops]
        self.splittable.layouts[bare.least_elements, bare.seeds, bare.tiles] = layout

        def fit(
            peak_bytes: int, around: list[int], seconds: float
        ) -> tuple[Outcome, list[_Option]]:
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
                found.append((self.outcome(split, max(held, peak_bytes), extra), picked))
            return min(found, key=lambda pair: self.rank(pair[0]))

        def fit_to(schedule: Schedule) -> Outcome:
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
        is_cheap = best.extra_seconds - hope.extra_seconds < LEAST_TIME_GAIN * self.graph.seconds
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
        return min(best, scheduled, key=self.rank)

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
        self, loop: Loop, options: list[_Option], at: int, around_bytes: int, without: Outcome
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
