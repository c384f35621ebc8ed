"""Gets a schedule's peak memory from XLA, by compiling a copy of the step."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from memsaver.core.errors import NothingSavedWarning
from memsaver.planning import DeviceSchedule
from memsaver.tf.analysis.extract import Extracted
from memsaver.tf.analysis.measure import assigned_bytes
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import drafts, edit
from memsaver.tf.graph.joint import Joint
from memsaver.tf.passes.rewrite import rewrite
from memsaver.tf.private import eager, graph_edits, op_facts, xla
from memsaver.tf.private.op_facts import FuncGraph

_OPAQUE = (tf.resource, tf.variant, tf.string)


def peak_bytes(
    joint: Joint,
    extracted: Extracted,
    planned: DeviceSchedule,
    captures_of: FuncGraph,
    variables: Sequence[tf.Tensor] = (),
    values: Mapping[str, np.ndarray] | None = None,
) -> int | None:
    """Compile a draft of the step under this schedule, and return the bytes that XLA assigns.

    `captures_of` is the user's graph, which supplies the captured tensors, and `variables` are the
    handles of its variable arguments. `values` gives, by op name, the values that sizes depend on.

    Returns `None` if the step is empty or cannot be compiled here, as when a size depends on a
    value that `values` lacks.
    """
    if not joint.ops:
        return None
    source, shapes = joint.ops[0].graph, extracted.shapes
    draft = drafts.draft_of(source, joint.ops, joint.results)
    copies = draft.copies.copies
    given = {
        new: shapes.of(old.outputs[0]) for old, new in copies.items() if new.type == "Placeholder"
    }
    captured = {inner.op.name: _eager(outer) for outer, inner in op_facts.captures(captures_of)}
    handles = [
        t
        for t in op_facts.listed_inputs(captures_of)
        if t.dtype == tf.resource and op_facts.variable_dtype(t) and t.op.name not in captured
    ]
    if len(handles) == len(variables):
        captured.update(zip((t.op.name for t in handles), map(_eager, variables), strict=True))
    # The compiler cannot be handed an iterator, a table or a list, even one that nothing reads.
    unread = {
        t.op for t in draft.graph.inputs if t.dtype in _OPAQUE and not _is_read(t, draft.graph)
    }
    edit.hide(draft.graph, unread)
    inputs = [tensor for tensor in draft.graph.inputs if tensor.op not in unread]
    known = {t.op: value for t in inputs if (value := captured.get(t.op.name)) is not None}
    arguments = [tensor for tensor in inputs if tensor.op not in known]
    if any(tensor.dtype in _OPAQUE for tensor in arguments):
        return None
    specs = [tf.TensorSpec(given[tensor.op], tensor.dtype) for tensor in arguments]
    draft.graph.inputs = [*arguments, *(op.outputs[0] for op in known)]

    ops = [copies[op] for op in extracted.ops]
    on_draft = dataclasses.replace(
        extracted,
        ops=ops,
        tensors=[draft.copies[tensor] for tensor in extracted.tensors],
        shapes=Shapes(ops, given),
    )
    with warnings.catch_warnings():  # the rewrite of the user's graph gives these warnings
        warnings.simplefilter("ignore", NothingSavedWarning)
        rewrite(on_draft, planned)
    for op in draft.graph.get_operations():
        if values and op.name in values:
            _make_constant(op.outputs[0], values[op.name])
    with eager.eager_mode(), tf.device(extracted.step.device):
        try:
            return assigned_bytes(xla.optimized_hlo_of_graph(draft.graph, specs, [*known.values()]))
        except (ValueError, tf.errors.OpError):
            return None


def _make_constant(tensor: tf.Tensor, value: np.ndarray) -> None:
    """Make every reader of the tensor read a constant instead.

    In a real call, XLA gets the value of each argument that a size depends on. When it compiles
    from `TensorSpec`s, it does not.
    """
    with tensor.graph.as_default():
        constant = tf.constant(value, tensor.dtype)
    for reader in tensor.consumers():
        for index, read in enumerate(reader.inputs):
            if read is tensor:
                graph_edits.replace_input(reader, index, constant)


def _is_read(tensor: tf.Tensor, graph: FuncGraph) -> bool:
    return bool(edit.consumers(tensor.op)) or any(output is tensor for output in graph.outputs)


def _eager(tensor: tf.Tensor) -> tf.Tensor | None:
    """Return the eager tensor that a captured tensor stands for, or `None` if there is none."""
    while tf.is_symbolic_tensor(tensor):
        found = [outer for outer, inner in op_facts.captures(tensor.graph) if inner is tensor]
        if not found:
            return None
        (tensor,) = found
    return tensor
