"""How a loop cuts a tensor into chunks or tiles, and how an op passes a cut on."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from memsaver.machine.labels import Combine, Labels, Shifted, axis_named, scale_of, times_of

MOST_REAL_SIZE = 2**60  # a larger size has an unknown factor: see `Splittable`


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
            if abs(term) <= MOST_REAL_SIZE:
                known += term
            elif -term in unknown:
                unknown.remove(-term)
            else:
                unknown.append(term)
        return Window((*sorted(unknown), *([known] if known else [])), length)


class Strip(NamedTuple):
    """One of the axes along which a tensor is cut into tiles.

    As in `Cut`, it lies behind `groups` in `axis`. It reaches to the end of that axis, or to the
    next strip in it.
    """

    axis: int
    groups: int
    step: Fraction  # its elements for each element of the tensor at which the region started


class Cut(NamedTuple):
    """The axis along which a tensor is cut into chunks.

    View `axis` as three axes `[groups, extent, rest]`, where `extent` is the loop's. A chunk is a
    range of the middle one. `groups` is 1 unless a reshape has merged the cut axis with earlier
    ones. With a `window`, the middle axis has the window's length, and a chunk is the part of the
    loop's range that lies in the window, which may be empty.

    In a loop over tiles, `strips` says it all. It has an entry for each axis of the tiles, which is
    `None` if the tensor is broadcast along that axis.
    """

    axis: int
    groups: int = 1
    window: Window | None = None
    strips: tuple[Strip | None, ...] = ()

    @classmethod
    def tiled(cls, strips: Sequence[Strip | None]) -> "Cut | None":
        first = next(filter(None, strips), None)
        return first and cls(first.axis, first.groups, None, tuple(strips))

    def label(self, labels: Labels) -> Hashable:
        """Return the label of the cut axis, or for tiles a tuple with that of each strip."""
        if self.strips:
            return tuple(strip and labels[strip.axis] for strip in self.strips)
        return labels[self.axis]

    def lengths(self, shape: Sequence[int]) -> list[int]:
        """Return the length of each strip, or 0 for one that the tensor lacks."""

        def length(own: Strip) -> int:
            later = (s.groups for s in self.strips if s and s.axis == own.axis and s > own)
            return min(later, default=shape[own.axis]) // own.groups

        return [length(strip) if strip else 0 for strip in self.strips]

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
    if cut.strips:
        assert isinstance(label, tuple)
        return Cut.tiled(
            [_matching_strip(*pair, labels) for pair in zip(label, cut.strips, strict=True)]
        )
    for axis, own in enumerate(labels):
        if axis_named(own) == axis_named(label):
            window = cut.window
            if window and isinstance(own, Shifted) and isinstance(label, Shifted):
                window = window.moved(own.start, label.start, shape[axis])
            return Cut(axis, cut.groups * times_of(own) // times_of(label), window)
    return None


def _matching_strip(label: Hashable, strip: Strip | None, labels: Labels) -> Strip | None:
    for axis, own in enumerate(labels):
        if strip and axis_named(own) == axis_named(label):
            return Strip(axis, strip.groups, strip.step * scale_of(own) / scale_of(label))
    return None


class AxisSplit(NamedTuple):
    """How one node runs on a chunk: where each input and output is cut, or how it is combined.

    `None` marks an input that is read whole, or an output that nothing reads.
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Combine | None, ...]
    extent: int  # the node can run in any loop whose extent divides this; 0 with windows or tiles

    @property
    def windows(self) -> set[Window]:
        cuts = (cut for cut in (*self.inputs, *self.outputs) if isinstance(cut, Cut))
        return {cut.window for cut in cuts if cut.window}
