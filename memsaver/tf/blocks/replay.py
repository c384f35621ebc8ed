"""Runs the backward pass of an eager block, recomputing its logged ops when a tape needs them.

Strong references point only from an op to its inputs, and each tape entry holds its own op. So a
tape that deletes its entries as it goes also frees the block's inputs, with no cleanup here.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from memsaver.tf.private import tapes, watching

Block = list["weakref.ref[Value]"]
"""One call of a block: the values to recompute when the backward pass next runs an op in it."""


class Value(tapes.StandIn):
    """A tensor that a block made or read. It takes the tensor's place on the tapes."""

    __slots__ = ("index", "kept", "original", "producer", "replayed", "waiting")

    def __init__(self, tensor: tf.Tensor, producer: "Op | None" = None, index: int = 0) -> None:
        super().__init__(tensor)
        self.producer, self.index = producer, index
        self.original = weakref.ref(tensor)
        self.kept = None if producer else tensor  # a strong reference, so it is not freed
        self.replayed: tf.Tensor | None = None
        self.waiting = 0  # how many ops still need this value for their gradient

    def available(self) -> tf.Tensor | None:
        original = self.original()
        return self.replayed if original is None else original

    def for_gradient(self) -> tf.Tensor:
        """Return the original tensor if it is alive, or else the recomputed one.

        A tape that records the backward pass sees the recomputed tensor as derived from the
        original, so higher-order gradients stay correct.
        """
        if (original := self.original()) is not None:
            return original
        assert self.producer and self.replayed is not None
        if not tapes.is_on_a_tape([self]):
            return self.replayed
        # Use a new tensor each time: a second entry for one tensor corrupts the tape's use counts.
        attrs = ("T", self.dtype.as_datatype_enum)
        alias = watching.run_kernel("Identity", self.producer.device, [self.replayed], attrs, 1)
        tapes.record_function("Replayed", alias, [self], lambda gradient: [gradient])
        return alias[0]


class Op:
    """One run of a pure op inside a block."""

    __slots__ = (
        "attrs",
        "blocks",
        "device",
        "holding",
        "inputs",
        "number",
        "outputs",
        "saved",
        "type",
    )

    def __init__(
        self, op_type: str, attrs: tuple, inputs: list[Value], blocks: tuple[Block, ...]
    ) -> None:
        self.type, self.attrs, self.inputs = op_type, attrs, inputs
        self.blocks = blocks  # outermost first
        self.device = watching.device_scope()
        self.number = tapes.new_tensor_id()
        self.outputs: list[weakref.ref[Value]] = []
        # Which inputs and outputs the gradient reads; `None` if no gradient flows through.
        self.saved: tuple[tuple[bool, ...], ...] | None = None
        # The values that this op needs for its gradient. It is set from `expect` until `release`.
        self.holding: list[weakref.ref[Value]] | None = None

    def backward(
        self, outputs: Sequence[Value], gradients: Sequence[Any], unneeded: Sequence[int] | None
    ) -> Any:
        """Recompute the tensors that the op's gradient function reads, and call that function."""
        if self.saved is None:
            return [None] * len(self.inputs)
        if self.holding is None:
            _expect_ancestors(self)
        read = [
            [value if is_saved else None for value, is_saved in zip(values, saved, strict=True)]
            for values, saved in zip((self.inputs, outputs), self.saved, strict=True)
        ]
        due = [value for values in read for value in values if value]
        for block in self.blocks:
            due += _alive(block)
            block.clear()
        _replay([value for value in due if value.waiting])
        ins, outs = ([value and value.for_gradient() for value in values] for values in read)
        self.release()
        return tapes.call_gradient(self.type, self.attrs, ins, outs, gradients, unneeded)

    def expect(self) -> None:
        """Queue for recomputing what the op's gradient reads, and its inputs from other blocks.

        Each value is queued on the innermost block that holds both this op and the value's
        producer. So an outer block recomputes the inputs of its inner blocks, and each inner block
        recomputes its own activations.
        """
        assert self.saved is not None
        values = [
            value
            for value, is_saved in zip(self.inputs, self.saved[0], strict=True)
            if value.producer and (is_saved or value.producer.blocks is not self.blocks)
        ]
        values += _alive(ref for ref, s in zip(self.outputs, self.saved[1], strict=True) if s)
        self.holding = [weakref.ref(value) for value in values]
        for value, ref in zip(values, self.holding, strict=True):
            assert value.producer
            value.waiting += 1
            pairs = zip(self.blocks, value.producer.blocks, strict=False)
            [mine for mine, theirs in pairs if mine is theirs][-1].append(ref)

    def release(self) -> None:
        for value in _alive(self.holding or ()):
            value.waiting -= 1
            if not value.waiting:
                value.replayed = None
        self.holding = None


def _alive(refs: Iterable["weakref.ref[Value]"]) -> list[Value]:
    return [value for ref in refs if (value := ref())]


def _expect_ancestors(entry: Op) -> None:
    """Call `expect` on `entry` and its differentiable ancestors, whose gradients will follow."""
    entry.expect()
    pending = [entry]
    while pending:
        for value in pending.pop().inputs:
            op = value.producer
            if op and op.saved and op.holding is None and _is_differentiable(value.dtype):
                op.expect()
                pending.append(op)


def _is_differentiable(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def _replay(goals: list[Value]) -> None:
    """Recompute `goals` in the original op order, freeing each intermediate after its last use."""
    for value in goals:
        value.replayed = value.available()  # an original that is alive now may die before its use
    missing = {value for value in goals if value.replayed is None}
    if not missing:
        return
    tensors: dict[Value, tf.Tensor] = {}
    uses: dict[Value, int] = {}
    ops, pending = set(), list(missing)
    while pending:
        op = pending.pop().producer
        assert op  # a value without a producer is kept
        if op in ops:
            continue
        ops.add(op)
        for value in op.inputs:
            uses[value] = uses.get(value, 0) + 1
            if (tensor := value.available()) is None:
                pending.append(value)
            else:
                tensors[value] = tensor
    for op in sorted(ops, key=lambda op: op.number):
        inputs = [tensors[value] for value in op.inputs]
        results = watching.run_kernel(op.type, op.device, inputs, op.attrs, len(op.outputs))
        for value in _alive(op.outputs):
            if value in uses:
                tensors[value] = results[value.index]
            if value in missing:
                value.replayed = results[value.index]
        for value in op.inputs:
            uses[value] -= 1
            if not uses[value]:
                del tensors[value]
        del inputs, results
