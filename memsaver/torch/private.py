"""Holds every use of a private API of PyTorch."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

if torch.__version__ < "2.11":  # a `TorchVersion`, which compares as a version
    raise ImportError(f"memsaver needs PyTorch 2.11 or later, and this is {torch.__version__}")

_C: Any = torch._C

DispatchMode = _python_dispatch.TorchDispatchMode
OpOverload = torch._ops.OpOverload
flatten, map_only = _pytree.tree_flatten, _pytree.tree_map_only
without_function_modes = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
without_python_dispatch = _C._DisableTorchDispatch
without_dispatch_modes = _python_dispatch._disable_current_modes
with_class = torch.Tensor._make_subclass
storage_address: Callable[[torch.Tensor], int] = _C._storage_address
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
hidden_from_dynamo = torch._disable_dynamo
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
CTC_LOSS = torch.ops.aten._ctc_loss.default
CTC_LOSS_GRADIENT = torch.ops.aten._ctc_loss_backward.default
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default
PACKING = torch._pack_padded_sequence, torch._pad_packed_sequence
FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")
MODULE_CALL = torch.nn.Module._call_impl.__code__


def tensors_among(nest: Any) -> list[torch.Tensor]:
    return [each for each in flatten(nest)[0] if isinstance(each, torch.Tensor)]


def convolves_by_patches(
    images: Sequence[int], weight: Sequence[int], dtype: torch.dtype, *settings: Any
) -> bool:
    """Return whether a CPU would take one of ATen's own kernels for a convolution, not a library's.

    `settings` are the op's arguments from `stride` to `groups`.
    """
    with without_dispatch_modes():
        operands = (torch.empty((), dtype=dtype, device="cpu").expand(s) for s in (images, weight))
        return _C._select_conv_backend(*operands, None, *settings, None).name.startswith("Slow")


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Take a dispatch mode off the stack for a while, with any that were entered after it."""
    popped = []
    while mode in dispatch_modes():
        popped.append(_python_dispatch._pop_mode())
    try:
        yield
    finally:
        for each in reversed(popped):
            _python_dispatch._push_mode(each)


def schema_of(op: Any) -> Any:
    return op._schema


@functools.cache
def is_composite(op: Any) -> bool:
    """Return whether an op only calls others. A mode sees such an op where autograd is off."""
    return op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd)


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def overload_name(op: Any) -> str:
    return op._overloadname


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Give each of two Python objects the other's data and history."""
    _C._swap_tensor_impl(first, second)


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor of the same memory and version, which `tensor.data = x` leaves alone."""
    with with_autograd():
        return tensor.detach()


def snapshot_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a copy that takes memory only once either is written, if the storage allows that."""
    with contextlib.suppress(RuntimeError):  # as for shared memory
        # A storage that NumPy can write is not resizable.
        return torch._lazy_clone(tensor.detach()) if tensor.untyped_storage().resizable() else None
    return None


def before_data_is_assigned(see: Callable[[torch.Tensor], None]) -> Any:
    """Have `other.data = tensor` call `see(tensor)` if that is of a subclass. Keep the result.

    The assignment asks no subclass, but it does call this one op.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        see(source)
        return decomposed(op, (target, source), {})

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def storage_without_memory(size_bytes: int, device: torch.device) -> Any:
    """Return a storage that has a size, so that views of it can be taken, but a null pointer."""
    return _C._construct_storage_from_data_pointer(0, device, size_bytes)


def forbid_pointer_access(tensor: torch.Tensor) -> None:
    """Make an extension that asks for the tensor's pointer raise an error, and not crash."""
    _C._set_throw_on_mutable_data_ptr(tensor)


def address_of(storage: Any) -> int:
    return storage._cdata


def count_users(storage: Any) -> int:
    """Return how many tensors have this storage, which its Python object holds once by itself."""
    return _C._storage_Use_Count(storage._cdata) - 1


def move_memory(source: torch.Tensor, storage: Any, holders: Iterable[Any]) -> int:
    """Give the source's memory to the tensors that have a storage, and return their new address.

    PyTorch 2.11 cannot change a storage's pointer. There, each of `holders` gets another storage.
    """
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(source.untyped_storage())
        return address_of(storage)
    for held in holders:
        if held is not None and storage_address(held) == address_of(storage):
            with (
                torch.inference_mode(held.is_inference()),
                without_dispatch_modes(),
            ):
                real = torch.empty(0, dtype=held.dtype, device=held.device)
                real.set_(
                    source.untyped_storage(), held.storage_offset(), held.shape, held.stride()
                )
                _C._set_conj(real, held.is_conj())
                _C._set_neg(real, held.is_neg())
                held.data = real
    if count_users(storage):
        raise RuntimeError(
            "a tensor of the planned call was kept in a way that memsaver cannot follow on this "
            "PyTorch, and has no values. Upgrade to 2.13, or make that tensor outside the call."
        )
    return storage_address(source)


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Run ops exactly as they are named: with no autocast, autograd or function mode."""
    with _C._DisableAutocast(), torch.no_grad(), _C.DisableTorchFunction():
        yield


_profiled = threading.local()


@contextlib.contextmanager
def seen_by_the_profiler(is_seen: bool) -> Iterator[None]:
    """Show the ops in this block to a running profiler, or hide them from it.

    With `record_shapes` it keeps a weak reference to each operand, and `swap_contents` refuses such
    a tensor. So it sees the ops only when they run, and not when they are recorded.
    """
    was_seen = getattr(_profiled, "is_seen", True)
    if not _C._autograd._profiler_enabled():
        yield
        return
    _profiled.is_seen = is_seen
    _C._autograd._enable_record_function(is_seen)
    try:
        yield
    finally:
        _profiled.is_seen = was_seen
        _C._autograd._enable_record_function(was_seen)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_dispatch_modes(), without_function_modes():
        yield


def with_function_modes() -> Any:
    return _C._EnableTorchFunction()


def without_autocast() -> Any:
    return _C._DisableAutocast()


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients, also inside a dispatch mode, where autograd's dispatch keys are off."""
    keys = _C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def replaying_views() -> Any:
    """Make the gradient of a write to a view repeat the view's own ops, and not `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


@functools.cache
def _fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def on_fake_tensors() -> Iterator[None]:
    """Make tensors that have shapes, strides and devices, but no data, and run ops on those."""
    with without_dispatch_modes(), plain_kernels(), _fake_mode():
        yield


def what_forbids_deferring() -> str | None:
    """Return the name of a tracer or a transform that is running, if one is."""
    if _C._are_functorch_transforms_active():
        return "a transform of torch.func"
    if torch.jit.is_tracing() or any(mode.is_infra_mode() for mode in dispatch_modes()):
        return "a tracer, such as that of torch.export"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return None if _C._autograd._saved_tensors_hooks_is_enabled() else "disabled autograd hooks"


def innermost_pack_hook() -> Any:
    return (_C._autograd._top_saved_tensors_default_hooks(True) or [None])[0]


def number_of(node: Any) -> int:
    """Return an autograd node's place in the order of creation. A leaf's is the highest."""
    return node._sequence_nr()


def expected_gradients(node: Any) -> Sequence[Any]:
    """Return the `shape`, `dtype` and `device` of each gradient that an autograd node takes."""
    return node._input_metadata


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` that a node is for, or `None` for a node of PyTorch's own."""
    return getattr(node, "_forward_cls", None)


def has_hooks(node: Any) -> bool:
    return bool(_hooks_of(node.register_hook) or prehooks_of(node))


def prehooks_of(node: Any) -> list[Any]:
    return _hooks_of(node.register_prehook)


def _hooks_of(register: Any) -> list[Any]:
    """A new hook's handle leads to the table of all of them."""
    handle = register(print)
    found = list(handle.hooks_dict_ref().values())
    handle.remove()
    return found[:-1]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def saves_tensors(node: Any) -> bool:
    kind: Any = type(node)
    return _has_saved_tensors(kind)


@functools.cache
def _has_saved_tensors(kind_of_node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind_of_node))


def edge_behind_ddp(node: Any, slot: int) -> tuple[Any, int] | None:
    """Return where a gradient goes next, if the node is one that DDP puts on a model's outputs.

    That node only passes gradients on, except in the first step of a static graph.
    """
    if function_of(node) is not torch.nn.parallel.distributed._DDPSink:
        return None
    ddp = node.ddp_weakref()
    if ddp is None or ddp.static_graph:
        return None
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    has_an_edge = node.needs_input_grad[1:]  # its first input is the DDP module
    return edges[sum(has_an_edge[:slot])] if has_an_edge[slot] else None


def is_for_a_tensor(expected: Any) -> bool:
    """Return false for one of `expected_gradients` that has no dtype, and so is no tensor's."""
    try:
        return expected.dtype is not None
    except RuntimeError:
        return False


def is_fsdp_s_hook(hook: Any) -> bool:
    """Return whether it is the hook by which FSDP learns that a backward pass has begun."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")


def is_inside_autograd() -> bool:
    """Return whether a backward pass is running, or the `forward` of an `autograd.Function`."""
    is_in_a_function = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_a_function or _C._current_graph_task_id() != -1


def running_node() -> Any:
    return _C._current_autograd_node()


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    if _C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def compiled_by_inductor(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Any:
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    # Without the option, a fused kernel skips the rounding between ops of 16 bits.
    graph = make_fx(function, tracing_mode="fake")(*inputs)
    return compile_graph(graph, list(inputs), {"emulate_precision_casts": True})


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Yield a list that in the end gets the bytes of each CPU allocation, and minus each free."""
    from torch.autograd import profiler_legacy

    sizes: list[int] = []
    with warnings.catch_warnings(action="ignore"):  # the newer profiler is slow to start and stop
        config = profiler_legacy.profile(profile_memory=True).config()
    _C._autograd._enable_profiler_legacy(config)
    try:
        yield sizes
    finally:
        events = [event for thread in _C._autograd._disable_profiler_legacy() for event in thread]
        events = [event for event in events if event.kind() == "memory_alloc"]
        sizes += [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]
