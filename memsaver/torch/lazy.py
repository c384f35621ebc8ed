"""`Lazy`: the class of an output that memsaver still follows after its call has returned.

That is a large output that has not been computed, such as logits, and anything made from one. It
is also an output from which another was computed, since the user may ask for its gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from memsaver.torch import private

_T: Any = torch.Tensor
_ASK_ABOUT_THE_TYPE = {
    *(_T.size, _T.dim, _T.numel, _T.stride, _T.storage_offset, _T.element_size, _T.get_device),
    *(_T.is_contiguous, _T.is_floating_point, _T.is_complex, _T.is_inference, _T.is_conj),
    *(_T.is_neg, _T.__len__, _T.__hash__, torch.numel, torch.is_floating_point, torch.is_complex),
}
# Every other property describes the tensor.
_PROPERTIES_WITH_VALUES = {
    getattr(_T, name).__get__
    for name in ("data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__")
}


class Follower(Protocol):
    """Does what is asked of the `Lazy` tensors of one call. See `following.py`."""

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return `func(*args, **kwargs)`, of whose arguments at least one is `Lazy`."""

    def fill(self, tensor: torch.Tensor) -> None:
        """Compute the tensor, if an op is about to read it unrecorded."""

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Follow a tensor of the class `Lazy` from now on, and return it."""


class Lazy(torch.Tensor):
    follower: Follower

    @classmethod
    @private.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.without_subclass_functions(), private.seen_by_the_profiler(False):
            is_property = getattr(func, "__name__", "") == "__get__"
            if func in _ASK_ABOUT_THE_TYPE or (is_property and func not in _PROPERTIES_WITH_VALUES):
                return func(*args, **kwargs)
            follower = among((args, kwargs))[0].follower
            if all(kind in (Lazy, torch.Tensor) for kind in types):
                return follower.apply(func, args, kwargs)
            args, kwargs = replaced((args, kwargs), _as_an_ordinary_tensor)
        return func(*args, **kwargs)  # the other class has its own way with functions

    @classmethod
    @private.hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve an op that comes from C++, as from TorchScript or from an extension."""
        with private.without_subclass_functions():
            for tensor in among((args, kwargs)):
                tensor.follower.fill(tensor)
            with private.without_python_dispatch():
                return func(*args, **kwargs or {})


def _as_an_ordinary_tensor(tensor: Lazy) -> torch.Tensor:
    return tensor.follower.apply(alias, (tensor,), {})


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor with the memory and the history of a computed one."""
    with torch.enable_grad():
        return tensor.view_as(tensor)


def among(arguments: Any) -> list[Lazy]:
    return [each for each in private.flatten(arguments)[0] if type(each) is Lazy]


def replaced(arguments: Any, replace: Callable[[Lazy], Any]) -> Any:
    return private.map_only(Lazy, replace, arguments)


def of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a `Lazy` tensor with this one's storage, and with no history or follower yet."""
    _watch_assignments()
    with private.without_python_dispatch():
        return private.with_class(Lazy, tensor)


@functools.cache
def _watch_assignments() -> Any:
    """`other.data = tensor` would hand an ordinary tensor a storage with no memory."""
    return private.before_data_is_assigned(
        lambda t: t.follower.fill(t) if type(t) is Lazy else None
    )


def without_history(tensor: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor with this one's storage, computed or not."""
    with private.without_python_dispatch():
        return tensor.detach()


def exchange(held: torch.Tensor, new: torch.Tensor) -> None:
    """Give the user's tensor the data, the history and the class of a new one."""
    private.swap_contents(held, new)
    follower = vars(held).pop("follower", None)
    held.__class__, new.__class__ = type(new), type(held)
    if follower:  # autograd may still hold the old contents
        follower.adopt(new)
