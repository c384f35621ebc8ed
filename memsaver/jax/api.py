"""Drop-in replacements for `jax.jit`, `jax.grad` and `jax.value_and_grad`."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from memsaver.jax import private
from memsaver.jax.libraries import Jit, gradient_of
from memsaver.jax.traced import Options, call_planned
from memsaver.planning import Plan
from memsaver.planning.request import Request, read_request
from memsaver.search.choose import Mode

_plain_gradients: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    split: bool = True,
    **jit_keywords: Any,
) -> Any:
    """Compile `fn` like `jax.jit`, under a memory plan. Also a decorator, with or without options.

    Given objects of Flax NNX it acts as `nnx.jit`, and given Equinox modules as `eqx.filter_jit`.
    A budget applies to each device separately. Before the first run, memsaver checks that XLA's
    buffer assignment fits in it.

    >>> step = memsaver.jax.jit(jax.grad(lambda x: jax.numpy.sin(x).sum()), budget="1MiB")
    >>> step(jax.numpy.zeros(2)).tolist()
    [1.0, 1.0]
    """
    request = checked(read_request(checkpoints, budget, max_overhead, split=split))
    if fn is None:
        return functools.partial(Jit, request=request, keywords=jit_keywords)
    return Jit(fn, request, jit_keywords)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *args: Any,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    split: bool = True,
    **grad_keywords: Any,
) -> Callable[..., Any]:
    """Differentiate `fun` like `jax.grad`, under a memory plan. It works inside any `jit`.

    Given objects of Flax NNX it acts as `nnx.grad`, and given Equinox modules as `eqx.filter_grad`.

    >>> float(memsaver.jax.grad(jax.numpy.sin)(0.0))
    1.0
    """
    request = checked(read_request(checkpoints, budget, max_overhead, split=split))
    return _planned_gradient(
        gradient_of("grad", fun, argnums, *args, **grad_keywords), fun, request
    )


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *args: Any,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    split: bool = True,
    **grad_keywords: Any,
) -> Callable[..., Any]:
    """Differentiate `fun` like `jax.value_and_grad`, under a memory plan as in `grad`.

    >>> [float(x) for x in memsaver.jax.value_and_grad(jax.numpy.sin)(0.0)]
    [0.0, 1.0]
    """
    request = checked(read_request(checkpoints, budget, max_overhead, split=split))
    return _planned_gradient(
        gradient_of("value_and_grad", fun, argnums, *args, **grad_keywords), fun, request
    )


def _planned_gradient(plain: Any, fun: Any, request: Request) -> Callable[..., Any]:
    options = Options(request)

    @functools.wraps(plain)
    def planned(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(plain, *args, **kwargs)
        return call_planned(call, options, roots=[fun, args, kwargs])

    vars(planned)["_memsaver_jax"] = options
    _plain_gradients[planned] = plain
    return planned


def plan(step: Any, args: tuple[Any, ...], request: Request, device: str | None) -> Plan:
    """Return the plan that `memsaver.jax.jit` would make for `step(*args)`, without running it.

    If `step` is already a memsaver function, its own options apply where `request` sets none.
    """
    if options := getattr(step, "_memsaver_jax", None):
        request = request.or_else(options.request)
    if isinstance(step, types.FunctionType):
        step = _plain_gradients.get(step, step)
    if not isinstance(step, Jit):
        step = Jit(step, request, private.argument_keywords(step))
    return step.plan(args, checked(request), device)


def checked(request: Request) -> Request:
    """Return the request, or raise `ValueError` if it has an option that only TensorFlow has."""
    if request.mode is Mode.CHOSEN:
        raise ValueError(
            "on JAX, checkpoints= takes no list and no collection. Mark values with "
            "memsaver.keep(x), or blocks and layers with memsaver.checkpointed."
        )
    if request.profile:
        raise ValueError('costs="profile" is for TensorFlow: XLA fuses the ops that it would time')
    if request.max_shapes is not None:
        raise ValueError("max_shapes is for TensorFlow: JAX plans each shape when it meets it")
    return request
