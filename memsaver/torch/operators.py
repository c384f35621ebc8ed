"""The table of what each ATen op of an attention computes. See `machine/operators.py`."""

import torch

from memsaver.core.graph import Graph
from memsaver.machine.operators import Formula, Operator, triangles_in
from memsaver.torch.program import Op, Program
from memsaver.torch.templates import Slot

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Each entry has the kinds of ops, their operator, and the arguments that are its operands.
_TABLE = (
    ("reshape permute expand clone _to_copy", Operator.COPY, "self"),
    ("neg", Operator.NEGATE, "self"),
    ("add", Operator.ADD, "self other"),
    ("sub", Operator.SUBTRACT, "self other"),
    ("rsub", Operator.SUBTRACT, "other self"),
    ("mul logical_and bitwise_and", Operator.MULTIPLY, "self other"),
    ("div", Operator.DIVIDE, "self other"),
    ("where", Operator.SELECT, "condition self other"),
    ("masked_fill", Operator.SELECT, "mask value self"),
    ("tanh", Operator.TANH, "self"),
    ("tanh_backward", Operator.TANH_GRADIENT, "output grad_output"),
    ("mm bmm", Operator.CONTRACT, "self mat2"),
    ("sum", Operator.CONTRACT, "self"),
    ("_softmax _safe_softmax", Operator.SOFTMAX, "self"),
    ("_softmax_backward_data", Operator.SOFTMAX_GRADIENT, "output grad_output"),
)
_ENTRIES = {kind: (op, names.split()) for kinds, op, names in _TABLE for kind in kinds.split()}


def formulas_of(program: Program) -> dict[int, Formula]:
    """Return the formulas of a program's nodes, or none at all if it has no softmax."""
    if not any(op.kind in ("_softmax", "_safe_softmax") for op in program.ops):
        return {}
    found = enumerate((_formula_of(program, op) for op in program.ops), start=1)
    return {node: formula for node, formula in found if formula}


def triangles_of(program: Program, graph: Graph) -> frozenset[int]:
    """Return the causal masks that the program makes itself. One in a buffer counts as data."""
    makers, spoilers = set(), {0}
    for node, op in enumerate(program.ops, start=1):
        kind = op.kind.removesuffix("_")
        compares = kind in ("lt", "le", "gt", "ge") and len(op.inputs) == 2
        if op.kept_because or op.redraws or kind in ("logical_or", "bitwise_or"):
            spoilers.add(node)
        elif kind in ("tril", "triu") or (compares and all(map(program.shape, op.inputs))):
            makers.add(node)
    return triangles_in(graph.nodes, makers, spoilers)


def _formula_of(program: Program, op: Op) -> Formula | None:
    kind, get = op.kind.removesuffix("_"), op.template.get
    if kind in ("full", "scalar_tensor"):
        is_zero = get("fill_value", get("s")) == 0 and not program.shape(op.outputs[0])
        return Formula(Operator.ZEROS, ()) if is_zero else None
    if kind not in _ENTRIES or get("alpha", 1) != 1 or get("rounding_mode"):
        return None
    operator, names = _ENTRIES[kind]
    arguments, made = list(map(get, names)), program.types[op.outputs[0]]
    if not all(isinstance(each, Slot | int | float) for each in arguments):
        return None
    has_axis = operator in (Operator.SOFTMAX, Operator.SOFTMAX_GRADIENT)
    if has_axis and not (made.shape and get("dim") in (-1, len(made.shape) - 1)):
        return None
    read = [program.types[value] for value in op.inputs]
    if any(each.device != made.device and each.shape for each in read):
        return None
    if made.dtype == torch.bool:
        is_logic = operator in (Operator.COPY, Operator.MULTIPLY)
        is_exact = is_logic and all(isinstance(each, Slot) for each in arguments)
        is_exact = is_exact and all(each.dtype == torch.bool for each in read)
    else:
        # Only a copy may round an operand. Any other op would do that before it computes.
        is_exact = made.dtype in _FLOATS and all(
            each.dtype in (torch.bool, *_FLOATS)
            and (kind == "_to_copy" or torch.promote_types(each.dtype, made.dtype) == made.dtype)
            for each in read
        )
        is_exact = is_exact and not kind.endswith("_and")
    operands = tuple(each.index if isinstance(each, Slot) else float(each) for each in arguments)
    return Formula(operator, operands) if is_exact else None
