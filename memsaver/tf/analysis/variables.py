"""Finds the ops at which TensorFlow copies a variable.

A read normally shares the variable's buffer, so a write copies the variable if an earlier read is
still in use. The first sparse access switches the variable to copy-on-read mode. Every dense read
and dense update then copies it, until a `DisableCopyOnRead` op switches it back. See
resource_variable_ops.cc and training_op_helpers.h.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass, field

import tensorflow as tf

from memsaver.tf.graph import functions, rules
from memsaver.tf.graph.joint import Joint
from memsaver.tf.private import op_facts, tracing

_LEAST_BYTES = 2**16  # smaller variables are ignored: avoiding a copy is not worth a control edge


class _Use(enum.Flag):
    NONE = 0
    READ = enum.auto()
    GATHER = enum.auto()
    UPDATE = enum.auto()
    SCATTER = enum.auto()


_USES = {
    ("ReadVariableOp",): _Use.READ,
    ("ResourceGather",): _Use.GATHER,
    ("ResourceScatter", "ResourceSparseApply", "ResourceStridedSliceAssign"): _Use.SCATTER,
    ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"): _Use.UPDATE,
    ("ResourceApply",): _Use.UPDATE,
}
_WRITES, _SPARSE = _Use.UPDATE | _Use.SCATTER, _Use.GATHER | _Use.SCATTER


@dataclass
class Version:
    """The value that a variable holds between two writes."""

    bytes: int
    is_sparse: bool
    # The reads that share the variable's buffer under a schedule.
    reads: list[tf.Operation] = field(default_factory=list)
    ended_by: tf.Operation | None = None


@dataclass
class Copies:
    versions: list[Version] = field(default_factory=list)
    always: dict[tf.Operation, int] = field(default_factory=lambda: defaultdict(int))
    """The bytes that each op copies under any schedule. For a read, the copy is its output."""
    when_plain: dict[tf.Operation, int] = field(default_factory=lambda: defaultdict(int))
    """The bytes that each update copies unless a `DisableCopyOnRead` op runs before it."""
    to_share: dict[tf.Operation, list[int]] = field(default_factory=lambda: defaultdict(list))
    """For each op, the input slots whose variable gets a `DisableCopyOnRead` op just before it."""


def find_copies(joint: Joint) -> Copies:
    accesses: dict[int, list[tuple[tf.Operation, int, _Use]]] = defaultdict(list)
    for op in joint.ops:
        for slot, tensor in enumerate(op.inputs):
            if tensor.dtype == tf.resource and (use := _use_of(op, slot)):
                accesses[id(functions.source_of(tensor))].append((op, slot, use))
    copies = Copies()
    for own in accesses.values():
        op, slot, _ = own[0]
        if (size := op_facts.variable_bytes(op.inputs[slot])) >= _LEAST_BYTES:
            _follow(own, size, copies)
    return copies


def _follow(accesses: list[tuple[tf.Operation, int, _Use]], size: int, copies: Copies) -> None:
    """Add to `copies` one variable's `Version`s, and the bytes that its `accesses` copy."""
    is_sparse = any(use & _SPARSE for _, _, use in accesses)
    # A gather may run at any time between two writes, and switches copy-on-read on again.
    is_gathered = any(use & _Use.GATHER for _, _, use in accesses)
    graph = accesses[0][0].graph
    # A `DisableCopyOnRead` op is ordered among the writes by control edges, which a function has
    # only once its trace has ended.
    may_edit = graph.building_function and not tracing.is_being_traced(graph)
    version = Version(size, is_sparse)
    for op, slot, use in accesses:
        may_share = may_edit and op.type not in functions.CALLERS
        if is_sparse and use & (_Use.READ | _Use.UPDATE):
            if not may_share or (use is _Use.READ and is_gathered):
                copies.always[op] += size
            else:
                copies.to_share[op].append(slot)
                copies.when_plain[op] += size if use is _Use.UPDATE else 0
        if op.type == "ReadVariableOp" and op not in copies.always:
            if not version.reads:
                copies.versions.append(version)
            version.reads.append(op)
        elif use & _WRITES:
            version.ended_by, version = op, Version(size, is_sparse)


def _use_of(op: tf.Operation, slot: int) -> _Use:
    """Return how the op, or any function that it calls, uses the variable at this input."""
    found = next((use for types, use in _USES.items() if op.type.startswith(types)), _Use.NONE)
    for function in functions.functions_of(op):
        handle = function.inputs[slot - (op.type in rules.CONDITIONALS)]
        for reader in filter(None, function.readers(handle)):
            for inner, tensor in enumerate(reader.inputs):
                if functions.source_of(tensor) is handle:
                    found |= _use_of(reader, inner)
    return found
