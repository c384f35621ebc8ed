import pytest
import tensorflow as tf

from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.passes.constants import merge_constants
from tests.helpers.passes import Passed, gradient_step, normal
from tests.helpers.steps import assert_close


def band(size, width):
    return tf.linalg.band_part(tf.ones((size, size)), width, 0)


def drawn(size, layer):
    return tf.linalg.band_part(tf.random.uniform((size, size), 1.0, 1.0 + 1e-6), -1, 0)


@pytest.mark.parametrize(
    ("size", "mask", "masks_left"),
    [
        pytest.param(64, lambda size, layer: band(size, -1), 1, id="equal"),
        pytest.param(64, lambda size, layer: band(size, layer % 2), 2, id="of two widths"),
        pytest.param(64, drawn, 4, id="random"),
        pytest.param(512, lambda size, layer: band(size, -1), 4, id="large enough to split"),
    ],
)
def test_layers_share_equal_masks(size, mask, masks_left):
    def loss(h):
        for layer in range(4):
            h = tf.sin(h * mask(size, layer))
        return tf.reduce_sum(h)

    x, step = normal(size, size), gradient_step(loss, [])
    passed = Passed(step, lambda graph: merge_constants(graph, finished_joint(graph)))
    assert_close(passed(x), step(x))
    ops = finished_joint(passed.function.get_concrete_function(x).graph).ops
    assert sum(op.type == "MatrixBandPart" for op in ops) == masks_left


def test_equal_tensors_that_a_step_closes_over_keep_their_own_gradients():
    scales = [tf.constant([0.5]), tf.constant([0.5])]

    def loss(h):
        for scale in scales:
            h = tf.sin(h * (scale * band(64, -1)))
        return tf.reduce_sum(h)

    def gradients(step):
        with tf.GradientTape() as tape:
            tape.watch(scales)
            value = step(normal(64, 64))
        return tape.gradient(value, scales)

    passed = Passed(loss, lambda graph: merge_constants(graph, finished_joint(graph)))
    assert_close(gradients(passed), gradients(loss))
