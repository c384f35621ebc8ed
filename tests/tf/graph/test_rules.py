import pytest
import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session

import memsaver
from memsaver.core.graph import Reason
from memsaver.tf.graph import op_classes, rules

# No program holds these: TensorFlow's tests define them, or they have no kernel, or only the
# runtime's own passes make them.
NEVER_TRACED = ("_", "Risc")
OF_TENSORFLOWS_TESTS = frozenset(
    """
    A B Binary CheckPinned ComplexStruct CopyOp FiveFloatOutputs FloatOutput FloatOutputStringOutput
    Foo1 Foo2 Foo3 GetDeadline Int64Output IntAttr IntInputIntOutput IntOutput IntOutputFloatOutput
    KernelLabel KernelLabelRequired ListOutput MixedStruct NIntsOut NIntsOutDefault NPolymorphicOut
    NPolymorphicOutDefault NPolymorphicRestrictOut Namespace>TestStringOutput OpWithDefaultAttr OutT
    OutTypeList OutTypeListRestrict Polymorphic PolymorphicDefaultOut PolymorphicOut Restrict Simple
    SimpleStruct TestStringOutput TwoFloatInputsFloatOutput TwoFloatInputsIntOutput TwoFloatOutputs
    TwoIntOutputs Unary
    """.split()  # noqa: SIM905
)


def registered_ops():
    serialized = pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    return {op.name for op in op_def_pb2.OpList.FromString(serialized).op}


def test_every_op_of_this_tensorflow_is_classed():
    ops = registered_ops() - OF_TENSORFLOWS_TESTS
    assert len(ops) > 1400
    unclassed = [op for op in ops if rules.reason_for_type(op) is Reason.UNCLASSED]
    new = sorted(op for op in unclassed if not op.startswith(NEVER_TRACED))
    assert new == [], "read what their kernels do, and add them to op_classes.py"


def test_no_op_listed_as_pure_is_impure_by_another_rule():
    assert [op for op in op_classes.PURE & registered_ops() if rules.reason_for_type(op)] == []


@pytest.mark.parametrize(
    ("reason", "op_types"),
    [
        (Reason.COLLECTIVE, "XlaReduceScatter DTensorAllReduce DTensorAllGather Relayout"),
        (Reason.STATEFUL, "Batch Unbatch UnbatchGrad InplaceAdd TensorArrayReadV2 RegisterDataset"),
        (Reason.UNREPEATABLE, "ReadFile MatchingFiles ParallelDynamicStitch FractionalMaxPool"),
        (Reason.UNCLASSED, "RiscAdd"),
    ],
)
def test_ops_that_only_look_pure_are_kept(reason, op_types):
    assert {rules.reason_for_type(op) for op in op_types.split()} == {reason}


def scattering_step(x):
    with tf.GradientTape() as tape:
        tape.watch(h := x)
        for _ in range(12):
            h = tf.tensor_scatter_nd_update(h, [[0], [0]], h[1:3])
            h = tf.sin(h)
        loss = tf.reduce_sum(h)
    return tape.gradient(loss, x)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize(("device", "is_repeated"), [("CPU", True), ("GPU", False)])
def test_a_scatter_that_can_race_is_repeated_on_a_cpu_only(device, is_repeated):
    plan = memsaver.plan(
        scattering_step, tf.TensorSpec((512, 128)), checkpoints="speed", device=device
    )
    scatters = [name for name in plan.schedule if name.startswith("TensorScatterUpdate")]
    scatters = [name for name in scatters if "/" not in name]
    assert len(set(scatters)) == 12
    assert (len(scatters) > 12) == is_repeated


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize(("device", "is_repeated"), [("CPU", True), ("GPU", False)])
def test_a_forward_sum_of_segments_is_repeated_on_a_cpu_only(device, is_repeated):
    """On a GPU its rounding differs from run to run, and a sort after it could differ too."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(h := x)
            for _ in range(12):
                h = tf.sin(tf.math.unsorted_segment_sum(h, tf.range(512) // 2, 512))
        return tape.gradient(h, x)

    plan = memsaver.plan(step, tf.TensorSpec((512, 128)), checkpoints="speed", device=device)
    sums = [name for name in plan.schedule if name.startswith("UnsortedSegmentSum")]
    assert (len([name for name in sums if "/" not in name]) > 12) == is_repeated
