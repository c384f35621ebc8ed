"""Works out how to recompute the activations that a loop saves for its gradient.

TensorFlow's gradient of a `While` adds an accumulator to the forward loop for each tensor that it
needs. That is a list to which the forward loop pushes once per iteration, and from which the
gradient loop pops once per iteration. A checkpointed loop drops the accumulators, and refills them
for a few iterations at a time.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tensorflow as tf

from memsaver.core.graph import Reason
from memsaver.core.loops import LoopSizes
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import functions, rules, splice
from memsaver.tf.graph.functions import Function, source_of
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.while_op import COUNTER, MUST_STAY_BOUNDED, TOTAL, Loop
from memsaver.tf.passes import calls
from memsaver.tf.private import op_facts

_MAY_WRITE_ANYTHING = (Reason.PYTHON, Reason.UNKNOWN)
_IDENTITIES = ("Identity", "IdentityN")  # a custom gradient sends its variables through one
# A loop that must stay bounded is planned for at least this many iterations. With fewer, part of
# its layout would stay empty, and that memory would not be counted.
_LEAST_EXPECTED = 8

Source = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Accumulator:
    forward_slot: int
    backward_slot: int
    pop: tf.Operation  # in the gradient loop's body


def is_gradient_of(backward: Loop, forward: Loop, source: Source = source_of) -> bool:
    """Return whether `backward` runs exactly one iteration for each iteration of `forward`."""
    return (
        backward.stops_at(TOTAL)
        and len(backward.terms) == 1
        and source(backward.op.inputs[TOTAL]) is forward.op.outputs[COUNTER]
        and backward.cond.is_pure
        and backward.counts_steps
        and forward.counts_steps
    )


def accumulators(forward: Loop, backward: Loop, source: Source = source_of) -> list[Accumulator]:
    """Return the lists that start empty, that `forward` only pushes to and `backward` only pops."""
    found = []
    for slot, tensor in enumerate(backward.op.inputs):
        filled = source(tensor)
        if tensor.dtype != tf.variant or filled.op is not forward.op:
            continue
        is_empty = source_of(forward.op.inputs[filled.value_index]).op.type == "EmptyTensorList"
        push = _only_user(forward, filled.value_index, "TensorListPushBack")
        pop = _only_user(backward, slot, "TensorListPopBack")
        if is_empty and push and pop:
            found.append(Accumulator(filled.value_index, slot, pop))
    return found


def _only_user(loop: Loop, slot: int, op_type: str) -> tf.Operation | None:
    """Return the op of this type that updates the list in `slot`, if it is the list's only user.

    Returns `None` if there is no such op, or if the body or the condition has another user.
    """
    first, last = loop.body.inputs[slot], loop.body.outputs[slot]
    op = source_of(last).op
    if op.type != op_type or source_of(last) is not op.outputs[0]:
        return None
    is_private = (
        op.inputs[0] is first
        and loop.body.readers(first) == [op]
        and loop.body.readers(op.outputs[0]) == [None]
        and not loop.cond.readers(loop.cond.inputs[slot])
    )
    return op if is_private else None


class Refill:
    """The part of a loop's body that computes what the accumulators hold.

    Each tensor that it needs comes from one of these:
    - a slot that does not change, or a `hoisted` read of a variable that the loop never writes;
    - a dense slot of the `carry`, which the checkpoints hold;
    - a `stored` output of an op that must not run twice, which is saved in every iteration;
    - a pure op, which is recomputed.
    """

    def __init__(self, loop: Loop, candidates: Iterable[Accumulator]) -> None:
        self.loop = loop
        self.body = _flat(loop.body, loop.op.graph)
        self.slot_of = {id(tensor): slot for slot, tensor in enumerate(self.body.inputs)}
        self.hoisted = self._reads_of_constant_variables()
        self._pure: set[tf.Operation] = set()
        self._steady: set[tf.Operation] = set(self.hoisted)  # ops that are loop-invariant
        self._classify()
        self.accumulators = [a for a in candidates if self._can_supply(self.pushed(a))]
        values = unique(self.pushed(a) for a in self.accumulators)
        # These are loop-invariant or stored, so the gradient loop needs no refilled list for them.
        self.direct = [t for t in values if self._is_steady(t) or self._is_stored(t)]
        self.refilled = [t for t in values if not (self._is_steady(t) or self._is_stored(t))]
        self.carry, self.stored = self._sources(values)

    def pushed(self, accumulator: Accumulator) -> tf.Tensor:
        return source_of(source_of(self.body.outputs[accumulator.forward_slot]).op.inputs[1])

    def ops_for(self, tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        """Return the pure ops that compute these tensors within one iteration, in order."""
        found, pending = set(), [tensor.op for tensor in tensors]
        while pending:
            op = pending.pop()
            if op in self._pure and op not in found:
                found.add(op)
                pending += [tensor.op for tensor in op.inputs]
        return [op for op in self.body.ops if op in found]

    @functools.cached_property
    def has_unknown_sizes(self) -> bool:
        held = [*(self.body.inputs[slot] for slot in self.carry), *self.refilled, *self.stored]
        return not all(tensor.shape.is_fully_defined() for tensor in held)

    def sizes(self, shapes: Shapes, compiled: bool) -> LoopSizes:
        inside = shapes.inside(self.loop.op, self.body)

        def total(tensors: list[tf.Tensor]) -> int:
            dense = sum(inside.bytes(tensor) for tensor in tensors)
            return dense + sum(inside.contents(tensor).bytes(compiled) for tensor in tensors)

        # Without XLA, a list of reads of a variable only refers to its buffer, and costs nothing.
        direct = [t for t in self.direct if compiled or t.op not in self.hoisted]
        must_stay_bounded = op_facts.attribute(self.loop.op, MUST_STAY_BOUNDED, False)
        return LoopSizes(
            iterations=max(shapes.trips(self.loop.op).count, must_stay_bounded * _LEAST_EXPECTED),
            plain_bytes=total([*direct, *self.refilled]),
            carry_bytes=total([self.body.inputs[slot] for slot in self.carry]),
            refilled_bytes=total(self.refilled),
            stored_bytes=total(self.stored),
            length_is_known=shapes.trips(self.loop.op).is_known,
            is_marked=self.loop.op.name in state_of(self.loop.op.graph).blocks,
            must_stay_bounded=must_stay_bounded,
        )

    def _reads_of_constant_variables(self) -> list[tf.Operation]:
        loop, written = self.loop, set()
        for function in (self.body, loop.cond):
            everything = (*function.ops, *function.nested_ops)
            if any(rules.reason_for_type(op.type) in _MAY_WRITE_ANYTHING for op in everything):
                return []
            outside = dict(zip(map(id, function.inputs), loop.op.inputs, strict=True))
            for op in function.ops:
                for handle, is_written in op_facts.resources_touched(op):
                    if is_written and op.type not in _IDENTITIES:
                        if (outer := outside.get(id(source_of(handle)))) is None:
                            return []
                        written.add(id(source_of(outer)))
        return [
            op
            for op in self.body.ops
            if op.type == "ReadVariableOp"
            and (slot := self.slot_of.get(id(source_of(op.inputs[0])))) is not None
            and slot not in loop.changing
            and id(source_of(loop.op.inputs[slot])) not in written
        ]

    def _classify(self) -> None:
        kept = state_of(self.body.graph).kept
        for op in self.body.ops:
            is_pure = op.type in _IDENTITIES or functions.is_pure(op)
            if is_pure and op.name not in kept and all(map(self._can_supply, op.inputs)):
                self._pure.add(op)
                if all(map(self._is_steady, op.inputs)):
                    self._steady.add(op)

    def _is_steady(self, tensor: tf.Tensor) -> bool:
        slot = self.slot_of.get(id(tensor))
        return tensor.op in self._steady if slot is None else slot not in self.loop.changing

    def _is_stored(self, tensor: tf.Tensor) -> bool:
        return not (
            id(tensor) in self.slot_of or tensor.op in self._pure or self._is_steady(tensor)
        )

    def _can_supply(self, tensor: tf.Tensor) -> bool:
        """Return whether a replay can get this tensor.

        It cannot get a list that changes, which is neither checkpointed nor stored. The tensors
        that are read from such a list are stored instead.
        """
        is_dense = tensor.dtype not in (tf.variant, tf.resource)
        return is_dense or tensor.op in self._pure or self._is_steady(tensor)

    def _sources(self, values: list[tf.Tensor]) -> tuple[list[int], list[tf.Tensor]]:
        """Return the slots to checkpoint and the tensors to store, so as to recompute `values`."""
        carry, stored, seen = set(), [], set()
        pending = [self.body.inputs[COUNTER], *values]
        while pending:
            tensor = pending.pop()
            if id(tensor) in seen or self._is_steady(tensor):
                continue
            seen.add(id(tensor))
            if (slot := self.slot_of.get(id(tensor))) is not None:
                carry.add(slot)
                pending.append(self.body.outputs[slot])
            elif tensor.op in self._pure:
                pending += tensor.op.inputs
            else:
                stored.append(tensor)
        return sorted(carry), stored


def _flat(body: Function, outer: tf.Graph) -> Function:
    """Return the body with its calls inlined, so that variable reads in them become visible."""
    if not any(op.type in rules.CALLS for op in body.ops):
        return body
    graph = splice.copy_of(body, outer)
    calls.inline_calls(graph)
    return functions.whole(graph)


def unique(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())
