"""The names that the jobs take for the ways of computing a gradient on TensorFlow."""

import argparse
import re

HELP = (
    "plain; recompute_grad, remat or blocks (tf.recompute_grad, keras.remat or "
    "memsaver.checkpointed around each block, or with =N around every N); sqrt (memsaver keeps "
    "every sqrt(n)-th block's output); auto, memory, speed, budget=0.25, =2GiB or =device "
    "(memsaver.gradients); by hand, and joined to each other or to recompute_grad by +: "
    "accumulate=N (micro-batches of N), chunked_loss=N and chunked_attention=N (N positions at a "
    "time, for llm without --xla)"
)

_WRAPPER = r"(recompute_grad|remat|blocks)(=[1-9]\d*)?"
_BY_HAND = rf"({_WRAPPER}|(accumulate|chunked_loss|chunked_attention)=[1-9]\d*)"
_FORMS = rf"plain|sqrt|auto|memory|speed|budget=.+|{_BY_HAND}(\+{_BY_HAND})*"


def method_name(text: str) -> str:
    """An argparse type, so that a typing error does not end a long run."""
    if not re.fullmatch(_FORMS, text):
        raise argparse.ArgumentTypeError(f"unknown method {text!r}. Use: {HELP}")
    return text


def with_plain_first(methods: list[str]) -> list[str]:
    """Plain backpropagation always runs, because every ratio refers to it."""
    return list(dict.fromkeys(["plain", *methods]))
