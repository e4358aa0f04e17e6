"""Enough algebra to tell that two ways of writing a formula are the same."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable

Monomial = frozenset[tuple[Hashable, float]]  # each symbol with its exponent
_DIGITS = 5  # float32 constants, such as the 1 / n of a mean, are right to more than that


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """A sum of monomials, each with its coefficient. A polynomial under a root or a division is a symbol itself."""

    terms: frozenset[tuple[Monomial, float]]

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        return cls(_summed(terms))

    @classmethod
    def number(cls, value: float) -> "Polynomial":
        return cls.of([(frozenset(), value)])

    @classmethod
    def symbol(cls, name: Hashable, exponent: float = 1) -> "Polynomial":
        return cls.of([(frozenset([(name, exponent)]), 1.0)])

    @property
    def symbols(self) -> set[Hashable]:
        return {name for monomial, _ in self.terms for name, _ in monomial}

    @property
    def constant(self) -> float:
        """The term that has no symbol."""
        return dict(self.terms).get(frozenset(), 0.0)

    def rounded(self) -> "Polynomial":
        return Polynomial.of((monomial, float(f"{factor:.{_DIGITS}g}")) for monomial, factor in self.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of([*self.terms, *other.terms])

    def __neg__(self) -> "Polynomial":
        return Polynomial.of((monomial, -factor) for monomial, factor in self.terms)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((_summed([*a, *b]), p * q) for a, p in self.terms for b, q in other.terms)

    def __pow__(self, exponent: float) -> "Polynomial":
        if exponent == 2:
            return self * self
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms
            if factor > 0 and all(isinstance(name, Polynomial) for name, _ in monomial):  # a number, or a root
                return Polynomial.of([(frozenset((name, own * exponent) for name, own in monomial), factor**exponent)])
        return Polynomial.symbol(self.rounded(), exponent)


def _summed(pairs: Iterable[tuple[Hashable, float]]) -> frozenset:
    """The pairs, with the numbers of equal keys added up, and without those that come to zero."""
    totals: dict[Hashable, float] = defaultdict(float)
    for key, number in pairs:
        totals[key] += number
    return frozenset(pair for pair in totals.items() if pair[1])
