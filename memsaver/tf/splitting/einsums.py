"""Rewrites each `Einsum` in a loop so that its kernel transposes less for each chunk.

The kernel transposes each operand into the layout of a batched matrix product, and the product into
the layout of the result (einsum_op_impl.h). A tensor that all chunks share can instead be
transposed once, outside the loop.
"""

from dataclasses import dataclass

from memsaver.machine.cuts import AxisSplit, Cut
from memsaver.machine.labels import Combine
from memsaver.search.chunk_loop import Loop
from memsaver.tf.analysis.extract import Extracted

Order = tuple[int, ...]
"""The axes for `tf.transpose`. Empty to leave a tensor as it is."""

# The extra time that a matrix product takes to read a transposed operand, as a share of the time of
# transposing that operand.
_ADJOINT_SHARE = 0.5


@dataclass(frozen=True)
class Arrangement:
    """The equation that an `Einsum` runs for each chunk, and the transposes outside the loop."""

    equation: str
    # Each operand's input slot, and the transpose that it gets before the loop.
    operands: tuple[tuple[int, Order], ...]
    result: Order  # the axis order in which the loop accumulates a sum; undone after the loop


def arrangements(loop: Loop, extracted: Extracted, chunk: int) -> dict[int, Arrangement]:
    """Return the cheapest arrangement of the loop's `Einsum` ops, by node.

    The result is empty under XLA, which chooses its own layouts.
    """
    splittable, found = loop.splittable, {}
    share = chunk / splittable.planned(loop.extent)
    for index, axis_split in () if extracted.target.compiled else loop.axis_splits.items():
        if extracted.ops[index].type != "Einsum":
            continue
        equation = extracted.ops[index].get_attr("equation").decode().replace(" ", "")
        terms = equation.replace("->", ",").split(",")
        labels = "".join(terms)
        if len(terms) != 3 or "." in labels or any(labels.count(k) == 1 for k in labels):
            continue
        node = splittable.graph.nodes[index]
        pairs = zip(
            (*node.inputs, *node.outputs), (*axis_split.inputs, *axis_split.outputs), strict=True
        )
        sizes = [
            splittable.elements[v] * (share if isinstance(part, Cut) else 1) for v, part in pairs
        ]
        options = (_arranged(terms, sizes, axis_split, slots) for slots in ((0, 1), (1, 0)))
        found[index] = min(options, key=lambda option: option[0])[1]
    return found


def _arranged(
    terms: list[str], sizes: list[float], axis_split: AxisSplit, slots: tuple[int, int]
) -> tuple[float, Arrangement]:
    """Arrange an `Einsum` with its operands in the order of `slots`.

    Return the cost, in elements transposed for each chunk, and the arrangement.
    """
    left, right, result = terms[slots[0]], terms[slots[1]], terms[2]
    batch = "".join(k for k in left if k in right and k in result)
    summed = "".join(k for k in left if k not in result)
    rows = "".join(k for k in left if k not in right)
    columns = "".join(k for k in right if k not in left)
    moved, written, operands = 0.0, [], []
    for slot, (one, other) in zip(slots, ((rows, summed), (summed, columns)), strict=True):
        term, straight, order = terms[slot], batch + one + other, Order()
        if term != straight:
            if term == batch + other + one:
                moved += _ADJOINT_SHARE * sizes[slot]
            elif axis_split.inputs[slot]:
                moved += sizes[slot]
            else:
                term, order = straight, tuple(map(term.index, straight))
        written.append(term)
        operands.append((slot, order))
    product, order = batch + rows + columns, Order()
    if product != result and axis_split.outputs[0] is Combine.SUM:
        result, order = product, tuple(map(result.index, product))
    elif product != result:
        moved += sizes[2]
    return moved, Arrangement(f"{','.join(written)}->{result}", tuple(operands), order)
