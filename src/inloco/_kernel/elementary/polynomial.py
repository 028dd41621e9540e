"""Evaluating fitted approximations."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from inloco._base.dtypes import DType
from inloco._kernel.ir import Value


class Approximation(NamedTuple):
    """A polynomial, or a ratio of two."""

    numerator: tuple[float, ...]
    denominator: tuple[float, ...] = ()


Table: TypeAlias = dict[DType, Approximation]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, which takes the fewest instructions; wide vectors hide its latency."""
    total = x.builder.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def evaluate(table: Table, x: Value) -> Value:
    numerator, denominator = table[x.dtype]
    value = polynomial(x, numerator)
    return value / polynomial(x, denominator) if denominator else value


def evaluate_odd(table: Table, x: Value, square: Value) -> Value:
    """x + x^3 f(x^2), in which only the small second term carries the errors of the evaluation."""
    return x.builder.fma(x * square, evaluate(table, square), x)
