"""Weighs the check for hidden keys against the time that skipping them saves.

How much a mask hides may depend on the data. So a predicted time counts on the saving only for a
triangle that no data goes into (`Splittable.triangles`). Under any other mask it is a bonus.
Predicted memory never counts on it.
"""

from memsaver.search.chunk_loop import Loop
from memsaver.search.key_ranges import Attention, attentions_in
from memsaver.search.regions import launch_seconds, pass_seconds

_CHECK_KERNELS = 100  # about how many small kernels one check launches
_PASSES_OVER_A_MASK = 4  # its minimum and its maximum, over the rows and over the keys
_LEAST_GAIN = 2  # a causal mask must save this many times what the check takes


def worth_checking(loop: Loop, chunk: int) -> list[Attention]:
    """Return the attentions of a loop that look for keys to skip, with chunks of this size."""
    return [each for each in _attentions(loop) if _gained_seconds(each, chunk)]


def skipped_seconds(loop: Loop, chunk: int) -> float:
    """Return the time that a loop is predicted to save by skipping keys."""
    return sum(_gained_seconds(each, chunk) for each in _under_a_triangle(loop))


def most_skipped_seconds(loop: Loop) -> float:
    """Return a bound on `skipped_seconds` for any size of chunk."""
    return sum(map(_seconds, _under_a_triangle(loop))) / 2


def _attentions(loop: Loop) -> list[Attention]:
    found, key = loop.splittable.layouts, ("attentions", id(loop))
    if key not in found:
        found[key] = attentions_in(loop), loop  # while the loop is held, no other gets its id
    return found[key][0]


def _under_a_triangle(loop: Loop) -> list[Attention]:
    """Return the attentions whose masks are all triangles, of which the loop cuts the rows."""
    triangles = loop.splittable.triangles
    return [
        each
        for each in (_attentions(loop) if triangles else ())
        if all(
            bias.value in triangles and bias.cut and bias.cut.axis + 1 == bias.key_axis
            for bias in each.biases(each.logits)
        )
    ]


def _seconds(attention: Attention) -> float:
    return sum(attention.loop.splittable.graph.nodes[node].seconds for node in attention.key_splits)


def _gained_seconds(attention: Attention, chunk: int) -> float:
    """Return the time saved under a causal mask, less the check's, or 0 if that is too little."""
    splittable, chunks = attention.loop.splittable, attention.loop.chunks(chunk)
    saved_seconds = _seconds(attention) * (chunks - 1) / (2 * chunks)
    read_bytes = sum(
        splittable.whole_bytes(bias.value) * (1 if bias.cut else chunks)
        for bias in attention.biases(attention.logits)
    )
    check_seconds = chunks * _CHECK_KERNELS * launch_seconds(splittable)
    check_seconds += pass_seconds(splittable, _PASSES_OVER_A_MASK * read_bytes)
    return saved_seconds - check_seconds if saved_seconds >= _LEAST_GAIN * check_seconds else 0.0
