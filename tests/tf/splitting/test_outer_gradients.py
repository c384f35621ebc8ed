"""A tape outside a split step gets the plain gradient, also after the step was saved and loaded."""

import gc
import weakref

import pytest
import tensorflow as tf

import memsaver
from memsaver import planning
from tests.helpers.passes import normal
from tests.helpers.steps import assert_close, peak
from tests.helpers.tiers import slow_except

X, WORDS = normal(2051, 16), 2048


def doubled(h, x):
    @tf.custom_gradient
    def activation(h):
        return tf.tanh(h), lambda g: 2 * g

    return activation(h)


def straight_through(h, x):
    """Its rule reads a tensor that the forward pass computes, and one that only the rule needs."""

    @tf.custom_gradient
    def rounded(h):
        bounded, mask = tf.tanh(h), tf.cast(tf.abs(h) < 1, h.dtype)
        return bounded / 2, lambda g: g * mask * bounded

    return rounded(h)


def reads_the_batch(h, x):
    """Its rule closes over a tensor from outside."""
    factor = tf.reduce_max(x)

    @tf.custom_gradient
    def reversed_gradient(h):
        return tf.tanh(h), lambda g: -factor * g

    return reversed_gradient(h)


def overridden(h, x):
    with tf.compat.v1.get_default_graph().gradient_override_map({"Tanh": "Identity"}):
        return tf.tanh(h)


def after_the_loop(h, x):
    return tf.nn.silu(tf.roll(tf.reduce_max(tf.tanh(h), 1, keepdims=True), 1, 0))


ACTIVATIONS = {
    "silu": lambda h, x: tf.nn.silu(h),
    "tanh": lambda h, x: tf.tanh(h),
    "ties": lambda h, x: tf.reduce_max(tf.minimum(h, 1.0), 0) + h,
    "called": lambda h, x: tf.function(straight_through)(h, x),
    "of a call": lambda h, x: tf.nn.silu(tf.function(tf.tanh)(h)),
    **{
        f.__name__: f
        for f in (doubled, straight_through, reads_the_batch, overridden, after_the_loop)
    },
}
# A split of the first takes too long but under a budget, and XLA fuses all of the second.
MAY_STAY_WHOLE = ("ties", "after_the_loop")
OPTIONS = {"default": {}, "budget": {"budget": "8MiB"}, "xla": {"jit_compile": True}}


def module_of(activation, wrap, rows=X.shape[0], **options):
    module = tf.Module()
    module.head = tf.Variable(normal(16, WORDS, seed=1) / 4)

    def forward(x):
        losses = tf.reduce_logsumexp(activation(x @ module.head, x), -1)
        return tf.reduce_mean(losses), losses

    signature = [tf.TensorSpec((rows, 16))]
    module.forward = wrap(forward, input_signature=signature, autograph=False, **options)
    module.forward(X)
    return module


def gradients(module, x=X):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss, _ = module.forward(x)
    return loss, tape.gradient(loss, [x, module.head])


def reloaded(module, folder):
    tf.saved_model.save(module, str(folder))
    return tf.saved_model.load(str(folder))


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("options", slow_except(list(OPTIONS), "default"))
@pytest.mark.parametrize("name", slow_except(list(ACTIVATIONS), "straight_through"))
def test_an_outer_tape_gets_the_plain_gradient_before_and_after_saving(name, options, tmp_path):
    module = module_of(ACTIVATIONS[name], memsaver.function, **OPTIONS[options])
    assert any(planning.splits_of(memsaver.plan_of(module.forward))) or name in MAY_STAY_WHOLE
    expected = gradients(module_of(ACTIVATIONS[name], tf.function))
    loaded = reloaded(module, tmp_path)
    assert_close(gradients(module), expected)
    assert_close(gradients(loaded), expected)


def test_a_loaded_module_stays_small_and_is_fine_tuned_as_a_plain_one(tmp_path):
    def tuned(module):
        @tf.function(autograph=False)
        def step(x):
            module.head.assign_sub(100 * gradients(module, x)[1][1])

        for rows in (2051, 300):
            step(X[:rows])
        return module.head

    module = module_of(ACTIVATIONS["silu"], memsaver.function, rows=None, max_shapes=[X.shape])
    loaded = reloaded(module, tmp_path)
    assert peak(loaded.forward, X) < 4 * len(X) * WORDS / 2
    assert_close(tuned(loaded), tuned(module_of(ACTIVATIONS["silu"], tf.function, rows=None)))


@pytest.mark.slow
def test_a_second_derivative_goes_through_a_custom_gradient():
    def curvature(module):
        with tf.GradientTape() as tape:
            size = tf.reduce_sum(gradients(module)[1][1] ** 2)
        return tape.gradient(size, module.head)

    planned, plain = (
        module_of(ACTIVATIONS["silu"], wrap) for wrap in (memsaver.function, tf.function)
    )
    assert_close(curvature(planned), curvature(plain))


@pytest.mark.parametrize("is_saved", slow_except([False, True], False))
def test_a_training_step_runs_under_a_tape_that_is_never_asked(is_saved, tmp_path):
    module = tf.Module()
    module.head = tf.Variable(normal(16, WORDS, seed=1) / 4)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.reduce_logsumexp(doubled(x @ module.head, x), -1))
        return tape.gradient(loss, module.head)

    module.step = memsaver.function(step, input_signature=[tf.TensorSpec(X.shape)])
    owner = reloaded(module, tmp_path) if is_saved else module
    with tf.GradientTape():
        found = owner.step(X)
    assert_close(found, step(X))


@pytest.mark.slow
def test_a_step_that_has_no_gradient_is_saved_and_says_so_when_asked_for_one(tmp_path):
    def forbidden(h, x):
        return tf.raw_ops.PreventGradient(input=tf.tanh(h), message="not for training")

    loaded = reloaded(module_of(forbidden, memsaver.function), tmp_path)
    assert_close(loaded.forward(X), module_of(forbidden, tf.function).forward(X))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not for training"):
        gradients(loaded)


@pytest.mark.slow
def test_the_gradient_that_is_registered_for_saving_does_not_keep_the_graph_alive():
    module = module_of(ACTIVATIONS["tanh"], memsaver.function)
    graph = weakref.ref(module.forward.get_concrete_function().graph)
    del module
    gc.collect()
    assert graph() is None
