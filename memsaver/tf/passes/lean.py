"""Makes ops use less memory: picks kernels with less scratch, and avoids copies of variables."""

import tensorflow as tf

from memsaver.tf.analysis.pricing import Pricing
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit, functions, splice
from memsaver.tf.private import graph_edits, libraries


def share_variable(op: tf.Operation, slot: int) -> None:
    """Switch off copy-on-read for the variable at this input, just before the op runs.

    A sparse access switches it on. See `analysis/variables.py`.
    """
    undo = edit.make_op("DisableCopyOnRead", [op.inputs[slot]], {}, origin=op, name="share")
    graph_edits.set_control_inputs(undo, op.control_inputs)
    graph_edits.add_control_input(op, undo)


def use_lean_kernels(
    run: tf.Operation, priced: tf.Operation, shapes: Shapes, pricing: Pricing
) -> None:
    """Switch `run`, or the convolution gradients that it calls, to kernels with less scratch.

    `priced` is the op that `shapes` and `pricing` know, and `run` is that op or a copy of it.
    Called functions are copied before they are edited, so their other callers are not affected.
    """
    if run.type not in functions.CALLERS:
        graph_edits.use_lean_convolution_kernel(run)
        return
    for attribute, _ in functions.function_attributes(run.type):
        value = priced.node_def.attr[attribute]
        for entry in value.list.func or [value.func]:
            function = functions.function_named(entry.name, priced.graph)
            inside = shapes.inside(priced, function)
            if heavy := [
                op for op in function.ops if pricing.of(op, inside).cost.plain_extra_scratch_bytes
            ]:
                body = splice.copy_of(function, run.graph)
                for op in heavy:
                    copy = body.get_operation_by_name(f"{splice.COPY_SCOPE}/{op.name}")
                    use_lean_kernels(copy, op, inside, pricing)
                entry.name = libraries.register(body)
        graph_edits.set_attr(run, attribute, value)
