"""Train with Adam on a GPU, at the sizes that people use, with and without XLA.

    python -m benchmarks tf-gpu step gpt resnet50 unet     # peak and step time
    python -m benchmarks tf-gpu batch gpt resnet50 unet    # the largest batch that fits the card
    python -m benchmarks tf-gpu depth gpt unet             # the largest depth, at a fixed batch
    python -m benchmarks tf-gpu length llm                 # the longest sequence

Every run has its own process, so one that runs out of memory is a row of the table.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.common import options, processes, results, tf_options
from benchmarks.common.results import OUT_OF_MEMORY, OVER_BUDGET, Row
from benchmarks.methods.tf_names import with_plain_first
from benchmarks.models.tf_sizes import SIZES

_WORKER = "benchmarks.runners.tf_gpu_worker"  # by name, since it imports TensorFlow
NO_GPU = 3  # the worker's exit status


@dataclass(frozen=True)
class Trial:
    workload: str
    sizes: dict[str, int]
    method: str
    xla: bool
    precision: str
    rounds: int
    cpu: bool
    memory_limit_mib: int | None


class Runner:
    """Runs trials, and keeps what they say of the device: this process never opens it."""

    def __init__(self) -> None:
        self.route = "No run started."
        self.machine: dict[str, Any] = {}

    def run(self, trial: Trial) -> Row:
        command = _WORKER, json.dumps(asdict(trial))
        done = processes.run_worker(
            *command, env=_environment(trial), capture_output=True, text=True
        )
        if done.returncode == NO_GPU:
            sys.exit("TensorFlow sees no GPU. Pass --cpu --size small to try this job on a CPU.")
        said: dict[str, Any] = {}
        for line in done.stdout.splitlines():
            said |= json.loads(line) if line.startswith('{"') else {}
        self.route, self.machine = said.get("route", self.route), said.get("machine", self.machine)
        if "row" in said:
            row = Row(**said["row"])
        elif done.returncode == -signal.SIGKILL:
            row = Row(trial.method, "killed, probably for the host's memory")
        else:
            print(done.stderr[-3000:], file=sys.stderr)
            row = Row(trial.method, f"failed with exit status {done.returncode}")
        print(f"{trial.method}, {trial.sizes}: {row.failure or 'ran'}", file=sys.stderr, flush=True)
        return row


def _environment(trial: Trial) -> dict[str, str]:
    settings = {"CUDA_VISIBLE_DEVICES": ""} if trial.cpu else {}
    if trial.cpu and trial.memory_limit_mib:
        limit = str(trial.memory_limit_mib)
        settings |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_BFC_MEM_LIMIT_IN_MB": limit}
    return os.environ | settings


def find_largest(run: Callable[[int], Row], start: int, most: int, tolerance: float) -> Row:
    """Double until a size runs out of memory, then bisect. Returns the largest good run's row."""
    best, fits, too_large, size = None, 0, None, min(start, most)
    while True:
        row = run(size)
        if row.failure is None:
            best, fits = replace(row, largest=size), size
        elif row.failure in (OUT_OF_MEMORY, OVER_BUDGET):
            too_large = size
        else:  # says nothing about the card's memory
            return replace(best, failure=f"or more: {size} {row.failure}") if best else row
        if best and fits == most:
            return replace(best, failure="or more: the search stops here")
        if too_large and too_large - fits <= max(1, tolerance * fits):
            return best or row
        size = (fits + too_large) // 2 if too_large else min(2 * size, most)


def time_steps(runner: Runner, trials: list[Trial]) -> list[Row]:
    rows = [runner.run(trial) for trial in trials]
    for row in rows:  # of medians, because runs in separate processes cannot be interleaved
        row.time_ratio = row.seconds and rows[0].seconds and row.seconds / rows[0].seconds
    return rows


def search(runner: Runner, trial: Trial, dimension: str, most: int, tolerance: float) -> Row:
    def run(size: int) -> Row:
        return runner.run(replace(trial, sizes=trial.sizes | {dimension: size}))

    return find_largest(run, trial.sizes[dimension], most, tolerance)


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("question", choices=["step", "batch", "depth", "length"])
    tf_options.add_workloads(parser, "large", ["recompute_grad", "auto"])
    parser.add_argument("--xla", choices=["off", "on", "both"], default="both")
    parser.add_argument("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    parser.add_argument("--cpu", action="store_true", help="try the job without a GPU")
    parser.add_argument(
        "--memory-limit", type=options.positive, metavar="MIB", help="limit the allocator"
    )
    parser.add_argument("--most", type=options.positive, default=2**17, help="where a search stops")
    parser.add_argument("--tolerance", type=float, default=0.05, help="of a search (default: 0.05)")
    options.add_rounds(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    for workload in args.workloads:
        if args.question not in ("step", *SIZES[workload][args.size]):
            parser.error(f"{workload} has no {args.question} to vary")
    if args.question != "step" and args.cpu and not args.memory_limit:
        parser.error("a search on the CPU would take all the host's memory: pass --memory-limit")

    found = []
    for workload in args.workloads:
        for xla in {"off": [False], "on": [True], "both": [False, True]}[args.xla]:
            runner, sizes = Runner(), tf_options.sizes_of(workload, args)
            setting = args.precision, args.rounds, args.cpu, args.memory_limit
            trials = [
                Trial(workload, sizes, method, xla, *setting)
                for method in with_plain_first(args.methods)
            ]
            route = f" Adam, {args.precision}."
            if args.memory_limit:
                route += f" The allocator is limited to {args.memory_limit} MiB."
            if args.question == "step":
                rows = time_steps(runner, trials)
            else:
                rows = [search(runner, t, args.question, args.most, args.tolerance) for t in trials]
                sizes = {name: size for name, size in sizes.items() if name != args.question}
                route += f" The largest {args.question} that ran, to {args.tolerance:.0%}."
            route = runner.route + route
            found.append(results.Result(workload, sizes, xla, route, runner.machine, rows))
            print(results.table(found[-1]), flush=True)
            results.save(found, args.json)
