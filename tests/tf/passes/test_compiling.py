"""The compiler checks a budget whatever resources the step is handed."""

import pytest
import tensorflow as tf

import memsaver
from tests.helpers.passes import normal, weight
from tests.helpers.steps import assert_close

X = normal(256, 16)


def loss_of(x, w):
    return tf.reduce_sum(tf.tanh(tf.tanh(x @ w) @ w))


@pytest.mark.parametrize("through_a_call", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_by_a_variable_that_is_an_argument(through_a_call):
    def step(x, w, budget):
        loss = (tf.function(loss_of) if through_a_call else loss_of)(x, w)
        return memsaver.gradients(loss, w, budget=budget, max_shapes=[x.shape])[0]

    compiled, w = tf.function(step, jit_compile=True), weight(16)
    with pytest.raises(memsaver.BudgetError, match="as XLA compiles it"):
        compiled(X, w, "1 kB")
    with tf.GradientTape() as tape:
        loss = loss_of(X, w)
    assert_close(compiled(X, w, "1 MB"), tape.gradient(loss, w))


def test_an_iterator_and_a_table_that_nothing_reads():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)

    def step(x, batches, w):
        tf.identity(table.resource_handle)
        return tf.gradients(loss_of(x, w), w)

    planned = memsaver.function(step, jit_compile=True, budget="1 kB")
    with pytest.raises(memsaver.BudgetError, match="as XLA compiles it"):
        planned(X, iter(tf.data.Dataset.range(3)), weight(16))
