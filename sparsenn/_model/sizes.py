"""Sizes that are only known when a model is called: integer expressions of named symbols.

An expression is a polynomial in a canonical form, so `batch * 64 * length == length * batch * 64`, and
`(batch * length * 384) // (batch * length)` is the plain integer 384.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, Union

Size: TypeAlias = Union[int, "Expression"]
Shape: TypeAlias = tuple[Size, ...]
Bindings = Mapping[str, int]  # each symbol's value


class _Call(NamedTuple):
    """A factor that no polynomial can spell."""

    function: str
    left: Size
    right: Size

    def __repr__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


_Monomial = tuple[str | _Call, ...]  # sorted factors; a string is a symbol
_Terms = Mapping[_Monomial, int]  # with their coefficients
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": int.__floordiv__, "min": min, "max": max}


class Expression:
    """A size that depends on at least one symbol. Make one with `symbol`, and combine it with `+ - * // %`."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.symbols: frozenset[str] = frozenset().union(*[_symbols_in(monomial) for monomial in terms])

    @property
    def name(self) -> str | None:
        """The symbol's name, if the expression is nothing but one symbol."""
        if len(self.symbols) != 1:
            return None
        (name,) = self.symbols
        return name if self.terms == {(name,): 1} else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __repr__(self) -> str:
        spelled = []
        for monomial in sorted(self.terms, key=_rank, reverse=True):
            coefficient = self.terms[monomial]
            factors = monomial if coefficient == 1 and monomial else (coefficient, *monomial)
            spelled.append("*".join(map(str, factors)))
        return " + ".join(spelled)

    def __add__(self, other: Size) -> Size:
        terms = defaultdict(int, self.terms)
        for monomial, coefficient in _terms_of(other).items():
            terms[monomial] += coefficient
        return _from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        terms: dict[_Monomial, int] = defaultdict(int)
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in _terms_of(other).items():
                terms[tuple(sorted(left + right, key=repr))] += left_coefficient * right_coefficient
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _floor_divide(self, divisor)

    def __rfloordiv__(self, dividend: Size) -> Size:
        return _floor_divide(dividend, self)

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Size) -> Size:
        return dividend - dividend // self * self


def symbol(name: str) -> Expression:
    """Return the size that is called `name`."""
    return Expression({(name,): 1})


def minimum(left: Size, right: Size) -> Size:
    """Return the smaller of two sizes."""
    difference = left - right
    if isinstance(difference, int):
        return left if difference <= 0 else right
    return _call("min", *sorted([left, right], key=repr))


def maximum(left: Size, right: Size) -> Size:
    """Return the larger of two sizes."""
    difference = left - right
    if isinstance(difference, int):
        return left if difference >= 0 else right
    return _call("max", *sorted([left, right], key=repr))


def product(sizes: Iterable[Size]) -> Size:
    """Return the number of elements in a shape."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def evaluate(size: Size, bindings: Bindings) -> int:
    """Return a size's value, given those of its symbols."""
    if not isinstance(size, Expression):
        return size
    total = 0
    for monomial, value in size.terms.items():
        for factor in monomial:
            if isinstance(factor, str):
                value *= bindings[factor]
            else:
                value *= _FUNCTIONS[factor.function](evaluate(factor.left, bindings), evaluate(factor.right, bindings))
        total += value
    return total


def symbols_of(value: Any) -> frozenset[str]:
    """Return the symbols in a size, or in nested tuples that hold sizes."""
    if isinstance(value, Expression):
        return value.symbols
    if isinstance(value, tuple):
        return frozenset().union(*map(symbols_of, value))
    return frozenset()


def _symbols_in(monomial: _Monomial) -> set[str]:
    found: set[str] = set()
    for factor in monomial:
        found |= {factor} if isinstance(factor, str) else symbols_of((factor.left, factor.right))
    return found


def _terms_of(size: Size) -> _Terms:
    return size.terms if isinstance(size, Expression) else {(): int(size)}


def _from_terms(terms: _Terms) -> Size:
    nonzero = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(nonzero) if any(nonzero) else nonzero.get((), 0)


def _call(function: str, left: Size, right: Size) -> Expression:
    return Expression({(_Call(function, left, right),): 1})


def _rank(monomial: _Monomial) -> tuple[int, list[str]]:
    """Order monomials by degree, and then by their factors."""
    return len(monomial), [repr(factor) for factor in monomial]


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, Expression):
        quotient = _exact_quotient(dividend, divisor)
        return _call("floordiv", dividend, divisor) if quotient is None else quotient
    if divisor < 0:
        return -dividend // -divisor

    # Whole multiples of the divisor come out: (4*a + 3*b + 5) // 2 is 2*a + b + 2 + (b + 1) // 2.
    terms = _terms_of(dividend)
    whole = _from_terms({monomial: coefficient // divisor for monomial, coefficient in terms.items()})
    rest = _from_terms({monomial: coefficient % divisor for monomial, coefficient in terms.items()})
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *rest.terms.values())
    if common > 1:
        return whole + rest // common // (divisor // common)

    # Nested divisions become one, as strided layers make them: (a // 2 + 1) // 2 is (a + 2) // 4.
    constant = rest.terms.get((), 0)
    match list(_terms_of(rest - constant).items()):
        case [((_Call("floordiv", inner, int(first)),), 1)]:
            return whole + (inner + constant * first) // (first * divisor)
    return whole + _call("floordiv", rest, divisor)


def _exact_quotient(dividend: Size, divisor: Expression) -> Size | None:
    """Divide two polynomials by long division. Return None if there is a remainder."""
    leading = max(divisor.terms, key=_rank)
    quotient: Size = 0
    while dividend != 0:
        terms = _terms_of(dividend)
        highest = max(terms, key=_rank)
        factors = list(highest)
        for factor in leading:
            if factor not in factors:
                return None
            factors.remove(factor)
        coefficient, remainder = divmod(terms[highest], divisor.terms[leading])
        if remainder:
            return None
        term = _from_terms({tuple(factors): coefficient})
        quotient = quotient + term
        dividend = dividend - term * divisor
    return quotient
