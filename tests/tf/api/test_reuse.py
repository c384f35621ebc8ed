"""One function that uses memsaver, called both with and without XLA."""

import gc
import warnings
import weakref

import pytest
import tensorflow as tf

import memsaver
from memsaver.tf.passes import barriers
from tests.helpers.passes import normal, weight
from tests.helpers.steps import assert_close, peak
from tests.helpers.tiers import slow_except

X = normal(2048, 32)
WEIGHTS = [weight(32, seed) for seed in range(4)]
ENTRIES = ["gradients", "checkpointed", "scan", "function"]
needs_barriers = pytest.mark.skipif(not barriers.HOLD_ON_CPU, reason="this XLA ignores barriers")


def block(h, w):
    for _ in range(6):
        h = tf.tanh(h @ w)
    return h


def make_step(entry, scale=lambda h: h):
    def step(x):
        with tf.GradientTape() as tape:
            h = scale(x)
            if entry == "scan":
                cell = lambda h, _: (tf.tanh(scale(h) @ WEIGHTS[0]), None)  # noqa: E731
                h = memsaver.scan(cell, x, tf.range(100))[0]
            for w in WEIGHTS:
                h = (memsaver.checkpointed(block) if entry == "checkpointed" else block)(h, w)
            loss = tf.reduce_sum(h * h)
        return (memsaver.gradients if entry == "gradients" else tape.gradient)(loss, WEIGHTS)

    return (memsaver.function if entry == "function" else tf.function)(step, autograph=False)


def calling(step, **options):
    return tf.function(lambda x: step(x), autograph=False, **options)


def behind_a_traced_call(step):
    """The caller's trace finds that of the step ready, and so runs none of memsaver's code."""
    step(X)
    return calling(step)


def behind_a_branch(step):
    return calling(lambda x: tf.cond(x[0, 0] < 100, lambda: step(x), lambda: [*map(abs, WEIGHTS)]))


FORMS = {
    "itself": lambda step: step,
    "concrete": lambda step: step.get_concrete_function(X),
    "nested": lambda step: calling(calling(step)),
    "traced call": behind_a_traced_call,
    "branch": behind_a_branch,
    "concrete in concrete": lambda step: FORMS["concrete"](calling(FORMS["concrete"](step))),
}
CASES = [f"{entry}, {form}" for entry in ENTRIES for form in FORMS]


@pytest.mark.slow
@needs_barriers
@pytest.mark.parametrize("case", CASES)
def test_a_function_that_ran_alone_saves_under_xla_as_a_fresh_one_does(case):
    entry, form = case.split(", ")
    step = FORMS[form](make_step(entry))
    alone = step(X)
    reused = calling(step, jit_compile=True)
    fresh = behind_a_branch(make_step(entry)) if form == "branch" else make_step(entry)
    with warnings.catch_warnings():
        warnings.simplefilter("error", memsaver.NothingSavedWarning)
        assert_close(reused(X), alone, 1e-3)
    assert peak(reused, X) == peak(calling(fresh, jit_compile=True), X)


@needs_barriers
@pytest.mark.parametrize("entry", slow_except(ENTRIES, "checkpointed"))
def test_a_function_that_was_compiled_first_runs_alone_and_saves(entry):
    step, held = calling(make_step(entry)), []

    def first(x):
        held.append(step.get_concrete_function(x))
        return step(x)

    compiled = calling(first, jit_compile=True)(X)
    most_bytes = 1.3 * peak(make_step(entry), X)
    for alone in (step, held[0]):
        assert_close(alone(X), compiled, 1e-3)
        assert peak(alone, X) <= most_bytes


@pytest.mark.parametrize("entry", slow_except(ENTRIES, "checkpointed"))
def test_a_concrete_function_keeps_its_program_when_its_python_changes(entry):
    factor = [0.5]
    concrete = make_step(entry, lambda h: h * factor[0]).get_concrete_function(X)
    factor[0] = 0.25
    with pytest.warns(memsaver.NothingSavedWarning, match="now builds other ops"):
        assert_close(calling(concrete, jit_compile=True)(X), concrete(X), 1e-3)


@pytest.mark.slow
def test_a_concrete_function_from_xla_runs_alone_when_its_python_fails():
    factor, held = [0.5], []
    step = make_step("gradients", lambda h: h * factor.pop())

    def first(x):
        held.append(step.get_concrete_function(x))
        return step(x)

    compiled = calling(first, jit_compile=True)(X)
    assert_close(held[0](X), compiled, 1e-3)


@pytest.mark.slow
def test_a_concrete_function_with_control_flow_and_a_variable_argument_is_traced_again():
    @tf.function
    def step(x, w):
        if x[0, 0] < 100:
            x = block(x, w)
        x = tf.while_loop(lambda _: True, lambda h: [tf.sin(h)], [x], maximum_iterations=3)[0]
        return memsaver.gradients(tf.reduce_sum(block(x, w)), w)

    concrete = step.get_concrete_function(X, WEIGHTS[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*concrete function")
        found = calling(lambda x: concrete(x, WEIGHTS[1]), jit_compile=True)(X)
    assert_close(found, step(X, WEIGHTS[1]), 1e-3)


def test_each_runtime_traces_once_and_the_function_is_still_freed():
    traces = []

    @tf.function(autograph=False)
    def step(x):
        traces.append(None)
        return memsaver.gradients(tf.sin(x), x)

    for _ in range(2):
        step(1.0 * X[0])
        calling(step, jit_compile=True).get_concrete_function(X[0])
    assert len(traces) == 2
    graph = weakref.ref(step.get_concrete_function(X[0]).graph)
    del step
    gc.collect()
    assert graph() is None
