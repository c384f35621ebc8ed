import logging
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver import compat
from tests.helpers.steps import (
    TENSOR_BYTES,
    X,
    assert_close,
    chain_step,
    made_by_memsaver,
    mlp,
    peak,
    tanh_chain,
    tensors_at_peak,
)


@tf.function
def plain_chain(x):
    return tf.gradients(tf.reduce_sum(tanh_chain(x)[-1]), [x])


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "most"), [("auto", 30), ("memory", 20)])
def test_chain_of_100_takes_few_tensors(mode, most):
    step = chain_step(checkpoints=mode)
    assert tensors_at_peak(plain_chain) >= 100
    assert tensors_at_peak(step) <= most
    assert_close(step(X), plain_chain(X))


@pytest.mark.parametrize(("every", "expected"), [(10, 20), (50, 50)])
def test_listed_tensors_are_kept_and_the_rest_recomputed(every, expected):
    step = chain_step(lambda tensors: tensors[every - 1 :: every])
    assert tensors_at_peak(step) == pytest.approx(expected, abs=4)
    assert len(memsaver.plan_of(step).checkpoints) == 100 // every
    assert_close(step(X), plain_chain(X))


def test_compat_defaults_to_the_collection():
    @tf.function
    def step(x):
        tensors = tanh_chain(x)
        for tensor in tensors[9::10]:
            tf.compat.v1.add_to_collection("checkpoints", tensor)
        return compat.gradients(tf.reduce_sum(tensors[-1]), [x])

    assert tensors_at_peak(step) < 24
    assert_close(step(X), plain_chain(X))


def test_speed_keeps_products_and_recomputes_what_lies_between():
    weights = [tf.Variable(tf.random.stateless_normal((128, 128), (i, 0)) / 12) for i in range(12)]

    def make(gradients):
        def step(h):
            for weight in weights:
                h = tanh_chain(h @ weight, 5)[-1]
            return gradients(tf.reduce_sum(h), weights)

        return tf.function(step)

    plain, fast = make(tf.gradients), make(compat.gradients_speed)
    assert peak(fast, X) < peak(plain, X) / 2.5
    copies = {op.type for op in made_by_memsaver(fast.get_concrete_function(X).graph)}
    assert copies - {"EnsureShape"} == {"Tanh"}  # that one keeps a constant from being folded
    assert_close(fast(X), plain(X))


def test_kept_tensors_are_never_recomputed():
    @tf.function
    def step(x):
        tensors = tanh_chain(x)
        assert memsaver.keep(tensors[0]) is tensors[0]
        memsaver.keep(tensors[:50])
        return compat.gradients_memory(tf.reduce_sum(tensors[-1]), [x])

    assert 50 <= tensors_at_peak(step) <= 65


def test_layers_as_checkpoints():
    model = mlp(36)
    step = tf.function(
        lambda x: memsaver.gradients(
            tf.reduce_sum(model(x)), model.trainable_variables, checkpoints=model.layers[5::6]
        )
    )
    assert tensors_at_peak(step) < 18
    kept = [name.split("/")[-2] for name in memsaver.plan_of(step).checkpoints]
    # Older versions number a layer's scope.
    assert [name.removesuffix("_1") for name in kept] == [x.name for x in model.layers[5::6]]


@pytest.mark.parametrize("budget", [0.25, "25 MiB", 25 * TENSOR_BYTES])
def test_measured_peak_keeps_to_the_budget(budget):
    step = chain_step(budget=budget, split=False)
    measured = tensors_at_peak(step)
    assert 18 <= measured <= 25.3
    # The prediction allows up to three tensors for the allocator's waste, which a run may not have.
    assert -1 <= memsaver.plan_of(step).peak_bytes / TENSOR_BYTES - measured <= 4


@pytest.mark.parametrize("budget", [1.0, "1GiB", "device"])
def test_step_that_fits_is_left_alone(budget):
    graph = chain_step(budget=budget).get_concrete_function(X).graph
    assert not made_by_memsaver(graph)
    assert not any(op.control_inputs for op in graph.get_operations())


@pytest.mark.slow
def test_budget_error_names_the_line_and_a_budget_that_works():
    with pytest.raises(memsaver.BudgetError, match=r"steps\.py:\d+") as caught:
        chain_step(length=30, budget="1MiB")(X)
    figure = str(caught.value).split('budget="')[1].split('"')[0]
    for budget in (figure, caught.value.lowest_peak_bytes):
        assert peak(chain_step(length=30, budget=budget), X) <= caught.value.lowest_peak_bytes


def test_skips_dropout_and_batch_norm_are_as_plain():
    def run(gradients):
        keras.utils.set_random_seed(0)
        h = inputs = keras.Input((32, 32, 8))
        skips = []
        for level in range(12):
            h = keras.layers.Conv2D(8, 3, padding="same")(h)
            h = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(keras.ops.tanh(h)))
            skips.append(h)
            h = keras.layers.Concatenate()([h, skips[11 - level]]) if level > 6 else h
        model = keras.Model(inputs, h)
        step = tf.function(
            lambda x: gradients(
                tf.reduce_sum(tf.sin(model(x, training=True))),
                [v.value for v in model.trainable_variables],
            )
        )
        x = tf.reshape(X, (32, 32, 32, 8))
        return peak(step, x), step(x), [v.numpy() for v in model.non_trainable_variables]

    (plain_peak, *plain), (planned_peak, *planned) = run(tf.gradients), run(memsaver.gradients)
    assert planned_peak < plain_peak / 2.5
    assert_close(
        tf.concat([tf.reshape(g, [-1]) for g in planned[0]], 0),
        tf.concat([tf.reshape(g, [-1]) for g in plain[0]], 0),
    )
    assert_close(planned[1], plain[1])


@pytest.mark.parametrize("unconnected", ["none", "zero"])
def test_keywords_and_return_conventions_are_those_of_tf_gradients(unconnected):
    table, unused = tf.Variable(X[:50]), tf.Variable(1.0)

    def step(gradients, x):
        stopped = tf.sin(x)
        tensors = tanh_chain(x + stopped + tf.gather(table, tf.range(2048) % 50), 20)
        return gradients(
            [tensors[-1], tensors[10]],
            [x, table, unused, tensors[3]],
            grad_ys=[x, None],
            stop_gradients=[stopped],
            unconnected_gradients=unconnected,
            name="mine",
            gate_gradients=True,
        )

    assert_close(tf.function(step)(memsaver.gradients, X), tf.function(step)(tf.gradients, X))


def test_second_order_is_as_plain():
    model = mlp(12)

    def step(gradients, x):
        (slope,) = gradients(tf.reduce_sum(model(x)), x)
        return gradients(tf.reduce_sum(slope**2), [v.value for v in model.trainable_variables])

    assert_close(tf.function(step)(memsaver.gradients, X), tf.function(step)(tf.gradients, X))


@pytest.mark.slow
def test_session_saves_memory_and_can_still_fetch_the_forward_pass_alone():
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, X.shape)
        labels = tf.compat.v1.placeholder(tf.float32, X.shape)
        target, tensors = tf.exp(labels), tanh_chain(x, 60)
        loss = tf.reduce_sum(tensors[-1] * target)
        forward = {op: op.node_def for op in graph.get_operations()}
        feeds = {x: X.numpy(), labels: X.numpy()}
        session.run(loss, feeds)
        plain, planned = tf.gradients(loss, x), memsaver.gradients(loss, x, checkpoints="memory")
    assert all(op.node_def == before for op, before in forward.items())
    session = tf.compat.v1.Session(graph=graph)
    assert session.run(tensors[-1], {x: feeds[x]}).shape == X.shape
    with pytest.raises(ValueError, match="may not be fed"):
        session.run(planned, feeds | dict.fromkeys(tensors, feeds[x]))
    assert_close(session.run(planned, feeds), session.run(plain, feeds))
    assert peak(session.run, planned, feeds) < peak(session.run, plain, feeds) / 3


def test_v1_conditionals_loops_and_reference_variables_are_as_plain():
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            scale = tf.compat.v1.Variable(0.9, use_resource=False)
            flag = tf.compat.v1.placeholder(tf.bool, ())
            h = tanh_chain(tf.constant(X.numpy()) * scale, 15)[-1]
            h = tf.cond(flag, lambda: tanh_chain(h, 3)[-1], lambda: h * scale)
            h = tf.while_loop(lambda i, _: i < 3, lambda i, s: (i + 1, tf.sin(s)), (0, h))[1]
            loss = tf.reduce_sum(tanh_chain(h, 15)[-1])
            both = tf.gradients(loss, scale), memsaver.gradients(loss, scale, checkpoints="memory")
            session.run(scale.initializer)
            for value in (True, False):
                plain, planned = (session.run(fetch, {flag: value}) for fetch in both)
                np.testing.assert_allclose(planned, plain, rtol=1e-4)
    finally:
        tf.compat.v1.enable_control_flow_v2()


def test_python_calls_run_once_and_the_warning_names_them():
    calls = []

    @tf.custom_gradient
    def in_python(h):
        out = tf.numpy_function(
            lambda a: calls.append(1) or np.tanh(a), [h], h.dtype, stateful=False
        )
        out.set_shape(h.shape)
        return out, lambda g: g * (1 - out * out)

    @tf.function
    def step(x):
        h = x
        for _ in range(30):
            h = in_python(h)
        return memsaver.gradients(h, x)

    with pytest.warns(memsaver.NothingSavedWarning, match="calls Python"):
        step(X)
    assert len(calls) == 30


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"checkpoints": "fast"}, ValueError, '"auto", "memory", "speed", "collection"'),
        ({"checkpoints": "collection"}, ValueError, "collection .* is empty"),
        ({"checkpoints": []}, ValueError, "empty"),
        ({"checkpoints": [X]}, ValueError, "another graph"),
        ({"checkpoints": ["Tanh"]}, TypeError, "tensor of the graph or a Keras layer"),
        ({"checkpoints": "memory", "budget": 0.5}, ValueError, '"auto" only'),
        ({"budget": "lots"}, ValueError, "unreadable budget"),
        ({"budget": 2.5}, ValueError, "share"),
        ({"budget": "1 kB"}, memsaver.BudgetError, "lowest peak found"),
        ({"budget": 0.001}, memsaver.BudgetError, "lowest peak found"),
        ({"max_overhead": -1}, ValueError, "max_overhead"),
        ({"costs": "guess"}, ValueError, '"model" or "profile"'),
    ],
)
def test_bad_input_leaves_the_graph_untouched(options, error, message):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, X.shape)
        loss = tf.reduce_sum(tanh_chain(x, 10)[-1])
        before = graph.as_graph_def()
        with pytest.raises(error, match=message):
            memsaver.gradients(loss, x, **options)
    assert graph.as_graph_def() == before


def test_eager_call_names_the_other_entry_points():
    with pytest.raises(RuntimeError, match=r"memsaver\.function.*memsaver\.checkpointed"):
        memsaver.gradients(X, X)


def test_logger_gives_one_line_a_plan(caplog):
    with caplog.at_level(logging.INFO, "memsaver"):
        chain_step(length=20)(X)
    (record,) = [record for record in caplog.records if record.name == "memsaver"]
    assert "MiB ->" in record.getMessage() and "% more time" in record.getMessage()


def test_graphs_are_dumped_before_and_after(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVER_DUMP_GRAPHS", str(tmp_path))
    chain_step(length=20, split=False)(X)
    copies = {}
    for path in tmp_path.rglob("events.out.tfevents.*"):
        (graph_def,) = [
            e.graph_def for e in tf.compat.v1.train.summary_iterator(str(path)) if e.graph_def
        ]
        nodes = tf.compat.v1.GraphDef.FromString(graph_def).node
        copies[path.parent.name] = any("recomputed" in node.name for node in nodes)
    assert copies == {"0-before": False, "1-after_rewrite": True}


OUT_OF_MEMORY = """
import sys, tensorflow as tf, memsaver
from tests.helpers import steps
plain = tf.function(lambda x: tf.gradients(steps.tanh_chain(x)[-1], x))
step = steps.chain_step(budget="device") if sys.argv[1] == "planned" else plain
try:
    step(steps.X)
    print("ran")
except tf.errors.ResourceExhaustedError:
    print("out of memory")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "outcome"), [("plain", "out of memory"), ("planned", "ran")])
def test_step_that_runs_out_of_memory_runs_with_a_plan(kind, outcome):
    limit = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "48"}
    printed = subprocess.check_output(
        [sys.executable, "-c", OUT_OF_MEMORY, kind],
        env=os.environ | limit,
        text=True,
    )
    assert printed.strip() == outcome


def test_residual_sums_round_as_in_the_plain_step():
    def step(gradients, x):
        h = x
        for _ in range(20):
            h = tf.nn.relu(h + (tf.sin(h) * 0.3 + X[0]))
        return h, gradients(h, x)

    plain, planned = (tf.function(step)(take, X) for take in (tf.gradients, memsaver.gradients))
    np.testing.assert_array_equal(planned[0], plain[0])
    assert_close(planned[1], plain[1], 1e-5)


def test_a_convolutions_bias_never_waits():
    """With oneDNN, TensorFlow aborts if it ends up waiting for the same op as its convolution."""
    kernel, bias = tf.Variable(tf.ones((3, 3, 8, 8)) / 72), tf.Variable(tf.zeros(8))
    images = tf.reshape(X, (-1, 32, 32, 8))

    def step(gradients, h):
        kept = []
        for _ in range(16):
            kept.append(h := tf.tanh(tf.nn.bias_add(tf.nn.conv2d(h, kernel, 1, "SAME"), bias)))
        options = {"checkpoints": kept[3::4]} if gradients is memsaver.gradients else {}
        return gradients(h, [kernel, bias], **options)

    planned = tf.function(step).get_concrete_function(memsaver.gradients, images)
    biases = [op for op in planned.graph.get_operations() if op.type == "BiasAdd"]
    assert len(biases) > 16 and not any(op.control_inputs for op in biases)
    assert_close(planned(memsaver.gradients, images), tf.function(step)(tf.gradients, images))
