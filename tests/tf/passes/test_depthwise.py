import keras
import pytest
import tensorflow as tf

from memsaver.tf.graph import rules
from memsaver.tf.passes.calls import inline_calls
from tests.helpers.passes import Passed, gradient_step, normal
from tests.helpers.splits import assert_same, signature
from tests.helpers.tiers import slow_except

# A layer on four channels, the rank of its input, and whether TensorFlow has kernels for it.
LAYERS = {
    "depthwise": (lambda: keras.layers.Conv2D(4, 7, padding="same", groups=4), 4, True),
    "widening, strided": (lambda: keras.layers.Conv2D(12, (2, 3), 2, groups=4), 4, True),
    "one axis": (lambda: keras.layers.Conv1D(8, 3, padding="causal", groups=4), 3, True),
    "unequal strides": (lambda: keras.layers.Conv2D(4, 3, (1, 2), groups=4), 4, False),
    "dilated": (lambda: keras.layers.Conv2D(4, 3, dilation_rate=2, groups=4), 4, False),
    "pairs": (lambda: keras.layers.Conv2D(4, 3, groups=2), 4, False),
}


@pytest.mark.parametrize("name", slow_except(LAYERS, "widening, strided", "pairs"))
def test_a_compiled_depthwise_convolution_is_opened_and_no_other(name):
    make, rank, is_opened = LAYERS[name]
    layer, x = make(), normal(*(2, 11, 12)[: rank - 1], 4)
    layer.build(x.shape)
    step = gradient_step(lambda x: tf.reduce_sum(tf.sin(layer(x))), layer.weights)
    opened = Passed(step, inline_calls, input_signature=signature([x], [0]))
    assert_same(opened(x), step(x))
    assert rules.CALLS.isdisjoint(opened.op_types(x)) == is_opened
