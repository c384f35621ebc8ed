import gc
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from tests.helpers import HELPERS
from tests.helpers.passes import gradient_step, normal, weight
from tests.helpers.steps import assert_close

WIDTH = 8
XS = normal(30, 4, WIDTH)
INIT = normal(4, WIDTH, seed=1)


def unrolled(fn, init, xs, *, reverse=False, budget=None):
    carry, ys = init, []
    rows = list(zip(*map(tf.unstack, tf.nest.flatten(xs)), strict=True))
    for row in rows[::-1] if reverse else rows:
        carry, y = fn(carry, tf.nest.pack_sequence_as(xs, row))
        ys.append(y)
    stack = lambda *y: None if y[0] is None else tf.stack(y)  # noqa: E731
    return carry, tf.nest.map_structure(stack, *(ys[::-1] if reverse else ys))


def total(results):
    tensors = [t for t in tf.nest.flatten(results) if t is not None and t.dtype.is_floating]
    return tf.add_n([tf.reduce_sum(tf.sin(tensor)) for tensor in tensors])


def with_symbolic_gradients(loss, variables):
    def step(x):
        value = loss(x)
        return value, tf.gradients(value, [x, *variables])

    return tf.function(step)


WAYS = {
    "eager": gradient_step,
    "graph": lambda loss, variables: tf.function(gradient_step(loss, variables)),
    "from outside": lambda loss, variables: gradient_step(tf.function(loss), variables),
    "tf.gradients": with_symbolic_gradients,
    "xla": lambda loss, variables: tf.function(gradient_step(loss, variables), jit_compile=True),
}
SLOW_WAYS = [pytest.param(way, marks=pytest.mark.slow) for way in ("tf.gradients", "xla")]
every_way = pytest.mark.parametrize("way", ["eager", "graph", "from outside", *SLOW_WAYS])


@every_way
def test_nested_state_closures_and_dropout_match_an_unrolled_loop(way):
    def run(scan, way):
        w, drop = weight(WIDTH), keras.layers.Dropout(0.3, seed=1)

        def loss(xs):
            gate = tf.cos(xs[0])

            def fn(carry, x):
                h = tf.tanh(drop(tf.nn.silu(carry["h"] @ w), training=True) + x[0] * gate)
                return {"h": h, "count": carry["count"] + x[1]}, (h * 2, None)

            init = {"h": INIT, "count": 0}
            return total(scan(fn, init, (xs, tf.range(30)), reverse=True))

        step = WAYS[way](loss, [w])
        return step(XS), step(XS), drop.variables[0].numpy()

    assert_close(
        run(memsaver.scan, way), run(unrolled, "xla" if way == "xla" else "eager"), tolerance=1e-4
    )


@pytest.mark.parametrize("budget", [None, "6kB"])
def test_one_trace_serves_every_length(budget):
    w = weight(WIDTH)

    def fn(h, x):
        return tf.tanh(tf.sin(h @ w) + x), tf.reduce_sum(h)

    step = gradient_step(lambda xs: total(memsaver.scan(fn, INIT, xs, budget=budget)), [w])
    step = tf.function(step, input_signature=[tf.TensorSpec([None, 4, WIDTH])])
    plain = gradient_step(lambda xs: total(unrolled(fn, INIT, xs)), [w])
    for length in (1, 2, 50):
        xs = normal(length, 4, WIDTH)
        assert_close(step(xs), plain(xs), tolerance=1e-4)
    assert_close(step(XS[:0]), (total(INIT), [XS[:0], tf.zeros_like(w)]))


def test_an_empty_sequence_gives_init_and_empty_ys():
    carry, ys = memsaver.scan(lambda h, x: (h + x, h), INIT, XS[:0])
    assert_close(carry, INIT)
    assert ys.shape == (0, 4, WIDTH)


def test_unknown_batch_and_length_work_together():
    @tf.function(input_signature=[tf.TensorSpec([None, None, WIDTH])])
    def run(xs):
        return memsaver.scan(lambda h, x: (tf.sin(h + x), h), tf.reduce_sum(xs, 0), xs)

    plain = gradient_step(
        lambda xs: total(unrolled(lambda h, x: (tf.sin(h + x), h), tf.reduce_sum(xs, 0), xs)), []
    )
    assert_close(gradient_step(lambda xs: total(run(xs)), [])(XS), plain(XS), tolerance=1e-4)
    assert run(XS[:0])[1].shape[0] == 0


def wide_step(way, budget=None):
    w, init = weight(64), normal(256, 64)

    def loss(xs):
        fn = lambda h, x: (h + 0.01 * tf.sin(tf.tanh(h @ w + x)), None)  # noqa: E731
        return tf.reduce_sum(memsaver.scan(fn, init, xs, budget=budget)[0])

    return WAYS[way](loss, [w])


@pytest.mark.slow
@every_way
def test_ten_times_the_length_takes_at_most_four_times_the_memory(way):
    short, long = (memsaver.measure(wide_step(way), normal(n), runs=1) for n in (100, 1000))
    assert long.peak_bytes <= 4 * short.peak_bytes
    assert long.peak_bytes < 1000 * 256 * 64 * 4 / 4


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "graph", SLOW_WAYS[-1]])
def test_the_lowest_peak_of_a_budget_error_works_as_a_budget(way):
    xs = normal(300)
    with pytest.raises(memsaver.BudgetError, match=r"scan.*lowest peak") as caught:
        wide_step(way, budget="100kB")(xs)
    lowest = caught.value.lowest_peak_bytes
    step = wide_step(way, budget=lowest)
    assert memsaver.measure(step, xs, runs=1).peak_bytes <= lowest < 2.5 * 2**20
    assert_close(step(xs), wide_step("graph", budget=1.0)(xs), tolerance=1e-4)


def test_a_share_is_of_the_plain_peak():
    plain, tenth = (
        memsaver.measure(wide_step("graph", budget), normal(300), runs=1) for budget in (1.0, 0.05)
    )
    assert tenth.peak_bytes <= 0.05 * plain.peak_bytes


@pytest.mark.slow
def test_a_scan_may_hold_scans_and_stand_in_a_conditional():
    w = weight(WIDTH)

    def loss(scan, xs):
        def inner(h, x):
            return tf.tanh(tf.sin(h @ w) + x), None

        def outer(h, x):
            return tf.sin(tf.tanh(scan(inner, h + x, xs[:20])[0] @ w)), None

        return total(tf.cond(xs[0, 0, 0] < 100, lambda: scan(outer, INIT, xs)[0], lambda: INIT))

    got = tf.function(gradient_step(lambda xs: loss(memsaver.scan, xs), [w]))(XS)
    assert_close(got, gradient_step(lambda xs: loss(unrolled, xs), [w])(XS), tolerance=1e-4)


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_second_derivative_is_exact_and_says_that_it_saves_nothing(way):
    w = weight(WIDTH)

    def penalty(scan):
        fn = lambda h, x: (tf.tanh(tf.sin(h @ w) + x), None)  # noqa: E731
        first = gradient_step(lambda xs: total(scan(fn, INIT, xs)), [w])
        return lambda xs: total(first(xs)[1])

    with pytest.warns(memsaver.NothingSavedWarning, match="more than once"):
        got = WAYS[way](penalty(memsaver.scan), [w])(XS)
    assert_close(got, gradient_step(penalty(unrolled), [w])(XS), tolerance=1e-4)


def second_symbolic_gradient(loss, w):
    return tf.function(lambda xs: tf.gradients(total(tf.gradients(loss(xs), [xs, w])), [xs, w]))


def two_symbolic_gradients(loss, w):
    def step(xs):
        value = loss(xs)
        return tf.gradients(value, [xs, w]), tf.gradients(value**2, [xs, w])

    return tf.function(step)


def tape_around_a_traced_step(loss, w):
    step = tf.function(gradient_step(loss, [w])).get_concrete_function(XS)
    return gradient_step(lambda xs: total(step(xs)), [w])


AGAIN = {
    "second": second_symbolic_gradient,
    "two": two_symbolic_gradients,
    "outside": tape_around_a_traced_step,
}


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, 0.6])
@pytest.mark.parametrize("way", list(AGAIN))
def test_a_checkpointed_scan_can_be_differentiated_again(way, budget):
    def run(scan):
        w, generator = weight(WIDTH), tf.random.Generator.from_seed(0)

        def fn(h, x):
            for _ in range(3):
                h = tf.tanh(tf.sin(h @ w) + x)
            return h * generator.uniform([], 0.5, 1.0), 0.1 * h

        return AGAIN[way](lambda xs: 0.01 * total(scan(fn, INIT, xs, budget=budget)), w)(XS)

    plain = lambda fn, init, xs, budget: memsaver.scan(fn, init, xs, budget=1.0)  # noqa: E731
    assert_close(run(memsaver.scan), run(plain), tolerance=1e-4)


def test_fn_is_traced_once_under_autograph_and_may_build_a_layer():
    dense, traces = keras.layers.Dense(WIDTH), []

    def fn(h, x):
        traces.append(None)
        if x[0, 0] > 0:
            h = tf.tanh(h)
        return tf.sin(dense(h)), None

    with tf.GradientTape() as tape:
        loss = total(memsaver.scan(fn, INIT, XS))
    got = tape.gradient(loss, dense.trainable_variables)
    assert len(traces) == 1
    want = gradient_step(lambda xs: total(unrolled(fn, INIT, xs)), dense.trainable_variables)(XS)
    assert_close(got, want[1][1:], tolerance=1e-4)


def test_eager_calls_draw_fresh_numbers_under_a_global_seed():
    def draws():
        return memsaver.scan(lambda h, x: (h, tf.random.normal([])), 0.0, tf.range(3))[1].numpy()

    tf.random.set_seed(1)
    first, second = draws(), draws()
    tf.random.set_seed(1)
    again = draws()
    tf.random.set_seed(None)
    assert len({*first, *second}) == 6
    assert np.array_equal(first, again)


def add(h, x):
    return h + x, None


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((None, INIT, XS), {}, TypeError, "takes a function"),
        ((add, INIT, None), {}, ValueError, "no tensor"),
        ((add, INIT, [1.0, 2.0]), {}, ValueError, "tf.stack"),
        ((add, INIT, (XS, XS[1:])), {}, ValueError, r"differ in length: \[29, 30\]"),
        ((add, object(), XS), {}, TypeError, "init must be a nest of tensors"),
        ((add, INIT, tf.ragged.constant([[1.0], []])), {}, TypeError, "dense tensors"),
        ((lambda h, x: h, INIT, XS), {}, TypeError, r"pair \(carry, y\)"),
        ((lambda h, x: ((h, h), None), INIT, XS), {}, TypeError, "structure of init"),
        ((lambda h, x: (h[0], None), INIT, XS), {}, TypeError, "keep its type"),
        ((lambda h, x: (x[0, 0], None), 0, XS), {}, TypeError, "int32"),
        ((add, INIT, XS), {"reverse": "yes"}, TypeError, "True or False"),
        ((add, INIT, XS), {"budget": "2G"}, ValueError, "ambiguous"),
    ],
)
def test_bad_input_is_named(args, options, error, message):
    with pytest.raises(error, match=message):
        memsaver.scan(*args, **options)


def test_sequences_of_unknown_lengths_must_agree_when_run():
    spec = tf.TensorSpec([None])
    run = tf.function(
        lambda a, b: memsaver.scan(lambda h, x: (h + x[0] * x[1], None), 0.0, (a, b))[0],
        input_signature=[spec, spec],
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length"):
        run(tf.ones(2), tf.ones(3))


@pytest.mark.parametrize(
    ("shape", "budget", "message"),
    [([None, 4, WIDTH], 0.5, "length of xs is unknown"), ([30, None, WIDTH], "1MB", "in bytes")],
)
def test_a_budget_is_refused_where_it_would_need_a_guess(shape, budget, message):
    def loss(xs):
        return memsaver.scan(lambda h, x: (tf.sin(h * x), None), xs[0], xs, budget=budget)[0]

    with pytest.raises(ValueError, match=message):
        tf.function(gradient_step(loss, [])).get_concrete_function(tf.TensorSpec(shape))


@pytest.mark.parametrize("call_python", [tf.numpy_function, tf.py_function])
def test_a_traced_scan_keeps_its_python_functions_alive(call_python):
    def cell(h, x):
        return h + tf.ensure_shape(call_python(lambda v: v + v, [x], tf.float32), []), None

    step = tf.function(lambda xs: memsaver.scan(cell, 0.0, xs)[0])
    step.get_concrete_function(tf.TensorSpec([4]))
    gc.collect()
    assert step(tf.range(4.0)) == 12


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["legacy", "all"])
def test_loops_save_under_numpy_behavior(mode):
    subprocess.run([sys.executable, HELPERS / "numpy_behavior_run.py", mode], check=True)
