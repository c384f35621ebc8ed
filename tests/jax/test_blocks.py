"""`checkpointed` blocks with effects, and with Python that reads or stores arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback

import memsaver
from tests.helpers.jax_steps import assert_close, layers, normal, peak, plain_jit, slow

pytestmark = pytest.mark.filterwarnings("ignore:.*before JAX")
ARGS = layers(12), normal(1024, 32)
SCALAR = jax.ShapeDtypeStruct((), "float32")


def still(x):
    return jax.lax.stop_gradient(x.mean())


EFFECTS = {
    "debug": lambda note, x: jax.debug.callback(note, x.mean()),
    "ordered_io": lambda note, x: io_callback(note, None, still(x), ordered=True),
    "inside_jit": lambda note, x: jax.jit(lambda x: jax.debug.callback(note, x.mean()))(x),
    "inside_cond": lambda note, x: jax.lax.cond(
        still(x) < 9, lambda: jax.debug.callback(note, still(x)), lambda: None
    ),
    "pure": lambda note, x: jax.pure_callback(lambda v: note(v) or v, SCALAR, still(x)),
}


def in_blocks(wrap, layer):
    def block(x, weights):
        return functools.reduce(layer, weights, x)

    def loss(weights, x):
        for start in range(0, len(weights), 4):
            x = wrap(block)(x, weights[start : start + 4])
        return x.var()

    return jax.grad(loss)


@pytest.mark.parametrize("name", ["debug", "ordered_io", *map(slow, list(EFFECTS)[2:])])
def test_a_callback_runs_once_and_the_block_still_saves(name):
    calls = []

    def layer(x, weight):
        answer = EFFECTS[name](lambda value: calls.append(float(value)), x)
        return jnp.sin(x @ weight + (0 if answer is None else answer))

    outcomes, peaks = [], []
    for wrap in (memsaver.checkpointed, lambda block: block):
        calls.clear()
        step = plain_jit(in_blocks(wrap, layer))
        found = jax.block_until_ready(step(*ARGS))
        jax.effects_barrier()
        outcomes.append((found, np.array(calls if name == "ordered_io" else sorted(calls))))
        peaks.append(peak(step, *ARGS))
    assert len(outcomes[0][1]) == 12
    assert_close(*outcomes, 1e-4)
    assert peaks[0] < 0.8 * peaks[1]


def test_effects_that_feed_the_block_keep_their_order():
    def outcome(wrap):
        total, answers = jax.new_ref(1.0), iter(np.arange(12, dtype="float32") / 9)

        def layer(x, weight):
            total[...] = 0.5 * total[...] + still(x)
            shift = io_callback(lambda _: next(answers), SCALAR, still(x), ordered=True)
            return jnp.sin(x @ weight + total[...] + shift)

        return jax.jit(in_blocks(wrap, layer))(ARGS[0][:8], ARGS[1][:8]), total[...]

    assert_close(outcome(memsaver.checkpointed), outcome(lambda block: block))


def test_a_block_keeps_custom_rules_stopped_gradients_and_checks():
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    @memsaver.checkpointed
    def block(x):
        checkify.check(x > 0, "not positive")
        return jax.jit(lambda x: jax.debug.callback(id, x) or doubled(x))(x) * still(x)

    step = checkify.checkify(jax.grad(block))
    assert step(3.0)[0].get() is None and step(3.0)[1] == 6
    assert "not positive" in step(-3.0)[0].get()


def test_a_block_that_reads_values_runs_plain_and_says_so_once(recwarn):
    calls = []

    @memsaver.checkpointed
    def block(x):
        calls.append(2 * x)
        return x if x > 0 else -x

    assert [jax.grad(block)(x) for x in (2.0, -2.0)] == [1, -1]
    assert len(calls) == 2
    assert ["needs the values" in str(warning.message) for warning in recwarn] == [True]


def test_a_blocks_own_error_is_raised_as_it_is():
    with pytest.raises(KeyError, match="missing"):
        jax.grad(memsaver.checkpointed(lambda x: {}["missing"]))(1.0)


def test_a_block_may_store_arrays_in_a_closure_and_in_an_argument():
    def loss(wrap, x):
        total, extras = 0.0, {}

        def block(h, extras):
            nonlocal total
            total += jnp.sin(h)
            extras["square"] = h * h
            return jnp.cos(h)

        return wrap(block)(x, extras) + total + extras["square"]

    with jax.checking_leaks():
        found = jax.jit(jax.grad(functools.partial(loss, memsaver.checkpointed)))(0.3)
    assert_close(found, jax.grad(functools.partial(loss, lambda block: block))(0.3))
