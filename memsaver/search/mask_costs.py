"""Weighs the check for hidden keys against the time that skipping them can save.

How much a mask hides is known only at run time. So no predicted time or limit counts on the saving.
It only decides where to check, and which of the chunk sizes that fit a budget is likely the fastest.
"""

from memsaver.search.chunk_loop import Loop
from memsaver.search.key_ranges import Attention, attentions_in
from memsaver.search.regions import launch_seconds, pass_seconds

_CHECK_KERNELS = 100  # about how many small kernels one check launches
_PASSES_OVER_A_MASK = 4  # its minimum and its maximum, over the rows and over the keys
_LEAST_GAIN = 2  # a causal mask must save this many times what the check takes


def worth_checking(loop: Loop, chunk: int) -> list[Attention]:
    """Return the attentions of a loop that look for keys to skip, with chunks of this size."""
    return [each for each in attentions_in(loop) if _gained_seconds(each, chunk)]


def likely_saved_seconds(loop: Loop, chunks: list[int]) -> list[float]:
    """Return the time that skipping saves for each of these chunk sizes, if the masks are causal."""
    attentions = attentions_in(loop)
    return [sum(_gained_seconds(each, chunk) for each in attentions) for chunk in chunks]


def _gained_seconds(attention: Attention, chunk: int) -> float:
    """Return the time saved under a causal mask, less the check's, or 0 if that is too little."""
    splittable, chunks = attention.loop.splittable, attention.loop.chunks(chunk)
    seconds = sum(splittable.graph.nodes[node].seconds for node in attention.key_splits)
    saved_seconds = seconds * (chunks - 1) / (2 * chunks)
    read_bytes = sum(
        splittable.whole_bytes(bias.value) * (1 if bias.cut else chunks)
        for bias in set(attention.biases(attention.logits))
    )
    check_seconds = chunks * _CHECK_KERNELS * launch_seconds(splittable)
    check_seconds += pass_seconds(splittable, _PASSES_OVER_A_MASK * read_bytes)
    return saved_seconds - check_seconds if saved_seconds >= _LEAST_GAIN * check_seconds else 0.0
