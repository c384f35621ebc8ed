"""Estimates the time and the memory of one op, by the cost model or by profiling."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import tensorflow as tf

from memsaver.machine.costs import CONTRACTIONS, Cost, Kind, Target, Work, estimate
from memsaver.tf.analysis import kernels, nested, scratch
from memsaver.tf.analysis.profile import Profiler
from memsaver.tf.analysis.scratch import KernelCost
from memsaver.tf.analysis.shapes import SHAPE_ELEMENTS, Shapes
from memsaver.tf.graph import functions, rules, splice
from memsaver.tf.graph.functions import Function
from memsaver.tf.graph.state import state_of
from memsaver.tf.private import op_facts

# An op is profiled only if it moves more bytes than this. For a smaller one, the measurement would
# show Python's overhead and not the kernel's time.
_PROFILED_BYTES = 2**16
_RNN_RESERVE = 3  # the index of the reserve space among the outputs of cuDNN's recurrent ops


@dataclass(frozen=True)
class Price:
    kind: Kind
    cost: KernelCost
    output_bytes: tuple[int, ...]
    view_of: tuple[tf.Tensor | None, ...]  # for each output, the input whose buffer it shares


class Pricing:
    def __init__(self, target: Target, profile_on: str | None = None) -> None:
        self.target, self.is_profiled = target, bool(profile_on)
        self._profiler = Profiler(profile_on) if profile_on else None
        self._by_types: dict[Hashable, Price] = {}
        self._runs: dict[Shapes, KernelCost] = {}
        self._compiled = self if target.compiled else Pricing(replace(target, compiled=True))

    def of(self, op: tf.Operation, shapes: Shapes) -> Price:
        # Most ops of a step repeat a few small ones. Under XLA a price also depends on the readers.
        if self.target.compiled or self.is_profiled or not kernels.is_priced_by_types(op):
            return self._price(op, shapes)
        key = (op.type, *[(t.dtype, shapes.of(t)) for t in (*op.inputs, *op.outputs)])
        if (price := self._by_types.get(key)) is None:
            price = self._price(op, shapes)
            if not nested.is_opaque(op):  # the size of a list is not in its shape
                self._by_types[key] = price
        return price

    def _price(self, op: tf.Operation, shapes: Shapes) -> Price:
        if rules.is_chunked(op):
            cost = KernelCost(
                op.get_attr(rules.CHUNKED_SECONDS), op.get_attr(rules.CHUNKED_SCRATCH)
            )
            sizes = tuple(map(shapes.bytes, op.outputs))
            return Price(Kind.OTHER, cost, sizes, (None,) * len(sizes))
        if nested.is_opaque(op):
            return self._opaque(op, shapes)
        if op.type == "IdentityN" and not splice.has_custom_gradient(op):
            free = KernelCost(estimate(Work(Kind.COPY, 0, 0), self.target).seconds)
            return Price(Kind.COPY, free, (0,) * len(op.inputs), tuple(op.inputs))
        viewed = self._viewed_input(op, shapes)
        work = kernels.work_of(op, shapes) if viewed is None else Work(Kind.COPY, 0, 0)
        found = scratch.scratch_of(op, shapes, self.target) if viewed is None else scratch.Scratch()
        cost = _with_scratch(estimate(work, self.target), found)
        is_profiled = work.moved_bytes > _PROFILED_BYTES and not rules.reason_to_keep(op)
        if self._profiler and is_profiled and (seconds := self._profiler.seconds(op, shapes)):
            cost = replace(cost, seconds=seconds)
        sizes = tuple(self._device_bytes(tensor, shapes) for tensor in op.outputs)
        # A custom gradient's `IdentityN` also outputs its arguments, which nothing reads.
        if op.type == "IdentityN":
            sizes = tuple(n * bool(t.consumers()) for n, t in zip(sizes, op.outputs, strict=True))
        return Price(work.kind, cost, sizes, (viewed,) * len(sizes))

    def of_run(self, function: Function, inside: Shapes) -> KernelCost:
        """Return the cost of running a function once.

        Its scratch is the peak of all that it allocates, including its dense outputs.
        """
        if inside not in self._runs:
            prices = [self.of(op, inside) for op in function.ops]
            self._runs[inside] = nested.run_cost(function, inside, prices, self.target.compiled)
        return self._runs[inside]

    def _inside(self, op: tf.Operation) -> "Pricing":
        """Return the `Pricing` for the functions that an op calls.

        A call may be compiled by XLA when the step is not. Keras does that for each grouped
        convolution.
        """
        return self._compiled if op_facts.attribute(op, "_XlaMustCompile") else self

    def _opaque(self, op: tf.Operation, shapes: Shapes) -> Price:
        sizes, slots = nested.outputs(op, shapes, self.target.compiled)
        views = tuple(
            None if slot is None or self.target.compiled else op.inputs[slot] for slot in slots
        )
        called = functions.functions_of(op)
        runs = [self._inside(op).of_run(f, shapes.inside(op, f)) for f in called]
        cost = nested.call_cost(op, shapes, runs)
        seconds = cost.seconds + estimate(Work(Kind.COPY, 0, 0), self.target).seconds
        if plans := [plan for f in called if (plan := state_of(f.graph).plan)]:
            cost = KernelCost(seconds, max(plan.peak_bytes for plan in plans))
        kinds = (kernels.work_of(o, shapes.inside(op, f)).kind for f in called for o in f.ops)
        is_heavy = rules.is_repeatable_conditional(op) and not CONTRACTIONS.isdisjoint(kinds)
        kind = Kind.PRODUCT if is_heavy else Kind.OTHER
        return Price(kind, replace(cost, seconds=seconds), sizes, views)

    def _viewed_input(self, op: tf.Operation, shapes: Shapes) -> tf.Tensor | None:
        if self.target.compiled and op.inputs:
            if rules.reason_to_keep(op):
                # A view is recomputed after each barrier, which this op must not be.
                return None
            if kernels.is_spread(op):
                return op.inputs[-1 if op.type == "Fill" else 0]
            if (fused := kernels.fused_input(op, shapes)) is not None:
                return fused
        return kernels.viewed_input(op, shapes)

    def _device_bytes(self, tensor: tf.Tensor, shapes: Shapes) -> int:
        """Return the memory that a tensor takes on the device.

        GPU kernels keep shapes and other int32 arithmetic in host memory, and all strings too.
        """
        is_shape = tensor.dtype == tf.int32 and shapes.elements(tensor) <= SHAPE_ELEMENTS
        if self.target.is_gpu and (is_shape or tensor.dtype == tf.string):
            return 0
        if tensor.op.type in ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"):
            if tensor.value_index == _RNN_RESERVE:
                return scratch.reserve_bytes(tensor.op, shapes)
            if tensor.value_index > _RNN_RESERVE:  # the outputs after it are in host memory
                return 0
        return shapes.bytes(tensor)


def _with_scratch(cost: Cost, found: scratch.Scratch) -> KernelCost:
    if found.lean_bytes is None:
        return KernelCost(cost.seconds, cost.scratch_bytes + found.plain_bytes)
    lean = found.lean_bytes
    return KernelCost(cost.seconds, lean, found.plain_bytes - lean, unseen_scratch_bytes=lean)
