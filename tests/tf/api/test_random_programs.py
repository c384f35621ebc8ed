"""Seeded random programs give the plain results through every entry point, in no more memory.

A long run gives each program one entry point, in turn:

    python -m tests.tf.api.test_random_programs FIRST_SEED COUNT
"""

import random
import sys
import warnings

import pytest
import tensorflow as tf

import memsaver
from memsaver.search import anneal
from tests import conftest  # noqa: F401 (sets TensorFlow's environment when this runs as a script)
from tests.helpers.peaks import assert_no_higher_peak
from tests.helpers.steps import assert_close

X = tf.random.stateless_normal((64, 8), (3, 4), dtype=tf.float64)
LARGE_X = tf.tile(X, [64, 1])  # so that a tensor stands out from shapes, seeds and weights
SLACK_BYTES = LARGE_X.numpy().nbytes // 2
WEIGHT = tf.Variable(X[:8] / 3)
SCALE = tf.Variable(1.0, dtype=tf.float64, trainable=False)
SEED = tf.Variable([0, 0], trainable=False)
GENERATOR = tf.random.Generator.from_seed(0)
PLAIN_FAULTS = (tf.errors.InvalidArgumentError, AssertionError)  # on some nested conditionals
ENTRIES = ["gradients", "function", "block in a graph", "eager block"]


def stateless_draw(a, b):
    seed = tf.convert_to_tensor(SEED)
    SEED.assign_add([0, 1])
    return a * tf.random.stateless_uniform(a.shape, seed, dtype=a.dtype)


def write_after_read(a, b):
    scaled = a * SCALE
    SCALE.assign(0.5 * SCALE + tf.stop_gradient(tf.reduce_mean(tf.cos(b))))
    return scaled


def swap_halves(a, b):
    left, right = tf.split(a, 2, axis=1)
    return tf.concat([right, left * b[:, :4]], axis=1)


SIMPLE = [
    lambda a, b: tf.sin(a),
    lambda a, b: tf.tanh(a) * b,
    lambda a, b: tf.tanh(a @ WEIGHT),
    lambda a, b: a - tf.reduce_mean(b, axis=0),
    lambda a, b: tf.reshape(tf.cos(tf.reshape(a, [-1])), a.shape),
    lambda a, b: tf.math.top_k(a, 8).values + b,
    lambda a, b: a * GENERATOR.uniform(a.shape, dtype=a.dtype),
    stateless_draw,
    write_after_read,
    swap_halves,
]


def random_program(draw, length, depth=0):
    """A function of (block marker, two tensors) to a tensor."""
    steps = []
    for index in range(length):
        picks = index + 1, draw.randrange(index + 2)
        kind = (
            draw.choice(["cond", "loop", "call", "block"])
            if draw.random() < 0.15 / (1 + depth)
            else ""
        )
        inner = [random_program(draw, draw.randint(1, 3), depth + 1) for _ in range(2 * bool(kind))]
        steps.append((kind, inner or draw.choice(SIMPLE), picks, draw.randint(0, 9)))

    def run(block, *values):
        values = list(values)
        for kind, what, picks, trips in steps:
            a, b = (values[pick] for pick in picks)
            values.append(compound(kind, what, trips, block, a, b) if kind else what(a, b))
        return values[-1] + values[0]

    return run


def compound(kind, bodies, trips, block, a, b):
    first, second = bodies
    if kind == "cond":
        return tf.cond(a[0, 0] > b[1, 1], lambda: first(block, a, b), lambda: second(block, b, a))
    if kind == "loop":
        step = lambda i, h: (i + 1, tf.sin(first(block, h, b)))  # noqa: E731
        return tf.while_loop(lambda i, _: i < trips, step, (0, a))[1]
    if kind == "call":
        return tf.function(lambda a, b: first(block, a, b), autograph=False)(a, b)
    return block(lambda a, b: first(block, a, b))(a, b)


def make_step(program, entry, mode):
    """A step that gives the loss and its gradients. `mode` is `None` for plain."""
    block = memsaver.checkpointed if mode and "block" in entry else lambda f: f

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(block(lambda h: program(block, h, tf.tanh(h @ WEIGHT)))(x)))
        if entry == "gradients" and not mode:
            return loss, tf.gradients(loss, [x, WEIGHT], unconnected_gradients="zero")
        if entry == "gradients":
            return loss, memsaver.gradients(
                loss, [x, WEIGHT], checkpoints=mode, unconnected_gradients="zero"
            )
        return loss, tape.gradient(loss, [x, WEIGHT], unconnected_gradients="zero")

    if entry == "function" and mode:
        step = memsaver.function(step, checkpoints=mode, autograph=False)
    elif entry != "eager block":
        step = tf.function(step, autograph=False)

    def from_the_same_state(x):
        SCALE.assign(1.0)
        SEED.assign([0, 0])
        GENERATOR.reset_from_seed(0)
        return step(x)

    return from_the_same_state


def outcome(program, entry, mode):
    """The loss, the gradients and the state after one step."""
    results = make_step(program, entry, mode)(X)
    return results, [variable.numpy() for variable in (SCALE, SEED, GENERATOR.state)]


def program_and_mode(seed):
    draw = random.Random(seed)
    return random_program(draw, draw.randint(3, 9)), draw.choice(["auto", "memory", "speed"])


def check_peak(seed, entry):
    program, mode = program_and_mode(seed)
    plain = make_step(program, entry, None)
    try:
        plain(LARGE_X)
    except PLAIN_FAULTS:
        pytest.skip(f"seed {seed} does not run in plain TensorFlow")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", memsaver.NothingSavedWarning)
        step = make_step(program, entry, mode)
        # An eager block is replayed as the user marked it, beside the output of its first run.
        slack_bytes = (3 if entry == "eager block" else 1) * SLACK_BYTES
        assert_no_higher_peak(step, plain, LARGE_X, slack_bytes=slack_bytes)


def check(seed, entries):
    program, mode = program_and_mode(seed)
    try:
        plain = outcome(program, "eager block", None)
    except PLAIN_FAULTS:
        pytest.skip(f"seed {seed} does not run in plain TensorFlow")
    untested = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", memsaver.NothingSavedWarning)
        for entry in entries:
            try:
                found = outcome(program, entry, mode)
            except PLAIN_FAULTS as error:
                with pytest.raises(type(error)):
                    outcome(program, "block in a graph", None)
                untested.append(entry)
            else:
                assert_close(found, plain, 1e-9)
    if untested:
        pytest.skip(f"seed {seed} does not run in a plain tf.function, so not as {untested}")


def cut_the_search_short(monkeypatch):
    """That leaves wilder schedules."""
    monkeypatch.setattr(anneal, "_ROUNDS", 8)
    monkeypatch.setattr(anneal, "_FEWEST_MOVES", 2000)


@pytest.mark.parametrize("seed", range(15))
def test_every_entry_point_equals_plain(seed, monkeypatch):
    cut_the_search_short(monkeypatch)
    check(seed, ENTRIES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_no_entry_point_takes_more_memory_than_plain(seed):
    check_peak(seed, ENTRIES[seed % len(ENTRIES)])


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            check_peak(seed, ENTRIES[seed % len(ENTRIES)])
            with pytest.MonkeyPatch.context() as patch:
                cut_the_search_short(patch)
                check(seed, [ENTRIES[seed % len(ENTRIES)]])
        except pytest.skip.Exception as why:
            print(why, flush=True)
        except (Exception, pytest.fail.Exception) as error:
            print(f"seed {seed} failed: {error!r:.300}", flush=True)
        if seed % 100 == 99:
            print(f"checked up to seed {seed}", flush=True)
