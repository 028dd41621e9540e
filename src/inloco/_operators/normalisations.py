"""Softmax and the norms: several sweeps over each row, which fuse into one kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from inloco._base.dtypes import DType
from inloco._graph import build
from inloco._operators.arithmetic import clip, sqrt, square
from inloco._operators.definition import float_operator
from inloco._operators.formulas import flat_positions
from inloco._operators.functions import exp, log1p
from inloco._operators.logic import isfinite, where
from inloco._operators.reductions import element_count, mean, position_of_extreme, reduce
from inloco._tracing.operands import Operand, apply, as_tensor, one_axis, some_axes
from inloco._tracing.tensor import Tensor


@float_operator
def softmax(x: Tensor, axis: Any = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` over one axis, or several jointly."""
    weights = exp(x - reduce("maximum", x, axis))
    return weights / reduce("add", weights, axis)


@float_operator
def log_softmax(x: Tensor, axis: Any = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    shifted = x - reduce("maximum", x, axis)
    return shifted - log_of_total(shifted, exp(shifted), axis)


def masked_softmax_parts(x: Tensor, axis: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(x - shift)`, its sum, and the shift. A row that is all -Inf gives zeros, 1 and 0."""
    peak = reduce("maximum", x, axis)
    shift = where(peak == -math.inf, 0, peak)
    powers = exp(x - shift)
    total = reduce("add", powers, axis)
    return powers, where(total == 0, 1, total), shift


def log_of_total(shifted: Tensor, weights: Tensor, axis: Any) -> Tensor:
    """`log(sum(weights))`, for `weights = exp(shifted)` whose peak is 1."""
    # The peak's own 1 is kept out of the sum, where it would swallow the small terms.
    is_peak = shifted == 0
    others = reduce("add", where(is_peak, 0, weights), axis)
    return log1p(others + (reduce("add", as_tensor(is_peak, weights.dtype), axis) - 1))


@float_operator
def hardmax(x: Tensor, axis: Any = -1) -> Tensor:
    """1 at the first maximum over one axis, or several jointly, and 0 elsewhere."""
    axes = some_axes(axis, x.ndim)
    if build.is_empty(x.sizes):
        return Tensor(x.node)
    return as_tensor(flat_positions(x.sizes, axes) == position_of_extreme("maximum", x, axes), x.dtype)


def trailing_axes(x: Tensor, axis: int) -> list[int]:
    return list(range(one_axis(axis, x.ndim), x.ndim))


def _rough_mean(x: Tensor, axes: list[int]) -> Tensor:
    # Divided first, and by twice their count, finite values have a finite sum.
    half = reduce("add", x * (0.5 / element_count(x, axes)), axes)
    limit = float(np.finfo(x.dtype).max) / 2
    result: Tensor = clip(half, -limit, limit) * 2
    return result


def _mean_where(is_needed: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    """The mean of the rows that need it. Kernels skip the others, which give 0."""
    return mean(apply("gate", is_needed, x, as_tensor(0, x.dtype)), axes, keepdims=True)


def centred(x: Tensor, axes: list[int]) -> Tensor:
    """`x` less its mean. A second pass takes off what the first mean lost to rounding, which a small
    variance would magnify. So equal values give exactly 0."""
    rest: Tensor = x - _rough_mean(x, axes)
    return rest - mean(rest, axes, keepdims=True)


def _shrink(is_huge: Tensor, dtype: DType, exponent: int = 1) -> Tensor:
    """For rows whose sum of squares overflowed, a power of two that brings it well within range; else 1."""
    return where(is_huge, as_tensor(2.0 ** -(exponent * (np.finfo(dtype).maxexp * 5 // 8)), dtype), 1)


def _inverse_root(
    x: Tensor, axes: list[int], epsilon: Operand, estimate: Tensor, is_huge: Tensor, is_poor: Tensor
) -> Tensor:
    """`1 / sqrt(mean(x * x) + epsilon)`. Where the `estimate` of that mean is poor, it is taken again."""
    scale = _shrink(is_huge, x.dtype)
    squares = where(is_poor, _mean_where(is_poor, square(x * scale), axes), estimate)
    # Scaled, epsilon would underflow, and leave equal values nothing to divide by.
    floor = where(is_huge, float(np.finfo(x.dtype).tiny), as_tensor(epsilon, x.dtype))
    return scale / sqrt(squares + floor)


def inverse_root_mean_square(x: Tensor, axes: list[int], epsilon: Operand) -> Tensor:
    squares = mean(square(x), axes, keepdims=True)
    is_huge = ~isfinite(squares)
    return _inverse_root(x, axes, epsilon, squares, is_huge, is_huge)


def standardised(x: Tensor, axes: list[int], epsilon: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`centred(x)` at variance 1, with the mean and the inverse of the deviation.

    Two plain sums do for a row whose mean is less than its deviation.
    """
    rough, squares = _rough_mean(x, axes), mean(square(x), axes, keepdims=True)
    variance, is_huge = squares - square(rough), ~isfinite(squares)
    is_poor = is_huge | (variance <= square(rough))
    # Each sweep subtracts for itself, since a difference that kernels shared would be stored.
    lost = _mean_where(is_poor, (x - rough) * _shrink(is_huge, x.dtype), axes) * _shrink(is_huge, x.dtype, -1)
    deviations = x - rough - lost
    factor = _inverse_root(x - rough - lost, axes, epsilon, variance, is_huge, is_poor)
    return deviations * factor, rough + lost, factor


@float_operator
def rms_norm(x: Tensor, scale: Operand | None = None, axis: int = -1, epsilon: Operand = 1e-5) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, over the axes from `axis` on."""
    result = x * inverse_root_mean_square(x, trailing_axes(x, axis), epsilon)
    return result if scale is None else result * scale


@float_operator
def layer_norm(
    x: Tensor,
    scale: Operand | None = None,
    bias: Operand | None = None,
    axis: int = -1,
    epsilon: Operand = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `axis` on."""
    result, _, _ = standardised(x, trailing_axes(x, axis), epsilon)
    result = result if scale is None else result * scale
    return result if bias is None else result + bias
