"""Converts TensorFlow's forward and backward graph into one core graph for each device."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import tensorflow as tf

from memsaver.core.graph import Borrowed, Fused, Graph, Node, Reason, Value
from memsaver.machine import batch
from memsaver.machine.arrays import ArrayType, Given, Weight
from memsaver.machine.costs import CONTRACTIONS, Target
from memsaver.machine.runtime import Runtime
from memsaver.machine.step import LANDMARK_ELEMENTS, Step
from memsaver.tf.analysis import fusions, input_sizes, kernels, nested, places, variables
from memsaver.tf.analysis.devices import device_of, is_present, may_move_to_gpu, target_of
from memsaver.tf.analysis.pricing import Pricing
from memsaver.tf.analysis.scratch import KernelCost
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.joint import Joint, data_producers
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts
from memsaver.tf.runtime.executor import Executor
from memsaver.tf.runtime.waits import Unorderable
from memsaver.xla.runtime import Xla

_READS = frozenset({"ReadVariableOp", "_ReadVariablesOp"})  # share the variable's buffer
_SUBSTITUTES = {
    Reason.STATEFUL: "Draw random numbers with Keras' layers or tf.random.stateless_*",
    Reason.RESULT: "Apply the gradients inside the step",
}


@dataclass(frozen=True)
class Extracted:
    """One device's `Step`, with the TensorFlow ops and tensors that it was built from.

    Node `i` of the step is `ops[i]`, and value `v` is `tensors[v]`.
    """

    step: Step
    ops: list[tf.Operation]
    tensors: list[tf.Tensor]
    shapes: Shapes
    target: Target
    chains: fusions.Chains
    pricing: Pricing
    lean: frozenset[int]  # nodes that switch to kernels with less scratch under a schedule
    copies: variables.Copies
    unorderable: Unorderable


def extract(
    joint: Joint,
    shapes: Shapes,
    *,
    default_device: str,
    compiled: bool = False,
    as_one_device: bool = False,
    profile: bool = False,
    chosen: Collection[tf.Operation] = (),
) -> list[Extracted]:
    """Return an `Extracted` step for each device that the ops run on, sorted by device name.

    With `compiled` or `as_one_device`, all ops count as running on `default_device`. The `chosen`
    ops are never recomputed.
    """
    home = {
        op: device_of("" if compiled or as_one_device else op.device, default_device)
        for op in joint.ops
    }
    after = {op: list(earlier) for op, earlier in joint.after.items()}
    results = list(joint.results)
    if len(devices := sorted(set(home.values())) or [default_device]) > 1:
        results += _order_exchanges(joint, home, after)
    found = []
    for device in devices:
        ops = [op for op in joint.ops if home[op] == device]
        fixed_count = sum(home[op] == device for op in joint.ops[: joint.fixed_count])
        own = replace(joint, ops=ops, after=after, results=results, fixed_count=fixed_count)
        pricing = Pricing(target_of(device, compiled), device if profile else None)
        found.append(_Extractor(own, shapes, pricing, chosen).run(device))
    return found


def _order_exchanges(
    joint: Joint, home: dict[tf.Operation, str], after: dict[tf.Operation, list[tf.Operation]]
) -> list[tf.Tensor]:
    """Fix the order of the ops at which devices meet, and return the tensors sent between devices.

    The order is added to `after`. Each device is planned alone, so without a shared order two
    devices could deadlock, each waiting for the other.
    """
    meeting, crossing = set(), []
    for op in joint.ops:
        crossing += [tensor for tensor in op.inputs if home[tensor.op] != home[op]]
        for before in (*data_producers(op), *after[op]):
            if home[before] != home[op] and (before.inputs or after[before]):
                meeting |= {before, op}
    latest: dict[str, tf.Operation] = {}
    for op in joint.ops:
        if op in meeting:
            after[op] += [latest[home[op]]] if home[op] in latest else []
            latest[home[op]] = op
    return crossing


class _Extractor:
    def __init__(
        self, joint: Joint, shapes: Shapes, pricing: Pricing, chosen: Collection[tf.Operation]
    ) -> None:
        self.joint, self.shapes, self.pricing, self.chosen = joint, shapes, pricing, chosen
        self.target = pricing.target
        self.chains = fusions.Chains() if self.target.compiled else fusions.find_chains(joint)
        by_xla = self.target.compiled or self.target.clustered
        self.copies = variables.Copies() if by_xla else variables.find_copies(joint)
        self.tensors = [tensor for op in joint.ops for tensor in op.outputs]
        self.value_of = {id(tensor): value for value, tensor in enumerate(self.tensors)}
        self.node_of = {op: node for node, op in enumerate(joint.ops)}
        self.returned = {tensor.op for tensor in joint.results}
        self.values: list[Value] = []
        self.buffers: list[int] = []
        self.landmarks: dict[int, str] = {}
        self.maybe_dead: set[tf.Operation] = set()
        self.lean: set[int] = set()
        self.cannot_wait: set[int] = set()
        self.cannot_be_awaited: set[int] = set()
        self.plain_extra_bytes: dict[int, int] = {}  # see `Executor` for this and the next
        self.unseen_bytes: dict[int, int] = {}
        self.resident_bytes = 0
        # Blocks are renumbered from 0, so that a second trace of the step gives an equal graph.
        self.block_numbers: dict[int, int] = defaultdict(itertools.count().__next__)

    def run(self, device: str) -> Extracted:
        ops = self.joint.ops
        nodes = tuple(self._node(index, op) for index, op in enumerate(ops))
        results = {self.value_of[id(t)] for t in self.joint.results if id(t) in self.value_of}
        graph = Graph(
            nodes,
            tuple(self.values),
            tuple(sorted(results)),
            self.joint.fixed_count,
            tuple(map(self._borrowed, self.copies.versions)),
        )
        step = Step(
            graph,
            names=[op.name for op in ops],
            landmarks=self.landmarks,
            locate=places.Places(ops).locate,
            kinds=[op.type for op in ops],
            per_example=functools.partial(self._per_example, graph),
            type_of=lambda value: self._type_of(self.tensors[value]),
            given=functools.cache(self._given),
            device=device,
            is_device_here=is_present(device),
            resident_bytes=self.resident_bytes,
            runtime=self._runtime(graph),
            substitutes=_SUBSTITUTES,
        )
        lean = frozenset(self.lean)
        return Extracted(
            step,
            ops,
            self.tensors,
            self.shapes,
            self.target,
            self.chains,
            self.pricing,
            lean,
            self.copies,
            Unorderable(frozenset(self.cannot_wait), frozenset(self.cannot_be_awaited)),
        )

    def _runtime(self, graph: Graph) -> Runtime:
        if self.target.compiled or self.target.clustered:
            pairs = zip(self.values, self.tensors, strict=True)
            return Xla(max((v.bytes for v, t in pairs if t.dtype != tf.variant), default=0))
        ops = dict(enumerate(self.joint.ops))
        chunked = {
            n: op.get_attr(rules.CHUNKED_LARGEST) for n, op in ops.items() if rules.is_chunked(op)
        }
        versions = zip(graph.borrowed, self.copies.versions, strict=True)
        return Executor(
            composite={n for n, op in ops.items() if nested.is_opaque(op)} - chunked.keys(),
            chunked=chunked,
            wasted_in_loops={n: ops[n].get_attr(rules.CHUNKED_WASTE) for n in chunked},
            plain_extra_bytes=self.plain_extra_bytes,
            unseen_bytes=self.unseen_bytes,
            copied_when_plain=[borrowed for borrowed, version in versions if version.is_sparse],
        )

    def _type_of(self, tensor: tf.Tensor) -> ArrayType | None:
        if tensor.dtype in (tf.resource, tf.variant):
            return None
        return ArrayType(tuple(map(int, self.shapes.of(tensor))), tensor.dtype.base_dtype.name)

    def _given(self) -> Given:
        data = map(self._type_of, filter(input_sizes.is_data, self.tensors))
        graph = self.joint.ops[0].graph if self.joint.ops else None
        weights = (
            Weight(each.name.removesuffix(":0"), ArrayType(tuple(each.shape), each.dtype.name))
            for each in getattr(graph, "trainable_variables", ())
            if each.shape.is_fully_defined()
        )
        return Given(tuple(filter(None, data)), tuple(weights))

    def _per_example(self, graph: Graph) -> frozenset[int]:
        """Return the values whose size probably grows with the batch.

        The batch size is taken to be the first axis of the first input that is not a scalar.
        """
        shapes = list(map(self.shapes.of, self.tensors))
        data = [value for value, tensor in enumerate(self.tensors) if input_sizes.is_data(tensor)]
        size = next((shapes[value][0] for value in data if shapes[value]), 0)
        weights = {self.shapes.of(t) for t in self.tensors if t.op.type == "ReadVariableOp"}
        return batch.per_example(graph, shapes, data, size, weights)

    def _borrowed(self, version: variables.Version) -> Borrowed:
        values = tuple(self.value_of[id(read.outputs[0])] for read in version.reads)
        write = None if version.ended_by is None else self.node_of[version.ended_by]
        return Borrowed(values, version.bytes, write)

    def _node(self, index: int, op: tf.Operation) -> Node:
        value_of, shapes, state = self.value_of, self.shapes, state_of(op.graph)
        read = [t for t in op.inputs if value_of.get(id(t), len(self.tensors)) < len(self.values)]
        earlier = self.joint.after[op]
        if kernels.reads_only_shapes(op) and not op.control_inputs:
            # The executor runs a shape op as soon as its input exists, so it keeps no tensor alive.
            read, earlier = [], [*earlier, *(tensor.op for tensor in op.inputs)]
        inputs = tuple(value_of[id(tensor)] for tensor in read)
        reason = self._reason(op, inputs)

        price = self.pricing.of(op, shapes)
        cost = price.cost
        if cost.plain_extra_scratch_bytes:
            if index < self.joint.fixed_count or may_move_to_gpu(op):  # a GPU has no lean kernels
                cost = KernelCost(cost.seconds, cost.scratch_bytes + cost.plain_extra_scratch_bytes)
            else:
                self.lean.add(index)
        copied_bytes = self.copies.always.get(op, 0)
        is_view = bool(op.outputs) and all(viewed is not None for viewed in price.view_of)
        for tensor, size, viewed in zip(op.outputs, price.output_bytes, price.view_of, strict=True):
            if viewed is not None:
                self._add(Value(0, value_of.get(id(viewed))))
            elif op.type in _READS and copied_bytes:
                self._add(Value(size))
            elif (
                reason is Reason.INPUT
                or op.type in _READS
                or tensor.dtype != tensor.dtype.base_dtype
            ):
                self.resident_bytes += self._resident_bytes(tensor)
                self._add(Value(0))
            else:
                self._add(Value(size))
        tensors = (*read, *op.outputs)
        is_trivial = is_view or reason is Reason.INPUT or op.type in _READS
        is_trivial |= op.name.startswith(edit.OBSERVING_SCOPE)
        if not is_trivial and any(shapes.elements(t) > LANDMARK_ELEMENTS for t in tensors):
            outputs = [(tensor.dtype.name, shapes.of(tensor)) for tensor in op.outputs]
            self.landmarks[index] = f"{op.type}{outputs}"

        is_regrouped = op not in self.joint.backward and fusions.is_regrouped(op)
        is_orderable = not (self._may_be_dead(op) or is_regrouped)
        is_inner_term = is_regrouped and not self.target.compiled and fusions.is_inner_term(op)
        if not is_orderable or op in self.chains.followers or fusions.is_merged_bias(op):
            self.cannot_wait.add(index)
        if not is_orderable or op in self.chains.inner:
            self.cannot_be_awaited.add(index)
        # Grappler merges two runs on the same inputs, unless one has a control input.
        fused = Fused.FROM_A_NEW_INPUT if index in self.cannot_wait else Fused.FROM_ANY_INPUTS
        if extra_bytes := cost.plain_extra_scratch_bytes + self.copies.when_plain.get(op, 0):
            self.plain_extra_bytes[index] = extra_bytes
        if cost.unseen_scratch_bytes:
            self.unseen_bytes[index] = cost.unseen_scratch_bytes
        return Node(
            inputs=inputs,
            outputs=tuple(value_of[id(tensor)] for tensor in op.outputs),
            seconds=cost.seconds,
            after=tuple(
                sorted({self.node_of[o] for o in earlier if self.node_of.get(o, index) < index})
            ),
            scratch_bytes=cost.scratch_bytes + (0 if op.type in _READS else copied_bytes),
            overwrites=() if is_view else self._overwrites(op, inputs),
            kept_because=reason,
            backward=op in self.joint.backward,
            blocks=tuple(self.block_numbers[b] for b in state.blocks.get(op.name, ())),
            expensive=price.kind in CONTRACTIONS,
            fused=fused if is_inner_term or op in self.chains.inner else None,
        )

    def _add(self, value: Value) -> None:
        self.buffers.append(
            len(self.values) if value.view_of is None else self.buffers[value.view_of]
        )
        self.values.append(value)

    def _reason(self, op: tf.Operation, inputs: tuple[int, ...]) -> Reason | None:
        if op in self.chosen or op.name in state_of(op.graph).kept:
            return rules.reason_for_type(op.type) or Reason.REQUESTED
        reason = rules.reason_to_keep(op, "GPU:0" if self.target.is_gpu else "CPU:0")
        if reason and not rules.is_repeatable_conditional(op):
            return reason
        for value in inputs:
            dtype = self.tensors[self.buffers[value]].dtype
            if dtype != dtype.base_dtype:  # a view of a reference variable, written in place
                return Reason.RESOURCE
        if self._may_be_dead(op):
            return Reason.CONDITIONAL
        return Reason.RESULT if op in self.returned else None

    def _may_be_dead(self, op: tf.Operation) -> bool:
        """Return whether the op is in v1 control flow, where an untaken `Switch` branch skips it.

        TensorFlow calls such an op dead, and also skips any op with a control edge from it.
        """
        follows = self.maybe_dead and any(
            before in self.maybe_dead and not before.type.endswith(("Merge", "Exit"))
            for before in (*data_producers(op), *op.control_inputs)
        )
        if follows or op.type in rules.V1_CONTROL_FLOW or op_facts.in_v1_control_flow(op):
            self.maybe_dead.add(op)
        return op in self.maybe_dead

    def _overwrites(self, op: tf.Operation, inputs: tuple[int, ...]) -> tuple[int, ...]:
        buffers = [self.buffers[value] for value in inputs]
        found = []
        for tensor in kernels.overwritable_inputs(op, self.shapes):
            if (value := self.value_of.get(id(tensor))) in inputs:
                buffer = self.buffers[value]
                is_whole = self.values[buffer].bytes == self.shapes.bytes(tensor)
                if is_whole and buffers.count(buffer) == 1:
                    found.append(value)
        return tuple(found)

    def _resident_bytes(self, tensor: tf.Tensor) -> int:
        if tensor.op.inputs:
            return 0
        return (
            op_facts.variable_bytes(tensor)
            if tensor.dtype == tf.resource
            else self.shapes.bytes(tensor)
        )
