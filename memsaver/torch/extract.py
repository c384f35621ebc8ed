"""Converts a `Program` into the core graph that the planner works on.

Node 0 makes the inputs, node `i + 1` is op `i`, and a value has the same number in both.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from memsaver.core.graph import Graph, Node, Reason, Value
from memsaver.machine import batch
from memsaver.machine.splittable import Splittable
from memsaver.machine.step import LANDMARK_ELEMENTS, Place, Step
from memsaver.torch import devices, kernels
from memsaver.torch.program import NOWHERE, Op, Program
from memsaver.torch.templates import Slot

# What these read or make is shared with code outside the program, which a write would disturb.
_SHARING = ("pause", "unpack", "python_backward")


@dataclass(frozen=True)
class Extracted:
    program: Program
    step: Step

    @property
    def steps(self) -> list[Step]:
        return [self.step]


def device_of(program: Program) -> str:
    """Return the name of the device that holds most of the program's bytes."""
    sizes = Counter[str]()
    for kind in program.types:
        sizes[devices.name_of(kind.device)] += kind.bytes
    return max(sizes, key=sizes.__getitem__, default="CPU:0")


def extract(
    program: Program,
    device: str,
    *,
    state_bytes: int = 0,
    splittable: Callable[[Program, Graph, str], Splittable] | None = None,
) -> Extracted:
    """`splittable` reads the program's split rules."""
    graph, ops = graph_of(program, device), program.ops
    kinds = ["inputs", *(op.kind for op in ops)]
    given = (
        kind
        for v, kind in enumerate(program.types[: program.input_count])
        if v not in program.allocated
    )
    # The first node's working memory is that of what was drawn while the call was recorded.
    first = Place("random draws, as for dropout") if program.transient_bytes else NOWHERE
    step = Step(
        graph,
        names=[f"{kind}_{node}" for node, kind in enumerate(kinds)],
        landmarks=_landmarks(program),
        locate=lambda node: ops[node - 1].place if node else first,
        kinds=kinds,
        per_example=functools.partial(_per_example, program, graph),
        type_of=lambda value: program.types[value].for_users,
        given=lambda: program.given,
        device=device,
        is_device_here=devices.is_present(device),
        resident_bytes=state_bytes + sum(kind.bytes for kind in given),
        runtime=devices.Eager(devices.target_of(device).is_gpu),
        splittable=splittable
        and functools.cache(functools.partial(splittable, program, graph, device)),
    )
    return Extracted(program, step)


def graph_of(program: Program, device: str) -> Graph:
    target, types = devices.target_of(device), program.types
    sizes = [devices.allocated_bytes(kind.bytes, target) for kind in types]
    inputs = range(program.input_count)
    values = [
        Value(size * (v >= program.input_count or v in program.allocated))
        for v, size in enumerate(sizes)
    ]
    owner = list(range(len(types)))
    for op in program.ops:
        for value in op.outputs if op.is_view else ():
            values[value], owner[value] = Value(0, op.inputs[0]), owner[op.inputs[0]]
    shared = {
        owner[v] for op in program.ops if op.kind in _SHARING for v in (*op.inputs, *op.outputs)
    }
    shared.update(inputs)
    nodes = [
        Node(
            (),
            tuple(inputs),
            kernels.draw_seconds(program.drawn_elements, target),
            scratch_bytes=program.transient_bytes,
            kept_because=Reason.INPUT,
        )
    ]
    in_order = 0  # the last node that has a fixed place among the others of its kind
    for op in program.ops:
        read, made = ([types[v] for v in each] for each in (op.inputs, op.outputs))
        cost, overwrites = kernels.cost_of(op, read, made, target), tuple[int, ...]()
        if (slot := _overwritable(op, program)) is not None:
            buffer = owner[op.inputs[slot]]
            is_alone = [owner[value] for value in op.inputs].count(buffer) == 1
            if is_alone and buffer not in shared and sizes[buffer] == sizes[op.outputs[0]]:
                overwrites = (op.inputs[slot],)
        is_ordered = op.is_modelled_only or op.kind in _SHARING
        nodes.append(
            Node(
                op.inputs,
                op.outputs,
                cost.seconds,
                after=(in_order,) if is_ordered else (),
                scratch_bytes=cost.scratch_bytes,
                overwrites=overwrites,
                kept_because=op.kept_because,
                backward=op.backward,
                blocks=op.blocks,
                expensive=kernels.is_expensive(op),
            )
        )
        in_order = len(nodes) - 1 if is_ordered else in_order
    # The user holds the outputs, and the step holds its own inputs, in case it has to start again.
    outputs = [value for op in program.ops if op.kind == "pause" for value in op.inputs]
    gradients = () if program.accumulates else program.results
    results = tuple(dict.fromkeys((*gradients, *outputs, *sorted(program.allocated))))
    return Graph(tuple(nodes), tuple(values), results, 1)


def _overwritable(op: Op, program: Program) -> int | None:
    """Return the index of the input whose memory the op's first output can take, if any."""
    first = op.template.args[0] if op.template.args else None
    if op.written:
        slot = op.written[0]
    elif (
        isinstance(first, Slot)
        and len(op.outputs) == 1
        and kernels.in_place_variant(op.template.fn)
    ):
        slot = first.index
    else:
        return None
    old, new = program.types[op.inputs[slot]], program.types[op.outputs[0]]
    return slot if old.is_dense and old.dtype == new.dtype and old.is_laid_out_like(new) else None


def _landmarks(program: Program) -> dict[int, str]:
    types = program.types
    return {
        node: f"{op.kind}{[(str(types[v].dtype), types[v].shape) for v in op.outputs]}"
        for node, op in enumerate(program.ops, start=1)
        if op.kept_because
        or any(types[v].elements > LANDMARK_ELEMENTS for v in (*op.inputs, *op.outputs))
    }


def _per_example(program: Program, graph: Graph) -> frozenset[int]:
    """Guess which values grow with the batch. An input shaped like a gradient is a weight."""
    shapes = [kind.shape for kind in program.types]
    weights = {shapes[value][::way] for value in program.results for way in (1, -1)}
    others = [value for value in range(program.input_count) if shapes[value] not in weights]
    size = program.given.batch_size or batch.likely_batch_size(graph, shapes, others)
    data = [value for value in others if shapes[value][:1] == (size,)]
    return batch.per_example(graph, shapes, data, size, weights)
