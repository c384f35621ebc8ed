"""Every split rule, along every axis that it offers and in every dtype, against the whole op."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from memsaver.jax import primitives
from memsaver.jax.bodies import bodies_of
from memsaver.jax.extract import CompileContext, extract
from memsaver.jax.program import flatten
from memsaver.jax.rules import SIGNATURES
from tests.helpers.jax_chunks import split_programs
from tests.helpers.jax_rule_cases import ADDED_SINCE_0_10, CASES

WIDE = ["int64", "uint64", "float64", "complex128"]
DTYPES = [
    *("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "complex64"),
    *("weak int32", "weak float32", "key", *WIDE),
]
PRODUCTS = ("dot_general", "conv_general_dilated")
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def operand(shape, dtype, draws):
    """Integers use all their bits. Floats are quarters, whose sums are exact in float32, and a
    large operand has a NaN and an infinity."""
    if dtype == "key":
        return jax.random.wrap_key_data(operand((*shape, 2), "uint32", draws))
    if dtype.startswith("weak "):
        strong = operand(shape, dtype.removeprefix("weak "), draws)
        return lax.convert_element_type_p.bind(
            strong, new_dtype=strong.dtype, weak_type=True, sharding=None
        )
    if dtype == "bool":
        return jax.device_put(draws.random(shape) < draws.choice([0.15, 0.85]))
    if jnp.issubdtype(dtype, jnp.integer):
        bits = draws.integers(0, 2**64, shape, "uint64")
        is_small = draws.random(shape) < 0.5  # as shifts and powers need
        return jax.device_put(np.where(is_small, bits % 7, bits).astype(dtype))
    values = np.array(draws.integers(-6, 7, shape) / 4)
    if dtype.startswith("complex"):
        values = np.array(values + 1j * draws.integers(-6, 7, shape) / 4)
    elif values.size > 12:
        values.flat[draws.choice(values.size, 2, replace=False)] = np.nan, -np.inf
    return jax.device_put(values.astype(jnp.dtype(dtype)))


def assert_same(found, expected, where):
    types = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in (found, expected)]
    assert types[0] == types[1], where
    if jax.dtypes.issubdtype(found.dtype, jax.dtypes.prng_key):
        found, expected = jax.random.key_data(found), jax.random.key_data(expected)
    if not jnp.issubdtype(found.dtype, jnp.inexact):
        np.testing.assert_array_equal(found, expected, err_msg=where)
        return
    # XLA may round a function differently in vector code, or once it is fused.
    tolerance = float(jnp.finfo(found.dtype).eps) * (8 if found.dtype.itemsize > 1 else 1)
    found, expected = (np.asarray(x).astype("complex128") for x in (found, expected))
    # A sum of large integers, as floats, depends on its order.
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute = tolerance * largest if largest > 2**24 and where.startswith(PRODUCTS) else 0
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=absolute, err_msg=where)


def read_by_another_op(fn, *args):
    """An op that XLA fuses is no node of its own, and is cut through this reader."""
    return [lax.rev_p.bind(x, dimensions=()) for x in jax.tree.leaves(fn(*args))]


def placed(kind):
    """`pvary` exists only inside `shard_map`, whose body is then what is split."""
    if kind != "pvary":
        return lambda fn: fn
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    return jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("data"))


def extracted_from(kind, fn, args):
    program = flatten(jax.make_jaxpr(placed(kind)(fn))(*args))
    return extract(bodies_of(program.ops[0])[0] if kind == "pvary" else program, CompileContext())


def results_of(kind, fn, args):
    """The whole op's results, and those of each way to split it. None if JAX refuses the dtype."""
    try:
        expected = jax.jit(placed(kind)(fn), compiler_options=QUICK_COMPILE)(*args)
    except Exception:  # of many types, from tracing, lowering or XLA
        return None
    programs = list(split_programs(extracted_from(kind, fn, args), kind))
    fused = extracted_from(kind, functools.partial(read_by_another_op, fn), args)
    if any(op.kind == kind and fused.fusion.is_fused(op) for op in fused.program.ops):
        programs += split_programs(fused, kind)
    run_all = placed(kind)(lambda *xs: [program(*xs) for _, program in programs])
    found = jax.jit(run_all, compiler_options=QUICK_COMPILE)(*args)
    return jax.tree.leaves(expected), list(
        zip((axis_split for axis_split, _ in programs), found, strict=True)
    )


def check(kind, case, dtype):
    """Returns how many ways to split were compared."""
    fn, operands = CASES[kind][case]
    draws = np.random.default_rng([case, DTYPES.index(dtype)])
    with jax.enable_x64(dtype in WIDE):
        args = [operand(x, dtype, draws) if isinstance(x, tuple) else x for x in operands]
        expected, splits = results_of(kind, fn, args) or ([], [])
        for axis_split, found in splits:
            for pair in zip(found, expected, strict=True):
                assert_same(*pair, f"{kind}, case {case}, in {dtype}, {axis_split}")
    return len(splits)


def is_in_this_jax(kind):
    return kind not in ADDED_SINCE_0_10 or jax.__version_info__ >= (0, 12, 1)


def test_every_rule_has_a_case():
    """cuDNN's kernels cannot run on a CPU, and test_cudnn.py checks their rules."""
    assert set(CASES) == set(SIGNATURES)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(filter(is_in_this_jax, CASES)))
def test_a_split_op_equals_the_whole_op_in_every_dtype(kind):
    for case in range(len(CASES[kind])):
        assert sum(check(kind, case, dtype) for dtype in DTYPES), f"case {case} is never split"
    jax.clear_caches()  # thousands of executables would use up the process's memory maps


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_split_op_equals_the_whole_op_in_a_drawn_dtype(seed):
    draw = random.Random(seed)
    kind = draw.choice(sorted(CASES.keys() - primitives.ELEMENTWISE))
    case = draw.randrange(len(CASES[kind]))
    assert any(check(kind, case, dtype) for dtype in draw.sample(DTYPES, len(DTYPES)))


@pytest.mark.parametrize(
    ("kind", "case", "dtype"),
    [
        ("reduce_or", 0, "int32"),  # a maximum is no bitwise or
        ("reduce_and", 1, "uint8"),
        ("reduce_sum", 1, "weak float32"),  # as parts and as terms
        ("reduce_max", 1, "weak int32"),
        ("dot_general", -1, "float16"),  # a term overflows
        ("conv_general_dilated", -1, "float8_e4m3fn"),
        ("dot_general", 3, "float16"),  # an integer result would cut each term off
        ("conv_general_dilated", 0, "uint8"),  # a sum saturates
        ("random_bits", 1, "uint32"),  # a key for each example
        ("random_bits", 0, "uint64"),  # dropout draws these under `jax_enable_x64`
    ],
)
def test_a_split_op_equals_the_whole_op_where_the_dtype_matters(kind, case, dtype):
    is_left_whole = (kind, case) == ("dot_general", 3)
    assert bool(check(kind, case % len(CASES[kind]), dtype)) != is_left_whole
