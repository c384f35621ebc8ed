"""Inspects the functions that ops call. Each function is read once and cached."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from memsaver.core.graph import Reason
from memsaver.machine.races import Race
from memsaver.tf.graph import edit, op_classes, rules
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import libraries, op_facts
from memsaver.tf.private.op_facts import FuncGraph

CALLERS = rules.CALLS | rules.LOOPS | rules.CONDITIONALS


@dataclass(frozen=True, eq=False)
class Function:
    """A function's graph, with the inputs and outputs that its caller sees.

    The caller may see fewer than the graph lists. Differentiating a function appends inputs and
    outputs to its graph, but earlier callers go on using the shorter signature.
    """

    graph: FuncGraph
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]

    @functools.cached_property
    def ops(self) -> list[tf.Operation]:
        """The ops that a call runs, in topological order, without the input placeholders."""
        given = {tensor.op for tensor in self.inputs}
        needed = live_ops(self.graph, self.outputs)
        return [op for op in in_order(needed) if op not in given]

    @functools.cached_property
    def must_run(self) -> list[tf.Operation]:
        """The ops that run whether or not an output needs them."""
        return _must_run(self.graph)

    @functools.cached_property
    def effects(self) -> list[tf.Operation]:
        """The ops with side effects, which must keep their order relative to the caller's."""
        must_run = set(self.must_run)
        return [op for op in self.ops if op in must_run or op_facts.is_stateful(op)]

    @functools.cached_property
    def nested_ops(self) -> list[tf.Operation]:
        """The ops of the functions that this one calls, at any depth."""
        return [op for function in called_by(self.ops) for op in function.ops]

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether a second call gives the same outputs and does nothing else."""
        return all(_is_pure_itself(op) for op in (*self.ops, *self.nested_ops))

    def readers(self, tensor: tf.Tensor) -> list[tf.Operation | None]:
        """Return the ops that read a tensor, looking through `Identity` ops.

        The list also has a `None` for each function output that returns the tensor.
        """
        found: list[tf.Operation | None] = []
        pending = [tensor]
        while pending:
            top = pending.pop()
            found += [None for output in self.outputs if output is top]
            for op in filter(self._op_set.__contains__, top.consumers()):
                if op.type == "Identity":
                    pending += op.outputs
                else:
                    found.append(op)
        return found

    @functools.cached_property
    def _op_set(self) -> set[tf.Operation]:
        return set(self.ops)


def whole(graph: FuncGraph) -> Function:
    return Function(graph, list(graph.inputs), list(graph.outputs))


def function_named(name: str, caller: tf.Graph) -> Function:
    entry = libraries.library_function(caller, name)
    traced = libraries.traced_graph(entry)
    known = state_of(caller if traced is None else traced).functions
    key = (name, traced and op_facts.op_count(traced))
    if key not in known:
        graph = traced or libraries.rebuilt_graph(entry, caller)
        signature = entry.cached_definition.signature
        inputs, outputs = len(signature.input_arg), len(signature.output_arg)
        known[key] = Function(graph, graph.inputs[:inputs], graph.outputs[:outputs])
    return known[key]


def function_of(op: tf.Operation, attribute: str) -> Function:
    return function_named(op.get_attr(attribute).name, op.graph)


def function_names(op: tf.Operation) -> list[str]:
    """The names of the functions that the op calls."""
    if op_facts.op_definition(op.type) is None:
        return [op.type]
    found = []
    for name, is_list in function_attributes(op.type):
        value = op.get_attr(name)
        found += [function.name for function in (value if is_list else [value])]
    return [name for name in found if name]


@functools.cache
def function_attributes(op_type: str) -> list[tuple[str, bool]]:
    """Return `(name, is_list)` for each attribute of the op type that names functions."""
    attrs = op_facts.op_definition(op_type).attr
    return [(a.name, a.type != "func") for a in attrs if a.type in ("func", "list(func)")]


def functions_of(op: tf.Operation) -> list[Function]:
    """Return a call's body, a conditional's branches, or a loop's condition and body.

    Any other op gives an empty list, even if it has an attribute that names a function.
    """
    if op.type not in CALLERS:
        return []
    return [function_named(name, op.graph) for name in function_names(op)]


def called_by(ops: Iterable[tf.Operation]) -> Iterator[Function]:
    """Yield each function that the ops call, at any depth, once."""
    seen: set[Function] = set()
    pending = list(ops)
    while pending:
        for function in functions_of(pending.pop()):
            if function not in seen:
                seen.add(function)
                pending += function.ops
                yield function


def is_pure(op: tf.Operation) -> bool:
    """Whether the op is safe to run twice.

    Unlike `rules.reason_to_keep`, this accepts `TensorList` ops and looks inside called functions.
    """
    return _is_pure_itself(op) and all(function.is_pure for function in functions_of(op))


def _is_pure_itself(op: tf.Operation) -> bool:
    if any(tensor.dtype == tf.resource for tensor in (*op.inputs, *op.outputs)):
        return False
    if op.type in CALLERS or op.type == "NoOp":
        return True
    # A function's device is not known here. It may even be planned for a GPU that is absent.
    if op_classes.RACES.get(op.type) is Race.VALUE or rules.may_race(op.type, op.device):
        return False
    return rules.reason_for_type(op.type) in (None, Reason.INPUT)


def live_ops(graph: FuncGraph, outputs: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """The ops that run when the graph is called for these outputs."""
    return edit.ancestors([*(tensor.op for tensor in outputs), *_must_run(graph)])


def _must_run(graph: FuncGraph) -> list[tf.Operation]:
    # `control_outputs` is not enough: the runtime never prunes stateful ops, and a backward
    # function lists no control outputs.
    unlisted = [
        op
        for op in graph.get_operations()
        if op_facts.is_stateful(op) and not op_facts.only_reads_resources(op.type)
    ]
    return list(dict.fromkeys([*graph.control_outputs, *unlisted]))


def position_of(op: tf.Operation) -> tuple[int, ...]:
    """Return a sort key for the op's place in program order."""
    return state_of(op.graph).position.get(op.name, (op_facts.creation_index(op),))


def in_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Sort the ops in program order, except that each comes after the ops it depends on."""
    pending = [(op, False) for op in sorted(ops, key=position_of, reverse=True)]
    unseen = {op for op, _ in pending}
    ordered = []
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered.append(op)
        elif op in unseen:
            unseen.remove(op)
            pending.append((op, True))
            pending += [(before, False) for before in edit.producers(op) if before in unseen]
    return ordered


def source_of(tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor that this one is a copy of, looking through identities and no-op casts.

    Such casts appear once TensorFlow's NumPy behaviour is enabled, since it casts every operand.
    """
    while tensor.op.type in ("Identity", "IdentityN") or (
        tensor.op.type == "Cast" and tensor.op.inputs[0].dtype == tensor.dtype
    ):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
