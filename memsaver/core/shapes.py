"""Comparing the shapes of two calls' arguments."""

from collections.abc import Sequence

Shape = tuple[int, ...]


def is_within(shapes: Sequence[Shape], largest: Sequence[Shape]) -> bool:
    """Return whether both lists have the same ranks, and no axis is longer than in `largest`."""
    return [*map(len, shapes)] == [*map(len, largest)] and all(
        size <= most
        for pair in zip(shapes, largest, strict=True)
        for size, most in zip(*pair, strict=True)
    )
