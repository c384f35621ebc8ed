"""Every primitive of the installed JAX has a split rule, is kept, or is listed here."""

import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive

from memsaver.core.graph import Reason
from memsaver.jax import body_axes, primitives
from memsaver.jax.program import flatten
from memsaver.jax.rules import SIGNATURES
from tests.helpers.jax_steps import normal

# These may be recomputed unless their equation declares an effect. Each key says why they are
# never split.
NOT_SPLIT = {
    "They work on keys, sizes or scalars, which are small.": """axis_index dim_as_value
        dimension_size platform_index random_clone random_fold_in random_seed random_split
        random_unwrap random_wrap""",
    "They appear only while JAX traces, differentiates or lowers, and in no step's jaxpr.": """
        broadcast_to call_hi_primitive call_hi_primitive_linearized create_linear
        custom_jvp_call_jaxpr custom_lin dot_product_attention_bwd dot_product_attention_fp8_bwd
        dot_product_attention_fp8_fwd dot_product_attention_fwd eq_to from_edtype iota_2x32_shape
        le_to lt_to mulhi philox2x32 philox4x32 pxor raw_bits scaled_matmul stage threefry2x32
        threefry4x32 tie to_edtype zeros_like""",
    "Their equations declare an effect.": """box_get box_set check dce_sink inspect_sharding
        log_extend log_read new_box new_log shape_assertion unreachable""",
    "They place or move a whole array, and a chunk of it would be placed otherwise.": """all_gather
        all_gather_invariant device_put layout_constraint preduced reduced_vary_cast
        reduced_vary_cast_p relayout reshard vary_unreduced_cast vary_unreduced_cast_p
        with_memory_space_constraint xla_metadata_value""",
    "What they compute is the user's own, so their axes are unknown.": """call_exported
        cudnn_fusion custom_partitioning ffi_call reduce reduce_window select_and_scatter""",
    "A chunk cannot draw its part of the whole draw.": """random_gamma random_gamma_grad
        random_poisson rng_bit_generator""",
    "Their result is approximate, and depends on the operand's size.": "approx_top_k",
    "They compute nothing.": "empty empty2",
    "Their rows lie in groups of sizes that only the run knows.": "ragged_dot_general",
    "Their scales lie in blocks, and they cannot be tested on a CPU.": """dot_general_ext scaled_dot
        scaled_matmul_wrapper""",
    "They are seldom used in training, and have no rule yet.": """cholesky_update geqp3 hessenberg
        ormqr schur symmetric_product tridiagonal""",
}


def installed_primitives():
    for name in ("jax.scipy.special", "jax.experimental.checkify", "jax.export", "jax.ffi"):
        importlib.import_module(name)
    modules = [
        module
        for name, module in sys.modules.items()
        if name.startswith("jax._src.") and not name.startswith(("jax._src.pallas", "jax._src.tpu"))
    ]
    return {p.name for m in modules for p in vars(m).values() if isinstance(p, Primitive)}


def test_each_primitive_is_classified_or_excluded_with_a_reason():
    known = {*SIGNATURES, *body_axes.KINDS, *primitives.IDENTITIES, *primitives.CUDNN}
    excluded = {name for names in NOT_SPLIT.values() for name in names.split()}
    assert excluded & known == set()
    unknown = installed_primitives() - known - excluded
    assert sorted(name for name in unknown if not primitives.reason_to_keep(name)) == []


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: jax.lax.ragged_dot(x, x[None], jnp.array([4])), None),
        (lambda x: jax.lax.linalg.tridiagonal_solve(x[0], x[1], x[2], x), None),
        (lambda x: jax.lax.rng_uniform(x[0, 0], x[0, 1], (4,)), Reason.STATEFUL),
        (lambda x: jax.pure_callback(jnp.sin, jax.typeof(x), x), Reason.PYTHON),
    ],
)
def test_only_effects_and_hidden_state_keep_a_primitive_from_being_repeated(fn, reason):
    assert flatten(jax.make_jaxpr(fn)(normal(4, 4))).ops[-1].kept_because is reason
