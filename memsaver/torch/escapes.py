"""The function mode that catches what reaches a tensor's data or history without calling an op."""

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from memsaver.torch import private, recurrent
from memsaver.torch.buffers import has_storage
from memsaver.torch.deferring import Deferring

_T: Any = torch.Tensor
_READS = {_T.tolist, _T.__repr__, _T.__format__, _T.__reduce_ex__, _T.__deepcopy__, _T.__array__}
_READS |= {torch.tensor, _T.new_tensor, torch.tensor_split, _T.tensor_split}
_READS |= {_T.__float__, _T.__int__, _T.__index__}  # as `torch.Tensor([loss])` calls them
_READS.add(_T.data.__set__)  # it hands the storage to another tensor, with no op
_READ_A_LIST = (torch.as_tensor, torch.asarray)
# Whoever calls one of these may also write to the memory, at any time.
_SHARES = {_T.numpy, _T.data_ptr, _T.untyped_storage, _T.storage, _T.__dlpack__, _T.share_memory_}
_SHARES |= {_T.apply_, _T.map_, _T.__cuda_array_interface__.__get__}
NEED_VALUES = _READS | _SHARES
_IS_NESTED, _ENCODER = _T.is_nested.__get__, torch.nn.TransformerEncoder.forward.__code__
HOOKS = (_T.register_hook, _T.retain_grad)
_CTC_LOSSES = (torch.ctc_loss, torch.nn.functional.ctc_loss)
# Each of these reads a tensor of lengths or of indices straight from its memory.
_READ_THEIR_INTEGERS = {
    *private.PACKING,
    *_CTC_LOSSES,
    *recurrent.FUNCTIONS,
    torch.narrow,
    _T.narrow,
}


class Escapes(TorchFunctionMode):
    def __init__(self, deferring: Deferring) -> None:
        super().__init__()
        self.deferring = deferring
        self.hooked: list[Any] = []  # the autograd nodes of tensors that were given a hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _T.tolist and args[0].is_meta:
            with self.deferring.paused():
                return self.deferring.made_up(args)[0].tolist()
        reads_a_list = func in _READ_A_LIST and args and isinstance(args[0], list | tuple)
        if reads_a_list or func in NEED_VALUES or func in _READ_THEIR_INTEGERS:
            self._make_real(func, args, kwargs)
            if func in recurrent.FUNCTIONS and (found := recurrent.in_segments(func, *args)):
                return found
            if func in _CTC_LOSSES:  # with its lengths as numbers, its results' shapes are known
                with self.deferring.paused():
                    lengths = [torch.as_tensor(each).flatten().tolist() for each in args[2:4]]
                args = (*args[:2], *lengths, *args[4:])
        elif func in HOOKS:
            self.hooked.append(args[0].grad_fn)
        elif func == _IS_NESTED and (frame := sys._getframe(1)).f_code is _ENCODER:
            _zero_padding_as_plain(frame.f_locals)
        return func(*args, **kwargs)

    def _make_real(self, func: Any, args: Any, kwargs: Any) -> None:
        tensors = private.tensors_among((args, kwargs))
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


def _zero_padding_as_plain(names: dict[str, Any]) -> None:
    """Give an `nn.TransformerEncoder` the result of its fast path, which any function mode stops.

    That path is for a frozen encoder, and leaves zeros at padded positions. `names` are the local
    variables of its `forward`, which asks `is_nested` only if the conditions before that hold.
    """
    layers, x, padding = names["self"].layers, names["src"], names["src_key_padding_mask"]
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layers[0].parameters()))
    if trains or x.is_nested or names["mask"] is not None or torch.is_autocast_enabled():
        return

    def zeroed(module: Any, args: Any, output: torch.Tensor | None) -> torch.Tensor | None:
        handle.remove()
        return output if output is None else output.masked_fill(padding.bool()[..., None], 0)

    handle = layers[-1].register_forward_hook(zeroed, always_call=True)
