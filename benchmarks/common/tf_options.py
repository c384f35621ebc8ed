"""The options that choose TensorFlow's workloads and methods. They import no framework."""

import argparse

from benchmarks.common.options import positive
from benchmarks.methods import tf_names
from benchmarks.models.tf_sizes import SIZE_NAMES, SIZES


def add_workloads(parser: argparse.ArgumentParser, size: str, methods: list[str]) -> None:
    parser.add_argument("workloads", nargs="+", choices=SIZES)
    parser.add_argument("--size", choices=SIZE_NAMES, default=size, help=f"default: {size}")
    parser.add_argument("--batch", type=positive, help="in place of the size's own")
    parser.add_argument(
        "--methods",
        nargs="+",
        type=tf_names.method_name,
        default=methods,
        help=f"{tf_names.HELP}. Default: {' '.join(methods)}",
    )


def sizes_of(workload: str, args: argparse.Namespace) -> dict[str, int]:
    return SIZES[workload][args.size] | ({"batch": args.batch} if args.batch else {})
