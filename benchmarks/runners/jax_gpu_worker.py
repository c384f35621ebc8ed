"""One method on one JAX model, in a process of its own. jax-gpu starts it, and may end it.

It writes its row to a file whenever it knows more, so that a deadline loses nothing that was found.
"""

import contextlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax

import memsaver
from benchmarks.common import h100
from benchmarks.common.results import OUT_OF_MEMORY, Row
from benchmarks.methods.jax_names import POLICIES, WITH_CUDNN
from benchmarks.models import jax_workloads
from memsaver.jax import compiler, devices
from memsaver.tools.largest import largest_within

MOST_GROWTH = {"batch": 32, "length": 8}  # beyond it, one step takes too long
TOLERANCE = 0.1

_LENGTH_UNITS = 8  # a length is tried in steps of an eighth of the first
_STEPS_BEFORE_TIMING = 3
_COPY_BY_XLA = re.compile(r"\.remat\d*(?:\.\d+)? = ")  # how `HloRematerialization` names an op


@dataclass(frozen=True)
class Trial:
    """`task` is "describe", "time", "search" or "run", each a method of `Runner`."""

    task: str
    on: str
    model: str = ""
    sizes: dict[str, int] | None = None
    method: str = ""
    rounds: int = 0
    dimension: str = ""  # that a search grows
    memory_bytes: int = 0  # that it must fit in


class Runner:
    def __init__(self, trial: Trial, write: Callable[[dict], None]) -> None:
        self.trial, self.write, self.row = trial, write, Row(trial.method)
        self.device = h100.device() if trial.on == "h100" else jax.devices(trial.on)[0]

    def describe(self) -> None:
        """The device's name, and on a GPU what a step may take of it."""
        memory_bytes = int(0.95 * h100.MEMORY_BYTES)
        if self.trial.on == "gpu":
            statistics = self.device.memory_stats() or {}
            memory_bytes = statistics.get("bytes_limit") or devices.free_bytes([self.device])
        kind = None if self.trial.on == "cpu" else self.device.device_kind
        self.write({"gpu": kind, "memory_bytes": memory_bytes})

    def time(self) -> None:
        """The peak, and where steps can run, the losses and the time of a call as users make it."""
        row, model = self.row, self._model(self.trial.sizes)
        if self.trial.on == "h100":
            self._compile(model, self._shapes(model), row, tuned=False)
            return self.write(asdict(row))
        with self._noting_no_memory():
            state, *batch = self._arguments(model)
            step = self._compile(model, (state, *batch), row, tuned=True)
            self.write(asdict(row))
            with self._reading_peak() if self.trial.on == "gpu" else contextlib.nullcontext():
                for _ in range(_STEPS_BEFORE_TIMING):
                    state, loss = jax.block_until_ready(step(state, *batch))
                    row.losses.append(float(loss))
            for _ in range(self.trial.rounds):
                began = time.perf_counter()
                state, _ = jax.block_until_ready(step(state, *batch))
                row.round_seconds.append(time.perf_counter() - began)

    def search(self) -> None:
        """The largest size whose buffer assignment fits. Nothing runs, or is put on the device."""
        trial, first = self.trial, self.trial.sizes[self.trial.dimension]
        unit = first // _LENGTH_UNITS if trial.dimension == "length" else 1
        most = MOST_GROWTH[trial.dimension] * first

        def total_bytes(units: int) -> int:
            row = Row(trial.method, largest=units * unit)
            model = self._model(trial.sizes | {trial.dimension: row.largest})
            self._compile(model, self._shapes(model), row, tuned=False)
            total = row.peak_bytes + row.resident_bytes
            if total <= trial.memory_bytes and row.largest > (self.row.largest or 0):
                row.failure = "or more: the search stops here" if row.largest == most else None
                self.row = row
                self.write(asdict(row))
            return total

        limits = trial.memory_bytes, first // unit, TOLERANCE, most // unit
        if not largest_within(total_bytes, *limits):
            self.write(asdict(Row(trial.method, OUT_OF_MEMORY)))

    def run(self) -> None:
        """One step at the size that a search found, compiled as the search did."""
        with self._noting_no_memory():
            model = self._model(self.trial.sizes)
            arguments = self._arguments(model)
            _, loss = self._compile(model, arguments, self.row, tuned=False)(*arguments)
            self.row.losses.append(float(loss))

    def _model(self, sizes: dict[str, int]) -> jax_workloads.Model:
        attention = "cudnn" if self.trial.method.endswith(WITH_CUDNN) else None
        return jax_workloads.build(self.trial.model, sizes, attention)

    def _shapes(self, model: jax_workloads.Model) -> tuple:
        sharding = jax.sharding.SingleDeviceSharding(self.device)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(model.arguments),
        )

    def _arguments(self, model: jax_workloads.Model) -> tuple:
        """Committed to the device as a step's results are, so that no later call compiles again."""
        return jax.block_until_ready(jax.device_put(model.arguments(), self.device))

    def _compile(self, model: jax_workloads.Model, arguments: tuple, row: Row, tuned: bool) -> Any:
        """Return the jitted step, and put what the compiler says of it in the row."""
        method = self.trial.method.removesuffix(WITH_CUDNN)

        def wrap(block: Any) -> Any:
            return jax.checkpoint(block, policy=POLICIES[method]) if method in POLICIES else block

        def train_step(state: Any, x: jax.Array, y: jax.Array) -> Any:
            return model.train_step(wrap, state, x, y)

        settings = None if tuned else h100.NO_AUTOTUNING
        if self.trial.on == "cpu":  # or `jax.checkpoint` saves nothing on an older JAX
            settings = compiler.options_for("CPU:0", None) if method in POLICIES else None
        jit = memsaver.jax.jit if method == "memsaver" else jax.jit
        step = jit(train_step, donate_argnums=0, compiler_options=settings)
        compiled = step.lower(*arguments).compile()
        row.peak_bytes = compiler.peak_bytes(compiled)
        row.resident_bytes = compiled.memory_analysis().argument_size_in_bytes
        if self.trial.on != "cpu":
            row.ops_recomputed_by_xla = len(_COPY_BY_XLA.findall(compiled.as_text()))
        if method == "memsaver":
            row.set_prediction(memsaver.plan_of(step))
        return step

    @contextlib.contextmanager
    def _noting_no_memory(self) -> Iterator[None]:
        """Write the row at the end, with running out of memory as its failure."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self.row.failure, self.row.losses = OUT_OF_MEMORY, []
        self.write(asdict(self.row))

    @contextlib.contextmanager
    def _reading_peak(self) -> Iterator[None]:
        """JAX cannot reset the allocator's peak, so ballast makes the step pass autotuning's."""
        row, before = self.row, self.device.memory_stats()
        gap = before["peak_bytes_in_use"] - before["bytes_in_use"] - int(0.9 * row.peak_bytes)
        has_room = before["peak_bytes_in_use"] + 0.1 * row.peak_bytes < 0.9 * before["bytes_limit"]
        shape = (max(gap, 0) // 2**20 * has_room, 2**20)
        ballast = jax.block_until_ready(jax.numpy.zeros(shape, "uint8"))
        before = self.device.memory_stats()
        yield
        ballast.delete()
        if (peak := self.device.memory_stats()["peak_bytes_in_use"]) > before["peak_bytes_in_use"]:
            row.peak_bytes = peak - before["bytes_in_use"]
        else:
            row.failure = "the peak is XLA's buffer assignment"


def main(trial: Trial, path: Path) -> None:
    def write(found: dict) -> None:
        draft = path.with_suffix(".draft")  # the process may be ended in the middle of a write
        draft.write_text(json.dumps(found))
        draft.replace(path)

    getattr(Runner(trial, write), trial.task)()


if __name__ == "__main__":
    main(Trial(**json.loads(sys.argv[1])), Path(sys.argv[2]))
