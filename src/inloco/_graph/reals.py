"""Sizes that pass through floats, as in `int(n * 0.7)`, as exact integer expressions.

That is not always `7 * n // 10`: the constant and the product are both rounded, and `90 * 0.7` is below 63.
But it is `(7 * n + offset) // 10`, with an offset that changes at a few sizes. The offsets are read from the
float arithmetic itself, done for every size up to a limit, and that limit becomes a guard.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple, TypeGuard

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, Array, DType
from inloco._base.symbolic import (
    Expression,
    Integer,
    Step,
    Symbol,
    atoms,
    ceiling_divide,
    evaluate,
    step,
    substitute,
    total,
)
from inloco._graph.elements import OPERATIONS

ROUNDINGS = ("floor", "ceil", "trunc", "rint")
_LINEAR = ("add", "subtract", "multiply", "divide", "negative", "cast", "copy")
# Trying all sizes up to the first takes 15 ms. The lower ones are for results that outgrow their float.
_SIZE_LIMITS = (1 << 20, 1 << 14, 1 << 11, 1 << 24)
_WINDOW = 1 << 14
# The offset changes at most twice between powers of two.
_OFFSET_LIMIT = 48
# Of the text of a size. Ratios and ties repeat theirs, so those in a chain grow exponentially.
_LENGTH_LIMIT = 8000
_RESULT_LIMIT = 1 << 40
_SIZE = Symbol("size", 0)


class _Operation(NamedTuple):
    name: str
    dtype: DType
    # Constants, and None for the value so far.
    operands: tuple[float | None, ...]


class Real(NamedTuple):
    """The float that a chain of linear operations with constants makes of a size, or a ratio of two sizes."""

    size: Integer
    chain: tuple[_Operation, ...] = ()
    # Of a ratio, whose chain only names its type.
    divisor: Expression | None = None


def combined(name: str, dtype: DType, operands: list[Real | Integer | float]) -> Real | None:
    """The result of an element-wise operation in `dtype`; None if that is no `Real`."""
    if name not in _LINEAR or dtype not in (FLOAT16, FLOAT32, FLOAT64):
        return None
    first, last = operands[0], operands[-1]
    if name == "divide" and isinstance(last, Expression) and isinstance(first, int | Expression):
        return Real(first, (_Operation("cast", dtype, (None,)),), last)
    place = min(range(len(operands)), key=lambda at: {int: 1, float: 2}.get(type(operands[at]), 0))
    source, others = operands[place], (None if at == place else each for at, each in enumerate(operands))
    constants = tuple(each for each in others if each is None or _is_modest(each))
    if len(constants) < len(operands) or isinstance(source, float) or (name == "divide" and not constants[1]):
        return None
    size, chain, divisor = source if isinstance(source, Real) else Real(source)
    return Real(size, (*chain, _Operation(name, dtype, constants))) if divisor is None else None


def _is_modest(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < _RESULT_LIMIT


def rounded(real: Real, rounding: str) -> Integer | None:
    """One of `ROUNDINGS`, under guards on the size; None if no short expression is exact."""
    size, chain = guards.resolve(real.size), real.chain
    if any(isinstance(each, Expression) and len(each.key) > _LENGTH_LIMIT for each in (size, real.divisor)):
        return None
    if real.divisor is not None:
        return _rounded_ratio(size, guards.resolve(real.divisor), chain[0].dtype, rounding)
    if isinstance(size, int):
        result = float(_results(chain, rounding, np.array(size)))
        return int(result) if _is_modest(result) else None
    if guards.is_less(size, 0):
        size, chain = -size, (_Operation("negative", chain[0].dtype, (None,)), *chain)
    slope, (name, dtype, _) = _slope(chain), chain[0]
    # A short numerator leaves the proof a range as wide as the trial's.
    is_short = 0 < slope.numerator * _SIZE_LIMITS[0] <= 1 << np.finfo(dtype).nmant
    if len(chain) == 1 and name in ("multiply", "divide") and is_short:
        whole = _rounded_ratio(size * slope.numerator, slope.denominator, dtype, rounding)
        if whole is not None:
            return whole
    for limit in _SIZE_LIMITS:
        if guards.is_less(size, limit) and (form := _form(chain, rounding, limit)) is not None:
            return substitute(_piece(form, size) if _steps(size) else form, {_SIZE: size})
    return None


def _steps(value: Integer) -> set[Step]:
    return {each for each in atoms(value, nested=True) if isinstance(each, Step)}


def _piece(form: Integer, size: Integer) -> Integer:
    """Without its steps, under guards. Each repeats the size, which in a pyramid grows exponentially."""
    starts = {each: -evaluate(each.parts[0], {_SIZE: 0}) for each in _steps(form)}
    ordered = sorted(starts, key=starts.__getitem__)
    passed = bisect_left(ordered, True, key=lambda each: guards.is_less(size, starts[each]))
    return substitute(form, {each: int(at < passed) for at, each in enumerate(ordered)})


def _rounded_ratio(numerator: Integer, divisor: Integer, dtype: DType, rounding: str) -> Integer | None:
    """For a float that is the exact ratio, rounded once."""
    is_positive = rounding != "rint" and guards.is_at_most(0, numerator) and guards.is_less(0, divisor)
    # Up to here the ratio is too far from the next whole number to be rounded to it.
    if not (is_positive and guards.is_at_most(numerator + divisor, 1 << np.finfo(dtype).nmant)):
        return None
    return ceiling_divide(numerator, divisor) if rounding == "ceil" else numerator // divisor


def scaled(size: Integer, scale: float, dtype: DType) -> Integer:
    """The floor of the product in `dtype`, if need be for this size alone."""
    chain = (_Operation("multiply", dtype, (None, scale)),)
    whole = rounded(Real(size, chain), "floor")
    return int(_results(chain, "floor", np.array(guards.specialise(size)))) if whole is None else whole


def _slope(chain: tuple[_Operation, ...]) -> Fraction:
    slope = Fraction(1)
    for name, _, operands in chain:
        constant = next((Fraction(each) for each in operands if each is not None), Fraction(1))
        if name in ("multiply", "divide"):
            slope = slope * constant if name == "multiply" else slope / constant
        elif name == "negative" or (name == "subtract" and operands[1] is None):
            slope = -slope
    return slope


def _results(chain: tuple[_Operation, ...], rounding: str, sizes: Array) -> Array:
    values = sizes
    with np.errstate(all="ignore"):
        for name, dtype, constants in chain:
            operands = (np.asarray(values if each is None else each, dtype) for each in constants)
            values = OPERATIONS["copy" if name == "cast" else name].meaning(*operands)
    return np.asarray(OPERATIONS[rounding].meaning(values), FLOAT64)


@lru_cache(maxsize=256)
def _form(chain: tuple[_Operation, ...], rounding: str, limit: int) -> Integer | None:
    def results(sizes: Array) -> Array:
        return _results(chain, rounding, sizes).astype(INT64)

    # Each operation is monotonic, so the ends bound all that lies between.
    if not (abs(_results(chain, rounding, np.array([0, limit]))) < _RESULT_LIMIT).all():
        return None
    form = _staircase(results, _slope(chain), limit)
    if form is not None or rounding != "rint":
        return form
    # Ties go up and down in turn, but the steps to even numbers are regular, and so are the others.
    even = _staircase(lambda sizes: results(sizes) // 2, _slope(chain) / 2, limit)
    odd = _staircase(lambda sizes: (results(sizes) + 1) // 2, _slope(chain) / 2, limit)
    return None if even is None or odd is None else even + odd


def _staircase(results: Callable[[Array], Array], slope: Fraction, limit: int) -> Integer | None:
    """`(p * size + offset) // q` for the simplest `p / q` near the slope whose offset seldom changes."""
    largest = int(abs(results(np.array([0, limit]))).max()) + 1
    for ratio in dict.fromkeys(slope.limit_denominator(1 << bits) for bits in range(0, 40, 4)):
        if largest * ratio.denominator + limit * abs(ratio.numerator) >= 1 << 60:
            break
        changes = list(islice(_offsets(results, ratio, limit), _OFFSET_LIMIT + 1))
        if len(changes) <= _OFFSET_LIMIT:
            jumps = (step(_SIZE - start) * (new - old) for (_, old), (start, new) in pairwise(changes))
            return (_SIZE * ratio.numerator + changes[0][1] + total(jumps)) // ratio.denominator
    return None


def _offsets(results: Callable[[Array], Array], ratio: Fraction, limit: int) -> Iterator[tuple[int, int]]:
    """Cuts the sizes into the longest runs that one offset serves. Gives the start and offset of each."""
    start, at, extremes = 0, 0, np.zeros(0, INT64)
    while at < limit:
        sizes = np.arange(at, min(at + _WINDOW, limit))
        # Each size is served by this offset, and by those up to `denominator - 1` above it.
        least = np.concatenate([extremes, results(sizes) * ratio.denominator - sizes * ratio.numerator])
        served = len(least)
        if np.ptp(least) >= ratio.denominator:
            spread = np.maximum.accumulate(least) - np.minimum.accumulate(least)
            served = int(np.argmax(spread >= ratio.denominator))
        at, extremes = at + served - len(extremes), np.array([least[:served].min(), least[:served].max()])
        if served < len(least) or at == limit:
            yield start, int(extremes[1])
            start, extremes = at, extremes[:0]
