import doctest
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import memsaver
from memsaver import planning
from memsaver.jax import compiler
from tests.helpers.jax_steps import (
    assert_close,
    assert_same_in_less,
    chain,
    layers,
    normal,
    peak,
    plain_jit,
    slow,
)

ARGS = layers(16), normal(2048, 32)
SMALL = layers(6), normal(256, 32)
PLAIN = jax.jit(jax.grad(chain))


def test_jit_gives_the_same_gradients_in_less_memory_and_traces_once():
    calls = []
    step = memsaver.jax.jit(lambda *args: calls.append(1) or jax.grad(chain)(*args))
    assert_same_in_less(step, PLAIN, ARGS, 0.6)
    assert_close(step.lower(*ARGS).compile()(*ARGS), PLAIN(*ARGS))
    assert calls == [1]
    plan = memsaver.plan_of(step)
    assert memsaver.measure(step, *ARGS).peak_bytes == peak(step, *ARGS) <= plan.peak_bytes
    assert "jax_steps.py" in plan.report()


def test_a_budget_holds_as_xla_compiles_it():
    step = memsaver.jax.jit(jax.grad(chain), budget=0.6)
    assert_same_in_less(step, PLAIN, ARGS, 0.6)


@pytest.mark.slow
def test_the_lowest_peak_of_a_refused_budget_works_as_a_budget():
    with pytest.raises(memsaver.BudgetError, match="as XLA compiles it") as caught:
        memsaver.jax.jit(jax.grad(chain), budget="4KiB")(*ARGS)
    lowest = caught.value.lowest_peak_bytes
    assert peak(memsaver.jax.jit(jax.grad(chain), budget=lowest), *ARGS) <= lowest


def test_a_short_last_batch_has_the_budget_of_the_full_one():
    step, short = memsaver.jax.jit(jax.grad(chain), budget=0.6), (ARGS[0], ARGS[1][:3])
    step(*ARGS)
    full = memsaver.plan_of(step)
    assert_close(step(*short), PLAIN(*short))  # 60% of its own plain peak cannot be had
    assert memsaver.plan_of(step) is full


@pytest.mark.parametrize("name", memsaver.jax.__all__)
def test_a_public_function_has_an_example_that_runs(name):
    text, names = getattr(memsaver.jax, name).__doc__, {"jax": jax, "memsaver": memsaver}
    test = doctest.DocTestParser().get_doctest(text, names, name, "", 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_a_step_that_fits_is_left_as_it_is():
    step = memsaver.jax.jit(budget="device")(jax.grad(chain))
    assert "barrier" not in step.lower(*SMALL).as_text()


def test_static_donated_and_keyword_arguments():
    def update(state, mode, *, batch, scale=1):
        gradients = jax.grad(chain)(state["weights"], batch * scale)
        rate = {"fast": 0.5, "slow": 0.1}[mode]
        return {"weights": [w - rate * g for w, g in zip(state["weights"], gradients, strict=True)]}

    keywords = {"static_argnums": 1, "static_argnames": "scale", "donate_argnames": "state"}
    step, plain = memsaver.jax.jit(update, **keywords), jax.jit(update, **keywords)
    for mode in ("fast", "slow"):
        state = {"weights": layers(6)}
        found = step(state, mode, batch=SMALL[1], scale=2)
        assert state["weights"][0].is_deleted()
        assert_close(found, plain({"weights": layers(6)}, mode, batch=SMALL[1], scale=2))


@pytest.mark.slow
def test_a_method_and_a_second_shape():
    class Model:
        weights = layers(6)

        @memsaver.jax.jit(static_argnums=0)
        def gradient(self, x):
            return jax.grad(chain, 1)(self.weights, x)

    model = Model()
    for x in (SMALL[1], normal(100, 32)):
        assert_close(model.gradient(x), jax.grad(chain, 1)(model.weights, x))


@pytest.mark.parametrize("key", [jax.random.key, slow(jax.random.PRNGKey)])
def test_random_masks_are_the_same_and_wait_their_turn(key):
    def loss(weights, x, key):
        for weight in weights:
            key, own = jax.random.split(key)
            x = jnp.tanh(x @ weight) * jax.random.bernoulli(own, 0.9, x.shape)
        return jnp.mean(x**2), key

    step = jax.grad(loss, has_aux=True)
    assert_same_in_less(memsaver.jax.jit(step), jax.jit(step), (layers(10), ARGS[1], key(0)), 0.6)


@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_value_and_grad_inside_another_jit_with_any_auxiliary_values():
    def loss(x, weights, name):
        return chain(weights, x), {"name": name, "mean": x.mean()}

    def step(differentiate, weights, x):
        (value, extra), gradients = differentiate(loss, (0, 1), has_aux=True)(x, weights, "a")
        assert extra["name"] == "a"
        return value, extra["mean"], gradients

    planned = plain_jit(functools.partial(step, memsaver.jax.value_and_grad))
    assert_same_in_less(planned, jax.jit(functools.partial(step, jax.value_and_grad)), ARGS, 0.65)


def test_grad_outside_any_jit():
    step = memsaver.jax.grad(chain)
    assert_close(step(*SMALL), PLAIN(*SMALL))
    assert memsaver.plan_of(step).overhead >= 0


def test_an_outer_jit_that_drops_barriers_warns(recwarn):
    step = jax.jit(memsaver.jax.grad(chain))
    saves = peak(step, *ARGS) < 0.65 * peak(PLAIN, *ARGS)
    warned = any("before JAX" in str(warning.message) for warning in recwarn)
    assert (saves, warned) == (compiler.BARRIERS_HOLD_ON_CPU, not compiler.BARRIERS_HOLD_ON_CPU)


def test_grad_leaves_the_planning_to_a_planned_jit():
    inner = memsaver.jax.grad(chain)
    outer = memsaver.jax.jit(lambda *args: inner(*args))
    assert_same_in_less(outer, PLAIN, ARGS, 0.6)
    with pytest.raises(ValueError, match="no plan has been applied"):
        memsaver.plan_of(inner)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(4 * x) / 4


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@jax.custom_vjp
def halves_its_gradient(x):
    return x


halves_its_gradient.defvjp(lambda x: (halves_its_gradient(x), None), lambda _, g: (g / 2,))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*before JAX")
@pytest.mark.parametrize(
    ("planned", "rule"),
    [
        (memsaver.jax.grad, halves_its_gradient),
        (lambda f: memsaver.jax.jit(jax.grad(f)), straight_through),
    ],
)
def test_custom_rules_hold_under_vmap_and_a_second_derivative(planned, rule):
    def custom(weights, x):
        return chain(weights, x, lambda h, w: rule(jnp.sin(h @ w)))

    def step(gradient, weights, xs):
        def penalty(weights):
            each = jax.vmap(gradient, (None, 0))(weights, xs)
            return sum(jnp.sum(g**2) for g in each)

        return penalty(weights), jax.grad(penalty)(weights)

    args = layers(4), normal(2, 64, 32)
    found = jax.jit(functools.partial(step, planned(custom)))(*args)
    assert_close(found, jax.jit(functools.partial(step, jax.grad(custom)))(*args))


def test_nested_jits_and_the_users_own_checkpoints():
    def loss(weights, x):
        block = jax.checkpoint(lambda h, pair: jnp.tanh(jax.jit(jnp.sin)(h @ pair[0]) @ pair[1]))
        return chain(list(zip(weights[:2], weights[2:4], strict=True)), x, block) + chain(
            weights, x
        )

    assert_same_in_less(memsaver.jax.jit(jax.grad(loss)), plain_jit(jax.grad(loss)), ARGS, 0.8)


def test_mixed_precision():
    def loss(weights, x):
        return chain(weights, x.astype("bfloat16"), lambda h, w: jnp.tanh(h @ w.astype(h.dtype)))

    assert_same_in_less(memsaver.jax.jit(jax.grad(loss)), jax.jit(jax.grad(loss)), ARGS, 0.7, 3e-2)


@pytest.mark.filterwarnings("ignore:.*before JAX")
@pytest.mark.parametrize(
    "planned", [memsaver.jax.jit, slow(lambda f: jax.jit(memsaver.jax.jit(f)))]
)
def test_effects_run_once_and_in_order(planned):
    seen, total = [], jax.new_ref(0.0)

    def note(index, _):
        seen.append(int(index))
        return np.float32(index)

    def loss(weights, x):
        for index, weight in enumerate(weights):
            still = jax.lax.stop_gradient(x)
            if index % 2:
                jax.debug.callback(lambda *args: note(*args) and None, index, still, ordered=True)
            else:
                shift = io_callback(
                    note, jax.ShapeDtypeStruct((), "float32"), index, still, ordered=True
                )
                x += 0.01 * shift
            total[...] = 0.5 * total[...] + still.mean()
            x = jnp.tanh(x @ weight + total[...])
        return jnp.mean(x**2)

    outcomes = []
    for step in (planned(jax.grad(loss)), jax.jit(jax.grad(loss))):
        seen.clear()
        total[...] = 0.0
        outcomes.append((step(*ARGS), total[...]))
        jax.effects_barrier()
        assert sorted(seen) == list(range(16))
        assert [index for index in seen if index % 2] == list(range(1, 16, 2))
        assert [index for index in seen if not index % 2] == list(range(0, 16, 2))
    assert_close(*outcomes)


def test_a_primitive_of_the_user_s_without_effects_is_recomputed():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    mlir.register_lowering(unknown, mlir.lower_fun(jnp.sin, multiple_results=False))
    ad.defjvp(unknown, lambda tangent, x: tangent * jnp.cos(x))
    step = jax.grad(lambda weights, x: chain(weights, x, lambda h, w: unknown.bind(h @ w)))
    planned = memsaver.jax.jit(step, checkpoints="memory")
    assert_close(planned(*ARGS), jax.jit(step)(*ARGS))
    runs = [name for name in memsaver.plan_of(planned).schedule if name.startswith("unknown")]
    assert len(runs) > len(set(runs)) == 16


def test_what_is_kept_is_not_recomputed():
    step = jax.grad(lambda w, x: chain(w, x, lambda h, w: jnp.sin(memsaver.keep(jnp.tanh(h @ w)))))
    schedule = memsaver.plan(step, *ARGS, checkpoints="memory").schedule
    assert sum(name.startswith("tanh") for name in schedule) == 16


@pytest.mark.filterwarnings("ignore:.*before JAX")
def test_a_checkpointed_block_takes_any_arguments_and_runs_its_python_once():
    calls = []

    def block(h, weights, *, name):
        calls.append(name)
        for weight in weights:
            h = jnp.tanh(h @ weight)
        return h, name

    def loss(block, weights, x):
        for start in range(0, 16, 4):
            x, _ = block(x, weights[start : start + 4], name=f"at {start}")
        return jnp.mean(x**2)

    step = plain_jit(jax.grad(functools.partial(loss, memsaver.checkpointed(block))))
    assert_same_in_less(step, PLAIN, ARGS, 0.7)
    assert calls == ["at 0", "at 4", "at 8", "at 12"]


def test_a_plan_is_made_from_shapes_saved_and_applied(tmp_path):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), ARGS)
    memsaver.plan(PLAIN, *shapes).save(tmp_path / "plan.json")
    step = memsaver.jax.jit(jax.grad(chain), checkpoints=memsaver.Plan.load(tmp_path / "plan.json"))
    assert_same_in_less(step, PLAIN, ARGS, 0.6)
    with pytest.raises(ValueError, match="another graph"):
        step(layers(6), ARGS[1])
    half = ARGS[0], ARGS[1][:1000]  # a short last batch
    assert_close(step(*half), PLAIN(*half))
    on_gpu = memsaver.plan(memsaver.jax.grad(chain), *shapes, device="gpu")
    assert "GPU" in on_gpu.report()


def test_the_report_prices_half_the_batch():
    def planned(rows):
        return memsaver.plan(jax.grad(chain), layers(6), normal(rows, 32), split=False)

    whole = planned(2000)
    remedies = {remedy.change: remedy.peak_bytes for remedy in planning.remedies_of(whole)}
    # The estimate leaves scratch whole, so it may be high, but it must not promise too much.
    assert (
        0.9 * planned(1000).peak_bytes
        <= remedies["Halve the batch, to 1000"]
        <= 0.8 * whole.peak_bytes
    )


def test_measure_leaves_donated_arguments_alone():
    step = jax.jit(
        lambda w, x: [a - b for a, b in zip(w, PLAIN(w, x), strict=True)], donate_argnums=0
    )
    assert memsaver.measure(step, *SMALL).peak_bytes == peak(step, *SMALL)
    assert not SMALL[0][0].is_deleted()


def test_messages_for_what_jax_does_not_have():
    with pytest.raises(ValueError, match=r"memsaver\.keep"):
        memsaver.jax.jit(chain, checkpoints="collection")
    with pytest.raises(ValueError, match="JAX plans each shape"):
        memsaver.plan(PLAIN, *SMALL, max_shapes=[(1,)])
    with pytest.raises(TypeError, match=r"Wrap the step in jax\.jit"):
        memsaver.measure(chain, *SMALL)
    with pytest.warns(memsaver.NothingSavedWarning, match="takes no gradient"):
        memsaver.jax.jit(lambda x: jnp.abs(jnp.fft.fft2(x)).sum())(ARGS[1])


@pytest.mark.slow
def test_tensorflow_is_never_imported():
    script = """if True:
        import sys, jax, memsaver
        from tests.helpers.jax_steps import chain, layers, normal
        loss = memsaver.checkpointed(lambda w, x: chain(w, memsaver.keep(x)))
        step, args = memsaver.jax.jit(jax.grad(loss), budget=1.0), (layers(2), normal(8, 32))
        memsaver.measure(step, *args), memsaver.plan(step, *args), memsaver.plan_of(step).report()
        assert "tensorflow" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
