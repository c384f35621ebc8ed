"""Fit memsaver's constants again, on this machine's CPU. It prints them, and edits nothing.

`rates` times each op of the workloads alone, for memsaver/machine/costs.py: run it on an idle
machine, with TF_ENABLE_ONEDNN_OPTS=0 and =1. `compiler` compiles their schedules with XLA, for the
allowance in memsaver/xla/runtime.py.
"""

import statistics
import timeit
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from benchmarks.common import options, processes
from benchmarks.methods import tf_steps
from benchmarks.models import tf_workloads
from benchmarks.models.tf_sizes import SIZE_NAMES, SIZES
from memsaver.machine.costs import Kind, Work, estimate
from memsaver.planning import DeviceSchedule
from memsaver.search.choose import Mode, choose_schedule
from memsaver.tf.analysis import devices, kernels
from memsaver.tf.analysis.extract import extract
from memsaver.tf.analysis.profile import Profiler
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import rules
from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.passes import compiling

DEVICE = "CPU:0"
LEAST_BYTES, CHAIN = 2**16, 500  # a smaller op's time is Python's
MOST_CHUNKS = 4


def traced(work: tf_workloads.Workload, xla: bool) -> tf.Graph:
    return tf_steps.make_step(work, "plain", xla).get_concrete_function(work.x, work.y).graph


def timed_ops(work: tf_workloads.Workload, profiler: Profiler) -> Iterator[tuple[Work, float]]:
    ops = finished_joint(traced(work, xla=False)).ops
    shapes = Shapes(ops)
    for op in ops:
        if not rules.reason_to_keep(op) and kernels.viewed_input(op, shapes) is None:
            done = kernels.work_of(op, shapes)
            if done.moved_bytes > LEAST_BYTES and (seconds := profiler.seconds(op, shapes)):
                yield done, seconds


def seconds_in_a_chain() -> float:
    """Of one small op among many, where no Python comes between them."""

    @tf.function(autograph=False)
    def chain(h: tf.Tensor) -> tf.Tensor:
        for _ in range(CHAIN):
            h = tf.nn.leaky_relu(h)
        return h

    x = tf.ones(LEAST_BYTES // 8)
    return min(timeit.repeat(lambda: chain(x), number=1, repeat=6)) / CHAIN


def fit_rates(works: Sequence[tf_workloads.Workload]) -> Iterator[str]:
    """Only ratios matter, so the unit is what an elementwise op takes for the bytes it moves."""
    target, profiler = devices.target_of(DEVICE), Profiler(DEVICE)
    by_kind: dict[Kind, list[tuple[float, int, float]]] = defaultdict(list)
    for work in works:
        for done, seconds in timed_ops(work, profiler):
            moving_seconds = estimate(replace(done, amount=0), target).seconds
            by_kind[done.kind].append((moving_seconds, done.amount, seconds))
    moving, _, measured = np.transpose(by_kind[Kind.ELEMENTWISE])
    scale, calling_seconds = np.polyfit(moving, measured, 1)
    yield f"This machine takes {scale:.2f} times as long as the model to move bytes."
    small = estimate(Work(Kind.ELEMENTWISE, LEAST_BYTES, 0), target).seconds
    yield f"A small op, mostly its launch: {seconds_in_a_chain() / scale:.1e} s, now {small:.1e}"
    yield f"Nanoseconds for each element or operation, {'with' if target.onednn else 'no'} oneDNN:"
    for kind in filter(by_kind.__contains__, Kind):
        moving, amounts, measured = np.transpose(by_kind[kind])
        fitted = ((measured - calling_seconds) / scale - moving).sum() / amounts.sum()
        now = [estimate(Work(kind, 0, amount), target).seconds for amount in (0, 10**9)]
        yield f"  {kind.name}: {max(1e9 * fitted, 0):.3f}, now {now[1] - now[0]:.3f}"


def compiled_schedules(work: tf_workloads.Workload) -> Iterator[tuple[int, int, int]]:
    """For a few schedules: the simulated peak, the largest tensor and the compiler's peak."""
    graph = traced(work, xla=True)
    joint = finished_joint(graph)
    (extracted,) = extract(joint, Shapes(joint.ops), default_device=DEVICE, compiled=True)
    step = extracted.step
    for mode in (Mode.SPEED, Mode.AUTO, Mode.MEMORY):
        planned = DeviceSchedule(step, step, choose_schedule(step.graph, mode))
        if assigned := compiling.peak_bytes(joint, extracted, planned, captures_of=graph):
            yield planned.timeline.peak_bytes, max(v.bytes for v in step.graph.values), assigned


def fit_compiler(works: Sequence[tf_workloads.Workload]) -> Iterator[str]:
    """For each count of chunks, the least share with which the allowance covers every schedule."""
    points = [point for work in works for point in compiled_schedules(work)]
    yield f"Of these, take the pair that allows least for the {len(points)} schedules:"
    for chunks in range(MOST_CHUNKS + 1):
        share = max(0, *((got - chunks * largest) / peak - 1 for peak, largest, got in points))
        allowed = (((1 + share) * peak + chunks * largest) / got for peak, largest, got in points)
        yield (
            f"  _EXTRA_SHARE, _EXTRA_BUFFERS = {share:.2f}, {chunks}"
            f"  # on average {statistics.mean(allowed):.2f} times the compiler's peak"
        )


def main(arguments: Sequence[str] | None = None) -> None:
    fits = {"rates": fit_rates, "compiler": fit_compiler}
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("constants", choices=fits)
    parser.add_argument(
        "--workloads", nargs="+", choices=SIZES, default=["gpt", "resnet110", "unet"]
    )
    parser.add_argument("--size", choices=SIZE_NAMES, default="medium", help="default: medium")
    args = parser.parse_args(arguments)
    works = [tf_workloads.build(name, SIZES[name][args.size]) for name in args.workloads]
    with processes.empty_cache():
        print(*fits[args.constants](works), sep="\n")
