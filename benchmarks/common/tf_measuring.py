"""Peak memory, time and exactness of TensorFlow steps, read without memsaver's help."""

import gc
import os
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

import memsaver
from benchmarks.common import results
from benchmarks.common.results import Row
from benchmarks.methods import tf_steps
from benchmarks.models.tf_workloads import Workload
from memsaver import planning

# Without oneDNN only this allocator keeps statistics. TensorFlow reads it at its first op.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
tf.get_logger().setLevel("ERROR")  # it mistakes one step for each method for retracing


def gpu_name() -> str | None:
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return None
    return tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")


def machine() -> dict[str, Any]:
    return results.describe_machine(gpu_name())


def route(xla: bool = False, note: str = "") -> str:
    source = "XLA's buffer assignment" if xla else "the allocator"
    device = results.device_in_words(machine())
    return f"Run by TensorFlow on {device}; peaks from {source}. {note}".strip()


class Meter:
    """The allocator's peak and the time, from each `start` to the next `stop`."""

    def __init__(self) -> None:
        self.device = "GPU:0" if gpu_name() else "CPU:0"
        self.peaks: list[int] = []
        self.seconds: list[float] = []

    def start(self) -> None:
        tf.test.experimental.sync_devices()
        tf.config.experimental.reset_memory_stats(self.device)
        self.resident_bytes = tf.config.experimental.get_memory_info(self.device)["current"]
        self._began = time.perf_counter()

    def stop(self) -> None:
        tf.test.experimental.sync_devices()
        self.seconds.append(time.perf_counter() - self._began)
        peak_bytes = tf.config.experimental.get_memory_info(self.device)["peak"]
        self.peaks.append(peak_bytes - self.resident_bytes)
        if len(self.peaks) == 1:
            gc.collect()  # tracing leaves garbage, and freeing it mid-step would lower a peak

    def fill(self, row: Row, plain: Row | None) -> None:
        """The first run traces and tunes, so it counts only as the first call."""
        row.first_call_seconds = self.seconds[0]
        row.peak_bytes = max(self.peaks[1:])
        row.set_times(self.seconds[1:], plain)


class FitMeter(keras.callbacks.Callback):
    """A `Meter` around every training step of `fit`."""

    def __init__(self) -> None:
        super().__init__()
        self.meter = Meter()
        self.losses: list[float] = []  # as Keras logs them: the epoch's mean so far

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.meter.start()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.meter.stop()
        self.losses.append(float(logs["loss"]))

    def row(self, method: str, plain: Row | None = None) -> Row:
        row = Row(method, losses=self.losses)
        self.meter.fill(row, row if method == "plain" else plain)
        row.set_prediction(tf_steps.plan_of(self.model))
        return row


def lower_bound_bytes(plan: memsaver.Plan) -> int:
    """What the largest single op, or the gradients, take under any schedule."""
    return planning.summary_of(plan).lower_bound_bytes


class Variant:
    """One method's step on a workload, and what has been measured of it."""

    def __init__(self, work: Workload, step: Any, xla: bool) -> None:
        self.work, self.step, self.xla = work, step, xla
        self.meter = Meter()
        self._assigned_bytes: int | None = None

    def run(self) -> Any:
        self.meter.start()
        returned = self.step(self.work.x, self.work.y)
        self.meter.stop()
        return returned

    def peak_bytes(self) -> int:
        """Under XLA, the buffer assignment's figure, which the allocator's overstates."""
        if not self.xla:
            return max(self.meter.peaks[1:] or self.meter.peaks)
        if self._assigned_bytes is None:
            compiler_ir = self.step.experimental_get_compiler_ir(self.work.x, self.work.y)
            hlo = hlo_pb2.HloProto.FromString(compiler_ir(stage="optimized_hlo_proto_serialized"))
            self._assigned_bytes = 0
            for buffer in hlo.buffer_assignment.buffer_allocations:
                is_resident = buffer.is_entry_computation_parameter or buffer.is_constant
                self._assigned_bytes += 0 if is_resident or buffer.is_thread_local else buffer.size
        return self._assigned_bytes

    def fill(self, row: Row, plain: Row | None) -> None:
        self.meter.fill(row, plain)
        row.peak_bytes = self.peak_bytes()
        row.set_prediction(tf_steps.plan_of(self.step))


class Comparison:
    """Methods side by side on one workload. Plain backpropagation is the first."""

    def __init__(self, work: Workload, xla: bool) -> None:
        self.work, self.xla = work, xla
        self.rows: dict[str, Row] = {}
        self.variants: dict[str, Variant] = {}
        self._initial_state = _arrays(work.state)
        self._plain: tuple[list[np.ndarray], list[np.ndarray]] | None = None
        self.add("plain")

    def add(self, method: str) -> None:
        """Make the method's first call from the initial state, and compare it with plain."""
        if method in self.rows:
            return
        print(f"tracing {method}", file=sys.stderr, flush=True)
        row = self.rows[method] = Row(method)
        for variable, value in zip(self.work.state, self._initial_state, strict=True):
            variable.assign(value)
        try:
            variant = Variant(self.work, tf_steps.make_step(self.work, method, self.xla), self.xla)
            gradients, state = _arrays(variant.run()), _arrays(self.work.state)
        except (tf_steps.NotApplicable, memsaver.BudgetError) as error:
            row.failure = tf_steps.refusal(error)
            return
        self.variants[method] = variant
        if self._plain is None:
            self._plain = gradients, state
        else:
            row.gradient_error = results.gradient_error(gradients, self._plain[0])
            row.state_error = max(map(_state_error, state, self._plain[1]), default=0.0)

    def measure(self, rounds: int) -> list[Row]:
        """Run every method once a round, so that all meet the same conditions."""
        gc.collect()
        for _ in range(rounds):
            for variant in self.variants.values():
                variant.run()
        for method, variant in self.variants.items():
            variant.fill(self.rows[method], self.rows["plain"])
        return list(self.rows.values())

    def lower_bound_bytes(self) -> int | None:
        plans = filter(None, (tf_steps.plan_of(v.step) for v in self.variants.values()))
        return min(map(lower_bound_bytes, plans), default=None)


def _arrays(tensors: list[Any]) -> list[np.ndarray]:
    # Copies, because a view would keep the tensor in the allocator's count.
    return [np.array(tf.convert_to_tensor(tensor)) for tensor in tensors]


def _state_error(got: np.ndarray, plain: np.ndarray) -> float:
    if np.issubdtype(plain.dtype, np.integer):  # a seed is either right or wrong
        return float(not np.array_equal(got, plain))
    return float(np.abs(got - plain).max() / (1 + np.abs(plain).max()))
