import pytest

from memsaver.jax import pool as jax_pool
from memsaver.machine import cards

GIB = 2**30
FRACTION, PREALLOCATE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"
ALLOCATOR, OLD_FRACTION = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_MEM_FRACTION"
FOR_CUDA = cards.withheld_bytes(80 * GIB)


@pytest.fixture(autouse=True)
def default_pool(monkeypatch):
    for name in (FRACTION, OLD_FRACTION, PREALLOCATE, ALLOCATOR, "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "grows_by_default", "withheld"),
    [
        ({}, False, 20 * GIB),
        ({}, True, FOR_CUDA),
        ({FRACTION: "0.5"}, True, 40 * GIB),
        ({OLD_FRACTION: ".5"}, False, 40 * GIB),
        ({PREALLOCATE: "false"}, True, 20 * GIB),
        ({ALLOCATOR: "cuda_async"}, True, 20 * GIB),
        ({ALLOCATOR: "platform"}, False, FOR_CUDA),
        ({"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.5-0.875 --other"}, True, 10 * GIB),
        ({"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.5+", FRACTION: "0.5"}, True, FOR_CUDA),
        ({"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers_in_default_space"}, True, 20 * GIB),
    ],
)
def test_jax_withholds_what_its_pool_cannot_grow_to(
    variables, grows_by_default, withheld, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert jax_pool.withheld_bytes(80 * GIB, grows_by_default) == withheld


@pytest.mark.parametrize(
    ("limit", "pool", "on_card", "grows", "free"),
    [
        pytest.param(60, 60, 19, False, 50 * GIB, id="a fixed pool"),
        pytest.param(60, 16, 4, False, 10 * GIB, id="not preallocated, beside another process"),
        pytest.param(80, 60, 19, True, 69 * GIB, id="a growing pool"),
        pytest.param(80, 60, 2, True, 52 * GIB, id="a growing pool beside another process"),
        pytest.param(80, 60, None, True, 70 * GIB - FOR_CUDA, id="no driver to ask"),
        pytest.param(16, None, None, True, 6 * GIB, id="no pool, as on a TPU"),
    ],
)
def test_jax_counts_only_on_memory_that_its_pool_holds_or_can_get(
    limit, pool, on_card, grows, free
):
    statistics = {"bytes_limit": limit * GIB, "bytes_in_use": 10 * GIB}
    statistics |= {"pool_bytes": pool * GIB} if pool else {}
    assert jax_pool.free_bytes(statistics, on_card and on_card * GIB, grows) == free


def test_without_an_allocators_statistics_the_driver_decides():
    assert jax_pool.free_bytes({}, 7 * GIB, True) == 7 * GIB
    assert jax_pool.free_bytes({}, None, True) is None
