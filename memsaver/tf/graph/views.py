"""Lists the ops that return a view: their output shares all or part of an input's buffer."""

import tensorflow as tf

ALWAYS = frozenset(
    {"Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "PreventGradient", "Bitcast"}
    | {"EnsureShape", "CheckNumerics", "CheckNumericsV2", "DebugGradientIdentity"}
    | {"PlaceholderWithDefault"}
)
IF_SAME_SIZE = frozenset(
    {"Sum", "Mean", "Max", "Min", "Prod", "Tile", "BroadcastTo", "Pad", "Slice", "StridedSlice"}
)
SLICED_INPUT = {"Slice": 0, "StridedSlice": 0, "SplitV": 0, "Split": 1}
"""These ops return whole, aligned rows without a copy. The number is the sliced input's index."""
MAY_HOLD_MORE = frozenset({*SLICED_INPUT, "Unpack"})
"""A small output of these ops may keep a large input alive."""


def passes_on(op: tf.Operation) -> bool:
    """Whether each output always shares the buffer of the input with the same index."""
    return op.type in ALWAYS or op.type == "IdentityN"


def buffer_of(tensor: tf.Tensor) -> tf.Tensor:
    """Return the earliest tensor that is certain to share this one's buffer."""
    while passes_on(tensor.op):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
