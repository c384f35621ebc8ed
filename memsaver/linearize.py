"""Graph tools: a TensorFlow graph as a dict of edges, and an order of ops with a low peak."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import networkx as nx
import tensorflow as tf
import toposort

from memsaver.core.order import low_peak_order
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.extract import extract
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit
from memsaver.tf.graph.joint import data_producers, joint_graph, ops_behind
from memsaver.tf.private import graph_edits, tracing

__all__ = [
    "get_execution_order",
    "get_graph",
    "linearize",
    "print_graph",
    "prune_graph",
    "reversed_graph",
    "sorted_articulation_points",
]

Edges = Mapping[Any, Iterable[Any]]
Targets: TypeAlias = tf.Operation | tf.Tensor | Iterable[tf.Operation | tf.Tensor]


class _OrderedSet(set):
    """A real `set`, as `toposort` wants, that iterates in order of name."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_name))

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"


@tracing.unconverted
def get_graph(
    graph: tf.Graph | None = None, restrict_to: Targets | None = None
) -> dict[tf.Operation, set[tf.Operation]]:
    """Map each op to the set of its consumers, control edges included, both in order of name.

    The default is the graph being built or traced. `toposort.toposort` takes the result as it
    is, and yields the sinks first.
    """
    chosen = None if restrict_to is None else _ops(restrict_to)
    if graph is None and not chosen:
        if tf.executing_eagerly():
            raise RuntimeError("get_graph needs a graph: pass one, or call it in a tf.function")
        graph = tf.compat.v1.get_default_graph()
    ops = set(graph.get_operations() if graph and chosen is None else chosen or ())
    return {op: _OrderedSet(ops.intersection(edit.consumers(op))) for op in sorted(ops, key=_name)}


@tracing.unconverted
def prune_graph(graph: Edges, targets: Targets) -> dict[Any, set[Any]]:
    """Return the graph with only the targets, which are ops or tensors, and what they depend on."""
    producers = reversed_graph(graph)
    pending = _ops(targets)
    if missing := [op for op in pending if op not in producers]:
        raise ValueError(f"the target {_name(missing[0])} is not in the graph")
    needed = set(pending)
    while pending:
        fresh = producers[pending.pop()] - needed
        needed |= fresh
        pending += fresh
    return {op: _OrderedSet(needed.intersection(graph[op])) for op in graph if op in needed}


@tracing.unconverted
def reversed_graph(graph: Edges, deterministic: bool = False) -> dict[Any, set[Any]]:
    """Reverse the edges, so that each op maps to the set of its producers.

    With `deterministic`, the keys are in the order in which a walk over the edges first meets them
    (consumer, then producer), ops with no edge come last, and each op's producers are in order of
    name.
    """
    new_set = _OrderedSet if deterministic else set
    found: dict[Any, set[Any]] = {}
    for producer, consumers in graph.items():
        for consumer in sorted(consumers, key=_name) if deterministic else consumers:
            found.setdefault(consumer, new_set()).add(producer)
            found.setdefault(producer, new_set())
    for op in graph:
        found.setdefault(op, new_set())
    return found


@tracing.unconverted
def print_graph(graph: Edges) -> None:
    """Print `producer -> consumer` for each edge, and the bare name of an op with no edge."""
    producers = reversed_graph(graph)
    for op, consumers in graph.items():
        names = sorted(map(_name, consumers))
        for name in names:
            print(f"{_name(op)} -> {name}")
        if not names and not producers[op]:
            print(_name(op))


@tracing.unconverted
def get_execution_order(targets: Targets) -> list[tf.Operation]:
    """Return the targets' ops and all that they depend on, in an order with low peak memory."""
    return [op for op, _ in _order(targets)]


@tracing.unconverted
def linearize(targets: Targets) -> int:
    """Enforce `get_execution_order` with control edges, and return how many were added.

    Placeholders, variables and ops on a branch of a `tf.compat.v1` conditional get none.
    """
    ordered = [op for op, is_orderable in _order(targets) if is_orderable]
    added = 0
    for earlier, later in itertools.pairwise(ordered):
        if earlier not in edit.producers(later):
            graph_edits.add_control_input(later, earlier)
            added += 1
    return added


@tracing.unconverted
def sorted_articulation_points(targets: Targets) -> list[tf.Operation]:
    """Return the ops whose removal disconnects the graph behind the targets, in running order."""
    graph = get_graph(restrict_to=edit.ancestors(_ops(targets)))
    cuts = set(nx.articulation_points(nx.Graph({op: list(graph[op]) for op in graph})))
    producers = {op: set(data_producers(op)) | set(op.control_inputs) for op in graph}
    return [op for level in toposort.toposort(producers) for op in sorted(level & cuts, key=_name)]


def _order(targets: Targets) -> list[tuple[tf.Operation, bool]]:
    """Return the ops in a low-peak order, each with whether it may be given a control edge."""
    items = _flat(targets)
    wanted = edit.ancestors(map(edit.as_op, items))
    if not wanted:
        return []
    graph = edit.as_op(items[0]).graph
    if any(op.graph is not graph for op in wanted):
        raise ValueError("the targets belong to different graphs")
    results = [item for item in items if isinstance(item, tf.Tensor)]
    # Side effects that the targets do not need still constrain the order of those that they need.
    joint = joint_graph(wanted | ops_behind([], graph), results)
    (whole,) = extract(
        joint, Shapes(joint.ops), default_device=devices.default_device(), as_one_device=True
    )
    free = _needed_to_initialize(graph)
    return [
        (op, index not in whole.unorderable.cannot_wait and op not in free)
        for index in low_peak_order(whole.step.graph)
        if (op := whole.ops[index]) in wanted
    ]


def _needed_to_initialize(graph: tf.Graph) -> set[tf.Operation]:
    """Return the placeholders, and the ops that a `Session` runs to initialize or save a variable.

    These may run before anything else, so they must get no control edges.
    """
    found = [op for op in graph.get_operations() if op.type.startswith("Placeholder")]
    if not graph.building_function:
        for op in graph.get_operations():
            if op.type in ("VarHandleOp", "VariableV2"):
                users = op.outputs[0].consumers()
                found += [op, *(user for user in users if user.name.startswith(f"{op.name}/"))]
    return edit.ancestors(found)


def _flat(targets: Targets) -> list[Any]:
    if isinstance(targets, tf.Operation | tf.Tensor | str):
        return [targets]
    return [t for t in tf.nest.flatten(list(targets), expand_composites=True) if t is not None]


def _ops(targets: Targets) -> list[Any]:
    return [item.op if isinstance(item, tf.Tensor) else item for item in _flat(targets)]


def _name(op: Any) -> str:
    return getattr(op, "name", None) or str(op)
