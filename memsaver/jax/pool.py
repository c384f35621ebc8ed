"""Works out how much of a GPU the pool of JAX's allocator may take, from its settings."""

import os
import re
from collections.abc import Mapping

from memsaver.machine import cards


def withheld_bytes(card_bytes: int, grows_by_default: bool) -> int:
    """Return the bytes of a GPU that JAX's allocator will not use.

    The result is never less than the allowance for CUDA's own memory.
    """
    share = _largest_share(grows_by_default)
    return max(int((1 - share) * card_bytes), cards.withheld_bytes(card_bytes))


def _largest_share(grows_by_default: bool) -> float:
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


def free_bytes(
    statistics: Mapping[str, int], on_card_bytes: int | None, grows_by_default: bool
) -> int | None:
    """Return the bytes that JAX can still allocate, or `None` if neither JAX nor the driver says.

    `statistics` is a device's `memory_stats()`, and `on_card_bytes` what the driver reports as
    free. A growing pool may report the whole card as its limit, though CUDA and other processes
    hold part of it.
    """
    if not (limit := statistics.get("bytes_limit")):
        return on_card_bytes
    if (pooled := statistics.get("pool_bytes")) is not None:
        if on_card_bytes is not None:
            limit = min(limit, pooled + on_card_bytes)
        elif _largest_share(grows_by_default) >= 1:
            limit = max(pooled, limit - cards.withheld_bytes(limit))
    return limit - statistics.get("bytes_in_use", 0)
