"""The time of the first training step: plain, with memsaver, and with a plan from its cache.

    python -m benchmarks first-call                    # about five minutes on two cores
    python -m benchmarks first-call --frameworks jax --models gpt --depth 25

"gpt" is a deep transformer on a small batch, so its first step is mostly tracing and compiling.
"llm" is a shallow one on a long sequence. Both train with Adam.

Each figure is from a process of its own, and includes the import of memsaver. memsaver runs twice:
with an empty cache, and then with what that run has left there. What is compiled once for an
install, by pip and by Numba, is compiled beforehand. PyTorch needs Transformers.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import compileall
import importlib.util
import multiprocessing
import time
from typing import Any

from benchmarks.common import options, processes, results
from benchmarks.methods.first_steps import FRAMEWORKS
from benchmarks.models.tf_sizes import SIZES

MODELS = {
    "gpt": SIZES["gpt"]["medium"] | {"batch": 4, "length": 128},
    "llm": SIZES["llm"]["medium"] | {"length": 2048},
}
_WARM_UP = SIZES["gpt"]["small"]
_COLUMNS = "{:11}{:6}{:>6}  {:6}{:>8}{:>16}{:>16}"


def first_call_seconds(
    framework: str, model: str, sizes: dict[str, int], is_planned: bool
) -> dict[str, float]:
    step = FRAMEWORKS[framework](model, sizes)
    wall, cpu = time.perf_counter(), time.process_time()
    step(is_planned)
    return {"wall": time.perf_counter() - wall, "CPU": time.process_time() - cpu}


def _in_a_new_process(*arguments: Any) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(first_call_seconds, arguments)


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--depth", type=options.positive, help="in place of each model's own")
    args = parser.parse_args(argv)
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("memsaver").origin), quiet=1)
    print(
        f"Seconds of the first step, on {results.device_in_words(results.describe_machine(None))}"
    )
    print(_COLUMNS.format("framework", "model", "layers", "clock", "plain", "memsaver", "cached"))
    for framework in args.frameworks:
        with processes.empty_cache():
            _in_a_new_process(framework, "gpt", _WARM_UP, True)
        for model in args.models:
            sizes = MODELS[model] | ({"depth": args.depth} if args.depth else {})
            with processes.empty_cache():
                plain, *planned = (
                    _in_a_new_process(framework, model, sizes, is_planned)
                    for is_planned in (False, True, True)
                )
            for clock, seconds in plain.items():
                cells = (f"{each[clock]:.1f} ({each[clock] / seconds:.2f}x)" for each in planned)
                row = framework, model, sizes["depth"], clock, f"{seconds:.1f}", *cells
                print(_COLUMNS.format(*row), flush=True)
