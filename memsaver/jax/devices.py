"""Reading the kind, the matmul precision and the free memory of JAX's devices."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from memsaver.jax import pool
from memsaver.machine import cards, host
from memsaver.machine.accelerators import Precision, accelerator_named, precision_of
from memsaver.machine.costs import Target
from memsaver.machine.devices import usable_bytes

# From this version on, jaxlib asks XLA for the pool "0.75+", which may grow past 75% of the card
# (`generate_pjrt_gpu_plugin_options`).
_POOL_GROWS_BY_DEFAULT = jax.__version_info__ >= (0, 12, 1)
_OPERANDS_OF_PRESETS = {  # keyed by the start of a `DotAlgorithmPreset`'s name
    "ANY": Precision.FLOAT8,
    "F16": Precision.FLOAT16,
    "BF16": Precision.BFLOAT16,
    "TF32": Precision.FAST_FLOAT32,
    "F32": Precision.FLOAT32,
    "F64": Precision.FLOAT64,
}
# How many passes a TPU takes for a float32 matrix product at `Precision.HIGH`.
_PASSES_OF_HIGH_ON_A_TPU = 3


def local_devices(device: str) -> Sequence[Any]:
    """Return this process's devices on the platform of a name like "GPU:0". There may be none."""
    try:
        return jax.local_devices(backend=device.partition(":")[0].lower())
    except RuntimeError:
        return []


def is_present(device: str) -> bool:
    return device.startswith("CPU") or bool(local_devices(device))


@functools.cache
def target_of(device: str) -> Target:
    """Return the `Target` with which op costs are estimated on the device of this name."""
    if device.startswith("CPU"):
        return Target(compiled=True)
    here, index = local_devices(device), int(device.partition(":")[2] or 0)
    kind = here[min(index, len(here) - 1)].device_kind if here else None
    return Target(is_gpu=True, compiled=True, accelerator=accelerator_named(kind))


def multiplied_in(dtype: Any, asked: Any, device: str) -> tuple[Precision, int]:
    """Return the number format that a matrix product multiplies in, and how many passes it takes.

    `asked` is the primitive's `precision`, into which JAX has put the default matmul precision.
    """
    if isinstance(asked, jax.lax.DotAlgorithm):
        rounded = np.dtype(asked.lhs_precision_type)
        return precision_of(rounded.name, rounded.itemsize, False), asked.num_primitive_operations
    if isinstance(asked, jax.lax.DotAlgorithmPreset) and asked.name != "DEFAULT":
        passes = re.search(r"_X(\d+)$", asked.name)
        operands = _OPERANDS_OF_PRESETS.get(asked.name.partition("_")[0], Precision.FLOAT32)
        return operands, int(passes[1]) if passes else 1
    levels = asked if isinstance(asked, tuple) else (asked,)
    found = precision_of(dtype.name, dtype.itemsize, jax.lax.Precision.HIGHEST not in levels)
    is_high = found is Precision.FAST_FLOAT32 and jax.lax.Precision.HIGH in levels
    return found, _PASSES_OF_HIGH_ON_A_TPU if is_high and device.startswith("TPU") else 1


def withheld_bytes(card_bytes: int) -> int:
    """Return how many bytes of a GPU of this size JAX's allocator will not hand out."""
    return pool.withheld_bytes(card_bytes, _POOL_GROWS_BY_DEFAULT)


def free_bytes(devices: Collection[Any]) -> int:
    """Return how many bytes a step may allocate on each device, going by the fullest local one.

    Raises `ValueError` if none of `devices` belongs to this process, as when the step is planned
    for a device that this machine lacks.
    """
    own = [each for each in devices if each.process_index == each.client.process_index()]
    if not own:
        raise ValueError('budget="device" needs the device, and it is not here: give a size')
    if own[0].platform == "cpu":  # these share the host's memory
        return usable_bytes(min(host.free_by_each_limit()) // len(own))
    is_shared = len(own) < len(devices)
    return usable_bytes(min(free_on_accelerator(each, is_shared) for each in own))


def free_on_accelerator(device: Any, is_shared: bool) -> int:
    """Return the free bytes on a GPU or a TPU, according to its allocator and its driver.

    `is_shared` says that other processes run the step too, and must make the same plan. The
    driver's figure differs from host to host, so it is then used only if the allocator has none.
    Raises `ValueError` if neither has a figure.
    """
    try:
        statistics = device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:  # a compile-only device, or a plugin with no statistics
        statistics = {}
    on_card = None
    if device.platform == "gpu" and not (is_shared and statistics.get("bytes_limit")):
        bus = cards.pci_bus_id(getattr(device, "local_hardware_id", None))
        on_card = cards.free_bytes(bus) if bus else None
    free = pool.free_bytes(statistics, on_card, _POOL_GROWS_BY_DEFAULT)
    if free is None:
        raise ValueError(
            f'budget="device" needs to know the free memory of {device}, and neither its allocator '
            "nor its driver tells: give a size"
        )
    return free
