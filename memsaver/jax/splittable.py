"""Describing a step to the region search: a split rule for each node, fused ops included."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import jax.numpy as jnp

from memsaver.core.graph import Reason
from memsaver.jax import cudnn
from memsaver.jax.extract import Extracted
from memsaver.jax.program import Op
from memsaver.jax.rules import rule_of
from memsaver.machine.labels import Labels, Rule, axis_named
from memsaver.machine.splittable import Splittable


@dataclass(frozen=True)
class ShardedSplittable(Splittable):
    """A `Splittable` whose shapes are global, while its byte counts are those of one device."""

    device_bytes: Mapping[int, int] = field(default_factory=dict)

    def whole_bytes(self, value: int) -> int:
        return self.device_bytes.get(value, 0)


def splittable_of(extracted: Extracted) -> ShardedSplittable:
    program, graph = extracted.program, extracted.step.graph
    rules, nodes = {}, list(graph.nodes)
    for index, op in enumerate(extracted.ops, start=1):
        # `rnn_bwd` is kept because it overwrites its reserve space. It can still be split, since
        # each chunk has a reserve space of its own.
        has_own_reserve = op.kind == "rnn_bwd" and op.kept_because is Reason.UNREPEATABLE
        if nodes[index].kept_because not in (None, Reason.RESULT) and not has_own_reserve:
            continue
        # These orderings only protect donated inputs, and are extracted again after the split.
        nodes[index] = replace(nodes[index], after=())
        if found := node_rule(extracted, op):
            rules[index], nodes[index] = found[0], replace(nodes[index], inputs=found[1])
    results = {*graph.results, *extracted.fusion.stored_behind(program.results)}
    values = range(len(program.types))
    extra = len(graph.values) - len(values)
    return ShardedSplittable(
        replace(graph, nodes=tuple(nodes), results=tuple(sorted(results))),
        rules,
        [cudnn.shape_for_splitting(program, value) for value in values] + [()] * extra,
        [program.bytes(v) // max(program.elements(v), 1) for v in values] + [0] * extra,
        extracted.context.target,
        comparisons={
            i: pairs for i in rules if (pairs := _compared(extracted, extracted.ops[i - 1]))
        },
        device_bytes={value: extracted.bytes(value) for value in values},
    )


def _compared(extracted: Extracted, op: Op) -> list[tuple[int, int]]:
    """Return the pairs of stored values behind each `==` or `!=` of floats in the op.

    The ops that are fused into it count too.
    """
    fusion, types = extracted.fusion, extracted.program.types
    return [
        (left, right)
        for each in (op, *fusion.ops_behind(op.inputs))
        if each.kind in ("eq", "ne") and jnp.issubdtype(types[each.inputs[0]].dtype, jnp.floating)
        for left in fusion.stored_behind(each.inputs[:1])
        for right in fusion.stored_behind(each.inputs[1:])
        if left != right
    ]


def node_rule(extracted: Extracted, op: Op) -> tuple[Rule, tuple[int, ...]] | None:
    """Return the op's rule in terms of the stored values that it reads, and those values.

    A value appears twice if it is read with two different labelings. An axis loses its label if it
    is sharded, or if a fused op cannot be split along it. The result is `None` if the op has no
    rule.
    """
    program = extracted.program
    if (rule := rule_of(program, op)) is None:
        return None
    uncut: set[Hashable] = set()
    sources = list(stored_labels(extracted, op, operand_labels(extracted, op, rule), uncut))
    values = tuple(value for value, _ in sources)
    if rule.reshapes:
        return rule, values
    for value, labels in (*sources, *zip(op.outputs, rule.outputs, strict=True)):
        spread = extracted.context.spreads.get(value, ())
        uncut.update(label for label, axes in zip(labels, spread, strict=False) if axes)

    whole = set(map(axis_named, uncut))

    def allowed(labels: Labels) -> Labels:
        return tuple(None if axis_named(label) in whole else label for label in labels)

    inputs = tuple(allowed(labels) for _, labels in sources)
    return replace(rule, inputs=inputs, outputs=tuple(map(allowed, rule.outputs))), values


def operand_labels(extracted: Extracted, op: Op, rule: Rule) -> tuple[Labels, ...]:
    """Return the labels of the op's operands. A reshape has none, so its axes are numbered."""
    rank = len(extracted.program.shape(op.inputs[0])) if rule.reshapes else 0
    return (tuple(range(rank)),) if rule.reshapes else rule.inputs


def stored_labels(
    extracted: Extracted, op: Op, operands: tuple[Labels, ...], uncut: set[Hashable]
) -> Iterator[tuple[int, Labels]]:
    """Yield each value that the op reads from memory, with the label of each of its axes.

    Labels name axes as in an einsum; see `Rule`. An operand that XLA fuses into the op is never in
    memory, so its labels are followed back to the values that it is computed from.
    A label along which a fused op cannot be split is added to `uncut`.
    """
    program = extracted.program
    found = list(dict.fromkeys(zip(op.inputs, operands, strict=True)))
    for value, labels in found:
        if value not in extracted.fusion.inside:
            yield value, labels
            continue
        inner = program.producer[value]
        rule = rule_of(program, inner) or Rule(
            tuple((None,) * len(program.shape(v)) for v in inner.inputs), ((None,) * len(labels),)
        )
        outer = dict(zip(rule.outputs[0], labels, strict=True)) | {None: None}
        uncut.update(label for label in labels if label not in outer.values())
        for source, own in zip(inner.inputs, rule.inputs, strict=True):
            if (entry := (source, tuple(outer.get(label) for label in own))) not in found:
                found.append(entry)
