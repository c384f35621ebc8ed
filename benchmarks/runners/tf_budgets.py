"""Whether budgets hold on kinds of model that nothing was fitted to.

Each kind trains for four steps under each of five budgets, from the lowest peak that memsaver
offers to the plain step's measured one. The exit status is 1 if a budget is refused, passed after
the second step or passed without a warning, or if a step takes more than the plain one.
Run it with TF_ENABLE_ONEDNN_OPTS=0 and =1.
"""

import gc
import json
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import memsaver
from benchmarks.common import options, tf_measuring
from benchmarks.common.results import MIB
from benchmarks.models.tf_kinds import KINDS

STEPS, BUDGETS = 4, 5
PLAIN_NOISE = 1.03  # two runs of one plain step differ, as its ops run in any order

Trainer = tuple[Callable[[], object], Any]  # one step, and what `plan_of` takes


@dataclass(frozen=True)
class Trial:
    case: str
    budget_bytes: int
    plain_bytes: int
    peaks: Sequence[int] = ()  # of each step; none if the budget was refused
    predicted_bytes: int = 0
    warned: bool = False
    left_bytes: int = 0  # that the first step left allocated, which memsaver counts as resident

    @property
    def settled_bytes(self) -> int:
        return max(self.peaks[2:])

    @property
    def misses(self) -> list[str]:
        if not self.peaks:
            return ["refused"]
        found = {
            "passed after the second step": self.settled_bytes > self.budget_bytes,
            "passed in silence": max(self.peaks) > self.budget_bytes and not self.warned,
            "more than plain": self.settled_bytes > PLAIN_NOISE * self.plain_bytes,
        }
        return [miss for miss, happened in found.items() if happened]

    def __str__(self) -> str:
        peaks = " ".join(f"{peak / MIB:.1f}" for peak in self.peaks)
        return (
            f"{self.case}: plain {self.plain_bytes / MIB:.1f}, budget {self.budget_bytes / MIB:.1f}"
            f", predicted {self.predicted_bytes / MIB:.1f}, steps {peaks} MiB"
        ) + "".join(f"; {note}" for note in ["warned"] * self.warned + self.misses)


def through_model(model: keras.Model, x: tf.Tensor, y: tf.Tensor, budget: int | None) -> Trainer:
    if budget:
        memsaver.checkpoint_model(model, budget=budget)
    return partial(model.train_on_batch, x, y), model


def through_function(model: keras.Model, x: tf.Tensor, y: tf.Tensor, budget: int | None) -> Trainer:
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.get(model.loss)(y, model(x, training=True)))
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    traced = memsaver.function(step, budget=budget) if budget else tf.function(step)
    return partial(traced, x, y), traced


ENTRIES = {"checkpoint_model": through_model, "function": through_function}


class Measured(NamedTuple):
    peaks: list[int]  # of each step
    left_bytes: int  # allocated by the first step, and still there after it


def measured(step: Callable[[], object]) -> Measured:
    meter, resident = tf_measuring.Meter(), []
    gc.collect()  # or an earlier trial's constants would be freed in the first step
    for _ in range(STEPS):
        meter.start()
        resident.append(meter.resident_bytes)
        step()
        meter.stop()
    return Measured(meter.peaks, resident[1] - resident[0])


def trials(kind: str, precision: str, entry: str) -> Iterator[Trial]:
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(precision)
    try:
        trainer = partial(ENTRIES[entry], *KINDS[kind].build())
    finally:
        keras.config.set_dtype_policy("float32")
    case, plain_bytes = f"{kind}, {precision}, {entry}", max(measured(trainer(None)[0]).peaks[1:])
    try:
        trainer(1)[0]()
    except memsaver.BudgetError as error:
        lowest_bytes = error.lowest_peak_bytes
    else:
        raise AssertionError(f"{case} took a budget of one byte")
    budgets = np.linspace(lowest_bytes, max(plain_bytes, lowest_bytes), BUDGETS)
    for budget in dict.fromkeys(map(int, budgets)):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            step, planned = trainer(budget)
            try:
                peaks, left_bytes = measured(step)
            except memsaver.BudgetError:
                peaks, left_bytes = [], 0
        predicted_bytes = memsaver.plan_of(planned).peak_bytes if peaks else 0
        warned = any("budget" in str(warning.message) for warning in said)
        yield Trial(case, budget, plain_bytes, peaks, predicted_bytes, warned, left_bytes)


def summary(found: Sequence[Trial]) -> Iterator[str]:
    ran = [trial for trial in found if trial.peaks]
    yield tf_measuring.route()
    yield f"{len(found)} budgets, {sum(t.warned for t in ran)} of them with a warning"
    ratios: dict[str, Callable[[Trial], float]] = {
        "measured / budget, in any step": lambda t: max(t.peaks) / t.budget_bytes,
        "measured / budget, after the second": lambda t: t.settled_bytes / t.budget_bytes,
        "measured / predicted": lambda t: t.settled_bytes / t.predicted_bytes,
    }
    for name, ratio in ratios.items() if ran else ():
        values, worst = [ratio(trial) for trial in ran], max(ran, key=ratio)
        yield (
            f"{name}: least {min(values):.2f}, median {statistics.median(values):.2f}, "
            f"worst {max(values):.2f} ({worst.case})"
        )
    yield from (f"MISSED {trial}" for trial in found if trial.misses)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("kinds", nargs="*", help=f"default: all of {', '.join(KINDS)}")
    precisions = ["float32", "mixed_bfloat16", "mixed_float16"]
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions[:2])
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    options.add_json(parser)
    args, found = parser.parse_args(arguments), []
    if unknown := [kind for kind in args.kinds if kind not in KINDS]:
        parser.error(f"unknown kind {unknown[0]!r}: choose from {', '.join(KINDS)}")
    for kind in args.kinds or KINDS:
        for precision in args.precisions:
            for entry in args.entries:
                for trial in trials(kind, precision, entry):
                    print(trial, flush=True)
                    found.append(trial)
    print("", *summary(found), sep="\n")
    if args.json:
        args.json.write_text(json.dumps([asdict(trial) for trial in found], indent=1))
    return int(any(trial.misses for trial in found))
