"""The function mode that catches what reaches a tensor's data or history without calling an op."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from memsaver.torch import private, recurrent
from memsaver.torch.buffers import has_storage
from memsaver.torch.deferring import Deferring

_T: Any = torch.Tensor
_READS = {_T.tolist, _T.__repr__, _T.__format__, _T.__reduce_ex__, _T.__deepcopy__, _T.__array__}
_READS |= {torch.tensor, _T.new_tensor, torch.tensor_split, _T.tensor_split}
# Whoever calls one of these may also write to the memory, at any time.
_SHARES = {_T.numpy, _T.data_ptr, _T.untyped_storage, _T.storage, _T.__dlpack__, _T.share_memory_}
_SHARES |= {_T.apply_, _T.map_, _T.__cuda_array_interface__.__get__}
_HOOKS = (_T.register_hook, _T.retain_grad)
# Each of these reads a tensor of lengths or of indices straight from its memory.
_READ_THEIR_INTEGERS = {
    *(torch._pack_padded_sequence, torch._pad_packed_sequence, torch.ctc_loss),
    *(torch.nn.functional.ctc_loss, torch.narrow, _T.narrow, *recurrent.FUNCTIONS),
}


class Escapes(TorchFunctionMode):
    def __init__(self, deferring: Deferring) -> None:
        super().__init__()
        self.deferring = deferring
        self.hooked: list[Any] = []  # the autograd nodes of tensors that were given a hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS or func in _SHARES or func in _READ_THEIR_INTEGERS:
            self._make_real(func, args, kwargs)
            if func in recurrent.FUNCTIONS and (found := recurrent.in_segments(func, *args)):
                return found
        elif func in _HOOKS:
            self.hooked.append(args[0].grad_fn)
        return func(*args, **kwargs)

    def _make_real(self, func: Any, args: Any, kwargs: Any) -> None:
        tensors = [x for x in private.flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
        if func in _READ_THEIR_INTEGERS or func in (torch.tensor_split, _T.tensor_split):
            tensors = [tensor for tensor in tensors[1:] if not tensor.is_floating_point()]
        elif func is _T.new_tensor:
            tensors = tensors[1:]
        with self.deferring.paused():
            self.deferring.make_real(tensors)
            if (
                func in _SHARES
                and not isinstance(args[0], torch.nn.Parameter)
                and has_storage(args[0])
            ):
                self.deferring.buffers.before_write(args[0], is_made_now=False)
