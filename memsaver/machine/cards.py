"""How much of a GPU's memory a process can have."""

import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Mapping

_MIB = 2**20


def withheld_bytes(card_bytes: int) -> int:
    """Return the most memory that TensorFlow leaves to CUDA on a card of this size.

    See `MinSystemMemory` in gpu_device.cc.
    """
    return 225 * _MIB if card_bytes < 2**31 else 1800 * _MIB


def withheld_by_jax(card_bytes: int, grows_by_default: bool) -> int:
    """Return the bytes of a card that JAX's allocator will not use, at least what CUDA may need."""
    share = _share_of_jax(grows_by_default)
    return max(int((1 - share) * card_bytes), withheld_bytes(card_bytes))


def _share_of_jax(grows_by_default: bool) -> float:
    """Return the largest share of a card that JAX's allocator may take.

    XLA writes a pool's policy as "START", "START+" or "START-CAP", in shares of the card. Only a
    preallocated BFC pool grows past its start (XLA's docs/gpu_bfc_growth.md).
    """
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()
    if allocator == "platform":  # it keeps no pool
        return 1.0
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    policy = next(filter(None, map(os.environ.get, names)), "0.75+" if grows_by_default else "0.75")
    is_bfc, flags = allocator in ("default", "bfc"), os.environ.get("XLA_FLAGS", "")
    if is_bfc and (by_flag := re.search(r"--xla_gpu_memory_fraction_policy=([\d.+-]+)", flags)):
        policy = by_flag[1]
    start, _, cap = re.sub(r"\+$", "-1", policy).partition("-")
    may_grow = (
        is_bfc
        and os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
        and not re.search(r"--xla_gpu_enable_nccl_user_buffers_in_default_space(?!=[fF0])", flags)
    )
    return float(cap if cap and may_grow else start)


def free_for_jax(
    statistics: Mapping[str, int], on_card_bytes: int | None, grows_by_default: bool
) -> int | None:
    """Return the bytes that JAX can still allocate, or `None` if neither JAX nor the driver says.

    `statistics` is a device's `memory_stats()`, and `on_card_bytes` what the driver reports as
    free. A growing pool may report the whole card as its limit, though CUDA and other processes
    hold part of it.
    """
    if not (limit := statistics.get("bytes_limit")):
        return on_card_bytes
    if (pool := statistics.get("pool_bytes")) is not None:
        if on_card_bytes is not None:
            limit = min(limit, pool + on_card_bytes)
        elif _share_of_jax(grows_by_default) >= 1:
            limit = max(pool, limit - withheld_bytes(limit))
    return limit - statistics.get("bytes_in_use", 0)


def pci_bus_id(cuda_index: int | None) -> str | None:
    """Return the PCI address of the card with this CUDA index, or `None` if it is not known.

    CUDA and `nvidia-smi` number cards differently, so the index alone does not identify one.
    """
    if cuda_index is None:
        return None
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    card, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    failed = cuda.cuDeviceGet(ctypes.byref(card), cuda_index) or cuda.cuDeviceGetPCIBusId(
        text, len(text), card
    )
    return None if failed else text.value.decode()


def free_bytes(pci_bus_id: str) -> int | None:
    """Return the card's free memory according to `nvidia-smi`, or `None` if that does not say."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits", f"--id={pci_bus_id}"]
    answer = subprocess.run([program, *query], capture_output=True, text=True).stdout.strip()
    return int(answer) * _MIB if answer.isdigit() else None  # "[N/A]" where memory is shared
