"""Tracks what each `TensorList` and optional holds, since its shape does not tell its size."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf

from memsaver.tf.graph import functions
from memsaver.tf.private import op_facts

EXPECTED_LENGTH = "_memsaver_length"
"""An attribute of a list that memsaver reserves: how many elements it is expected to hold."""

TAKE_ONE = frozenset({"TensorListGetItem", "TensorListPopBack", "OptionalGetValue"})


@dataclass(frozen=True)
class Contents:
    """What a `TensorList` holds. An optional is treated as a list of at most one element."""

    count: int = 0  # elements that hold memory
    length: int | None = None  # the list's length, including unset elements
    element: tuple[int, ...] | None = None
    element_bytes: int = 0
    nested: "Contents | None" = None  # what each element holds, if it is a list itself
    is_shared: bool = False  # the elements are reads of a variable, which share its buffer

    def bytes(self, compiled: bool = False) -> int:
        """Return the memory that the elements take.

        Reads of a variable take none, except under XLA, where a list is one dense array.
        """
        if self.nested is not None:
            return self.count * self.nested.bytes(compiled)
        return 0 if self.is_shared and not compiled else self.count * self.element_bytes

    def resized(self, count: int, length: int | None) -> "Contents":
        length = length if length is None else max(length, 0)
        count = max(count if length is None else min(count, length), 0)
        return dataclasses.replace(self, count=count, length=length)

    def repeated(self, second: "Contents", steps: int) -> "Contents":
        """Return the list's contents after `steps` iterations of a loop.

        `self` is the contents before the loop, and `second` those after one iteration. Every
        iteration is assumed to change them by the same amount.
        """
        length = second.length
        if self.length is not None and length is not None:
            length = self.length + (length - self.length) * steps
        return second.resized(self.count + (second.count - self.count) * steps, length)


NOTHING = Contents()


class KnownSizes(Protocol):
    """What `Shapes` has found for the tensors that come before an op."""

    def of(self, tensor: tf.Tensor) -> tuple[int, ...]: ...
    def elements(self, tensor: tf.Tensor) -> int: ...
    def bytes(self, tensor: tf.Tensor) -> int: ...
    def value(self, tensor: tf.Tensor) -> np.ndarray | None: ...
    def contents(self, tensor: tf.Tensor) -> Contents: ...


def weight(held: Contents) -> tuple[int, int]:
    """Return a sort key that orders lists by their size in bytes, then by their element count."""
    return held.bytes(compiled=True), held.count


def holding(tensor: tf.Tensor, shapes: KnownSizes) -> Contents:
    """Return the contents of a list that holds only this tensor."""
    nested = shapes.contents(tensor) if tensor.dtype == tf.variant else None
    is_shared = functions.source_of(tensor).op.type == "ReadVariableOp"
    return Contents(1, 1, shapes.of(tensor), shapes.bytes(tensor), nested, is_shared)


def after(op: tf.Operation, shapes: KnownSizes) -> Contents:
    """Return the contents of the list or the optional that `op` outputs."""
    lists = [shapes.contents(tensor) for tensor in op.inputs if tensor.dtype == tf.variant]
    first = lists[0] if lists else NOTHING
    match op.type:
        case "EmptyTensorList":
            return Contents(length=0)
        case "TensorListReserve":
            length = op_facts.attribute(op, EXPECTED_LENGTH)
            length = shapes.value(op.inputs[1]) if length is None else length
            return Contents(length=None if length is None else int(length))
        case "TensorListFromTensor" | "TensorListSplit":
            return _rows(op.inputs[0], shapes)
        case "TensorListScatter" | "TensorListScatterV2":
            return dataclasses.replace(_rows(op.inputs[0], shapes), length=None)
        case "TensorListScatterIntoExistingList":
            rows = _rows(op.inputs[1], shapes)
            return rows.resized(first.count + rows.count, first.length)
        case "TensorListPushBack":
            length = None if first.length is None else first.length + 1
            return holding(op.inputs[1], shapes).resized(first.count + 1, length)
        case "TensorListSetItem":
            grows = not first.length  # a `TensorArray` of dynamic size starts empty
            length = None if grows else first.length
            return holding(op.inputs[2], shapes).resized(first.count + 1, length)
        case "TensorListGetItem" | "OptionalGetValue":
            return first.nested or NOTHING
        case "TensorListPopBack":
            return first.resized(first.count - 1, first.length and first.length - 1)
        case "OptionalFromValue":
            return holding(op.inputs[0], shapes)
        case "AddN":
            return max(lists, key=weight).resized(sum(held.count for held in lists), first.length)
    return first


def shape_taken(op: tf.Operation, shapes: KnownSizes) -> tuple[int, ...] | None:
    """Return the shape of the tensor that `op` reads from a list or an optional.

    Return `None` if the op reads no such tensor, or the shape of the elements is unknown.
    """
    if not op.inputs or (held := shapes.contents(op.inputs[0])).element is None:
        return None
    if op.type in TAKE_ONE:
        return held.element
    if op.type == "TensorListStack":
        return (held.length or held.count, *held.element)
    if op.type == "TensorListGather":
        return (shapes.elements(op.inputs[1]), *held.element)
    return None


def _rows(tensor: tf.Tensor, shapes: KnownSizes) -> Contents:
    rows, *element = shapes.of(tensor) or (1,)
    return Contents(rows, rows, tuple(element), shapes.bytes(tensor) // max(rows, 1))
