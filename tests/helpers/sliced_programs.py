"""Random programs that slice, pad and concatenate along axis 1, for any array library."""

import random

WIDTH = 4


def sliced_loss(seed, ops, x, weight):
    """`ops` has `pad(x, before, after)`, `concat`, `split`, `tanh`, `sum`, `mean` and `max`."""
    draw, h, terms = random.Random(seed), ops.tanh(x @ weight), []
    for _ in range(draw.randint(2, 4)):
        kind = draw.choice(["slice", "slice", "pad", "concat", "split", "stencil", "merge"])
        if kind == "slice":
            h = h[:, slice(*draw.choice([(None, -1), (1, None), (2, -1), (-6, None), (None, 7)]))]
        elif kind == "pad":
            h = ops.pad(h, draw.randint(0, 3), draw.randint(0, 2))
        elif kind == "concat":
            parts = [h, ops.tanh(x[:, : draw.randint(1, 3)])]
            h = ops.concat(parts[:: draw.choice([1, -1])])
        elif kind == "split":
            h, rest = ops.split(ops.pad(h, 0, 2), 2)
            terms.append(ops.sum(rest * rest))
        elif kind == "stencil":
            h = h[:, 1:] - 0.5 * h[:, :-1]
        else:
            terms.append(ops.sum(ops.tanh(ops.rows(h) @ weight)))
        h = ops.tanh(h @ weight + 0.1)
        terms.append(draw.choice([ops.sum, ops.mean, ops.max])(h * h))
    return sum(terms)
