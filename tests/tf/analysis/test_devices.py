import os
import subprocess
import sys

import pytest
import tensorflow as tf

import memsaver
from memsaver import planning
from memsaver.machine import host
from memsaver.tf.analysis import devices
from memsaver.tf.analysis.pricing import Pricing
from memsaver.tf.analysis.shapes import Shapes
from tests.helpers.steps import X, tape_step

PLAIN_ALLOCATOR = """
import pytest, memsaver
from tests.helpers import steps
for options in ({"budget": "device"}, {"costs": "profile"}):
    step = memsaver.function(steps.tape_step, **options)
    steps.assert_close(step(steps.X), steps.tape_step(steps.X))
with pytest.raises(RuntimeError, match="TF_CPU_ALLOCATOR_USE_BFC"):
    memsaver.measure(step, steps.X)
"""


@pytest.mark.slow
def test_only_measuring_needs_an_allocator_that_counts(tmp_path):
    switches = {"TF_CPU_ALLOCATOR_USE_BFC": "false", "TF_ENABLE_ONEDNN_OPTS": "0"}
    environment = os.environ | switches | {"MEMSAVER_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PLAIN_ALLOCATOR]
    subprocess.run(command, env=environment, check=True)
    assert list(tmp_path.iterdir())


def test_a_short_last_batch_keeps_the_first_batchs_device_budget():
    step, budgets = memsaver.function(tape_step, budget="device"), set()
    for rows in (2048, 700):
        step(X[:rows], 4)
        budgets.add(planning.budget_of(memsaver.plan_of(step)))
    assert len(budgets) == 1


def test_a_scope_around_the_call_names_the_device():
    found = []
    with tf.device("/device:GPU:1"):
        tf.function(lambda: found.append(devices.default_device())).get_concrete_function()
    assert found == ["GPU:1"]


@pytest.mark.parametrize(
    ("listing", "mount", "limit", "usage", "cache"),
    [
        ("0::/slurm/job/step", "", "memory.max", "memory.current", "inactive_file"),
        (
            "5:cpu:/\n4:memory:/slurm/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_a_limit_on_any_enclosing_cgroup_counts(tmp_path, listing, mount, limit, usage, cache):
    job = tmp_path / "sys/fs/cgroup" / mount / "slurm/job"
    files = {
        tmp_path / "proc/self/cgroup": listing,
        job / "step" / limit: "max",
        job / limit: "1000",
        job / usage: "700",
        job / "memory.stat": f"anon 500\n{cache} 200",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(host.free_in_cgroups(tmp_path)) == [500]


def test_the_report_names_the_way_round_cudnns_fused_op():
    def step(x):
        state, weights = tf.zeros((1, 64, 128)), tf.zeros(8 * 128 * 129)
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=weights)[0]
        return tape.gradient(h, x)

    plan = memsaver.plan(step, tf.TensorSpec((100, 64, 128)), device="GPU")
    assert "use_cudnn=False" in plan.report()


def seconds_on_a_gpu(product, dtype):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(dtype, (1, 2**14, 2**14))
        op = product(x).op
    pricing = Pricing(devices.target_of("GPU:0"))
    return pricing.of(op, Shapes(graph.get_operations())).cost.seconds


def filter_gradient(x):
    x = x[None]
    return tf.raw_ops.Conv2DBackpropFilter(
        input=x,
        filter_sizes=(1, 1, 2**14, 2**14),
        out_backprop=x,
        strides=(1, 1, 1, 1),
        padding="VALID",
    )


@pytest.mark.parametrize("product", [lambda x: x @ x, filter_gradient])
def test_float32_is_priced_as_tf32_only_while_that_is_enabled(product):
    rounded = seconds_on_a_gpu(product, tf.float32)
    assert rounded == pytest.approx(2 * seconds_on_a_gpu(product, tf.float16), rel=0.01)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        assert seconds_on_a_gpu(product, tf.float32) > 7 * rounded
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)


def test_an_8_bit_product_is_priced_by_its_operands_and_not_its_sums():
    narrow = seconds_on_a_gpu(lambda x: tf.matmul(x, x, output_type=tf.int32), tf.int8)
    assert narrow == pytest.approx(seconds_on_a_gpu(lambda x: x @ x, tf.float16) / 2, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_is_what_a_ulimit_leaves(limit, used):
    program = f"""
import psutil
from memsaver.machine import host
process = psutil.Process()
process.rlimit(psutil.{limit}, [process.memory_info().{used} + 2**26] * 2)
assert 2**25 < min(host.free_by_each_limit()) <= 2**26
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
