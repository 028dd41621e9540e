"""Interval arithmetic on integer expressions."""

from collections.abc import Collection
from functools import reduce

from inloco._base.symbolic import (
    Atom,
    Integer,
    Quotient,
    Step,
    Symbol,
    product,
    step,
    symbols_of,
    terms_of,
    total,
)

_Interval = tuple[Integer, Integer]


def greater(left: Integer, right: Integer) -> Integer:
    return right + (left - right) * step(left - right)


def lesser(left: Integer, right: Integer) -> Integer:
    return left if step(right - left) == 1 else left + right - greater(left, right)


def interval(value: Integer, symbols: Collection[Symbol]) -> _Interval:
    """Bounds that hold while each of the `symbols` is anything from its `low` up to its own value."""
    if symbols_of(value).isdisjoint(symbols):
        return value, value
    if isinstance(value, Symbol):
        return value.low or 0, value
    if isinstance(value, Step):
        return 0, 1
    if isinstance(value, Quotient):
        numerators, divisors = (interval(part, symbols) for part in value.parts)
        return _spanning([each // greater(divisor, 1) for each in numerators for divisor in divisors])
    factors: dict[tuple[Atom, ...], Integer] = {}
    for monomial, coefficient in terms_of(value).items():
        moving = tuple(atom for atom in monomial if not atom.symbols.isdisjoint(symbols))
        fixed = product(atom for atom in monomial if atom not in moving) * coefficient
        factors[moving] = factors.get(moving, 0) + fixed
    terms = [
        reduce(_product, (interval(atom, symbols) for atom in moving), (factor, factor))
        for moving, factor in factors.items()
    ]
    return total(low for low, _ in terms), total(high for _, high in terms)


def _product(left: _Interval, right: _Interval) -> _Interval:
    return _spanning([one * other for one in left for other in right])


def _spanning(corners: list[Integer]) -> _Interval:
    corners = list(dict.fromkeys(corners))
    return reduce(lesser, corners), reduce(greater, corners)
