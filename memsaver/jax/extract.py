"""Converting a `Program` into the core graph that the planner works on.

Each node is an op whose output XLA stores, together with the ops that XLA fuses into it.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.jax import devices, given, kernels, places, primitives, shards
from memsaver.jax.bodies import bodies_of, operands_of
from memsaver.jax.fusion import Fusion, find_fusion, is_regrouping
from memsaver.jax.program import BARRIER, Op, Program
from memsaver.machine.costs import CONTRACTIONS, Cost, Target, Work, estimate
from memsaver.machine.step import LANDMARK_ELEMENTS, Place, Step
from memsaver.xla.runtime import Xla

_SLOWDOWN_BETWEEN_DEVICES = 7  # an H100 reads its memory at 3,350 GB/s, and its peers' at 450
_IN_PLACE = primitives.ELEMENTWISE | primitives.UPDATES | {"scan", "while"}


@dataclass(frozen=True)
class CompileContext:
    """How a program will be compiled."""

    device: str = "CPU:0"
    is_whole: bool = False  # whether the program's results are those of the executable
    donated: Collection[int] = ()  # the inputs whose buffers may be reused for results
    spreads: shards.Spreads = field(default_factory=dict)
    is_outermost: bool = False  # whether it is the user's step, and no body of one of its ops
    input_names: Sequence[str] = ()  # such as "params['head']"

    @property
    def target(self) -> Target:
        return devices.target_of(self.device)

    def bytes(self, program: Program, value: int) -> int:
        """Return the value's size on each device, after sharding."""
        return program.bytes(value) // self.parts(value)

    def parts(self, value: int) -> int:
        return shards.count(self.spreads[value]) if value in self.spreads else 1

    def inside(self, body: Program, origins: Sequence[int]) -> "CompileContext":
        """Return the context of a nested body, whose last inputs are `origins` or rows of them."""
        given = shards.into(body, origins, self.spreads)
        return CompileContext(self.device, spreads=shards.follow(body, given))


@dataclass(frozen=True)
class Extracted:
    """A program together with its core graph, which is in `step`.

    Node 0 of the graph makes the inputs and constants, and node `i + 1` is `ops[i]`.
    """

    program: Program
    context: CompileContext
    fusion: Fusion
    ops: list[Op]
    step: Step

    @property
    def steps(self) -> list[Step]:
        return [self.step]  # every device runs the same

    def bytes(self, value: int) -> int:
        return self.context.bytes(self.program, value)


def extract(program: Program, context: CompileContext) -> Extracted:
    return _Extractor(program, context).run()


def cost_of(program: Program, context: CompileContext) -> Cost:
    """Return the time and the peak memory of one run of a body, without a plan."""
    timeline = extract(program, context).step.plain_timeline()
    return Cost(timeline.seconds, timeline.peak_bytes)


def cost_of_caller(op: Op, bodies: Sequence[Cost]) -> Cost:
    """Return the cost of a loop, conditional or call, given the cost of each of its bodies.

    The slowest body counts once for each iteration of a scan, and once for any other op. That
    includes a `while`, whose number of iterations is unknown.
    """
    seconds = op.params.get("length", 1) * max(cost.seconds for cost in bodies)
    return Cost(seconds, max(cost.scratch_bytes for cost in bodies))


class _Extractor:
    """Builds the core graph of a program. A value has the same number in both."""

    def __init__(self, program: Program, context: CompileContext) -> None:
        self.program, self.context = program, context
        self.bytes = functools.cache(functools.partial(context.bytes, program))
        self.fusion = find_fusion(program, self.bytes, context.target)
        self.ops = [op for op in program.ops if not self.fusion.is_fused(op)]
        self.results = self.fusion.stored_behind(program.results)
        self.values = [Value(0)] * len(program.types)

    def run(self) -> Extracted:
        program, ops = self.program, self.ops
        for op in ops:
            for index, value in enumerate(op.outputs):
                self.values[value] = Value(self.bytes(value))
                if op.kind == BARRIER or is_regrouping(program, op):
                    self.values[value] = Value(0, self.fusion.stored_behind([op.inputs[index]])[0])
        first, results = (*program.inputs, *program.constants), self.results
        replaced = self._replaced_inputs()
        if self.context.is_whole:
            # XLA allocates an executable's results before it starts, apart from its temporaries.
            fresh = [value for value in program.results if value not in replaced]
            for value in results:
                while (viewed := self.values[value].view_of) is not None:
                    value = viewed
                self.values[value] = Value(0)
            first, results = (*first, len(self.values)), (len(self.values),)
            self.values.append(Value(sum(map(self.bytes, fresh))))

        largest_bytes = max((value.bytes for value in self.values[: len(program.types)]), default=0)
        after = self._orderings(replaced)
        returned = set(self.results)
        nodes = [Node((), first, 0.0, kept_because=Reason.INPUT)]
        nodes += [self._node(op, after[op], not returned.isdisjoint(op.outputs)) for op in ops]
        kinds = ["results" if self.context.is_whole else "inputs", *(op.kind for op in ops)]
        # On a CPU, each run allocates all its temporaries as one block.
        pays_for_pages = self.context.is_outermost and not self.context.target.is_gpu
        graph = Graph(
            tuple(nodes),
            tuple(self.values),
            tuple(sorted(results)),
            fixed_count=1,
            pays_for_pages=pays_for_pages,
        )
        step = Step(
            graph,
            names=[kinds[0], *(f"{op.kind}_{op.outputs[0] if op.outputs else ''}" for op in ops)],
            landmarks=self._landmarks(),
            locate=lambda node: places.locate(ops[node - 1]) if node else Place(),
            kinds=kinds,
            per_example=functools.partial(given.per_example, program, graph),
            type_of=functools.partial(given.type_of, program),
            given=functools.cache(
                functools.partial(given.given_to, program, graph, self.context.input_names)
            ),
            donatable_bytes=functools.partial(self._donatable_bytes, replaced),
            device=self.context.device,
            is_device_here=devices.is_present(self.context.device),
            resident_bytes=sum(map(self.bytes, (*program.inputs, *program.constants))),
            runtime=Xla(largest_bytes),
        )
        return Extracted(program, self.context, self.fusion, ops, step)

    def _donatable_bytes(self, replaced: Collection[int]) -> int:
        updated = given.updated_inputs(self.program) if self.context.is_whole else ()
        return sum(self.bytes(value) for value in updated if value not in replaced)

    def _replaced_inputs(self) -> dict[int, int]:
        """Map each result to the donated input whose buffer it reuses, if there is one.

        As in JAX, a result takes the first unused input with its shape and dtype.
        """
        program, free = self.program, defaultdict(list)

        def kind(value: int) -> tuple:
            return program.shape(value), program.types[value].dtype

        for value in reversed(program.inputs):
            if value in self.context.donated and program.is_array(value):
                free[kind(value)].append(value)
        arrays = filter(program.is_array, dict.fromkeys(program.results))
        return {value: free[kind(value)].pop() for value in arrays if free[kind(value)]}

    def _orderings(self, replaced: dict[int, int]) -> dict[Op, set[int]]:
        """Return, for each op, the nodes that must run before it, apart from data dependencies.

        Side effects keep their order, and a donated input is read before it is overwritten.
        """
        after: dict[Op, set[int]] = defaultdict(set)
        readers: dict[int, list[int]] = defaultdict(list)
        last_effect = 0
        for node, op in enumerate(self.ops, start=1):
            if op.is_ordered:
                after[op].add(last_effect)
                last_effect = node
            for value in op.outputs:
                after[op].update(readers[replaced[value]] if value in replaced else ())
            for value in self.fusion.stored_behind(op.inputs):
                readers[value].append(node)
        return after

    def _node(self, op: Op, after: set[int], is_returned: bool) -> Node:
        inputs = self.fusion.stored_behind(op.inputs)
        cost = self._cost(op, inputs)
        room = {self.values[value].bytes for value in op.outputs} - {0}
        return Node(
            inputs=inputs,
            outputs=op.outputs,
            seconds=cost.seconds,
            after=tuple(sorted(after)),
            scratch_bytes=cost.scratch_bytes,
            overwrites=tuple(
                v for v in inputs if op.kind in _IN_PLACE and self.values[v].bytes in room
            ),
            kept_because=op.kept_because or (Reason.RESULT if is_returned else None),
            backward=op.backward,
            expensive=not op.run and kernels.arithmetic(self.program, op)[0] in CONTRACTIONS,
        )

    def _cost(self, op: Op, inputs: tuple[int, ...]) -> Cost:
        program, target = self.program, self.context.target
        if op.cost or op.kind == BARRIER or is_regrouping(program, op):
            return op.cost or Cost(0.0)
        if bodies := bodies_of(op):
            return cost_of_caller(
                op, [cost_of(b, self.context.inside(b, operands_of(op))) for b in bodies]
            )
        moved_bytes = sum(map(self.bytes, (*inputs, *op.outputs)))
        if op.kind in ("gather", "slice", "dynamic_slice"):
            moved_bytes = 2 * self.bytes(op.outputs[0])
        elif op.kind == "dynamic_update_slice":
            moved_bytes -= 2 * self.bytes(op.outputs[0])
        elif op.kind in primitives.GATHERS_FROM_DEVICES:
            moved_bytes *= _SLOWDOWN_BETWEEN_DEVICES
        cost = estimate(self._work(op, max(moved_bytes, 0)), target)
        seconds = cost.seconds + kernels.serial_seconds(program, op, target)
        for inner in self.fusion.ops_behind(op.inputs):
            work = self._work(inner, 0)
            seconds += estimate(work, target).seconds
            # A fused op has no kernel launch of its own.
            seconds -= estimate(Work(work.kind, 0, 0), target).seconds
        return Cost(
            seconds, cost.scratch_bytes + kernels.scratch_bytes(program, op, self.bytes, target)
        )

    def _work(self, op: Op, moved_bytes: int) -> Work:
        kind, amount = kernels.arithmetic(self.program, op)
        parts = max(map(self.context.parts, op.inputs + op.outputs), default=1)
        if kind not in CONTRACTIONS:
            return Work(kind, moved_bytes, amount // parts)
        operands = (self.program.types[value].dtype for value in op.inputs[:2])
        widest = max(operands, key=lambda dtype: dtype.itemsize)
        multiplied = devices.multiplied_in(widest, kernels.precision_asked(op), self.context.device)
        return Work(kind, moved_bytes, amount // parts, *multiplied)

    def _landmarks(self) -> dict[int, str]:
        program = self.program
        return {
            node: f"{op.kind}{[(str(program.types[v].dtype), program.shape(v)) for v in arrays]}"
            for node, op in enumerate(self.ops, start=1)
            for arrays in [filter(program.is_array, op.outputs)]
            if any(program.elements(v) > LANDMARK_ELEMENTS for v in (*op.inputs, *op.outputs))
        }
