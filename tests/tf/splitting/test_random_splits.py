"""Seeded random programs, split by force along any axis, give the plain results and state.

Left to the planner at a real size, they take no more memory than plain.

python -m tests.tf.splitting.test_random_splits FIRST_SEED COUNT
"""

import gc
import itertools
import math
import random
import subprocess
import sys
import warnings

import pytest
import tensorflow as tf

import memsaver
from memsaver import planning
from memsaver.planning import planner, transforming
from memsaver.search import anneal
from tests import conftest  # noqa: F401 (sets TensorFlow's environment when this runs as a script)
from tests.helpers.axis_splits import random_split
from tests.helpers.splits import assert_same, signature

WIDTH = 4
UNLIMITED = 1000  # programs. Later ones have one loop if they can, as each takes long to build
MOST_RUNS = 10  # in which a plan may show that it needs no more than plain
SMALL_BYTES = 2**16  # counters, shapes and other small tensors
WEIGHT = tf.Variable(tf.random.stateless_normal((WIDTH, WIDTH), (1, 2), dtype=tf.float64) / 2)
MEAN = tf.Variable(tf.zeros(WIDTH, tf.float64), trainable=False)
SEED = tf.Variable([0, 0], trainable=False)
GENERATOR = tf.random.Generator.from_seed(0)


def dropout(a, b):
    seed = tf.convert_to_tensor(SEED)
    SEED.assign_add([0, 1])
    return tf.where(tf.random.stateless_uniform(tf.shape(a), seed, dtype=a.dtype) < 0.7, a, 0)


def attention(a, b):
    scores = tf.einsum("btd,bsd->bts", a, b)
    causal = tf.linalg.band_part(tf.ones_like(scores), -1, 0)
    return tf.nn.softmax(scores + 30 * causal) @ b


def batch_norm(a, b):
    mean = tf.reduce_mean(a, [0, 1])
    centered = a - mean + MEAN
    MEAN.assign(0.5 * (MEAN + tf.stop_gradient(mean)))
    return centered


def all_pairs(a, b):
    scores = tf.matmul(tf.reshape(a, [-1, WIDTH]), tf.reshape(b, [-1, WIDTH]), transpose_b=True)
    both = tf.nn.log_softmax(scores) + tf.nn.softmax(tf.transpose(scores))
    return tf.reshape(both[:, :WIDTH], tf.shape(a)) / 4


def cross_entropy(a, b):
    return b * tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(b, -1), a)[..., None]


def swap_halves(a, b):
    left, right = tf.split(a, 2, axis=-1)
    return tf.concat([right, left * b[..., :2]], axis=-1)


STEPS = [
    lambda a, b: tf.sin(a),
    lambda a, b: tf.tanh(a) * b,
    lambda a, b: tf.nn.silu(a),
    lambda a, b: tf.tanh(a @ WEIGHT),
    lambda a, b: a - tf.reduce_max(b, 1, keepdims=True),
    lambda a, b: a + tf.reduce_mean(b, 0),
    lambda a, b: tf.reshape(tf.cos(tf.reshape(a, [-1, 2])), tf.shape(b)),
    lambda a, b: tf.transpose(tf.sin(tf.transpose(a, [2, 0, 1])), [1, 2, 0]),
    lambda a, b: a * tf.gather(WEIGHT, tf.argmin(b, -1)),
    lambda a, b: tf.cumsum(a, 1) / tf.cumsum(tf.ones_like(a), 1),
    lambda a, b: tf.roll(a, 1, 1) + b,  # has no rule
    lambda a, b: a * GENERATOR.uniform(tf.shape(a), dtype=a.dtype),
    dropout,
    attention,
    batch_norm,
    all_pairs,
    cross_entropy,
    swap_halves,
]


def random_step(draw):
    steps = [(draw.choice(STEPS), draw.randrange(i + 1)) for i in range(draw.randint(1, 3))]
    takes_gradient = draw.random() < 0.8

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            values = [x]
            for function, other in steps:
                values.append(function(values[-1], values[other]))
            loss = tf.reduce_mean(tf.sin(values[-1]))
        if not takes_gradient:
            return loss, values[-1]
        return loss, tape.gradient(loss, [x, WEIGHT], unconnected_gradients="zero")

    step.functions = {function for function, _ in steps}
    return step


def outcome(step, x):
    MEAN.assign(tf.ones_like(MEAN))
    SEED.assign([0, 0])
    GENERATOR.reset_from_seed(0)
    return step(x), [tf.convert_to_tensor(variable) for variable in (MEAN, SEED, GENERATOR.state)]


def is_split_and_exact(seed):
    """Whether the program had anything to split. A size is unknown in some of them."""
    draw, is_limited = random.Random(seed), seed >= UNLIMITED
    step = random_step(draw)
    unknown = draw.choice([*[()] * (12 if is_limited else 3), (0,), (1,), (0, 1)])
    shape = [draw.choice([2, 3, 4]), draw.choice([4, 5, 6]), WIDTH]
    other = [draw.choice([1, 5, 7]) + 3 * a if a in unknown else n for a, n in enumerate(shape)]
    batches = [tf.random.stateless_normal(s, (seed, 0), dtype=tf.float64) for s in (shape, other)]
    planned = memsaver.function(
        step, autograph=False, input_signature=signature(batches[:1], unknown)
    )

    def choose_split(graph, splittable, *goal):
        regions = draw.choice([1, 1, 1, 2, 4])
        splits = filter(None, (random_split(splittable, draw, regions) for _ in range(9)))
        if is_limited:
            return min(splits, key=lambda split: len(split.chunkings), default=None)
        return next(splits, None)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", memsaver.NothingSavedWarning)
        patch.setattr(planner, "may_gain", lambda graph: True)
        patch.setattr(transforming, "choose_split", choose_split)
        patch.setattr(anneal, "_ROUNDS", 4)  # a search cut short leaves wilder schedules
        patch.setattr(anneal, "_FEWEST_MOVES", 1000)
        patch.setattr(anneal, "_MOVES_PER_NODE", 10)
        for x in batches[: 1 + bool(unknown)]:
            assert_same(outcome(planned, x), outcome(step, x), 1e-9, f"seed {seed}")
    return any(planning.splits_of(memsaver.plan_of(planned)))


def peaks(step, x):
    """Of single runs, one after another for as long as they are asked for.

    They include the constants that TensorFlow folds in the first call and then keeps, which a plan
    makes anew in each step.
    """
    gc.collect()
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step(x)
    folded_bytes = max(tf.config.experimental.get_memory_info("CPU:0")["current"] - before, 0)
    while True:
        yield memsaver.measure(step, x, runs=1).peak_bytes + folded_bytes


def is_split_and_no_larger(seed, xla):
    """Whether the planner chose to split. Its largest tensors have 4 MiB or more."""
    draw = random.Random(seed)
    step = random_step(draw)
    rows = 2 if all_pairs in step.functions else 4 if attention in step.functions else 256
    x = tf.random.stateless_normal((rows, 512, WIDTH), (seed, 0), dtype=tf.float64)
    unknown = draw.choice([(), (), (0,), (0, 1)])
    options = {"autograph": False, "jit_compile": xla, "input_signature": signature([x], unknown)}
    planned = memsaver.function(step, checkpoints=draw.choice(["auto", "memory"]), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", memsaver.NothingSavedWarning)
        planned_peaks = peaks(planned, x)
        next(planned_peaks)
    # The executor's order changes with the machine's load, and with it each peak. So a plan fails
    # only if its best run takes more than the worst plain one. XLA's figures do not vary.
    lowest, highest = math.inf, 0
    runs = zip(planned_peaks, peaks(tf.function(step, **options), x), strict=False)
    for planned_bytes, plain_bytes in itertools.islice(runs, 1 if xla else MOST_RUNS):
        lowest, highest = min(lowest, planned_bytes), max(highest, plain_bytes)
        if lowest <= highest + SMALL_BYTES:
            break
    assert lowest <= highest + SMALL_BYTES, f"seed {seed}: {lowest} bytes, and plain {highest}"
    return any(planning.splits_of(memsaver.plan_of(planned)))


def test_a_few_programs_take_no_more_memory_than_plain():
    assert sum(is_split_and_no_larger(seed, xla=False) for seed in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("first", range(0, 100, 20))
def test_many_programs_take_no_more_memory_than_plain(first, xla):
    assert sum(is_split_and_no_larger(seed, xla) for seed in range(first, first + 20))


def test_a_few_programs_equal_plain():
    assert sum(map(is_split_and_exact, range(12))) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 10_000, 500))
def test_ten_thousand_programs_equal_plain(first):
    """In a process of their own, as thousands of traces leave gigabytes behind in one."""
    command = [sys.executable, "-m", __name__, str(first), "500"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[0]) >= 450


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(is_split_and_exact, range(first, first + count))), "were split, and all equal")
