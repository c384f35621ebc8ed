"""`compile`, and PyTorch's side of the functions that all frameworks share."""

import functools
import statistics
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request, read_request
from memsaver.search.choose import Mode
from memsaver.torch import devices, modules, private
from memsaver.torch.autograd_graph import leaves_behind
from memsaver.torch.calls import call_planned, plan_of_call
from memsaver.torch.planner import Planner
from memsaver.torch.supervisor import Meter

_BACKENDS = ("eager", "inductor")


def compile(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    checkpoints: Any = "auto",
    budget: int | float | str | None = None,
    max_overhead: float | None = None,
    split: bool = True,
    backend: str = "eager",
) -> Any:
    """Run a function that returns a loss under a memory plan, as `torch.compile` would compile it.

    Call `backward()` on the loss as before. It is also a decorator, with or without options. A
    budget covers the call and its backward pass together, new gradients included.

    `backend="eager"` runs the plain step's own kernels, and needs no compiler. `"inductor"` also
    compiles the cheap ops between the products.

    >>> x = torch.zeros(2, requires_grad=True)
    >>> memsaver.torch.compile(lambda: x.sin().sum(), budget="1MiB")().backward()
    >>> x.grad.tolist()
    [1.0, 1.0]
    """
    request = checked(read_request(checkpoints, budget, max_overhead, split=split))
    if not isinstance(backend, str) or (name := backend.strip().lower()) not in _BACKENDS:
        raise ValueError(f'unknown backend={backend!r:.60}: use "eager" or "inductor"')

    def planned(fn: Callable[..., Any]) -> Any:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"compile() takes a function or a module, not {fn!r:.60}")
        planner = Planner(request, compiles=name == "inductor")
        if not isinstance(fn, torch.nn.Module):
            return PlannedFunction(fn, planner)
        modules.set_planner(fn, planner)  # a wrapper would hide its weights
        return fn

    return planned if fn is None else planned(fn)


class PlannedFunction:
    """What `compile` returns for a function."""

    def __init__(self, fn: Callable[..., Any], planner: Planner) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.planner = fn, planner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_planned(functools.partial(self.fn, *args, **kwargs), self.planner)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def planner_of(step: Any) -> Planner | None:
    if isinstance(step, Planner):  # that of a Keras model
        return step
    step = getattr(step, "__func__", step)
    return step.planner if isinstance(step, PlannedFunction) else modules.planner_of(step)


def checked(request: Request) -> Request:
    """Return the request, or raise `ValueError` if it has an option that only TensorFlow has."""
    if request.mode is Mode.CHOSEN:
        raise ValueError(
            "on PyTorch, checkpoints= takes no list and no collection. Mark tensors with "
            "memsaver.keep(x), or blocks and modules with memsaver.checkpointed."
        )
    if request.profile:
        raise ValueError('costs="profile" is for TensorFlow: leave it out on PyTorch')
    if request.max_shapes is not None:
        raise ValueError(
            "max_shapes is for TensorFlow: on PyTorch each size is planned when it comes"
        )
    return request


def checkpoint_model(module: torch.nn.Module, request: Request | None) -> None:
    modules.set_planner(module, Planner(checked(request)) if request else None)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        raise TypeError(
            f"a {type(module).__name__} is never called. Pass its modules to checkpointed()."
        )
    if modules.planner_of(module) is None:
        modules.set_planner(module, Planner(None))
    return module


def as_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    return PlannedFunction(fn, Planner(None))


def plan(
    step: Any,
    args: tuple[Any, ...],
    request: Request,
    device: str | None,
    *,
    root: torch.nn.Module | None = None,
    optimizer_state: float = devices.STATE_PER_WEIGHT,
) -> Plan:
    """Return the plan for `step(*args)` and its backward pass, without running either."""
    if (own := planner_of(step)) and own.request:
        request = request.or_else(own.request)
    root = step if isinstance(step, torch.nn.Module) else root
    planner = Planner(
        checked(request), device=device, announces=False, optimizer_state=optimizer_state
    )
    return plan_of_call(functools.partial(step, *args), planner, root)


def measure(step: Any, args: tuple[Any, ...], runs: int) -> Measurement:
    """Run `step(*args)`, and the backward pass of a loss that it returns.

    Each run starts with no gradients, as after `zero_grad()`, and the earlier ones are put back.
    """
    before: dict[torch.Tensor, torch.Tensor | None] = {}

    def run() -> list[torch.Tensor]:
        found = step(*args)
        loss = getattr(found, "loss", found)
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            for leaf in leaves_behind(loss):
                before.setdefault(leaf, leaf.grad)
                leaf.grad = None
            loss.backward(torch.ones_like(loss))
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return private.tensors_among((args, loss))

    def timed() -> float:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    try:
        used = (devices.name_of(tensor.device) for tensor in (*run(), *before))
        meter = Meter(max(used, default="CPU:0"))  # "GPU" sorts last
        seconds = statistics.median([timed() for _ in range(runs)])
        for leaf in before:
            leaf.grad = None
        if meter.device.startswith("GPU") and not torch.backends.mps.is_available():
            torch.accelerator.reset_peak_memory_stats(devices.index_of(meter.device))
        elif private.is_profiling():
            raise RuntimeError(
                "measure() reads the peak from a profiler. Stop the one that is running."
            )
        with meter.piece():
            run()
        return Measurement(meter.peak_bytes, seconds)
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient
