"""The kernels that measure and round tensors. They take them flat, so one serves every shape.

A 16-bit tensor is held as the float32 of its rounded values, so both runs use the same kernels for nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, Array, DType
from inloco._check.results import Statistics
from inloco._operators import reductions
from inloco._operators.arithmetic import clip
from inloco._operators.logic import isfinite, isinf, isnan, where
from inloco._tracing.dispatcher import Dispatcher
from inloco._tracing.operands import as_tensor
from inloco._tracing.options import Options
from inloco._tracing.tensor import Tensor
from inloco._tracing.traced import Static

NOTHING = Statistics(0, None, None, None, 0, 0, 0)


@dataclass(frozen=True)
class Limits:
    largest: float
    smallest_normal: float
    # A magnitude rounds to infinity from the first up, and to zero from the second down.
    overflow: float
    underflow: float
    # The most that one rounding changes a normal number, as a share of it.
    roundoff: float


@cache
def limits_of(dtype: DType) -> Limits:
    facts = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    largest, roundoff = float(facts.max), float(facts.eps) / 2
    overflow = largest + math.ldexp(roundoff, facts.maxexp - 1)
    return Limits(
        largest, float(facts.smallest_normal), overflow, float(facts.smallest_subnormal) / 2, roundoff
    )


class Difference(NamedTuple):
    """Of a tensor from what it should be."""

    error: float = 0.0
    # Among the elements that are finite in both.
    largest: float = 0.0
    # How many of the finite elements have become these.
    inf: int = 0
    nan: int = 0


def merged(old: Statistics | None, new: Statistics) -> Statistics:
    def best(choose: Callable[..., Any], *values: float | None) -> Any:
        return choose((each for each in values if each is not None), default=None)

    if old is None:
        return new
    return Statistics(
        old.count + new.count,
        best(min, old.minimum, new.minimum),
        best(max, old.maximum, new.maximum),
        best(min, old.smallest, new.smallest),
        old.nan + new.nan,
        old.inf + new.inf,
        old.zeros + new.zeros,
    )


def _real(x: Tensor) -> Tensor:
    return as_tensor(x, dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64)


def _range(x: Tensor) -> tuple[Tensor, ...]:
    x = _real(x)
    smallest = reductions.min(where(x == 0, math.inf, abs(x)))
    return reductions.min(x), reductions.max(x), smallest, reductions.sum(x == 0)


def _finite_range(x: Tensor) -> tuple[Tensor, ...]:
    x = _real(x)
    low, high = (
        reductions.min(where(isfinite(x), x, math.inf)),
        reductions.max(where(isfinite(x), x, -math.inf)),
    )
    smallest = reductions.min(where(abs(x) > 0, abs(x), math.inf))
    return low, high, smallest, reductions.sum(isnan(x)), reductions.sum(isinf(x))


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    return as_tensor(as_tensor(x, dtype), FLOAT32)


def _rounded_with_peak(x: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    return _rounded(x, dtype), reductions.max(abs(x))


def _sound(x: Tensor, dtype: DType) -> Tensor:
    rounded = _rounded(x, dtype)
    kept = where(abs(x) < limits_of(dtype).smallest_normal, x, rounded)
    result: Tensor = where(isfinite(x) & isinf(rounded), math.nan, kept)
    return result


def _between(x: Tensor, low: float, high: float) -> Tensor:
    return reductions.sum((abs(x) >= low) & (abs(x) <= high) & (x != 0))


def _replaced(x: Tensor, for_nan: float, for_inf: float | None) -> Tensor:
    result = where(isnan(x), for_nan, x)
    return as_tensor(result if for_inf is None else where(isinf(x), for_inf, result), x.dtype)


def _gap(exact: Tensor, other: Tensor) -> Tensor:
    return reductions.max(abs(_real(exact) - _real(other)))


def _finite_gap(exact: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    exact, other = _real(exact), _real(other)
    largest = reductions.max(where(isfinite(exact) & isfinite(other), abs(exact - other), 0))
    is_changed = ~isfinite(exact) & (exact != other) & ~(isnan(exact) & isnan(other))
    inf, nan = (reductions.sum(isfinite(exact) & test(other)) for test in (isinf, isnan))
    return largest, inf, nan, reductions.sum(is_changed)


def _squared_gap(exact: Tensor, other: Tensor, scale: float) -> Tensor:
    gap = where(isfinite(exact), _real(exact) - _real(other), 0) / scale
    return reductions.sum(gap * gap)


def _unequal(exact: Tensor, other: Tensor) -> Tensor:
    return reductions.sum(exact != other)


def _flushed(exact: Tensor, other: Tensor) -> Tensor:
    return reductions.sum((other == 0) & (exact != 0))


@cache
def _kernel(function: Callable[..., Any], options: Options) -> Dispatcher:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return Dispatcher(function, "check", names, options, is_direct=True)


def _clipped(x: Tensor, bound: float) -> Tensor:
    return clip(x, -bound, bound)


class Meter:
    def __init__(self, dtype: DType | None, options: Options) -> None:
        self.dtype, self._static = dtype, Static(dtype)
        self.limits = limits_of(FLOAT32 if dtype is None else dtype)
        self._kernel = cache(lambda function: _kernel(function, options))

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        flat = [each.ravel() if isinstance(each, np.ndarray) else each for each in arguments]
        return self._kernel(function)(flat)

    def _mapped(self, function: Callable[..., Any], array: Array, *arguments: Any) -> Array:
        result: Array = self._run(function, array, *arguments)
        return result.reshape(array.shape)

    def statistics(self, array: Array) -> Statistics:
        if not array.size:
            return NOTHING
        *extremes, zeros = (each.item() for each in self._run(_range, array))
        nan = inf = 0
        if not math.isfinite(extremes[0]) or not math.isfinite(extremes[1]):
            *extremes, nan, inf = (each.item() for each in self._run(_finite_range, array))
        low, high, smallest = (each if math.isfinite(each) else None for each in extremes)
        return Statistics(array.size, low, high, smallest, nan, inf, zeros)

    def rounded(self, array: Array) -> Array:
        return self._mapped(_rounded, array, self._static)

    def rounded_if_it_fits(self, array: Array) -> tuple[Array, bool]:
        """The flag is false if some value is too large for the type, or is not finite."""
        if not array.size:
            return array, True
        rounded, peak = self._run(_rounded_with_peak, array, self._static)
        return rounded.reshape(array.shape), peak.item() < self.limits.overflow

    def sound(self, array: Array) -> Array:
        """With the type's precision, and free of its faults: tiny values stay, and huge ones become NaN."""
        return self._mapped(_sound, array, self._static)

    def clamped(self, array: Array, bound: float) -> Array:
        return self._mapped(_clipped, array, bound)

    def replaced(self, array: Array, for_nan: float, for_inf: float | None) -> Array:
        return self._mapped(_replaced, array, for_nan, Static(None) if for_inf is None else for_inf)

    def overflows(self, array: Array, statistics: Statistics) -> int:
        if statistics.peak < self.limits.overflow:
            return 0
        return int(self._run(_between, array, self.limits.overflow, statistics.peak))

    def underflows(self, array: Array, statistics: Statistics) -> int:
        if statistics.smallest is None or statistics.smallest > self.limits.underflow:
            return 0
        return int(self._run(_between, array, 0.0, self.limits.underflow))

    def flushed(self, exact: Array, other: Array) -> int:
        """How many elements are zero that should not be."""
        return int(self._run(_flushed, exact, other))

    def difference(self, exact: Array, other: Array, peak: float) -> Difference:
        """The error is the largest difference over the peak, or the share of the integers that differ."""
        if exact.shape != other.shape:
            return Difference(math.inf)
        if exact is other or not exact.size:
            return Difference()
        if not dtypes.is_float(exact.dtype):
            unequal = int(self._run(_unequal, exact, other))
            return Difference(unequal / exact.size, unequal and float(self._run(_gap, exact, other)))
        largest, inf, nan, changed = float(self._run(_gap, exact, other)), 0, 0, 0
        if not math.isfinite(largest):
            largest, inf, nan, changed = (each.item() for each in self._run(_finite_gap, exact, other))
        # Without a peak to go by, the difference counts as it is.
        return Difference(math.inf if inf or nan or changed else largest / (peak or 1), largest, inf, nan)

    def variance(self, exact: Array, other: Array, peak: float) -> float:
        """The mean squared error, to which independent roundings add their shares."""
        return float(self._run(_squared_gap, exact, other, peak or 1.0)) / max(exact.size, 1)
