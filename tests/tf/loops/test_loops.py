import functools
import math

import keras
import pytest
import tensorflow as tf

import memsaver
from memsaver.core.loops import LoopChoice
from memsaver.search import loop_spacing
from memsaver.tf.analysis.shapes import Shapes
from memsaver.tf.graph import edit, functions, rules
from memsaver.tf.loops.gaps import BinomialSpacing
from memsaver.tf.loops.pairs import checkpoint_loops
from memsaver.tf.passes.calls import inline_calls
from memsaver.tf.private.op_facts import was_traced_for_xla
from tests.helpers.passes import Passed, gradient_step, normal, weight
from tests.helpers.steps import assert_close
from tests.helpers.tiers import slow_except

WIDTH, STEPS = 8, 37
X = normal(16, WIDTH)
TIGHT = 1


def loop_pass(budget_bytes=None):
    def run(graph):
        inline_calls(graph)
        shapes = Shapes(functions.in_order(graph.get_operations()))
        return checkpoint_loops(
            graph, shapes, LoopChoice(budget_bytes, False), was_traced_for_xla(graph)
        )

    return run


def repeat(body, state, steps=STEPS, **options):
    options.setdefault("maximum_iterations", steps)
    _, state = tf.while_loop(
        lambda i, _: i < steps, lambda i, state: (i + 1, body(state)), (0, state), **options
    )
    return state


def cell(w):
    return lambda h: h + 0.1 * tf.sin(tf.tanh(h @ w))


# A case returns a loss function, the variables to differentiate, and the ones that it writes.


def closed_over_weights_and_tensors():
    w = weight(WIDTH)

    def loss(x):
        gate = tf.cos(x)
        return repeat(lambda h: cell(w)(h) + 0.1 * tf.sin(h * gate), x)

    return loss, [w], []


def nested_state():
    w = weight(WIDTH)

    def body(state):
        h, (c, count) = state["h"], state["rest"]
        return {"h": cell(w)(c), "rest": (0.5 * (c + tf.sin(h)), count + 1)}

    return lambda x: repeat(body, {"h": x, "rest": (x * 2, 0)})["h"], [w], []


def keras_dropout():
    w, drop = weight(WIDTH), keras.layers.Dropout(0.3, seed=1)

    def body(h):
        return h + 0.1 * drop(tf.sin(cell(w)(h)), training=True)

    return lambda x: repeat(body, x), [w], drop.variables


def stateful_random_draws():
    w, rng = weight(WIDTH), tf.random.Generator.from_seed(1)
    return lambda x: repeat(lambda h: cell(w)(cell(w)(h) * rng.uniform(())), x), [w], [rng.state]


def variable_written_in_the_loop():
    w, scale = weight(WIDTH), tf.Variable(1.0)

    def body(h):
        h = cell(w)(h * scale)
        scale.assign(scale * 0.999)
        return h

    return lambda x: repeat(body, x), [w, scale], [scale]


def weight_written_around_the_loop():
    w = weight(WIDTH)

    def loss(x):
        w.assign(w * 0.5)
        h = repeat(cell(w), x)
        w.assign(w * 3)
        return h

    return loss, [w], [w]


def lists_read_and_written():
    w = weight(WIDTH)

    def loss(x):
        def body(state):
            i, seen = state
            return i + 1, seen.write(i + 1, cell(w)(cell(w)(seen.read(i))))

        seen = tf.TensorArray(x.dtype, STEPS + 1, clear_after_read=False).write(0, x)
        return repeat(body, (0, seen))[1].stack()

    return loss, [w], []


def custom_gradient():
    w = weight(WIDTH)

    @tf.custom_gradient
    def odd(h):
        return tf.sin(h @ w), lambda g, variables: (0.5 * g * h, [tf.transpose(h) @ g])

    return lambda x: repeat(lambda h: h + 0.1 * tf.tanh(odd(h)), x), [w], []


def call_in_the_body():
    w = weight(WIDTH)
    return functools.partial(repeat, tf.function(cell(w))), [w], []


def conditional_in_the_body():
    w = weight(WIDTH)

    def body(h):
        h = tf.cond(h[0, 0] > 0, lambda: cell(w)(h), lambda: tf.sin(h))
        return cell(w)(cell(w)(tf.cond(h[0, 1] > 0, lambda: tf.sin(h), lambda: h)))

    return lambda x: repeat(body, x), [w], []


def loop_in_the_body():
    w = weight(WIDTH)

    def body(h):
        return cell(w)(cell(w)(repeat(tf.sin, repeat(cell(w), h, 2), 3)))

    return lambda x: repeat(body, x), [w], []


def loop_in_a_call():
    w = weight(WIDTH)
    inner = tf.function(lambda h: repeat(cell(w), h))
    return lambda x: inner(inner(x)), [w], []


def data_dependent_condition():
    w = weight(WIDTH)

    def loss(x):
        return tf.while_loop(
            lambda h, total: total < 30.0,
            lambda h, total: (cell(w)(h), total + tf.reduce_mean(tf.abs(h))),
            (x, 0.0),
            maximum_iterations=200,
        )[0]

    return loss, [w], []


def condition_with_a_side_effect():
    w, asked = weight(WIDTH), tf.Variable(0)

    def loss(x):
        return tf.while_loop(lambda h: asked.assign_add(1) % 30 > 0, lambda h: [cell(w)(h)], [x])[0]

    return loss, [w], [asked]


def no_maximum():
    w = weight(WIDTH)
    return lambda x: repeat(cell(w), x, maximum_iterations=None), [w], []


def sparse_gradient():
    w, table = weight(WIDTH), tf.Variable(normal(50, WIDTH))

    def body(state):
        i, h = state
        return i + 1, cell(w)(cell(w)(h) + 0.1 * tf.gather(table, [i]))

    return lambda x: repeat(body, (0, x))[1], [w, table], []


def growing_carry():
    w = weight(WIDTH)

    def body(h):
        return tf.concat([cell(w)(cell(w)(h)), h[:1]], axis=0)

    shapes = (tf.TensorShape([]), tf.TensorShape([None, WIDTH]))
    return lambda x: repeat(body, x, shape_invariants=shapes), [w], []


COMPILABLE = [
    closed_over_weights_and_tensors, nested_state, keras_dropout, stateful_random_draws,
    variable_written_in_the_loop, weight_written_around_the_loop, lists_read_and_written,
    custom_gradient, call_in_the_body, conditional_in_the_body, loop_in_the_body, loop_in_a_call,
    data_dependent_condition,
]  # fmt: skip
CASES = [*COMPILABLE, condition_with_a_side_effect, no_maximum, sparse_gradient, growing_carry]


def check_same_as_plain(case, budget_bytes, **options):
    results = []
    for graph_pass in (loop_pass(budget_bytes), lambda graph: 0):
        loss, variables, state = case()
        step = gradient_step(lambda x, loss=loss: tf.reduce_mean(loss(x) ** 2), variables)
        passed = Passed(step, graph_pass, **options)
        results.append(([passed(X), passed(X), [v.numpy() for v in state]], passed.results))
    (got, rewritten), (want, _) = results
    assert_close(got, want, tolerance=1e-4)
    assert rewritten[0] >= 1


@pytest.mark.parametrize("case", slow_except(CASES, *list(CASES)[::3]))
def test_a_checkpointed_loop_is_exact(case):
    check_same_as_plain(case, None)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_loop_under_a_tight_budget_is_exact(case):
    check_same_as_plain(case, TIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("budget_bytes", [None, TIGHT])
@pytest.mark.parametrize("case", COMPILABLE)
def test_a_compiled_loop_is_exact(case, budget_bytes):
    check_same_as_plain(case, budget_bytes, jit_compile=True)


@pytest.mark.parametrize("xla", [False, True])
def test_dropout_is_replayed_exactly_under_a_tight_budget(xla):
    check_same_as_plain(keras_dropout, TIGHT, jit_compile=xla)


@pytest.mark.slow
@pytest.mark.parametrize("budget_bytes", [None, TIGHT, 8000])
@pytest.mark.parametrize("maximum", ["none", "equal", "loose"])
def test_one_trace_is_exact_at_every_length(maximum, budget_bytes):
    w = weight(WIDTH)

    def loss(x, steps):
        bound = {"none": None, "equal": steps, "loose": 5000}[maximum]
        return tf.reduce_sum(repeat(cell(w), x, steps, maximum_iterations=bound))

    step = gradient_step(loss, [w])
    plain, passed = tf.function(step), Passed(step, loop_pass(budget_bytes))
    for steps in map(tf.constant, [0, 1, 2, 3, 16, 17, 99, 400]):
        assert_close(passed(X, steps), plain(X, steps))
    assert passed.results == [1]


def test_a_compiled_loop_takes_its_length_from_an_argument():
    w = weight(WIDTH)
    step = gradient_step(lambda x, steps: tf.reduce_sum(repeat(cell(w), x, steps)), [w])
    passed = Passed(step, loop_pass(), jit_compile=True)
    for steps in map(tf.constant, [1, 30]):
        assert_close(passed(X, steps), tf.function(step)(X, steps), tolerance=1e-4)
    assert passed.results == [1]


def test_python_in_the_body_runs_once_a_step():
    w, calls = weight(WIDTH), []

    def noted():
        calls.append(None)
        w.assign(w * 0.99)
        return 0.01 * len(calls)

    def body(h):
        shift = tf.ensure_shape(tf.py_function(noted, [], tf.float32), [])
        with tf.control_dependencies([shift]):
            return cell(w)(cell(w)(h + tf.stop_gradient(shift)))

    step = gradient_step(lambda x: tf.reduce_sum(repeat(body, x, parallel_iterations=1)), [w])
    passed = Passed(step, loop_pass())
    got = passed(X)
    assert (len(calls), passed.results) == (STEPS, [1])
    calls.clear()
    w.assign(weight(WIDTH))
    assert_close(got, tf.function(step, autograph=False)(X))


@pytest.mark.parametrize("tape", [False, True], ids=["tf.gradients", "tapes"])
def test_a_second_derivative_in_the_step_is_exact(tape):
    w = weight(WIDTH)
    first = gradient_step(lambda x: tf.reduce_sum(repeat(cell(w), x, 20) ** 2), [])

    def with_gradients(x):
        (slope,) = tf.gradients(tf.reduce_sum(repeat(cell(w), x, 20) ** 2), [x])
        return tf.gradients(tf.reduce_sum(slope**2), [x, w])

    with_tapes = gradient_step(lambda x: tf.reduce_sum(first(x)[1][0] ** 2), [w])
    step = with_tapes if tape else with_gradients
    assert_close(Passed(step, loop_pass())(X), tf.function(step)(X))


@pytest.mark.slow
@pytest.mark.parametrize(("budget_bytes", "around"), [(None, tf.function), (TIGHT, lambda f: f)])
def test_a_rewritten_step_can_be_differentiated_from_outside(budget_bytes, around):
    w = weight(WIDTH)
    step = gradient_step(lambda x: tf.reduce_sum(repeat(cell(w), x, 20) ** 2), [w])

    def penalty(x):
        return sum(tf.reduce_sum(g**2) for g in step(x)[1])

    passed = Passed(penalty, loop_pass(budget_bytes))
    passed(X)  # under the outer tape, the trace would be one for a second derivative
    got, want = (around(gradient_step(f, [w]))(X) for f in (passed.function, tf.function(penalty)))
    assert_close(got, want, tolerance=1e-4)
    assert passed.results == [1]


def test_a_rewritten_step_can_be_saved(tmp_path):
    module = tf.Module()
    module.w = weight(WIDTH)
    step = gradient_step(lambda x: tf.reduce_sum(repeat(cell(module.w), x)), [module.w])
    module.step = Passed(step, loop_pass()).function
    want = module.step(X)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.step(X), want)


def test_every_new_op_has_a_provenance_tag():
    loss, variables, _ = keras_dropout()
    before = set()

    def run(graph):
        before.update(graph.get_operations())
        loop_pass(TIGHT)(graph)

    graph = Passed(gradient_step(loss, variables), run).function.get_concrete_function(X).graph
    new = [op for op in graph.get_operations() if op not in before]
    assert sum(op.type in rules.LOOPS for op in new) == 2
    new += [op for function in functions.called_by(new) for op in function.ops]
    assert [op.name for op in new if not op.node_def.attr[edit.ORIGIN].s] == []


def peak_bytes(steps, graph_pass, **options):
    w = weight(64)
    step = gradient_step(lambda x: tf.reduce_sum(repeat(cell(w), x, steps, **options)), [w])
    return memsaver.measure(Passed(step, graph_pass).function, normal(256, 64), runs=1).peak_bytes


@pytest.mark.parametrize("maximum", [{}, {"maximum_iterations": None}], ids=["bound", "unbound"])
def test_memory_grows_as_the_square_root_of_the_length(maximum):
    short, long = (peak_bytes(steps, loop_pass(), **maximum) for steps in (100, 1000))
    assert long < 3.5 * short
    assert long < peak_bytes(1000, lambda graph: 0) / 12


@pytest.mark.slow
def test_a_tighter_budget_holds_less():
    held_bytes = 16 * 256 * 64 * 4  # what the steps in flight need
    peaks = [peak_bytes(600, loop_pass(budget)) for budget in (None, 2 * 2**20, TIGHT)]
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[1] < 2 * 2**20 + held_bytes


def test_a_loop_that_fits_or_is_short_stays_as_it_is():
    w = weight(WIDTH)
    for steps, budget_bytes in [(STEPS, 2**30), (2, None)]:
        step = gradient_step(functools.partial(repeat, cell(w), steps=steps), [w])
        passed = Passed(step, loop_pass(budget_bytes))
        passed(X)
        assert passed.results == [0]


@functools.cache
def fewest_skipped(leaves, slots):
    if leaves == 1:
        return 0
    if slots == 0:
        return math.inf
    return min(
        split + fewest_skipped(leaves - split, slots - 1) + fewest_skipped(split, slots)
        for split in range(1, leaves)
    )


@pytest.mark.parametrize("slots", [2, 3, 5])
def test_the_binomial_schedule_repeats_the_fewest_steps(slots):
    spacing = BinomialSpacing(loop_spacing.Layout(1, slots, is_binomial=True), None)
    for leaves in range(2, 40):
        split = int(spacing.gap(tf.constant(leaves), tf.constant(0)))
        cost = split + fewest_skipped(leaves - split, slots - 1) + fewest_skipped(split, slots)
        assert cost == fewest_skipped(leaves, slots)
        assert cost == loop_spacing.Layout(1, slots).skipped_iterations(leaves)


@pytest.mark.parametrize(("persistent", "advice"), [(False, "Allow more time"), (True, "Unroll")])
def test_more_time_is_advised_only_where_it_would_shrink_the_loop(persistent, advice):
    w = weight(WIDTH, WIDTH)

    @memsaver.function(max_overhead=0.01, split=False, autograph=False)
    def step(x):
        with tf.GradientTape(persistent=persistent) as tape:
            loss = tf.reduce_sum(repeat(cell(w), x))
        return tape.gradient(loss, w)

    with pytest.warns(memsaver.NothingSavedWarning, match=advice):
        step.get_concrete_function(normal(4096, WIDTH))
