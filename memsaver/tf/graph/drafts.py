"""Makes drafts: exact copies of a step, on which to try edits without changing the user's graph."""

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from memsaver.tf.graph import functions
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.splice import Splice
from memsaver.tf.graph.state import carry_marks, state_of
from memsaver.tf.private import graph_edits, libraries, op_facts
from memsaver.tf.private.op_facts import FuncGraph


@dataclasses.dataclass(frozen=True)
class Draft:
    graph: FuncGraph
    copies: Splice


def draft_of(
    source: FuncGraph,
    ops: Iterable[tf.Operation],
    outputs: Sequence[tf.Tensor],
    *,
    is_spare: bool = False,
) -> Draft:
    """Return a draft: a new function that holds copies of `ops` and returns those of `outputs`.

    The copies keep their names. `ops` must be in topological order. A spare draft is never
    planned or run, but only copied again.
    """
    with source.outer_graph.as_default():
        graph = FuncGraph(libraries.unique_function_name(source.name))
    if is_spare:
        graph_edits.defer_stacks(graph)
    copies, inputs = Splice(graph, ""), op_facts.listed_inputs(source)
    copies.copy_all(dict.fromkeys([*ops, *(tensor.op for tensor in inputs)]))
    # Until its trace ends, a graph lists only its captures as inputs.
    listed = {tensor.op for tensor in inputs}
    unlisted = [op for op in copies.copies if op.type == "Placeholder" and op not in listed]
    graph.inputs = [copies[t] for t in (*(op.outputs[0] for op in unlisted), *inputs)]
    graph.outputs = [copies[tensor] for tensor in outputs]
    graph.control_outputs = [
        copies.copies[op] for op in functions.whole(source).must_run if op in copies.copies
    ]
    carry_marks(source, graph, {op.name: copy.name for op, copy in copies.copies.items()})
    for op, copy in copies.copies.items():
        state_of(graph).position[copy.name] = functions.position_of(op)
    return Draft(graph, copies)


def graft(draft: FuncGraph, graph: FuncGraph) -> None:
    """Make the finished function `graph` run copies of the ops of `draft` in place of its own."""
    inputs = {tensor.op for tensor in graph.inputs}
    old = [op for op in graph.get_operations() if op not in inputs]
    edited, copies = functions.whole(draft), Splice(graph, "")
    copies.bind(draft.inputs, graph.inputs)
    copies.copy_all(edited.ops)
    carry_marks(draft, graph, {op.name: copy.name for op, copy in copies.copies.items()})
    new = {id(t): copies[result] for t, result in zip(graph.outputs, draft.outputs, strict=True)}
    replace(graph, {op: Replacement([new.get(id(t)) for t in op.outputs], []) for op in old})
    graph.control_outputs[:] = [copies.copies[op] for op in edited.must_run]
