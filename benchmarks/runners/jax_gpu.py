"""Train in bfloat16 with Adam on JAX: plain, under `jax.checkpoint` and under `memsaver.jax.jit`.

    python -m benchmarks jax-gpu --json gpu.json    # on a GPU, for nine minutes at most
    python -m benchmarks jax-gpu --on h100          # compiled and not run: requirements-jax.txt
    python -m benchmarks jax-gpu --on cpu --size small --memory 64MiB

It takes the peak and the step time of each method, and the largest batch and length that fit. Each
method has a process and a deadline of its own, and each result is printed and saved as it comes.
Plain and memsaver go first on every model. For rows that were not reached, pass more --minutes, or
fewer --models. A time is of a call of the jitted function, as users make it.

On a GPU every method, "plain" included, has XLA's own rematerialization pass. That acts only on a
step that would nearly fill the card, so it counts mostly towards the largest sizes. The column "XLA
recomputes" gives the ops that it copied. JAX_COMPILER_ENABLE_REMAT_PASS=false turns it off.

Needs JAX, NumPy, Numba, networkx, rich and psutil, and memsaver need not be installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.common import h100, options, processes, results
from benchmarks.common.results import Result, Row
from benchmarks.methods.jax_names import METHODS, WITH_CUDNN
from benchmarks.models.jax_workloads import SIZES, WITH_ATTENTION
from benchmarks.runners import jax_gpu_worker
from benchmarks.runners.jax_gpu_worker import MOST_GROWTH, TOLERANCE, Trial
from memsaver.core.units import format_bytes, parse_bytes

_FIRST = METHODS[:2]
_SEARCHED = (*_FIRST, "checkpoint")  # a policy only keeps more
_DEADLINES_OF_A_SEARCH = 2  # it compiles several times
_CORES_OF_A_SEARCH = 3
_TIME_WAS_UP = "the time was up"
_ON_REMATERIALIZATION = (
    " XLA's own rematerialization, if enabled, is part of every row, plain included: see the column"
    ' "XLA recomputes".'
)


class Bench:
    """Starts the trials. It never opens the device itself, whose memory each of them needs."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.ends_at = args, folder, time.monotonic() + 60 * args.minutes
        self.found: dict[tuple[str, str], Result] = {}  # by the model and the dimension searched
        self._reporting = threading.Lock()
        device, failure = self.start(Trial("describe", args.on), 60 * args.minutes)
        if failure:
            sys.exit(f"JAX cannot open the device ({failure}). Try --on h100, or --on cpu.")
        self.machine = results.describe_machine(device["gpu"])
        self.memory_bytes = args.memory or device["memory_bytes"]

    def start(self, trial: Trial, seconds: float) -> tuple[dict, str | None]:
        """Run a trial. Returns what it wrote last, and why it did not finish, if it did not."""
        if (seconds := min(seconds, self.ends_at - time.monotonic())) <= 0:
            return {}, _TIME_WAS_UP
        path = Path(tempfile.mkdtemp(dir=self.folder), "found.json")
        command = jax_gpu_worker.__name__, json.dumps(asdict(trial)), path
        try:
            done = processes.run_worker(
                *command, env=self._environment(trial), stderr=subprocess.PIPE, timeout=seconds
            )
            failure = _failure_of(done)
        except subprocess.TimeoutExpired:
            failure = f"{_TIME_WAS_UP} after {seconds:.0f} s"
        return json.loads(path.read_text()) if path.exists() else {}, failure

    def _environment(self, trial: Trial) -> dict[str, str]:
        """A shared cache spares later trials the autotuning, and a run its search's compilation."""
        defaults = {"JAX_TRACEBACK_FILTERING": "off"}  # or an error's last line is a note on that
        if trial.on != "gpu":
            return defaults | os.environ | {"JAX_PLATFORMS": "cpu"}
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(self.folder / "compiled")
        if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
            defaults["XLA_CLIENT_MEM_FRACTION"] = "0.95"
        shares_the_card = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return defaults | os.environ | (shares_the_card if trial.task == "search" else {})

    def time(self, trial: Trial) -> None:
        found, failure = self.start(trial, self.args.deadline)
        row = Row(**found or {"method": trial.method})
        self.report(trial, replace(row, failure=failure or row.failure))

    def search(self, trial: Trial) -> Row:
        found, failure = self.start(trial, _DEADLINES_OF_A_SEARCH * self.args.deadline)
        row = Row(**found or {"method": trial.method})
        if failure:
            row.failure = f"or more: {failure}" if row.largest else failure
        self.report(trial, row)
        return row

    def run_largest(self, search: Trial, row: Row) -> None:
        trial = replace(search, task="run", sizes=search.sizes | {search.dimension: row.largest})
        found, failure = self.start(trial, self.args.deadline)
        failure = f"not run: {failure}" if failure else found["failure"]
        notes = "; ".join(filter(None, (row.failure, failure)))
        self.report(search, replace(row, losses=found.get("losses", []), failure=notes or None))

    def report(self, trial: Trial, row: Row) -> None:
        """Put the row in its table, save all tables, and say so in one line."""
        with self._reporting:
            result = self.found.setdefault((trial.model, trial.dimension), self._new_result(trial))
            rows = {each.method: each for each in (*result.rows, row)}
            result.rows = [rows[method] for method in METHODS if method in rows]
            if row.round_seconds:
                row.set_times(row.round_seconds, rows["plain"])
            results.save(self.tables(), self.args.json)
            print(_in_one_line(trial, row), flush=True)

    def tables(self) -> list[Result]:
        """The comparisons, and then the searches."""
        return [self.found[key] for key in sorted(self.found, key=lambda key: (key[1], key[0]))]

    def _new_result(self, trial: Trial) -> Result:
        by_allocator = trial.on == "gpu" and trial.task == "time"
        source = "the allocator" if by_allocator else "XLA's buffer assignment"
        route = f"Run by JAX on {results.device_in_words(self.machine)}; peaks from {source}."
        route = h100.ROUTE if trial.on == "h100" else route
        if trial.dimension:
            memory = format_bytes(trial.memory_bytes)
            route += f" The largest {trial.dimension} in {memory}, to {TOLERANCE:.0%}."
        route += "" if trial.on == "cpu" else _ON_REMATERIALIZATION
        sizes = {name: size for name, size in trial.sizes.items() if name != trial.dimension}
        return Result(trial.model, sizes, True, route, self.machine, [])


def _failure_of(done: subprocess.CompletedProcess) -> str | None:
    """The last line of a failed process's errors, all of which are passed on."""
    if not done.returncode:
        return None
    errors = done.stderr.decode(errors="replace").strip()
    print(errors, file=sys.stderr, flush=True)
    if done.returncode < 0 or not errors:
        return f"ended with status {done.returncode}"
    return errors.splitlines()[-1][:200]


def _in_one_line(trial: Trial, row: Row) -> str:
    figures = (
        row.largest and f"largest {trial.dimension} {row.largest}",
        row.peak_bytes and f"peak {format_bytes(row.peak_bytes)}",
        row.seconds and f"step {row.seconds:.3f} s",
        row.losses and f"loss {row.losses[-1]:.4f}",
        row.failure,
    )
    return f"{trial.model}, {trial.method}: {', '.join(filter(None, figures))}"


def trials_of(args: argparse.Namespace, memory_bytes: int) -> tuple[list[Trial], list[Trial]]:
    """The comparisons and the searches, each with the most telling first."""
    timed = [
        Trial("time", args.on, model, SIZES[model][args.size], method, args.rounds)
        for model in args.models
        for method in METHODS
        if method in ("plain", *args.methods)
        and (model in WITH_ATTENTION or not method.endswith(WITH_CUDNN))
    ]
    timed.sort(key=lambda trial: 0 if trial.method in _FIRST else METHODS.index(trial.method))
    searches = [
        replace(trial, task="search", dimension=dimension, memory_bytes=memory_bytes)
        for trial in timed
        for dimension in args.largest
        if trial.method in _SEARCHED and dimension in trial.sizes
    ]
    return timed, searches


def read_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = options.new_parser(__name__, __doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SIZES, default=list(SIZES))
    add(
        "--methods", nargs="+", choices=METHODS[1:], help="beside plain (default: all that can run)"
    )
    add("--on", choices=["gpu", "h100", "cpu"], default="gpu", help="default: gpu")
    add("--size", choices=["small", "medium", "large"], default="large", help="default: large")
    add("--largest", nargs="*", choices=MOST_GROWTH, default=list(MOST_GROWTH), help="or none")
    add("--memory", type=parse_bytes, metavar="SIZE", help="to fit in (default: the card's)")
    add("--minutes", type=float, help="for everything (default: 9 on a GPU, else 120)")
    add("--deadline", type=float, help="seconds for one method (default: a third of the time)")
    options.add_rounds(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    if args.on == "cpu" and args.largest and not args.memory:
        parser.error("a search on the CPU would take all the host's memory: pass --memory")
    if args.minutes is None:
        args.minutes = 9 if args.on == "gpu" else 120
    if args.deadline is None:
        args.deadline = 60 * args.minutes / 3
    if args.methods is None:  # JAX traces cuDNN's attention only where it has a GPU
        args.methods = [m for m in METHODS if args.on == "gpu" or not m.endswith(WITH_CUDNN)]
    return args


def main(argv: list[str] | None = None) -> None:
    args = read_arguments(argv)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        timed, searches = trials_of(args, bench.memory_bytes)
        with ThreadPoolExecutor(max(bench.machine["cores"] // _CORES_OF_A_SEARCH, 1)) as pool:

            def start_searches() -> list[Future]:
                return [pool.submit(bench.search, trial) for trial in searches]

            # A search only compiles, so it disturbs no step but one that runs on the CPU.
            started = start_searches() if args.on != "cpu" else []
            for trial in timed:
                bench.time(trial)
            largest = [future.result() for future in started or start_searches()]
        for trial, row in zip(searches, largest, strict=True):
            if row.largest and args.on != "h100":
                bench.run_largest(trial, row)
    print("", *map(results.table, bench.tables()), sep="\n")
