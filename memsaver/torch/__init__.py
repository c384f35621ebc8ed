"""`compile` for PyTorch, in a fraction of the memory. Needs no other framework, and no compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from memsaver import frameworks

if TYPE_CHECKING:
    from memsaver.torch.api import compile

__all__ = ["compile"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'memsaver.torch' has no attribute {name!r}")
    frameworks.first_installed(f"memsaver.torch.{name}", [frameworks.TORCH])
    return getattr(importlib.import_module("memsaver.torch.api"), name)
