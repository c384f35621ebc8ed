"""Sizes that hold for any input: products of numbers and of sizes that only the run will tell.

An unknown size is a prime above 2**64, as `Splittable` asks. A tensor that carries sizes is an
array of such Python integers.

Two unknown sizes that meet in a broadcast are usually equal, but either may be 1 in some call. So
they stay apart, and share a *nominal* size. The search sees only nominal sizes, and so can cut both
in one loop. The loop is built from the real ones (see `spans.py`).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from memsaver.tf.splitting import formulas
from memsaver.tf.splitting.formulas import Size

Dims = tuple[int, ...]

_FIRST_UNKNOWN = 2**64


def is_known(size: int) -> bool:
    return abs(size) < _FIRST_UNKNOWN


def all_known(array: np.ndarray) -> bool:
    return all(map(is_known, array.flat))


@dataclass(frozen=True)
class Measured:
    """An axis of a value that always exists whole, and so can be asked for its size."""

    value: int
    axis: int


@dataclass(frozen=True)
class Derived:
    """A size that the run computes from older ones."""

    formula: Callable[..., Size]
    operands: tuple[int, ...]


class Sizes:
    """The unknown sizes of a step, oldest first, and what is known of them."""

    def __init__(self) -> None:
        self.unknown: dict[int, Measured | Derived] = {}
        self.checks: list[tuple[int, int]] = []  # pairs that the step must find equal
        self._planned: dict[int, int] = {}
        self._sources: dict[int, set[int]] = {}
        self._derived: dict[Derived, int] = {}
        # Each maps an unknown to a size in terms of older ones.
        self._equal: dict[int, int] = {}
        self._nominal: dict[int, int] = {}

    def new(self, unknown: Measured | Derived, planned: int) -> int:
        odd = itertools.count(max(self.unknown, default=_FIRST_UNKNOWN - 1) + 2, 2)
        prime = next(n for n in odd if all(pow(base, n - 1, n) == 1 for base in (2, 3, 5, 7)))
        self.unknown[prime], self._planned[prime] = unknown, planned
        if isinstance(unknown, Measured):
            self._sources[prime] = {unknown.value}
        else:
            self._sources[prime] = {value for n in unknown.operands for value in self.sources(n)}
        return prime

    def derive(self, formula: Callable[..., Size], *operands: int) -> int:
        """The size that a function of `formulas.py` gives for these."""
        if all(map(is_known, operands)):
            return formula(*operands)
        if (derived := Derived(formula, operands)) not in self._derived:
            self._derived[derived] = self.new(derived, formula(*map(self.planned, operands)))
        return self._derived[derived]

    def factors(self, size: int) -> tuple[int, list[int]]:
        """The known factor of a size, and its unknown ones."""
        found = []
        for prime in () if is_known(size) else self.unknown:
            while size % prime == 0:
                size //= prime
                found.append(prime)
            if is_known(size):
                break
        return size, found

    def sources(self, size: int) -> set[int]:
        """The values whose shapes tell a size."""
        return {value for prime in self.factors(size)[1] for value in self._sources[prime]}

    def planned(self, size: int) -> int:
        known, primes = self.factors(size)
        return known * math.prod(self._planned[prime] for prime in primes)

    def resolved(self, size: int) -> int:
        """The same size, in unknowns that are not known to equal others."""
        return self._substituted(size, self._equal)

    def nominal(self, size: int) -> int:
        """What a size is in a call that broadcasts no unknown size."""
        return self._substituted(size, self._nominal)

    def equate(self, a: int, b: int) -> bool:
        """Note that an op fails unless two sizes are equal. False if that cannot be written down.

        The step checks it, as the op itself may see only chunks.
        """
        a, b = self.resolved(a), self.resolved(b)
        if a == b:
            return True
        if self.planned(a) != self.planned(b) or not self._share_nominal(a, b):
            return False
        if (a, b) not in self.checks:
            self.checks.append((a, b))
        self._equal.update(self._substitution(a, b))
        return True

    def broadcast(self, a: int, b: int) -> int | None:
        """The size that two are broadcast to, or `None` if they can share no nominal size."""
        a, b = self.resolved(a), self.resolved(b)
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if not self._share_nominal(a, b):
            return None
        if is_known(a) or is_known(b):
            return min(a, b)
        size = self.derive(formulas.broadcast, *sorted(self._operands(a) | self._operands(b)))
        self._nominal.setdefault(size, self.nominal(a))
        return self.resolved(size)

    def check_broadcast(self, a: int, b: int) -> None:
        """Have the step fail unless two sizes are equal, or one of them is 1."""
        if a != b and 1 not in (a, b):
            stretch = formulas.stretched
            self.checks.append((self.derive(stretch, a, b), self.derive(stretch, b, a)))

    def quotient(self, a: int, b: int) -> int | None:
        """`a // b`, or `None` unless the nominal sizes leave no remainder."""
        if b and a % b == 0:
            return a // b
        if a <= 0 or b <= 0 or self.nominal(a) % self.nominal(b):
            return None
        size = self.derive(formulas.rounded_down, a, b)
        self._nominal.setdefault(size, self.nominal(a) // self.nominal(b))
        return self.resolved(size)

    def _operands(self, size: int) -> set[int]:
        """The sizes that this one is the broadcast of. Meeting one again changes nothing."""
        unknown = self.unknown.get(size)
        if isinstance(unknown, Derived) and unknown.formula is formulas.broadcast:
            return {each for n in unknown.operands for each in self._operands(self.resolved(n))}
        return {size}

    def _substituted(self, size: int, table: dict[int, int]) -> int:
        if not table:
            return size
        known, primes = self.factors(size)
        return known * math.prod(
            self._substituted(table[p], table) if p in table else p for p in primes
        )

    def _share_nominal(self, a: int, b: int) -> bool:
        a, b = self.nominal(a), self.nominal(b)
        found = self._substitution(a, b)
        self._nominal.update(found)
        return a == b or bool(found)

    def _substitution(self, a: int, b: int) -> dict[int, int]:
        """An unknown, and what it must be for two sizes to be equal. Empty if there is none."""
        common = math.gcd(a, b)
        for one, other in ((a // common, b // common), (b // common, a // common)) if a * b else ():
            if (
                one in self.unknown
                and all(older < one for older in self.factors(other)[1])
                # It may be broadcast in the very call that is planned for.
                and self.planned(one) in (self.planned(other), 1 if common == 1 else None)
            ):
                return {one: other}
        return {}
