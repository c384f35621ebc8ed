"""Train in a fraction of the memory by recomputing activations, with the same gradients.

Names load on first use, so that `import memsaver` imports no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from memsaver import frameworks as _frameworks
from memsaver.core.errors import BudgetError, NothingSavedWarning
from memsaver.keras import layers as _layers

if TYPE_CHECKING:
    from memsaver import commands, compat, linearize
    from memsaver import jax as jax
    from memsaver import torch as torch
    from memsaver.dispatch.checkpointed import checkpointed
    from memsaver.dispatch.keep import keep
    from memsaver.dispatch.measure import measure
    from memsaver.dispatch.model import checkpoint_model
    from memsaver.dispatch.plan import plan, plan_of
    from memsaver.planning import Plan
    from memsaver.tf.api.function import function
    from memsaver.tf.api.gradients import gradients
    from memsaver.tf.api.scan import scan
    from memsaver.tf.graph.edit import run_after
    from memsaver.tf.passes.recompute import is_computable, recompute_tensor

__version__ = "0.3.0"
__all__ = [
    "BudgetError",
    "NothingSavedWarning",
    "Plan",
    "checkpoint_model",
    "checkpointed",
    "commands",
    "compat",
    "function",
    "gradients",
    "is_computable",
    "keep",
    "linearize",
    "measure",
    "plan",
    "plan_of",
    "recompute_tensor",
    "run_after",
    "scan",
]

_layers.let_keras_load_them()

_SUBMODULES = ("commands", "compat", "jax", "linearize", "torch")
_HOMES = {
    "Plan": "planning",
    "checkpoint_model": "dispatch.model",
    "checkpointed": "dispatch.checkpointed",
    "function": "tf.api.function",
    "gradients": "tf.api.gradients",
    "is_computable": "tf.passes.recompute",
    "keep": "dispatch.keep",
    "measure": "dispatch.measure",
    "plan": "dispatch.plan",
    "plan_of": "dispatch.plan",
    "recompute_tensor": "tf.passes.recompute",
    "run_after": "tf.graph.edit",
    "scan": "tf.api.scan",
}


def _needs_tensorflow(name: str) -> bool:
    return name in ("compat", "linearize") or _HOMES.get(name, "").startswith("tf.")


def __getattr__(name: str) -> Any:
    if _needs_tensorflow(name):
        _frameworks.first_installed(f"memsaver.{name}", [_frameworks.TENSORFLOW])
    if name in _SUBMODULES:
        return importlib.import_module(f"memsaver.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"memsaver.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'memsaver' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List only the names that can load, as `help` loads each of them."""
    has_tensorflow = _frameworks.TENSORFLOW.is_installed
    return [name for name in __all__ if has_tensorflow or not _needs_tensorflow(name)]
