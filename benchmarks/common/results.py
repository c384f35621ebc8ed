"""What the benchmarks report, as a table and as JSON. Needs only NumPy."""

import json
import os
import platform
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

MIB = 2**20
OVER_BUDGET = "no schedule within the budget"
OUT_OF_MEMORY = "out of memory"

_FORMAT = 1
_PACKAGES = ("memsaver", "tensorflow", "keras", "keras-hub", "numpy", "numba", "jax", "torch")


@dataclass
class Row:
    """One method's figures. What a route cannot measure is `None`."""

    method: str
    failure: str | None = None
    peak_bytes: int | None = None  # above what is resident before the step, results included
    resident_bytes: int | None = None
    temporary_bytes: int | None = None  # XLA's, without the results
    round_seconds: list[float] = field(default_factory=list)
    seconds: float | None = None
    time_ratio: float | None = None
    first_call_seconds: float | None = None  # to trace, plan, compile and run once
    gradient_error: float | None = None
    state_error: float | None = None
    predicted_peak_bytes: int | None = None
    predicted_time_ratio: float | None = None
    losses: list[float] = field(default_factory=list)
    largest: int | None = None  # the size that a search found
    ops_recomputed_by_xla: int | None = None  # by its own rematerialization pass

    def set_times(self, seconds: Sequence[float], plain: "Row | None" = None) -> None:
        """The ratio is taken round by round, so that drift in the machine's speed cancels."""
        self.round_seconds, self.seconds = list(seconds), statistics.median(seconds)
        if plain and plain.round_seconds:
            self.time_ratio = float(np.median(np.divide(seconds, plain.round_seconds)))

    def set_prediction(self, plan: Any) -> None:
        """Take what a `memsaver.Plan` predicts, if the method has one."""
        if plan:
            self.predicted_peak_bytes = plan.peak_bytes
            self.predicted_time_ratio = 1 + plan.overhead


@dataclass
class Result:
    """The rows of one workload, with all that is needed to interpret them."""

    workload: str
    sizes: dict[str, int]
    xla: bool
    route: str  # how the figures were obtained, and on what
    machine: dict[str, Any]
    rows: list[Row]
    lower_bound_bytes: int | None = None  # computed by the planner, not measured
    details: dict[str, Any] = field(default_factory=dict)

    def row(self, method: str) -> Row:
        return next(row for row in self.rows if row.method == method)


def gradient_error(got: Sequence[np.ndarray], plain: Sequence[np.ndarray]) -> float:
    """The largest difference, as a share of the largest plain gradient."""
    worst = np.max([np.abs(a - b).max() for a, b in zip(got, plain, strict=True)])
    return float(worst / max(np.abs(b).max() for b in plain))


def describe_machine(gpu: str | None) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    cpu = named[1] if named else platform.processor() or platform.machine()
    return {"gpu": gpu, "cpu": cpu, "cores": cores, "os": platform.system(), "versions": versions}


def device_in_words(machine: dict[str, Any]) -> str:
    if machine["gpu"]:
        return f"a GPU ({machine['gpu']})"
    return f"a CPU ({machine['cpu']}, {machine['cores']} cores)"


def save(results: list[Result], path: Path | None) -> None:
    if path:
        content = {"format": _FORMAT, "results": [asdict(result) for result in results]}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=1) + "\n")


def load(path: Path) -> list[Result]:
    content = json.loads(path.read_text())
    if content.get("format") != _FORMAT:
        raise ValueError(f"{path} does not hold benchmark results of format {_FORMAT}")
    return [
        Result(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
        for saved in content["results"]
    ]


def table(result: Result) -> str:
    plain_bytes = next((row.peak_bytes for row in result.rows if row.method == "plain"), None)

    def mib(size: int) -> str:
        return f"{size / MIB:.1f}"

    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("largest", "largest", str),
        ("peak MiB", "peak_bytes", mib),
        ("predicted", "predicted_peak_bytes", mib),
        ("less by", "peak_bytes", lambda size: f"{plain_bytes / size:.1f}x" if plain_bytes else ""),
        ("temporaries MiB", "temporary_bytes", mib),
        ("resident MiB", "resident_bytes", mib),
        ("XLA recomputes", "ops_recomputed_by_xla", str),
        ("step s", "seconds", "{:.3f}".format),
        ("time", "time_ratio", "{:.2f}x".format),
        ("predicted", "predicted_time_ratio", "{:.2f}x".format),
        ("first call s", "first_call_seconds", "{:.1f}".format),
        ("gradient error", "gradient_error", "{:.0e}".format),
        ("state error", "state_error", "{:.0e}".format),
        ("last loss", "losses", lambda losses: f"{losses[-1]:.6f}" if losses else ""),
    ]
    if any(row.largest for row in result.rows):  # the peaks belong to different sizes
        columns = [column for column in columns if column[0] != "less by"]
    width = max(len(row.method) for row in result.rows)
    lines = [name.ljust(width) for name in ("", *(row.method for row in result.rows))]
    for title, attribute, show in columns:
        values = [getattr(row, attribute) for row in result.rows]
        cells = ["" if value is None else show(value) for value in values]
        if any(cells):
            width = 2 + max(map(len, [title, *cells]))
            lines = [a + b.rjust(width) for a, b in zip(lines, [title, *cells], strict=True)]
    for number, row in enumerate(result.rows, 1):
        lines[number] = lines[number].rstrip() + (f"  {row.failure}" if row.failure else "")
    if result.lower_bound_bytes:
        lines.append(f"Lower bound, computed: {mib(result.lower_bound_bytes)} MiB")
    sizes = ", ".join(f"{name} {value}" for name, value in result.sizes.items())
    heading = f"{result.workload} ({sizes}){', XLA' if result.xla else ''}"
    return "\n".join([heading, result.route, *lines, ""])
