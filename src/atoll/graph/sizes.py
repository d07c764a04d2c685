"""Sizes that are not known until the run: polynomials in a few symbols, and in quotients and extremes.

They are kept in one normal form, so two sizes that shape arithmetic reached by different ways compare equal.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import NamedTuple, TypeVar

from atoll.system.once import once

Result = TypeVar("Result")


class Atom(NamedTuple):
    """A symbol, or an operation that polynomials lack."""

    name: str  # It identifies the atom, and sorts it.
    low: int
    high: int
    full: int  # Its value when every symbol is at its capacity, unless it has room of its own.
    operation: str | int  # "//", "min", "max", a symbol's number, or "+" for one with room of its own.
    arguments: tuple[Size, ...] = ()


Term = tuple[Atom, ...]
_ONE = (((), 1),)
_WIDEST_DIVISOR = 1 << 24  # Sizes are computed in int32.


class Size:
    def __init__(self, terms: int | Iterable[tuple[Term, int]]) -> None:
        self.terms: tuple[tuple[Term, int], ...]
        if isinstance(terms, int):
            self.terms, self.symbols, self.full = (((), terms),) if terms else (), frozenset(), terms
        else:
            total: dict[Term, int] = {}
            for term, factor in terms:
                total[term] = total.get(term, 0) + factor
            self.terms = tuple(sorted([pair for pair in total.items() if pair[1]]))
        self._hash = hash(self.terms)

    @classmethod
    def symbol(cls, number: int, least: int, capacity: int) -> Size:
        return cls([((Atom(f"n{number}", least, capacity, capacity, number),), 1)])

    @once
    def symbols(self) -> frozenset[int]:
        atoms = [atom for term, _ in self.terms for atom in term]
        own = (atom.operation for atom in atoms if isinstance(atom.operation, int))
        return frozenset(own).union(*(size.symbols for atom in atoms for size in atom.arguments))

    @once
    def full(self) -> int:
        """Its value when every symbol is at its capacity."""
        return sum(factor * math.prod(atom.full for atom in term) for term, factor in self.terms)

    @once
    def bounds(self) -> tuple[int, int]:
        """No value lies outside these."""
        low = high = 0
        for term, factor in self.terms:
            ends = [factor]
            for atom in term:
                ends = [end * each for end in (min(ends), max(ends)) for each in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size | int) and self.terms == as_size(other).terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return " + ".join("*".join([str(k), *(atom.name for atom in term)]) for term, k in self.terms) or "0"

    def __add__(self, other: Size | int) -> Size:
        other = as_size(other)
        if not (self.symbols or other.symbols):
            return _whole(self.full + other.full)
        return Size(self.terms + other.terms) if other.terms else self

    def __mul__(self, other: Size | int) -> Size:
        other = as_size(other)
        if not (self.symbols or other.symbols):
            return _whole(self.full * other.full)
        if _ONE in (self.terms, other.terms):
            return self if other.terms == _ONE else other
        return Size((tuple(sorted(a + b)), j * k) for a, j in self.terms for b, k in other.terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size | int) -> Size:
        return self + as_size(other) * -1

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size | int) -> Size:
        """The caller sees to it that the divisor is at least 1."""
        divisor = as_size(other)
        if (exact := self.over(divisor)) is not None:
            return exact
        whole, rest = Size(0), self
        if not divisor.symbols:
            count = divisor.full
            whole = Size((term, k // count) for term, k in self.terms if not term or k % count == 0)
            rest = self - whole * count
            if (nested := rest._unnested()) and nested[1] * count < _WIDEST_DIVISOR:
                return whole + nested[0] // (nested[1] * count)
        ends = [end // max(each, 1) for end in rest.bounds for each in divisor.bounds]
        return whole + _atom("//", rest, divisor, min(ends), max(ends), rest.full // max(divisor.full, 1))

    def _unnested(self) -> tuple[Size, int] | None:
        """If it is a quotient plus a number, as one quotient. Strides in a row then equal their product."""
        match [pair for pair in self.terms if pair[0]]:
            case [((Atom(operation="//", arguments=(above, below)) as atom,), 1)] if not below.symbols:
                return above + (self.full - atom.full) * below.full, below.full
        return None

    def __mod__(self, other: Size | int) -> Size:
        return self - self // other * other

    def with_room(self, room: int) -> Size:
        """The same value, whose `full` is this."""
        atom = Atom(f"[{self}]", *self.bounds, room, "+", (self, Size(0)))
        return Size([((atom,), 1)])

    def bare(self) -> Size:
        """With no room of its own for any part, so that those may cancel."""

        def of(atom: Atom) -> Size:
            return atom.arguments[0].bare() if atom.operation == "+" else Size([((atom,), 1)])

        return sum((product(map(of, term)) * factor for term, factor in self.terms), Size(0))

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if the division is exact whatever the symbols are."""
        if not divisor.terms:
            return None
        quotient, rest, (lead, count) = Size(0), self, divisor._leading()
        while rest.terms:
            term, factor = rest._leading()
            if factor % count or Counter(lead) - Counter(term):
                return None
            step = Size([(tuple(sorted((Counter(term) - Counter(lead)).elements())), factor // count)])
            quotient, rest = quotient + step, rest - step * divisor
        return quotient

    def factors(self) -> list[Size]:
        """Some that divide it exactly: itself, and each atom that is in all of its terms."""
        common = [atom for atom in self._leading()[0] if all(atom in term for term, _ in self.terms)]
        return [self, *(Size([((atom,), 1)]) for atom in common)]

    def _leading(self) -> tuple[Term, int]:
        return max(self.terms, key=lambda pair: (len(pair[0]), pair[0][::-1]))

    def computed(
        self,
        constant: Callable[[int], Result],
        symbol: Callable[[int], Result],
        apply: Callable[[str, Result, Result], Result],
    ) -> Result:
        """Work it out in any arithmetic that has "+", "*" and the operations of atoms."""

        def of(atom: Atom) -> Result:
            if isinstance(atom.operation, int):
                return symbol(atom.operation)
            return apply(atom.operation, *(each.computed(constant, symbol, apply) for each in atom.arguments))

        def product(term: Term, factor: int) -> Result:
            parts = [*map(of, term), *([constant(factor)] if factor != 1 or not term else [])]
            return reduce(lambda a, b: apply("*", a, b), parts)

        return reduce(lambda a, b: apply("+", a, b), [product(*pair) for pair in self.terms or [((), 0)]])


_whole = lru_cache(maxsize=1024)(Size)  # Most sizes are a few whole numbers, again and again.


def as_size(value: Size | int) -> Size:
    return value if isinstance(value, Size) else _whole(int(value))


def product(sizes: Iterable[Size]) -> Size:
    return reduce(Size.__mul__, sizes, _whole(1))


def smaller(a: Size | int, b: Size | int) -> Size:
    return _extreme("min", min, as_size(a), as_size(b))


def larger(a: Size | int, b: Size | int) -> Size:
    return _extreme("max", max, as_size(a), as_size(b))


def _extreme(name: str, pick: Callable[[int, int], int], a: Size, b: Size) -> Size:
    low, high = (a - b).bounds
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (name == "max") else b
    low, high = map(pick, a.bounds, b.bounds)
    a, b = sorted((a, b), key=repr)
    return _atom(name, a, b, low, high, pick(a.full, b.full))


def _atom(operation: str, a: Size, b: Size, low: int, high: int, full: int) -> Size:
    if low == high:
        return Size(low)
    return Size([((Atom(f"{operation}({a}, {b})", low, high, full, operation, (a, b)),), 1)])
