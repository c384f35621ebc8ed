"""PyTorch's `EntryPoints`.

Many libraries import any PyTorch that they find. So the backend is imported only once a call is
known to be for it.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from memsaver.keras import model as keras_model
from memsaver.keras import versions
from memsaver.machine.devices import Measurement
from memsaver.planning import Plan
from memsaver.planning.request import Request

T = TypeVar("T")


def owns_step(step: Any) -> bool:
    api = sys.modules.get("memsaver.torch.api")
    return is_module(getattr(step, "__self__", step)) or bool(api and api.planner_of(step))


def is_module(thing: Any) -> bool:
    return isinstance(thing, torch.nn.Module) and not versions.keras_of(thing)


def owns_arguments(args: Any) -> bool:
    if isinstance(args, dict | list | tuple):
        return any(map(owns_arguments, args.values() if isinstance(args, dict) else args))
    return isinstance(args, torch.Tensor) or is_module(args)


def may_be_recording() -> bool:
    return False  # any code may be, so a call is PyTorch's only by its arguments


def plan(
    step: Any, args: tuple, request: Request, device: str | None, jit_compile: bool | None
) -> Plan:
    from memsaver.torch import api

    if jit_compile:
        raise ValueError("jit_compile is for XLA, which PyTorch does not use: leave it out")
    if versions.is_model(step):
        batch = keras_model.batch_of(step, args)
        return versions.training_module(step).plan(step, batch, request, device)
    return api.plan(step, args, request, device)


def plan_of(step: Any) -> Plan | None:
    from memsaver.torch import api

    planner = api.planner_of(step)
    return planner.latest_plan if planner else None


def measure(step: Any, args: tuple[Any, ...], runs: int) -> Measurement:
    from memsaver.torch import api

    return api.measure(step, args, runs)


def checkpoint_module(module: Any) -> Any | None:
    if not is_module(module):
        return None
    from memsaver.torch import api

    return api.checkpoint_module(module)


def as_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    from memsaver.torch import api

    return api.as_block(fn)


def keep(x: T) -> T:
    from memsaver.torch import calls

    return calls.keep(x)
