"""Compile gradient steps for an H100, with no GPU, and read the buffer assignment.

    python -m benchmarks tf-h100 gpt resnet50 unet --json h100.json

Needs requirements-jax.txt: TensorFlow exports each step, and the XLA in JAX's CUDA plugin
compiles it. Nothing runs and nothing is autotuned, so there are no times, and cuDNN's workspace
is not counted.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["JAX_PLATFORMS"] = "cpu"  # the plugin is only to compile

from typing import Any

from jax.extend import backend
from jax.interpreters import mlir
from jaxlib import xla_client

import memsaver
from benchmarks.common import h100, options, results, tf_measuring, tf_options
from benchmarks.common.results import Row
from benchmarks.methods import tf_steps
from benchmarks.methods.tf_names import with_plain_first
from benchmarks.models import tf_workloads
from benchmarks.runners.tf_export import to_stablehlo
from benchmarks.runners.tf_run_exported import set_memory


def compile_for_h100(stablehlo: str) -> Any:
    devices = xla_client.DeviceList((h100.device(),))
    settings = backend.get_compile_options(1, 1, env_options_overrides=h100.NO_AUTOTUNING)
    with mlir.make_ir_context():
        return devices[0].client.compile(mlir.ir.Module.parse(stablehlo), devices, settings)


def compiled_row(work: tf_workloads.Workload, method: str) -> Row:
    row = Row(method)
    try:
        step = tf_steps.make_step(work, method, xla=True)
        set_memory(row, compile_for_h100(to_stablehlo(step, work)))
    except (tf_steps.NotApplicable, memsaver.BudgetError) as error:
        row.failure = tf_steps.refusal(error)
    return row


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    tf_options.add_workloads(parser, "large", ["recompute_grad", "auto"])
    options.add_json(parser)
    args = parser.parse_args(argv)
    found = []
    for workload in args.workloads:
        sizes = tf_options.sizes_of(workload, args)
        work = tf_workloads.build(workload, sizes)
        rows = [compiled_row(work, method) for method in with_plain_first(args.methods)]
        found.append(
            results.Result(workload, sizes, True, h100.ROUTE, tf_measuring.machine(), rows)
        )
        print(results.table(found[-1]), flush=True)
        results.save(found, args.json)
