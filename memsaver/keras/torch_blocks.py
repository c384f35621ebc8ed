"""`checkpointed` on PyTorch, for a Keras layer."""

from collections.abc import Callable
from typing import Any

from memsaver.core.wrapping import named_like
from memsaver.torch import api


def as_block(fn: Callable[..., Any], *, like: Callable[..., Any]) -> Callable[..., Any]:
    block = api.as_block(fn)
    return named_like(like, lambda *args, **kwargs: block(*args, **kwargs))
