"""Decides which ops may be recomputed.

An op must be pure according to its `OpDef`, and also be listed in `op_classes.PURE`.
"""

import functools
from collections.abc import Container

import tensorflow as tf

from memsaver.core.graph import Reason
from memsaver.machine.races import must_be_kept
from memsaver.tf.graph import op_classes
from memsaver.tf.graph.backward import makes_gradient
from memsaver.tf.private import op_facts

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
CONDITIONALS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
V1_CONTROL_FLOW = frozenset(
    prefix + name
    for prefix in ("", "Ref")
    for name in ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
)
INPUTS = frozenset({"Const", "Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "FakeParam"})
REPEATABLE = "_memsaver_repeatable"
"""The attribute that marks a conditional with pure branches, which the planner may recompute."""

# These attributes of a call that runs a loop over chunks give its scratch memory and its time.
CHUNKED_SCRATCH, CHUNKED_SECONDS = "_memsaver_scratch_bytes", "_memsaver_seconds"
CHUNKED_LARGEST = "_memsaver_largest_bytes"  # the size of the largest tensor in that scratch
CHUNKED_WASTE = "_memsaver_waste_bytes"  # what the allocator adds to the peak of the loop's body

_SEEDED_BY_ATTRIBUTE = frozenset({"seed", "seed2"})  # FractionalMaxPool is "stateless" with these


@functools.cache
def reason_for_type(op_type: str) -> Reason | None:
    """Return why ops of this type must never be recomputed, or `None` if they are pure on a CPU."""
    definition = op_facts.op_definition(op_type)
    if definition is None:
        return Reason.UNKNOWN
    if op_type in INPUTS:
        return Reason.INPUT
    if op_type in op_classes.CALL_PYTHON:
        return Reason.PYTHON
    if op_type.startswith(op_classes.COLLECTIVE_PREFIXES):
        return Reason.COLLECTIVE
    if op_type.startswith("CudnnRNN"):
        return Reason.FUSED_RNN
    if op_type in LOOPS:
        return Reason.LOOP
    if op_type in CONDITIONALS or op_type in V1_CONTROL_FLOW:
        return Reason.CONDITIONAL
    if any(attr.type in ("func", "list(func)") for attr in definition.attr):
        return Reason.CALL
    arguments = [*definition.input_arg, *definition.output_arg]
    if any(arg.is_ref or arg.type == tf.resource.as_datatype_enum for arg in arguments):
        return Reason.RESOURCE
    if definition.is_stateful or not definition.output_arg:
        return Reason.STATEFUL
    if op_type in op_classes.HIDE_STATE or "Dataset" in op_type:
        return Reason.STATEFUL
    if any(attr.name in _SEEDED_BY_ATTRIBUTE for attr in definition.attr):
        return Reason.UNREPEATABLE
    if op_type in op_classes.UNREPEATABLE | op_classes.DIRECT_A_COMPILER:
        return Reason.UNREPEATABLE
    return None if op_type in op_classes.PURE else Reason.UNCLASSED


def is_chunked(op: tf.Operation) -> bool:
    return op.type in CALLS and op_facts.attribute(op, CHUNKED_SCRATCH) is not None


def may_race(op_type: str, device: str, is_forward: bool = True) -> bool:
    """Whether racing threads make this pure op unsafe to recompute on `device`.

    An empty `device` stands for any visible device, since TensorFlow then chooses one.
    """
    if (race := op_classes.RACES.get(op_type)) is None:
        return False
    kind = tf.DeviceSpec.from_string(device).device_type
    kinds = [kind] if kind else [found.device_type for found in tf.config.get_visible_devices()]
    on_accelerator = any(kind != "CPU" for kind in kinds)
    return must_be_kept(race, on_accelerator=on_accelerator, steers_choices=is_forward)


def is_repeatable_conditional(op: tf.Operation) -> bool:
    return op.type in CONDITIONALS and op_facts.attribute(op, REPEATABLE, False)


def reason_to_keep(op: tf.Operation, device: str | None = None) -> Reason | None:
    """Return why the op must not be recomputed, or `None` if recomputing it is safe.

    `device` is where the op will run, and defaults to the op's own device.
    """
    if reason := reason_for_type(op.type):
        return Reason.CHUNKED if is_chunked(op) else reason
    if op.type in op_classes.RACES and may_race(
        op.type, device or op.device, not makes_gradient(op)
    ):
        return Reason.UNREPEATABLE
    if op_facts.in_v1_control_flow(op):
        return Reason.CONDITIONAL
    for tensor in (*op.inputs, *op.outputs):
        if reason := _reason_for_dtype(tensor.dtype):
            return reason
    return None


def follows_from(constants: Container[tf.Operation], op: tf.Operation) -> bool:
    """Whether the op is a `Const`, or a pure op whose inputs all come from `constants`."""
    return all(tensor.op in constants for tensor in op.inputs) and (
        op.type == "Const" or not reason_to_keep(op)
    )


@functools.cache
def _reason_for_dtype(dtype: tf.DType) -> Reason | None:
    if dtype == tf.resource or dtype != dtype.base_dtype:
        return Reason.RESOURCE
    return Reason.OPAQUE if dtype == tf.variant else None
