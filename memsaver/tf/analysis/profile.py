"""Implements `costs="profile"`: times each distinct op on its own, and caches the time on disk."""

import functools
import os
import platform
from collections.abc import Hashable

import tensorflow as tf

from memsaver.core import cache
from memsaver.tf.analysis.devices import details_of
from memsaver.tf.analysis.measure import seconds_of
from memsaver.tf.analysis.shapes import Shapes, attributes
from memsaver.tf.private import eager

_RUNS = 5  # timed runs of each op, of which the second fastest counts


def hardware_of(device: str) -> Hashable:
    """Return a cache key for the hardware and the settings that a kernel's time depends on.

    Raise `ValueError` if this machine has no such device.
    """
    kind = device.partition(":")[0]
    present = [d.name for d in tf.config.list_logical_devices(kind)]
    if not any(name.endswith(f":{device}") for name in present):
        # TensorFlow would run the op on another device, and say nothing.
        raise ValueError(
            f'costs="profile" times ops on {device}, and this machine has no such device. '
            'Plan where the step will run, or use costs="model".'
        )
    if kind == "CPU":
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        return tf.__version__, kind, platform.node(), os.cpu_count(), threads, eager.uses_onednn()
    details = details_of(device) or {}
    is_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    return tf.__version__, kind, tuple(sorted(details.items())), is_tf32


class Profiler:
    def __init__(self, device: str) -> None:
        self._device, self._hardware = device, hardware_of(device)
        self._known: dict[str, float | None] = {}

    def seconds(self, op: tf.Operation, shapes: Shapes) -> float | None:
        """Return the measured time of a pure op, or `None` if it fails on made-up inputs."""
        values = [shapes.value(t) if t.dtype.is_integer else None for t in op.inputs]
        inputs = [
            (shapes.of(tensor), None if value is None else value.tolist())
            for tensor, value in zip(op.inputs, values, strict=True)
        ]
        key = repr((self._hardware, op.type, attributes(op), inputs))
        if key not in self._known:
            self._known[key] = cache.load("seconds", key)
            if self._known[key] is None:
                self._known[key] = self._run(op, inputs)
                cache.store("seconds", key, self._known[key])
        return self._known[key]

    def _run(self, op: tf.Operation, inputs: list[tuple]) -> float | None:
        with eager.eager_mode(), eager.unrecorded(), tf.device(self._device):
            try:
                tensors = [
                    _made_up(t.dtype, *given) for t, given in zip(op.inputs, inputs, strict=True)
                ]
                run = functools.partial(eager.run_eagerly, op, tensors)
                run()
            except tf.errors.OpError:
                return None
            return sorted(seconds_of(run, [self._device]) for _ in range(_RUNS))[1]


def _made_up(dtype: tf.DType, shape: tuple[int, ...], value: object) -> tf.Tensor:
    if value is not None:
        return tf.constant(value, dtype, shape)
    if dtype.is_floating or dtype.is_bool:
        # Stateless, so that the user's own random numbers stay as they were.
        noise = tf.random.stateless_uniform(shape, (0, 0), 0.1, 1.0)
        return noise > 0.5 if dtype.is_bool else tf.cast(noise, dtype)
    return tf.zeros(shape, dtype)
