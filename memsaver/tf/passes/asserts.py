"""Removes asserts. Until it runs, an assert keeps alive the tensors that it checks and prints."""

import tensorflow as tf

from memsaver.tf.graph import functions, rules, splice
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.private import graph_edits, libraries
from memsaver.tf.private.op_facts import FuncGraph

_INERT = frozenset({"Const", "Identity", "NoOp"})


def skip_asserts(graph: tf.Graph) -> int:
    """Keep the graph's asserts from running, and return how many there were.

    Takes a finished function or a `tf.compat.v1` graph, and reaches into the loops, conditionals
    and calls in it. Other side effects keep their order. In a `tf.compat.v1` graph, an assert
    that is fetched by itself still runs.
    """
    count = 0
    copies: list[tuple[tf.Operation, str, list[FuncGraph | str]]] = []
    pending = [graph]
    while pending:
        current = pending.pop()
        count += _cut(current)
        for op in current.get_operations():
            if functions.functions_of(op) and _holds_assert(op) and not _guard_of(op):
                for name, _ in functions.function_attributes(op.type):
                    bodies = _editable(op, name)
                    copies.append((op, name, bodies))
                    pending += [body for body in bodies if not isinstance(body, str)]
    # Register inner functions first, as a function cannot be edited once it is registered.
    for op, name, bodies in reversed(copies):
        names = [b if isinstance(b, str) else libraries.register(b) for b in bodies]
        value = op.node_def.attr[name]
        for entry, new_name in zip(value.list.func or [value.func], names, strict=True):
            entry.name = new_name
        graph_edits.set_attr(op, name, value)
    return count


def _cut(graph: tf.Graph) -> int:
    count, replacements = 0, {}
    for op in graph.get_operations():
        if group := [op] if op.type == "Assert" else _guard_of(op):
            count += 1
            for member in group:
                before = [t.op for t in member.inputs if t.op in group]
                replacements[member] = Replacement(
                    [None] * len(member.outputs), [*before, *member.control_inputs]
                )
    replace(graph, replacements)
    return count


def _guard_of(op: tf.Operation) -> list[tf.Operation]:
    """If the op is a conditional that only asserts, return it and the `Identity` ops that read it.

    Otherwise, or if any other op uses its outputs, return an empty list.
    """
    if op.type not in rules.CONDITIONALS:
        return []
    types = {inner.type for branch in functions.functions_of(op) for inner in branch.ops}
    if types - _INERT != {"Assert"}:
        return []
    returned = {tensor.op for tensor in getattr(op.graph, "outputs", ())}
    group = [op]
    for member in group:
        readers = [reader for tensor in member.outputs for reader in tensor.consumers()]
        if member in returned or any(reader.type != "Identity" for reader in readers):
            return []
        group += readers
    return group


def _holds_assert(op: tf.Operation) -> bool:
    return any(inner.type == "Assert" for f in functions.called_by([op]) for inner in f.ops)


def _editable(op: tf.Operation, attribute: str) -> list[FuncGraph | str]:
    """Return a copy of each function in this attribute that has asserts, and the others' names.

    The originals are not edited, because other callers still want their asserts.
    """
    value = op.node_def.attr[attribute]
    found: list[FuncGraph | str] = []
    for entry in value.list.func or [value.func]:
        function = functions.function_named(entry.name, op.graph)
        if any(inner.type == "Assert" for inner in (*function.ops, *function.nested_ops)):
            found.append(splice.copy_of(function, op.graph))
        else:
            found.append(entry.name)
    return found
