"""One step of a workload by each method of `tf_names`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

import memsaver
from benchmarks.common.results import OVER_BUDGET
from benchmarks.methods import tf_by_hand
from benchmarks.models.tf_workloads import Block, LongSequence, Workload

_WRAPPERS = {
    "plain": lambda block: block,
    "recompute_grad": tf.recompute_grad,
    "remat": keras.remat,
    "blocks": memsaver.checkpointed,
}


class NotApplicable(ValueError):
    """The method has no place in this workload."""


def make_step(
    work: Workload, method: str, xla: bool, optimizer: keras.Optimizer | None = None
) -> Any:
    """A `tf.function` of `(x, y)` that returns the gradients, or applies them."""
    gradients = _gradients_by(work, method)

    def step(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor] | None:
        found = gradients(x, y)
        return optimizer.apply(found, work.trainable) if optimizer else found

    return tf.function(step, jit_compile=xla, autograph=False)


def _gradients_by(work: Workload, method: str) -> Callable[[tf.Tensor, tf.Tensor], list]:
    parts = dict(part.partition("=")[::2] for part in method.split("+"))
    size, loss_rows, attention_rows = (
        int(parts.pop(name, 0)) for name in ("accumulate", "chunked_loss", "chunked_attention")
    )
    if (loss_rows or attention_rows) and not isinstance(work, LongSequence):
        raise NotApplicable("only llm is written in chunks")
    if size and len(work.x) % size:
        raise NotApplicable(f"{size} does not divide the batch")
    gradients = _whole_batch_by(
        work.chunked(loss_rows, attention_rows) if loss_rows or attention_rows else work,
        work.trainable,
        *next(iter(parts.items()), ("plain", "")),
    )
    shapes = [variable.shape for variable in work.trainable]
    return (
        partial(tf_by_hand.accumulated, gradients, shapes=shapes, size=size) if size else gradients
    )


def _whole_batch_by(
    work: Workload, weights: list[keras.Variable], name: str, value: str
) -> Callable[[tf.Tensor, tf.Tensor], list]:
    group = int(value or 1) if name in _WRAPPERS else 1
    if name != "plain" and name in (*_WRAPPERS, "sqrt") and group > work.longest_group:
        raise NotApplicable(f"no run of {group} blocks" if work.blocks else "no blocks to wrap")

    def by_tape(x: tf.Tensor, y: tf.Tensor) -> list:
        with tf.GradientTape() as tape:
            loss = work.loss(x, y, _WRAPPERS[name], group)
        return tape.gradient(loss, weights)

    def by_square_root(x: tf.Tensor, y: tf.Tensor) -> list:
        outputs = []

        def noting(block: Block) -> Block:
            def run(*inputs: tf.Tensor) -> tf.Tensor:
                outputs.append(block(*inputs))
                return outputs[-1]

            return run

        loss = work.loss(x, y, noting)
        stride = round(math.sqrt(len(outputs)))
        return memsaver.gradients(loss, weights, checkpoints=outputs[stride - 1 :: stride])

    def by_planner(x: tf.Tensor, y: tf.Tensor) -> list:
        options = {"budget": value} if name == "budget" else {"checkpoints": name}
        return memsaver.gradients(work.loss(x, y), weights, **options)

    return by_tape if name in _WRAPPERS else by_square_root if name == "sqrt" else by_planner


def plan_of(step: Any) -> memsaver.Plan | None:
    try:
        return memsaver.plan_of(step)
    except ValueError:
        return None


def refusal(error: NotApplicable | memsaver.BudgetError) -> str:
    """The text of the row for a method that cannot run."""
    return OVER_BUDGET if isinstance(error, memsaver.BudgetError) else str(error)
