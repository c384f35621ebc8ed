"""Follows a call's `Lazy` outputs, so that a loss that is taken outside is planned with the rest.

An op on them is added to the call's recording. The ops run when a value or a gradient is needed.
"""

import contextlib
import functools
import threading
import weakref
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memsaver.torch import deferring, frontier, lazy, output_gradients, private
from memsaver.torch.autograd_graph import Edge, edge_of
from memsaver.torch.buffers import LEAST_LAZY_BYTES, Buffer, has_storage
from memsaver.torch.escapes import HOOKS, NEED_VALUES
from memsaver.torch.handover import Handover
from memsaver.torch.lazy import Lazy
from memsaver.torch.outputs import stored_beside, tensors_in
from memsaver.torch.recording import ChangedInput
from memsaver.torch.runs import Call

_T: Any = torch.Tensor
_NEED_VALUES = {*NEED_VALUES, lazy.alias, _T.item, _T.__bool__, _T.is_nonzero, torch.is_nonzero}
_NEED_VALUES |= {torch.equal, _T.equal, torch.allclose, _T.allclose, _T.record_stream}
_ON_THE_TENSOR_ITSELF = (lazy.alias, _T.data.__set__)
_BACKWARD = (_T.backward, torch.autograd.backward, torch.autograd.grad)
# Each handover computes the large outputs anew. After this many, as in a Python loop over tokens,
# they are computed once and kept.
_MOST_HANDOVERS = 12
_unsettled: "weakref.WeakSet[Follower]" = weakref.WeakSet()  # those with small values to compute


class Follower:
    """It lives as long as one of the call's `Lazy` tensors does."""

    def __init__(self, call: Call) -> None:
        self.call, self._thread = call, threading.get_ident()
        self._tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._sources: dict[Edge, torch.Tensor] = {}  # of the ops since the latest handover
        self._safe: set[int] = set()  # the inputs that no later write to a weight can reach
        self._needed: set[int] = set()  # the inputs that a waiting output is computed from
        self._handovers, self._is_busy = 0, False
        self._lock = threading.RLock()

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        vars(tensor)["follower"] = self
        self._tensors[id(tensor)] = tensor
        return tensor

    def _first_handover(self, result: Any) -> Handover:
        call, returned = self.call, tensors_in(result)
        self._safe = {*call.recording.allocated}
        # FSDP frees even frozen weights, and those of a teacher may follow a moving average.
        if call.takes_gradients and not call.planner.whole:
            self._safe |= call.recording.frozen
        stored = stored_beside(returned, call)
        return Handover(call, self, 0, returned, call.mode.sources, self._safe, stored)

    def plan_call(self, result: Any) -> None:
        """Plan the gradients of what a call returns, and run nothing."""
        run = self._first_handover(result).planned
        assert run
        run.plan()

    def finish_call(self, result: Any) -> list[Buffer]:
        """Hand over what a call returns, and return the buffers that are left uncomputed."""
        call, recording = self.call, self.call.recording
        with self._busy():
            handover = self._first_handover(result)
            before = {value: recording.known.get(value) for value in handover.kept}
            self._complete(handover)
            if handover.is_put_off:
                recording.seal()
                self._leave_unsettled()
            waiting = handover.waiting
            del handover
            # C++ may hold a tensor that could not be made `Lazy`.
            followed = Counter(map(call.buffers.of, self._live()))
        self._first_values = len(recording.types)
        self._unused = weakref.finalize(self, _drop_copies, weakref.ref(recording), before)
        # A plan that is made for the backward pass may start from the copies.
        call.before_backward += [self._unused.detach, _weakly(self.settle)]
        call.after_backward.append(_weakly(self._tidy))
        return [each for each in waiting if private.count_users(each.storage) == followed[each]]

    def _complete(self, handover: Handover) -> None:
        handover.run()
        self._safe.update(handover.kept)
        if not handover.is_put_off:
            self._needed |= frontier.inputs_for(self.call.recording, handover.waiting)
        self._handovers += 1

    def _live(self) -> list[Lazy]:
        return [tensor for tensor in self._tensors.values() if type(tensor) is Lazy]

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Mark memsaver's own work, which handles uncomputed tensors with care."""
        with self._lock, private.without_subclass_functions():
            before, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = before

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_busy and deferring.current() in (None, self.call.mode):
            return func(*args, **kwargs)
        if func in _BACKWARD:
            return _backward(func, args, kwargs)
        if func in HOOKS:
            if self.call.scope.has(args[0].grad_fn):
                self.hand_over()
            return output_gradients.add_hook(self.call, func, *args, **kwargs)
        tensors = lazy.among((args, kwargs))
        if func in _NEED_VALUES or not _can_be_recorded(func, args, kwargs):
            _hand_over_each(tensors)
            if func in _NEED_VALUES and func not in _ON_THE_TENSOR_ITSELF:  # some refuse a subclass
                args, kwargs = lazy.replaced((args, kwargs), lazy.alias)
            return func(*args, **kwargs)
        # An op joins one recording: that of its largest operand that is still to be computed.
        pending = [tensor for tensor in tensors if _follower_of(tensor)._is_pending(tensor)]
        if not pending:
            return func(*args, **kwargs)
        largest = _follower_of(max(pending, key=lambda tensor: tensor.nbytes))
        chosen = largest if largest._may_record() else None
        _hand_over_each([tensor for tensor in pending if tensor.follower is not chosen])
        return chosen._record(func, args, kwargs) if chosen else func(*args, **kwargs)

    def _is_pending(self, tensor: torch.Tensor) -> bool:
        return bool(self.call.buffers.of(tensor)) or self.call.scope.has(tensor.grad_fn)

    def _may_record(self) -> bool:
        # Autograd numbers the nodes of each thread apart.
        is_here = threading.get_ident() == self._thread and not private.running_node()
        is_free = not (deferring.current() or private.what_forbids_deferring())
        return is_here and is_free and self._handovers < _MOST_HANDOVERS

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call, scope, has_gradients = self.call, self.call.scope, torch.is_grad_enabled()
        self._unused.detach()
        self._leave_unsettled()
        with self._busy(), _as_outside_inference(has_gradients):
            for each in private.tensors_among((args, kwargs)) if has_gradients else ():
                if each.grad_fn and not scope.has(scope.resolved(edge_of(each))[0]):
                    self._sources[edge_of(each)] = each
            spans, first_value = [*scope.spans[-1:]], len(call.recording.types)
            count = len(scope.spans)
            call.buffers.as_lazy = lambda tensor: self.adopt(lazy.of(tensor))
            try:
                found = call.record(functools.partial(func, *args, **kwargs))
            finally:
                call.buffers.as_lazy = None
                self._safe.update(value for value in call.recording.known if value >= first_value)
                call.leave()
            made = private.tensors_among(found)
            if any(type(each) is not Lazy and scope.has(each.grad_fn) for each in made):
                scope.spans[count - 1 :] = spans  # its hooks would go unseen, so the engine runs it
        if any(buffer.target is not None for buffer in call.buffers.deferred.values()):
            self.hand_over()
        return found

    def _leave_unsettled(self) -> None:
        _watch_optimizers()
        _unsettled.add(self)

    def hand_over(
        self,
        needed: Sequence[torch.Tensor] = (),
        losses: Sequence[torch.Tensor] | None = None,
        *,
        may_attach: bool = True,
    ) -> None:
        """Compute the needed tensors and all small ones. `losses` are about to get gradients."""
        call = self.call
        buffers = {buffer for tensor in needed if (buffer := call.buffers.of(tensor))}
        may_attach &= threading.get_ident() == self._thread and not private.is_inside_autograd()
        has_history = may_attach and any(call.scope.has(t.grad_fn) for t in needed)
        if needed and not (buffers or has_history):
            return
        with self._busy(), _as_outside_inference(False), private.without_modes():
            call.recording.unseal()
            sources: Any = dict(ChainMap(self._sources, *(each.sources for each in call.passes)))
            options: Any = {"needed": buffers, "losses": losses, "may_attach": may_attach}
            self._complete(
                Handover(call, self, self._handovers, self._live(), sources, self._safe, **options)
            )
            call.leave()
        if may_attach:
            self._sources = {}
        _unsettled.discard(self)

    def fill(self, tensor: torch.Tensor) -> None:
        with self._lock:
            if not self._is_busy and self.call.buffers.of(tensor):
                self.hand_over([tensor], may_attach=False)

    def settle(self) -> None:
        """Make sure that no output depends on a weight as it is now."""
        if self in _unsettled and not self._is_busy:
            try:
                with contextlib.suppress(ChangedInput):  # it is raised again if an output is read
                    self.hand_over(losses=())
            finally:
                _unsettled.discard(self)

    def _tidy(self) -> None:
        """Let go of what only a backward pass needs, as dropout's masks, once none can come."""
        call = self.call
        if not call.passes and not call.saved.handles:
            stale = [v for v in call.recording.known if v < self._first_values]
            call.recording.forget(value for value in stale if value not in self._needed)
            call.saved.real.clear()


def _follower_of(tensor: Lazy) -> Follower:
    assert isinstance(tensor.follower, Follower)
    return tensor.follower


def _by_follower(tensors: Sequence[Lazy]) -> dict[Follower, list[Lazy]]:
    found: dict[Follower, list[Lazy]] = {}
    for tensor in tensors:
        found.setdefault(_follower_of(tensor), []).append(tensor)
    return found


def _hand_over_each(tensors: Sequence[Lazy]) -> None:
    for follower, own in _by_follower(tensors).items():
        follower.hand_over(own)


def _backward(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    losses = lazy.among(args[0])
    inputs = lazy.among(args[1] if func is torch.autograd.grad else kwargs.get("inputs"))
    for follower, own in _by_follower([*losses, *inputs]).items():
        mine = [tensor for tensor in own if any(tensor is loss for loss in losses)]
        if follower in _unsettled or any(follower.call.scope.has(t.grad_fn) for t in own):
            follower.hand_over(losses=() if inputs else mine)
    _hand_over_each(
        lazy.among([kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")])
    )
    calls = {id(tensor): _follower_of(tensor).call for tensor in inputs}
    return output_gradients.backward(func, args, kwargs, calls)


def _can_be_recorded(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return false if the call writes an ordinary tensor, or reads one that is soon to change."""
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None) or ""
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_in_place |= name.startswith(("__set", "__i"))  # as in `+=`
    if (is_in_place and not (args and type(args[0]) is Lazy)) or kwargs.get("out") is not None:
        return False
    tensors = private.tensors_among((args, kwargs))
    if not all(map(has_storage, tensors)) or any(map(deferring.has_its_own_ops, tensors)):
        return False
    large = (t for t in tensors if t.requires_grad and t.nbytes > LEAST_LAZY_BYTES)
    has_a_large_weight = any(isinstance(private.base_of(t), torch.nn.Parameter) for t in large)
    return not (has_a_large_weight or module.startswith("torch.distributed"))


@contextlib.contextmanager
def _as_outside_inference(has_gradients: bool) -> Iterator[None]:
    """Leave `inference_mode`, whose tensors have no version to check."""
    is_inside = torch.is_inference_mode_enabled()
    leaving = torch.inference_mode(False) if is_inside else contextlib.nullcontext()
    with leaving, torch.set_grad_enabled(has_gradients):
        yield


def _weakly(method: Any) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)
    return lambda: (found := reference()) and found()


def _drop_copies(recording: weakref.ref, before: dict[int, torch.Tensor | None]) -> None:
    """Free what was kept for outputs that the user has dropped unread."""
    if own := recording():
        own.forget(before)
        for value, tensor in before.items():
            if tensor is not None:
                own.allocated.discard(value)
                own.set_known(value, tensor, is_allocated=False)
        own.close()


def hand_over_small_outputs(tensors: Sequence[Lazy]) -> None:
    for follower in _by_follower(tensors):
        if follower in _unsettled:
            follower.hand_over()


def settle_earlier_calls() -> None:
    """Compute their small results, each of which would otherwise hold all that its call keeps."""
    for follower in list(_unsettled):
        if not follower.call.recording.is_sealed and follower._thread == threading.get_ident():
            follower.settle()


@functools.cache
def _watch_optimizers() -> None:
    def settle_all(*_: Any) -> None:
        for follower in list(_unsettled):
            follower.settle()

    register_optimizer_step_pre_hook(settle_all)
