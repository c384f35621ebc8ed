"""Plans a model piece by piece, where its call cannot be recorded whole.

Under FSDP, a block's weights are there only while the block runs. With Lightning's manual
optimization, the step also updates them.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memsaver.torch import lazy
from memsaver.torch.calls import call_planned
from memsaver.torch.following import hand_over_small_outputs
from memsaver.torch.planner import Planner


def _is_sharded(module: torch.nn.Module) -> bool:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    return bool(fsdp) and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def has_sharded_parts(root: torch.nn.Module) -> bool:
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    return any(_is_sharded(each) for each in root.modules() if each is not root)


def call_in_pieces(run: Callable[[], Any], planner: Planner, root: torch.nn.Module) -> Any:
    """Return `run()`, in which each call of a largest part with no sharded part is planned."""
    with contextlib.ExitStack() as undoing:
        for piece in dict.fromkeys(_pieces(root)):
            forward = functools.partial(_planned, piece.forward, planner.for_pieces, piece)
            undoing.enter_context(replacing(piece, "forward", forward))
        result = run()
    hand_over_small_outputs(lazy.among(result))  # FSDP is about to free the weights
    return result


def _pieces(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        is_container = type(child).forward is torch.nn.Module.forward
        yield from _pieces(child) if is_container or has_sharded_parts(child) else [child]


def _planned(forward: Any, planner: Planner, piece: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_planned(functools.partial(forward, *args, **kwargs), planner, piece)


@contextlib.contextmanager
def replacing(module: torch.nn.Module, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on the instance for a while."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
