"""Removes ops from a finished graph, and connects their consumers to replacements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from memsaver.tf.graph import edit, splice
from memsaver.tf.graph.splice import COLOCATION
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import graph_edits, op_facts


@dataclass(frozen=True)
class Replacement:
    """The tensors and ops that take over from a removed op. They may be replaced in turn."""

    outputs: Sequence[tf.Tensor | None]  # `None` for an output that only replaced ops read
    awaited: Sequence[tf.Operation]  # these take over the op's outgoing control edges
    must_run: Sequence[tf.Operation] = ()  # these take its place among the control outputs


def replace(graph: tf.Graph, replacements: Mapping[tf.Operation, Replacement]) -> None:
    """Connect the users of each op in `replacements` to its `Replacement`.

    In a function the replaced ops are also hidden, so they never run. In a `tf.compat.v1` graph
    they remain, and a `Session` can still fetch them.
    """
    if not replacements:
        return

    def stand_in(tensor: tf.Tensor) -> tf.Tensor:
        while tf.is_symbolic_tensor(tensor) and tensor.op in replacements:
            tensor = replacements[tensor.op].outputs[tensor.value_index]
        return tensor

    readers = {c: None for op in replacements for tensor in op.outputs for c in tensor.consumers()}
    waiters = {c: None for op in replacements for c in op_facts.control_outputs(op)}
    present = set(graph.get_operations()).difference(replacements)
    for reader in filter(present.__contains__, readers):
        for index, tensor in enumerate(reader.inputs):
            if tensor.op in replacements:
                graph_edits.replace_input(reader, index, stand_in(tensor))
    awaited = _Awaited(replacements)
    for waiter in filter(present.__contains__, waiters):
        graph_edits.set_control_inputs(waiter, awaited.instead_of(waiter.control_inputs))
    kept = state_of(graph).kept
    for op in [op for op in replacements if op.name in kept]:
        kept.update(t.op.name for t in map(stand_in, op.outputs) if t is not None)
    if isinstance(graph, op_facts.FuncGraph):
        if any(tensor.op in replacements for tensor in graph.outputs):
            graph.outputs[:] = map(stand_in, graph.outputs)
            graph.structured_outputs = tf.nest.map_structure(
                stand_in, graph.structured_outputs, expand_composites=True
            )
        must_run = [
            new
            for op in graph.control_outputs
            for new in (replacements[op].must_run if op in replacements else [op])
        ]
        graph.control_outputs[:] = dict.fromkeys(must_run)
        _forget_colocation(present, {f"loc:@{op.name}".encode() for op in replacements})
        _rebind_gradients(present, stand_in)
        edit.hide(graph, replacements)


def _rebind_gradients(
    ops: set[tf.Operation],
    stand_in: Callable[[tf.Tensor], tf.Tensor | None],
) -> None:
    """Make custom gradients read the replacements of the tensors that they close over.

    A caller may still differentiate the function after its ops have been replaced.
    """

    def read(tensor: tf.Tensor) -> tf.Tensor:
        found = splice.computed_again(tensor, stand_in)
        if found is None:
            raise NotImplementedError(
                f"a custom gradient reads {tensor.name}, which memsaver has taken out of the step. "
                "Pass it to the tf.custom_gradient function as an argument."
            )
        return found

    for op in filter(splice.gradient_has_a_closure, ops):
        splice.rebind_gradient(op, op, read)


class _Awaited:
    """Maps control inputs to their replacements, following chains of replaced ops.

    Each op is resolved only once, since a step may chain thousands of asserts.
    """

    def __init__(self, replacements: Mapping[tf.Operation, Replacement]) -> None:
        self._replacements = replacements
        self._resolved: dict[tf.Operation, list[tf.Operation]] = {}

    def instead_of(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        pending = self._unresolved(ops)
        while pending:
            awaited = self._replacements[pending[-1]].awaited
            if missing := self._unresolved(awaited):
                pending += missing
            else:
                self._resolved[pending.pop()] = self._expand(awaited)
        return self._expand(ops)

    def _unresolved(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        return [op for op in ops if op in self._replacements and op not in self._resolved]

    def _expand(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        return list(dict.fromkeys(new for op in ops for new in self._resolved.get(op, [op])))


def _forget_colocation(ops: set[tf.Operation], gone: set[bytes]) -> None:
    """Drop the constraints that colocate `ops` with removed ops, which the placer would reject."""
    for op in ops:
        groups = op.get_attr(COLOCATION) if op_facts.has_attribute(op, COLOCATION) else ()
        if not gone.isdisjoint(groups):
            value = tf.compat.v1.AttrValue(list={"s": [g for g in groups if g not in gone]})
            graph_edits.set_attr(op, COLOCATION, value)
