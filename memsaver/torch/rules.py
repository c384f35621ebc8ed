"""The table of how each ATen op can be split. Most entries fill in a shared constructor."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

import torch

from memsaver.core.graph import Graph
from memsaver.machine import signatures
from memsaver.machine.costs import Target
from memsaver.machine.labels import Combine, Grouped, Indexed, Labels, Rule
from memsaver.machine.signatures import Shape, Signature, numbered
from memsaver.machine.sliding import Kernel, with_kernels
from memsaver.machine.splittable import Splittable
from memsaver.torch import devices, images, kernels
from memsaver.torch.decompositions import ELEMENTWISE_LOSSES
from memsaver.torch.extract import graph_of
from memsaver.torch.norms import with_open_norms
from memsaver.torch.operands import Operands
from memsaver.torch.operators import formulas_of, triangles_of
from memsaver.torch.program import Op, Program
from memsaver.torch.templates import Slot
from memsaver.torch.tensor_types import TensorType

SIGNATURES: dict[str, Callable[[Operands], Signature | None]] = dict(images.SIGNATURES)


def _rule_of(names: str) -> Callable[[Callable[[Operands], Signature | None]], Callable]:
    def register(function: Callable[[Operands], Signature | None]) -> Callable:
        SIGNATURES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_of(program: Program, op: Op) -> Rule | None:
    """Return the op's split rule, or `None` if it cannot be split."""
    kind, facts = op.kind, op.template.facts
    build = SIGNATURES.get(kind) or SIGNATURES.get(kind.removesuffix("_"))
    if kernels.is_attention(kind):
        build = _attention
    elif not build and torch.Tag.pointwise in facts.tags and facts.is_aten:
        build = _elementwise
    is_usual = (
        not (op.kept_because or op.redraws)
        and op.written in ((), (0,))
        and "out" not in facts.writes
    )
    inputs, outputs = ([program.shape(v) for v in each] for each in (op.inputs, op.outputs))
    is_masked = kind.startswith(("index", "_index")) and any(
        program.types[op.inputs[slot]].dtype in (torch.bool, torch.uint8)
        for slot in op.template.slots("indices")
    )
    if is_masked or not (build and is_usual and outputs and math.prod(outputs[0])):
        return None
    signature = build(Operands(op, inputs, outputs, program.types[op.outputs[0]].dtype))
    return signature.rule(inputs, outputs) if signature else None


def rules_of(program: Program) -> dict[int, Rule]:
    found = enumerate((rule_of(program, op) for op in program.ops), start=1)
    return {node: rule for node, rule in found if rule} if program.may_split else {}


def splittable_of(
    program: Program, graph: Graph, device: str, skips_keys: bool = True
) -> Splittable:
    opened = with_open_norms(program)
    is_opened, program = opened.program is not program, opened.program
    return Splittable(
        graph_of(program, device) if is_opened else graph,
        rules := rules_of(program),
        [kind.shape for kind in program.types],
        [kind.dtype.itemsize for kind in program.types],
        devices.target_of(device),
        scratch_for=functools.partial(_scratch_for, program, devices.target_of(device)),
        origins=opened.origins if is_opened else (),
        comparisons={
            node: [(op.inputs[0], op.inputs[1])]
            for node in rules
            if compares_floats(program, op := program.ops[node - 1])
        },
        formulas=(formulas := formulas_of(program) if skips_keys else {}),
        triangles=triangles_of(program, graph) if formulas else frozenset(),
    )


def _scratch_for(
    program: Program, target: Target, node: int, shapes: Sequence[Shape]
) -> int | None:
    if not (op := program.ops[node - 1]).kind.startswith("convolution"):
        return None
    kinds = map(program.types.__getitem__, (*op.inputs, *op.outputs))
    types = [
        TensorType.contiguous(s, k.dtype, k.device) for s, k in zip(shapes, kinds, strict=True)
    ]
    count = len(op.inputs)
    return kernels.cost_of(op, types[:count], types[count:], target).scratch_bytes


def compares_floats(program: Program, op: Op) -> bool:
    is_test = op.kind in ("eq", "ne") and len(op.inputs) == 2
    return is_test and program.types[op.inputs[0]].dtype.is_floating_point


@_rule_of(
    "_to_copy copy contiguous masked_fill elu elu_backward gelu hardshrink hardshrink_backward "
    "hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward "
    "leaky_relu leaky_relu_backward mish mish_backward softplus softplus_backward softshrink "
    "softshrink_backward floor_divide isinf _prelu_kernel complex polar on_each_pixel"
)
def _elementwise(given: Operands) -> Signature | None:
    if not given.inputs:
        return None
    found = signatures.elementwise(list(map(len, given.inputs)))
    return replace(found, outputs=[*found.outputs] * len(given.outputs))


@_rule_of(" ".join(f"{name} {name}_backward" for name in ELEMENTWISE_LOSSES))
def _unreduced_loss(given: Operands) -> Signature | None:
    return None if given["reduction"] else _elementwise(given)


@_rule_of("full empty")
def _filled(given: Operands) -> Signature:
    return signatures.broadcast(given.outputs[0])


@_rule_of("expand")
def _expanded(given: Operands) -> Signature:
    rank = len(given.outputs[0])
    return signatures.broadcast(given.outputs[0], range(rank - len(given.inputs[0]), rank))


@_rule_of("reshape")
def _reshaped(given: Operands) -> Signature:
    return signatures.reshape(given.outputs[0])


@_rule_of("permute")
def _permuted(given: Operands) -> Signature:
    return signatures.transpose(given.op.template.get("dims"))


@_rule_of("slice")
def _sliced(given: Operands) -> Signature:
    axis = given.axis()
    start, step = given.number("start"), given.number("step")
    found = signatures.parts_of(given.inputs[0], given.outputs, {axis: [start]})
    strided = {axis: Kernel(step, start, start)} if step != 1 else {}
    return with_kernels(found, strided, given.inputs[0], given.outputs[0])


@_rule_of("constant_pad_nd")
def _padded(given: Operands) -> Signature:
    margins, last = given.op.template.get("pad"), len(given.inputs[0]) - 1
    pairs = enumerate(zip(margins[::2], margins[1::2], strict=True))
    starts = {last - at: [before] for at, (before, after) in pairs if before or after}
    return signatures.parts_of(given.outputs[0], given.inputs, starts, joins=True)


@_rule_of("cat")
def _joined(given: Operands) -> Signature | None:
    axis, whole = given.axis(rank=len(given.outputs[0])), given.outputs[0]
    if any(len(part) != len(whole) for part in given.inputs):  # an empty vector joins anything
        return None
    starts = [sum(part[axis] for part in given.inputs[:at]) for at in range(len(given.inputs))]
    return signatures.parts_of(whole, given.inputs, {axis: starts}, joins=True)


@_rule_of("stack")
def _stacked(given: Operands) -> Signature:
    rank = len(given.inputs[0])
    return signatures.stack(rank, given.axis(rank=rank + 1), len(given.inputs))


@_rule_of(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum "
    "cumprod logcumsumexp sort topk glu glu_backward slice_scatter"
)
def _along_an_axis(given: Operands) -> Signature:
    return _apart_from(given, [given.axis()])


def _apart_from(given: Operands, axes: Collection[int]) -> Signature:
    return signatures.along(list(map(len, given.inputs)), axes, outputs=len(given.outputs))


@_rule_of("flip roll")
def _along_axes(given: Operands) -> Signature:
    return _apart_from(given, given.axes("dims"))


@_rule_of("tril triu")
def _triangle(given: Operands) -> Signature:
    return replace(_apart_from(given, ()), in_tiles=False)


@_rule_of("unpack_bits")
def _unpacked(given: Operands) -> Signature:
    return _apart_from(given, [len(given.inputs[0]) - 1])


_COMBINES = {"sum": Combine.SUM, "mean": Combine.SUM, "amax": Combine.MAX, "amin": Combine.MIN}
_COMBINES |= {"any": Combine.MAX, "all": Combine.MIN, "max": Combine.MAX, "min": Combine.MIN}


@_rule_of(
    "sum mean amax amin any all max min argmax argmin logsumexp linalg_vector_norm prod var std "
    "var_mean std_mean"
)
def _reduction(given: Operands) -> Signature | None:
    if len(given.inputs) > 1:
        return _elementwise(given)
    kind, rank = given.op.kind, len(given.inputs[0])
    if kind in ("any", "all") and given["dim"] == ():  # which here means no axis
        return None
    combine = _COMBINES.get(kind) if len(given.outputs) == 1 else None
    found = signatures.reduction(
        rank, given.axes(), combine, keeps_axes=len(given.outputs[0]) == rank
    )
    return replace(found, outputs=[*found.outputs] * len(given.outputs))


_EQUATIONS = {"mm": "ik,kj->ij", "bmm": "bik,bkj->bij", "mv": "ik,k->i", "dot": "k,k->"}
_EQUATIONS |= {"addmm": _EQUATIONS["mm"], "baddbmm": _EQUATIONS["bmm"], "addmv": _EQUATIONS["mv"]}


@_rule_of(" ".join(_EQUATIONS))
def _product(given: Operands) -> Signature | None:
    found = signatures.einsum(
        _EQUATIONS[given.op.kind.removesuffix("_")], list(map(len, given.inputs[-2:]))
    )
    if found is None or len(given.inputs) == 2:
        return found
    # Each chunk of the summed axis would add the bias again.
    (output,), rank = found.outputs, len(given.inputs[0])
    return replace(found, inputs=[output[len(output) - rank :], *found.inputs], uncut=["k"])


@_rule_of("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _row_norm(given: Operands) -> Signature:
    rank, count = len(given.shape("input")), len(given.op.template.get("normalized_shape"))
    rows = numbered(rank, but=range(rank - count, rank))
    inputs = dict.fromkeys(("input", "grad_out", "mean", "rstd"), rows)
    is_backward = given.op.kind.endswith("backward")
    return given.labelled(inputs, [rows] * (1 if is_backward else 3), Combine.SUM)


@_rule_of("native_group_norm native_group_norm_backward")
def _group_norm(given: Operands) -> Signature:
    each, groups = images.only_images(len(given.shape("input"))), (0, None)
    inputs = {"input": each, "grad_out": each, "mean": groups, "rstd": groups}
    is_backward = given.op.kind.endswith("backward")
    return given.labelled(inputs, [each] if is_backward else [each, groups, groups], Combine.SUM)


@_rule_of("image_sums")
def _image_sums(given: Operands) -> Signature:
    rank = len(given.inputs[0])
    found = signatures.reduction(rank, range(2, rank), Combine.SUM, keeps_axes=True)
    return replace(found, inputs=[*found.inputs] * len(given.inputs), outputs=[*found.outputs] * 2)


@_rule_of("native_batch_norm native_batch_norm_backward")
def _frozen_batch_norm(given: Operands) -> Signature | None:
    if given["training"] or given["train"]:
        return None
    pixels = numbered(len(given.shape("input")), but=[1])
    combine = Combine.SUM if given.op.kind.endswith("backward") else None
    return given.labelled({"input": pixels, "grad_out": pixels}, [pixels], combine)


@_rule_of("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def _picked_loss(given: Operands) -> Signature | None:
    scores, is_backward = given.shape("self"), given.op.kind.endswith("backward")
    if len(scores) < 2 or (given["reduction"] == 1 and not is_backward):  # a mean
        return None
    rows = numbered(len(scores), but=[1])
    labels = (rows[0], *rows[2:])
    each = () if given["reduction"] else labels
    inputs = {"self": rows, "target": labels, "grad_output": each}
    found = given.labelled(inputs, [rows] if is_backward else [each], Combine.SUM)
    # A tile masks its halo with zeros, and a masked target would count as class 0.
    return replace(found, in_tiles=is_backward or not given["reduction"])


@_rule_of("embedding")
def _embedding(given: Operands) -> Signature:
    return signatures.gather(2, len(given.inputs[1]), 0)


@_rule_of("index_select")
def _selected(given: Operands) -> Signature | None:
    is_usual = given.inputs[0] and given.inputs[1]
    return signatures.gather(len(given.inputs[0]), 1, given.axis()) if is_usual else None


@_rule_of("embedding_dense_backward")
def _embedding_gradient(given: Operands) -> Signature:
    rows = numbered(len(given.inputs[1]))
    combine = None if given["scale_grad_by_freq"] else Combine.SUM
    return Signature([(*rows, "features"), rows], [(None, "features")], combine)


@_rule_of("gather scatter scatter_add")
def _by_index_of_each_element(given: Operands) -> Signature | None:
    shapes = [*given.inputs, *given.outputs]
    if not all(shapes):
        return None
    differing = [
        axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1
    ]
    return _apart_from(given, [given.axis(), *differing])


@_rule_of("index index_put _index_put_impl")
def _by_indices(given: Operands) -> Signature | None:
    """Label indexing by tensors that stand next to each other, as in `x[:, rows, columns]`."""
    indices, table, is_read = (
        given.op.template.get("indices"),
        given.inputs[0],
        given.op.kind == "index",
    )
    used = [axis for axis, index in enumerate(indices) if isinstance(index, Slot)]
    if not used or used[-1] - used[0] >= len(used):
        return None
    shapes = [given.inputs[indices[axis].index] for axis in used]
    rank, picked = max(map(len, shapes)), math.prod(max(shapes, key=math.prod))
    is_sparse = signatures.is_sparse_lookup(math.prod(table[axis] for axis in used), picked)
    is_summed = given.dtype != torch.bool if is_read else given["accumulate"]
    in_table: list[Hashable] = list(numbered(len(table)))
    in_table[used[0] : used[-1] + 1] = [
        Indexed(axis) if is_sparse and is_summed else None for axis in used
    ]
    rows: Labels = tuple(("row", axis) if is_read else None for axis in range(rank))
    moved = (*in_table[: used[0]], *rows, *in_table[used[-1] + 1 :])
    inputs = [tuple(in_table), *(rows[rank - len(shape) :] for shape in shapes)]
    if is_read:
        return Signature(inputs, [moved], Combine.SUM)
    extra = len(moved) - len(given.inputs[-1])
    return Signature([*inputs, moved[extra:]], [tuple(in_table)]) if extra >= 0 else None


def _attention(given: Operands) -> Signature | None:
    """Label fused attention by batch and by heads, and also by queries if it is not causal."""
    query, key = given.shape("query"), given.shape("key")
    is_backward = given.op.kind.endswith("backward")
    learns_a_bias = is_backward and len(given.outputs) > 3
    if len(query) != 4 or given["dropout_p"] or given["return_debug_mask"] or learns_a_bias:
        return None
    mask_name = "attn_mask" if "attn_mask" in given.op.template.facts.names else "attn_bias"
    mask = given.shape(mask_name) if given.op.template.slots(mask_name) else (1,) * 4
    # An accelerator's kernel pads its statistics, and is told the number of queries.
    by_queries = "for_cpu" in given.op.kind and not given["is_causal"]
    heads = Grouped(key[1]) if key[1] > 1 else "heads"
    queries, keys = (0, heads, "queries" if by_queries else None, None), (0, heads, None, None)
    inputs: dict[str, Labels] = dict.fromkeys(
        ("query", "grad_out", "grad_out_", "out", "logsumexp"), queries
    )
    inputs |= {"key": keys, "value": keys, mask_name: queries[4 - len(mask) :]}
    returns = [queries, keys, keys] if is_backward else [queries] * 2
    return replace(given.labelled(inputs, returns, Combine.SUM), in_tiles=False)
