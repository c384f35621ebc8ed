"""Holds every use of a private API of JAX, Flax or Equinox. `jax.extend` counts as public.

This module must import under any JAX that happens to be installed beside TensorFlow.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core, sharding_impls, source_info_util, tree_util
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lib import pytree

IS_SUPPORTED = jax.__version_info__ >= (0, 10, 2)


def is_tracing() -> bool:
    """Return whether the caller runs under `jit`, `grad`, `vmap` or the like."""
    return not core.trace_state_clean()


def is_unspecified(sharding: Any) -> bool:
    return isinstance(sharding, sharding_impls.UnspecifiedValue)


def input_shardings(traced: Any) -> tuple[Any, ...]:
    """Return the sharding of each input of a traced `jit`: from `in_shardings`, else its own."""
    pairs = zip(traced._params["in_shardings"], traced._meta_tys_flat, strict=True)
    return tuple(given.sharding if is_unspecified(asked) else asked for asked, given in pairs)


def user_frames(eqn: Any) -> list[Any]:
    """Return each frame outside JAX that made an equation, innermost first.

    A frame has `file_name`, `function_name`, `start_line` and `start_column`.
    """
    return list(source_info_util.user_frames(eqn.source_info.traceback))


def scan_arity(eqn: Any) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are its carry."""
    if "num_carry" in eqn.params:  # before JAX 0.11
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def has_named_axes() -> bool:
    """Return whether the caller runs under `shard_map`, `pmap` or a `vmap` that names its axis."""
    return core.nonempty_axis_env()


def argument_keywords(fn: Any) -> dict[str, Any]:
    """Return the static and donation keywords of a `jax.jit`, or `{}` for any other function."""
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: getattr(fn._jit_info, name) for name in names} if hasattr(fn, "_jit_info") else {}


def replace_inner_jit(wrapper: Any, jit: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Replace the `jax.jit` inside a result of `nnx.jit` or `eqx.filter_jit`.

    `jit` makes the replacement from the function and the keywords of the original.
    """
    name = "jitted_fn" if hasattr(wrapper, "jitted_fn") else "_cached"
    inner = getattr(wrapper, name)
    info, keywords = inner._jit_info, argument_keywords(inner)
    keywords |= {key: getattr(info, key) for key in ("keep_unused", "inline", "device", "backend")}
    for side in ("in_shardings", "out_shardings"):
        structure, leaves = (getattr(info, f"{side}_{part}") for part in ("treedef", "leaves"))
        if not all(map(is_unspecified, leaves)):
            keywords[side] = structure.unflatten(leaves)
    object.__setattr__(wrapper, name, jit(inner._fun, keywords))


def is_being_staged() -> bool:
    """Return whether the caller's ops go into a jaxpr, as under `jit`, and do not run eagerly."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def checks_for_nans_or_infs() -> bool:
    return config.debug_nans.value or config.debug_infs.value


def is_of_the_current_trace(value: Any) -> bool:
    """Return whether the value is a tracer that becomes invalid when the innermost trace ends."""
    return isinstance(value, core.Tracer) and value._trace is core.trace_ctx.trace


def has_side_effects(eqn: Any) -> bool:
    """Return whether an equation has an effect that must not be repeated.

    JAX also counts the use of a named axis as an effect. That is safe to repeat, so it is ignored.
    """
    return not all(isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def without_references(jaxpr: Any) -> Any:
    """Return the jaxpr with plain arrays in place of the `jax.Ref`s that it creates itself."""
    from jax._src.state.discharge import discharge_state

    return discharge_state(jaxpr)


def may_write_to(jaxpr: Any, index: int) -> bool:
    """Return whether the jaxpr might write to the `jax.Ref` that is its input number `index`.

    This errs towards yes: it counts any equation that takes the input and writes to some reference.
    """
    from jax._src.state.types import AccumEffect, WriteEffect

    return any(
        isinstance(effect, AccumEffect | WriteEffect)
        for eqn in jaxpr.eqns
        if any(atom is jaxpr.invars[index] for atom in eqn.invars)
        for effect in eqn.effects
    )


def open_for_checkify_and_transposition(primitive: Any, param: str) -> None:
    """Teach `checkify` and partial evaluation to run the jaxpr in `param` instead of the primitive.

    The primitive then needs no rule of its own for checks or for transposition.
    """
    from jax._src import checkify

    def checked(*args: Any, **params: Any) -> Any:
        first = len(args) - len(params[param].in_avals)
        *context, error, enabled = args[:first]  # JAX 0.10 passes no context
        return checkify.checkify_jaxpr(*context, params[param], enabled, error, *args[first:])

    def partly_evaluated(trace: Any, *args: Any, **params: Any) -> Any:
        if all(trace.to_jaxpr_tracer(arg).is_known() for arg in args):
            return trace.default_process_primitive(primitive, args, params)
        with core.set_current_trace(trace):
            return core.jaxpr_as_fun(params[param])(*args)

    checkify.error_checks[primitive] = checked
    partial_eval.custom_partial_eval_rules[primitive] = partly_evaluated


def with_constants_as_inputs(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Turn a closed jaxpr's constants into inputs, and return the new jaxpr and those constants."""
    return partial_eval.separate_consts(jaxpr)


def jvp_of(jaxpr: Any, has_tangent: Sequence[bool]) -> tuple[Any, list[bool]]:
    """Return the jaxpr of the forward-mode derivative, and which of the results have a tangent."""
    return ad.jvp_jaxpr(jaxpr, has_tangent, False)


def batched(jaxpr: Any, axis_data: Any, in_axes: Any, out_axes: Any = None) -> tuple[Any, Any]:
    """Return the jaxpr under `vmap`, and the axis along which each of its results is mapped."""
    if out_axes is None:
        return batching.batch_jaxpr2(jaxpr, axis_data, tuple(in_axes))
    return batching.batch_jaxpr_axes(jaxpr, axis_data, tuple(in_axes), out_axes)[0], out_axes


def router(like: Any, choose: Callable[[tuple, dict[str, Any]], tuple[Any, Any]]) -> Any:
    """Return a function that runs the `jax.jit` which `choose` picks, as fast as a direct call.

    `choose(args, kwargs)` returns that `jax.jit` and a label, which is a pytree without leaves. The
    function returns the label and the results. JAX's C++ dispatch calls `choose` only once for each
    set of types, shardings and static arguments. `like` is a `jax.jit` with the same static and
    donated arguments.
    """

    def on_cache_miss(*args: Any, **kwargs: Any) -> tuple:
        jitted, label = choose(args, kwargs)
        results, fast_path, *rest = jitted._cache_miss(*args, **kwargs)
        if fast_path is not None:
            registry = tree_util.dispatch_registry
            both = [registry.flatten(label)[1], fast_path.out_pytree_def]
            fast_path = fast_path._replace(out_pytree_def=pytree.treedef_tuple(registry, both))
        return (label, results), fast_path, *rest

    state = like.__getstate__()
    found = like.__new__(like.__class__)
    found.__setstate__(state | {"cache_miss": on_cache_miss, "cache": type(state["cache"])()})
    found._fun = like._fun  # `debug_nans` runs it op by op, to find where a NaN comes from
    return found


def linen_modules_in_use() -> list[Any]:
    """Return the Flax Linen modules whose methods are running."""
    module = sys.modules.get("flax.linen.module")
    return list(module._context.module_stack) if module else []


def linen_twin(module: Any) -> Any:
    """Return a copy of an unbound Linen module that Flax takes for the same module.

    A parent that is given both the original and the copy creates one set of variables for the two.
    """
    twin = module.clone()
    object.__setattr__(twin, "_id", module._id)
    return twin


def is_nnx_trace_guard(value: Any) -> bool:
    """Return whether this is the guard by which Flax NNX forbids writes from another trace."""
    module = sys.modules.get("flax.nnx.tracers")
    return module is not None and isinstance(value, module.TraceState)


def move_nnx_guard_here(guard: Any) -> None:
    """Allow the current trace to write to the NNX object that owns the guard."""
    guard.__init__()
