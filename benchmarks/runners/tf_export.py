"""Export each method's gradient step as StableHLO, for tf-run-exported. Runs no step.

    python -m benchmarks tf-export gpt resnet50 unet --output exported

Weights are arguments, and only their shapes and statistics are saved, so the files are small.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

import memsaver
from benchmarks.common import options, tf_measuring, tf_options
from benchmarks.methods import tf_steps
from benchmarks.methods.tf_names import with_plain_first
from benchmarks.models import tf_workloads
from benchmarks.models.tf_workloads import Workload


def to_stablehlo(step: Any, work: Workload) -> str:
    text = step.experimental_get_compiler_ir(work.x, work.y)(stage="stablehlo")
    # TensorFlow 2.22 leaves this op in the MHLO dialect. A conversion to the same type equals it.
    return text.replace("mhlo.copy ", "stablehlo.convert ")


def describe(value: Any) -> dict[str, Any]:
    """Enough to draw a random argument like this one."""
    array = value.numpy()
    found = {"shape": array.shape, "dtype": array.dtype.name}
    if np.issubdtype(array.dtype, np.integer):
        return found | {"most": int(array.max())}
    return found | {"mean": float(array.mean()), "deviation": float(array.std())}


def export(workload: str, sizes: dict[str, int], names: list[str], folder: Path) -> dict[str, Any]:
    work = tf_workloads.build(workload, sizes)
    # A program takes x, y and then the variables that it captured, in its own order.
    numbers = {id(variable.value.handle): n for n, variable in enumerate(work.variables, 2)}
    programs = []
    for method in with_plain_first(names):
        try:
            step = tf_steps.make_step(work, method, xla=True)
            text = to_stablehlo(step, work)
        except (tf_steps.NotApplicable, memsaver.BudgetError) as error:
            programs.append({"method": method, "failure": tf_steps.refusal(error)})
            continue
        path = folder / f"{workload}-{len(programs)}.mlir.gz"
        path.write_bytes(gzip.compress(text.encode()))
        print(f"{workload}, {method}: {path.name}, {path.stat().st_size // 1024} KiB", flush=True)
        concrete = step.get_concrete_function(work.x, work.y)
        order = [0, 1, *(numbers[id(handle)] for handle in concrete.captured_inputs)]
        gradients = len(concrete.outputs)
        programs.append(
            {"method": method, "file": path.name, "arguments": order, "gradients": gradients}
        )
    return {
        "workload": workload,
        "sizes": sizes,
        "exported_on": tf_measuring.machine(),
        "arguments": [describe(value) for value in (work.x, work.y, *work.variables)],
        "programs": programs,
    }


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    tf_options.add_workloads(parser, "large", ["recompute_grad", "auto"])
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER")
    args = parser.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    for workload in args.workloads:
        manifest = export(workload, tf_options.sizes_of(workload, args), args.methods, args.output)
        (args.output / f"{workload}.json").write_text(json.dumps(manifest))
