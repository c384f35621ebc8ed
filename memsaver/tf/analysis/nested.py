"""Prices loops, conditionals, calls and list ops, whose shapes do not tell their memory or work."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import tensorflow as tf

from memsaver.core.graph import Graph, Node, Value
from memsaver.core.simulator import simulate
from memsaver.tf.analysis import contents
from memsaver.tf.analysis.scratch import KernelCost
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import functions, rules, views
from memsaver.tf.graph.functions import Function, source_of
from memsaver.tf.graph.while_op import Loop

_PUT_ONE = frozenset({"TensorListPushBack", "TensorListSetItem", "OptionalFromValue"})
_RESIDENT = frozenset({"Const", "ReadVariableOp"})


class Priced(Protocol):
    """What `Pricing` has found for an op."""

    @property
    def cost(self) -> KernelCost: ...
    @property
    def output_bytes(self) -> tuple[int, ...]: ...
    @property
    def view_of(self) -> tuple[tf.Tensor | None, ...]: ...


def is_opaque(op: tf.Operation) -> bool:
    """Return whether the op calls functions or outputs a list, so its shapes hide its cost."""
    return bool(functions.functions_of(op)) or any(t.dtype == tf.variant for t in op.outputs)


def held_bytes(tensor: tf.Tensor, shapes: Shapes, compiled: bool = False) -> int:
    """The size of a tensor, or of what a list or an optional holds."""
    if tensor.dtype == tf.variant:
        return shapes.contents(tensor).bytes(compiled)
    return shapes.bytes(tensor)


def outputs(
    op: tf.Operation, shapes: Shapes, compiled: bool
) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """Return two tuples: the bytes of each output, and the input that each output is a view of.

    The second holds an input's index, or `None`. A view takes no bytes. A list counts as owning its
    elements, and a conditional is as large as its largest branch.
    """
    sizes = [held_bytes(tensor, shapes, compiled) for tensor in op.outputs]
    view_of: list[int | None] = [None] * len(sizes)
    if op.type in rules.LOOPS:
        changing = Loop(op).changing
        view_of = [None if slot in changing else slot for slot in range(len(sizes))]
        _count_once(sizes, Loop(op).body)
        for slot, (first, last) in enumerate(zip(op.inputs, op.outputs, strict=True)):
            # This is the input list, changed in place, so only its growth counts.
            if last.dtype == tf.variant and not last.consumers():
                sizes[slot] = max(sizes[slot] - held_bytes(first, shapes, compiled), 0)
    elif op.type in rules.CALLS:
        (function,) = functions.functions_of(op)
        slots = {id(tensor): slot for slot, tensor in enumerate(function.inputs)}
        view_of = [slots.get(id(source_of(tensor))) for tensor in function.outputs]
        _count_once(sizes, function)
    elif op.type in rules.CONDITIONALS:
        # Each branch fills optionals of its own and leaves the others empty.
        options = []
        for branch in functions.functions_of(op):
            inside = shapes.inside(op, branch)
            options.append([held_bytes(t, inside, compiled) for t in branch.outputs])
            _count_once(options[-1], branch)
        sizes = sizes if compiled else max(options, key=sum)
    elif views.passes_on(op):
        view_of = list(range(len(sizes)))
    sizes = [size if view is None else 0 for size, view in zip(sizes, view_of, strict=True)]
    return tuple(sizes), tuple(view_of)


def _count_once(sizes: list[int], function: Function) -> None:
    """Zero the sizes of a function's outputs that take no memory of their own.

    Those are constants, reads of variables, and outputs that share the buffer of an earlier one.
    """
    seen = set()
    for index, tensor in enumerate(function.outputs):
        source = views.buffer_of(_unwrapped(tensor))
        if id(source) in seen or source.op.type in _RESIDENT:
            sizes[index] = 0
        seen.add(id(source))


def _unwrapped(tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor that an optional wraps, or the tensor itself if it is no optional."""
    maker = views.buffer_of(tensor).op
    return maker.inputs[0] if maker.type == "OptionalFromValue" else tensor


def call_cost(op: tf.Operation, shapes: Shapes, runs: Sequence[KernelCost]) -> KernelCost:
    """Return an op's time and scratch, given the cost of one run of each function that it calls.

    Branches are assumed to run equally often. A loop whose length depends on the data is assumed to
    run to its maximum. If it has none, its observed length is used, or 128 iterations until then.
    """
    times = shapes.trips(op).count if op.type in rules.LOOPS else 1 / max(len(runs), 1)
    peaks = [(0, 0, 0)]
    for function, run in zip(functions.functions_of(op), runs, strict=True):
        inside = shapes.inside(op, function)
        returned = [inside.bytes(_unwrapped(tensor)) for tensor in function.outputs]
        _count_once(returned, function)
        # A loop holds one iteration's outputs while it computes the next one's.
        lean = run.scratch_bytes - (0 if op.type in rules.LOOPS else sum(returned))
        peaks.append((lean, lean + run.plain_extra_scratch_bytes, lean - run.unseen_scratch_bytes))
    return _cost(times * sum(run.seconds for run in runs), *map(max, zip(*peaks, strict=True)))


def run_cost(
    function: Function, inside: Shapes, prices: Sequence[Priced], compiled: bool
) -> KernelCost:
    """Return the cost of one run of a function. The scratch is its peak memory in program order.

    The executor is free to use another order. To allow for that, no op counts as overwriting an
    input, and the two largest scratch buffers count as allocated at the same time.
    """
    number: dict[int, int] = {}
    nodes, values = [], list[Value]()
    for op, price in zip(function.ops, prices, strict=True):
        inputs = tuple(number[id(tensor)] for tensor in op.inputs if id(tensor) in number)
        first, sizes = len(values), _fresh_bytes(op, inside, price, compiled)
        viewed = op.inputs if views.passes_on(op) else price.view_of
        for tensor, size, source in zip(op.outputs, sizes, viewed, strict=False):
            number[id(tensor)] = len(values)
            values.append(Value(size) if source is None else Value(0, number.get(id(source))))
        nodes.append(Node(inputs, tuple(range(first, len(values))), 0))
    results = tuple(number[id(tensor)] for tensor in function.outputs if id(tensor) in number)

    def peak(scratch_of: Callable[[KernelCost], int]) -> int:
        taken = [scratch_of(price.cost) for price in prices]
        priced = (replace(n, scratch_bytes=size) for n, size in zip(nodes, taken, strict=True))
        graph = Graph(tuple(priced), tuple(values), results)
        kernels = (s for op, s in zip(function.ops, taken, strict=True) if not is_opaque(op))
        second = 0 if compiled else sorted([0, 0, *kernels])[-2]
        return simulate(graph, graph.plain).peak_bytes + second

    seconds, lean = sum(price.cost.seconds for price in prices), peak(lambda c: c.scratch_bytes)
    if not any(price.cost.plain_extra_scratch_bytes for price in prices):
        return KernelCost(seconds, lean)
    plain = peak(lambda cost: cost.scratch_bytes + cost.plain_extra_scratch_bytes)
    seen = peak(lambda cost: cost.scratch_bytes - cost.unseen_scratch_bytes)
    return _cost(seconds, lean, plain, seen)


def _cost(seconds: float, lean_bytes: int, plain_bytes: int, seen_bytes: int) -> KernelCost:
    if plain_bytes == lean_bytes:  # lean kernels would save nothing, so the default ones stay
        return KernelCost(seconds, plain_bytes)
    return KernelCost(seconds, lean_bytes, plain_bytes - lean_bytes, lean_bytes - seen_bytes)


def _fresh_bytes(op: tf.Operation, shapes: Shapes, price: Priced, compiled: bool) -> list[int]:
    """Return the bytes that an op inside a function allocates for each output.

    A list that the op receives is already counted elsewhere, so only its growth counts.
    """
    if op.type in _RESIDENT | _PUT_ONE or (op.type in contents.TAKE_ONE and not compiled):
        return [0] * len(op.outputs)
    sizes = list(price.output_bytes)
    for index, tensor in enumerate(op.outputs):
        if tensor.dtype == tf.variant:
            same_slot = op.inputs[index : index + 1] if op.type in rules.LOOPS else op.inputs
            given = [held_bytes(t, shapes, compiled) for t in same_slot if t.dtype == tf.variant]
            sizes[index] = max(sizes[index] - max(given, default=0), 0)
    return sizes
