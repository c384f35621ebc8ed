"""`checkpointed` as a decorator, and on the graphs of `tf.function` and `tf.Graph`."""

import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver import checkpointed
from tests.helpers.blocks import (
    ROWS,
    WIDTH,
    assert_as_plain,
    assert_saves,
    chain_loss,
    inside,
    make_weights,
    normal,
    plain,
    tape_step,
)
from tests.helpers.steps import assert_close

v1 = tf.compat.v1


# The decorator


def test_keeps_the_name_docstring_and_signature():
    def block(x, *, scale=2.0):
        """Scales."""

    wrapped = checkpointed(block)
    assert (wrapped.__name__, wrapped.__doc__) == ("block", "Scales.")
    assert inspect.signature(wrapped) == inspect.signature(block)


@pytest.mark.parametrize("mode", [plain, tf.function])
def test_methods_and_other_callables(mode):
    class Scaler:
        factor = 3.0

        @checkpointed
        def method(self, x):
            return x * self.factor

        @checkpointed
        @classmethod
        def of_class(cls, x):
            return x * cls.factor

        @checkpointed
        @staticmethod
        def static(x):
            return x * 3.0

        def __call__(self, x):
            return x * self.factor

    scaler, x = Scaler(), tf.Variable(2.0)
    blocks = [scaler.method, Scaler.of_class, scaler.static, checkpointed(scaler)]
    blocks += [checkpointed(scaler.__call__), checkpointed(functools.partial(tf.multiply, 3.0))]

    @mode
    def step():
        with tf.GradientTape() as tape:
            y = tf.add_n([block(x) for block in blocks])
        return tape.gradient(y, x)

    assert step().numpy() == 3.0 * len(blocks)


@pytest.mark.parametrize("mode", [plain, tf.function])
def test_any_arguments_and_results_pass_through(mode):
    marker = object()

    @checkpointed
    def block(a, b, name, *, nest, nothing):
        return {"sum": a + b + nest["c"][0], "rest": (name, nothing, marker), "same": a}

    @mode
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = block(x, x, "name", nest={"c": [x]}, nothing=None)
        assert result["rest"] == ("name", None, marker)
        assert result["same"] is x
        return tape.gradient(result["sum"], x)

    assert step(tf.constant(1.0)).numpy() == 3.0


@pytest.mark.parametrize("mode", [plain, tf.function])
def test_variables_made_on_the_first_call(mode, x):
    def run(wrap):
        made = []

        def block(h):
            if not made:
                made.extend(make_weights(1))
            return inside(h, made[0])

        @mode
        def step(h):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(wrap(block)(wrap(block)(h)))
            return tape.gradient(loss, made)

        return step(x)

    assert_as_plain(run)


def branching(x):
    if tf.reduce_sum(x) > 0:
        return 2 * x
    return -x


def test_autograph_converts_the_block_when_it_converts_the_caller():
    block, one = checkpointed(branching), tf.constant(1.0)
    assert tf.function(block)(one).numpy() == 2
    assert tf.function(block, input_signature=[tf.TensorSpec([])])(-one).numpy() == 1
    assert tf.function(lambda x: checkpointed(branching)(x))(one).numpy() == 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(block, autograph=False)(one)


def generator():
    yield


@pytest.mark.parametrize(
    ("bad", "advice"),
    [
        (np.ones(2), r"checkpointed\(block\)\(x\)"),
        (None, "got NoneType"),
        ([branching], "Wrap each one"),
        (tf.Module, r"checkpointed\(Module\(...\)\)"),
        (generator, "plain function"),
    ],
)
def test_bad_input_says_what_to_do(bad, advice):
    with pytest.raises(TypeError, match=advice):
        checkpointed(bad)


# The backward pass in the same function


def test_saves_under_a_tape_in_a_function(x, weights):
    def make_step(wrap):
        return functools.partial(tf.function(lambda h: tape_step(wrap, h, weights)), x)

    assert_saves(make_step, 3)


@pytest.mark.slow
def test_saves_under_tf_gradients_in_a_function(x, weights):
    def make_step(wrap):
        step = tf.function(lambda h: tf.gradients(chain_loss(wrap, h, weights), weights))
        return functools.partial(step, x)

    assert_saves(make_step, 3)


# The backward pass in a function of its own


def step_outside(forward, x, weights, mode):
    def step(h):
        with tf.GradientTape() as tape:
            loss = forward(h)
        return tape.gradient(loss, weights)

    return functools.partial(mode(step), x)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rows"), [(plain, None), (tf.function, ROWS)])
def test_saves_in_a_function_called_under_a_tape(mode, rows, x, weights):
    def make_step(wrap):
        signature = [tf.TensorSpec([rows, WIDTH])]
        forward = tf.function(lambda h: chain_loss(wrap, h, weights), input_signature=signature)
        return step_outside(forward, x, weights, mode)

    assert_saves(make_step, 3)


def test_saves_with_a_function_for_each_block(x, weights):
    def make_step(wrap):
        block = tf.function(wrap(inside))
        return lambda: tape_step(plain, x, weights, block)

    assert_saves(make_step, 3)


def test_saves_in_a_loop_body(x, weights):
    def make_step(wrap):
        def forward(h):
            for _ in tf.range(10):
                h = wrap(inside)(h, weights[0])
            return tf.reduce_mean(h * h)

        return step_outside(forward, x, weights[0], tf.function)

    assert_saves(make_step, 2.5)


@pytest.mark.slow
def test_a_loss_added_on_the_side_does_not_undo_the_saving(x, weights):
    def make_step(wrap):
        @tf.function
        def forward(h):
            losses = []

            def block(h, w):
                h = inside(h, w)
                losses.append(tf.reduce_mean(tf.square(h)))
                return inside(h, w)

            return chain_loss(wrap, h, weights, block) + tf.add_n(losses)

        return step_outside(forward, x, weights, plain)

    assert_saves(make_step, 2)


@tf.custom_gradient
def squared_slope(h):
    return tf.sin(h), lambda g: g * h * h


def overridden(h, w):
    with v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
        return tf.tanh(tf.round(4 * tf.sin(h @ w)))


BLOCKS = {
    "custom gradient": lambda h, w: tf.tanh(squared_slope(h @ w) @ w),
    "override": overridden,
    "nested": lambda h, w: tf.tanh(checkpointed(lambda k: tf.sin(tf.exp(k)))(tf.sin(h @ w))),
    "keep": lambda h, w: tf.sin(memsaver.keep(tf.tanh(h @ w))),
    "random": lambda h, w: tf.sin(tf.nn.dropout(h @ w, 0.3, seed=1)),
    "branch": pytest.param(
        lambda h, w: tf.cond(h[0, 0] > 9, lambda: h @ w, lambda: checkpointed(inside)(h, w)),
        marks=pytest.mark.slow,
    ),
    "several outputs": lambda h, w: tf.concat([tf.sin(p) for p in tf.split(h @ w, 2, 1)[::-1]], 1),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_first_and_second_order_through_a_called_function(block, x, weights):
    def run(wrap):
        tf.random.set_seed(0)
        forward = tf.function(lambda h: chain_loss(wrap, h, weights[:2], block), autograph=False)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = forward(x)
            first = inner.gradient(loss, weights[0])
            penalty = tf.reduce_sum(first**2)
        return first, outer.gradient(penalty, weights[:2])

    assert_as_plain(run, 1e-4)


# tf.Graph


def session_step(build, x):
    """A function that runs what `build(input, weights)` returns, in a graph of its own."""
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32, [None, WIDTH])
        fetches = build(fed, make_weights(10))
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    return functools.partial(session.run, fetches, {fed: x.numpy()})


def test_saves_under_tf_gradients_in_a_graph(x):
    def make_step(wrap):
        return session_step(lambda h, ws: tf.gradients(chain_loss(wrap, h, ws), ws), x)

    assert_saves(make_step, 3)


def test_hessian_vector_product_in_a_graph(x):
    def run(wrap):
        def build(h, ws):
            (first,) = tf.gradients(chain_loss(wrap, h, ws[:2]), ws[0])
            return tf.gradients(first, ws[:2], normal(WIDTH, WIDTH))

        return session_step(build, x)()

    assert_as_plain(run, 1e-4)


def test_a_second_gradient_does_not_need_the_feeds_of_the_first(x):
    def run(wrap):
        def build(h, ws):
            y = wrap(inside)(h, ws[0])
            tf.gradients(y, ws[0], v1.placeholder(tf.float32, y.shape))
            return tf.gradients(y, ws[0])

        return session_step(build, x)()

    assert_as_plain(run)


def test_reference_variables_are_not_read_again_after_an_update(x):
    def run(wrap):
        def build(h, _):
            w = v1.Variable(normal(WIDTH, WIDTH, scale=0.2), use_resource=False)
            gain = v1.Variable(1.5, use_resource=False)
            loss = tf.reduce_mean(wrap(lambda: gain * (h @ w))())
            with tf.control_dependencies([w.assign_add(tf.gradients(loss, w)[0])]):
                return tf.gradients(loss, gain)

        return session_step(build, x)()

    assert_as_plain(run)


def test_a_tape_in_a_graph_says_that_it_saves_nothing(x):
    def build(h, ws):
        return tape_step(checkpointed, h, ws[:1])

    with pytest.warns(memsaver.NothingSavedWarning, match="tf.gradients"):
        got = session_step(build, x)()
    assert_close(got, tape_step(plain, x, make_weights(1)))


def test_without_a_backward_pass_the_graph_is_as_plain(x, weights):
    def op_types(wrap):
        forward = tf.function(lambda h: chain_loss(wrap, h, weights[:2]))
        return [op.type for op in forward.get_concrete_function(x).graph.get_operations()]

    assert op_types(checkpointed) == op_types(plain)


def test_a_session_refuses_a_feed_that_the_recomputation_would_miss():
    with tf.Graph().as_default(), v1.Session() as session:
        start, hidden = v1.placeholder(tf.float32, [4]), []

        @checkpointed
        def block(h):
            hidden.append(tf.sin(h))
            return tf.sin(tf.sin(hidden[0]))

        slope = tf.gradients(block(start), start)
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(slope, {start: [0.0] * 4, hidden[0]: [1.0] * 4})
