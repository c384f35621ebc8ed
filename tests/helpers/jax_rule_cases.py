"""Calls of each JAX primitive that has a split rule, with varied parameters.

A case is a function and its operands. A shape stands for an operand of the dtype under test, and
an array is passed as it is.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters.ad import add_jaxvals_p
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from memsaver.jax import primitives

FLAT, CUBE, IMAGES = (5, 3), (5, 6, 3), (5, 4, 4, 6)
MODES = ("clip", "fill")
POINTS = lax.GatherDimensionNumbers((), (0, 1), (0, 1))
_draws = np.random.default_rng(0)


def indices(*shape, low=-2, high=8, dtype="int32"):
    """By default some are out of range, on either side."""
    return _draws.integers(low, high, shape).astype(dtype)


def call(fn, *operands, **params):
    return functools.partial(fn, **params), operands


def _lax(kind):
    """The primitive's function, which a later JAX may be the first to have."""
    name = f"bitwise_{kind}" if kind in ("and", "or", "xor", "not") else kind.replace("-", "_")
    return lambda *args, **params: getattr(lax, name)(*args, **params)


def _binary(fn):
    """Both operands whole, each one broadcast, and one a scalar."""
    return [call(fn, FLAT, FLAT), call(fn, (5, 1), (1, 3)), call(fn, (), FLAT)]


_NEW_UNARY = "acospi asinpi atanpi cospi exp2m1 log2 log2p1 one_minus_square sinpi tanpi"
_UNARY = f"""{_NEW_UNARY} abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil clz
    conj cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor imag is_finite lgamma log log1p
    logistic neg not population_count real round rsqrt sign sin sinh sqrt square tan tanh"""
_BINARY = """add and atan2 atan2pi complex div eq ge gt le lt max min mul ne nextafter or pow rem
    shift_left shift_right_arithmetic shift_right_logical sub xor"""

ADDED_SINCE_0_10 = {*_NEW_UNARY.split(), "atan2pi", "fma", "fmuladd", "polynomial"}


def _on_one_device(x):
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P()))


def _reductions(kind):
    fn = _sum if kind == "reduce_sum" else _lax(kind)
    return [call(fn, CUBE, axes=axes) for axes in [(1,), (0, 2)]]


def _sum(x, axes):
    """XLA rounds to float8 after each addition, so there only a sum of signs has one answer."""
    return lax.reduce_sum(lax.sign(x) if x.dtype.name.startswith("float8") else x, axes)


def _cancelling(contract, x):
    """A chunk's part of this sum is too large for a narrow float, and the whole sum is not."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    large = min(float(jnp.finfo(x.dtype).max), 2.0**15) if is_narrow else 2
    terms = np.array([large, large, -large, -large, 1]).astype(x.dtype)
    return contract(terms, np.ones(5, x.dtype))


def _convolve_channels(x, y):
    return lax.conv(x.reshape(1, -1, 1), y.reshape(1, -1, 1), (1,), "VALID")


def _product(left, right, summed, batch=((), ()), **params):
    return call(lax.dot_general, left, right, dimension_numbers=(summed, batch), **params)


def _convolution(images, kernel, layout=("NHWC", "HWIO", "NHWC"), **params):
    params = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": layout} | params
    return call(lax.conv_general_dilated, images, kernel, **params)


def _finite(case):
    """XLA masks the other groups of a batch by multiplying, which spreads a NaN as it likes."""
    fn, operands = case
    return call(
        lambda *xs: fn(*(jnp.where(jnp.isfinite(x), x, x.dtype.type(0)) for x in xs)), *operands
    )


_WINDOWS = [
    {"window_dimensions": (1, 2, 1), "window_strides": (1, 2, 1), "padding": ((0, 0),) * 3},
    {"window_dimensions": (1, 1, 1), "window_strides": (2, 1, 1), "padding": ((0, 0),) * 3},
    {
        "window_dimensions": (1, 1, 1),
        "window_strides": (1, 1, 1),
        "padding": ((0, 0), (1, -1), (0, 0)),
    },
]
_UNDILATED = {"base_dilation": (1, 1, 1), "window_dilation": (1, 1, 1)}


def _windows(primitive, *operands, **params):
    dilated = _WINDOWS[0] | {"base_dilation": (1, 1, 2), "window_dilation": (1, 2, 1)}
    variants = [*(window | _UNDILATED for window in _WINDOWS), dilated]
    return [call(primitive.bind, *operands, **window, **params) for window in variants]


def _gathers(mode):
    rows = lax.GatherDimensionNumbers((2,), (0,), (0,))
    windows = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    batched = lax.GatherDimensionNumbers((1,), (1,), (1,), (0,), (1,))
    return [
        call(lax.gather, operand, at, dimension_numbers=numbers, slice_sizes=sizes, mode=mode)
        for operand, at, numbers, sizes in [
            (FLAT, indices(5, 3, 1), rows, (1, 3)),
            (FLAT, indices(5, 2, low=0, dtype="uint8"), windows, (2, 2)),
            (CUBE, indices(3, 5, 1), batched, (1, 1, 2)),
            ((12, 10), indices(7, 2, high=14), POINTS, (1, 1)),
        ]
    ]


def _scatters(kind):
    """Which update wins at a repeated index is undefined, so a plain scatter repeats none."""
    at = np.array([[[-1], [2], [4]], [[0], [9], [3]], [[5], [1], [0]]] * 2, "int32")[:5]
    at = at if kind == "scatter" else indices(5, 3, 1)
    spots = np.array([[-1, 2], [3, 11], [13, 4], [7, 7], [2, 0]], "int32")
    points = lax.ScatterDimensionNumbers((), (0, 1), (0, 1))
    rows = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    first = lax.ScatterDimensionNumbers((2,), (1,), (1,), (0,), (0,))
    last = lax.ScatterDimensionNumbers((0,), (1,), (1,), (2,), (1,))
    return [
        call(_lax(kind), CUBE, at, (5, 3, 2), dimension_numbers=first, mode="drop"),
        call(
            _lax(kind), (3, 6, 5), at.swapaxes(0, 1), (2, 3, 5), dimension_numbers=last, mode="clip"
        ),
        *(
            call(_lax(kind), (12, 10), spots, (5,), dimension_numbers=points, mode=mode)
            for mode in ("drop", "clip")
        ),
        call(_lax(kind), (9, 4), spots[:, :1], (5, 4), dimension_numbers=rows, mode="drop"),
    ]


_SPECIAL = "igamma igammac igamma_grad_a polygamma zeta"
_LINEAR_ALGEBRA = {
    **{kind: getattr(lax.linalg, kind) for kind in ("cholesky", "eig", "eigh", "lu", "qr", "svd")},
    "geqrf": lambda x: jnp.linalg.qr(x, mode="raw"),
    "householder_product": lambda x: lax.linalg.householder_product(x, x[..., 0]),
    "lu_pivots_to_permutation": lambda x: lax.linalg.lu_pivots_to_permutation(
        lax.linalg.lu(x)[1], 3
    ),
    "triangular_solve": lambda x: lax.linalg.triangular_solve(x, x),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(x[:, 1], x[..., 0] + 9, x[:, 2], x),
}


def _on_matrices(fn):
    """Runs `fn` on matrices that are positive definite."""
    return lambda x: fn(jnp.nan_to_num(x, neginf=0) + 9 * jnp.eye(3, dtype=x.dtype))


def _bits(x, seed):
    return jax.random.bits(jax.random.wrap_key_data(seed), CUBE, x.dtype)


def _bits_for_each_key(x, seeds):
    return jax.vmap(functools.partial(_bits, x))(seeds)


CASES = {
    **{kind: [call(_lax(kind), FLAT)] for kind in _UNARY.split()},
    **{kind: _binary(_lax(kind)) for kind in _BINARY.split()},
    **{kind: [call(_lax(kind), FLAT, (5, 1), ())] for kind in ("fma", "fmuladd")},
    **{kind: [call(_lax(kind), FLAT, FLAT)] for kind in _SPECIAL.split()},
    "regularized_incomplete_beta": [call(lax.betainc, FLAT, FLAT, FLAT)],
    **{kind: [call(_on_matrices(fn), (5, 3, 3))] for kind, fn in _LINEAR_ALGEBRA.items()},
    "fft": [call(lax.fft, CUBE, fft_type="FFT", fft_lengths=(3,)), call(jnp.fft.rfft2, CUBE)],
    "tile": [call(lax.tile, CUBE, reps=(1, 2, 1))],
    "top_k": [call(lax.top_k, CUBE, k=2)],
    "add_any": [call(add_jaxvals_p.bind, FLAT, FLAT)],
    "bitcast_convert_type": [
        call(lax.bitcast_convert_type, FLAT, new_dtype=dtype)
        for dtype in ("uint8", "int16", "uint32")
    ],
    "clamp": [call(lax.clamp, (), FLAT, FLAT)],
    "convert_element_type": [
        call(lax.convert_element_type, FLAT, new_dtype=dtype) for dtype in ("bool", "bfloat16")
    ],
    "integer_pow": [call(lax.integer_pow, FLAT, y=power) for power in (3, -2)],
    "polynomial": [call(lambda x, *terms: lax.polynomial(x, terms), FLAT, (), (5, 1))],
    "reduce_precision": [call(lax.reduce_precision, FLAT, exponent_bits=3, mantissa_bits=1)],
    "select_n": [
        call(lax.select_n, indices(*FLAT) > 2, FLAT, FLAT),
        call(lax.select_n, np.int32(2), FLAT, FLAT, FLAT),
    ],
    "copy": [call(jnp.copy, FLAT)],
    "sharding_constraint": [call(_on_one_device, FLAT)],
    "pvary": [call(lambda x: lax.pcast(x, "data", to="varying"), FLAT)],
    "broadcast_in_dim": [
        call(lax.broadcast_in_dim, (5, 1), shape=CUBE, broadcast_dimensions=(0, 2)),
        call(lax.broadcast_in_dim, (), shape=FLAT, broadcast_dimensions=()),
    ],
    # 301 is past what an 8-bit integer or a bfloat16 counts exactly.
    "iota": [call(lambda x: lax.broadcasted_iota(x.dtype, (6, 301), 1), ())],
    "reshape": [
        call(lax.reshape, CUBE, new_sizes=shape) for shape in [(30, 3), (5, 2, 9), (5, 1, 6, 3)]
    ],
    "squeeze": [call(lax.squeeze, (5, 1, 3), dimensions=(1,))],
    "transpose": [call(lax.transpose, CUBE, permutation=(2, 0, 1))],
    "rev": [call(lax.rev, CUBE, dimensions=(0,))],
    "concatenate": [call(lambda *xs: lax.concatenate(xs, 0), CUBE, (2, 6, 3))],
    "split": [call(lax.split, CUBE, sizes=(2, 3))],
    "stack": [call(lambda *xs: jnp.stack(xs, 1), FLAT, FLAT)],
    "unstack": [call(jnp.unstack, (5, 2, 3), axis=1)],
    "slice": [
        call(lax.slice, CUBE, start_indices=(1, 0, 0), limit_indices=CUBE),
        call(lax.slice, CUBE, start_indices=(0, 0, 0), limit_indices=CUBE, strides=(1, 2, 1)),
    ],
    "pad": [
        call(lax.pad, CUBE, (), padding_config=config)
        for config in [((1, -1, 0), (0, 0, 0), (0, 0, 0)), ((0, 0, 0), (0, 2, 1), (0, 0, 0))]
    ],
    "dynamic_slice": [
        call(lax.dynamic_slice, CUBE, np.array(start, "int32"), slice_sizes=(2, 6, 3))
        for start in [(1, 4, -1), (9, 0, 0)]
    ],
    "dynamic_update_slice": [
        call(lax.dynamic_update_slice, CUBE, (2, 6, 3), np.array(start, "int32"))
        for start in [(1, 4, -1), (9, 0, 0)]
    ],
    **{kind: _reductions(kind) for kind in primitives.REDUCTIONS if kind.startswith("reduce")},
    **{
        kind: [call(_lax(kind), CUBE, axis=2, index_dtype=dtype) for dtype in ("int32", "uint8")]
        for kind in ("argmax", "argmin")
    },
    **{
        kind: [call(_lax(kind), CUBE, axis=1), call(_lax(kind), FLAT, axis=0, reverse=True)]
        for kind in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
    },
    "sort": [
        call(lax.sort, CUBE, dimension=0),
        call(lambda *xs: lax.sort(xs, num_keys=2), FLAT, FLAT, indices(*FLAT)),
    ],
    "reduce_window_max": _windows(lax.reduce_window_max_p, CUBE),
    "reduce_window_min": _windows(lax.reduce_window_min_p, CUBE),
    "reduce_window_sum": _windows(lax.reduce_window_sum_p, CUBE),
    "select_and_gather_add": _windows(
        lax.select_and_gather_add_p, CUBE, CUBE, select_prim=lax.ge_p
    ),
    "select_and_scatter_add": [
        call(lax.select_and_scatter_add_p.bind, pooled, CUBE, select_prim=prim, **window)
        for pooled, prim, window in zip(
            [(5, 3, 3), (3, 6, 3)], [lax.ge_p, lax.le_p], _WINDOWS, strict=False
        )
    ],
    "dot_general": [
        _product((5, 3, 6), (6, 5, 3), ((2,), (0,)), ((0,), (1,))),
        _product((5, 3), (3, 5), ((0, 1), (1, 0)), precision="highest"),
        _product(FLAT, (3,), ((1,), (0,)), preferred_element_type="float32"),
        _product(FLAT, (5,), ((0,), (0,)), preferred_element_type="int32"),
        _product(FLAT, (5,), ((0,), (0,)), preferred_element_type="float16"),
        _product(FLAT, (5,), ((0,), (0,)), preferred_element_type="bool"),
        _product(FLAT, indices(5, dtype="int8"), ((0,), (0,))),
        call(lambda x: lax.dot_general(x, x, (((1,), (1,)), ((), ()))), FLAT),
        call(functools.partial(_cancelling, lax.dot), ()),
    ],
    "conv_general_dilated": [
        _convolution(IMAGES, (2, 2, 6, 3), window_strides=(1, 2), rhs_dilation=(2, 1)),
        _convolution(
            (3, 4, 4, 5),
            (3, 3, 2, 2),
            ("CHWN", "OIHW", "HWNC"),
            padding=((1, -1), (0, 2)),
            lhs_dilation=(2, 1),
            preferred_element_type="float32",
        ),
        _convolution(IMAGES, (2, 2, 2, 6), feature_group_count=3),
        _finite(_convolution((6, 4, 4, 3), (2, 2, 3, 6), batch_group_count=3)),
        call(functools.partial(_cancelling, _convolve_channels), ()),
    ],
    "gather": [case for mode in MODES for case in _gathers(mode)],
    **{kind: _scatters(kind) for kind in sorted(primitives.UPDATES - {"dynamic_update_slice"})},
    "random_bits": [
        call(_bits, (), np.array([3, 7], "uint32")),
        call(_bits_for_each_key, (), indices(3, 2, low=0, high=99, dtype="uint32")),
    ],
}
