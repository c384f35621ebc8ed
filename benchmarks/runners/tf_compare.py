"""Compare ways of computing one gradient: peak memory, time and exactness.

    python -m benchmarks tf-compare gpt resnet110 --json compare.json
    python -m benchmarks tf-compare gpt --xla --methods recompute_grad auto budget=0.25
    python -m benchmarks tf-compare gpt --sweep --json gpt.json

Runs on the GPU if there is one, else on the CPU. The job plot draws a saved sweep.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse

import numpy as np

from benchmarks.common import options, results, tf_measuring, tf_options
from benchmarks.common.tf_measuring import Comparison
from benchmarks.methods import tf_steps
from benchmarks.models import tf_workloads

_ROWS = 128  # of a chunk that is written by hand


def add_sweep(comparison: Comparison, points: int, groups: list[int]) -> None:
    """memsaver from the plain peak down to its lowest, and the other tools at their best."""
    comparison.add("auto")
    comparison.add("memory")
    lowest = tf_steps.plan_of(comparison.variants["memory"].step)
    assert lowest
    for share in np.geomspace(1, lowest.peak_bytes / lowest.baseline_bytes, points + 2)[1:-1]:
        comparison.add(f"budget={share:.2g}")
    if not comparison.work.blocks:
        return
    comparison.add("sqrt")
    groups = [group for group in groups if group <= comparison.work.longest_group] or [1]
    for group in groups:
        comparison.add(f"recompute_grad={group}")
    # On TensorFlow, keras.remat calls tf.recompute_grad, so the two share their best placement.
    best = min(groups, key=lambda n: comparison.variants[f"recompute_grad={n}"].peak_bytes())
    comparison.add(f"remat={best}")
    if isinstance(comparison.work, tf_workloads.LongSequence):
        comparison.add(f"chunked_loss={_ROWS}")
        comparison.add(f"chunked_loss={_ROWS}+chunked_attention={_ROWS}")
        comparison.add(f"chunked_loss={_ROWS}+chunked_attention={_ROWS}+recompute_grad")
    elif not any("moving" in variable.name for variable in comparison.work.state):
        comparison.add("accumulate=1")
        comparison.add("accumulate=1+recompute_grad")


def compare(workload: str, args: argparse.Namespace) -> results.Result:
    sizes = tf_options.sizes_of(workload, args)
    comparison = Comparison(tf_workloads.build(workload, sizes), args.xla)
    if args.sweep:
        add_sweep(comparison, args.points, args.groups)
    else:
        for method in args.methods:
            comparison.add(method)
    rows = comparison.measure(args.rounds)
    route, bound = tf_measuring.route(args.xla, args.note), comparison.lower_bound_bytes()
    return results.Result(workload, sizes, args.xla, route, tf_measuring.machine(), rows, bound)


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    tf_options.add_workloads(parser, "medium", ["recompute_grad", "blocks", "auto", "memory"])
    parser.add_argument("--xla", action="store_true", help="compile with jit_compile=True")
    options.add_rounds(parser)
    options.add_note(parser)
    options.add_json(parser)
    sweep = parser.add_argument_group("the sweep")
    sweep.add_argument("--sweep", action="store_true", help="sweep budgets in place of --methods")
    sweep.add_argument(
        "--points", type=options.positive, default=4, help="budgets to try (default: 4)"
    )
    sweep.add_argument(
        "--groups",
        nargs="+",
        type=options.positive,
        default=[1, 2, 4],
        help="placements to try for tf.recompute_grad, as blocks a wrapper (default: 1 2 4)",
    )
    args = parser.parse_args(argv)
    found = []
    for workload in args.workloads:
        found.append(compare(workload, args))
        print(results.table(found[-1]), flush=True)
        results.save(found, args.json)
