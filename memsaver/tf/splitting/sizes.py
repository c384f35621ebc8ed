"""Represents sizes symbolically, as products of numbers and of sizes known only at run time.

Each unknown size is written as its own prime above 2**64, as `Splittable` requires. A tensor that
holds sizes is an array of such Python integers.

Two unknown sizes that meet in a broadcast are usually equal, but either may be 1 in some call. So
they remain separate unknowns that share a *nominal* size. The search sees only nominal sizes, and
so can cut both in one loop. The loop is built from the real sizes (see `spans.py`).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from memsaver.tf.splitting import formulas
from memsaver.tf.splitting.formulas import Size

Dims = tuple[int, ...]

_FIRST_UNKNOWN = 2**64  # every real size is below this, and every unknown one above


def is_known(size: int) -> bool:
    return abs(size) < _FIRST_UNKNOWN


def all_known(array: np.ndarray) -> bool:
    return all(map(is_known, array.flat))


@dataclass(frozen=True)
class Measured:
    """An unknown size that the run reads from an axis of a value that always exists whole."""

    value: int
    axis: int


@dataclass(frozen=True)
class Derived:
    """An unknown size that the run computes from earlier sizes."""

    formula: Callable[..., Size]
    operands: tuple[int, ...]


class Sizes:
    """The unknown sizes of a step, oldest first, and what is known of them."""

    def __init__(self) -> None:
        self.unknown: dict[int, Measured | Derived] = {}
        self.checks: list[tuple[int, int]] = []  # pairs of sizes that the step asserts are equal
        self._planned: dict[int, int] = {}
        self._sources: dict[int, set[int]] = {}
        self._derived: dict[Derived, int] = {}
        # Both tables map an unknown to a size that is written in terms of earlier unknowns.
        self._equal: dict[int, int] = {}
        self._nominal: dict[int, int] = {}

    def new(self, unknown: Measured | Derived, planned: int) -> int:
        """Register an unknown size with the value to plan for, and return its prime."""
        odd = itertools.count(max(self.unknown, default=_FIRST_UNKNOWN - 1) + 2, 2)
        prime = next(n for n in odd if all(pow(base, n - 1, n) == 1 for base in (2, 3, 5, 7)))
        self.unknown[prime], self._planned[prime] = unknown, planned
        if isinstance(unknown, Measured):
            self._sources[prime] = {unknown.value}
        else:
            self._sources[prime] = {value for n in unknown.operands for value in self.sources(n)}
        return prime

    def derive(self, formula: Callable[..., Size], *operands: int) -> int:
        """Apply a function of `formulas.py` to sizes. The result is unknown if any operand is."""
        if all(map(is_known, operands)):
            return formula(*operands)
        if (derived := Derived(formula, operands)) not in self._derived:
            self._derived[derived] = self.new(derived, formula(*map(self.planned, operands)))
        return self._derived[derived]

    def total(self, *terms: int) -> int:
        """Return the sum of sizes, which may be negated. Equal sums give the same unknown."""
        known, unknown, pending = 0, list[int](), list(map(self.resolved, terms))
        for term in pending:
            if is_known(term):
                known += term
            elif addends := self._addends(abs(term)):
                pending += [self.resolved(each if term > 0 else -each) for each in addends]
            elif -term in unknown:
                unknown.remove(-term)
            else:
                unknown.append(term)
        if len(unknown) == 1 and unknown[0] > 0 and not known:
            return unknown[0]
        return self.resolved(self.derive(formulas.total, known, *sorted(unknown)))

    def strided(self, size: int, extra: int, stride: int) -> int:
        """Return `(size + extra) // stride`. Equal expressions give the same unknown."""
        if (size := self.resolved(size)) % stride == 0:
            return self.total(size // stride, extra // stride)
        return self.resolved(self.derive(formulas.rounded_down, self.total(size, extra), stride))

    def may_be_negative(self, size: int) -> bool:
        derived = (self.unknown[prime] for prime in self.factors(size)[1])
        return size < 0 or any(
            (all if each.formula is formulas.most else any)(
                map(self.may_be_negative, each.operands)
            )
            for each in derived
            if isinstance(each, Derived) and each.formula is not formulas.slice_bound
        )

    def sliced(self, size: int, begin: int | None, end: int | None) -> tuple[int, int]:
        """Return the start and the length of `range(size)[begin:end]`."""

        def bound(index: int) -> int:
            return self.derive(formulas.slice_bound, index, size)

        def not_negative(size: int) -> int:
            return self.derive(formulas.most, 0, size) if self.may_be_negative(size) else size

        if all(is_known(each or 0) for each in (size, begin, end)):
            return (found := range(size)[begin:end]).start, len(found)
        # A known offset from either end needs no clipping, as the length is then 0 anyway. So
        # `[1:]` and `[:-1]` get the same unknown for their lengths.
        first = begin or 0
        first = first if is_known(first) and first >= 0 else bound(first)
        if end is None or (is_known(end) and end < 0):
            last = self.total(size, end or 0)
        else:
            last = bound(end)
        return first, self.resolved(not_negative(self.total(last, -first)))

    def _addends(self, prime: int) -> tuple[int, ...]:
        unknown = self.unknown.get(prime)
        is_sum = isinstance(unknown, Derived) and unknown.formula is formulas.total
        return unknown.operands if is_sum else ()  # type: ignore[union-attr]

    def factors(self, size: int) -> tuple[int, list[int]]:
        """Split a size into its known factor and the list of primes for its unknown factors."""
        found = []
        for prime in () if is_known(size) else self.unknown:
            while size % prime == 0:
                size //= prime
                found.append(prime)
            if is_known(size):
                break
        return size, found

    def sources(self, size: int) -> set[int]:
        """Return the values from whose shapes a size is computed."""
        return {value for prime in self.factors(size)[1] for value in self._sources[prime]}

    def planned(self, size: int) -> int:
        known, primes = self.factors(size)
        return known * math.prod(self._planned[prime] for prime in primes)

    def resolved(self, size: int) -> int:
        """Return the size with each unknown replaced by what `equate` has found it to equal."""
        return self._substituted(size, self._equal)

    def nominal(self, size: int) -> int:
        """Return what a size equals in a call that broadcasts no unknown size."""
        return self._substituted(size, self._nominal)

    def equate(self, a: int, b: int) -> bool:
        """Record that an op needs two sizes to be equal. Return `False` if that cannot be recorded.

        Unless they always are equal, the step gets an assert, because the op itself might see only
        chunks. It cannot be recorded if the planned sizes differ, or no nominal size fits both.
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
        """Return the size that `a` and `b` broadcast to, or `None` if no nominal size fits both."""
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
        """Return `a // b`, or `None` if the nominal sizes do not divide evenly."""
        if b and a % b == 0:
            return a // b
        if a <= 0 or b <= 0 or self.nominal(a) % self.nominal(b):
            return None
        size = self.derive(formulas.rounded_down, a, b)
        self._nominal.setdefault(size, self.nominal(a) // self.nominal(b))
        return self.resolved(size)

    def _operands(self, size: int) -> set[int]:
        """Return the set of sizes that were broadcast to give `size`, or else `{size}`.

        Because it is a set, broadcasting `size` against one of them again makes no new unknown.
        """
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
        """Solve `a == b` for one unknown. Return `{unknown: size}`, or `{}` if that fails."""
        common = math.gcd(a, b)
        for one, other in ((a // common, b // common), (b // common, a // common)) if a * b else ():
            if (
                one in self.unknown
                and all(older < one for older in self.factors(other)[1])
                # The unknown may be 1, and so be broadcast, even at the planned sizes.
                and self.planned(one) in (self.planned(other), 1 if common == 1 else None)
            ):
                return {one: other}
        # A skip connection asks that a size equal twice its own half, which is a newer unknown.
        for one, other in ((a, b), (b, a)) if common == 1 else ():
            known, primes = self.factors(other)
            is_multiple = one in self.unknown and known > 1 and len(primes) == 1
            if is_multiple and self.sources(other) == self.sources(one):
                return {one: other} if self.planned(one) == self.planned(other) else {}
        return {}
