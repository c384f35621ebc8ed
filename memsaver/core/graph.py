"""The core graph: a training step as numbered nodes (ops) that read and write values (tensors).

The *plain* step is the step as it runs without memsaver. An op's *scratch* is the temporary memory
that it allocates only while it runs.
"""

import enum
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

MAX_NODES = 1_000_000  # `check_size` refuses a larger graph

# glibc maps a larger block anew for each allocation (`DEFAULT_MMAP_THRESHOLD_MAX`), and each of its
# pages then faults. Against the cost model's op rates, the benchmark `programs` gave a median of
# 1.7 GB/s for that. This rate is higher, so that a saving of time is not overstated.
_MOST_REUSED_BYTES, _PAGED_BYTES_PER_SECOND = 32 * 2**20, 2.5e9

Schedule = tuple[int, ...]
"""Nodes in running order, repeated where recomputed. A read sees the latest run of its producer."""


class Reason(enum.Enum):
    """Why a node is never recomputed. A plan file stores the name, and a report shows the value."""

    INPUT = "is an input or a constant"
    RESULT = "is a result of the step"
    STATEFUL = "has side effects or draws random numbers from a hidden state"
    RESOURCE = "reads or writes a variable or another resource"
    PYTHON = "calls Python"
    COLLECTIVE = "communicates with other devices"
    CALL = "calls a function that could not be opened"
    CONDITIONAL = "is a conditional"
    LOOP = "is a loop"
    CHUNKED = "is a loop over chunks"
    FUSED_RNN = "is cuDNN's fused recurrent op; use_cudnn=False lets memsaver recompute the loop"
    UNREPEATABLE = "may give another result when run again"
    OPAQUE = "holds a list or another value of unknown size"
    UNKNOWN = "is an op that memsaver does not know"
    UNCLASSED = "is an op that memsaver does not know to be safe to repeat"
    REQUESTED = "was marked to be kept"


class Fused(enum.Enum):
    """Says that the runtime computes a node inside its only reader.

    A second reader would prevent that, and change the rounding. So the node runs again for each run
    of its reader.
    """

    FROM_ANY_INPUTS = enum.auto()
    # The runtime would merge two runs on the same inputs, so one input is recomputed too.
    FROM_A_NEW_INPUT = enum.auto()


@dataclass(frozen=True, slots=True)
class Value:
    """An output of a node. A view has no bytes: it keeps the buffer of `view_of` alive."""

    bytes: int
    view_of: int | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """One op. It holds its inputs, its outputs and its scratch together while it runs."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    after: tuple[int, ...] = ()  # nodes that must run first, though it reads none of their outputs
    scratch_bytes: int = 0
    overwrites: tuple[int, ...] = ()  # inputs whose memory it may reuse, if it is their last reader
    kept_because: Reason | None = None  # why it is never recomputed; `None` if it may be
    backward: bool = False
    blocks: tuple[int, ...] = ()  # the `checkpointed` blocks around it, outermost first
    expensive: bool = False  # a matrix product or a convolution
    fused: Fused | None = None


@dataclass(frozen=True, slots=True)
class Borrowed:
    """The values that share the buffer of one variable, between two writes of it.

    If the write `written_by` runs while one of the values is still needed, it copies the buffer.
    """

    values: tuple[int, ...]
    bytes: int
    written_by: int | None = None


_FIELDS_OF = {kind: attrgetter(*(each.name for each in fields(kind))) for kind in (Node, Value)}


@dataclass(frozen=True)
class Graph:
    """A step's nodes and values. The nodes are in the plain step's order, which is topological."""

    nodes: tuple[Node, ...]
    values: tuple[Value, ...]
    results: tuple[int, ...] = ()  # values that stay alive until the end of the step
    fixed_count: int = 0  # this many nodes run first, in order, before any recomputation
    borrowed: tuple[Borrowed, ...] = ()
    pays_for_pages: bool = False  # each run gets its memory anew from the operating system

    @functools.cached_property
    def producer(self) -> list[int]:
        """The node that writes each value."""
        found = [0] * len(self.values)
        for index, node in enumerate(self.nodes):
            for value in node.outputs:
                found[value] = index
        return found

    @functools.cached_property
    def buffer(self) -> list[int]:
        """For each value, the value that owns its memory."""
        found = list(range(len(self.values)))
        for node in self.nodes:
            for value in node.outputs:
                if (viewed := self.values[value].view_of) is not None:
                    found[value] = found[viewed]
        return found

    @functools.cached_property
    def predecessors(self) -> list[list[int]]:
        """For each node, the nodes that must run before it, sorted by index."""
        producer = self.producer
        return [sorted({*(producer[v] for v in node.inputs), *node.after}) for node in self.nodes]

    @functools.cached_property
    def borrowers(self) -> dict[int, list[int]]:
        """For each borrowed value, the nodes that read it or a view of it."""
        found: dict[int, list[int]] = {v: [] for each in self.borrowed for v in each.values}
        for index, node in enumerate(self.nodes if found else ()):
            for buffer in {self.buffer[value] for value in node.inputs} & found.keys():
                found[buffer].append(index)
        return found

    def readers_of(self, borrowed: Borrowed) -> list[int]:
        return [node for value in borrowed.values for node in self.borrowers[value]]

    @functools.cached_property
    def copied_bytes(self) -> dict[int, int]:
        """For each variable write, the bytes that it copies if the old value is still needed."""
        found: dict[int, int] = {}
        for borrowed in self.borrowed:
            if (write := borrowed.written_by) is not None:
                found[write] = found.get(write, 0) + borrowed.bytes
        return found

    @functools.cached_property
    def output_bytes(self) -> list[int]:
        """The bytes that each node allocates for its outputs."""
        return [sum(self.values[v].bytes for v in node.outputs) for node in self.nodes]

    @functools.cached_property
    def is_view(self) -> list[bool]:
        """For each node, whether all its outputs are views of existing buffers."""
        return [
            bool(node.outputs) and all(self.values[v].view_of is not None for v in node.outputs)
            for node in self.nodes
        ]

    @functools.cached_property
    def touched_bytes(self) -> list[int]:
        """For each node, the bytes of its outputs and scratch, or of its largest input if more.

        A node that only makes views counts as 0.
        """
        return [
            0
            if is_view
            else max(
                allocated + node.scratch_bytes,
                0,
                *(self.values[self.buffer[value]].bytes for value in node.inputs),
            )
            for node, allocated, is_view in zip(
                self.nodes, self.output_bytes, self.is_view, strict=True
            )
        ]

    @functools.cached_property
    def seconds(self) -> float:
        """The time of the plain step."""
        return sum(node.seconds for node in self.nodes)

    @functools.cached_property
    def timelines(self) -> dict[Schedule, Any]:
        """The cache of `simulate`'s results. Planning simulates a few schedules many times."""
        return {}

    def paging_seconds(self, peak_bytes: int) -> float:
        """Return the time that a run with this peak spends on the first touch of its memory."""
        is_paged = self.pays_for_pages and peak_bytes > _MOST_REUSED_BYTES
        return peak_bytes / _PAGED_BYTES_PER_SECOND if is_paged else 0.0

    @property
    def plain(self) -> Schedule:
        """The plain step's schedule, which runs every node once, in index order."""
        return tuple(range(len(self.nodes)))

    def with_nodes(self, changed: Mapping[int, Node]) -> "Graph":
        return replace(self, nodes=tuple(changed.get(i, node) for i, node in enumerate(self.nodes)))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that a planner can see."""
        # Tuples print several times faster than dataclasses.
        rows = [
            list(map(_FIELDS_OF[kind], each))
            for kind, each in ((Node, self.nodes), (Value, self.values))
        ]
        rest = replace(self, nodes=(), values=())
        return hashlib.sha256(repr((rows, rest)).encode()).hexdigest()


def check_size(count: int) -> None:
    """Raise `ValueError` for more than `MAX_NODES` ops, before any work is spent on them."""
    if count > MAX_NODES:
        raise ValueError(
            f"the graph has {count:,} ops and memsaver plans at most {MAX_NODES:,}. "
            "Roll repeated steps into a loop with memsaver.scan, or plan a part of the step."
        )
