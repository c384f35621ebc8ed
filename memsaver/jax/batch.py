"""Guessing which values grow with the batch size. A jaxpr does not say which inputs are data."""

from collections import Counter

from memsaver.jax.program import Program


def per_example(program: Program) -> frozenset[int]:
    """Return the values that appear to grow with the batch size.

    An input with the shape of a result is taken to be state, such as a weight. The batch size is
    the leading size of one of the other inputs: the one that most of the step's bytes start with. A
    value counts if it depends on an input with that leading size, has an axis that is a multiple of
    the batch size, and is not shaped like state.
    """
    state = set(map(program.shape, filter(program.is_array, program.results)))
    others = [v for v in filter(program.is_array, program.inputs) if program.shape(v) not in state]
    leading: Counter[tuple[int, ...]] = Counter()
    for op in program.ops:
        for value in filter(program.is_array, op.outputs):
            leading[program.shape(value)[:1]] += program.bytes(value)
    sizes = sorted({size for value in others for size in program.shape(value)[:1]})
    if (batch := max(sizes, key=lambda size: leading[size,], default=0)) < 2:
        return frozenset()
    derived = {value for value in others if program.shape(value)[:1] == (batch,)}
    for op in program.ops:
        if not derived.isdisjoint(op.inputs):
            derived.update(op.outputs)
    return frozenset(
        value
        for value in filter(program.is_array, derived)
        if program.shape(value) not in state and any(n % batch == 0 for n in program.shape(value))
    )
