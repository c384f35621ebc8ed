"""Changes the sizes in an op's parameters, so that it runs on smaller operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memsaver.jax.program import Op


class Piece(NamedTuple):
    """The part of an operand or a result that one chunk has."""

    shape: tuple[int, ...]
    axis: int | None = None  # along which it is cut, if it is
    whole_size: int = 0  # the size of that axis before the cut


def resized(op: Op, inputs: Sequence[Piece], outputs: Sequence[Piece], lead: int = 0) -> Op:
    """Return the op with the parameters for these pieces.

    `lead` is how much later the piece of a slice's or a pad's result starts than its operand's.
    """
    (shape, axis, _), changed = outputs[0], dict[str, Any]()

    def with_entry(name: str, at: int, entry: Any) -> None:
        changed[name] = (*op.params[name][:at], entry, *op.params[name][at + 1 :])

    if op.kind == "conv_general_dilated":
        kernel = inputs[1]
        if kernel.axis is not None and kernel.axis == op.params["dimension_numbers"].rhs_spec[0]:
            for name in ("feature_group_count", "batch_group_count"):
                groups = op.params[name] * kernel.shape[kernel.axis] // kernel.whole_size
                changed[name] = max(groups, 1)
    elif op.kind == "gather":
        table = inputs[0]
        if table.axis is not None and op.params["slice_sizes"][table.axis] == table.whole_size:
            with_entry("slice_sizes", table.axis, table.shape[table.axis])
    elif axis is None:
        pass
    elif op.kind in ("broadcast_in_dim", "reshape", "dynamic_slice"):
        changed = {k: shape for k in ("shape", "new_sizes", "slice_sizes") if k in op.params}
    elif op.kind == "slice":
        with_entry("start_indices", axis, lead)
        with_entry("limit_indices", axis, lead + shape[axis])
    elif op.kind == "pad":
        with_entry("padding_config", axis, (-lead, shape[axis] - inputs[0].shape[axis] + lead, 0))
    elif op.kind == "split" and axis == op.params["axis"]:
        changed["sizes"] = tuple(piece.shape[axis] for piece in outputs)
    return replace(op, eqn=op.eqn.replace(params=op.params | changed))
