"""The arithmetic, scratch memory and split rules of cuDNN's fused attention and LSTM kernels.

Keras picks these kernels by itself on a GPU. This module follows JAX's
`fused_attention_stablehlo.py` and `experimental/rnn.py`, and has not run on a GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from memsaver.jax import primitives
from memsaver.jax.program import Op, Program
from memsaver.machine.labels import Combine, Labels, Rule

Shape = tuple[int, ...]

_HEADS_FIRST = 1  # the `layout` BNTH. The other is BTNH: batch, tokens, heads, features.
# The position of the reserve space among the outputs of `rnn_fwd` and the inputs of `rnn_bwd`.
_RESERVE_OUTPUT, _RESERVE_INPUT = 3, 8
_FORWARD_OPERANDS = (3, 4, 5, 6, 9)  # the inputs of `rnn_bwd` that `rnn_fwd` took too
_KERNELS_PER_TIME_STEP = 2  # the recurrent product, and the gates
# An LSTM's workspace, as a share of its reserve space. This is an allowance, as on TensorFlow,
# because cuDNN does not publish the size.
_WORKSPACE_PER_RESERVE = 2 / 3


@dataclass(frozen=True)
class _Sizes:
    """The axis sizes of a query, a key or a value, whichever layout it has."""

    batch: int
    heads: int
    tokens: int
    features: int


def _query_key_value(op: Op, inputs: Sequence[Shape]) -> list[_Sizes]:
    order = (0, 1, 2, 3) if op.params["layout"] == _HEADS_FIRST else (0, 2, 1, 3)
    return [_Sizes(*(shape[axis] for axis in order)) for shape in inputs[:3]]


def _mask_name(op: Op) -> str:
    if "mask_type" in op.params:
        return op.params["mask_type"].name
    return "CAUSAL" if op.params["use_causal_mask"] else "NO_MASK"  # the float8 kernels


def operations(program: Program, op: Op) -> int:
    """Return the floating-point operations in the kernel's matrix products."""
    inputs, is_backward = [program.shape(v) for v in op.inputs], "bwd" in op.kind
    if op.kind in primitives.CUDNN_LSTM:
        x, _, _, weights = inputs[3:7] if is_backward else inputs[:4]
        return 2 * x[0] * x[1] * math.prod(weights) * (2 if is_backward else 1)
    query, key, value = _query_key_value(op, inputs)
    # In paged attention, the key's first axis counts pages instead of examples.
    keys_seen = key.batch * key.tokens // max(query.batch, 1)
    if "CAUSAL" in _mask_name(op):
        keys_seen = (keys_seen + 1) // 2
    keys_seen = min(keys_seen, op.params.get("sliding_window_length") or keys_seen)
    # The backward kernel computes the scores again, and then four gradients.
    by_key, by_value = (3, 2) if is_backward else (1, 1)
    scores = query.batch * query.heads * query.tokens * keys_seen
    return 2 * scores * (by_key * key.features + by_value * value.features)


def launches(program: Program, op: Op) -> int:
    """Return how many kernels the op launches in sequence. A smaller batch needs just as many."""
    if op.kind not in primitives.CUDNN_LSTM:
        return 1
    time_steps = program.shape(op.inputs[0])[1]
    return max(_KERNELS_PER_TIME_STEP * time_steps * op.params["num_layers"], 1)


def workspace_bytes(program: Program, op: Op, bytes_of: Callable[[int], int]) -> int:
    """Return the bytes to allow for the kernel's scratch memory."""
    if (reserve := reserve_of(op)) is not None:
        return int(_WORKSPACE_PER_RESERVE * bytes_of(reserve))
    if "bwd" not in op.kind:
        return 0
    query, key, _ = _query_key_value(op, [program.shape(v) for v in op.inputs])
    # The query's gradient is accumulated in float32. Keys and values that several heads share first
    # get a separate gradient for each head.
    found = 4 * bytes_of(op.inputs[0]) // program.types[op.inputs[0]].dtype.itemsize
    if key.heads < query.heads:
        found += sum(map(bytes_of, op.inputs[1:3])) * query.heads // key.heads
    return found


def attention_rule(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Rule | None:
    """Return the split rule of fused attention, or `None` if it cannot be split.

    It splits along the batch and the heads, the same axes that JAX can shard over devices.
    """
    bias, query_lengths, key_lengths, *packed_or_paged = inputs[3:10]
    # Packed or paged sequences do not follow the batch axis, and a `score_mod` may read a score's
    # position.
    if any(map(math.prod, packed_or_paged)) or op.params.get("score_mod"):
        return None
    query, key, _ = _query_key_value(op, inputs)
    bias_batch, bias_heads = bias[:2] if math.prod(bias) else (1, 1)
    batch = "batch" if bias_batch in (1, query.batch) else None
    # Splitting renumbers the heads. But ALiBi's slopes depend on a head's index, and so does the
    # group of keys that a head reads.
    are_heads_alike = _mask_name(op) != "ALIBI" and {key.heads, bias_heads} <= {1, query.heads}
    heads = "heads" if are_heads_alike else None

    def in_layout(label: str | None) -> Labels:
        is_first = op.params["layout"] == _HEADS_FIRST
        return (batch, label, None, None) if is_first else (batch, None, label, None)

    of_query, of_key = in_layout(heads), in_layout(heads if key.heads > 1 else None)
    of_bias = (batch if bias_batch > 1 else None, heads if bias_heads > 1 else None, None, None)
    of_statistics = (batch, heads, None)
    # An operand that is not used is an empty vector.
    operands: list[Labels] = [of_query, of_key, of_key, of_bias[: len(bias)]]
    operands += [(batch if math.prod(each) else None,) for each in (query_lengths, key_lengths)]
    operands += [(None,)] * len(packed_or_paged)
    if "bwd" not in op.kind:
        return Rule(tuple(operands), (of_query, of_statistics)[: len(outputs)])
    gradients = tuple(operands[: len(outputs)])
    return Rule((*operands, of_statistics, of_query, of_query), gradients, Combine.SUM)


def lstm_rule(program: Program, op: Op) -> Rule | None:
    """Return the rule that splits an LSTM along the batch, or `None` if it cannot be split.

    The reserve space is the buffer in which the forward op saves the gates of all time steps, in a
    layout that only cuDNN knows. The LSTM can be split only if the program makes that buffer, does
    not return it, and reads it nowhere but in the backward op.

    The rule labels the buffer with one row per example (`shape_for_splitting`), since a chunk makes
    and reads a smaller one. But a chunk's reserve space is not a slice of the whole one, so it
    never enters or leaves a loop: see `forward_again`.
    """
    reserve = reserve_of(op)
    assert reserve is not None
    ends = [program.producer.get(reserve), *program.readers.get(reserve, ())]
    kinds = [end and end.kind for end in ends]
    if kinds not in (["rnn_fwd"], ["rnn_fwd", "rnn_bwd"]) or reserve in program.results:
        return None
    sequence, state, weights = ("batch", None, None), (None, "batch", None), (None,)
    results, operands = (sequence, state, state), (sequence, state, state, weights)
    of_reserve, lengths, count = ("batch", None), ("batch",), launches(program, op)
    if op.kind == "rnn_fwd":
        return Rule((*operands, lengths), (*results, of_reserve), launches=count)
    read = (*results, *operands, sequence, of_reserve, lengths)
    return Rule(read, operands, Combine.SUM, launches=count)


def reserve_of(op: Op) -> int | None:
    """Return the reserve space that an LSTM op makes or reads, or `None` for any other op."""
    if op.kind == "rnn_fwd":
        return op.outputs[_RESERVE_OUTPUT]
    return op.inputs[_RESERVE_INPUT] if op.kind == "rnn_bwd" else None


def is_reserve(program: Program, value: int) -> bool:
    """Return whether the value is the reserve space of an LSTM that `lstm_rule` can split."""
    op = program.producer.get(value)
    return bool(op and reserve_of(op) == value and lstm_rule(program, op))


def shape_for_splitting(program: Program, value: int) -> Shape:
    """Return a value's shape for the region search. A reserve space gets one row per example."""
    if not is_reserve(program, value):
        return program.shape(value)
    batch = program.shape(program.producer[value].inputs[0])[0]
    return batch, program.elements(value) // max(batch, 1)


def forward_of(program: Program, backward: Op) -> Op | None:
    """Return the forward LSTM op that saved activations (cuDNN's reserve space) for this one.

    Returns `None` if the program takes those activations as an input.
    """
    return program.producer.get(backward.inputs[_RESERVE_INPUT])


def forward_again(program: Program, backward: Op) -> Op:
    """Return a copy of the forward op that reads its inputs from the backward op's operands.

    The copy recomputes the reserve space wherever the two ops are not in the same loop over chunks.
    """
    forward = program.producer[backward.inputs[_RESERVE_INPUT]]
    return replace(forward, inputs=tuple(backward.inputs[slot] for slot in _FORWARD_OPERANDS))
