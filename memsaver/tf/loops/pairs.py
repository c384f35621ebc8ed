"""Finds each loop and its gradient loop, and checkpoints the pair to keep fewer activations."""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.core.loops import LoopCandidate, LoopChoice, LoopSizes
from memsaver.search import loop_spacing
from memsaver.search.loop_spacing import Layout
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import draws, edit, functions, rules, splice
from memsaver.tf.graph.functions import source_of
from memsaver.tf.graph.replace import replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.graph.while_op import COUNTER, EXPECTED_TRIPS, MAXIMUM, TOTAL, Loop
from memsaver.tf.loops import twins
from memsaver.tf.loops.refill import Refill, accumulators, is_gradient_of
from memsaver.tf.private import graph_edits, op_facts, op_gradients
from memsaver.tf.private.op_facts import FuncGraph


@dataclass(frozen=True)
class Pair:
    """A loop and its gradient loop, with the tensor sizes needed to lay out their checkpoints."""

    refill: Refill
    backward: Loop
    sizes: LoopSizes
    shapes: Shapes
    compiled: bool

    def laid_out(self, layout: Layout) -> twins.Rewrite:
        loop = self.refill.loop
        expected = self.sizes.iterations if self.sizes.length_is_known else 0
        reaches_bound = False
        if loop.stops_at(MAXIMUM):
            bound = self.shapes.value(loop.op.inputs[MAXIMUM])
            reaches_bound = self.compiled or (self.sizes.length_is_known and bound == expected)
        steps = None if reaches_bound else expected
        return twins.Rewrite(self.refill, self.backward, self.sizes, layout, steps, self.compiled)


def checkpoint_loops(graph: FuncGraph, shapes: Shapes, choice: LoopChoice, compiled: bool) -> int:
    """Checkpoint the loops that `choice` selects, and return how many there were.

    The graph must be finished, and hold the gradient loops too. `shapes` is not updated, so it does
    not cover the new ops.
    """
    pairs = find_pairs(graph, shapes, compiled)
    layouts = loop_spacing.lay_out([pair.sizes for pair in pairs], choice)
    rewrites = [p.laid_out(layout) for p, layout in zip(pairs, layouts, strict=True) if layout]
    for rewrite in rewrites:
        if choice.budget_bytes is None:  # iterations may overlap as they did in the plain loop
            overlap = rewrite.refill.loop.op.get_attr("parallel_iterations")
            rewrite = dataclasses.replace(rewrite, overlap=overlap)
        forward, saved = twins.forward(rewrite)
        backward = twins.backward(rewrite, saved)
        replace(graph, {rewrite.refill.loop.op: forward, rewrite.backward.op: backward})
    return len(rewrites)


def candidates(pairs: list[Pair], device: Extracted) -> tuple[LoopCandidate, ...]:
    """Return a `LoopCandidate` for each pair that runs on this device."""
    node_of = {op: node for node, op in enumerate(device.ops)} if pairs else {}
    found = []
    for pair in pairs:
        if pair.refill.loop.op in node_of and pair.backward.op in node_of:
            forward = node_of[pair.refill.loop.op]
            outputs = device.step.graph.nodes[forward].outputs
            saved = tuple(outputs[a.forward_slot] for a in pair.refill.accumulators)
            found.append(LoopCandidate(forward, node_of[pair.backward.op], saved, pair.sizes))
    return tuple(found)


def is_checkpointed(op: tf.Operation) -> bool:
    """Return whether the op is a loop that checkpointing has built."""
    return op.type in rules.LOOPS and op_facts.attribute(op, EXPECTED_TRIPS) is not None


def find_pairs(graph: FuncGraph, shapes: Shapes, compiled: bool) -> list[Pair]:
    """Return the loop and gradient loop pairs that can be checkpointed. No loop is in two pairs."""
    if not any(op.type in rules.LOOPS for op in graph.get_operations()):
        return []
    program = functions.whole(graph)
    loops = [Loop(op) for op in program.ops if op.type in rules.LOOPS]
    followers: dict[int, list[Loop]] = {}
    for loop in loops:
        if len(loop.op.inputs) > TOTAL:
            followers.setdefault(id(source_of(loop.op.inputs[TOTAL])), []).append(loop)
    pairs, taken = [], set()
    for forward in loops:
        if forward in taken or forward.op.name in state_of(graph).kept:
            continue
        for backward in followers.get(id(forward.op.outputs[COUNTER]), []):
            if not is_gradient_of(backward, forward):
                continue
            # A list must stay if anything else reads it, as a second derivative does.
            private = [
                found
                for found in accumulators(forward, backward)
                if program.readers(forward.op.outputs[found.forward_slot]) == [backward.op]
                and not program.readers(backward.op.outputs[found.backward_slot])
            ]
            if pair := _pair(Refill(forward, private), backward, shapes, compiled):
                pairs.append(pair)
                taken.add(backward)
                break
    return pairs


def _pair(refill: Refill, backward: Loop, shapes: Shapes, compiled: bool) -> Pair | None:
    compiled = compiled or op_facts.expects_xla(refill.loop.op)
    if not refill.accumulators or (compiled and not refill.loop.stops_at(MAXIMUM)):
        return None
    return Pair(refill, backward, refill.sizes(shapes, compiled), shapes, compiled)


def checkpoint_when_differentiated(
    loop: tf.Operation, choose_layout: Callable[[Pair], Layout | None]
) -> None:
    """Arrange for a loop to be checkpointed when the function that contains it is differentiated.

    TensorFlow builds that gradient as a separate function, and makes each forward tensor that it
    captures an output of the forward function. After the rewrite it captures the checkpoints in
    place of the accumulators, so only those are kept between the two calls.

    `choose_layout` is called then, and may return `None` to leave the loop without checkpoints.
    """

    def gradient(op: tf.Operation, *grads: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        first = op_facts.op_count(graph)
        found = _ordered_gradient(op, *grads)
        # This gradient depends on the loop as it is left here, so no later one may rewrite it.
        op_gradients.set_gradient(op, _ordered_gradient)
        if type(graph) is not FuncGraph or graph is op.graph:
            warn_of_plain_loop("a planned function inlined it into a loop or a conditional")
            return found
        (backward,) = (o for o in op_facts.ops_since(graph, first) if o.type in rules.LOOPS)
        pair = _pair_across_graphs(Loop(op), Loop(backward))
        if pair and (layout := choose_layout(pair)):
            _rewrite_across_graphs(pair.laid_out(layout))
        return found

    op_gradients.set_gradient(loop, gradient)


def leave_plain(loop: tf.Operation) -> None:
    """Give a loop TensorFlow's usual gradient, but keep that gradient's random draws in order."""
    op_gradients.set_gradient(loop, _ordered_gradient)


def _ordered_gradient(loop: tf.Operation, *grads: Any) -> Any:
    """Differentiate a loop, and keep the random draws of its gradient in order.

    A custom gradient may draw random numbers even if the loop itself does not.
    """
    graph = tf.compat.v1.get_default_graph()
    first = op_facts.op_count(graph)
    found = splice.control_flow_gradient(loop, *grads)
    for op in op_facts.ops_since(graph, first):
        draws.keep_in_order(op)
    return found


def _pair_across_graphs(forward: Loop, backward: Loop) -> Pair | None:
    captured = {id(inside): outside for outside, inside in backward.op.graph.captures}

    def source(tensor: tf.Tensor) -> tf.Tensor:
        outside = captured.get(id(tensor))
        return outside if tf.is_symbolic_tensor(outside) else tensor

    if not is_gradient_of(backward, forward, source):
        warn_of_plain_loop("its gradient loop has a form that memsaver does not know")
        return None
    shapes = Shapes(functions.in_order(forward.op.graph.get_operations()))
    refill = Refill(forward, accumulators(forward, backward, source))
    return _pair(refill, backward, shapes, compiled=False)


def _rewrite_across_graphs(rewrite: twins.Rewrite) -> None:
    old, graph = rewrite.refill.loop.op, rewrite.backward.op.graph
    forward, saved = twins.forward(rewrite)
    with twins.in_place_of(old, rewrite.compiled):
        direct, saved = saved.steady, saved.relayed()
    relays = {id(a): b for (_, a), (_, b) in zip(direct, saved.steady, strict=True)}
    replace(graph, {rewrite.backward.op: twins.backward(rewrite, saved)})
    replace(old.graph, {old: forward})
    dropped = {accumulator.forward_slot for accumulator in rewrite.refill.accumulators}
    for tensor in list(graph.external_captures):
        if tf.is_symbolic_tensor(tensor) and tensor.op is old:
            new = None
            if tensor.value_index not in dropped:
                output = forward.outputs[tensor.value_index]
                with twins.in_place_of(old, rewrite.compiled):
                    new = tf.identity(relays.get(id(output), output))  # one for each capture
            placeholder = graph_edits.recapture(graph, tensor, new)
            edit.hide(graph, [placeholder.op] if new is None else [])


def warn_of_plain_loop(because: str) -> None:
    message = f"memsaver.scan keeps every step, because {because}."
    warnings.warn(message, NothingSavedWarning, stacklevel=3)
