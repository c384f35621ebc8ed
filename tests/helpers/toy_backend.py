"""A whole backend for a toy framework on NumPy, as small as the shared code allows.

The framework comes first: programs of float32 ops, their gradients, and an interpreter. The backend
then reads a program into a `Step`, gives each op a split rule, and emits loops over chunks.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.core.order import topological_order
from memsaver.machine import batch, host, signatures
from memsaver.machine.costs import Cost, Kind, Target, Work, estimate
from memsaver.machine.cuts import Cut
from memsaver.machine.devices import usable_bytes
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import Step
from memsaver.planning import decide
from memsaver.planning.loop_bodies import cost_of_loop, plan_body
from memsaver.planning.request import read_request
from memsaver.search.chunk_loop import Chunk, Lowering
from memsaver.search.split import loops_of

ITEM_BYTES = 4


@dataclass(frozen=True)
class Op:
    kind: str  # a ufunc's name, an einsum's equation, or what the backend calls its own op
    compute: Callable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    backward: bool = False
    cost: Cost | None = None  # set for a loop over chunks


@dataclass
class Program:
    """Values are numbers. The first `input_count` are the arguments."""

    shapes: list[tuple[int, ...]]
    input_count: int
    ops: list[Op] = field(default_factory=list)
    results: tuple[int, ...] = ()

    def add(self, op, shape):
        self.shapes.append(shape)
        self.ops.append(replace(op, outputs=(len(self.shapes) - 1,)))
        return len(self.shapes) - 1

    def ufunc(self, name, *inputs, backward=False):
        compute = _tanh_gradient if name == "tanh_gradient" else getattr(np, name)
        return self.add(Op(name, compute, inputs, backward=backward), self.shapes[inputs[0]])

    def product(self, equation, *inputs, backward=False):
        """A product of two matrices, such as "ik,kj->ij"."""
        terms, result = equation.split("->")
        axes = [size for value in inputs for size in self.shapes[value]]
        sizes = dict(zip(terms.replace(",", ""), axes, strict=True))
        compute = functools.partial(np.einsum, equation, optimize=True)
        op = Op(equation, compute, inputs, backward=backward)
        return self.add(op, tuple(sizes[label] for label in result))

    def differentiate(self, output, weights):
        """Make the program return the gradients of half the sum of `output`'s squares."""
        gradients = {output: output}
        for op in self.ops[::-1]:
            given = gradients[op.outputs[0]]
            for slot, value in enumerate(op.inputs):
                if value >= self.input_count or value in weights:
                    term = self._gradient(op, slot, given)
                    if value in gradients:
                        term = self.ufunc("add", gradients[value], term, backward=True)
                    gradients[value] = term
        self.results = tuple(gradients[weight] for weight in weights)

    def _gradient(self, op, slot, given):
        if op.kind == "add":
            return given
        if op.kind == "tanh":
            return self.ufunc("tanh_gradient", given, op.outputs[0], backward=True)
        terms = op.kind.replace("->", ",").split(",")
        equation = f"{terms[2]},{terms[1 - slot]}->{terms[slot]}"
        return self.product(equation, given, op.inputs[1 - slot], backward=True)

    def __call__(self, *arrays):
        """Run the ops in order, and free each array as soon as nothing will read it."""
        needed, dead_after = set(self.results), []
        for op in reversed(self.ops):
            dead_after.append(tuple({*op.inputs, *op.outputs} - needed))
            needed = needed - {*op.outputs} | {*op.inputs}
        held = dict(enumerate(arrays))
        for op, dead in zip(self.ops, reversed(dead_after), strict=True):
            made = op.compute(*map(held.get, op.inputs))
            held.update(zip(op.outputs, made if op.cost else [made], strict=True))
            del made
            for value in dead:
                del held[value]
        return [held[value] for value in self.results]


def _tanh_gradient(given, output):
    found = np.square(output)
    return np.multiply(np.subtract(1, found, out=found), given, out=found)


@dataclass(frozen=True)
class Version:
    """A program with its `Step`. Node 0 makes the arguments, and node `i + 1` is op `i`."""

    program: Program

    @functools.cached_property
    def steps(self):
        program, shapes, inputs = self.program, self.program.shapes, range(self.program.input_count)
        made = {value for op in program.ops for value in op.outputs}
        values = tuple(Value(self._bytes(v) * (v in made)) for v in range(len(shapes)))
        nodes = (
            Node((), tuple(inputs), 0, kept_because=Reason.INPUT),
            *map(self._node, program.ops),
        )
        graph, kinds = Graph(nodes, values, program.results, 1), [op.kind for op in program.ops]
        rules = dict(enumerate(map(self._rule, program.ops), start=1))
        splittable = Splittable(graph, rules, shapes, [ITEM_BYTES] * len(shapes))
        weights = {shapes[value] for value in program.results}
        step = Step(
            graph,
            names=["inputs", *(f"{kind} {at}" for at, kind in enumerate(kinds))],
            landmarks=dict(enumerate(kinds, start=1)),
            kinds=["inputs", *kinds],
            per_example=lambda: batch.per_example(graph, shapes, [0], shapes[0][0], weights),
            device="CPU:0",
            resident_bytes=sum(map(self._bytes, inputs)),
            splittable=lambda: splittable,
        )
        return [step]

    def scheduled(self, planned):
        if planned.schedule is None:
            return self.program
        return replace(self.program, ops=[self.program.ops[n - 1] for n in planned.schedule if n])

    def _bytes(self, value):
        return ITEM_BYTES * math.prod(self.program.shapes[value])

    def _node(self, op):
        sizes, is_product = list(map(self._bytes, (*op.inputs, *op.outputs))), "->" in op.kind
        work = Work(Kind.SQUASHING, sum(sizes), sizes[-1] // ITEM_BYTES)
        if is_product:  # each of its three axes is in two of its matrices
            work = Work(Kind.PRODUCT, sum(sizes), math.isqrt(math.prod(sizes)) // ITEM_BYTES)
        cost = op.cost or estimate(work, Target())
        is_result = not set(op.outputs).isdisjoint(self.program.results)
        return Node(
            op.inputs,
            op.outputs,
            cost.seconds,
            scratch_bytes=cost.scratch_bytes,
            kept_because=Reason.CHUNKED if op.cost else Reason.RESULT if is_result else None,
            backward=op.backward,
            expensive=is_product,
        )

    def _rule(self, op):
        """The op table. Only the rules of the user's own program are ever read."""
        inputs, outputs = ([self.program.shapes[v] for v in vs] for vs in (op.inputs, op.outputs))
        ranks = list(map(len, inputs))
        is_product = "->" in op.kind
        found = signatures.einsum(op.kind, ranks) if is_product else signatures.elementwise(ranks)
        return found.rule(inputs, outputs)


class Body:
    """The `Emitter`. Its program takes the chunk's start, the loop's inputs and its totals."""

    def __init__(self, outer, loop, size):
        self.outer, self.chunk = outer, Chunk(size, loop.extent)
        given = [(), *(outer.shapes[value] for value in (*loop.inputs, *loop.outputs))]
        self.program = Program(given, len(given))
        self.whole = {value: slot for slot, value in enumerate(loop.inputs, start=1)}
        totals = {v: slot for slot, v in enumerate(loop.outputs, start=1 + len(loop.inputs))}
        Lowering(self, totals).emit(*loop.instructions)
        self.program.results = tuple(totals.values())

    def slice(self, instruction):
        _, value, cut = instruction
        op = Op("slice", lambda *args: self._window(cut, *args).copy(), (0, self.whole[value]))
        return self.program.add(op, self.chunk.shape(self.outer.shapes[value], cut))

    def run(self, instruction, inputs):
        op, ((value, made),) = self.outer.ops[instruction.node - 1], instruction.makes
        read = [
            self.whole[v] if own is None else own for v, own in zip(op.inputs, inputs, strict=True)
        ]
        shape = self.outer.shapes[value]
        shape = self.chunk.shape(shape, made) if isinstance(made, Cut) else shape
        return [self.program.add(replace(op, inputs=tuple(read)), shape)]

    def store(self, instruction, total, part):
        def stored(start, total, part):
            self._window(instruction.cut, start, total)[...] = part
            return total

        return self.program.add(Op("store", stored, (0, total, part)), self.program.shapes[total])

    def accumulate(self, instruction, total, term):
        return self.program.add(Op("sum", operator.iadd, (total, term)), self.program.shapes[total])

    def _window(self, cut, start, whole):
        unit = self.chunk.unit(whole.shape, cut)
        along = slice(start * unit, (start + self.chunk.size) * unit)
        return whole[(slice(None),) * cut.axis + (along,)]


def _loop_op(outer, loop, chunking):
    @functools.cache
    def body_for(size):
        body = Version(Body(outer, loop, size).program)
        planned = plan_body(body.steps[0], chunking, body.program.results)
        return body.scheduled(planned), planned

    def run(*inputs):
        totals = [np.zeros(outer.shapes[value], np.float32) for value in loop.outputs]
        for start in range(0, loop.extent, chunking.chunk):
            body_for(min(chunking.chunk, loop.extent - start))[0](start, *inputs, *totals)
        return totals

    cost = cost_of_loop(loop, chunking.chunk, body_for(chunking.chunk)[1])
    backward = any(outer.ops[node - 1].backward for node in loop.axis_splits)
    return Op("chunks", run, loop.inputs, loop.outputs, backward, cost)


@dataclass(frozen=True)
class ToyBackend:
    original: Version
    can_compile = runs_what_it_compiles = False

    def transform(self, transformations, *, in_place):
        (split,), program = transformations.splits, self.original.program
        layout = loops_of(self.original.steps[0].splittable(), split)
        ops = [op for node, op in enumerate(program.ops, start=1) if node not in layout.replaced]
        ops += map(functools.partial(_loop_op, program), layout.loops, split.chunkings)
        maker = {value: index for index, op in enumerate(ops) for value in op.outputs}
        order = topological_order([[maker[v] for v in op.inputs if v in maker] for op in ops])
        return Version(replace(program, ops=[ops[index] for index in order]))

    def schedule(self, version, planned):
        return version.scheduled(planned[0])

    def free_bytes(self, device):
        return usable_bytes(min(host.free_by_each_limit()))


def planned(program, **options):
    """The entry point. Returns the program to run in place of this one, and its `Plan`."""
    decision = decide(ToyBackend(Version(program)), read_request(**options))
    decision.announce()
    return decision.program(), decision.plan
