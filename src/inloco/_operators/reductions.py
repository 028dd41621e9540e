"""Reductions. Floats accumulate in at least float32, in an order that the thread count does not change."""

from __future__ import annotations

from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, UINT8, DType
from inloco._base.errors import ArgumentError, ShapeError
from inloco._base.symbolic import product
from inloco._graph import build, extremes
from inloco._graph.elements import on_bools
from inloco._operators.arithmetic import maximum, sqrt, square
from inloco._operators.definition import float_operator, operator
from inloco._operators.formulas import formula
from inloco._operators.functions import exp, log
from inloco._operators.logic import isfinite, where
from inloco._operators.masks import reduced
from inloco._tracing.counts import fail_if, require_at_most
from inloco._tracing.operands import (
    Operand,
    as_tensor,
    inexact_type,
    one_axis,
    some_axes,
    total_type,
    widened,
)
from inloco._tracing.selections import selection_of
from inloco._tracing.tensor import Tensor

_EMPTY = "it has no value over an empty axis"


def reduce(operation: str, x: Tensor, axis: Any, keepdims: bool = True) -> Tensor:
    """The primitive, for any type; the maximum or minimum of nothing is the type's far end."""
    axes = some_axes(axis, x.ndim)
    if x.dtype == BOOL:
        return as_tensor(reduce(on_bools(operation), as_tensor(x, UINT8), axes, keepdims), BOOL)
    result = Tensor(reduced(operation, widened(x).node, axes))
    return as_tensor(_finish(result, axes, keepdims), x.dtype)


def _finish(result: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if getattr(keepdims, "ndim", 0):
        raise ArgumentError("keepdims must be True or False, not an array")
    if keepdims:
        return result
    return Tensor(
        build.reshape(result.node, [size for number, size in enumerate(result.sizes) if number not in axes])
    )


def _accumulate(operation: str, x: Tensor, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    return reduce(operation, as_tensor(x, total_type(x.dtype, dtype)), axis, keepdims)


@operator
def sum(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over some axes, by default all. Integers are summed in 64 bits."""
    return _accumulate("add", x, axis, dtype, keepdims)


@operator
def prod(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product."""
    return _accumulate("multiply", x, axis, dtype, keepdims)


def _occupied_axes(x: Tensor, axis: Any) -> list[int]:
    axes = some_axes(axis, x.ndim)
    if 0 in (x.sizes[number] for number in axes):
        raise ShapeError(f"{_EMPTY}, and the shape is {guards.spell(x.sizes)}")
    for size in filter(guards.has_counts, (x.sizes[number] for number in axes)):
        if (selection := selection_of(size)) and build.may_be_zero(size):
            # This stops at the first true element, where a count would go through them all.
            fail_if((~any(Tensor(selection.mask))).node, _EMPTY)
        else:
            require_at_most(1, size, _EMPTY)
    return axes


@operator
def max(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element; NaN if any is."""
    return reduce("maximum", x, _occupied_axes(x, axis), keepdims)


@operator
def min(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The least element; NaN if any is."""
    return reduce("minimum", x, _occupied_axes(x, axis), keepdims)


@operator
def any(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is other than 0."""
    return reduce("maximum", as_tensor(x, BOOL), axis, keepdims)


@operator
def all(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is other than 0."""
    return reduce("minimum", as_tensor(x, BOOL), axis, keepdims)


def element_count(x: Tensor, axes: list[int]) -> Tensor:
    count = product(x.sizes[number] for number in axes)
    return as_tensor(count if isinstance(count, int) else formula(count), x.dtype)


def for_averaging(x: Tensor, dtype: Any) -> tuple[Tensor, DType]:
    result = inexact_type(x.dtype) if dtype is None else dtypes.as_dtype(dtype)
    return as_tensor(x, dtypes.widened(result) if dtypes.is_float(result) else FLOAT64), result


@operator
def mean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The average; integers give float64."""
    (x, dtype), axes = for_averaging(x, dtype), some_axes(axis, x.ndim)
    return as_tensor(reduce("add", x, axes, keepdims) / element_count(x, axes), dtype)


@operator
def var(
    x: Tensor, axis: Any = None, dtype: Any = None, *, ddof: Operand = 0, keepdims: bool = False
) -> Tensor:
    """The variance, from deviations about the mean."""
    (x, dtype), axes = for_averaging(x, dtype), some_axes(axis, x.ndim)
    squares = reduce("add", square(x - mean(x, axes, keepdims=True)), axes, keepdims)
    return as_tensor(squares / maximum(element_count(x, axes) - ddof, 0), dtype)


@operator
def std(
    x: Tensor, axis: Any = None, dtype: Any = None, *, ddof: Operand = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation."""
    x, dtype = for_averaging(x, dtype)
    return as_tensor(sqrt(var(x, axis, ddof=ddof, keepdims=keepdims)), dtype)


@float_operator
def logsumexp(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    axes = some_axes(axis, x.ndim)
    peak = reduce("maximum", x, axes)
    shift = where(isfinite(peak), peak, 0)
    return _finish(log(reduce("add", exp(x - shift), axes)) + shift, axes, keepdims)


def position_of_extreme(
    operation: str, x: Tensor, axes: list[int], keepdims: bool = True, is_last: bool = False
) -> Tensor:
    """Where the first, or last, maximum or minimum lies. A NaN counts as one."""
    source = as_tensor(x, UINT8) if x.dtype == BOOL else widened(x)
    axes = sorted(_occupied_axes(x, axes))
    return _finish(Tensor(extremes.position_of(operation, source.node, axes, is_last)), axes, keepdims)


def _one_or_all(x: Tensor, axis: int | None) -> list[int]:
    return list(range(x.ndim)) if axis is None else [one_axis(axis, x.ndim)]


@operator
def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first maximum or NaN, as int64."""
    return position_of_extreme("maximum", x, _one_or_all(x, axis), keepdims)


@operator
def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first minimum or NaN, as int64."""
    return position_of_extreme("minimum", x, _one_or_all(x, axis), keepdims)
