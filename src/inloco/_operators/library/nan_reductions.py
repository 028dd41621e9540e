"""Reductions and scans that skip NaN.

None of them holds a NaN as a constant, for which a checked run would blame it.
"""

from __future__ import annotations

import math
from typing import Any

from inloco._base import dtypes
from inloco._base.errors import DTypeError
from inloco._graph import build
from inloco._operators.arithmetic import maximum, sqrt, square
from inloco._operators.logic import isnan, where
from inloco._operators.numpy_function import numpy_function
from inloco._operators.types import bitcast
from inloco._operators.validation import require
from inloco._tracing.operands import Operand, as_tensor, inexact_type, some_axes, widened
from inloco._tracing.tensor import Tensor


def _filled(a: Tensor, filler: float) -> Tensor:
    return where(isnan(a), filler, a) if dtypes.is_float(a.dtype) else a


@numpy_function()
def nansum(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **others: Any
) -> Tensor:
    return _filled(a, 0).sum(axis, dtype, keepdims=keepdims, **others)


@numpy_function()
def nanprod(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **others: Any
) -> Tensor:
    return _filled(a, 1).prod(axis, dtype, keepdims=keepdims, **others)


@numpy_function()
def nancumsum(a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None) -> Tensor:
    return _filled(a, 0).cumsum(axis, dtype)


@numpy_function()
def nancumprod(a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None) -> Tensor:
    return _filled(a, 1).cumprod(axis, dtype)


def _for_averaging(a: Tensor, dtype: Any) -> tuple[Tensor, dtypes.DType]:
    """`a` in the type in which it is summed, and the type of the result."""
    result = inexact_type(a.dtype) if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(result):
        raise DTypeError(f"it computes in a float type, not in {result}")
    return as_tensor(a, dtypes.widened(result)), result


def _count(a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return as_tensor((~isnan(a)).sum(axis, keepdims=keepdims), dtypes.part_type(a.dtype))


@numpy_function()
def nanmean(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Tensor:
    a, dtype = _for_averaging(a, dtype)
    return as_tensor(nansum(a, axis, keepdims=keepdims) / _count(a, axis, keepdims), dtype)


@numpy_function()
def nanvar(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Operand = 0, keepdims: bool = False
) -> Tensor:
    if not dtypes.is_float(a.dtype):
        return a.var(axis, dtype, ddof=ddof, keepdims=keepdims)
    a, dtype = _for_averaging(a, dtype)
    deviations = where(isnan(a), 0, a - nanmean(a, axis, keepdims=True))
    squares = square(deviations).sum(axis, keepdims=keepdims)
    freedom = maximum(_count(a, axis, keepdims) - ddof, 0)
    return as_tensor(where(freedom > 0, squares, 0) / freedom, dtype)


@numpy_function()
def nanstd(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Operand = 0, keepdims: bool = False
) -> Tensor:
    if not dtypes.is_float(a.dtype):
        return a.std(axis, dtype, ddof=ddof, keepdims=keepdims)
    a, dtype = _for_averaging(a, dtype)
    return as_tensor(sqrt(nanvar(a, axis, ddof=ddof, keepdims=keepdims)), dtype)


def _rising(bits: Tensor) -> Tensor:
    """The bits of floats as signed integers in the same order. It is its own inverse."""
    return where(bits < 0, bits ^ dtypes.integer_range(bits.dtype)[1], bits)


def _extreme(a: Tensor, axis: Any, keepdims: bool, is_greatest: bool) -> Tensor:
    """Among integers a NaN can rank beyond Inf, so one pass tells a row of NaN from one of Inf."""
    reduce = Tensor.max if is_greatest else Tensor.min
    if not dtypes.is_float(a.dtype) or build.is_empty(a.sizes):
        return reduce(a, axis, keepdims=keepdims)
    wide, axes = widened(a), some_axes(axis, a.ndim)
    integers = dtypes.signed_like(wide.dtype)
    worst = dtypes.integer_range(integers)[not is_greatest]
    best = reduce(where(isnan(wide), worst, _rising(bitcast(wide, integers))), axes, keepdims=keepdims)
    start = slice(1) if keepdims else 0
    first = a[tuple(start if each in axes else slice(None) for each in range(a.ndim))]
    return as_tensor(where(best == worst, first, bitcast(_rising(best), wide.dtype)), a.dtype)


@numpy_function()
def nanmax(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return _extreme(a, axis, keepdims, is_greatest=True)


@numpy_function()
def nanmin(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return _extreme(a, axis, keepdims, is_greatest=False)


def _for_searching(a: Tensor, axis: Any, filler: float) -> Tensor:
    if dtypes.is_float(a.dtype) and not build.is_empty(a.sizes):
        require((~isnan(a)).any(axis), "a slice holds nothing but NaN")
    return _filled(a, filler)


@numpy_function()
def nanargmax(a: Tensor, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    return _for_searching(a, axis, -math.inf).argmax(axis, keepdims=keepdims)


@numpy_function()
def nanargmin(a: Tensor, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    return _for_searching(a, axis, math.inf).argmin(axis, keepdims=keepdims)
