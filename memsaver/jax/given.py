"""Guesses which inputs of a program are weights, and which the batch. JAX does not say."""

from collections.abc import Sequence

from memsaver.core.graph import Graph
from memsaver.jax import places
from memsaver.jax.program import Op, Program
from memsaver.machine import batch
from memsaver.machine.arrays import ArrayType, Given, Weight

_REARRANGING = {"convert_element_type", "transpose", "reshape"}


def type_of(program: Program, value: int) -> ArrayType | None:
    if value >= len(program.types) or not program.is_array(value):
        return None
    return ArrayType(program.shape(value), str(program.types[value].dtype))


def given_to(program: Program, graph: Graph, input_names: Sequence[str]) -> Given:
    """Return the batch and the weights. An input with the shape of a result is no data."""
    names = dict(zip(program.inputs, input_names, strict=False))
    returned, weights = {program.shape(value) for value in program.results}, []
    for value in program.inputs:
        kind = type_of(program, value)
        if kind and kind.shape in returned and (op := _layer_that_reads(program, value)):
            place = places.locate(op)
            name = names.get(value) or f"the weight at {place.source or op.kind}"
            weights.append(Weight(f"{place.layer}'s weight" if place.layer else name, kind))
    data = (type_of(program, value) for value in _data(program, graph)[0])
    return Given(tuple(filter(None, data)), tuple(weights))


def per_example(program: Program, graph: Graph) -> frozenset[int]:
    """Guess which values grow with the batch size."""
    shapes = _shapes(program)
    weights = {shapes[value] for value in program.results}
    return batch.per_example(graph, shapes, *_data(program, graph), weights)


def updated_inputs(program: Program) -> set[int]:
    """Return the results that are new values of inputs, as the weights are after an update."""
    inputs, found = set(program.inputs), set()
    for result in program.results:
        sums = [result]
        for value in sums:
            op = program.producer.get(value)
            if op and op.kind in ("add", "sub", "mul") and len(sums) < 8:
                sums += (v for v in op.inputs if program.shape(v) == program.shape(result))
        op = program.producer.get(result)
        if op and op.kind in ("add", "sub") and not inputs.isdisjoint(sums):
            found.add(result)
    return found


def _shapes(program: Program) -> list[tuple[int, ...]]:
    return [program.shape(v) if program.is_array(v) else () for v in range(len(program.types))]


def _data(program: Program, graph: Graph) -> tuple[list[int], int]:
    """Return the inputs that hold the batch, and the batch size."""
    shapes = _shapes(program)
    weights = {shapes[value] for value in program.results}
    others = [value for value in program.inputs if shapes[value] not in weights]
    size = batch.likely_batch_size(graph, shapes, others)
    return [value for value in others if shapes[value][:1] == (size,)], size


def _layer_that_reads(program: Program, weight: int) -> Op | None:
    """Return the forward product or lookup that reads an input. None reads an optimizer's state."""
    values = [weight]
    for value in values:
        for op in program.readers.get(value, ()):
            if op.kind in _REARRANGING:
                values += op.outputs
            elif not op.backward and op.kind in ("dot_general", "conv_general_dilated", "gather"):
                return op
    return None
