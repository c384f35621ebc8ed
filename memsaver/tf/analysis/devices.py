"""Finds the device that a step runs on, and how much memory it has free."""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from memsaver.machine import cards, host
from memsaver.machine.accelerators import accelerator_named
from memsaver.machine.costs import Target
from memsaver.machine.devices import usable_bytes
from memsaver.planning.supervision import Reading
from memsaver.tf.private import eager, watching


def default_device() -> str:
    """Where TensorFlow puts an op that names no device."""
    return device_of(
        watching.device_scope(), "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
    )


@functools.cache
def device_of(placement: str, default: str) -> str:
    """Convert a device string to the form "GPU:1". Return `default` if it has no device type."""
    spec = tf.DeviceSpec.from_string(placement)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else default


def is_present(device: str) -> bool:
    return bool(tf.config.get_visible_devices(device.partition(":")[0]))


def may_move_to_gpu(op: tf.Operation) -> bool:
    """Return whether the op is unplaced on a machine that has a GPU.

    A function that is traced under a CPU device scope may later be called under a GPU one.
    """
    return not op.device and is_present("GPU")


def target_of(device: str, compiled: bool = False) -> Target:
    is_gpu = not device.startswith("CPU")
    onednn = eager.uses_onednn() and not is_gpu
    details = details_of(device) if is_gpu else None
    name = None if details is None else details.get("device_name", "")
    return Target(is_gpu, onednn, compiled, is_auto_clustered(device), accelerator_named(name))


def details_of(device: str) -> dict[str, Any] | None:
    """Return TensorFlow's details of the hardware behind a device, or `None` if it is absent."""
    kind, _, index = device.partition(":")
    behind_each = [
        card
        for card in tf.config.get_visible_devices(kind)
        for _ in tf.config.get_logical_device_configuration(card) or [card]
    ]
    if int(index or 0) >= len(behind_each):
        return None
    return tf.config.experimental.get_device_details(behind_each[int(index or 0)])


def is_auto_clustered(device: str) -> bool:
    """Return whether XLA auto-clustering is on for this device, and so compiles parts of graphs."""
    flags = os.environ.get("TF_XLA_FLAGS", "")
    by_flag = re.search(r"--tf_xla_auto_jit=(?:single-gpu\()?([12]|fusible)", flags)
    is_allowed = not device.startswith("CPU") or re.search(
        r"--tf_xla_cpu_global_jit(?!=[f0])", flags
    )
    return bool(is_allowed and (by_flag or tf.config.optimizer.get_jit()))


def free_bytes(device: str) -> int:
    """Return the bytes that a step may allocate on the device without running out of memory.

    Raises `ValueError` for an accelerator that is absent or reports no memory limit.
    """
    with eager.eager_mode():
        is_cpu = device.startswith("CPU")
        if not is_cpu and not tf.config.get_visible_devices("GPU"):
            raise ValueError('budget="device" needs the device, and there is no GPU: give a size')
        in_use, pooled = held_by_allocator(device)
        free = _free_on_host(in_use, pooled) if is_cpu else _free_on_card(device, in_use, pooled)
    return usable_bytes(free)


def held_by_allocator(device: str) -> tuple[int, int]:
    """Return the allocator's bytes in use, and the freed bytes that it keeps in its pool.

    The second is estimated as its peak minus its current use. Both are 0 if the allocator keeps no
    statistics.
    """
    try:
        info = tf.config.experimental.get_memory_info(device)
    except ValueError:  # the plain CPU allocator neither counts nor keeps anything
        return 0, 0
    return info["current"], info["peak"] - info["current"]


def _free_on_host(in_use: int, pooled: int) -> int:
    """Return the free host memory under the tightest limit.

    The limits are those of the machine, the container, the address space and TensorFlow's
    allocator.
    """
    limits = [free + pooled for free in host.free_by_each_limit()]
    if most := _cpu_allocator_limit():
        limits.append(most - in_use)
    return min(limits)


def _free_on_card(device: str, in_use: int, pooled: int) -> int:
    attributes = eager.attributes_of(device)
    if not attributes.memory_limit:
        raise ValueError(
            f'budget="device" needs a memory limit, and the plugin for {device} reports none: '
            "give a size"
        )
    free = attributes.memory_limit - in_use
    # The limit is what was free when TensorFlow started. With memory growth on, the allocator has
    # not claimed all of that yet, and another process may have taken some.
    bus = re.search(r"pci bus id: ([\w:.]+)", attributes.physical_device_desc)
    if bus and _pool_grows() and (on_card := cards.free_bytes(bus[1])) is not None:
        return min(free, on_card + pooled)
    return free


def _pool_grows() -> bool:
    if forced := os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH"):
        return forced == "true"
    gpus = tf.config.get_visible_devices("GPU")
    return any(map(tf.config.experimental.get_memory_growth, gpus))


def allocator_of(device: str) -> str:
    """Return the device whose allocator serves this one. All logical CPUs share one allocator."""
    return "CPU:0" if device.startswith("CPU") else device


def allocator_readings(devices: Iterable[str]) -> dict[str, Reading]:
    """Return the bytes in use and the peak for each device's allocator, if it keeps statistics."""
    held = {name: held_by_allocator(name) for name in map(allocator_of, devices)}
    return {
        name: Reading(in_use, in_use + pooled)
        for name, (in_use, pooled) in held.items()
        if in_use + pooled
    }


def left_under_limit(device: str) -> int | None:
    """Return how many more bytes the allocator can hand out, or `None` if no limit is known."""
    if not is_present(device):
        return None
    is_cpu = device.startswith("CPU")
    limit = _cpu_allocator_limit() if is_cpu else eager.attributes_of(device).memory_limit
    return limit - held_by_allocator(device)[0] if limit else None


def _cpu_allocator_limit() -> int | None:
    if eager.uses_onednn():
        return int(os.environ.get("TF_MKL_ALLOC_MAX_BYTES") or 0) or None
    if os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true"):
        return int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", 2**16)) * 2**20
    return None
