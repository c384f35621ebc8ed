"""Compare methods on PyTorch: peak, time and exactness of a forward and a backward pass.

    python -m benchmarks torch-compare llama-1b --bfloat16 --longest 60GiB   # on a GPU
    python -m benchmarks torch-compare llama --longest 256MiB                # on a CPU
    python -m benchmarks torch-compare others --methods auto                 # ten architectures

It runs on a GPU if there is one. The methods:

    blocks                      Transformers' own gradient checkpointing
    blocks+chunked_loss         that, with a causal loss in chunks by hand
    blocks+micro_batches        that, with gradients accumulated over up to eight parts of the batch
    activation_memory_budget=S  torch.compile with that share
    auto, memory, budget=B      memsaver.torch.compile
    inductor                    "auto" with backend="inductor"

Needs PyTorch and Transformers, PEFT for lora, and Diffusers for the U-Net. memsaver need not be
installed.
"""

import argparse
import contextlib
import copy
import functools
import re
from typing import Any

import torch

import memsaver
from benchmarks.common import options, results
from benchmarks.common.results import OUT_OF_MEMORY, OVER_BUDGET, Result, Row
from benchmarks.common.torch_measuring import IS_ON_GPU, Trainee
from benchmarks.methods.torch_steps import loss_under
from benchmarks.models.torch_workloads import LLAMAS, OTHERS, WORKLOADS, Workload
from memsaver.core.units import format_bytes, parse_bytes
from memsaver.tools.largest import largest_within

_METHODS = ["blocks", "blocks+chunked_loss", "activation_memory_budget=0.2", "auto", "memory"]
_A_METHOD = (
    r"blocks(\+chunked_loss|\+micro_batches)?"
    r"|activation_memory_budget=[\d.]+|auto|memory|budget=.+|inductor"
)
_TOLERANCE = 0.1  # of the longest sequence


def _trainee(method: str, original: torch.nn.Module, workload: Workload) -> Trainee:
    model = copy.deepcopy(original)
    return Trainee(model, loss_under(method, model, workload.loss))


def _inputs(workload: Workload, model: Any, sizes: dict[str, int]) -> dict[str, torch.Tensor]:
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in workload.inputs(**sizes).items()
    }


def compare(workload: Workload, model: Any, methods: list[str], rounds: int) -> list[Row]:
    inputs, rows, running, expected = _inputs(workload, model, workload.sizes), [], [], None
    for method in methods:
        rows.append(row := Row(method))
        try:
            trainee = _trainee(method, model, workload)
            row.first_call_seconds = trainee.seconds(inputs)
        except (torch.OutOfMemoryError, memsaver.BudgetError) as error:
            row.failure = OVER_BUDGET if isinstance(error, memsaver.BudgetError) else OUT_OF_MEMORY
            continue
        expected = trainee.gradients() if method == "plain" else expected
        row.gradient_error = expected and results.gradient_error(trainee.gradients(), expected)
        row.peak_bytes = trainee.peak_bytes(inputs)
        with contextlib.suppress(TypeError, ValueError):  # the method is not memsaver's
            row.set_prediction(memsaver.plan_of(trainee.loss))
        running.append((row, trainee))
    seconds = [[trainee.seconds(inputs) for _, trainee in running] for _ in range(rounds)]
    for (row, _), own in zip(running, zip(*seconds, strict=True), strict=True):
        row.set_times(own, rows[0])
    return rows


def longest(workload: Workload, model: Any, method: str, most_bytes: int) -> Row:
    """Find the longest sequence whose step has run within these bytes."""

    @functools.cache
    def peak_bytes(length: int) -> int:
        torch.compiler.reset()
        inputs = _inputs(workload, model, workload.sizes | {"length": length})
        try:
            (trainee := _trainee(method, model, workload)).seconds(inputs)
            return trainee.peak_bytes(inputs)
        except (torch.OutOfMemoryError, memsaver.BudgetError):
            return 2 * most_bytes

    length = largest_within(
        peak_bytes, most_bytes, workload.sizes["length"] // 4, _TOLERANCE, 2**20
    )
    return Row(method, largest=length, peak_bytes=peak_bytes(length) if length else None)


def _method(text: str) -> str:
    if not re.fullmatch(_A_METHOD, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no method: see --help")
    return text


def main(argv: list[str]) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("models", nargs="+", choices=[*WORKLOADS, "others"])
    parser.add_argument("--methods", nargs="+", type=_method, default=_METHODS)
    parser.add_argument("--bfloat16", action="store_true", help="for weights and activations")
    parser.add_argument(
        "--longest",
        type=parse_bytes,
        metavar="SIZE",
        help="also find a Llama's longest sequence whose step takes at most this",
    )
    options.add_rounds(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    names = [each for name in args.models for each in (OTHERS if name == "others" else [name])]
    if set(names) - LLAMAS.keys() and args.longest:
        parser.error("--longest is for the Llamas")
    if set(names) - {*LLAMAS, "lora"} and "blocks+chunked_loss" in args.methods:
        parser.error("blocks+chunked_loss is for the Llamas and lora: pass other --methods")
    machine = results.describe_machine(torch.cuda.get_device_name() if IS_ON_GPU else None)
    route = f"Run on {results.device_in_words(machine)}. Peaks are from PyTorch's allocator."
    found, methods = [], ["plain", *args.methods]

    def report(name: str, sizes: dict[str, int], how: str, rows: list[Row]) -> None:
        found.append(Result(name, sizes, False, how, machine, rows))
        results.save(found, args.json)
        print(results.table(found[-1]), flush=True)

    for name in names:
        torch.manual_seed(0)
        with torch.device("cuda" if IS_ON_GPU else "cpu"):
            model = (workload := WORKLOADS[name]).build().train()
        model = model.to(torch.bfloat16) if args.bfloat16 else model
        report(name, workload.sizes, route, compare(workload, model, methods, args.rounds))
        if args.longest:
            rows = [longest(workload, model, method, args.longest) for method in methods]
            how = f"{route} The longest sequence within {format_bytes(args.longest)}, to a tenth."
            report(name, {"batch": workload.sizes["batch"]}, how, rows)
