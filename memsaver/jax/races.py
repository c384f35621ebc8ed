"""Finding ops, such as scatters, whose threads race on a GPU or a TPU, so that they are kept.

Recomputing such an op may give a different result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from memsaver.core.graph import Reason
from memsaver.jax import primitives
from memsaver.jax.program import Program
from memsaver.machine.races import Race, must_be_kept


def race_of(kind: str, params: Mapping[str, Any], operands: Sequence[Any]) -> Race | None:
    """Return what a race between a primitive's threads can change, or `None` if nothing.

    `operands` are the types of its operands.
    """
    if (race := primitives.RACES.get(kind)) is None or kind in primitives.CUDNN:
        return race
    if params["unique_indices"]:
        return None
    batched = params["dimension_numbers"].scatter_indices_batching_dims
    indices = math.prod(n for axis, n in enumerate(operands[1].shape[:-1]) if axis not in batched)
    is_exact = race is Race.ROUNDING and not jnp.issubdtype(operands[0].dtype, jnp.inexact)
    return None if indices == 1 or is_exact else race


def with_races_kept(program: Program, on_accelerator: bool) -> Program:
    """Return the program with an op marked as kept wherever a race makes it unsafe to recompute.

    Ops inside nested bodies are not examined. On a CPU the program is returned unchanged.
    """
    if not on_accelerator:
        return program
    ranked: set[int] = set()  # the values that a sort, a `top_k` or the like depends on
    ops = []
    for op in reversed(program.ops):
        is_ranked = not ranked.isdisjoint(op.outputs)
        if is_ranked or op.kind in primitives.RANKINGS:
            ranked.update(op.inputs)
        race = None
        if not (op.kept_because or op.run):
            race = race_of(op.kind, op.params, [program.types[value] for value in op.inputs])
        if must_be_kept(race, on_accelerator=True, steers_choices=is_ranked or not op.backward):
            op = replace(op, kept_because=Reason.UNREPEATABLE)
        ops.append(op)
    return replace(program, ops=ops[::-1])
