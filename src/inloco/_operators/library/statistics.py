"""Weighted averages, ranges, and covariances."""

from __future__ import annotations

from typing import Any

from inloco._base import dtypes, guards
from inloco._base.dtypes import FLOAT64
from inloco._base.errors import DTypeError
from inloco._base.symbolic import product
from inloco._graph import build
from inloco._operators.arithmetic import clip, maximum, rint, sqrt
from inloco._operators.formulas import formula
from inloco._operators.joining import concatenate
from inloco._operators.library.diagonals import diagonal
from inloco._operators.library.stacking import with_rank
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import check_rank, check_shape, require
from inloco._operators.views import broadcast_to, expand_dims, squeeze, transpose
from inloco._tracing.number import as_position
from inloco._tracing.operands import as_inexact, as_tensor, some_axes, type_of
from inloco._tracing.tensor import Tensor


@numpy_function()
def ptp(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


def _aligned(weights: Tensor, a: Tensor, axis: Any) -> Tensor:
    """Weights that have the shape of `a`, or of the given axes alone, with the rank of `a`."""
    if weights.ndim == a.ndim and all(map(guards.is_equal, weights.sizes, a.sizes)):
        return weights
    axes = some_axes(axis, a.ndim)
    check_shape("weights", weights, [a.sizes[each] for each in axes])
    ordered = transpose(weights, [axes.index(each) for each in sorted(axes)])
    return expand_dims(ordered, [each for each in range(a.ndim) if each not in axes])


@numpy_function()
def average(
    a: Tensor,
    axis: Any = None,
    weights: Tensor | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = formula(product(a.sizes[each] for each in some_axes(axis, a.ndim)), (), result.dtype)
    else:
        dtype = type_of([as_inexact(a), weights])
        weights = as_tensor(_aligned(weights, a, axis), dtype)
        total = weights.sum(axis, keepdims=keepdims)
        require(total != 0, "the weights sum to zero")
        result = (as_tensor(a, dtype) * weights).sum(axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result.shape)) if returned else result


def _variables(m: Tensor, y: Tensor | None, rowvar: bool, dtype: Any) -> Tensor:
    """With a row for each variable, and a column for each observation."""
    dtype = FLOAT64 if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(dtype):
        raise DTypeError(f"it computes in a float type, not in {dtype}")
    check_rank("m", m, 0, 2)
    rows = [with_rank(m, 2) if rowvar or m.ndim < 2 else m.T]
    if y is not None and rows[0].sizes[0] != 0:
        check_rank("y", y, 0, 2)
        y = with_rank(y, 2)
        rows.append(y if rowvar or guards.is_equal(y.sizes[0], 1) else y.T)
    joined: Tensor = concatenate([as_tensor(each, dtype) for each in rows])
    return joined


def _checked_weights(name: str, weights: Tensor, x: Tensor) -> Tensor:
    check_shape(name, weights, x.sizes[1:])
    require(~(weights < 0), f"{name} cannot be negative")
    return as_tensor(weights, FLOAT64)


@numpy_function(scalars=False, order="C")
def cov(
    m: Tensor,
    y: Tensor | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
    *,
    dtype: Any = None,
) -> Tensor:
    x, weights = _variables(m, y, rowvar, dtype), None
    if x.sizes[0] == 0:
        return Tensor(build.full((0, 0), 0, FLOAT64))
    lost = formula(int(not bias) if ddof is None else as_position(ddof), (), FLOAT64)
    if fweights is not None:
        weights = _checked_weights("fweights", fweights, x)
        require(weights == rint(weights), "fweights must be whole numbers")
    if aweights is not None:
        aweights = _checked_weights("aweights", aweights, x)
        weights = aweights if weights is None else weights * aweights
        lost = lost * (weights * aweights).sum() / weights.sum()
    total = formula(x.sizes[1], (), FLOAT64) if weights is None else weights.sum()
    x = as_tensor(x - average(x, 1, weights, keepdims=True), x.dtype)
    sums = x @ (x if weights is None else x * weights).T
    result = as_tensor(sums * (1 / maximum(total - lost, 0)), sums.dtype)
    return squeeze(result)


@numpy_function(order="C")
def corrcoef(x: Tensor, y: Tensor | None = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    covariances = cov(x, y, rowvar, dtype=dtype)
    if not covariances.ndim:
        return covariances / covariances
    deviations = sqrt(diagonal(covariances))
    return clip(covariances / deviations[:, None] / deviations, -1, 1)
