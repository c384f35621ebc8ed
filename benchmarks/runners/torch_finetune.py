"""Fine-tune a pretrained language model with LoRA under one memory limit, in three ways.

    python -m benchmarks torch-finetune --longest   # on a CPU
    python -m benchmarks torch-finetune --limit 20GiB --length 4096 --bfloat16 --longest  # a GPU

    plain      Transformers' Trainer
    trl        TRL's SFTTrainer as it comes: gradient checkpointing, and logits in tiles
    memsaver   that SFTTrainer, after memsaver.checkpoint_model(model)

The limit is for a step, above the weights. It is not enforced, so that every method has a loss
curve. Needs requirements-torch.txt. The text is the language reference that ships with Python.
"""

import argparse
import contextlib
import functools
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

import memsaver
from benchmarks.common import options, results
from benchmarks.common.results import Result, Row
from memsaver.core.units import format_bytes, parse_bytes
from memsaver.tools.largest import largest_within
from memsaver.torch.supervisor import Meter

_METHODS = ("plain", "trl", "memsaver")
_IS_ON_GPU = torch.cuda.is_available()
_TOLERANCE = 0.1  # of the longest sequence


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if _IS_ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)


def _trainer(method: str, length: int, args: argparse.Namespace, folder: str) -> Any:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    dtype = torch.bfloat16 if args.bfloat16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05))
    text = " ".join(" ".join(topics.values()).split())
    rows = np.resize(tokenizer(text, verbose=False).input_ids, (args.steps, length)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    settings = {
        "per_device_train_batch_size": 1,
        "max_steps": args.steps,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": not _IS_ON_GPU,
        "bf16": args.bfloat16,
        "disable_tqdm": True,
    }
    if method == "plain":
        return transformers.Trainer(
            model, transformers.TrainingArguments(folder, **settings), train_dataset=data
        )
    if method == "memsaver":
        memsaver.checkpoint_model(model)
    config = trl.SFTConfig(folder, max_length=length, **settings)
    return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


def _peak_bytes(trainer: Any) -> int:
    batch = next(iter(trainer.get_train_dataloader()))
    trainer.current_gradient_accumulation_steps = 1
    if _IS_ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    with (meter := Meter("GPU:0" if _IS_ON_GPU else "CPU:0")).piece():
        trainer.training_step(trainer.model, batch)
    return meter.peak_bytes


def finetune(args: argparse.Namespace, folder: str) -> list[Row]:
    rows: list[Row] = []
    for method in _METHODS:
        trainer, timer = _trainer(method, args.length, args, folder), Timer()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(timer)
        trainer.train()
        losses = [float(log["loss"]) for log in trainer.state.log_history if "loss" in log]
        row = Row(method, peak_bytes=_peak_bytes(trainer), losses=losses)
        row.first_call_seconds = timer.seconds[0]
        row.set_times(timer.seconds[2:], rows[0] if rows else None)  # the first two may plan
        row.failure = "over the limit" if row.peak_bytes > args.limit else None
        rows.append(row)
    return rows


def longest(row: Row, args: argparse.Namespace, folder: str) -> Row:
    """Find the longest sequence whose first step has run within the limit."""

    @functools.cache
    def peak_bytes(length: int) -> int:
        with contextlib.suppress(torch.OutOfMemoryError):
            return _peak_bytes(_trainer(row.method, length, args, folder))
        return 2 * args.limit

    config = transformers.AutoConfig.from_pretrained(args.model)
    first = max(args.length * args.limit // row.peak_bytes, 2)
    length = largest_within(
        peak_bytes, args.limit, first, _TOLERANCE, config.max_position_embeddings
    )
    return Row(row.method, largest=length, peak_bytes=peak_bytes(length) if length else None)


def main(argv: list[str]) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=parse_bytes, default="192MiB", metavar="SIZE")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=8, help="at least 3")
    parser.add_argument("--bfloat16", action="store_true", help="for weights and activations")
    parser.add_argument("--longest", action="store_true", help="also find the longest sequence")
    options.add_json(parser)
    args = parser.parse_args(argv)
    if args.steps < 3:
        parser.error("--steps must be at least 3, as the first two are not timed")
    machine = results.describe_machine(torch.cuda.get_device_name() if _IS_ON_GPU else None)
    route = f"Run on {results.device_in_words(machine)}. Peaks are from PyTorch's allocator."
    found = []

    def report(sizes: dict[str, int], how: str, rows: list[Row]) -> None:
        found.append(Result(args.model, sizes, False, f"{route} {how}", machine, rows))
        results.save(found, args.json)
        print(results.table(found[-1]), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        rows, limit = finetune(args, folder), format_bytes(args.limit)
        report({"batch": 1, "length": args.length}, f"The limit is {limit}.", rows)
        if args.longest:
            rows = [longest(row, args, folder) for row in rows]
            report({"batch": 1}, f"The longest sequence within {limit}, to a tenth.", rows)
