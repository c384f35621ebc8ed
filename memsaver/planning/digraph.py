"""The simplest backend: a `networkx.DiGraph` whose nodes have `bytes` and `seconds`."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx

from memsaver.core.graph import Graph, Node, Value, check_size
from memsaver.core.order import topological_order
from memsaver.machine.step import Step
from memsaver.planning.backend import Transformations
from memsaver.planning.device_schedule import DeviceSchedule

_MOST_BYTES = 2**53  # the search adds sizes as floats, which are exact up to here


@dataclass(frozen=True)
class DigraphBackend:
    """A backend for a bare graph, which has no transformations and runs on no device."""

    steps: Sequence[Step]
    can_compile = runs_what_it_compiles = False

    @property
    def original(self) -> "DigraphBackend":
        return self

    def transform(self, transformations: Transformations, *, in_place: bool) -> "DigraphBackend":
        return self

    def schedule(self, version: "DigraphBackend", planned: Sequence[DeviceSchedule]) -> None:
        return None

    def compiled_peak(self, program: None) -> None:
        return None

    def free_bytes(self, device: str) -> int:
        raise ValueError("a DiGraph runs on no device: give its budget in bytes or as a share")


def read_digraph(digraph: nx.DiGraph) -> Step:
    """Convert a DiGraph to a `Step`, keeping insertion order as far as the edges allow."""
    if not digraph.is_directed():
        raise TypeError("plan() needs a directed graph: pass a networkx.DiGraph")
    check_size(len(digraph))
    labels = list(digraph)
    inserted = {label: index for index, label in enumerate(labels)}
    order = topological_order([[inserted[p] for p in digraph.pred[label]] for label in labels])
    if len(order) < len(labels):
        loops = [[label] for label in nx.nodes_with_selfloops(digraph)]
        loops += [part for part in nx.strongly_connected_components(digraph) if len(part) > 1]
        node = min(loops[0], key=inserted.__getitem__)
        raise ValueError(f"the graph has a cycle through node {node!r}, so it has no schedule")
    names = [labels[index] for index in order]
    number = {label: index for index, label in enumerate(names)}
    nodes, values = [], []
    for index, label in enumerate(names):
        values.append(Value(math.ceil(_amount(label, digraph.nodes[label], "bytes"))))
        inputs = tuple(sorted(number[before] for before in digraph.pred[label]))
        nodes.append(Node(inputs, (index,), float(_amount(label, digraph.nodes[label], "seconds"))))
    if sum(value.bytes for value in values) >= _MOST_BYTES:
        raise ValueError("the nodes' bytes add up to 2**53 or more: count in a larger unit")
    landmarks = {index: str(value.bytes) for index, value in enumerate(values)}
    return Step(Graph(tuple(nodes), tuple(values)), names, landmarks)


def _amount(label: Hashable, attributes: Mapping[str, Any], name: str) -> float:
    if name not in attributes:
        raise ValueError(f"node {label!r} has no {name!r}: every node needs 'bytes' and 'seconds'")
    amount = attributes[name]
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
        raise ValueError(f"node {label!r} has {name}={amount!r}: it must be a number, 0 or more")
    return attributes[name]
