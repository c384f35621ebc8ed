"""Run and time the steps that tf-export wrote. Needs JAX, and neither TensorFlow nor memsaver.

    python -m benchmarks tf-run-exported exported --json gpu.json

The weights and the data are random, and the same for every method. `--platform cpu` only
checks the files: JAX 0.10's CPU compiler gave the right gradients, but next to none of the saving.
"""

import gzip
import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client

from benchmarks.common import options, results
from benchmarks.common.results import OUT_OF_MEMORY, Row


def draw(argument: dict[str, Any], random: np.random.Generator) -> np.ndarray:
    if "most" in argument:
        values = random.integers(0, argument["most"], argument["shape"], endpoint=True)
    else:
        values = random.normal(argument["mean"], argument["deviation"], argument["shape"])
    return np.asarray(values, argument["dtype"])


def set_memory(row: Row, executable: Any) -> None:
    """Take the peak from the buffer assignment. A result that reuses an argument is resident."""
    assigned = executable.get_compiled_memory_stats()
    row.temporary_bytes = assigned.temp_size_in_bytes
    results_bytes = assigned.output_size_in_bytes - assigned.alias_size_in_bytes
    row.peak_bytes = row.temporary_bytes + results_bytes


class Arguments:
    """One copy on the device, shared by all the programs."""

    def __init__(self, described: list[dict[str, Any]]) -> None:
        random = np.random.default_rng(0)
        self._on_host = [draw(argument, random) for argument in described]
        self._on_device: dict[int, jax.Array] = {}

    def take(self, numbers: list[int]) -> list[jax.Array]:
        for number in numbers:  # a program consumes the variables that it writes
            if number not in self._on_device or self._on_device[number].is_deleted():
                self._on_device[number] = jax.device_put(self._on_host[number].copy())
        return jax.block_until_ready([self._on_device[number] for number in numbers])


def timed(executable: Any, arguments: list[jax.Array]) -> tuple[float, list[jax.Array]]:
    began = time.perf_counter()
    outputs = jax.block_until_ready(executable.execute(arguments))
    return time.perf_counter() - began, outputs


def run_programs(manifest: dict[str, Any], folder: Path, rounds: int) -> list[Row]:
    device, arguments = jax.devices()[0], Arguments(manifest["arguments"])
    rows, loaded, plain_gradients = [], [], None
    for program in manifest["programs"]:
        rows.append(row := Row(program["method"], program.get("failure")))
        if row.failure:
            continue
        text = gzip.decompress((folder / program["file"]).read_bytes()).decode()
        try:
            executable = device.client.compile_and_load(
                text, xla_client.DeviceList((device,)), backend.get_compile_options(1, 1)
            )
            set_memory(row, executable)
            outputs = timed(executable, arguments.take(program["arguments"]))[1]
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            row.failure = OUT_OF_MEMORY
            continue
        gradients = [np.array(output) for output in outputs[: program["gradients"]]]
        del outputs
        if row.method == "plain":
            plain_gradients = gradients
        elif plain_gradients:
            row.gradient_error = results.gradient_error(gradients, plain_gradients)
        loaded.append((row, executable, program["arguments"]))
    for _ in range(rounds):  # interleaved, so that all meet the same conditions
        for row, executable, numbers in loaded:
            row.round_seconds.append(timed(executable, arguments.take(numbers))[0])
    for row, _, _ in loaded:
        row.set_times(row.round_seconds, rows[0])
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("folder", type=Path, help="what tf-export wrote")
    parser.add_argument("--platform", choices=["cuda", "cpu"], default="cuda")
    options.add_rounds(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    manifests = [json.loads(path.read_text()) for path in sorted(args.folder.glob("*.json"))]
    manifests = [manifest for manifest in manifests if "programs" in manifest]
    if not manifests:
        sys.exit(f"{args.folder} holds no exported steps. Write them with tf-export.")

    jax.config.update("jax_platforms", args.platform)
    jax.config.update("jax_enable_x64", True)  # TensorFlow's seeds have 64 bits
    gpu = jax.devices()[0].device_kind if args.platform == "cuda" else None
    machine = results.describe_machine(gpu)
    route = (
        f"Exported as StableHLO and run by JAX on {results.device_in_words(machine)}; "
        "peaks from XLA's buffer assignment."
    )
    found = []
    for manifest in manifests:
        rows = run_programs(manifest, args.folder, args.rounds)
        found.append(
            results.Result(manifest["workload"], manifest["sizes"], True, route, machine, rows)
        )
        found[-1].details["exported_on"] = manifest["exported_on"]
        print(results.table(found[-1]), flush=True)
        results.save(found, args.json)
