"""Parses and formats sizes in bytes, and parses budgets."""

import math
import numbers
import re
from dataclasses import dataclass
from decimal import Decimal

_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}

_SIZE = re.compile(r"(?P<number>[\d.,_]+(?:e[+-]?\d+)?)\s*(?P<unit>[a-z]*)")
_NUMBER = re.compile(r"(\d+(_\d+)*\.?\d*|\.\d+|\d{1,3}(,\d{3}){2,})(e[+-]?\d{1,2})?")
_FORMS = 'bytes as an int, a size such as "2GiB" or "500 MB", a share such as 0.25, or "device"'


@dataclass(frozen=True)
class Share:
    """A budget as a fraction of the plain peak."""

    fraction: float


@dataclass(frozen=True)
class FreeOnDevice:
    """A budget of whatever the device has free when the step is planned."""


Budget = int | Share | FreeOnDevice


def parse_bytes(text: str) -> int:
    """Read a size such as `"2GiB"` or `"500 mb"`. GB is 10**9 bytes and GiB is 2**30."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found:
        raise ValueError(f'cannot read {text!r} as a size: write it like "2GiB" or "500 MB"')
    number, unit = found["number"], found["unit"]
    if not _NUMBER.fullmatch(number):
        raise ValueError(
            f"the number in {text!r} is ambiguous: "
            'use a point for decimals and no separator for thousands, as in "1.5GiB"'
        )
    if unit and (f"{unit}ib" in _UNITS or f"{unit}b" in _UNITS):
        prefix = unit[0].upper()
        raise ValueError(
            f'the unit in {text!r} is ambiguous: write "{number}{prefix}iB" '
            f'(powers of 1024) or "{number}{prefix}B" (powers of 1000)'
        )
    if unit and unit not in _UNITS:
        raise ValueError(f"unknown unit in {text!r}: use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")
    size = Decimal(number.replace(",", "")) * _UNITS.get(unit, 1)
    if not unit and size != int(size):
        raise ValueError(f'{text!r} has no unit: write "{number}GiB", or a share as a float')
    if size < 1:
        raise ValueError(f"the size {text!r} must be at least one byte")
    return int(size)


def parse_budget(budget: object) -> Budget:
    """Parse any form of `budget=` into bytes, a `Share` or `FreeOnDevice`."""
    if isinstance(budget, str):
        text = budget.strip().lower()
        if text == "device":
            return FreeOnDevice()
        if re.fullmatch(r"[01]?\.\d+", text):
            return parse_budget(float(text))
        if re.fullmatch(r"\d+(\.\d+)?\s*%", text):
            return parse_budget(float(text[:-1]) / 100)
        try:
            return parse_bytes(budget)
        except ValueError as error:
            raise ValueError(f"unreadable budget: {error}") from None
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget={budget!r} is not a budget: pass {_FORMS}")
    if isinstance(budget, numbers.Integral):
        if int(budget) > 0:
            return int(budget)
    elif 0 < float(budget) <= 1:
        return Share(float(budget))
    raise ValueError(
        f"budget={budget!r} is out of range: bytes must be a positive int, "
        f"and a float is a share of the plain peak in (0, 1]. Pass {_FORMS}"
    )


def format_bytes(size: int, *, round_up: bool = False) -> str:
    """Format a size to about three digits. With `round_up`, the text parses to at least `size`."""
    power = min((max(size, 1).bit_length() - 1) // 10, 4)
    if power == 0:
        return f"{size} B"
    amount = size / 1024**power
    decimals = 0 if amount >= 100 else 1 if amount >= 10 else 2
    if round_up:
        amount = math.ceil(amount * 10**decimals) / 10**decimals
    return f"{amount:.{decimals}f} {' KMGT'[power]}iB"
