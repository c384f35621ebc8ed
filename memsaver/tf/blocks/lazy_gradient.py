"""Recomputes a checkpointed block whose backward pass is built where the planner cannot see it.

That happens with `tf.gradients` in a `tf.Graph`, and when a tape differentiates a `tf.function`,
loop body or branch from outside. Each op of the block gets a gradient function that calls the real
one on copies of the block's ops. The copies are made on demand, and a control edge delays them
until the gradient reaches the block.

XLA ignores control edges. There the block's inputs and the incoming gradient go through one
optimization barrier, and the copies read the inputs from it.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS
from memsaver.tf.graph import edit, rules, state, views
from memsaver.tf.passes import barriers
from memsaver.tf.private import op_facts, op_gradients, tracing, xla

_ZEROS = frozenset({"Const", "Fill", "ZerosLike"})  # the gradient of an unused output
_COMPILED: weakref.WeakSet[tf.Graph] = weakref.WeakSet()  # the graphs traced under XLA


def attach(graph: tf.Graph, ops: Iterable[tf.Operation]) -> None:
    """Give each pure op in `ops` a gradient function that recomputes the activations it reads.

    Ops that already have a custom gradient, or that have no gradient, are left alone.
    """
    if xla.is_compiled_by_xla():
        _COMPILED.add(graph)
    for op in ops:
        if rules.reason_for_type(op.type) or op_gradients.own_gradient(op):
            continue
        try:
            if op_gradients.registered_gradient(op.type):
                op_gradients.set_gradient(op, _gradient)
        except LookupError:
            pass  # `tf.gradients` will raise a clearer error


@dataclass
class _Replay:
    """One recomputation of a block. It starts once `gate`, the incoming gradient's op, has run."""

    gate: tf.Operation
    members: list[tf.Operation] = field(default_factory=list)
    copies: dict[tf.Operation, tf.Operation] = field(default_factory=dict)
    # Under XLA: the barrier's output for each input of the block, by the input's id.
    held_back: dict[int, tf.Tensor] | None = None


@dataclass
class _BackwardPass:
    """The recomputations that belong to one call of `tf.gradients`."""

    source: tf.Graph
    target: tf.Graph
    scope: str
    done: set[tf.Operation] = field(default_factory=set)
    # The keys are a block's nesting depth and an op in that block.
    replays: dict[tuple[int, tf.Operation], _Replay] = field(default_factory=dict)

    def blocks_of(self, op: tf.Operation) -> tuple[int, ...]:
        return state.state_of(self.source).blocks.get(op.name, ())

    def enter(self, op: tf.Operation, gate: tf.Operation) -> list[_Replay]:
        """Return the replays for the gradient of `op`: one for each enclosing block.

        Each output of a block starts its own replay, which takes over all the block's ops that the
        output depends on. With a single replay, the gradient of an auxiliary loss would start the
        recomputation far too early.
        """
        self.done.add(op)
        blocks = self.blocks_of(op)
        for depth, block in enumerate(blocks):
            if (depth, op) in self.replays:
                continue
            replay, pending = _Replay(gate), [op]
            while pending:
                member = pending.pop()
                inside = block in self.blocks_of(member)
                if inside and self.replays.get((depth, member)) is not replay:
                    self.replays[depth, member] = replay
                    replay.members.append(member)
                    pending += [tensor.op for tensor in member.inputs]
        return [self.replays[depth, op] for depth in range(len(blocks))]

    def behind_barriers(
        self, op: tf.Operation, replays: Sequence[_Replay], gradient: tf.Tensor
    ) -> tf.Tensor:
        """Return `gradient` after passing it through one barrier for each replay that it starts.

        The replay's large inputs go through the same barrier, so XLA cannot start the recomputation
        before the gradient is ready. A replay with no such inputs gets no barrier.
        """
        blocks = self.blocks_of(op)
        for depth, replay in enumerate(replays):
            if replay.held_back is not None:
                continue
            copied = {member: None for member in replay.members if self._may_copy(member)}
            read = (tensor for member in copied for tensor in member.inputs)
            inputs = {id(t): t for t in read if t.op not in copied and _may_pass_a_barrier(t)}
            replay.held_back = {}
            if inputs:
                found = [self._read(t, blocks[:depth], replays) for t in inputs.values()]
                gradient, *found = barriers.barrier([gradient, *found], gradient.op)
                replay.held_back = dict(zip(inputs, found, strict=True))
        return gradient

    def _read(
        self, tensor: tf.Tensor, blocks: tuple[int, ...], replays: Sequence[_Replay]
    ) -> tf.Tensor:
        found = self.recomputed(tensor, blocks, replays)
        return self._captured(tensor) if found is tensor else found

    def recomputed(
        self, tensor: tf.Tensor, blocks: tuple[int, ...], replays: Sequence[_Replay]
    ) -> tf.Tensor:
        """Return the tensor that the gradient of an op in `blocks` reads in place of `tensor`.

        That is a recomputed copy, made here if needed, or `tensor` itself if it is stored.
        """

        def home(op: tf.Operation, depth: int) -> int | None:
            # The copy belongs to the replay of the innermost block that holds both the op and its
            # reader. This returns that block's depth, or `None` if the op is not copied.
            shared = sum(block in blocks[: depth + 1] for block in self.blocks_of(op))
            return shared - 1 if shared and self._may_copy(op) else None

        top = home(tensor.op, len(blocks) - 1)
        if top is None:
            return tensor
        pending = [(tensor.op, top)]
        while pending:
            op, depth = pending[-1]
            replay = replays[depth]
            if op in replay.copies:
                pending.pop()
                continue
            homes = [(t, home(t.op, depth)) for t in op.inputs]
            missing = [
                (t.op, d) for t, d in homes if d is not None and t.op not in replays[d].copies
            ]
            if missing:
                pending += missing
                continue
            inputs = [
                self._captured(t) if d is None else replays[d].copies[t.op].outputs[t.value_index]
                for t, d in homes
            ]
            if held_back := replay.held_back:
                inputs = [held_back.get(id(t), x) for t, x in zip(op.inputs, inputs, strict=True)]
            # Without the edge the copy would run at once, or Grappler would merge it away.
            gate = [] if any(d == depth for _, d in homes) else [replay.gate]
            edit.refuse_feeds(op)
            replay.copies[op] = edit.copy_op(op, inputs, gate, graph=self.target)
        return replays[top].copies[tensor.op].outputs[tensor.value_index]

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor:
        if self.target is self.source:
            return tensor
        if tensor.op.type == "Const" and tensor.dtype.is_integer:  # shapes and axes stay static
            return edit.copy_op(tensor.op, [], graph=self.target).outputs[0]
        return self.target.capture(tensor)

    def _may_copy(self, op: tf.Operation) -> bool:
        if op.name in state.state_of(self.source).kept or rules.reason_to_keep(op):
            return False
        if op_gradients.own_gradient(op) not in (None, _gradient):
            return False  # a custom gradient closes over the original tensors
        if any(_aliases_a_reference_variable(tensor) for tensor in op.inputs):
            return False
        # A block's result stays stored: it is the next block's input, or a `Session` may feed it.
        block = self.blocks_of(op)[0]
        readers = (reader for tensor in op.outputs for reader in tensor.consumers())
        return all(block in self.blocks_of(reader) for reader in readers)


def _may_pass_a_barrier(tensor: tf.Tensor) -> bool:
    """Whether the tensor may go through a barrier: a large float or complex one, and no constant.

    XLA may need the values of small or integer tensors at compile time, as sizes.
    """
    count, dtype = tensor.shape.num_elements(), tensor.dtype
    is_large = count is None or count > SHAPE_ELEMENTS
    return is_large and (dtype.is_floating or dtype.is_complex) and tensor.op.type != "Const"


def _aliases_a_reference_variable(tensor: tf.Tensor) -> bool:
    """Whether the tensor shares the buffer of a TF1 reference variable.

    An optimizer updates that buffer in place, so a recomputation could read the new value.
    """
    dtype = views.buffer_of(tensor).dtype
    return dtype != dtype.base_dtype


class _Recomputed:
    """A proxy for an op that shows its gradient function the recomputed inputs and outputs."""

    def __init__(self, op: tf.Operation, backward: _BackwardPass, replays: list[_Replay]) -> None:
        self._op = op
        self._fetch = functools.partial(
            backward.recomputed, blocks=backward.blocks_of(op), replays=replays
        )

    @functools.cached_property
    def inputs(self) -> list[tf.Tensor]:
        return [self._fetch(tensor) for tensor in self._op.inputs]

    @functools.cached_property
    def outputs(self) -> list[tf.Tensor]:
        return [self._fetch(tensor) for tensor in self._op.outputs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


def _backward_pass(op: tf.Operation, target: tf.Graph) -> _BackwardPass:
    """Return the backward pass that is being built, or start a new one.

    Two passes must not share copies: a copy waits for a gradient of its own pass, so the later pass
    would run part of the earlier one.
    """
    # The name scope is the pass's own, followed by "<op name>_grad".
    scope = target.get_name_scope().rsplit("/", op.name.count("/") + 1)[0]
    latest = state.state_of(target).backward_pass
    if not latest or latest.source is not op.graph or latest.scope != scope or op in latest.done:
        latest = state.state_of(target).backward_pass = _BackwardPass(op.graph, target, scope)
    return latest


def _gradient(op: tf.Operation, *gradients: Any) -> Any:
    real = op_gradients.registered_gradient(op.type)
    assert real
    target, found = tf.compat.v1.get_default_graph(), state.state_of(op.graph)
    will_be_planned = target is op.graph and (
        found.is_differentiating or tracing.is_being_traced(target)
    )
    if will_be_planned or op.name not in found.blocks or op_facts.in_v1_control_flow(op):
        return real(op, *gradients)
    is_compiled = xla.is_compiled_by_xla() or op.graph in _COMPILED
    if is_compiled and target is op.graph:  # a barrier would lie outside the compiled cluster
        warnings.warn(
            "A checkpointed block saves no memory in a part of a tf.Graph that XLA compiles. "
            "Move the step into a tf.function with jit_compile=True.",
            NothingSavedWarning,
            stacklevel=1,
        )
        return real(op, *gradients)
    arrived = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
    gates = [g for g in arrived if tf.is_symbolic_tensor(g) and g.graph is target]
    if not gates or (op_gradients.in_control_flow_context(target) and not is_compiled):
        return real(op, *gradients)
    gate = next((gate for gate in gates if gate.op.type not in _ZEROS), gates[0])
    backward = _backward_pass(op, target)
    replays = backward.enter(op, gate.op)
    if is_compiled and (passed := backward.behind_barriers(op, replays, gate)) is not gate:
        device = devices.device_of(op.device, devices.default_device())
        barriers.warn_if_ignored(devices.target_of(device))
        gradients = tf.nest.map_structure(
            lambda g: passed if g is gate else g, gradients, expand_composites=True
        )
    return real(_Recomputed(op, backward, replays), *gradients)
