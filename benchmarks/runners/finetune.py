"""Fine-tune pretrained distilgpt2 through KerasHub and `fit`, plain and with memsaver.

    python -m benchmarks finetune full lora --json finetune.json
    python -m benchmarks finetune full lora --tiny    # a random backbone; downloads nothing
    KERAS_BACKEND=jax python -m benchmarks finetune lora

Needs requirements-finetune.txt. The text is the language reference that ships with Python.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse
import gc
from pydoc_data.topics import topics
from typing import Any

import keras
import keras_hub
import numpy as np

import memsaver
from benchmarks.common import options, results, tf_measuring
from benchmarks.common.results import MIB, Result, Row
from benchmarks.methods import tf_steps
from benchmarks.models import tf_workloads

PRESET = "hf://distilbert/distilgpt2"
LORA_RANK = 8
METHODS = ("plain", "memsaver")
ON_JAX = keras.backend.backend() == "jax"


class JaxMeter(keras.callbacks.Callback):
    """The losses of `fit`. The peak and the time are of `train_on_batch`, afterwards."""

    def __init__(self, x: dict[str, np.ndarray], y: np.ndarray, batch: int) -> None:
        super().__init__()
        self.batch = keras.tree.map_structure(lambda rows: rows[:batch], (x, y))
        self.losses: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.losses.append(float(logs["loss"]))

    def row(self, method: str, plain: Row | None = None) -> Row:
        found = memsaver.measure(self.model.train_on_batch, *self.batch, runs=1)
        row = Row(method, peak_bytes=found.peak_bytes, losses=self.losses)
        row.set_times([found.seconds], plain)
        row.set_prediction(tf_steps.plan_of(self.model))
        return row


def token_rows(rows: int, length: int, tiny: bool) -> np.ndarray:
    count = rows * (length + 1)
    text = " ".join(" ".join(topics.values()).split())
    if tiny:
        tokens = np.frombuffer(text.encode(), np.uint8)
    else:
        tokenizer = keras_hub.tokenizers.GPT2Tokenizer.from_preset(PRESET)
        tokens = np.asarray(tokenizer(text[: 8 * count]))
    return np.resize(tokens, (rows, length + 1)).astype("int32")  # repeats the text if it must


def new_model(mode: str, length: int, tiny: bool, accuracy: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    if tiny:
        backbone = keras_hub.models.GPT2Backbone(
            vocabulary_size=256,
            num_layers=4,
            num_heads=2,
            hidden_dim=32,
            intermediate_dim=128,
            max_sequence_length=length,
        )
    else:
        backbone = keras_hub.models.GPT2Backbone.from_preset(PRESET)
    if mode == "lora":
        backbone.enable_lora(LORA_RANK)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    optimizer = keras.optimizers.AdamW(1e-3 if mode == "lora" else 5e-5)
    # The constructor has compiled it with the metric, and `None` would leave that in place.
    model.compile(optimizer=optimizer, weighted_metrics="auto" if accuracy else [])
    return model


def finetune(mode: str, tokens: np.ndarray, args: argparse.Namespace) -> Result:
    x = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, :-1])}
    rows = []
    for method in [args.only] if args.only else METHODS:
        keras.backend.clear_session()
        gc.collect()
        model = new_model(mode, args.length, args.tiny, not args.no_accuracy)
        meter = JaxMeter(x, tokens[:, 1:], args.batch) if ON_JAX else tf_measuring.FitMeter()
        if method == "memsaver":
            memsaver.checkpoint_model(model, checkpoints=args.checkpoints)
        model.fit(x, tokens[:, 1:], args.batch, shuffle=False, verbose=0, callbacks=[meter])
        rows.append(meter.row(method, rows[0] if rows else None))
        rows[-1].resident_bytes = tf_workloads.bytes_of(model.variables + model.optimizer.variables)

    name = f"{'a tiny random GPT-2' if args.tiny else 'distilgpt2'}, {mode}"
    name += ", no accuracy metric" if args.no_accuracy else ""
    sizes = {"batch": args.batch, "length": args.length, "steps": args.steps}
    route = tf_measuring.route(ON_JAX, args.note)
    route = route.replace("by TensorFlow", "by JAX") if ON_JAX else route
    result = Result(name, sizes, bool(model.jit_compile), route, tf_measuring.machine(), rows)
    if plan := tf_steps.plan_of(model):
        result.lower_bound_bytes = tf_measuring.lower_bound_bytes(plan)
        result.details = what_sets_the_peak(model, plan, args.batch * args.length)
    return result


def what_sets_the_peak(model: keras.Model, plan: memsaver.Plan, tokens: int) -> dict[str, Any]:
    summary = plan._record.summary
    logits_bytes = 4 * tokens * model.backbone.vocabulary_size
    gradients_bytes = tf_workloads.bytes_of(model.trainable_variables)
    return {
        "logits_bytes": logits_bytes,
        "gradients_bytes": gradients_bytes,
        "bound_bytes": 2 * logits_bytes + gradients_bytes,
        "peak_at": summary.peak_at.name,
        "held_at_peak": [
            {"name": held.name, "count": held.count, "bytes": held.bytes}
            for held in summary.held_after
        ],
    }


def explanation(result: Result) -> str:
    if not (details := result.details):
        return ""
    lines = [
        f"The logits ({details['logits_bytes'] / MIB:.1f} MiB), their gradient and the weights' "
        f"gradients ({details['gradients_bytes'] / MIB:.1f} MiB) take "
        f"{details['bound_bytes'] / MIB:.1f} MiB. memsaver's measured peak is "
        f"{result.row('memsaver').peak_bytes / details['bound_bytes']:.2f}x that.",
        f"The plan's peak is at {details['peak_at']}, where it holds:",
    ]
    for held in details["held_at_peak"]:
        others = f" and {held['count'] - 1} more" if held["count"] > 1 else ""
        lines.append(f"{held['bytes'] / MIB:9.1f} MiB  {held['name']}{others}")
    return "\n".join([*lines, ""])


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("modes", nargs="+", choices=["full", "lora"])
    parser.add_argument("--tiny", action="store_true", help="a small random backbone over bytes")
    parser.add_argument("--batch", type=options.positive, default=4, help="default: 4")
    parser.add_argument("--length", type=options.positive, default=512, help="default: 512")
    parser.add_argument("--steps", type=options.positive, default=5, help="default: 5")
    parser.add_argument("--checkpoints", choices=["auto", "memory", "speed"], default="auto")
    parser.add_argument("--only", choices=METHODS, help="leave the other out")
    parser.add_argument(
        "--no-accuracy",
        action="store_true",
        help="drop KerasHub's default metric, whose argmax copies the logits on a CPU",
    )
    options.add_note(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("the first step only traces and warms up: pass --steps 2 or more")
    tokens, found = token_rows(args.steps * args.batch, args.length, args.tiny), []
    for mode in args.modes:
        found.append(finetune(mode, tokens, args))
        print(results.table(found[-1]) + explanation(found[-1]), flush=True)
        results.save(found, args.json)
