"""Attention masks that a chunk of queries may or may not use to skip keys. For any framework."""

import numpy as np

from memsaver.machine.operators import Operator
from memsaver.search.regions import Regions
from memsaver.search.split import Chunking, Split, layout_for

HEADS, LENGTH, WIDTH, CHUNK = 8, 640, 4, 200  # the last chunk is shorter
ROWS, KEYS = np.arange(LENGTH)[:, None], np.arange(LENGTH)
CAUSAL, OPEN = KEYS <= ROWS, np.ones((LENGTH, LENGTH), bool)
WINDOW = CAUSAL & (KEYS > ROWS - 9)
MASKS = {
    "causal": CAUSAL,
    "window": WINDOW,
    "open": OPEN,
    "closed": ~OPEN,
    "left padding": CAUSAL & (KEYS >= 3),
    "right padding": CAUSAL & (KEYS < 500),
    "one hidden row": WINDOW & (ROWS != 250),
    "one far key": WINDOW | ((ROWS == 199) & (KEYS == LENGTH - 1)),
    "documents": CAUSAL & (KEYS // 70 == ROWS // 70),
}
# Which of the queries, keys and values gets a number at a position that "right padding" hides.
OUTLIERS = [(1, 1e5), (0, np.nan), (1, np.nan), (1, np.inf), (2, np.inf), (2, np.nan)]


def by_queries(splittable, least=LENGTH**2):
    """A split of each softmax's region along its queries."""
    large, producer = Regions(splittable, least).large, splittable.graph.producer
    softmaxes = {n for n, each in splittable.formulas.items() if each.operator is Operator.SOFTMAX}
    seeds = tuple(
        (at, len(splittable.shapes[value]) - 2)
        for at, value in enumerate(large)
        if producer[value] in softmaxes
    )
    loops = layout_for(splittable, least, seeds).loops
    assert loops
    return Split(least, seeds, (Chunking(CHUNK),) * len(loops))
