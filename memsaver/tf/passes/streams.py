"""Lets each seeded random op continue its stream of numbers when a step is planned again.

A seeded op keeps its position in the stream in its kernel. A new plan is a new function, whose new
kernels would start from the first numbers again. So this pass moves the position out of the
function, into state that all plans share.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memsaver.tf.graph import draws, edit, functions, splice
from memsaver.tf.graph.replace import Replacement, replace
from memsaver.tf.graph.state import carry_marks, state_of
from memsaver.tf.private import graph_edits, libraries, op_facts, op_gradients, stand_ins, xla
from memsaver.tf.private.op_facts import FuncGraph

_STREAM = "_memsaver_stream"  # the stream's number; an op attribute, so that copies keep it
_NUMBERS = itertools.count()
_PHILOX = 1  # TensorFlow's id for the Philox algorithm
# Each seeded op here uses the same generator as its stateless counterpart. It starts with `seed` as
# the key and `seed2` as the upper half of the counter, and advances as `RngReadAndSkip` does
# (guarded_philox_random.cc).
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
# Only an op whose type contains one of these is given a stream.
_DRAWING_TYPES = ("Random", "Multinomial", "TruncatedNormal", "CandidateSampler", "SampleDistorted")


def number_streams(graph: FuncGraph) -> bool:
    """Number the seeded ops of a finished graph, and return whether it has any."""
    numbered = []

    def number(op: tf.Operation) -> None:
        numbered.append(op)
        graph_edits.set_attr(op, _STREAM, tf.compat.v1.AttrValue(i=next(_NUMBERS)))

    _edit_at_any_depth(graph, number)
    return bool(numbered)


class Streams:
    """The position of each seeded op in its random stream, which all plans of a trace share."""

    def __init__(self) -> None:
        self._name = f"memsaver_stream_{next(_NUMBERS)}"
        self._counters: dict[int, tuple[tf.Tensor, list[int]]] = {}  # handle and initial state
        self._kernels: dict[int, _Kernel] = {}
        self._seeding = stand_ins.seeding()

    def attach(self, graph: FuncGraph) -> None:
        """Make a planned graph draw from the streams. It can then run only in this process."""
        _edit_at_any_depth(graph, self._redirect)

    def follow_the_seed(self) -> None:
        """Reset the counters if `tf.random.set_seed` was called, as TensorFlow's kernels do."""
        if self._seeding is not stand_ins.seeding():
            self._seeding = stand_ins.seeding()
            for handle, first in self._counters.values():
                _assign(handle, first)
            for kernel in self._kernels.values():
                kernel.restart()

    def _redirect(self, op: tf.Operation) -> None:
        if not op_facts.has_attribute(op, _STREAM):
            return  # a caller's gradient has put back the function that was first traced
        graph, first = op.graph, op_facts.op_count(op.graph)
        with (
            graph.as_default(),
            graph.name_scope(edit.DRAWING_SCOPE),
            graph.control_dependencies(None),
            graph.control_dependencies(op.control_inputs),
        ):
            drawn = self._from_counter(op) if op.type in _STATELESS else self._from_kernel(op)
        for new, old in zip(drawn, op.outputs, strict=True):
            new.set_shape(old.shape)
        edit.tag(op_facts.ops_since(graph, first), op)
        replace(graph, {op: Replacement(drawn, [drawn[0].op], [drawn[0].op])})

    def _from_counter(self, op: tf.Operation) -> list[tf.Tensor]:
        number = op.get_attr(_STREAM)
        # A shared name reaches the counter from inside any loop or branch, without a new input.
        named = {"dtype": tf.int64, "shape": [3], "shared_name": f"{self._name}_{number}"}
        if number not in self._counters:
            with tf.init_scope(), tf.device("CPU:0"):
                first = [0, op.get_attr("seed2"), op.get_attr("seed")]
                self._counters[number] = tf.raw_ops.VarHandleOp(**named), first
                _assign(*self._counters[number])
        shape, *bounds = op.inputs
        with tf.device(self._counters[number][0].device):
            count = tf.cast(tf.reduce_prod(tf.cast(shape, tf.int64)), tf.uint64)
            handle = tf.raw_ops.VarHandleOp(**named)
            state = tf.raw_ops.RngReadAndSkip(resource=handle, alg=_PHILOX, delta=count)
            counter, key = (tf.bitcast(part, tf.uint64) for part in tf.split(state, [2, 1]))
        given = {"minval": bounds[0], "maxval": bounds[1]} if bounds else {}
        with tf.device(op.device):
            drawn = getattr(tf.raw_ops, _STATELESS[op.type])(
                shape=shape,
                key=key,
                counter=counter,
                alg=_PHILOX,
                **(given or {"dtype": op.outputs[0].dtype}),
            )
        # Auto-clustering must skip this op as it does a seeded one: XLA would give other numbers.
        graph_edits.set_attr(drawn.op, "_XlaCompile", tf.compat.v1.AttrValue(b=False))
        return [drawn]

    def _from_kernel(self, op: tf.Operation) -> list[tf.Tensor]:
        """Build the draw for an op with no stateless counterpart: all plans call one kernel."""
        number = op.get_attr(_STREAM)
        if number not in self._kernels:
            self._kernels[number] = _Kernel(op)
        with tf.device("CPU:0"):
            draw, dtypes = self._kernels[number].draw, [tensor.dtype for tensor in op.outputs]
            drawn = tf.nest.flatten(tf.numpy_function(draw, [*op.inputs], dtypes))
        try:  # the callback has the op's inputs and outputs, so the op's gradient fits it
            gradient = op_gradients.gradient_function_of(op)
        except LookupError:
            gradient = None
        op_gradients.set_gradient(drawn[0].op, gradient)
        return drawn


def _assign(handle: tf.Tensor, state: list[int]) -> None:
    with tf.device(handle.device):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(state, tf.int64))


class _Kernel:
    """Runs one seeded op, for all plans, in a `Session` that has a thread of its own.

    A `tf.function` could deadlock instead: it needs one of the step's threads, and they may all be
    waiting for a draw.
    """

    def __init__(self, op: tf.Operation) -> None:
        attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
        device = tf.DeviceSpec.from_string(op.device).replace(job=None, replica=None, task=None)
        with tf.Graph().as_default() as graph, graph.device(device):
            inputs = [tf.compat.v1.placeholder(tensor.dtype) for tensor in op.inputs]
            self._op = graph.create_op(op.type, inputs, attrs=attrs)
        self.restart()

    def restart(self) -> None:
        config = stand_ins.session_config()
        config.use_per_session_threads, config.inter_op_parallelism_threads = True, 1
        config.allow_soft_placement = True
        self._session = tf.compat.v1.Session(graph=self._op.graph, config=config)

    def draw(self, *arrays: Any) -> list[Any]:
        return self._session.run(self._op.outputs, dict(zip(self._op.inputs, arrays, strict=True)))


def _is_stream(op: tf.Operation) -> bool:
    return (
        any(part in op.type for part in _DRAWING_TYPES)
        and draws.is_seeded(op)
        and not any(t.dtype in (tf.resource, tf.variant) for t in (*op.inputs, *op.outputs))
    )


def _edit_at_any_depth(graph: FuncGraph, change: Callable[[tf.Operation], None]) -> None:
    """Apply `change` to each seeded op of a graph, including those in the functions that it calls.

    Each caller gets its own copy of such a function, since it also gets its own kernels.

    Calls that XLA compiles are skipped.
    """
    for op in functions.whole(graph).ops:
        if _is_stream(op):
            change(op)
        elif op.type in functions.CALLERS and not xla.is_compiled_call(op):  # XLA has its own state
            for attribute, _ in functions.function_attributes(op.type):
                _edit_functions(op, attribute, change)


def _edit_functions(
    caller: tf.Operation, attribute: str, change: Callable[[tf.Operation], None]
) -> None:
    value = caller.node_def.attr[attribute]
    for entry in value.list.func or [value.func]:
        function = functions.function_named(entry.name, caller.graph)
        if any(map(_is_stream, (*function.ops, *function.nested_ops))):
            copy = splice.copy_of(function, caller.graph)
            names = {op.name: f"{splice.COPY_SCOPE}/{op.name}" for op in function.ops}
            carry_marks(function.graph, copy, names)
            state_of(copy).plan = state_of(function.graph).plan
            _edit_at_any_depth(copy, change)
            entry.name = libraries.register(copy)
            graph_edits.set_attr(caller, attribute, value)
