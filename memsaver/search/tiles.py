"""Works out where the tiles of a loop lie, and which part of each is right.

A tile runs the loop's ops as they are, padding included, on a smaller image. Near an edge that the
whole image does not have, the results are wrong. So tiles overlap by a *halo*, and each *owns* only
its middle: that alone is stored, or counted in a sum. All tiles have one size, and the outer ones
end where the image does. Tiles start at multiples of a *unit*, which all strides divide.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from memsaver.machine.cuts import AxisSplit, Cut
from memsaver.machine.labels import Rule, Shifted, Sliding, axis_named
from memsaver.machine.splittable import Splittable

_MOST_TILES = 4096

_Halo = tuple[Fraction, Fraction]  # before and after, in elements of the region's first tensor


class Room(NamedTuple):
    """How many units fit in one tensor's axis before its last halo: `(length - after) // unit`."""

    length: int
    unit: int  # in this tensor's elements
    after: int  # the elements of halo after the part that a tile owns


@dataclass(frozen=True)
class TileAxis:
    """What a loop's ops demand of one axis of its tiles."""

    pitch: int  # a unit, in elements of the region's first tensor
    lead: int  # the units of halo before the part that a tile owns
    rooms: tuple[Room, ...]  # the smallest, less `lead`, is the length to divide into tiles

    def extent(self, planned: Callable[[int], int]) -> int:
        least = min((planned(room.length) - room.after) // room.unit for room in self.rooms)
        return max(least - self.lead, 1)


def tile_axes(
    splittable: Splittable, axis_splits: Mapping[int, AxisSplit], outputs: Collection[int]
) -> list[TileAxis]:
    """Return the axes of the tiles in which these nodes make `outputs`. Chunks have none."""
    first = next(iter(axis_splits.values()))
    cut = next((c for c in (*first.inputs, *first.outputs) if isinstance(c, Cut)), Cut(0))
    found = []
    for at in range(len(cut.strips)):
        halos = _halos(splittable, axis_splits, outputs, at)
        steps = {key: strip.step for key in halos if (strip := key[1].strips[at])}
        pitch = math.lcm(*(step.denominator for step in steps.values()))
        afters: dict[tuple[int, int], int] = {}
        for (value, cut), step in steps.items():
            length = cut.lengths(splittable.shapes[value])[at]
            common = math.gcd(length, step.numerator)  # cancels unknown sizes in the step
            key = length // common, int(step * pitch) // common
            after = math.ceil(halos[value, cut][1] * step / common)
            afters[key] = max(after, afters.get(key, after))
        lead = max(0, *(math.ceil(before / pitch) for before, _ in halos.values()))
        found.append(TileAxis(pitch, lead, tuple(Room(*k, n) for k, n in sorted(afters.items()))))
    return found


def _halos(
    splittable: Splittable, axis_splits: Mapping[int, AxisSplit], outputs: Collection[int], at: int
) -> dict[tuple[int, Cut], _Halo]:
    """Return how far beyond the owned part each tensor must be right, along one axis."""
    halos: dict[tuple[int, Cut], _Halo] = {}
    none = Fraction(0), Fraction(0)

    def widest(*each: _Halo) -> _Halo:
        return max(before for before, _ in each), max(after for _, after in each)

    for index, axis_split in reversed(list(axis_splits.items())):
        node, rule = splittable.graph.nodes[index], splittable.rules[index]
        made = list(zip(node.outputs, axis_split.outputs, strict=True))
        asked = [halos[v, cut] for v, cut in made if isinstance(cut, Cut) and (v, cut) in halos]
        if not asked or any(value in outputs for value in node.outputs):
            asked.append(none)
        before, after = halo = widest(*asked)
        halos.update(((value, cut), halo) for value, cut in made if isinstance(cut, Cut))
        for slot, (value, cut) in enumerate(zip(node.inputs, axis_split.inputs, strict=True)):
            if cut and (strip := cut.strips[at]):
                read = _as_sliding(rule, None if rule.reshapes else rule.inputs[slot][strip.axis])
                pace = strip.step / read.scale
                halo = (
                    (math.ceil(before * pace) * read.scale + read.before) / strip.step,
                    (math.ceil(after * pace) * read.scale + read.after) / strip.step,
                )
                halo = widest(halo, none) if read.is_counted else halo
                halos[value, cut] = widest(halo, halos.get((value, cut), halo))
    return halos


def _as_sliding(rule: Rule, label: Hashable) -> Sliding:
    """Return what an op reads of an input's axis, whatever kind of label that has."""
    if isinstance(label, Shifted):
        (made,) = {k for k in itertools.chain(*rule.outputs) if axis_named(k) == label.of}
        assert isinstance(made, Shifted)
        return Sliding(
            label.of, label.length, 1, label.start - made.start, made.start - label.start
        )
    return label if isinstance(label, Sliding) else Sliding(label, 0)


class Grid(NamedTuple):
    """The tiles along one axis. `slack` and `tiles` may be numbers that only a run knows."""

    pitch: int
    lead: int
    size: int  # the units from the start of one tile to that of the next
    slack: Any  # the units by which a tile is shorter than the whole
    tiles: Any


def grids(axes: Sequence[TileAxis], side: int, planned: Callable[[int], int]) -> list[Grid]:
    """Return even tiles that own up to `side` elements of the region's first tensor, or a unit."""
    found = []
    for axis in axes:
        extent = axis.extent(planned)
        tiles = -(-extent // max(side // axis.pitch, 1))
        size = -(-extent // tiles)
        found.append(Grid(axis.pitch, axis.lead, size, extent - size, tiles))
    return found


def sides_to_try(axes: Sequence[TileAxis], planned: Callable[[int], int]) -> Iterator[int]:
    """Yield ever shorter sides, each of which gives about 1.5 times the tiles of the last."""
    sides = {
        -(-axis.extent(planned) // tiles) * axis.pitch
        for axis in axes
        for tiles in {round(1.2**power) for power in range(3, 46)}
    }
    least = 2.0
    for side in sorted(sides, reverse=True):
        if (
            least
            <= (tiles := math.prod(g.tiles for g in grids(axes, side, planned)))
            <= _MOST_TILES
        ):
            least = 1.45 * tiles
            yield side


@dataclass(frozen=True)
class Side:
    """Where each tile lies along one axis of one tensor.

    The methods take the tile's number, and a function for the lesser of two numbers. They use
    nothing else but arithmetic, so they work on a framework's integers too.
    """

    axis: int  # of the tensor's `Tile.view`
    length: Any  # of a tile
    unit: Any
    grid: Grid
    period: Any  # the tiles in a row that lie at the same place along this axis
    before: int = 0  # how far `kept` reaches beyond the part that the tile owns
    after: int = 0

    def start(self, number: Any, least: Callable = min) -> Any:
        return least(self._place(number) * self.grid.size, self.grid.slack) * self.unit

    def kept(self, number: Any, least: Callable = min) -> tuple[Any, Any]:
        """Return the range, within the tile, that it owns, widened by `before` and `after`."""
        place, (_, lead, size, slack, tiles) = self._place(number), self.grid
        first = lead * self.unit - self.before
        end = (lead + least(size, slack - place * size)) * self.unit + self.after
        has_next = least(tiles - 1 - place, 1)
        return least(place, 1) * first, self.length + has_next * (end - self.length)

    def _place(self, number: Any) -> Any:
        return number // self.period % self.grid.tiles


@dataclass(frozen=True)
class Tile:
    """Computes the shapes of a loop's tiles, as `Chunk` does those of chunks."""

    grids: Sequence[Grid]
    size = 1  # the loop counts its tiles, from 0
    like = 0

    @property
    def count(self) -> Any:
        return math.prod(grid.tiles for grid in self.grids)

    def view(self, whole: Sequence[int], cut: Cut) -> tuple[tuple[int, ...], dict[int, int]]:
        """Return a shape in which each strip is an axis, and that axis for each of the tiles'."""
        shape, places, lengths = list[int](), {}, cut.lengths(whole)
        strips = sorted((strip, at) for at, strip in enumerate(cut.strips) if strip)
        for axis, size in enumerate(whole):
            own = [(strip, at) for strip, at in strips if strip.axis == axis]
            outer = own[0][0].groups if own else size
            shape += [outer] if outer != 1 or not own else []
            for _, at in own:
                places[at] = len(shape)
                shape.append(lengths[at])
        return tuple(shape), places

    def sides(self, whole: Sequence[int], cut: Cut, labels: Any = None) -> tuple[Side, ...]:
        """Return a tensor's sides. With the `labels` of its strips, they are those for a sum."""
        (shape, places), found = self.view(whole, cut), []
        for at, axis in sorted(places.items()):
            strip, grid, label = cut.strips[at], self.grids[at], labels and labels[at]
            assert strip
            unit = int(strip.step * grid.pitch)
            period = math.prod(later.tiles for later in self.grids[at + 1 :])
            reaches = isinstance(label, Sliding) and not label.is_counted
            reach = (label.before, label.after) if reaches else ()
            found.append(Side(axis, shape[axis] - grid.slack * unit, unit, grid, period, *reach))
        return tuple(found)

    def unfolded(self, whole: Sequence[int], cut: Cut) -> tuple[int, ...]:
        """Return the shape of a tile of the tensor's `view`."""
        lengths = {side.axis: side.length for side in self.sides(whole, cut)}
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.view(whole, cut)[0]))

    def shape(self, whole: Sequence[int], cut: Cut) -> tuple[int, ...]:
        found, lengths = list(whole), cut.lengths(whole)
        for strip, length, grid in zip(cut.strips, lengths, self.grids, strict=True):
            if strip:
                shorter = length - int(grid.slack * grid.pitch * strip.step)
                found[strip.axis] = found[strip.axis] // length * shorter
        return tuple(found)

    def share(self, splittable: Splittable, value: int, cut: Cut) -> float:
        """Return how much of a value a tile has, at the planned sizes."""
        found, planned = 1.0, splittable.planned
        lengths = cut.lengths(splittable.shapes[value])
        for strip, length, grid in zip(cut.strips, lengths, self.grids, strict=True):
            if strip:
                unit = planned(strip.step.numerator) * grid.pitch / strip.step.denominator
                found *= 1 - grid.slack * unit / planned(length)
        return found
