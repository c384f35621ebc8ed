import jax
import jax.numpy as jnp
import pytest

import memsaver
from memsaver.jax import devices
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.machine.accelerators import H100


def seconds(product, dtype="float32", device="GPU:0"):
    x = jax.ShapeDtypeStruct((2**15, 2**15), dtype)
    program = flatten(jax.make_jaxpr(lambda a, b: product(a, b))(x, x))
    return extract(program, CompileContext(device)).step.graph.seconds


def dot(precision):
    return lambda a, b: jax.lax.dot(a, b, precision=precision)


@pytest.mark.parametrize(
    ("dtype", "precision", "times_bfloat16"),
    [
        ("float32", None, 2),
        ("float32", "high", 2),
        ("float32", "highest", 989 / 67),
        ("float32", ("default", "highest"), 989 / 67),
        ("bfloat16", "highest", 1),
        ("int8", None, 0.5),
        ("float8_e4m3fn", None, 0.5),
        ("float32", "BF16_BF16_F32", 1),
        ("float32", "BF16_BF16_F32_X6", 6),
        ("float32", "TF32_TF32_F32_X3", 6),
        ("float32", jax.lax.DotAlgorithmPreset.DEFAULT, 2),
        ("float32", jax.lax.DotAlgorithm(jnp.float16, jnp.float16, jnp.float32), 1),
    ],
)
def test_a_product_is_priced_by_its_type_and_its_precision(dtype, precision, times_bfloat16):
    ratio = seconds(dot(precision), dtype) / seconds(dot(None), "bfloat16")
    assert ratio == pytest.approx(times_bfloat16, rel=0.01)


def test_the_default_matmul_precision_counts_for_products_and_convolutions():
    def convolve(a, b):
        return jax.lax.conv(a[..., None], b[..., None], (1,), "VALID")

    for product in (jnp.matmul, convolve):
        with jax.default_matmul_precision("float32"):
            exact = seconds(product)
        assert exact > 5 * seconds(product)


def test_high_precision_takes_three_passes_on_a_tpu():
    ratio = seconds(dot("high"), device="TPU:0") / seconds(dot(None), device="TPU:0")
    assert ratio == pytest.approx(3, rel=0.01)


def test_a_gpu_that_is_not_here_is_priced_as_an_h100_and_has_no_free_memory():
    assert devices.target_of("GPU:1").accelerator == H100
    with pytest.raises(ValueError, match="give a size"):
        devices.free_bytes(devices.local_devices("GPU:0"))


def test_only_the_cpu_devices_of_a_step_share_the_hosts_memory():
    here = devices.local_devices("CPU:0")
    assert len(here) == 4
    assert devices.free_bytes(here[:1]) / devices.free_bytes(here) == pytest.approx(4, rel=0.3)


def test_a_device_without_statistics_asks_for_a_budget_in_bytes():
    device = jax.devices()[0]
    assert device.memory_stats() is None
    with pytest.raises(ValueError, match="give a size"):
        devices.free_on_accelerator(device, is_shared=False)


def test_the_report_says_that_an_absent_gpu_may_run_another_graph():
    step, x = jax.grad(lambda x: jnp.sin(x @ x).sum()), jnp.ones((64, 64))
    assert "No GPU was present" in memsaver.plan(step, x, device="gpu").report()
    assert "GPU" not in memsaver.plan(step, x).report()
