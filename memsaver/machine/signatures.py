"""Constructors for split rules, one for each family of ops that frameworks have in common.

A backend's table maps each of its ops to one of these, and fills in the op's ranks and axes.
"""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from memsaver.machine.labels import Combine, Labels, Rule, Shifted, Sliding, axis_named

Shape = Sequence[int]

# An indexed axis is cut only if the table has this many times the elements that are looked up,
# since each chunk goes through all the indices.
_LEAST_TABLE_RATIO = 16


@dataclass(frozen=True)
class Signature:
    """The labels of an op's axes, as in an einsum. `rule` turns them into the op's `Rule`.

    A backend that traces with unknown sizes also works out the outputs' sizes from the labels. Only
    such a backend needs `sizes`, `broadcasts` and `hands_on`.
    """

    inputs: Sequence[Labels]  # inputs past the end of this list are read whole
    outputs: Sequence[Labels]  # an axis labelled `None` has a size that is known while tracing
    combine: Combine | None = None
    uncut: Collection[Hashable] = ()  # labels that carry a size, but whose axes are never cut
    sizes: Mapping[Hashable, int] = field(default_factory=dict)  # sizes that no input's axis gives
    reshapes: bool = False
    most_runs: int | None = None
    broadcasts: Collection[Hashable] = ()  # labels whose size may be 1 on some of the tensors
    hands_on: bool = False  # each output has the sizes of the input at the same index
    in_tiles: bool = True

    def rule(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Rule:
        """Return the rule for tensors of these shapes. A broadcast or empty axis is never cut."""
        if self.reshapes:
            return Rule(reshapes=True)

        # A tensor of length 1 under a kernel is not broadcast, so no tensor is cut there.
        every = itertools.chain(*self.inputs, *self.outputs)
        uncut = {
            *self.uncut,
            *(k.of for k in every if isinstance(k, Sliding) and k.length in (0, 1)),
        }

        def if_cut(label: Hashable, size: int) -> Hashable:
            is_whole = size == (0 if isinstance(label, Shifted) else 1)
            return None if is_whole or axis_named(label) in uncut else label

        def cut(labels: Labels, shape: Shape) -> Labels:
            return tuple(map(if_cut, labels, shape))

        labelled = [*self.inputs, *[()] * (len(inputs) - len(self.inputs))]
        return Rule(
            tuple(map(cut, labelled, inputs)),
            tuple(map(cut, self.outputs, outputs)),
            self.combine,
            most_runs=self.most_runs,
            in_tiles=self.in_tiles,
        )


def numbered(rank: int, but: Collection[Hashable] = ()) -> Labels:
    """Label each axis with its index, and those in `but` with `None`."""
    return tuple(None if axis in but else axis for axis in range(rank))


def elementwise(ranks: Sequence[int], *, broadcasts: bool = True) -> Signature:
    """An op whose inputs line up from the last axis, as in NumPy."""
    inputs = [_from_the_right(rank) for rank in ranks]
    output = max(inputs, key=len)
    return Signature(inputs, [output], broadcasts=output if broadcasts else ())


def along(
    ranks: Sequence[int],
    axes: Collection[int] = (),
    *,
    resized: Mapping[int, int] | None = None,
    outputs: int = 1,
) -> Signature:
    """An op that mixes elements only along some axes, such as a softmax or a pooling window.

    Those are `axes`, and the keys of `resized`, which gives the size that each has in the output.
    The inputs, scalars apart, have the same axes as the outputs.
    """
    sizes: dict[Hashable, int] = dict((resized or {}).items())
    inputs = [numbered(rank, but=sizes) for rank in ranks]
    return Signature(inputs, [numbered(max(ranks))] * outputs, None, {*axes, *sizes}, sizes)


def parts_of(
    whole: Shape,
    parts: Sequence[Shape],
    starts: Mapping[int, Sequence[int]],
    *,
    joins: bool = False,
    uncut: Collection[int] = (),
) -> Signature:
    """An op that takes parts out of a whole tensor, as a slice or a split does.

    With `joins` it makes the whole from its parts, as a pad or a concatenation does. `starts` has,
    for each axis on which they differ, where each part starts in the whole. Those of these axes
    that have strides or gaps belong in `uncut` too.
    """

    def labels(shape: Shape, part: int | None) -> Labels:
        return tuple(
            Shifted(axis, 0 if part is None else starts[axis][part], size)
            if axis in starts
            else axis
            for axis, size in enumerate(shape)
        )

    one, several = [labels(whole, None)], [labels(shape, at) for at, shape in enumerate(parts)]
    shifted = {k for own in (*one, *several) for k in own if isinstance(k, Shifted)}
    sizes: dict[Hashable, int] = {label: label.length for label in shifted}
    return Signature(several if joins else one, one if joins else several, None, uncut, sizes)


def is_sparse_lookup(table_elements: int, found_elements: int) -> bool:
    """Return whether a gather or a scatter touches so little of its table that `Indexed` pays."""
    return table_elements >= _LEAST_TABLE_RATIO * found_elements


def reduction(
    rank: int, axes: Collection[int], combine: Combine | None, *, keeps_axes: bool = False
) -> Signature:
    """A reduction over `axes`. With no `combine` for partial results, those axes are never cut."""
    output = tuple("one" if a in axes else a for a in range(rank) if keeps_axes or a not in axes)
    uncut = {"one", *([] if combine else axes)}
    return Signature([numbered(rank)], [output], combine, uncut, {"one": 1})


def einsum(equation: str, ranks: Sequence[int]) -> Signature | None:
    """A product with an explicit output, such as "...ik,...kj->...ij".

    Returns `None` if one term repeats a label, as a diagonal does.
    """
    operands, result = equation.replace(" ", "").split("->")

    def spelled_out(term: str, hidden: int) -> Labels:
        head, dots, tail = term.partition("...")
        return (*head, *_from_the_right(hidden if dots else 0), *tail)

    terms = operands.split(",")
    hidden = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    inputs, output = list(map(spelled_out, terms, hidden)), spelled_out(result, max(hidden))
    if any(len(set(labels)) < len(labels) for labels in (*inputs, output)):
        return None
    return Signature(inputs, [output], Combine.SUM, broadcasts=_from_the_right(max(hidden)))


def contraction(
    ranks: Sequence[int], summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> Signature:
    """A product, given each operand's summed and batch axes. The batch axes lead the output."""
    sides, free = [], []
    for side, rank in enumerate(ranks):
        shared = {axis: f"sum{index}" for index, axis in enumerate(summed[side])}
        shared |= {axis: f"batch{index}" for index, axis in enumerate(batch[side])}
        sides.append(tuple(shared.get(axis, f"{side}:{axis}") for axis in range(rank)))
        free += [label for axis, label in enumerate(sides[-1]) if axis not in shared]
    return Signature(sides, [(*(sides[0][axis] for axis in batch[0]), *free)], Combine.SUM)


def transpose(permutation: Sequence[int]) -> Signature:
    rank = len(permutation)
    return Signature([numbered(rank)], [tuple(int(axis) % rank for axis in permutation)])


def reshape(shape: Shape) -> Signature:
    """An op that gives its first input this shape, and keeps the elements in row-major order."""
    return Signature([], [numbered(len(shape))], sizes=dict(enumerate(shape)), reshapes=True)


def broadcast(shape: Shape, axes: Sequence[int] = ()) -> Signature:
    """An op that fills this shape. `axes` are where the axes of its first input end up, if any."""
    labels, sizes = numbered(len(shape)), dict[Hashable, int](enumerate(shape))
    inputs = [tuple(map(int, axes))] if axes else []
    return Signature(inputs, [labels], sizes=sizes, broadcasts=labels)


def stack(rank: int, axis: int, count: int) -> Signature:
    """An op that joins `count` tensors of this rank along a new axis."""
    each = numbered(rank)
    output = (*each[:axis], "new", *each[axis:])
    return Signature([each] * count, [output], None, ["new"], {"new": count})


def unstack(rank: int, axis: int, count: int) -> Signature:
    whole = numbered(rank, but=[axis])
    return Signature([whole], [(*whole[:axis], *whole[axis + 1 :])] * count)


def gather(table_rank: int, index_rank: int, axis: int, batch_rank: int = 0) -> Signature:
    """A lookup along one axis of a table. Table and indices share their first `batch_rank` axes."""
    table = numbered(table_rank, but=[axis])
    own = [("index", each) for each in range(batch_rank, index_rank)]
    output = (*table[:axis], *own, *table[axis + 1 :])
    return Signature([table, (*table[:batch_rank], *own)], [output])


def _from_the_right(rank: int) -> Labels:
    return tuple(range(-rank, 0))
