"""Softmax and the norms: several sweeps over each row, which fuse into one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from inloco._graph import build
from inloco._operators.arithmetic import clip, sqrt, square
from inloco._operators.functions import exp, log1p
from inloco._operators.logic import where
from inloco._operators.reductions import element_count, flat_positions, mean, position_of_extreme, reduce
from inloco._tracing.definition import float_operator
from inloco._tracing.operands import Operand, as_tensor, one_axis, some_axes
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
    return as_tensor(flat_positions(x, axes) == position_of_extreme("maximum", x, axes), x.dtype)


def trailing_axes(x: Tensor, axis: int) -> list[int]:
    return list(range(one_axis(axis, x.ndim), x.ndim))


def centred(x: Tensor, axes: list[int]) -> Tensor:
    """`x` less its mean. A second pass takes off what the first mean lost to rounding, which a small
    variance would magnify. So equal values give exactly 0."""
    # Divided first, and by twice their count, finite values have a finite sum.
    half = reduce("add", x * (0.5 / element_count(x, axes)), axes)
    limit = float(np.finfo(x.dtype).max) / 2
    rest: Tensor = x - clip(half, -limit, limit) * 2
    return rest - mean(rest, axes, keepdims=True)


def inverse_root_mean_square(x: Tensor, axes: list[int], epsilon: Operand) -> Tensor:
    return 1 / sqrt(mean(square(x), axes, keepdims=True) + epsilon)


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
    result = rms_norm(centred(x, trailing_axes(x, axis)), scale, axis, epsilon)
    return result if bias is None else result + bias
