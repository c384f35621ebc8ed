"""Gives the user the gradient of a `Lazy` output: by a hook, `retain_grad` or `autograd.grad`.

A plan's gradients do not pass the tensor that the user holds. So a hook goes on the node that the
tensor was recorded with, and the backward pass then calls the recorded nodes one by one.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from memsaver.torch import private
from memsaver.torch.autograd_graph import Edge, edge_of
from memsaver.torch.runs import Call


def _recorded_edge(call: Call, tensor: torch.Tensor) -> Edge | None:
    edge = edge_of(tensor)
    return edge if call.scope.has(edge[0]) else call.scope.recorded(edge)


def add_hook(call: Call, func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (edge := _recorded_edge(call, tensor)):
        return func(tensor, *args, **kwargs)
    if func is torch.Tensor.retain_grad:
        if not vars(tensor).get("_retains_grad"):
            vars(tensor)["_retains_grad"] = True
            _hook(call, edge, functools.partial(_add_to_grad, weakref.ref(tensor)))
        return None
    (hook,) = (*args, *kwargs.values())
    if private.is_fsdp_s_hook(hook):  # it needs no gradient
        return call.before_backward.insert(0, functools.partial(hook, None))
    return _hook(call, edge, hook)


def _hook(call: Call, edge: Edge, hook: Callable[[torch.Tensor], Any]) -> Any:
    slot = edge[1]

    def on_the_node(gradients: tuple) -> tuple | None:
        found = None if gradients[slot] is None else hook(gradients[slot])
        return None if found is None else (*gradients[:slot], found, *gradients[slot + 1 :])

    call.scope.hooked.add(private.number_of(edge[0]))
    return edge[0].register_prehook(on_the_node)


def _add_to_grad(reference: weakref.ref, gradient: torch.Tensor) -> None:
    if (tensor := reference()) is not None:
        with private.without_subclass_functions(), warnings.catch_warnings(action="ignore"):
            tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient


def backward(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], calls: Mapping[int, Call]
) -> Any:
    """Call `backward` or `autograd.grad`. `calls` has the call of each `Lazy` input, by its id."""
    is_grad = func is torch.autograd.grad
    inputs = args[1] if is_grad else kwargs.get("inputs")
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs or ())
    edges = {
        id(t): edge for t in inputs if id(t) in calls and (edge := _recorded_edge(calls[id(t)], t))
    }
    if not edges:
        return func(*args, **kwargs)
    captured: dict[int, list[torch.Tensor]] = {key: [] for key in edges}
    others = [each for each in inputs if id(each) not in captured]
    chains = [each.chain for call in set(calls.values()) for each in call.passes]
    # Plain frees only the nodes above the inputs, so those below must stay for a later pass.
    options = {**kwargs, "retain_graph": True}
    with contextlib.ExitStack() as hooks:
        for key, own in captured.items():
            hooks.enter_context(_hook(calls[key], edges[key], own.append))
        if is_grad:
            options |= {"allow_unused": True, "materialize_grads": False}
            found = iter(func(args[0], [*others, *chains], **options))
        else:
            func(*args, **options | {"inputs": [*others, *chains]})
    totals = {key: functools.reduce(torch.add, own) for key, own in captured.items() if own}
    if not is_grad:
        for tensor in inputs:
            if id(tensor) in totals and not vars(tensor).get("_retains_grad"):
                _add_to_grad(weakref.ref(tensor), totals[id(tensor)])
        return None
    gradients = [totals.get(id(each)) if id(each) in captured else next(found) for each in inputs]
    return tuple(
        _for_unused(t, kwargs) if g is None else g for t, g in zip(inputs, gradients, strict=True)
    )


def _for_unused(tensor: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor | None:
    if options.get("materialize_grads"):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not options.get("allow_unused"):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return None
