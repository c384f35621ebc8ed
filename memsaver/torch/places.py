"""Finds the module and the user's own line from which an op is called."""

import functools
import os
import sys
import sysconfig
from types import FrameType

import torch

from memsaver.machine.step import Place, source_line
from memsaver.torch import private

_OURS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_INSTALLED = tuple(sysconfig.get_paths()[name] + os.sep for name in ("purelib", "stdlib"))
_OWN, _LIBRARY, _USER = range(3)


@functools.lru_cache(4096)
def _author(path: str) -> int:
    return _OWN if path.startswith(_OURS) else _LIBRARY if path.startswith(_INSTALLED) else _USER


class Places:
    """Locates the ops of one call."""

    def __init__(self, root: torch.nn.Module | None) -> None:
        self._outermost = 0
        self._names = {} if root is None else self._names_in(root)
        self._places: dict[tuple, Place] = {}

    def stop_at(self, outermost: FrameType | None) -> None:
        """Look no further out than the frame that makes the call."""
        self._outermost = id(outermost)  # the frame itself would hold the caller's tensors

    def here(self) -> Place:
        """Return the innermost module that is running, and its line that calls the op.

        That is the user's own line if one is in or around that module, or else a library's.
        """
        frame: FrameType | None = sys._getframe(1)
        module, line, author = None, None, _OWN
        while frame and id(frame) != self._outermost and (module is None or line is None):
            code = frame.f_code
            if code is private.MODULE_CALL and module is None:
                module = self._name_of(frame)
            elif _author(code.co_filename) > author:
                line, author = (code.co_filename, frame.f_lineno), _author(code.co_filename)
            frame = frame.f_back
        if (key := (module, line)) not in self._places:
            self._places[key] = Place(module or "", source_line(*line) if line else "")
        return self._places[key]

    def _name_of(self, innermost: FrameType) -> str:
        module = innermost.f_locals["self"]
        if id(module) not in self._names:
            frame: FrameType | None = innermost
            around = []
            while frame and id(frame) != self._outermost:
                around += [frame.f_locals["self"]] if frame.f_code is private.MODULE_CALL else []
                frame = frame.f_back
            for each in reversed(around):
                if id(each) not in self._names:
                    self._names = self._names_in(each) | self._names
        return self._names[id(module)]

    @staticmethod
    def _names_in(root: torch.nn.Module) -> dict[int, str]:
        found = dict(root.named_modules())
        if any(
            isinstance(m, torch.nn.DataParallel) and len(m.device_ids) > 1 for m in found.values()
        ):
            raise TypeError(
                "memsaver cannot follow nn.DataParallel into its threads. Call checkpoint_model on "
                "the module inside it, or use DistributedDataParallel."
            )
        return {id(module): name or type(module).__name__ for name, module in found.items()}
