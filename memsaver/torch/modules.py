"""Makes a module plan its own calls, in place, by giving it a subclass of its class.

The subclass has the same name and the same signature of `forward`. A pickle holds the base class.
"""

import contextlib
import copy
import copyreg
import functools
import operator
import types
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch

from memsaver.core.errors import NothingSavedWarning
from memsaver.core.subclass import is_derived, set_class, subclass
from memsaver.torch import deferring, lazy, pieces
from memsaver.torch.calls import call_planned
from memsaver.torch.outputs import tensors_in
from memsaver.torch.planner import Planner

_PLANNER = "_memsaver_planner"  # the attribute of the module
_STEP = "training_step"  # Lightning calls it in place of `forward`
_CHECKPOINT = "_gradient_checkpointing_func"  # takes a block and its arguments
# A call with no gradients is planned too if its input is this share of a training batch, so that
# evaluation fits where training does. A smaller one is not worth the time of recording.
_LARGE_SHARE = 0.25


def planner_of(module: Any) -> Planner | None:
    return vars(module).get(_PLANNER) if isinstance(module, torch.nn.Module) else None


def set_planner(module: torch.nn.Module, planner: Planner | None) -> None:
    """Have the module's calls go through this planner, or with `None` run plainly again."""
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("memsaver cannot change a TorchScript module. Pass the original nn.Module.")
    if planner is None:
        vars(module).pop(_PLANNER, None)
        if is_derived(module) and type(module) is _planned_class(type(module).__mro__[1]):
            set_class(module, type(module).__mro__[1])
        return
    if not is_derived(module):
        set_class(module, _planned_class(cast(Any, type(module))))
    vars(module)[_PLANNER] = planner


def call_module(
    module: torch.nn.Module,
    planner: Planner | None,
    method: Any,
    args: tuple,
    kwargs: dict[str, Any],
) -> Any:
    """Return `method(module, *args, **kwargs)`, under a plan if that is of use."""
    run = functools.partial(method, module, *args, **kwargs)
    if planner is None or planner.request is None or deferring.current():
        return call_planned(run, planner, module) if planner else run()
    elements = next((tensor.numel() for tensor in tensors_in((args, kwargs))), 0)
    if not torch.is_grad_enabled():
        return _evaluated(run, planner, module, elements, kwargs)
    planner.most_input_elements = max(planner.most_input_elements, elements)
    is_a_step = getattr(method, "__name__", "") == _STEP
    updates_weights = is_a_step and not getattr(module, "automatic_optimization", True)
    with _without_its_own_checkpointing(module):
        if updates_weights or pieces.has_sharded_parts(module):
            return pieces.call_in_pieces(run, planner, module)
        return call_planned(run, planner, module)


def _evaluated(
    run: Any, planner: Planner, module: torch.nn.Module, elements: int, kwargs: dict[str, Any]
) -> Any:
    """Return `run()`, which takes no gradients, and is planned only if it may not fit."""
    assert planner.request
    trained, kind = (
        planner.most_input_elements,
        tuple(k for k, v in kwargs.items() if v is not None),
    )
    is_large = (
        _LARGE_SHARE * trained <= elements if trained else isinstance(planner.request.budget, int)
    )
    may_not_fit = is_large and elements > planner.fitting_elements.get(kind, 0)
    is_left_alone = kwargs.get("use_cache") or torch.is_inference_mode_enabled()
    if not may_not_fit or is_left_alone or pieces.has_sharded_parts(module):
        return run()
    lowered_before = planner.lowered_parts
    found = call_planned(run, planner, module, also_without_gradients=True)
    if planner.lowered_parts == lowered_before and not lazy.among(tensors_in(found)):
        planner.fitting_elements[kind] = elements
    return found


@contextlib.contextmanager
def _without_its_own_checkpointing(root: torch.nn.Module) -> Iterator[None]:
    """Have Transformers and Diffusers call their blocks directly, as the plan recomputes them.

    With batch norm they go on, because their second run updates the statistics again.
    """
    parts = [each for each in root.modules() if vars(each).get(_CHECKPOINT)]
    writes = parts and any(getattr(each, "track_running_stats", False) for each in root.modules())
    with contextlib.ExitStack() as undoing:
        for part in () if writes else parts:
            undoing.enter_context(pieces.replacing(part, _CHECKPOINT, operator.call))
        yield


class _PlannedCallable(functools.partial):
    """The planned form of a `forward` that is no method of its module."""


class _Forward:
    """A module's `forward`, planned even if one is set on the instance, as by Accelerate or TRL."""

    def __init__(self, of_the_class: Any) -> None:
        self._of_the_class = _as_planned(of_the_class)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self._of_the_class
        if (own := vars(module).get("forward")) is None:
            return types.MethodType(self._of_the_class, module)
        if getattr(own, "__self__", None) is module:
            return types.MethodType(_as_planned(own.__func__), module)
        unbound = _as_planned(lambda _, /, *args, **kwargs: own(*args, **kwargs))
        return functools.update_wrapper(_PlannedCallable(unbound, module), own, updated=())

    def __set__(self, module: Any, forward: Any) -> None:
        # Setting back what was read must not add a wrapper each time.
        function: Any = getattr(forward, "__func__", None)
        if getattr(function, "__code__", None) is self._of_the_class.__code__:
            forward = types.MethodType(function.__wrapped__, forward.__self__)
        elif type(forward) is _PlannedCallable:
            forward = vars(forward)["__wrapped__"]
        vars(module)["forward"] = forward

    def __delete__(self, module: Any) -> None:
        del vars(module)["forward"]


def _as_planned(method: Any) -> Any:
    @functools.wraps(method)
    def planned(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_module(self, planner_of(self), method, args, kwargs)

    return planned


@functools.cache
def _planned_class(base: Any) -> type:
    def state_of(self: Any) -> dict[str, Any]:
        return {name: value for name, value in base.__getstate__(self).items() if name != _PLANNER}

    def reduce(self: Any, protocol: int) -> Any:
        warnings.warn(
            f"a pickle or a shallow copy of this {base.__name__} holds nothing of memsaver, so it "
            "trains in the plain amount of memory. Use copy.deepcopy, or call memsaver on it.",
            NothingSavedWarning,
            stacklevel=2,
        )
        return copyreg._reconstructor, (base, object, None), state_of(self)  # type: ignore[attr-defined]

    def copied(self: Any, memo: dict[int, Any]) -> Any:
        if hasattr(base, "__deepcopy__"):
            return base.__deepcopy__(self, memo)
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(dict(vars(self)), memo))
        return twin

    members = {"forward": _Forward(base.forward), "__reduce_ex__": reduce, "__deepcopy__": copied}
    if callable(step := getattr(base, _STEP, None)):
        members[_STEP] = _as_planned(step)
    return subclass(base, _planned_class, {**members, "__qualname__": base.__qualname__})
