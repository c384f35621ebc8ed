"""What the default saves on everyday programs, and how close its predictions come."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import memsaver

MIB = 2**20


@dataclass(frozen=True)
class Pair:
    """A program's plain step and its planned one. Each returns a list of NumPy arrays."""

    runs: list[Callable[[], list[np.ndarray]]]
    peak_bytes: Callable[[], list[int]]
    planned: Any


def on_jax(name: str) -> Pair:
    import jax

    from benchmarks.models.jax_programs import PROGRAMS

    step, args = PROGRAMS[name]()
    steps = [jax.jit(step), memsaver.jax.jit(step)]
    return Pair(
        [lambda each=each: list(map(np.asarray, jax.tree.leaves(each(*args)))) for each in steps],
        lambda: [memsaver.measure(each, *args, runs=1).peak_bytes for each in steps],
        steps[1],
    )


def on_tensorflow(name: str) -> Pair:
    import tensorflow as tf

    from benchmarks.models.tf_programs import PROGRAMS

    loss, layers, args, signature = PROGRAMS[name]()
    loss(*args)  # which builds the layers

    def step(*args: Any) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            value = loss(*args)
        weights = [weight for layer in layers for weight in layer.trainable_weights]
        return list(map(tf.convert_to_tensor, tape.gradient(value, weights)))

    steps = [wrap(step, input_signature=signature) for wrap in (tf.function, memsaver.function)]
    return Pair(
        [lambda each=each: [found.numpy() for found in each(*args)] for each in steps],
        lambda: [memsaver.measure(each, *args, runs=1).peak_bytes for each in steps],
        steps[1],
    )


def _seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def compare(name: str, pair: Pair, rounds: int, shows_report: bool) -> float:
    """Print a program's row, and return how many times less memory it takes."""
    want, got = (run() for run in pair.runs)
    error = max(abs(g - w).max() for g, w in zip(got, want, strict=True))
    error /= max(abs(w).max() for w in want)
    plain_bytes, peak_bytes = pair.peak_bytes()
    seconds = np.array([list(map(_seconds, pair.runs)) for _ in range(rounds)])
    plan = memsaver.plan_of(pair.planned)
    print(
        f"{name:26}{plain_bytes / MIB:8.1f}{peak_bytes / MIB:8.1f}{plan.peak_bytes / MIB:10.1f}"
        f"{plain_bytes / peak_bytes:8.1f}x{np.median(seconds[:, 1] / seconds[:, 0]):6.2f}"
        f"{1 + plan.overhead:10.2f}{error:9.0e}",
        flush=True,
    )
    if shows_report:
        print(plan.report())
    return plain_bytes / peak_bytes


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks programs", description=__doc__)
    parser.add_argument("framework", choices=["jax", "tensorflow"])
    parser.add_argument("names", nargs="*", help="the programs to run; by default all")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds to time")
    parser.add_argument("--reports", action="store_true", help="print each plan's report")
    args = parser.parse_args(argv)
    if args.framework == "jax":
        from benchmarks.models.jax_programs import PROGRAMS

        build, source = on_jax, "XLA's buffer assignment"
    else:
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # the allocator that counts
        from benchmarks.models.tf_programs import PROGRAMS

        build, source = on_tensorflow, "the allocator"
    if unknown := set(args.names) - PROGRAMS.keys():
        parser.error(f"unknown {', '.join(sorted(unknown))}: choose from {', '.join(PROGRAMS)}")
    warnings.simplefilter("ignore", memsaver.NothingSavedWarning)  # the table shows it
    print(f"On this machine's default device. Peaks are in MiB, from {source}.")
    print(f"{'':26}   plain    peak predicted  less by  time predicted    error")
    savings = [compare(n, build(n), args.rounds, args.reports) for n in args.names or PROGRAMS]
    print(f"median: {statistics.median(savings):.1f}x")
