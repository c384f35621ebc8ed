"""Classes of JAX's primitives, by name.

JAX requires a primitive to be pure unless it declares an effect, and `jax.checkpoint` relies on
that. So any primitive without effects may be recomputed, but for the few that are listed here.
"""

import re
from collections.abc import Mapping
from typing import Any

from memsaver.core.graph import Reason
from memsaver.machine.races import Race


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CALLS = _names(
    "jit closed_call call eval_jaxpr custom_jvp_call custom_vjp_call remat2 memsaver_planned_call"
)
# `flatten` drops these. They matter only to a derivative, which is taken of the original jaxpr.
IDENTITIES = _names("name stop_gradient")
RESHAPES = _names("reshape squeeze")
# These cost nothing once compiled. They are not dropped: outside `jit`, a copy is what lets the
# user donate one of two equal arrays.
PLACEMENTS = _names("copy sharding_constraint pvary")

# Elementwise ops. XLA repeats the cheap ones in each reader (`InstructionFusion::IsExpensive`).
CHEAP = _names(
    "abs add add_any and bitcast_convert_type ceil clamp clz complex conj convert_element_type eq "
    "floor fma fmuladd ge gt imag integer_pow is_finite le lt max min mul ne neg nextafter not "
    "one_minus_square or population_count real reduce_precision round select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign square sub xor"
)
SQUASHING = _names("div logistic polynomial rem rsqrt sqrt tanh")
TRANSCENDENTAL = _names(
    "acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e "
    "cbrt cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2 "
    "log2p1 pow sin sinh sinpi tan tanpi igamma igammac igamma_grad_a polygamma zeta "
    "regularized_incomplete_beta"
)
ELEMENTWISE = CHEAP | SQUASHING | TRANSCENDENTAL

SPREADS = _names("broadcast_in_dim iota")
MOVES = _names("concatenate dynamic_slice pad rev slice split stack tile transpose unstack")
REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add")
UPDATES = _names(
    "dynamic_update_slice scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"
)
DRAWS = _names("random_bits threefry2x32")

# Linear algebra on a batch of matrices, each with the rank of one matrix of its first operand.
LINEAR_ALGEBRA = {
    **dict.fromkeys(_names("cholesky eig eigh geqrf householder_product lu qr svd"), 2),
    "triangular_solve": 2,
    "lu_pivots_to_permutation": 1,
    "tridiagonal_solve": 1,
}
BLOCKING = frozenset({*LINEAR_ALGEBRA, "fft"})  # see `blocking.py`
GATHERS_FROM_DEVICES = _names("all_gather all_gather_invariant")
CUDNN_ATTENTION = _names("dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper")
CUDNN_LSTM = _names("rnn_fwd rnn_bwd")
CUDNN = _names("dot_product_attention_fp8_fwd_wrapper dot_product_attention_fp8_bwd_wrapper").union(
    CUDNN_ATTENTION, CUDNN_LSTM
)

# Ops in which an accelerator's threads race, and what the race decides. They race in a scatter
# where two indices are equal, and in cuDNN's attention where they add up the query's gradient.
RACES = {
    "scatter": Race.VALUE,
    **dict.fromkeys(_names("scatter-add scatter-mul scatter-sub"), Race.ROUNDING),
    **{kind: Race.ROUNDING for kind in CUDNN - CUDNN_LSTM if "bwd" in kind},
}
# Ops that rank elements, so that a difference in rounding can change which ones they pick.
RANKINGS = _names("approx_top_k argmax argmin sort top_k")

_COLLECTIVE = re.compile(
    "all_gather|all_reduce|all_to_all|async_|collective_|pbroadcast|pgather|pmax|pmin|ppermute"
    "|precv|psend|psum|reduce_scatter"
)
# These are never inlined. `with_pure_bodies_free` lets one be recomputed if its bodies may be.
_CLOSED_CALLS = _names(
    "composite custom_linear_solve custom_vmap_call linear_call remat_opt shard_map "
    "xla_metadata_call"
)
_REASONS = {
    **dict.fromkeys(_names("get swap addupdate new_ref freeze free_ref"), Reason.RESOURCE),
    **dict.fromkeys(_names("accum_grad_in_ref empty_ref pin unpin run_state"), Reason.RESOURCE),
    **dict.fromkeys(_names("pure_callback io_callback debug_callback debug_print"), Reason.PYTHON),
    **dict.fromkeys(_names("scan while"), Reason.LOOP),
    **dict.fromkeys(CALLS | _CLOSED_CALLS, Reason.CALL),
    # XLA draws for the first from a state of its own. The others order or hide effects.
    **dict.fromkeys(_names("rng_uniform create_token after_all call_tf"), Reason.STATEFUL),
    "cond": Reason.CONDITIONAL,
    "optimization_barrier": Reason.REQUESTED,
    "rnn_bwd": Reason.UNREPEATABLE,  # it writes over the reserve space that it reads
}


def draws_unseen(kind: str, params: Mapping[str, Any]) -> bool:
    """Return whether the op is a cuDNN kernel with dropout, whose random state is hidden.

    Such a kernel takes no key, and counts its own runs, so it cannot be recomputed. An element's
    mask depends on its position in the whole operand, so it cannot be split either.
    """
    return kind in CUDNN and bool(params.get("dropout_rate") or params.get("dropout"))


def reason_to_keep(kind: str, params: Mapping[str, Any] | None = None) -> Reason | None:
    """Return why a primitive must not be recomputed, or `None` if it may be."""
    if params and draws_unseen(kind, params):
        return Reason.STATEFUL
    if kind in GATHERS_FROM_DEVICES:  # it only copies, and every device repeats it alike
        return None
    return Reason.COLLECTIVE if _COLLECTIVE.search(kind) else _REASONS.get(kind)


def regroups(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Return whether a reshape merges or divides axes, beyond adding or dropping some of size 1."""
    return [size for size in before if size != 1] != [size for size in after if size != 1]
