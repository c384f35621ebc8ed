"""Decides where the check for hidden keys is worth its time."""

from memsaver.search.chunk_loop import Loop
from memsaver.search.key_ranges import Attention, attentions_in
from memsaver.search.regions import pass_seconds

_CHECK_KERNELS = 120  # about how many small kernels one check launches
_PASSES_OVER_A_MASK = 4  # its minimum and its maximum, over the rows and over the keys
# A causal mask hides half of the keys. A check may take at most half of what that saves.
_MOST_CHECK_SHARE = 0.25


def worth_checking(loop: Loop, chunk: int) -> list[Attention]:
    """Return the attentions of a loop that should look for keys to skip, with chunks of this size."""
    nodes = loop.splittable.graph.nodes
    return [
        attention
        for attention in attentions_in(loop)
        if _check_seconds(attention, chunk)
        <= _MOST_CHECK_SHARE * sum(nodes[node].seconds for node in attention.key_splits)
    ]


def _check_seconds(attention: Attention, chunk: int) -> float:
    """Return the time of the checks of all chunks."""
    splittable, chunks = attention.loop.splittable, attention.loop.chunks(chunk)
    read_bytes = sum(
        splittable.whole_bytes(bias.value) * (1 if bias.cut else chunks)
        for bias in set(attention.biases(attention.logits))
    )
    launches = chunks * _CHECK_KERNELS * pass_seconds(splittable, 0)
    return launches + pass_seconds(splittable, _PASSES_OVER_A_MASK * read_bytes)
