"""Finds the module and the user's own line from which an op is called."""

import functools
import os
import sys
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType

import torch

from memsaver.machine.arrays import Weight
from memsaver.machine.roles import is_a_loss, is_users
from memsaver.machine.step import LOSS, Place, source_line
from memsaver.torch import private
from memsaver.torch.tensor_types import TensorType

_OURS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_OWN, _LIBRARY, _USER = range(3)

_Line = tuple[CodeType, int]


@functools.lru_cache(4096)
def _author(path: str) -> int:
    return _OWN if path.startswith(_OURS) else _USER if is_users(path) else _LIBRARY


_is_a_loss = functools.lru_cache(4096)(is_a_loss)


class Places:
    """Locates the ops of one call."""

    def __init__(self, root: torch.nn.Module | None) -> None:
        self._outermost = 0
        self._caller: _Line | None = None
        self._roots: list[weakref.ref[torch.nn.Module]] = []  # a module may hold this call's loss
        self._names = {} if root is None else self._names_in(root)
        self._places: dict[tuple, Place] = {}

    def stop_at(self, outermost: FrameType | None) -> None:
        """Look no further out than the frame that makes the call."""
        self._outermost = id(outermost)  # the frame itself would hold the caller's tensors
        while outermost and _author(outermost.f_code.co_filename) != _USER:
            outermost = outermost.f_back
        self._caller = outermost and (outermost.f_code, outermost.f_lineno)

    def here(self) -> Place:
        """Return the innermost module or loss that is running, and the user's line behind it.

        If all of the model is a library's, that is the line that calls the model.
        """
        frame: FrameType | None = sys._getframe(1)
        layer, own, inner = None, None, None
        while frame and id(frame) != self._outermost and (layer is None or own is None):
            code = frame.f_code
            if code is private.MODULE_CALL:
                layer = layer or self._name_of(frame)
            elif own is None:
                author = _author(code.co_filename)
                if author == _USER:
                    own = code, frame.f_lineno
                elif layer is None and _is_a_loss(code.co_name):
                    layer = LOSS + code.co_name
                elif author == _LIBRARY and inner is None:
                    inner = code, frame.f_lineno
            frame = frame.f_back
        if (key := (layer, own, inner)) not in self._places:
            line = own or self._caller or inner
            function = line[0].co_name if line else ""
            self._places[key] = Place(layer or "", _text(line), function, _text(inner))
        return self._places[key]

    def named(self, tensors: Iterable[torch.Tensor]) -> tuple[Weight, ...]:
        """Return the trainable tensors as weights, with the names that their modules give them."""
        roots = (root for ref in self._roots if (root := ref()) is not None)
        names = {id(weight): name for root in roots for name, weight in root.named_parameters()}
        return tuple(
            Weight(names.get(id(each), "the weight"), TensorType.of(each).for_users)
            for each in tensors
            if id(each) in names or isinstance(each, torch.nn.Parameter)
        )

    def _name_of(self, innermost: FrameType) -> str:
        module = innermost.f_locals["self"]
        if id(module) not in self._names:
            frame: FrameType | None = innermost
            around = []
            while frame and id(frame) != self._outermost:
                around += [frame.f_locals["self"]] if frame.f_code is private.MODULE_CALL else []
                frame = frame.f_back
            outer = ""
            for each in reversed(around):
                if id(each) not in self._names:
                    self._names = self._names_in(each) | self._names
                    if outer and next(each.parameters(), None) is None:  # it is only a function
                        self._names[id(each)] = outer
                outer = self._names[id(each)]
        return self._names[id(module)]

    def _names_in(self, root: torch.nn.Module) -> dict[int, str]:
        found = dict(root.named_modules())
        if any(
            isinstance(m, torch.nn.DataParallel) and len(m.device_ids) > 1 for m in found.values()
        ):
            raise TypeError(
                "memsaver cannot follow nn.DataParallel into its threads. Call checkpoint_model on "
                "the module inside it, or use DistributedDataParallel."
            )
        self._roots.append(weakref.ref(root))
        return {id(module): _label(path, module) for path, module in found.items()}


def _label(path: str, module: torch.nn.Module) -> str:
    """Return a module's path, with its class if the path has only numbers, as in a `Sequential`."""
    kind = type(module).__name__
    return path if path.strip("0123456789.") else f"{kind} {path}".strip()


def _text(line: _Line | None) -> str:
    return source_line(line[0].co_filename, line[1]) if line else ""
