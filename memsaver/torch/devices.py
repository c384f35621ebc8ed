"""Reads the kind and the free memory of PyTorch's devices, and models their allocators.

The paths for CUDA and MPS follow PyTorch's source, and have not run on such a device.
"""

import functools
import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from memsaver.machine import host
from memsaver.machine.accelerators import accelerator_named
from memsaver.machine.costs import Target
from memsaver.machine.devices import usable_bytes
from memsaver.machine.runtime import Runtime, Simulated

# CUDACachingAllocator.cpp rounds each size up to the first. It splits a large block only if more
# than the second would be left, so a tensor can take that much more than it asks for.
_BLOCK_BYTES, _UNSPLIT_BYTES = 512, 2**20
_MARGIN = 0.02  # of a budget, for the small scratch of kernels that `kernels.py` does not list
_ISSUE_SECONDS = 8e-6  # to call an op and its views from Python, as timed in loops on a CPU
_CONTEXT_BYTES = 2**30  # an allowance for CUDA's context and its libraries, which no tensor can use
STATE_PER_WEIGHT = 2  # Adam's two moments


def name_of(device: torch.device) -> str:
    is_host = device.type in ("cpu", "meta")
    return "CPU:0" if is_host else f"GPU:{device.index or 0}"


def index_of(name: str) -> int:
    return int(name.partition(":")[2])


def is_present(name: str) -> bool:
    return name.startswith("CPU") or index_of(name) < torch.accelerator.device_count()


@functools.cache
def target_of(name: str) -> Target:
    if name.startswith("CPU"):
        # Its products and convolutions are MKL's and oneDNN's.
        return Target(onednn=True, issue_seconds=_ISSUE_SECONDS)
    is_cuda = is_present(name) and torch.cuda.is_available()
    card = torch.cuda.get_device_name(index_of(name)) if is_cuda else None
    return Target(is_gpu=True, accelerator=accelerator_named(card), issue_seconds=_ISSUE_SECONDS)


def allocated_bytes(size: int, target: Target) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES if target.is_gpu else size


@dataclass(frozen=True)
class Eager(Runtime):
    """PyTorch runs ops one by one, and frees each tensor at once."""

    caches_blocks: bool  # as an accelerator's allocator does

    def most_bytes(self, run: Simulated, peak_bytes: int) -> int:
        return peak_bytes + self.margin_bytes(run, peak_bytes)

    def margin_bytes(self, run: Simulated, peak_bytes: int) -> int:
        alive = run.timeline.alive_at(run.timeline.peak_position) if self.caches_blocks else ()
        large = sum(run.graph.values[life.value].bytes > _UNSPLIT_BYTES for life in alive)
        return int(_MARGIN * peak_bytes) + large * _UNSPLIT_BYTES

    def first_aim(self, budget_bytes: int) -> int:
        return int(budget_bytes / (1 + _MARGIN))


def free_bytes(name: str, weights: Iterable[torch.Tensor]) -> int:
    """Return what a step may allocate, less the state that an optimizer has yet to create."""
    if not is_present(name):
        raise ValueError('budget="device" needs the device, and it is not here: give a size')
    index = index_of(name)
    if name.startswith("CPU"):
        free = min(host.free_by_each_limit())
    elif torch.backends.mps.is_available():
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    else:
        on_card, card_bytes = torch.accelerator.get_memory_info(index)
        reserved = torch.accelerator.memory_reserved(index)
        share = (
            torch.cuda.get_per_process_memory_fraction(index) if torch.cuda.is_available() else 1
        )
        free = min(
            on_card + reserved, int(share * card_bytes)
        ) - torch.accelerator.memory_allocated(index)
    return usable_bytes(free - missing_state_bytes(weights))


def withheld_bytes(card_bytes: int) -> int:
    return min(_CONTEXT_BYTES, card_bytes)


def missing_state_bytes(weights: Iterable[torch.Tensor]) -> int:
    """Return the room to leave for the optimizer's state of those weights that have none yet."""
    optimizers = (
        each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)
    )
    served = {id(weight) for each in optimizers for weight in getattr(each, "state", ())}
    return STATE_PER_WEIGHT * sum(weight.nbytes for weight in weights if id(weight) not in served)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("DefaultCPUAllocator", "MPS backend out of memory", "bad_alloc")
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or any(sign in str(error) for sign in signs)
        or str(error) == "could not create a primitive"  # oneDNN, with no room for a kernel
    )
