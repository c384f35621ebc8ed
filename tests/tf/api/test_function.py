import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import memsaver
from memsaver.planning.request import Request
from memsaver.tf.api.function import planned_function, trace_dry
from memsaver.tf.private import tracing
from tests.helpers.steps import (
    TENSOR_BYTES,
    X,
    assert_close,
    made_by_memsaver,
    mlp,
    peak,
    tanh_chain,
    tape_step,
    tensors_at_peak,
)

ANY_BATCH = [tf.TensorSpec((None, 128))]


def gan(wrap):
    generator, critic = mlp(20, dropout=0.1, seed=0), mlp(20, seed=1)
    optimizers = keras.optimizers.SGD(0.1, global_clipnorm=1.0), keras.optimizers.SGD(0.1, 0.9)

    @wrap
    def step(x):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            fake = tf.reduce_mean(critic(generator(x, training=True)) ** 2)
            losses = fake, tf.reduce_mean(critic(x) ** 2) - fake
        for tape, loss, model, optimizer in zip(
            (first, second), losses, (generator, critic), optimizers, strict=True
        ):
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )
        return losses

    return peak(step, X), step(X), generator.get_weights() + critic.get_weights()


@pytest.mark.slow
def test_two_tapes_and_two_optimizers():
    (plain_peak, *plain), (planned_peak, *planned) = gan(tf.function), gan(memsaver.function)
    assert planned_peak < plain_peak / 2.5
    assert_close(planned, plain, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [range, tf.range])
def test_gradient_accumulation(loop):
    model = mlp(24)

    def step(x):
        total = [tf.zeros(v.shape) for v in model.trainable_variables]
        for part in loop(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.reshape(x, (2, -1, 128))[part]))
            found = tape.gradient(loss, model.trainable_variables)
            total = [a + b for a, b in zip(total, found, strict=True)]
        return total

    x = tf.concat([X, -X / 2, X / 3, X / 4], 0)
    plain, planned = tf.function(step), memsaver.function(step)
    measured = peak(planned, x)
    assert measured < peak(plain, x) / 2
    # Of about nine tensors at the peak, the prediction allows two more for the allocator's waste.
    assert 0.8 * measured < memsaver.plan_of(planned).peak_bytes < 1.5 * measured
    assert_close(planned(x), plain(x))


def test_methods_signatures_autograph_and_variables_made_on_the_first_call():
    class Trainer:
        scale = None

        @memsaver.function(checkpoints="memory", input_signature=ANY_BATCH)
        def step(self, x):
            if self.scale is None:
                self.scale = tf.Variable(2.0)
            if x[0, 0] > 100:
                x = -x
            return self.scale * tape_step(x)

    one, other = Trainer(), Trainer()
    assert_close(one.step(X), 2 * tape_step(X))
    assert_close(other.step.get_concrete_function()(X[:100]), 2 * tape_step(X[:100]))
    assert one.scale is not other.scale
    assert tensors_at_peak(one.step) < 13
    assert isinstance(one.step, tf.types.experimental.PolymorphicFunction)
    assert memsaver.plan_of(one.step).baseline_bytes >= 40 * TENSOR_BYTES


def test_budget_in_bytes_holds_as_batches_grow_with_few_plans():
    step = memsaver.function(tape_step, budget="16MiB", input_signature=ANY_BATCH)
    plans = []
    for rows in range(1024, 2049, 64):
        assert peak(step, X[:rows]) <= 16 * TENSOR_BYTES
        plans.append(memsaver.plan_of(step))
    assert len(set(map(id, plans))) <= 3


@pytest.mark.parametrize("jit_compile", [False, True])
def test_input_past_max_shapes_is_a_clear_error(jit_compile):
    @tf.function(input_signature=ANY_BATCH, jit_compile=jit_compile)
    def step(x):
        h = x
        for _ in range(30):
            h = tf.sin(h)
        return memsaver.gradients(h, x, budget="8MiB", max_shapes=[(1024, 128)])

    assert peak(step, X[:1024]) <= 8 * TENSOR_BYTES
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_shapes"):
        step(X)


def test_budget_in_bytes_for_an_unknown_size_asks_for_max_shapes():
    with pytest.raises(ValueError, match="max_shapes"):
        memsaver.plan(tape_step, *ANY_BATCH, budget="16MiB")
    assert memsaver.plan(tape_step, *ANY_BATCH, budget="16MiB", max_shapes=[X.shape]).overhead > 0


def test_blocks_bind_a_step_that_fits_anyway():
    @memsaver.checkpointed
    def block(h):
        for _ in range(8):
            h = tf.tanh(h)
        return h

    @memsaver.function(budget="1GiB")
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = block(block(block(block(block(x)))))
        return tape.gradient(loss, x)

    assert tensors_at_peak(step) < 16
    assert_close(step(X), tape_step(X))


def test_plan_runs_nothing_and_plans_for_other_machines():
    counter = tf.Variable(0)

    def step(x):
        counter.assign_add(1)
        return tape_step(x)

    for options in ({}, {"device": "gpu"}, {"device": "GPU", "jit_compile": True}):
        plan = memsaver.plan(step, tf.TensorSpec(X.shape), split=False, **options)
        assert plan.peak_bytes < plan.baseline_bytes / 3
        assert 0 < plan.overhead <= 0.45
        assert len(plan.schedule) > len(set(plan.schedule))
    assert counter.numpy() == 0


def test_profiled_costs_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVER_CACHE_DIR", str(tmp_path))
    first = memsaver.plan(tape_step, X, costs="profile")
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert memsaver.plan(tape_step, X, costs="profile").schedule == first.schedule
    assert written and written == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_a_device_that_is_absent_is_not_profiled(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVER_CACHE_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="GPU:0, and this machine has no such device"):
        memsaver.plan(tape_step, X, costs="profile", device="GPU")
    assert not any(tmp_path.iterdir())


def test_step_with_no_gradient_warns():
    with pytest.warns(memsaver.NothingSavedWarning, match="takes no gradient"):
        memsaver.function(lambda x: tf.reduce_sum(tf.sin(x) * tf.cos(x)))(X)


def test_bad_input_says_what_to_use():
    with pytest.raises(TypeError, match="without calling it"):
        memsaver.function(np.zeros(3))
    with pytest.raises(ValueError, match="no plan has been applied"):
        memsaver.plan_of(memsaver.function(tape_step))


def test_dict_arguments_keep_their_own_sizes():
    signature = [{"wide": ANY_BATCH[0], "narrow": tf.TensorSpec((None,))}]
    step = memsaver.function(
        lambda batch: tape_step(batch["wide"]) * batch["narrow"][0],
        budget="16MiB",
        input_signature=signature,
    )
    assert peak(step, {"wide": X, "narrow": X[0]}) <= 16 * TENSOR_BYTES


def test_short_batch_gets_the_bytes_of_the_first_batchs_share():
    step = memsaver.function(tape_step, budget=0.3)
    step(X)
    step(X[:8])
    assert memsaver.plan_of(step).overhead == 0


@pytest.mark.slow
def test_buckets_that_fit_only_one_by_one_are_each_planned_once():
    step = memsaver.function(
        tape_step, budget="16MiB", input_signature=[tf.TensorSpec((None, None))]
    )
    plans = []
    for _ in range(3):
        for batch in (X, tf.transpose(X)):
            assert peak(step, batch) <= 16 * TENSOR_BYTES
            plans.append(memsaver.plan_of(step))
    assert len(set(map(id, plans))) == 2


@pytest.mark.slow
def test_figure_from_inside_a_loop_works_as_a_budget():
    def step(x):
        for _ in tf.range(2):
            x += tape_step(x, 16)
        return x

    with pytest.raises(memsaver.BudgetError, match="inside while") as caught:
        memsaver.function(step, budget="1MiB")(X)
    lowest = caught.value.lowest_peak_bytes
    assert peak(memsaver.function(step, budget=lowest), X) <= lowest


def test_two_calls_of_gradients_may_not_ask_for_different_things():
    @memsaver.function
    def step(x):
        return [memsaver.gradients(tf.sin(x), x, checkpoints=mode) for mode in ("memory", "speed")]

    with pytest.raises(ValueError, match="ask for different things"):
        step(X)


def test_plan_describes_the_whole_step_even_if_that_calls_gradients():
    def step(x):
        (slope,) = memsaver.gradients(tf.reduce_sum(tanh_chain(x, 20)[-1]), [x])
        return tf.sin(slope)

    plan = memsaver.plan(memsaver.function(step), X)
    assert_close(memsaver.function(step, checkpoints=plan)(X), tf.sin(tape_step(X, 20)))


def test_a_first_call_that_must_run_unplanned_says_so():
    made = []

    def step(x):
        if not made:
            made.append(tf.Variable(x[0]))
        return tape_step(x + made[0])

    planned = memsaver.function(step, autograph=False)
    with pytest.warns(memsaver.NothingSavedWarning, match="first call"):
        assert_close(planned(X), tape_step(X + X[0]))
    assert peak(planned, X) < 20 * TENSOR_BYTES


def test_a_copy_plans_for_itself():
    step = memsaver.function(tape_step, checkpoints="memory")
    step(X)
    twin = copy.deepcopy(step)
    with pytest.raises(ValueError, match="no plan"):
        memsaver.plan_of(twin)
    assert_close(twin(X), step(X))
    assert memsaver.plan_of(twin).schedule == memsaver.plan_of(step).schedule


def test_each_thread_is_planned_for_its_own_batch():
    """The first thread waits in its trace until the second has noted a smaller batch."""
    in_trace, noted = threading.Event(), threading.Event()

    def waiting(x):
        in_trace.set()
        noted.wait(60)
        return tape_step(x, 12)

    step = memsaver.function(waiting, budget="8MiB", autograph=False)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(step, X)
        in_trace.wait(60)
        step._note_call((X[0],), {})
        noted.set()
        assert_close(first.result(), tape_step(X, 12))
    assert step._first[1] == (tuple(X.shape),)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_argument_may_be_left_at_its_default(jit_compile):
    def step(scale=1.0, bias=X[0], *, x):
        return scale * tape_step(x + bias, 12)

    planned = memsaver.function(step, budget="10MiB", jit_compile=jit_compile)
    assert_close(planned(x=X), step(x=X))
    with_default = memsaver.function(tape_step, budget="20MiB", jit_compile=jit_compile)
    assert peak(with_default, X) <= 20 * TENSOR_BYTES


def test_plan_of_a_step_whose_gradients_are_all_none():
    def step(x):
        return memsaver.gradients(tf.reduce_sum(tf.stop_gradient(x)), [x])

    assert memsaver.plan(step, X).overhead == 0


def test_a_trace_for_a_cpu_is_not_used_under_a_gpus_scope():
    step = memsaver.function(tape_step)
    step.get_concrete_function(X, 12)
    with tf.device("GPU:0"):
        step.get_concrete_function(X, 12)
    assert "GPU:0" in memsaver.plan_of(step).report()


def test_a_step_for_a_tpu_is_left_alone_with_a_warning():
    @memsaver.function
    def step(x):
        return tf.compat.v1.tpu.rewrite(tape_step, [x])

    with pytest.warns(memsaver.NothingSavedWarning, match="TPU"):
        graph = step.get_concrete_function(X).graph
    plan = memsaver.plan_of(step)
    assert plan.peak_bytes == plan.baseline_bytes
    assert not made_by_memsaver(graph)


def test_a_hook_that_never_fires_is_noticed(monkeypatch):
    monkeypatch.setattr(tracing._ControlOutputs, "extend", list.extend)
    monkeypatch.setattr(tracing, "hooks_fire", tracing.hooks_fire.__wrapped__)
    with pytest.warns(memsaver.NothingSavedWarning, match="end of a trace"):
        memsaver.function(tape_step)
    with pytest.warns(memsaver.NothingSavedWarning, match="end of a trace"):
        tf.function(memsaver.checkpointed(tf.sin)).get_concrete_function(X)


def test_a_dry_run_edits_nothing_even_with_loops():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = x
            for _ in tf.range(100):
                h = tf.sin(h)
        return tape.gradient(h, x)

    plan, graph = trace_dry(planned_function(step, Request()), (X,), None)
    assert plan.peak_bytes < plan.baseline_bytes / 3
    assert not made_by_memsaver(graph)
