"""Builds the checkpointed replacements ("twins") for a loop and for its gradient loop.

The carry is the state that one iteration passes to the next, and a checkpoint is a saved carry. A
leaf is a range of iterations that is replayed and differentiated as a unit. `refill.py` explains
the accumulators.

    forward:   run the original iterations, without the accumulators;
               push the carry on a stack now and then
    backward:  until the stack is empty:
                   take the top checkpoint
                   (binomial only) run ahead, stacking checkpoints, until one leaf is left
                   replay the leaf's pure ops to refill the accumulators
                   run the original gradient iterations over the leaf

Both loops are made of copies of the original ops. Nothing is differentiated or traced again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from memsaver.core.loops import LoopSizes
from memsaver.search.loop_spacing import Layout
from memsaver.tf.analysis.contents import EXPECTED_LENGTH
from memsaver.tf.graph import edit, functions, lists
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.functions import source_of
from memsaver.tf.graph.replace import Replacement
from memsaver.tf.graph.splice import Splice
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.while_op import COUNTER, EXPECTED_TRIPS, MAXIMUM, Loop
from memsaver.tf.loops.gaps import BinomialSpacing, EvenSpacing, Spacing
from memsaver.tf.loops.refill import Refill
from memsaver.tf.private import eager, graph_edits, op_facts, tracing

Tensors = list[tf.Tensor]

# How many iterations may run at once (`parallel_iterations`). Each holds its own temporaries, such
# as a gradient for every weight.
OVERLAPPING_STEPS = 2


@dataclass(frozen=True)
class Rewrite:
    """A loop and its gradient loop, with the layout of checkpoints to give them."""

    refill: Refill
    backward: Loop
    sizes: LoopSizes
    layout: Layout
    expected_steps: int | None  # the `expected` argument of `EvenSpacing`
    compiled: bool
    overlap: int = OVERLAPPING_STEPS


@dataclass(frozen=True)
class Saved:
    """What the forward loop leaves for the backward loop."""

    spacing: Spacing
    steps: tf.Tensor
    depth: tf.Tensor  # how many checkpoints the stack holds
    stack: Tensors  # a list for each slot of the carry
    stored: Tensors  # a list for each stored tensor
    # The body's loop-invariant tensors, each with its value outside the loop.
    steady: list[tuple[tf.Tensor, tf.Tensor]]

    def relayed(self) -> "Saved":
        """Return a copy in which each list that several loops read goes through a new `Identity`.

        A later gradient sums over the readers of a list. The shape function of `AddN` throws on
        three lists that differ in their handle data, and the trace then hangs. With the `Identity`,
        no list has three readers.
        """
        steady = [
            (inside, tf.identity(outside) if outside.dtype == tf.variant else outside)
            for inside, outside in self.steady
        ]
        return dataclasses.replace(self, steady=steady, stored=[*map(tf.identity, self.stored)])


def forward(rewrite: Rewrite) -> tuple[Replacement, Saved]:
    """Build the checkpointed forward loop, and return its `Replacement` and what it saves."""
    refill, loop = rewrite.refill, rewrite.refill.loop
    old, body = loop.op, refill.body
    dropped = {accumulator.forward_slot for accumulator in refill.accumulators}
    moving = sorted(loop.changing - dropped)
    fixed = [slot for slot in range(len(old.inputs)) if slot not in loop.changing]
    hoisted = set(refill.hoisted)
    must_run = [op for op in body.must_run if op not in hoisted]
    wanted = [*(body.outputs[slot] for slot in moving), *refill.stored]
    needed = edit.ancestors([*(tensor.op for tensor in wanted), *must_run]) - hoisted

    with in_place_of(old, rewrite.compiled):
        reads = [_read_before(old, op, refill) for op in refill.hoisted]
        steady = [(body.inputs[slot], old.inputs[slot]) for slot in fixed]
        steady += [(op.outputs[0], read) for op, read in zip(refill.hoisted, reads, strict=True)]
        bound = tf.maximum(old.inputs[MAXIMUM], 1) if loop.stops_at(MAXIMUM) else None
        spacing: Spacing
        if rewrite.layout.is_binomial:
            spacing = BinomialSpacing(rewrite.layout, bound)
        else:
            spacing = EvenSpacing(rewrite.sizes, bound, rewrite.expected_steps)

        def keeps_going(carry: Tensors, *_: Any) -> tf.Tensor:
            copies = _splice("forward")
            given = dict(zip(moving, carry, strict=True)) | {s: old.inputs[s] for s in fixed}
            for slot, tensor in given.items():
                copies[loop.cond.inputs[slot]] = tensor
            copies.run(loop.cond.ops, loop.cond.must_run)
            return copies[loop.cond.outputs[0]]

        def step(
            carry: Tensors, stack: Tensors, stored: Tensors, depth: tf.Tensor, due: tf.Tensor
        ) -> tuple:
            copies = _splice("forward", steady)
            copies.bind([body.inputs[slot] for slot in moving], carry)
            copies.run([op for op in body.ops if op in needed], must_run)
            # Every iteration writes its carry just above the top of the stack, and the top moves up
            # only when a checkpoint is due. That is cheaper than a conditional, as a list holds
            # references.
            current = [copies[body.inputs[slot]] for slot in refill.carry]
            stack = lists.put(stack, depth, current, grows=spacing.capacity is None)
            is_due = tf.cast(tf.equal(current[COUNTER], due), tf.int32)
            return (
                [copies[body.outputs[slot]] for slot in moving],
                stack,
                lists.push(stored, [copies[tensor] for tensor in refill.stored]),
                depth + is_due,
                due + is_due * spacing.first_gap(current[COUNTER], depth),
            )

        stack = [_new_stack(body.inputs[slot], spacing, rewrite.layout) for slot in refill.carry]
        stored = [lists.empty(tensor, bound) for tensor in refill.stored]
        zero = tf.constant(0, tf.int32)
        carry, stack, stored, depth, _ = _while(
            keeps_going,
            step,
            ([old.inputs[slot] for slot in moving], stack, stored, zero, zero),
            _shapes_of(loop, moving),
            origin=old,
            trips=rewrite.sizes.iterations,
            overlap=min(old.get_attr("parallel_iterations"), rewrite.overlap),
            maximum=None if bound is None else old.inputs[MAXIMUM],
        )
        replacement = _replacement(loop, dict(zip(moving, carry, strict=True)), depth.op, reads)
    return replacement, Saved(spacing, carry[COUNTER], depth, stack, stored, steady)


def backward(rewrite: Rewrite, saved: Saved) -> Replacement:
    refill, loop, layout = rewrite.refill, rewrite.backward, rewrite.layout
    old, spacing, steps = loop.op, saved.spacing, rewrite.sizes.iterations
    moving = sorted(loop.changing - {a.backward_slot for a in refill.accumulators})
    carried = [refill.body.inputs[slot] for slot in refill.carry]
    carry_shapes, grad_shapes = _shapes_of(refill.loop, refill.carry), _shapes_of(loop, moving)
    leaves = max(layout.leaves(steps), 1)

    def replayed(saved: Saved, carry: Tensors, also: Tensors) -> tuple[Tensors, Tensors]:
        following = [refill.body.outputs[slot] for slot in refill.carry]
        given = list(zip(carried, carry, strict=True))
        found = _recompute(refill, saved, carry[COUNTER], given, [*following, *also])
        return found[: len(carry)], found[len(carry) :]

    def refill_one(saved: Saved, carry: Tensors, refilled: Tensors) -> tuple:
        carry, values = replayed(saved, carry, refill.refilled)
        return carry, lists.push(refilled, values)

    def differentiate(saved: Saved, grads: Tensors, refilled: Tensors, step: tf.Tensor) -> tuple:
        step -= 1
        popped = [
            lists.pop(held, like) for held, like in zip(refilled, refill.refilled, strict=True)
        ]
        values = [value for _, value in popped] + _recompute(refill, saved, step, [], refill.direct)
        value_of = dict(zip(map(id, [*refill.refilled, *refill.direct]), values, strict=True))
        fixed = [slot for slot in range(len(old.inputs)) if slot not in loop.changing]
        copies = _splice("backward", [(loop.body.inputs[s], old.inputs[s]) for s in fixed])
        copies.bind([loop.body.inputs[slot] for slot in moving], grads)
        for accumulator in refill.accumulators:
            copies[accumulator.pop.outputs[1]] = value_of[id(refill.pushed(accumulator))]
        outputs = [loop.body.outputs[slot] for slot in moving]
        needed = edit.ancestors([*(tensor.op for tensor in outputs), *loop.body.must_run])
        needed -= {accumulator.pop for accumulator in refill.accumulators}
        copies.run([op for op in loop.body.ops if op in needed], loop.body.must_run)
        return [copies[tensor] for tensor in outputs], [held for held, _ in popped], step

    def reverse_leaf(grads: Tensors, stack: Tensors, depth: tf.Tensor, end: tf.Tensor) -> tuple:
        depth -= 1
        carry = [lists.get(held, depth, like) for held, like in zip(stack, carried, strict=True)]
        in_leaf = saved.relayed()
        if isinstance(spacing, BinomialSpacing):
            before_leaf, in_leaf = in_leaf, in_leaf.relayed()

            def run_ahead(carry: Tensors, stack: Tensors, depth: tf.Tensor) -> tuple:
                stop = carry[COUNTER] + spacing.gap(end - carry[COUNTER], depth)
                (ahead,) = _while(
                    lambda carry: carry[COUNTER] < stop,
                    lambda carry: replayed(before_leaf, carry, [])[:1],
                    (carry,),
                    carry_shapes,
                    origin=old,
                    trips=max(layout.skipped_iterations(steps) - steps, 0) // leaves,
                )
                return ahead, lists.put(stack, depth, carry), depth + 1

            carry, stack, depth = _while(
                lambda carry, *_: end - carry[COUNTER] > spacing.leaf,
                run_ahead,
                (carry, stack, depth),
                carry_shapes,
                origin=old,
                trips=1,
                overlap=1,
            )
        start = carry[COUNTER]
        _, refilled = _while(
            lambda carry, _: carry[COUNTER] < end,
            functools.partial(refill_one, in_leaf),
            (carry, [lists.empty(tensor, spacing.longest) for tensor in refill.refilled]),
            carry_shapes,
            origin=old,
            trips=min(layout.leaf, steps),
            overlap=rewrite.overlap,
        )
        grads, _, end = _while(
            lambda _, __, step: step > start,
            functools.partial(differentiate, in_leaf),
            (grads, refilled, end),
            grad_shapes,
            origin=old,
            trips=min(layout.leaf, steps),
            overlap=min(old.get_attr("parallel_iterations"), rewrite.overlap),
        )
        return grads, stack, depth, end

    with in_place_of(old, rewrite.compiled):
        grads = [old.inputs[slot] for slot in moving]
        # The executor starts any part of a loop that has its inputs. Wait for the incoming
        # gradients, or the replay would start too early.
        with tf.control_dependencies([t.op for t in grads if t.op.inputs]):
            depth = tf.identity(saved.depth)
        grads, _, depth, _ = _while(
            lambda _, __, depth, end: end > 0,
            reverse_leaf,
            (grads, [tf.identity(held) for held in saved.stack], depth, tf.identity(saved.steps)),
            grad_shapes,
            origin=old,
            trips=leaves,
            overlap=1,  # or the next leaf is refilled while this one is still held
        )
        return _replacement(loop, dict(zip(moving, grads, strict=True)), depth.op, [])


def _recompute(
    refill: Refill,
    saved: Saved,
    step: tf.Tensor,
    given: list[tuple[tf.Tensor, tf.Tensor]],
    wanted: Tensors,
) -> Tensors:
    """Recompute the values that the forward body's `wanted` tensors had in iteration `step`."""
    ops = refill.ops_for(wanted)
    read = {id(tensor) for tensor in (*wanted, *(t for op in ops for t in op.inputs))}
    copies = _splice("replay", [*given, *(pair for pair in saved.steady if id(pair[0]) in read)])
    for tensor, held in zip(refill.stored, saved.stored, strict=True):
        if id(tensor) in read:
            copies[tensor] = lists.get(held, step, tensor)
    copies.copy_all(ops)
    return [copies[tensor] for tensor in wanted]


def _read_before(loop: tf.Operation, read: tf.Operation, refill: Refill) -> tf.Tensor:
    """Return the result of a copy of the variable read `read`, placed just before the loop.

    The forward loop and the replay both use it, so a later write cannot change what is recomputed.
    """
    copies = Splice(loop.graph, f"{loop.name}/hoisted", loop.device)
    copies[read.inputs[0]] = loop.inputs[refill.slot_of[id(source_of(read.inputs[0]))]]
    return copies.copy(read, loop.control_inputs).outputs[0]


def _replacement(
    loop: Loop, results: dict[int, tf.Tensor], new: tf.Operation, reads: Tensors
) -> Replacement:
    old = loop.op
    for before in old.control_inputs:
        graph_edits.add_control_input(new, before)
    handed_on = {id(tensor): new.outputs[slot] for slot, tensor in enumerate(new.inputs)}
    nothing = lists.empty(tf.TensorSpec([]), tf.constant(1, tf.int32))
    outputs = []
    for slot, first in enumerate(old.inputs):
        if slot in loop.changing:
            outputs.append(results.get(slot, nothing))
        elif first.dtype == tf.resource and op_facts.is_stateful(new):
            outputs.append(handed_on[id(first)])  # whatever uses it must follow the loop's writes
        else:
            outputs.append(first)
    return Replacement(outputs, [new, *(read.op for read in reads)], [new])


@contextlib.contextmanager
def in_place_of(old: tf.Operation, compiled: bool) -> Iterator[None]:
    """Give the ops created in this context the scope, device, marks and position of `old`."""
    graph = old.graph
    first = op_facts.op_count(graph)
    with (
        graph.as_default(),
        eager.unrecorded(),
        graph.control_dependencies(None),
        graph.name_scope(f"{old.name}/checkpointed/"),
        graph.device(old.device),
        tracing.building_loops(graph, compiled),
    ):
        yield
    made = op_facts.ops_since(graph, first)
    edit.tag([op for op in made if op.type != "Placeholder"], old)
    state, position = state_of(graph), functions.position_of(old)
    for index, op in enumerate(made):
        state.position[op.name] = (*position, index)
        if makes_gradient(old):
            state.backward.add(op.name)
        if old.name in state.blocks:
            state.blocks[op.name] = state.blocks[old.name]


def _while(
    keeps_going: Callable[..., tf.Tensor],
    step: Callable[..., tuple],
    state: tuple,
    first_shapes: list[tf.TensorShape],
    *,
    origin: tf.Operation,
    trips: int,
    overlap: int = OVERLAPPING_STEPS,
    maximum: tf.Tensor | None = None,
) -> tuple:
    """Build a `While` over `state`, and return its results.

    `state[0]` is a list of tensors with the shapes `first_shapes`. The rest of `state` holds
    `TensorList`s and counters, which are all scalars.
    """

    def tagged(function: Callable[..., Any]) -> Callable[..., Any]:
        def build(*args: Any) -> Any:
            tag = tf.compat.v1.AttrValue(s=edit.origin_of(origin).encode())
            graph_edits.set_on_new_ops(tf.compat.v1.get_default_graph(), edit.ORIGIN, tag)
            return function(*args)

        return build

    scalars = tf.nest.map_structure(lambda _: tf.TensorShape([]), state[1:])
    results = tracing.while_loop(
        tagged(keeps_going),
        tagged(step),
        state,
        shape_invariants=(first_shapes, *scalars),
        parallel_iterations=overlap,
        maximum_iterations=maximum,
    )
    graph_edits.set_attr(results[0][0].op, EXPECTED_TRIPS, tf.compat.v1.AttrValue(i=trips))
    return results


def _shapes_of(loop: Loop, slots: Sequence[int]) -> list[tf.TensorShape]:
    """Return shape invariants for these slots that cover the initial value and the body's output.

    TensorFlow does not check that the body of a gradient loop keeps its shapes, so they may differ.
    """
    return [
        loop.body.inputs[slot]
        .shape.most_specific_compatible_shape(loop.body.outputs[slot].shape)
        .most_specific_compatible_shape(loop.op.inputs[slot].shape)
        for slot in slots
    ]


def _splice(scope: str, given: Sequence[tuple[tf.Tensor, tf.Tensor]] = ()) -> Splice:
    copies = Splice(tf.compat.v1.get_default_graph(), scope)
    for tensor, stand_in in given:
        copies[tensor] = stand_in
    return copies


def _new_stack(like: tf.Tensor, spacing: Spacing, layout: Layout) -> tf.Tensor:
    stack = lists.reserve(like, 1 if spacing.capacity is None else spacing.capacity)
    graph_edits.set_attr(stack.op, EXPECTED_LENGTH, tf.compat.v1.AttrValue(i=layout.slots + 1))
    return stack
