"""Runs a step to measure its peak memory and its time."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memsaver.machine.devices import Measurement
from memsaver.tf.analysis.devices import held_by_allocator
from memsaver.tf.private import xla


def measure(step: Callable[..., Any], *args: Any, runs: int = 3) -> Measurement:
    if not tf.executing_eagerly():
        raise RuntimeError("measure() runs the step, so call it outside tf.function and tf.Graph")
    gpus = tf.config.list_logical_devices("GPU")
    devices = sorted({f"GPU:{gpu.name.rpartition(':')[2]}" for gpu in gpus}) or ["CPU:0"]
    compiled = xla.must_compile(step)
    if not compiled:
        _check_allocator_counts(devices[0])
    step(*args)
    gc.collect()  # older garbage that is freed during a run would make its peak look lower
    if compiled:  # the allocator may keep no statistics
        seconds = statistics.median(seconds_of(lambda: step(*args), devices) for _ in range(runs))
        return Measurement(assigned_bytes(xla.optimized_hlo(step, args, {})), seconds)
    found = [_run_once(lambda: step(*args), devices) for _ in range(runs)]
    peak_bytes = max(m.peak_bytes for m in found)
    return Measurement(peak_bytes, statistics.median(m.seconds for m in found))


def assigned_bytes(hlo: bytes) -> int:
    """Return the bytes of temporaries and results in a compiled module's buffer assignment.

    Raises `RuntimeError` if the module has no buffer assignment.
    """
    if not (buffers := xla.xla_buffers(hlo)):
        raise RuntimeError(
            "XLA compiled the step but gave no buffer assignment, so its peak is unknown on this "
            "device. Leave out the budget, or pass jit_compile=False."
        )
    return sum(
        buffer.size
        for buffer in buffers
        if not (
            buffer.is_entry_computation_parameter or buffer.is_constant or buffer.is_thread_local
        )
    )


def _run_once(call: Callable[[], object], devices: list[str]) -> Measurement:
    memory_info = tf.config.experimental.get_memory_info
    for device in devices:
        _wait_for(device)
        tf.config.experimental.reset_memory_stats(device)
    resident = {device: memory_info(device)["current"] for device in devices}
    seconds = seconds_of(call, devices)
    return Measurement(max(0, *(memory_info(d)["peak"] - resident[d] for d in devices)), seconds)


def seconds_of(call: Callable[[], object], devices: list[str]) -> float:
    began = time.perf_counter()
    call()
    for device in devices:
        _wait_for(device)
    return time.perf_counter() - began


def _wait_for(device: str) -> None:
    """Wait until the device has finished its queued work.

    `sync_devices` is not used, as it would wait for other workers too, and fail.
    """
    with tf.device(device):
        tf.raw_ops.SyncDevice()


def _check_allocator_counts(device: str) -> None:
    with tf.device(device):
        probe = tf.fill([2**18], 1.0)
    if held_by_allocator(device)[0] < probe.shape[0]:
        raise RuntimeError(
            "TensorFlow's CPU allocator is not counting memory. Set the environment variable "
            "TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow starts, and measure again."
        )
