"""What JAX allows around `jit` and `grad`, it allows around memsaver's, with the same result."""

import copy
import gc
import pickle
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify

import memsaver
from tests.helpers.jax_steps import assert_close, chain, layers, normal, peak, slow

pytestmark = pytest.mark.filterwarnings("ignore:.*before JAX")
X = jnp.array([1.0, -2.0, 3.0])


def sines(x):
    return jnp.sin(jnp.sin(x)).sum()


@jax.custom_vjp
def clips_its_gradient(x):
    return x


clips_its_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def said(recwarn):
    return [str(w.message) for w in recwarn if "runs the function as it is" in str(w.message)]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.sum() if x[0] > 0 else -x.sum(),
        lambda x: x[x > 0].sum(),
        lambda x: x[: int(jnp.argmax(x))].sum() * np.asarray(jnp.ones(2)).sum(),
    ],
    ids=["if", "mask", "numpy"],
)
def test_grad_of_code_that_reads_values_runs_plain_and_says_so_once(loss, recwarn):
    calls = []
    step = memsaver.jax.value_and_grad(lambda x: calls.append(1) or loss(x))
    for x in (X, -X):
        assert_close(step(x), jax.value_and_grad(loss)(x))
    assert calls == [1, 1]
    assert ["needs the values" in message for message in said(recwarn)] == [True]


STEPS = 0


def test_the_try_at_tracing_leaves_counters_and_random_generators_as_they_were(recwarn):
    def outcome(grad):
        global STEPS
        STEPS, own = 0, (np.random.default_rng(0), np.random.RandomState(1), random.Random(2))
        np.random.seed(3)
        random.seed(4)

        def loss(x):
            global STEPS
            STEPS += 1
            scale = STEPS + sum(source.random() for source in (*own, np.random, random))
            return scale * x if x > 0 else x

        return grad(loss)(1.0)

    assert outcome(memsaver.jax.grad) == outcome(jax.grad)


def test_an_item_that_the_try_at_tracing_may_have_taken_is_mentioned():
    scales = iter([1.0, 2.0])
    with pytest.warns(memsaver.NothingSavedWarning, match="iterator"):
        memsaver.jax.grad(lambda x: max(x * next(scales), 0.0))(1.0)


def test_grad_outside_jit_stores_real_arrays_where_the_loss_does():
    seen = []
    memsaver.jax.grad(lambda w, x: seen.append(x.sum()) or sines(w))(X, X)
    assert [float(value) for value in seen] == [2.0]


@pytest.mark.parametrize("step", [lambda f: memsaver.jax.jit(jax.grad(f)), memsaver.jax.grad])
def test_disable_jit_runs_the_python_with_values_and_says_so_once(step, recwarn):
    planned = step(lambda x: sines(x) if x[0] > 0 else 0.0)
    with jax.disable_jit():
        for _ in range(2):
            assert_close(planned(X), jax.grad(sines)(X))
    assert ["disable_jit" in message for message in said(recwarn)] == [True]


@pytest.mark.parametrize("has_run", [False, True])
def test_debug_nans_names_the_op(has_run):
    step = memsaver.jax.jit(jax.value_and_grad(lambda x: jnp.log(x).sum()))
    with jax.debug_nans(True):
        if has_run:
            step(abs(X))
        with pytest.raises(FloatingPointError, match="log"):
            step(X)


def test_debug_nans_passes_a_nan_that_a_jitted_function_hides(recwarn):
    hides = jax.jit(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))
    with jax.debug_nans(True):
        assert_close(memsaver.jax.grad(lambda w: w @ hides(X))(X), hides(X))
    assert len(said(recwarn)) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda f: jax.jit(memsaver.jax.grad(f)),
        memsaver.jax.grad,
        lambda f: memsaver.jax.jit(jax.grad(memsaver.checkpointed(f))),
        lambda f: jax.vmap(memsaver.jax.jit(jax.grad(f))),
        lambda f: jax.grad(memsaver.jax.jit(f)),
        lambda f: jax.jit(jax.vmap(memsaver.jax.grad(lambda x: f(jax.nn.relu(x) + x - abs(x))))),
    ],
)
def test_the_leak_checker_finds_nothing(step):
    with jax.checking_leaks():
        assert_close(step(sines)(abs(X)), jax.grad(sines)(abs(X)))


@pytest.mark.parametrize(
    "rule", [jax.lax.stop_gradient, clips_its_gradient, jax.nn.relu], ids=["stop", "vjp", "jvp"]
)
def test_an_exported_step_has_the_plain_gradient(rule):
    def loss(x):
        return (x * rule(x - 1)).sum()

    stored = export.export(memsaver.jax.jit(loss))(X)
    assert_close(jax.grad(stored.call)(X), jax.grad(loss)(X))


@pytest.mark.parametrize(
    "step", [lambda f: memsaver.jax.jit(jax.grad(f)), lambda f: jax.jit(memsaver.jax.grad(f))]
)
def test_export_with_symbolic_sizes_runs_plain_and_says_so(step, recwarn):
    def loss(x):
        return memsaver.checkpointed(sines)(x) / x.shape[0]

    shape = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 3"), "float32")
    stored = export.export(step(loss))(shape)
    assert_close(stored.call(normal(5, 3)), jax.grad(loss)(normal(5, 3)))
    assert ["symbolic" in message for message in said(recwarn)] == [True]


def test_a_step_can_be_copied_and_pickled():
    step = memsaver.jax.jit(sines, budget="1MiB")
    expected = step(X)
    for each in (copy.copy(step), copy.deepcopy([step])[0], pickle.loads(pickle.dumps(step))):
        assert each(X) == expected
        assert each.request == step.request


@pytest.mark.parametrize("make", [jnp.copy, jnp.array, lambda x: jnp.copy(x).reshape(3)])
def test_a_copy_outside_jit_can_be_donated(make):
    x = X + 0
    _, copies = memsaver.jax.grad(lambda w: (w.sum(), [make(x), make(x)]), has_aux=True)(X)
    jax.jit(lambda a: a + 1, donate_argnums=0)(copies[0])
    assert copies[0].is_deleted() and not x.is_deleted() and not copies[1].is_deleted()


def test_constant_results_are_arrays_of_the_plain_types():
    found, expected = (grad(lambda x: 3.0)(1.0) for grad in (memsaver.jax.grad, jax.grad))
    assert isinstance(found, jax.Array) and jax.typeof(found) == jax.typeof(expected)
    gradient = memsaver.jax.grad(lambda x, n: sines(x) * n, (0, 1), allow_int=True)(X, 2)
    assert gradient[1].dtype == jax.dtypes.float0


def test_a_named_value_is_still_saved_by_an_outer_policy(capsys):
    def layer(x):
        return jnp.sin(jax.ad_checkpoint.checkpoint_name(jnp.sin(x), "inner")).sum()

    policy = jax.checkpoint_policies.save_only_these_names("inner")
    counts = []
    for jit in (memsaver.jax.jit, jax.jit):
        jax.ad_checkpoint.print_saved_residuals(jax.checkpoint(jit(layer), policy=policy), X)
        counts.append(len(capsys.readouterr().out.splitlines()))
    assert counts == [2, 2]


TRANSFORMS = {
    "jvp_past_it": lambda f: jax.jvp(lambda a: f(a, X), (X,), (X,)),
    "jacfwd_under_jit": lambda f: jax.jit(jax.jacfwd(f))(X, X),
    "hessian_past_it": lambda f: jax.hessian(f)(X, X),
    "grad_through_it": lambda f: jax.grad(f, (0, 1))(X, X),
    "grad_of_vmap": lambda f: jax.grad(lambda b: jax.vmap(f, (None, 0))(X, b).sum())(normal(2, 3)),
    "unbatched": lambda f: jax.vmap(lambda _: f(X, X), out_axes=None)(X),
    "in_a_scan": lambda f: jax.grad(lambda b: jax.lax.map(lambda r: f(X, r), b).sum())(X[None]),
    "in_a_checkpoint": lambda f: jax.grad(jax.checkpoint(f), 1)(X, X),
    "in_a_plan": lambda f: memsaver.jax.jit(jax.value_and_grad(lambda b: f(X, X) * f(X, b)))(X),
    "checkified": lambda f: checkify.checkify(f)(X, X)[1],
}


def test_checkify_sees_inside_a_plan():
    step = memsaver.jax.jit(lambda x: jnp.log(clips_its_gradient(x)))
    assert "log" in checkify.checkify(step, checkify.float_checks)(X)[0].get()
    gradient = memsaver.jax.grad(lambda x: checkify.check(x[1] > 0, "low") or x.sum(), budget=4096)
    assert "low" in checkify.checkify(gradient)(X)[0].get()


def test_a_linear_step_with_a_custom_vjp_can_be_transposed():
    step = memsaver.jax.jit(lambda x: x * clips_its_gradient(X))
    assert_close(jax.linear_transpose(step, X)(X), (X * X,))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_around_a_custom_vjp(name):
    def loss(a, b):
        return sines(a * clips_its_gradient(b))

    assert_close(TRANSFORMS[name](memsaver.jax.jit(loss, budget="1MiB")), TRANSFORMS[name](loss))


def test_a_result_that_no_tangent_reaches_may_go_to_a_callback():
    def loss(jit, w):
        y, count = jit(lambda w, x: (sines(w), x.sum()))(w, X)
        return y * jax.pure_callback(np.float32, count, count)

    assert_close(*(jax.grad(loss, 1)(jit, X) for jit in (memsaver.jax.jit, jax.jit)))


def test_a_step_with_references_can_be_differentiated():
    def outcome(jit):
        calls = jax.new_ref(0.0)

        @jit
        def add(total, x):
            calls[...] += 1
            total[...] += sines(x * jax.lax.stop_gradient(x))
            return total[...] * calls[...]

        def loss(x):
            total = jax.new_ref(x[0])
            return add(total, x) + total[...]

        return jax.grad(loss)(X), calls[...]

    assert_close(outcome(memsaver.jax.jit), outcome(jax.jit))


@pytest.mark.parametrize(
    "use",
    [
        lambda jit, grad, f: jit(jax.grad(f))(X),
        lambda jit, grad, f: jax.jit(grad(f))(X),
        lambda jit, grad, f: jax.grad(jit(f))(X),
        lambda jit, grad, f: jax.lax.map(grad(f), X[None]),
    ],
    ids=["jit", "grad_in_jit", "grad_of_jit", "grad_in_scan"],
)
@pytest.mark.parametrize("is_local", [True, False])
def test_a_step_may_make_a_reference_or_close_over_one(use, is_local):
    def outcome(jit, grad):
        calls = jax.new_ref(0.0)

        def loss(x):
            total = jax.new_ref(x[0]) if is_local else calls
            total[...] += 1
            return sines(clips_its_gradient(x)) * total[...]

        return use(jit, grad, loss), calls[...]

    assert_close(outcome(memsaver.jax.jit, memsaver.jax.grad), outcome(jax.jit, jax.grad))


def test_a_reference_that_is_only_read_need_not_be_mapped():
    scale = jax.new_ref(2.0)
    assert_close(jax.vmap(memsaver.jax.jit(lambda x: x * scale[...]))(X), 2 * X)


def test_later_calls_take_the_fast_path_and_plan_of_follows_them():
    step = memsaver.jax.jit(lambda x, n: jax.grad(sines)(x) * n, static_argnums=1)
    first = {n: (step(X, n), memsaver.plan_of(step)) for n in (1, 2)}
    assert first[1][1] is not first[2][1]
    for n in (1, 2, 1):
        with jax.no_tracing(True):  # JAX then refuses a call that its C++ dispatch does not serve
            found = step(X, n)
        assert_close(found, first[n][0])
        assert memsaver.plan_of(step) is first[n][1]


@pytest.mark.slow
def test_a_step_that_is_dropped_frees_its_plan():
    step = memsaver.jax.jit(jax.grad(sines))
    step(X)
    plan = weakref.ref(memsaver.plan_of(step))
    del step
    gc.collect()
    assert plan() is None


def stencil():
    def loss(u):
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return jnp.mean((around - 4 * jnp.tanh(u)) ** 2)

    return loss, (normal(1024, 2048),)


def clipped_examples():
    def loss(weights, tokens):
        def one(tokens):
            own = jax.grad(lambda w: chain(w[1:], w[0][tokens].mean(0)))(weights)
            return sum(jnp.sum(g**2) for g in own) ** 0.5, own

        norms, each = jax.vmap(one)(tokens)
        return [jnp.tensordot(1 / jnp.maximum(norms, 1), g, 1) for g in each]

    return loss, ([normal(512, 128), *layers(3, 128)], jnp.arange(2048).reshape(256, 8) % 512)


def pair_distances():
    return lambda p: jnp.exp(-jnp.sum((p[:, None] - p[None]) ** 2, -1)).mean(), (normal(1500, 3),)


@pytest.mark.filterwarnings("ignore::memsaver.NothingSavedWarning")
@pytest.mark.parametrize("options", [{}, slow({"checkpoints": "memory"}), slow({"budget": "1GiB"})])
@pytest.mark.parametrize("make", [stencil, slow(clipped_examples), slow(pair_distances)])
def test_no_plan_takes_more_than_plain_or_reports_a_saving_that_it_lacks(make, options):
    loss, args = make()
    step = loss if make is clipped_examples else jax.value_and_grad(loss)
    planned = memsaver.jax.jit(step, **options)
    after, before = peak(planned, *args), peak(jax.jit(step), *args)
    plan = memsaver.plan_of(planned)
    assert after <= before
    assert (plan.peak_bytes < plan.baseline_bytes) == (after < before)
    assert_close(planned(*args), jax.jit(step)(*args), 1e-4)


def test_a_gradient_inside_another_jit_takes_no_more_than_plain():
    loss, args = stencil()
    with pytest.warns(memsaver.NothingSavedWarning):
        after = peak(jax.jit(memsaver.jax.value_and_grad(loss)), *args)
    assert after <= peak(jax.jit(jax.value_and_grad(loss)), *args)
