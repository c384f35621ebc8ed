"""Every split rule, in every dtype that its op runs in on a CPU, against the same op whole."""

import random
import re

import numpy as np
import pytest
import tensorflow as tf

from memsaver.machine.labels import Combine
from memsaver.search.chunk_loop import Loop
from memsaver.search.split import Chunking, Split
from memsaver.search.split_loops import Layout
from memsaver.tf.splitting.signatures import SIGNATURES
from tests.helpers.axis_splits import axis_splits_of, extent_of
from tests.helpers.splits import assert_same, forced
from tests.tf.splitting.rule_cases import CASES

NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)
DTYPES = [tf.as_dtype(name) for name in NAMES.split()]
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "complex64": 1e-5}
# What TensorFlow raises for a dtype that an op's definition or its kernels leave out.
REFUSALS = (
    "allowed values|Could not find device|is not supported|not match expected|Unsupported"
    "|was expected to be a|Cannot convert 1 to"
)


class Operands:
    """Draws a case's operands. Integers fill their range, so that sums and products overflow."""

    def __init__(self, dtype, seed, *, given=None):
        self.dtype, self.drawn, self._given = dtype, [], given
        self._random = np.random.default_rng(seed)
        self._index_dtype = (tf.int32, tf.int64)[seed % 2]
        self._is_finite = seed % 4 < 2

    def __call__(self, *shape):
        dtype, normal = self.dtype, self._random.normal
        if dtype.is_bool:
            return self._tensor(self._random.random(shape) < self._random.choice([0.1, 0.9]), dtype)
        if dtype.is_integer:
            bounds = dtype.min, dtype.max, shape, dtype.as_numpy_dtype
            return self._tensor(self._random.integers(*bounds, endpoint=True), dtype)
        values = np.array(normal(size=shape) + (1j * normal(size=shape) if dtype.is_complex else 0))
        if values.size > 8 and dtype.is_floating and not self._is_finite:
            values.flat[self._random.choice(values.size, 3)] = np.nan, np.inf, -np.inf
        return self._tensor(values, dtype)

    def positive(self, *shape):
        return self._tensor(self._random.integers(1, 6, shape), self.dtype)

    def indices(self, shape, count):
        return self._tensor(self._random.integers(0, count, shape), self._index_dtype)

    def ints(self, values):
        return tf.constant(values, self._index_dtype)

    def _tensor(self, values, dtype):
        if self._given:
            return next(self._given)
        self.drawn.append(tf.constant(np.asarray(values).astype(dtype.as_numpy_dtype), dtype))
        return self.drawn[-1]


def plain_runs(name, seed):
    """The operands and the result for each dtype that the op runs in."""
    found = {}
    for dtype in DTYPES:
        if name == "OnesLike" and dtype in (tf.uint32, tf.uint64):
            continue  # Grappler folds these to zeros, in a plain `tf.function` too
        operands = Operands(dtype, seed)
        try:
            found[dtype] = operands.drawn, CASES[name](operands)
        except (TypeError, tf.errors.OpError) as error:
            if not re.search(REFUSALS, str(error)):
                raise
    return found


def in_loops(name, turn, counts):
    """Cuts each op of this type in the `turn`th of its ways, those that combine first."""

    def choose(splittable, extracted):
        by_extent = {}
        for index in (i for i in splittable.rules if extracted.ops[i].type == name):
            axis_splits = axis_splits_of(splittable, index)
            axis_splits.sort(key=lambda axis_split: not isinstance(axis_split.outputs[0], Combine))
            counts.append(len(axis_splits))
            axis_split = axis_splits[turn % len(axis_splits)]
            by_extent.setdefault((extent_of(axis_split), bool(axis_split.windows)), {})[index] = (
                axis_split
            )
        loops = [
            Loop(
                splittable,
                extent,
                axis_splits,
                tuple(
                    v
                    for i in axis_splits
                    for v in splittable.graph.nodes[i].outputs
                    if splittable.readers[v]
                ),
                (),
            )
            for (extent, _), axis_splits in by_extent.items()
        ]
        splittable.layouts[0, (), ()] = Layout(
            loops, frozenset(i for loop in loops for i in loop.axis_splits)
        )
        return Split(0, (), tuple(Chunking(1 + (loop.extent > 2)) for loop in loops))

    return choose


def check(name, seeds, turns=None):
    """One trace holds all dtypes. It is then called on the operands of each seed."""
    runs = [plain_runs(name, seed) for seed in seeds]
    assert runs[0], "the case runs in no dtype"

    def step(*arguments):
        given = iter(arguments)
        return [CASES[name](Operands(dtype, seeds[0], given=given)) for dtype in runs[0]]

    batches = [[tensor for operands, _ in run.values() for tensor in operands] for run in runs]
    turn, counts = 0, []
    while turn < (turns or max(counts, default=1)):
        split = forced(step, in_loops(name, turn, counts), batches[0])
        for run, batch in zip(runs, batches, strict=True):
            for got, (dtype, (_, want)) in zip(split(*batch), run.items(), strict=True):
                tolerance = TOLERANCES.get(dtype.name, 1e-12)
                assert_same(got, want, tolerance, f"{name} of {dtype.name}, way {turn}")
        turn += 1
    assert len(counts) >= turn * len(runs[0]), "each dtype was cut"


def test_every_rule_has_a_case():
    assert set(CASES) == set(SIGNATURES)


@pytest.mark.parametrize(
    "name", ["Max", "Mean", "Transpose", *random.Random(0).sample(sorted(CASES), 3)]
)
def test_a_few_rules_hold_in_every_dtype(name):
    check(name, seeds=(0, 2), turns=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SIGNATURES))
def test_every_rule_holds_in_every_dtype_and_every_way(name):
    first = sorted(SIGNATURES).index(name) % 2  # int32 or int64 for indices
    # A convolution's kernels differ in whether they multiply an infinity by the padding's zeros.
    seeds = [s for s in range(first, 8, 2) if s % 4 < 2 or "BackpropInput" not in name]
    check(name, seeds)
