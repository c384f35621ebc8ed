"""What memsaver knows of JAX's primitives, by name. One that is not listed here is kept."""

from memsaver.core.graph import Reason
from memsaver.machine.races import Race


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CALLS = _names(
    "jit closed_call call eval_jaxpr custom_jvp_call custom_vjp_call remat2 memsaver_planned_call"
)
# They are dropped, as they matter only to a derivative, which is taken of the original jaxpr.
IDENTITIES = _names("name stop_gradient")
RESHAPES = _names("reshape squeeze")
# Free once compiled. Outside `jit`, a copy is what lets the user donate one of two equal arrays.
PLACEMENTS = _names("copy sharding_constraint pvary")

# Elementwise. XLA repeats the cheap ones inside each reader (`InstructionFusion::IsExpensive`).
CHEAP = _names(
    "abs add add_any and bitcast_convert_type ceil clamp clz complex conj convert_element_type eq "
    "floor fma fmuladd ge gt imag integer_pow is_finite le lt max min mul ne neg nextafter not "
    "one_minus_square or population_count real reduce_precision round select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign square sub xor"
)
SQUASHING = _names("div logistic polynomial rem rsqrt sqrt tanh")
TRANSCENDENTAL = _names(
    "acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf "
    "erf_inv erfc exp exp2 expm1 lgamma log log1p log2 pow sin sinh tan"
)
ELEMENTWISE = CHEAP | SQUASHING | TRANSCENDENTAL

SPREADS = _names("broadcast_in_dim iota")
MOVES = _names("concatenate dynamic_slice pad rev slice split stack tile transpose unstack")
REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add")
UPDATES = _names("dynamic_update_slice scatter scatter-add scatter-max scatter-min scatter-mul")
DRAWS = _names("random_bits threefry2x32")

# What the threads of an accelerator race for, where two indices are equal.
RACES = {"scatter": Race.VALUE, "scatter-add": Race.ROUNDING, "scatter-mul": Race.ROUNDING}
RANKINGS = _names("approx_top_k argmax argmin sort top_k")  # rounding can change their answer

_REPEATABLE = _names(
    "conv_general_dilated dot_general fft gather random_clone random_fold_in random_seed "
    "random_split random_unwrap random_wrap select_and_scatter_add sort top_k"
).union(
    *(IDENTITIES, RESHAPES, PLACEMENTS, ELEMENTWISE, SPREADS, MOVES),
    *(REDUCTIONS, CUMULATIVE, WINDOWS, UPDATES, DRAWS),
)
_COLLECTIVES = ("all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter")
_REASONS = {
    **dict.fromkeys(_names("get swap addupdate new_ref freeze free_ref"), Reason.RESOURCE),
    **dict.fromkeys(_names("pure_callback io_callback debug_callback debug_print"), Reason.PYTHON),
    **dict.fromkeys(_names("scan while"), Reason.LOOP),
    **dict.fromkeys(CALLS | {"shard_map"}, Reason.CALL),
    "cond": Reason.CONDITIONAL,
    "optimization_barrier": Reason.REQUESTED,
}


def reason_to_keep(kind: str) -> Reason | None:
    if kind in _REPEATABLE:
        return None
    return (
        Reason.COLLECTIVE if kind.startswith(_COLLECTIVES) else _REASONS.get(kind, Reason.UNKNOWN)
    )


def regroups(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether a reshape merges or divides axes, and does not just add or drop some of size 1."""
    return [size for size in before if size != 1] != [size for size in after if size != 1]
