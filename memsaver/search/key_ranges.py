"""Finds the ops of a loop over chunks that can skip the keys which a mask hides from a chunk.

The *keys* are the last axis of a softmax. A key is *hidden* from a chunk if its weight is exactly 0
in each of the chunk's rows, which `mask_bounds.py` finds out at run time. The ops found here then
run only on the range from the first visible key to the last. That is exact because all that they
would have made at a hidden key is either read only among them, or is zero.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsaver.core.order import topological_order
from memsaver.machine.cuts import AxisSplit, Cut
from memsaver.machine.labels import Combine
from memsaver.machine.operators import Operator
from memsaver.machine.splittable import Splittable
from memsaver.search.chunk_loop import Chunk, Loop

# The result of these is zero if any operand is zero and the others are finite.
_PRODUCTS = (Operator.MULTIPLY, Operator.CONTRACT)
# The result of these is zero if the operand at this index is zero, and the other is harmless.
_SCALED_OPERAND = {Operator.DIVIDE: 0, Operator.TANH_GRADIENT: 1, Operator.SOFTMAX_GRADIENT: 0}


class Operand(NamedTuple):
    """A value as one op reads it."""

    value: int
    cut: Cut | None  # by the loop
    key_axis: int | None
    number: float | None = None  # set if the op holds the operand itself; `value` is its output


@dataclass(frozen=True)
class Attention:
    """A softmax in a loop, with the ops around it that can run on a range of its keys."""

    loop: Loop
    softmax: int
    key_splits: dict[int, AxisSplit]  # by node, how it is cut along the keys
    # The nodes that may have to wait for this softmax, so that its check cannot read their outputs.
    late: frozenset[int]

    @property
    def logits(self) -> Operand:
        return self.operands(self.softmax)[0]

    def has_rows_in(self, chunk: Chunk) -> bool:
        """Return whether a chunk has any of the softmax's rows, as it may not outside a window."""
        return bool(self.logits.cut and chunk.covered(self.logits.cut))

    def operator(self, node: int) -> Operator:
        return self.loop.splittable.formulas[node].operator

    @functools.cached_property
    def reads(self) -> dict[int, list[Operand]]:
        """All inputs of each node."""
        nodes, found = self.loop.splittable.graph.nodes, {}
        for node, split in self.key_splits.items():
            cuts, axes = self.loop.axis_splits[node].inputs, (c and c.axis for c in split.inputs)
            found[node] = list(map(Operand, nodes[node].inputs, cuts, axes))
        return found

    def operands(self, node: int) -> list[Operand]:
        return [
            self.reads[node][each]
            if isinstance(each, int)
            else Operand(self.output(node), None, None, each)
            for each in self.loop.splittable.formulas[node].operands
        ]

    @functools.cached_property
    def given(self) -> list[Operand]:
        """The operands that the check may read: those that exist before any of the nodes runs."""
        found = dict.fromkeys(each for node in self.key_splits for each in self.operands(node))
        return [
            operand
            for operand in found
            if operand.number is None and self.maker(operand) is None and not self.is_late(operand)
        ]

    @functools.cached_property
    def values(self) -> set[int]:
        """The operands and the outputs of its nodes."""
        read = (each.value for node in self.key_splits for each in self.operands(node))
        return {*read, *map(self.output, self.key_splits)}

    def output(self, node: int) -> int:
        return self.loop.splittable.graph.nodes[node].outputs[0]

    def key_axis(self, node: int) -> int | None:
        """Return the key axis of a node's output, or `None` if the node sums over the keys."""
        return made.axis if isinstance(made := self.key_splits[node].outputs[0], Cut) else None

    def maker(self, operand: Operand) -> int | None:
        """Return the node that makes just the range of keys of an operand, if one does."""
        node = self.loop.splittable.graph.producer[operand.value]
        is_own = node in self.key_splits and self.loop.is_inside(operand.value, operand.cut)
        is_ranged = is_own and operand.key_axis is not None
        return node if is_ranged and self.key_axis(node) == operand.key_axis else None

    def is_late(self, operand: Operand) -> bool:
        node = self.loop.splittable.graph.producer[operand.value]
        return node in self.late and self.loop.is_inside(operand.value, operand.cut)

    @functools.cached_property
    def padded(self) -> set[int]:
        """The nodes whose output is needed at all keys, and so is padded with zeros."""
        splittable, loop = self.loop.splittable, self.loop

        def is_read_whole(value: int) -> bool:
            return value in loop.outputs or any(
                reader not in self.key_splits or self.maker(self.reads[reader][slot]) is None
                for reader, slot in splittable.readers[value]
                if reader in loop.axis_splits
            )

        ranged = (node for node in self.key_splits if self.key_axis(node) is not None)
        return {node for node in ranged if is_read_whole(self.output(node))}

    @functools.cached_property
    def zeros(self) -> set[int]:
        """The nodes whose output, or whose terms of a sum, are zero at hidden keys."""
        found = set[int]()
        for node in self.key_splits:
            operator = self.operator(node)
            are_zero = [self._is_zero(operand, found) for operand in self.operands(node)]
            if operator in _SCALED_OPERAND:
                are_zero = [are_zero[_SCALED_OPERAND[operator]]]
            elif operator is Operator.SELECT:
                are_zero = are_zero[1:]
            if node == self.softmax or (any if operator in _PRODUCTS else all)(are_zero):
                found.add(node)
        return found

    def _is_zero(self, operand: Operand, zeros: set[int]) -> bool:
        if operand.number is not None:
            return operand.number == 0
        if (node := self.maker(operand)) is not None:
            return node in zeros
        splittable, graph = self.loop.splittable, self.loop.splittable.graph
        formula = splittable.formulas.get(node := graph.producer[operand.value])
        while formula and formula.operator is Operator.COPY:
            node = graph.producer[graph.nodes[node].inputs[int(formula.operands[0])]]
            formula = splittable.formulas.get(node)
        return formula is not None and formula.operator is Operator.ZEROS

    @functools.cached_property
    def factors_of_zeros(self) -> list[tuple[Operator, Operand]]:
        """What a zero is multiplied or divided by. An infinity there would give NaN."""
        found = list[tuple[Operator, Operand]]()
        for node in sorted(self.zeros):
            operator, operands = self.operator(node), self.operands(node)
            if operator is Operator.DIVIDE:
                found.append((operator, operands[1]))
            elif operator in (*_PRODUCTS, *_SCALED_OPERAND):
                found += [(operator, o) for o in operands if not self._is_zero(o, self.zeros)]
        return list(dict.fromkeys(found))

    def biases(self, operand: Operand) -> Counter[Operand]:
        """Return the masks and biases that an operand is made of, each with its number of paths.

        These are the tensors with a key axis that reach it other than through a matrix product.
        """
        if (node := self.maker(operand)) is not None:
            return self._biases[node]
        return Counter([] if operand.key_axis is None else [operand])

    @functools.cached_property
    def _biases(self) -> dict[int, Counter[Operand]]:
        found: dict[int, Counter[Operand]] = {}
        for node in self.key_splits:
            found[node] = Counter()
            for each in () if self.operator(node) is Operator.CONTRACT else self.operands(node):
                maker = self.maker(each)
                found[node] += self.biases(each) if maker is None else found[maker]
        return found

    @property
    def masks(self) -> list[Operand]:
        """The masks and biases of the logits that differ from chunk to chunk."""
        return [operand for operand in self.biases(self.logits) if operand.cut]


def attentions_in(loop: Loop) -> list[Attention]:
    """Return the softmaxes of a loop that have a mask, and whose products can skip keys."""
    formulas, found = loop.splittable.formulas, list[Attention]()
    softmaxes = [
        node
        for node in loop.axis_splits
        if node in formulas and formulas[node].operator is Operator.SOFTMAX
    ]
    if not softmaxes or loop.tile_axes:
        return []
    after_any = _after(loop, softmaxes)
    for softmax in softmaxes:
        late, after = frozenset(after_any - _before(loop, softmax)), _after(loop, [softmax])
        barred = {node for other in found for node in other.key_splits} | {*softmaxes} - {softmax}
        while softmax not in barred:
            attention = Attention(loop, softmax, _grown(loop, softmax, barred), late)
            if not (inexact := set(_inexact_nodes(attention, after))):
                products = (
                    n for n in attention.key_splits if formulas[n].operator is Operator.CONTRACT
                )
                if attention.masks and min(products, default=softmax) < softmax:
                    found.append(attention)
                break
            barred |= inexact
    return found


def with_checks_first(loop: Loop, attentions: Sequence[Attention]) -> Loop:
    """Return the loop reordered so that all that a check reads precedes its attention."""
    if not attentions:
        return loop
    nodes, producer = list(loop.axis_splits), loop.splittable.graph.producer
    earlier = {node: set(_makers(loop, node)) for node in nodes}
    for attention in attentions:
        given = {producer[o.value] for o in attention.given if loop.is_inside(o.value, o.cut)}
        for node in attention.key_splits:
            earlier[node] |= given
    position = {node: at for at, node in enumerate(nodes)}
    order = topological_order([[position[before] for before in earlier[node]] for node in nodes])
    assert len(order) == len(nodes), "a check reads nothing that is late"
    return replace(loop, axis_splits={nodes[at]: loop.axis_splits[nodes[at]] for at in order})


def _inexact_nodes(attention: Attention, after_softmax: set[int]) -> Iterator[int]:
    """Yield the nodes that have to run on all keys."""
    for node in attention.key_splits:
        sums_keys = attention.key_axis(node) is None
        sums_keys |= attention.operator(node) is Operator.SOFTMAX_GRADIENT
        if (sums_keys or node in attention.padded) and not (
            node in attention.zeros and node in after_softmax
        ):
            yield node
        for operand in attention.operands(node):
            is_given = operand.key_axis is not None and attention.maker(operand) is None
            if is_given and attention.is_late(operand):
                yield node


def _grown(loop: Loop, softmax: int, barred: set[int]) -> dict[int, AxisSplit]:
    """Follow the key axis from a softmax in both directions, as far as the matrix products."""
    splittable, graph = loop.splittable, loop.splittable.graph
    logits = graph.nodes[softmax].inputs[0]
    keys, count = Cut(len(splittable.shapes[logits]) - 1), splittable.shapes[logits][-1]
    found: dict[int, AxisSplit] = {}
    # Each entry has a node, its split along the keys, and whether a reader asked for it.
    pending: list[tuple[int, AxisSplit | None, bool]] = [
        (softmax, AxisSplit((keys,), (keys,), count), True)
    ]
    for node, split, is_asked_for in pending:
        if node in found or node in barred or not (split and _is_usable(loop, node, split, count)):
            continue
        found[node], inputs = split, graph.nodes[node].inputs
        is_product = splittable.formulas[node].operator is Operator.CONTRACT and (
            len(splittable.formulas[node].operands) > 1
        )
        for value, cut, key_cut in zip(
            inputs, loop.axis_splits[node].inputs, split.inputs, strict=True
        ):
            is_followed = key_cut and not is_product and loop.is_inside(value, cut)
            if is_followed and key_cut and not _is_plain_mask(loop, value, key_cut):
                pending.append(
                    (graph.producer[value], splittable.split_making(value, key_cut), True)
                )
        (value,), (made,) = graph.nodes[node].outputs, split.outputs
        if isinstance(made, Cut) and (is_asked_for or not is_product):
            pending += [
                (reader, _split_reading(splittable, reader, slot, made), False)
                for reader, slot in splittable.readers[value]
                if reader in loop.axis_splits
                and loop.is_inside(value, loop.axis_splits[reader].inputs[slot])
            ]
    return dict(sorted(found.items()))


def _split_reading(splittable: Splittable, node: int, slot: int, keys: Cut) -> AxisSplit | None:
    """Like `Splittable.split_reading`, but it also cuts the axis of a softmax's gradient."""
    formula = splittable.formulas.get(node)
    if not (formula and formula.operator is Operator.SOFTMAX_GRADIENT):
        return splittable.split_reading(node, slot, keys)
    shape = splittable.shapes[splittable.graph.nodes[node].outputs[0]]
    return AxisSplit((keys, keys), (keys,), shape[-1]) if keys == Cut(len(shape) - 1) else None


def _is_usable(loop: Loop, node: int, split: AxisSplit, keys: int) -> bool:
    """Return whether the keys are a whole axis of each tensor, which the loop does not cut."""
    splittable, own = loop.splittable, loop.axis_splits[node]
    if node not in splittable.formulas or split.outputs[0] is None:
        return False
    values = (*splittable.graph.nodes[node].inputs, *splittable.graph.nodes[node].outputs)
    return all(
        key_cut.groups == 1
        and splittable.shapes[value][key_cut.axis] == keys
        and not (isinstance(cut, Cut) and cut.axis == key_cut.axis)
        if isinstance(key_cut, Cut)
        else key_cut in (None, Combine.SUM)
        for value, cut, key_cut in zip(
            values, (*own.inputs, *own.outputs), (*split.inputs, *split.outputs), strict=True
        )
    )


def _is_plain_mask(loop: Loop, value: int, keys: Cut) -> bool:
    """Return whether a value is made with no matrix product and no broadcast along other axes.

    The check reads such a mask as it is. Bounds on its parts would tell less about it, and would
    take as long to find.
    """
    splittable, graph = loop.splittable, loop.splittable.graph
    formula = splittable.formulas.get(node := graph.producer[value])
    if not (
        formula and node in loop.axis_splits and (split := splittable.split_making(value, keys))
    ):
        return True
    parts = [(v, cut) for v, cut in zip(graph.nodes[node].inputs, split.inputs, strict=True) if cut]
    return (
        formula.operator is not Operator.CONTRACT
        and bool(parts)
        and all(splittable.elements[v] == splittable.elements[value] for v, _ in parts)
        and all(_is_plain_mask(loop, *part) for part in parts)
    )


def _makers(loop: Loop, node: int) -> Iterator[int]:
    graph = loop.splittable.graph
    pairs = zip(graph.nodes[node].inputs, loop.axis_splits[node].inputs, strict=True)
    return (graph.producer[value] for value, cut in pairs if loop.is_inside(value, cut))


def _after(loop: Loop, nodes: list[int]) -> set[int]:
    """Return these nodes, and those of the loop that depend on them."""
    found = set(nodes)
    for node in loop.axis_splits:
        if not found.isdisjoint(_makers(loop, node)):
            found.add(node)
    return found


def _before(loop: Loop, last: int) -> set[int]:
    """Return the nodes of the loop that one depends on."""
    found = set(_makers(loop, last))
    for node in reversed(loop.axis_splits):
        if node in found:
            found.update(_makers(loop, node))
    return found
