"""Builds each loop over chunks as one op: a call that allocates the results and runs a `While`.

The step's schedule can therefore delay the whole loop at once. The call's attributes record its
time and its memory.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from memsaver.machine.costs import Cost
from memsaver.machine.cuts import Cut
from memsaver.machine.labels import Combine
from memsaver.planning import DeviceSchedule
from memsaver.planning.loop_bodies import cost_of_loop, plan_body
from memsaver.search.chunk_loop import Loop, Lowering
from memsaver.search.key_ranges import with_checks_first
from memsaver.search.mask_costs import worth_checking
from memsaver.search.skipping import Skipping
from memsaver.search.split import Chunking
from memsaver.tf.analysis.extract import Extracted, extract
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit, rules
from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.graph.state import state_of
from memsaver.tf.passes import barriers
from memsaver.tf.passes.rewrite import rewrite
from memsaver.tf.private import graph_edits, libraries, op_facts, op_gradients
from memsaver.tf.private.op_facts import FuncGraph
from memsaver.tf.splitting import convolutions, formulas, stores
from memsaver.tf.splitting.analysis import SplitAnalysis
from memsaver.tf.splitting.chunks import neutral, sum_dtype
from memsaver.tf.splitting.einsums import Order, arrangements
from memsaver.tf.splitting.formulas import Size
from memsaver.tf.splitting.gradient import WholeGradient
from memsaver.tf.splitting.masks import Checks, VisibleKeys, extremes_of
from memsaver.tf.splitting.size_tensors import SizeTensors
from memsaver.tf.splitting.sizes import Dims, is_known
from memsaver.tf.splitting.tiles import emitter_of, spans_of

AttrValue = tf.compat.v1.AttrValue


class LoopBuilder:
    """Builds one loop over chunks, and the function call that wraps it.

    The body's arguments are the chunk's start, the loop's end, the chunk's size, the results so
    far, and then the tensors that the body reads. If the loop has windows, `Chunk.like` follows.
    """

    def __init__(
        self,
        loop: Loop,
        chunking: Chunking,
        analysis: SplitAnalysis,
        extracted: Extracted,
        origin: tf.Operation,
    ) -> None:
        self.loop, self.chunking, self.analysis = loop, chunking, analysis
        self.extracted, self.origin = extracted, origin
        self.compiled = extracted.target.compiled
        self.shapes, self.planned = analysis.dims, analysis.sizes.planned
        self.size = min(chunking.chunk, self.planned(loop.extent))
        self.spans = spans = spans_of(loop, analysis, self.size)
        self.chunk = 1 if loop.tile_axes else self.size  # how far the counter moves
        divides = self.chunk == 1 or (is_known(spans.extent) and spans.extent % self.chunk == 0)
        self.is_even = divides and spans.chunk == self.chunk and not loop.windows
        self.einsums = {} if loop.tile_axes else arrangements(loop, extracted, self.chunk)
        self.turned = {
            loop.splittable.graph.nodes[index].outputs[0]: arranged.result
            for index, arranged in self.einsums.items()
            if arranged.result
        }
        # The body's argument for each whole value that it reads.
        self.values: dict[tuple[int, Order], tf.Tensor] = {}
        self.unknowns: dict[int, tf.Tensor] = {}
        self.checks = Checks()  # for hidden keys
        # Whether the body's last argument picks a store (see `stores.py`).
        self.is_convertible = False
        self.wrapper = _function_in(origin.graph, "split")
        self.body = _function_in(self.wrapper, "split_body")

    def build(self, outer_sizes: SizeTensors) -> tf.Operation:
        """Build the loop, and return the call op. Its outputs are those of the loop."""
        with self.body.as_default(), tf.device(self.origin.device):
            updated = self._fill_body()
            planned = self._plan_body(updated)
            self._make_convertible(updated)
            if self.compiled and not self.extracted.target.is_gpu:
                convolutions.use_fast_gradients(self.body)
        values = list(dict.fromkeys([*(value for value, _ in self.values), *self.checks.extremes]))
        with self.wrapper.as_default(), tf.device(self.origin.device):
            gradient = self._fill_wrapper(values)
        tensors = self.extracted.tensors
        inputs = [
            *(tensors[value] for value in values),
            *(outer_sizes[p] for p in gradient.unknowns),
        ]
        cost = cost_of_loop(self.loop, self.size, planned)
        attrs = {
            "f": AttrValue(func={"name": libraries.register(self.wrapper)}),
            "Tin": edit.types_attr(inputs),
            "Tout": edit.types_attr(self.wrapper.outputs),
            rules.CHUNKED_SCRATCH: AttrValue(i=self._scratch_bytes(planned, cost)),
            rules.CHUNKED_LARGEST: AttrValue(i=max(v.bytes for v in planned.step.graph.values)),
            rules.CHUNKED_WASTE: AttrValue(i=planned.peak_bytes - planned.timeline.peak_bytes),
            rules.CHUNKED_SECONDS: AttrValue(f=cost.seconds),
        }
        name = f"{self.origin.name}/in_chunks"
        call = edit.make_op("PartitionedCall", inputs, attrs, origin=self.origin, name=name)
        for value, output in zip(self.loop.outputs, call.outputs, strict=True):
            output.set_shape(tensors[value].shape)
        op_gradients.set_gradient(call, gradient)
        return call

    def _scratch_bytes(self, body: DeviceSchedule, cost: Cost) -> int:
        """Return the loop's scratch, with the transposed and the widened tensors that it adds."""
        size = self.loop.splittable.whole_bytes
        transposed_before = sum(size(value) for value, order in self.values if order)
        transposed_after = sum(map(size, self.turned)) - body.timeline.peak_bytes
        dtypes = {
            value: self.extracted.tensors[value].dtype
            for value in (*self.loop.inputs, *self.loop.outputs)
        }
        widened = sum(2 * size(v) for v, dtype in dtypes.items() if _stored_dtype(dtype) != dtype)
        return cost.scratch_bytes + max(transposed_before, transposed_after) + widened

    def _result(self, value: int) -> tuple[Dims, tf.DType]:
        """Return the shape and the dtype of the buffer in which the loop collects an output."""
        made, dtype = self.loop.made_as(value), self.extracted.tensors[value].dtype
        if isinstance(made, Cut):
            return self.spans.folded(self.shapes[value], made), _stored_dtype(dtype)
        dims = _in_order(self.shapes[value], self.turned.get(value, ()))
        return dims, sum_dtype(dtype) if made is Combine.SUM else dtype

    def _fill_body(self) -> list[tf.Tensor]:
        """Build the ops of the loop body, and return the updated results."""
        body, loop, nodes = self.body, self.loop, self.analysis.splittable.graph.nodes
        start, end, size = counters = [_argument(tf.int32, ()) for _ in range(3)]
        results = {
            value: _argument(dtype, [size if is_known(size) else None for size in dims])
            for value, (dims, dtype) in ((value, self._result(value)) for value in loop.outputs)
        }

        def capture(value: int, order: Order) -> tf.Tensor:
            if (value, order) not in self.values:
                tensor = self.extracted.tensors[value]
                shape = _in_order(tensor.shape, order) if tensor.shape.rank else tensor.shape
                self.values[value, order] = _argument(_stored_dtype(tensor.dtype), shape)
            return tf.cast(self.values[value, order], self.extracted.tensors[value].dtype)

        sizes = SizeTensors(self.analysis.sizes, _arguments_into(self.unknowns), derives=False)
        own_size = self.chunk if self.is_even else size
        self.like = _argument(tf.int32, ()) if self.compiled and loop.windows else start
        chunk = emitter_of(loop)(
            loop,
            self.analysis,
            self.extracted,
            self.spans,
            sizes,
            capture,
            start,
            own_size,
            self.chunk,
            self.like,
            self.einsums,
        )
        attentions = worth_checking(loop, self.chunk)
        find_range = functools.partial(VisibleKeys, chunk, self.checks)
        lowering = Lowering(Skipping(chunk, attentions, chunk.whole, find_range), dict(results))
        for instruction in with_checks_first(loop, attentions).instructions:
            first = op_facts.op_count(body)
            lowering.emit(instruction)
            if nodes[instruction.node].backward:
                state_of(body).backward.update(op.name for op in op_facts.ops_since(body, first))
        updated = lowering.totals
        read = [*self.values.values(), *self.unknowns.values(), *self.checks.extremes.values()]
        read += [] if self.like is start else [self.like]
        body.inputs = [*counters, *results.values(), *read]
        # Each result is returned through an `Identity`, which can be delayed like any other op.
        returned = [tf.identity(updated[value]) for value in results]
        body.outputs = [start + size, end, size, *returned, *read]
        return list(updated.values())

    def _make_convertible(self, updated: list[tf.Tensor]) -> None:
        """Give each in-place store a fallback for TensorFlow Lite (see `stores.py`).

        Call this after the body is planned, so that the plan sees each store as the one op that
        runs.
        """
        if in_place := [tensor.op for tensor in updated if tensor.op.type == stores.IN_PLACE]:
            self.is_convertible, in_tensorflow = True, _argument(tf.bool, ())
            self.body.inputs.append(in_tensorflow)
            self.body.outputs.append(in_tensorflow)
            stores.make_convertible(in_place, in_tensorflow)

    def _plan_body(self, updated: list[tf.Tensor]) -> DeviceSchedule:
        body, original = self.body, self.extracted
        given = {
            new.op: _in_order(self.analysis.planned_shapes[value], order)
            for (value, order), new in self.values.items()
        }
        for value, result in zip(self.loop.outputs, body.inputs[3:], strict=False):
            given[result.op] = tuple(map(self.planned, self._result(value)[0]))
        values = {new.op: np.int32(self.planned(prime)) for prime, new in self.unknowns.items()}
        values[body.inputs[2].op] = np.int32(self.planned(self.spans.chunk))
        values |= self.checks.planned_values
        if self.loop.windows:
            values[self.like.op] = np.int32(self._fullest_start())
        joint = finished_joint(body)
        (extracted,) = extract(
            joint,
            Shapes(joint.ops, given, values),  # type: ignore[arg-type]
            default_device=original.step.device,
            compiled=self.compiled,
            as_one_device=True,
            profile=original.pricing.is_profiled,
        )
        in_place = {id(tensor) for tensor in updated}
        totals = {value for value, tensor in enumerate(extracted.tensors) if id(tensor) in in_place}
        planned = plan_body(extracted.step, self.chunking, totals)
        rewrite(replace(extracted, step=planned.step), planned)
        return planned

    def _fullest_start(self) -> int:
        """Return the start of a chunk that is in the most windows, to plan the body for."""
        starts = [sum(map(self.planned, window.terms)) for window in self.loop.windows]
        ends = [
            at + self.planned(w.length) for at, w in zip(starts, self.loop.windows, strict=True)
        ]

        def covered(start: int) -> int:
            pairs = zip(starts, ends, strict=True)
            return sum(max(min(end, start + self.chunk) - max(at, start), 0) for at, end in pairs)

        return max(starts, key=covered)

    def _fill_wrapper(self, taken: list[int]) -> WholeGradient:
        """Build the function around the loop, and return its gradient.

        The function takes the values in `taken`, and then the sizes in the gradient's `unknowns`.
        """
        wrapper, loop = self.wrapper, self.loop
        tensors = self.extracted.tensors
        values = {value: _argument(tensors[value].dtype, tensors[value].shape) for value in taken}
        unknowns: dict[int, tf.Tensor] = {}
        sizes = SizeTensors(self.analysis.sizes, _arguments_into(unknowns))
        # Allocate the results only once the loop's inputs are ready. Nothing else would delay them.
        gate = [] if self.compiled else [tf.group([tf.identity(t) for t in values.values()])]
        with tf.control_dependencies(gate):
            results = self._empty_results(list(values.values()), sizes)
            read = [
                tf.transpose(values[v], order) if order else values[v] for v, order in self.values
            ]
        read = [tf.cast(tensor, _stored_dtype(tensor.dtype)) for tensor in read]
        read += [sizes[prime] for prime in self.unknowns]
        read += [extremes_of(values[value]) for value in self.checks.extremes]
        if self.is_convertible:
            read.append(stores.is_run_by_tensorflow(self.extracted.step.device))
        functions = libraries.register(self._condition()), libraries.register(self.body)
        earlier = gate
        for bounds in self._stretches(sizes):
            # A body can start as soon as it has its counters, and would hold its first chunk from
            # then on. So the counters wait too.
            with tf.control_dependencies([] if self.compiled else earlier):
                counters = [tf.identity(tf.convert_to_tensor(n, tf.int32)) for n in bounds]
            like = counters[:1] if self.compiled and loop.windows else []
            outputs = self._while(*functions, [*counters, *results, *read, *like]).outputs
            results, earlier = outputs[3 : 3 + len(results)], [outputs[0].op]
        returned = [
            self._returned(*pair, sizes) for pair in zip(loop.outputs, results, strict=True)
        ]
        wrapper.inputs = [*values.values(), *unknowns.values()]
        gradient = WholeGradient(
            loop, self.analysis, self.extracted, self.spans, taken, [*unknowns]
        )
        wrapper.outputs = gradient.for_saved_models(wrapper.inputs, returned)
        with tf.control_dependencies([outputs[0], *wrapper.outputs]):
            # A control edge from the call waits for this op.
            wrapper.control_outputs = [tf.no_op("done")]
        return gradient

    def _returned(self, value: int, result: tf.Tensor, sizes: SizeTensors) -> tf.Tensor:
        if order := self.turned.get(value):
            result = tf.transpose(result, np.argsort(order))
        elif isinstance(self.loop.made_as(value), Cut):
            result = tf.reshape(result, sizes.vector(self.shapes[value]))
        elif self.extracted.tensors[value].op.type == "Mean" and not is_known(
            extent := self._averaged_extent(value)
        ):
            # The mean over an empty axis is NaN. No chunk runs then, so divide 0 by 0 to get that.
            result /= tf.cast(tf.minimum(sizes[extent], 1), result.dtype)
        return tf.cast(result, self.extracted.tensors[value].dtype)

    def _averaged_extent(self, value: int) -> int:
        """Return the length of the axis that a mean is cut along. A window has its own."""
        index = self.loop.splittable.graph.producer[value]
        cut = self.loop.axis_splits[index].inputs[0]
        return cut.window.length if cut and cut.window else self.spans.extent

    def _stretches(self, sizes: SizeTensors) -> list[tuple[Size, Size, Size]]:
        """Return the start, the end and the chunk size of each `While` to run.

        XLA needs the same shapes throughout a `While`. So unless the chunks are known to be equal,
        the last chunk runs in a second `While`, and both start anew at each edge of a window.
        """
        edges = self.spans.edges(sizes)
        if self.is_even:
            return [(0, edges[-1], self.chunk)]
        found: list[tuple[Size, Size, Size]] = []
        for first, end in itertools.pairwise(edges if self.compiled else (edges[0], edges[-1])):
            size = formulas.most(formulas.least(end - first, sizes[self.spans.chunk]), 1)
            last = first + formulas.most(end - first - 1, 0) // size * size
            found += [(first, last, size), (last, end, formulas.most(end - last, 1))]
        return [
            bounds for bounds in found if any(map(tf.is_tensor, bounds)) or bounds[0] < bounds[1]
        ]

    def _empty_results(self, values: list[tf.Tensor], sizes: SizeTensors) -> list[tf.Tensor]:
        layouts = [self._result(value) for value in self.loop.outputs]
        shapes = [sizes.vector(dims) for dims, _ in layouts]
        fillers = [
            tf.constant(neutral(self.loop.made_as(value), dtype), dtype)
            for value, (_, dtype) in zip(self.loop.outputs, layouts, strict=True)
        ]
        if self.compiled and fillers:
            data = [tensor for tensor in values if tensor.dtype.is_floating]
            fillers = barriers.barrier([*fillers, *data], fillers[0].op)[: len(fillers)]
            return list(map(tf.broadcast_to, fillers, shapes))
        # Folded into constants, the results would stay allocated, and be copied at the first write.
        fillers = [edit.unfolded(filler, origin=filler.op) for filler in fillers]
        return list(map(tf.fill, shapes, fillers))

    def _condition(self) -> FuncGraph:
        condition = _function_in(self.wrapper, "split_cond")
        with condition.as_default():
            condition.inputs = [
                _argument(tensor.dtype, tensor.shape) for tensor in self.body.inputs
            ]
            condition.outputs = [condition.inputs[0] < condition.inputs[1]]
        return condition

    def _while(self, condition: str, body: str, inputs: list[tf.Tensor]) -> tf.Operation:
        hint = (
            "_xla_propagate_compile_time_consts" if self.compiled else "_lower_using_switch_merge"
        )
        attrs = {
            "T": edit.types_attr(inputs),
            "cond": AttrValue(func={"name": condition}),
            "body": AttrValue(func={"name": body}),
            "output_shapes": AttrValue(
                list={"shape": [t.shape.as_proto() for t in self.body.inputs]}
            ),
            "parallel_iterations": AttrValue(i=1),  # or several chunks would be in memory at once
            hint: AttrValue(b=True),
        }
        node_def = tf.compat.v1.NodeDef(
            name=self.wrapper.unique_name("chunks"),
            op="StatelessWhile",
            device=self.origin.device,
            attr=attrs,
        )
        return graph_edits.create_op(self.wrapper, node_def, inputs, stack_of=self.origin)


def _stored_dtype(dtype: tf.DType) -> tf.DType:
    """Return the dtype in which a loop takes an input, or stores an output's chunks.

    `Fill` and `Switch` have no kernels for 8-bit floats. Float16 holds those exactly.
    """
    return tf.float16 if dtype.is_floating and dtype.size == 1 else dtype


def _function_in(outer: tf.Graph, stem: str) -> FuncGraph:
    with outer.as_default():
        return FuncGraph(libraries.unique_function_name(stem))


def _in_order(dims: Any, order: Order) -> tuple:
    return tuple(dims[axis] for axis in order or range(len(dims)))


def _argument(dtype: tf.DType, shape: Any) -> tf.Tensor:
    return tf.compat.v1.placeholder(dtype, shape, "argument")


def _arguments_into(made: dict[int, tf.Tensor]) -> Callable[[int], tf.Tensor]:
    return lambda prime: made.setdefault(prime, _argument(tf.int32, ()))
