"""Gives the convolutions in a loop the layout that XLA's fast kernel on a CPU takes.

XLA transposes them itself only outside loops (conv_canonicalization.cc). In a loop, a gradient's
convolution otherwise runs as plain nested loops, about twenty times slower.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from memsaver.jax.program import Op, Program


def with_fast_convolutions(body: Program) -> Program:
    def changed(op: Op) -> Op:
        is_convolution = op.kind == "conv_general_dilated" and not op.run
        return replace(op, run=functools.partial(_channels_last, op)) if is_convolution else op

    return replace(body, ops=list(map(changed, body.ops)))


def _channels_last(op: Op, images: Any, kernel: Any) -> list[Any]:
    given, last = op.params["dimension_numbers"], images.ndim - 1
    usual = (0, last, *range(1, last))
    wanted = lax.ConvDimensionNumbers(usual, (last, last - 1, *range(last - 1)), usual)

    def moved(array: Any, old: Sequence[int], new: Sequence[int]) -> Any:
        return lax.transpose(array, [old[role] for role in np.argsort(new)])

    params: dict[str, Any] = op.params | {"dimension_numbers": wanted}
    if sharding := params.get("out_sharding"):
        spec = [*sharding.spec, *[None] * images.ndim]
        axes = (spec[given.out_spec[role]] for role in np.argsort(usual))
        params["out_sharding"] = sharding.update(spec=type(sharding.spec)(*axes))
    convolution = replace(op, eqn=op.eqn.replace(params=params))
    (made,) = convolution(*map(moved, (images, kernel), given, wanted))
    return [moved(made, wanted.out_spec, given.out_spec)]
