"""Device names, usable memory and measurements, which all frameworks share."""

import re
from dataclasses import dataclass

_USABLE_SHARE = 0.8  # of free memory; the rest is for fragmentation and prediction error


@dataclass(frozen=True)
class Measurement:
    """The highest peak and the median time over the runs."""

    peak_bytes: int  # above what was resident before the step, results included
    seconds: float


def read_device(name: str) -> str:
    """Normalize a device's name, such as "gpu" or "/device:GPU:1", to the form "GPU:1"."""
    found = re.fullmatch(r"/?(?:device:)?(cpu|gpu)(?::(\d+))?", str(name).strip().lower())
    if not found:
        raise ValueError(f'unknown device={name!r}: use "CPU" or "GPU"')
    return f"{found[1].upper()}:{found[2] or 0}"


def usable_bytes(free_bytes: int) -> int:
    return max(int(_USABLE_SHARE * free_bytes), 1)
