import pytest
import tensorflow as tf

from memsaver.tf.graph.joint import finished_joint
from memsaver.tf.passes.transposes import fold_transposes
from tests.helpers.passes import Passed, gradient_step, normal
from tests.helpers.steps import assert_close

TABLE = tf.Variable(normal(8192, 64, scale=0.1))
X = normal(4, 64, seed=1)


def tied(x):
    return x @ tf.transpose(TABLE)


def on_both_sides(x):
    turned = tf.transpose(TABLE)
    return x @ tf.matmul(turned, turned, transpose_b=True) / 100


def twice_in_a_row(x):
    turned = tf.transpose(TABLE)
    return tf.matmul(x @ turned, turned, transpose_b=True) / 100


def read_by_another_op(x):
    turned = tf.transpose(TABLE)
    return x @ turned + turned[0]


@pytest.mark.parametrize(
    ("logits", "is_folded"),
    [(tied, True), (on_both_sides, True), (twice_in_a_row, True), (read_by_another_op, False)],
)
def test_products_read_the_table_and_no_copy_of_it(logits, is_folded):
    step = gradient_step(lambda x: tf.reduce_sum(tf.sin(logits(x))), [TABLE])
    passed = Passed(step, lambda graph: fold_transposes(graph, finished_joint(graph)))
    assert_close(passed(X), tf.function(step)(X))
    ops = finished_joint(passed.function.get_concrete_function(X).graph).ops
    copies = [op for op in ops if op.type == "Transpose" and op.outputs[0].shape == (64, 8192)]
    assert passed.results == [is_folded]
    assert bool(copies) != is_folded
