"""`checkpointed` blocks with effects, and with Python that reads or stores arrays."""

import collections
import functools
import types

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


def test_a_returned_dict_keeps_its_order_and_a_returned_list_its_identity():
    @memsaver.checkpointed
    def block(x, seen):
        seen.append(jnp.sin(x))
        return {"z": x * x, "a": 3 * x}, seen

    def loss(x):
        parts, returned = block(x, seen := [])
        assert returned is seen
        return next(iter(parts.values())) + seen[0]

    assert_close(jax.grad(loss)(2.0), 4 + jnp.cos(2.0))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: types.SimpleNamespace(y=y), lambda held: held.y),
        (lambda y: lambda: y, lambda held: held()),
        (lambda y: lambda y=y: y, lambda held: held()),
        (lambda y: functools.partial(jnp.multiply, y), lambda held: held(1)),
        (lambda y: jax.tree_util.Partial(jnp.multiply, y), lambda held: held(1)),
        (lambda y: collections.deque([y]), lambda held: held[0]),
        (lambda y: jax.vjp(lambda z: y * z, 1.0)[1], lambda held: held(1.0)[0]),
        (lambda y: [y] * 10_001, lambda held: held[-1]),
    ],
    ids=["object", "closure", "default", "partial", "pytree", "deque", "vjp", "long"],
)
def test_a_block_may_return_or_store_arrays_inside_any_object(pack, unpack):
    def loss(x):
        stored = []
        block = memsaver.checkpointed(lambda x: stored.append(pack(x * x)) or pack(jnp.sin(x)))
        return unpack(block(x)) + unpack(stored[0])

    assert_close(jax.grad(loss)(2.0), 4 + jnp.cos(2.0))


LAST = None


def test_a_block_may_store_arrays_in_a_global_and_in_a_class():
    class Shared:
        last = None

    def block(x):
        global LAST
        LAST, Shared.last = x * x, 3 * x

    assert jax.grad(lambda x: memsaver.checkpointed(block)(x) or LAST + Shared.last)(2.0) == 7


def with_a_rule(callback, x):
    function = jax.custom_jvp(callback)
    function.defjvp(lambda primals, tangents: (function(*primals), *tangents))
    return function(x)


def in_a_while(callback, x):
    start = 0, still(x)
    return x * jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, callback(c[1])), start)[1]


@pytest.mark.parametrize("around", [with_a_rule, in_a_while])
def test_a_pure_callback_runs_once_inside_a_rule_or_a_loop(around):
    calls = []

    def callback(x):
        return jax.pure_callback(lambda v: calls.append(1) or v, SCALAR, x)

    def block(x):
        return jnp.sin(around(callback, x))

    found = jax.grad(memsaver.checkpointed(block))(jnp.float32(2)).block_until_ready()
    assert calls == [1]
    assert_close(found, jax.grad(block)(jnp.float32(2)))


SEEN_IN_A_LAMBDA = []


def test_a_global_that_only_an_inner_function_names_gets_real_arrays():
    def block(x):
        (lambda: SEEN_IN_A_LAMBDA.append(jnp.sin(x)))()
        return jnp.cos(x)

    found = jax.grad(lambda x: memsaver.checkpointed(block)(x) + SEEN_IN_A_LAMBDA.pop())(0.0)
    assert float(found) == 1.0
