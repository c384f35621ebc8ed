"""Divides each differentiated conditional into parts that can be recomputed and parts that cannot.

A branch that reads a variable or draws a random number makes its whole conditional stateful, so
every activation that it saves for its gradient is kept. This pass divides the conditional into
*phases*: conditionals on the same predicate that run one after another. Even phases hold the side
effects, in their original order. Odd phases are pure, so the planner can recompute them like any
other op. The step does the same work before and after.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from memsaver.tf.analysis import kernels
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS
from memsaver.tf.graph import edit, functions, rules, splice
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.graph.functions import Function, source_of
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import state_of
from memsaver.tf.passes import calls
from memsaver.tf.private import graph_edits, libraries, op_facts, op_gradients
from memsaver.tf.private.op_facts import FuncGraph

_WORKLESS = frozenset(
    {"Const", "FakeParam", "Identity", "NoOp", "OptionalFromValue", "OptionalNone"}
)
_READ_ONLY = "_read_only_resource_inputs"


def part_conditionals(graph: FuncGraph, only_marked: bool = False) -> int:
    """Divide into phases each conditional whose gradient is also in the graph, where possible.

    Returns how many were divided. With `only_marked`, only those in `checkpointed` blocks are.
    """
    if rules.CONDITIONALS.isdisjoint(op.type for op in graph.get_operations()):
        return 0
    live = functions.in_order(functions.live_ops(graph, graph.outputs))
    forward: dict[tf.Operation, None] = {}
    for reader in live:
        if reader.type not in rules.CONDITIONALS or not makes_gradient(reader):
            continue
        for index, tensor in enumerate(reader.inputs):
            op = source_of(tensor).op
            is_wanted = not only_marked or op.name in state_of(graph).blocks
            if op.type in rules.CONDITIONALS and is_wanted and not makes_gradient(op):
                forward[op] = None
                if tensor.dtype == tf.variant and tensor.op is not op:
                    # Bypass the `Identity` that inlining a call leaves. It cannot be recomputed,
                    # and so would keep the optional alive.
                    graph_edits.replace_input(reader, index, source_of(tensor))
    return _part_all(graph, forward)


def _part_all(graph: FuncGraph, conditionals: Iterable[tf.Operation]) -> int:
    replacements = {}
    for op in conditionals:
        if rules.is_repeatable_conditional(op) or op_facts.in_v1_control_flow(op):
            continue
        if op.name not in state_of(graph).kept and (parts := _Conditional(op)).can_be_parted():
            replacements[op] = parts.build()
    replace(graph, replacements)
    return len(replacements)


def _opened(function: Function, outer: tf.Graph) -> Function:
    """Return the branch with its own calls inlined and its own conditionals divided into phases."""
    if not any(op.type in rules.CALLS | rules.CONDITIONALS for op in function.ops):
        return function
    graph = splice.copy_of(function, outer)
    with graph.as_default():
        calls.inline_calls(graph)
        _part_all(graph, [op for op in functions.whole(graph).ops if op.type in rules.CONDITIONALS])
    return functions.whole(graph)


@dataclass(frozen=True)
class _Piece:
    """The ops of one branch that run in one phase, and the other tensors that they read."""

    ops: list[tf.Operation]
    reads: list[tf.Tensor]  # inputs, and results of earlier phases


class _Branch:
    """Assigns each op of a branch to a phase.

    An op gets the earliest phase of its kind (odd if it is pure, even if not) that is no earlier
    than those of its producers.

    *Roaming* ops have no phase of their own, and are copied into each phase that needs them. They
    either do no work or compute sizes, which XLA cannot take from the result of a conditional.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self.phase = {tensor.op: 0 for tensor in function.inputs}
        self.roaming: set[tf.Operation] = set()
        self.effects: set[tf.Operation] = set()
        kept = state_of(function.graph).kept
        returned = {tensor.op for tensor in function.outputs}
        sizes = {t.op for t in function.inputs if t.dtype.is_integer and _is_small(t)}
        for op in function.ops:
            # `tf.function` makes each result wait for all side effects. Those edges are ignored
            # here, as `build` adds them outside the conditional.
            is_return = op in returned and op.type == "Identity"
            earlier = [op.inputs[0].op] if is_return else edit.producers(op)
            first = max((self.phase[before] for before in earlier), default=0)
            is_pure = functions.is_pure(op) and op.name not in kept
            from_sizes = all(tensor.op in sizes for tensor in op.inputs)
            if kernels.reads_only_shapes(op) or (
                is_pure and from_sizes and all(map(_is_small, op.outputs))
            ):
                sizes.add(op)
            if op in sizes or (op.type in _WORKLESS and op.name not in kept):
                self.roaming.add(op)
            else:
                first += first % 2 != is_pure
                if not is_pure:
                    self.effects.add(op)
            self.phase[op] = first

    def piece(self, phase: int, outputs: Iterable[tf.Tensor]) -> _Piece:
        """Return this branch's `_Piece` for a phase, which must also be able to return `outputs`.

        It has the phase's own ops, and the roaming ops that they or `outputs` need.
        """
        ops = {op for op in self.function.ops if self.phase[op] == phase and op not in self.roaming}
        pending = [*outputs, *(t for op in self.function.ops if op in ops for t in op.inputs)]
        reads = {}
        while pending:
            tensor = pending.pop()
            if tensor.op not in ops and tensor.op in self.roaming:
                ops.add(tensor.op)
                pending += tensor.op.inputs
            elif tensor.op not in ops:
                reads[id(tensor)] = tensor
        return _Piece([op for op in self.function.ops if op in ops], list(reads.values()))


def _is_small(tensor: tf.Tensor) -> bool:
    count = tensor.shape.num_elements()
    return count is not None and count <= SHAPE_ELEMENTS and tensor.dtype != tf.variant


@dataclass(frozen=True)
class _Carrier:
    """The tensor of the outer graph that holds a tensor of a branch."""

    outside: tf.Tensor
    in_optional: bool = False


class _Conditional:
    def __init__(self, op: tf.Operation) -> None:
        self.op, self.compiled = op, op_facts.expects_xla(op)  # XLA has no optionals
        self.branches = [_Branch(_opened(f, op.graph)) for f in functions.functions_of(op)]
        slot_phases = [
            max(branch.phase[branch.function.outputs[slot].op] for branch in self.branches)
            for slot in range(len(op.outputs))
        ]
        own = {b.phase[o] for b in self.branches for o in b.function.ops if o not in b.roaming}
        self.slots = {  # the outputs that each phase gives
            phase: [slot for slot, at in enumerate(slot_phases) if at == phase]
            for phase in sorted({*own, *slot_phases})
        }
        self.pieces = {
            phase: [b.piece(phase, [b.function.outputs[s] for s in slots]) for b in self.branches]
            for phase, slots in self.slots.items()
        }
        self.carriers = {
            id(inside): _Carrier(outside)
            for branch in self.branches
            for inside, outside in zip(branch.function.inputs, op.inputs[1:], strict=True)
        }
        self.handed_on = {  # the tensors that one phase passes to a later one
            id(tensor): tensor
            for pieces in self.pieces.values()
            for piece in pieces
            for tensor in piece.reads
            if id(tensor) not in self.carriers
        }

    def can_be_parted(self) -> bool:
        def can_cross(tensor: tf.Tensor) -> bool:
            is_dense = tensor.dtype != tf.variant and tensor.shape.is_fully_defined()
            return tensor.dtype != tf.resource and (is_dense or not self.compiled)

        ops = (op for branch in self.branches for op in branch.function.ops)
        return (
            any(phase % 2 for phase in self.slots)
            and all(map(can_cross, self.handed_on.values()))
            and not any(op.type in rules.V1_CONTROL_FLOW for op in ops)
            and "_gradient_op_type" not in self.op.node_def.attr
        )

    def build(self) -> Replacement:
        op, state = self.op, state_of(self.op.graph)
        first, made = op_facts.op_count(op.graph), {}
        latest_effects: list[tf.Operation] = []
        for phase in self.slots:
            made[phase] = self._build_phase(phase, [*op.control_inputs, *latest_effects])
            latest_effects = latest_effects if phase % 2 else [made[phase]]
        outputs = {}
        for phase, slots in self.slots.items():
            later = [new for at, new in made.items() if at > phase and new in latest_effects]
            for slot, tensor in zip(slots, made[phase].outputs, strict=False):
                is_result = any(c.type == "Identity" for c in op.outputs[slot].consumers())
                if later and is_result and tensor.dtype != tf.variant:
                    tensor = edit.gated_identity(tensor, later, origin=op, name="after_effects")
                outputs[slot] = tensor
        for index, new in enumerate(op_facts.ops_since(op.graph, first)):
            state.position[new.name] = (*functions.position_of(op), index)
            if op.name in state.blocks:
                state.blocks[new.name] = state.blocks[op.name]
        effects = [new for phase, new in made.items() if phase % 2 == 0]
        return Replacement([outputs[slot] for slot in sorted(outputs)], [*made.values()], effects)

    def _build_phase(self, phase: int, after: Sequence[tf.Operation]) -> tf.Operation:
        pieces, slots = self.pieces[phase], self.slots[phase]
        carriers = (self.carriers[id(tensor)] for piece in pieces for tensor in piece.reads)
        inputs = list({id(c.outside): c.outside for c in carriers}.values())
        results = {
            id(tensor): tensor
            for piece in pieces
            for op in piece.ops
            for tensor in op.outputs
            if id(tensor) in self.handed_on
        }
        places = {}  # for each result, its output index and whether it is in an optional
        # Many results are outputs already, because the gradient needs them. Reuse those outputs.
        for place, slot in enumerate(slots):
            for branch in self.branches:
                source = _through_identities(branch.function.outputs[slot])
                if is_wrapped := source.op.type == "OptionalFromValue":
                    source = _through_identities(source.op.inputs[0])
                if results.pop(id(source), None) is not None:
                    places[id(source)] = place, is_wrapped
        extra = list(results.values())
        for place, tensor in enumerate(extra, len(slots)):
            places[id(tensor)] = place, not self.compiled

        graphs = [
            self._build_branch(branch, piece, inputs, slots, extra)
            for branch, piece in zip(self.branches, pieces, strict=True)
        ]
        likes = [*(self.op.outputs[slot] for slot in slots), *graphs[0].outputs[len(slots) :]]
        new = _conditional_like(self.op, inputs, graphs, likes, after, is_pure=phase % 2 == 1)
        for key, (place, is_wrapped) in places.items():
            self.carriers[key] = _Carrier(new.outputs[place], is_wrapped)
        return new

    def _build_branch(
        self,
        branch: _Branch,
        piece: _Piece,
        inputs: list[tf.Tensor],
        slots: list[int],
        extra: list[tf.Tensor],
    ) -> FuncGraph:
        with self.op.graph.as_default():
            graph = FuncGraph(libraries.unique_function_name(branch.function.graph.name))
        copies = splice.Splice(graph, splice.COPY_SCOPE, is_partial=True)
        with graph.as_default():
            given = {id(t): tf.compat.v1.placeholder(t.dtype, t.shape) for t in inputs}
            graph.inputs = list(given.values())
            for outside, inside in zip(inputs, graph.inputs, strict=True):
                graph_edits.copy_handle_data(outside, inside)
            for tensor in piece.reads:
                carrier = self.carriers[id(tensor)]
                value = given[id(carrier.outside)]
                if carrier.in_optional:
                    (value,) = tf.raw_ops.OptionalGetValue(
                        optional=value, output_types=[tensor.dtype], output_shapes=[tensor.shape]
                    )
                    graph_edits.copy_handle_data(tensor, value)
                value.set_shape(tensor.shape)
                copies[tensor] = value
            effects: list[tf.Operation] = []
            for op in piece.ops:
                # Chain the side effects, as the ops that ordered them may be in another phase.
                copy = copies.copy(op, effects[-1:] if op in branch.effects else ())
                effects += [copy] if op in branch.effects else []
            graph.control_outputs = effects
            graph.outputs = [copies[branch.function.outputs[slot]] for slot in slots]
            graph.outputs += [self._handed_on(tensor, copies) for tensor in extra]
        edit.tag(graph.get_operations(), self.op)
        return graph

    def _handed_on(self, tensor: tf.Tensor, copies: splice.Splice) -> tf.Tensor:
        """Return the output by which a branch passes a tensor to a later phase.

        A branch that does not compute the tensor outputs a filler, which nothing reads.
        """
        if self.compiled:
            return copies[tensor] if tensor in copies else tf.zeros(tensor.shape, tensor.dtype)
        if tensor in copies:
            return tf.raw_ops.OptionalFromValue(components=[copies[tensor]])
        return tf.raw_ops.OptionalNone()


def _through_identities(tensor: tf.Tensor) -> tf.Tensor:
    """Follow a tensor back through `Identity` ops.

    Unlike `source_of`, this stops at the `IdentityN` of a custom gradient.
    """
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _conditional_like(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    branches: Sequence[FuncGraph],
    outputs_like: Sequence[tf.Tensor],
    after: Sequence[tf.Operation],
    is_pure: bool,
) -> tf.Operation:
    """Build a conditional with the predicate, device and attributes of `op`, but new branches."""
    node_def, value = op.node_def, tf.compat.v1.AttrValue
    attrs, names = node_def.attr, [libraries.register(branch) for branch in branches]
    node_def.op = "Stateless" * is_pure + op.type.removeprefix("Stateless")
    with op.graph.name_scope(None):
        node_def.name = op.graph.unique_name(f"{op.name}/memsaver_phase")
    if op.type.endswith("If"):
        attrs["then_branch"].func.name, attrs["else_branch"].func.name = names
    else:
        attrs["branches"].CopyFrom(value(list={"func": [{"name": name} for name in names]}))
    for name, tensors in (("Tin", inputs), ("Tout", outputs_like)):
        attrs[name].CopyFrom(edit.types_attr(tensors))
    shapes = [tensor.shape.as_proto() for tensor in outputs_like]
    attrs["output_shapes"].CopyFrom(value(list={"shape": shapes}))
    inputs = [op.inputs[0], *inputs]
    read_only = {id(op.inputs[index]) for index in attrs[_READ_ONLY].list.i}
    indices = [index for index, tensor in enumerate(inputs) if id(tensor) in read_only]
    attrs[_READ_ONLY].CopyFrom(value(list={"i": indices}))
    attrs[edit.ORIGIN].s = edit.origin_of(op).encode()
    attrs[rules.REPEATABLE].b = is_pure
    attrs.pop("_output_shapes", None)
    del node_def.input[:]
    new = graph_edits.create_op(op.graph, node_def, inputs, after, stack_of=op)
    for tensor, like in zip(new.outputs, outputs_like, strict=True):
        graph_edits.copy_handle_data(like, tensor)
    op_gradients.set_gradient(new, splice.control_flow_gradient)
    return new
