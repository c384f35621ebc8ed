"""cuDNN's fused attention and LSTM: their work, their scratch and their split rules.

Keras picks these kernels by itself on a GPU. This follows JAX's `fused_attention_stablehlo.py` and
`experimental/rnn.py`, and has not run on a GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from memsaver.jax import primitives
from memsaver.jax.program import Op, Program
from memsaver.machine.splittable import Combine, Labels, Rule

Shape = tuple[int, ...]

_HEADS_FIRST = 1  # the `layout` BNTH. The other is BTNH: batch, tokens, heads, features.
_RESERVE_OUTPUT, _RESERVE_INPUT = 3, 8  # of `rnn_fwd` and of `rnn_bwd`
_FORWARD_OPERANDS = (3, 4, 5, 6, 9)  # where `rnn_bwd` has those of `rnn_fwd`
_KERNELS_PER_TIME_STEP = 2  # the recurrent product, and the gates
_WORKSPACE_PER_RESERVE = 2 / 3  # an allowance, as on TensorFlow: cuDNN does not publish its size


@dataclass(frozen=True)
class _Sizes:
    """The axes of a query, a key or a value, whichever layout it has."""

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
    """The floating-point operations of the kernel's matrix products."""
    inputs, is_backward = [program.shape(v) for v in op.inputs], "bwd" in op.kind
    if op.kind in primitives.CUDNN_LSTM:
        x, _, _, weights = inputs[3:7] if is_backward else inputs[:4]
        return 2 * x[0] * x[1] * math.prod(weights) * (2 if is_backward else 1)
    query, key, value = _query_key_value(op, inputs)
    keys_seen = key.batch * key.tokens // max(query.batch, 1)  # a paged key has pages for a batch
    if "CAUSAL" in _mask_name(op):
        keys_seen = (keys_seen + 1) // 2
    keys_seen = min(keys_seen, op.params.get("sliding_window_length") or keys_seen)
    # The backward kernel computes the scores again, and then four gradients.
    by_key, by_value = (3, 2) if is_backward else (1, 1)
    scores = query.batch * query.heads * query.tokens * keys_seen
    return 2 * scores * (by_key * key.features + by_value * value.features)


def launches(program: Program, op: Op) -> int:
    """How many kernels the op runs one after another. A smaller batch needs as many."""
    if op.kind not in primitives.CUDNN_LSTM:
        return 1
    time_steps = program.shape(op.inputs[0])[1]
    return max(_KERNELS_PER_TIME_STEP * time_steps * op.params["num_layers"], 1)


def workspace_bytes(program: Program, op: Op, bytes_of: Callable[[int], int]) -> int:
    """An allowance for the kernel's scratch."""
    if (reserve := reserve_of(op)) is not None:
        return int(_WORKSPACE_PER_RESERVE * bytes_of(reserve))
    if "bwd" not in op.kind:
        return 0
    query, key, _ = _query_key_value(op, [program.shape(v) for v in op.inputs])
    # The query's gradient is summed in float32. Shared keys and values first get one for each head.
    found = 4 * bytes_of(op.inputs[0]) // program.types[op.inputs[0]].dtype.itemsize
    if key.heads < query.heads:
        found += sum(map(bytes_of, op.inputs[1:3])) * query.heads // key.heads
    return found


def attention_rule(op: Op, inputs: list[Shape], outputs: list[Shape]) -> Rule | None:
    """Along the batch and the heads, which are also what JAX lets several devices share."""
    bias, query_lengths, key_lengths, *packed_or_paged = inputs[3:10]
    # Sequences then lie across the batch, and a `score_mod` may read a score's position.
    if any(map(math.prod, packed_or_paged)) or op.params.get("score_mod"):
        return None
    query, key, _ = _query_key_value(op, inputs)
    bias_batch, bias_heads = bias[:2] if math.prod(bias) else (1, 1)
    batch = "batch" if bias_batch in (1, query.batch) else None
    # ALiBi's slopes depend on a head's number, and so does the group of keys that it reads.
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
    """Along the batch, if the reserve space goes straight from the forward op to the backward one.

    The reserve space holds the gates of all time steps, in a layout that only cuDNN knows. It is
    labelled as `shape_for_splitting` has it, since a chunk makes and reads a smaller one. But no
    chunk's is a slice of the whole one, so it never enters or leaves a loop: see `forward_again`.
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
    """The reserve space that an LSTM's op makes or reads."""
    if op.kind == "rnn_fwd":
        return op.outputs[_RESERVE_OUTPUT]
    return op.inputs[_RESERVE_INPUT] if op.kind == "rnn_bwd" else None


def is_reserve(program: Program, value: int) -> bool:
    """Whether it is a reserve space that only the split rule's two ops know of."""
    op = program.producer.get(value)
    return bool(op and reserve_of(op) == value and lstm_rule(program, op))


def shape_for_splitting(program: Program, value: int) -> Shape:
    """A value's shape for the region search, which sees a reserve space as a row per example."""
    if not is_reserve(program, value):
        return program.shape(value)
    batch = program.shape(program.producer[value].inputs[0])[0]
    return batch, program.elements(value) // max(batch, 1)


def forward_of(program: Program, backward: Op) -> Op | None:
    """The op that made a backward op's reserve space, unless that is an input."""
    return program.producer.get(backward.inputs[_RESERVE_INPUT])


def forward_again(program: Program, backward: Op) -> Op:
    """The forward op on the backward op's own operands. It makes the reserve space anew wherever
    the two are not in one loop over chunks."""
    forward = program.producer[backward.inputs[_RESERVE_INPUT]]
    return replace(forward, inputs=tuple(backward.inputs[slot] for slot in _FORWARD_OPERANDS))
