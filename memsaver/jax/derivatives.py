"""Running a planned program so that it can still be differentiated.

A `Program` has lost the jaxpr's `stop_gradient`s, and its `custom_jvp` and `custom_vjp` rules. So
whenever JAX differentiates the program, it is given the derivative of the original jaxpr.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun, subjaxprs
from jax.interpreters import ad, batching, mlir

from memsaver.jax import private

Function = Callable[..., Sequence[Any]]


def run_with_plain_derivatives(
    planned: Function, plain: Function, jaxpr: Any, inputs: Sequence[Any]
) -> Sequence[Any]:
    """Return `planned(*inputs)`, but with the derivatives of `plain`. Both compute `jaxpr`."""
    if any(map(is_reference, inputs)):
        return _run_on_contents(planned, plain, jaxpr, inputs)
    names = {eqn.primitive.name for eqn in equations(jaxpr)}
    # JAX rewrites references and `checkify`'s checks only inside the primitives that it knows.
    if _uses_references(jaxpr):
        planned = jaxpr_as_fun(private.without_references(jax.make_jaxpr(planned)(*inputs)))
    elif "custom_vjp_call" in names and "check" not in names:
        closed = (jax.make_jaxpr(function)(*inputs) for function in (planned, plain))
        return _planned_call.bind(*inputs, jaxpr=next(closed), plain=next(closed))

    def derivative(primals: tuple, tangents: tuple) -> Any:
        given = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
        return _jvp(jax.make_jaxpr(plain)(*primals), primals, given, SymbolicZero)

    function = jax.custom_jvp(lambda *args: list(planned(*args)))
    function.defjvp(derivative, symbolic_zeros=True)
    return function(*inputs)


def is_reference(value: Any) -> bool:
    return isinstance(jax.typeof(value), jax.ref.AbstractRef)


def has_a_rule_on_a_reference(jaxpr: Any) -> bool:
    """Return whether a `custom_vjp` in the jaxpr takes a `jax.Ref`.

    Its rule might write to the reference in a later backward pass. That write would be lost,
    because `_run_on_contents` hands the rule a copy of the reference.
    """
    return any(
        isinstance(atom.aval, jax.ref.AbstractRef)
        for eqn in equations(jaxpr)
        if eqn.primitive.name == "custom_vjp_call"
        for atom in eqn.invars
    )


def _uses_references(jaxpr: Any) -> bool:
    atoms = (atom for eqn in equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in atoms)


def equations(*jaxprs: Any) -> Iterator[Any]:
    """The equations of the jaxprs, and of all those inside them."""
    pending = list(jaxprs)
    while pending:
        yield from (current := pending.pop()).eqns
        pending += subjaxprs(current)


def _jvp(
    jaxpr: Any, primals: Sequence[Any], tangents: Sequence[Any], zero: Callable[[Any], Any]
) -> tuple[list[Any], list[Any]]:
    """Evaluate the jaxpr's forward-mode derivative, and return its results and their tangents.

    A tangent of `None` means zero. A result that depends on no tangent gets the symbolic zero that
    `zero` makes for its type, so that the ops which read it need not be differentiable.
    """
    both, has_tangent = private.jvp_of(jaxpr, [tangent is not None for tangent in tangents])
    if _uses_references(both.jaxpr):  # JAX cannot transpose a custom rule that makes one
        both = private.without_references(both)
    found = jaxpr_as_fun(both)(*primals, *(t for t in tangents if t is not None))
    results, moving = list(found[: len(has_tangent)]), iter(found[len(has_tangent) :])
    return results, [
        next(moving) if has else zero(jax.typeof(result).to_tangent_aval())
        for result, has in zip(results, has_tangent, strict=True)
    ]


def _run_on_contents(
    planned: Function, plain: Function, jaxpr: Any, inputs: Sequence[Any]
) -> Sequence[Any]:
    """Run on copies of the `jax.Ref`s among the inputs, and write the new contents back.

    This is needed because a custom derivative rule cannot take a `jax.Ref`.
    """
    references = [index for index, given in enumerate(inputs) if is_reference(given)]

    def on_contents(function: Function, *args: Any) -> list[Any]:
        own = {index: jax.new_ref(args[index]) for index in references}
        results = function(*(own.get(index, arg) for index, arg in enumerate(args)))
        return [*map(jax.freeze, own.values()), *results]

    contents = [given[...] if is_reference(given) else given for given in inputs]
    functions = (functools.partial(on_contents, function) for function in (planned, plain))
    found = run_with_plain_derivatives(next(functions), next(functions), jaxpr, contents)
    for index, after in zip(references, found, strict=False):
        if private.may_write_to(jaxpr, index):
            inputs[index][...] = after
    return found[len(references) :]


# This primitive wraps a program that contains a `custom_vjp`, where neither of JAX's custom rules
# will do. `jax.custom_vjp` forbids forward mode, even if no tangent reaches the user's rule.
# `jax.custom_jvp` fails under `vmap`, which cannot batch the derivative of that rule. This
# primitive is batched first, and differentiated afterwards.
_planned_call = Primitive("memsaver_planned_call")
_planned_call.multiple_results = True


def _run(*inputs: Any, jaxpr: Any, plain: Any) -> Sequence[Any]:
    return jaxpr_as_fun(jaxpr)(*inputs)


def _differentiate(primals: Any, tangents: Any, *, jaxpr: Any, plain: Any) -> Any:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return _jvp(plain, primals, given, ad.Zero)


def _batch(axis_data: Any, inputs: Any, axes: Any, *, jaxpr: Any, plain: Any) -> Any:
    jaxpr, out_axes = private.batched(jaxpr, axis_data, axes)
    plain, _ = private.batched(plain, axis_data, axes, out_axes)
    return _planned_call.bind(*inputs, jaxpr=jaxpr, plain=plain), out_axes


_planned_call.def_impl(_run)
_planned_call.def_effectful_abstract_eval(lambda *_, jaxpr, plain: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_planned_call, mlir.lower_fun(_run))
ad.primitive_jvps[_planned_call] = _differentiate
batching.fancy_primitive_batchers[_planned_call] = _batch
private.open_for_checkify_and_transposition(_planned_call, "plain")
