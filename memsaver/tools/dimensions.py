"""The sizes of a batch that a search can vary: its examples, their length, or an image's side."""

from collections.abc import Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Dimension:
    name: str  # also that of the parameter through which the user's function may take it
    title: str
    least: str  # the smallest that is tried, in words
    unit: int  # every size that is tried is a multiple of this
    first: int  # the size at which the search starts
    most_gain: int  # the search stops at this multiple of what fits without memsaver
    most_growth: int  # from one guess to the next


# What runs in chunks is bounded only by the size of its data, and an input pipeline holds more of
# that than a plan sees. So each search stops at 64 times the data. Networks that halve an image
# five times need a side that divides by 32.
BATCH = Dimension("batch", "Largest batch", "a batch of 1", 1, 32, 64, 64)
LENGTH = Dimension("length", "Longest sequence", "a length of 32", 32, 256, 64, 8)
SIDE = Dimension("side", "Largest square image", "an image of 32 x 32", 32, 224, 8, 3)


def resized(shapes: Sequence[Shape], dimension: Dimension, size: int) -> list[Shape]:
    """Return the shapes of a batch with another length or side.

    The array with the most elements shows the present one. Its length is its second axis, and its
    sides are all but the batch and the channels. Other arrays follow where they have those sizes,
    as labels and masks do. Raises `ValueError` if there is no such array.
    """
    main = max(shapes, key=lambda shape: (len(shape) > 3, len(shape) > 1), default=())
    if dimension is LENGTH:
        old = main[1:2] if len(main) in (2, 3) else ()
    else:
        old = () if len(main) < 4 else main[2:] if main[1] < main[-1] else main[1:-1]
    if not old:
        what = "sequence" if dimension is LENGTH else "image"
        raise ValueError(
            f"a batch of {' and '.join(map(str, shapes))} holds no {what}. Name a function that "
            f"takes `{dimension.name}`, and ends in `return model, batch`."
        )
    return [_with_size(shape, old, size) for shape in shapes]


def _with_size(shape: Shape, old: Shape, size: int) -> Shape:
    for start in (1,) if len(old) == 1 else (1, 2):
        if shape[start : start + len(old)] == old:
            return (*shape[:start], *[size] * len(old), *shape[start + len(old) :])
    return shape
