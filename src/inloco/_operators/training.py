"""Batch normalisation while it learns, and Adam's step.

Statistics have the rank of `x`, and are taken over the axes on which `scale` has size 1.
"""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64
from inloco._operators.arithmetic import power, sqrt, square
from inloco._operators.normalisations import centred
from inloco._operators.reductions import mean, reduce
from inloco._tracing.operands import as_tensor
from inloco._tracing.tensor import Tensor


def _pooled_axes(scale: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(scale.sizes) if size == 1]


def batch_norm_training(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` normalised by its own mean and biased variance, and those two."""
    axes = _pooled_axes(scale)
    deviations = centred(x, axes)
    variance = mean(square(deviations), axes, keepdims=True)
    return deviations * (scale / sqrt(variance + epsilon)) + bias, mean(x, axes, keepdims=True), variance


def batch_norm_gradients(
    x: Tensor,
    incoming: Tensor,
    centre: Tensor,
    variance: Tensor,
    scale: Tensor,
    epsilon: float,
    is_training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """With respect to `x`, the scale and the bias. In training, the statistics depend on `x` too."""
    axes, deviation = _pooled_axes(scale), sqrt(variance + epsilon)
    of_scale = reduce("add", incoming * (x - centre), axes) / deviation
    of_bias = reduce("add", incoming, axes)
    if is_training:
        deviations = centred(x, axes)
        slope = mean(incoming * deviations, axes, keepdims=True) / (variance + epsilon)
        incoming = incoming - mean(incoming, axes, keepdims=True) - deviations * slope
    return incoming * (scale / deviation), of_scale, of_bias


def adam_step(
    parameters: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    gradient: Tensor,
    step: Tensor,
    rate: float,
    first_decay: float,
    second_decay: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new parameters and moments. `epsilon` joins the second moment's root before its correction."""
    first_moment = first_moment * first_decay + gradient * (1 - first_decay)
    second_moment = second_moment * second_decay + square(gradient) * (1 - second_decay)
    # Early on these differences cancel most of float32's digits.
    first, second = (
        1 - power(as_tensor(decay, FLOAT64), as_tensor(step, FLOAT64))
        for decay in (first_decay, second_decay)
    )
    pace = as_tensor(rate * sqrt(second) / first, parameters.dtype)
    return parameters - pace * first_moment / (sqrt(second_moment) + epsilon), first_moment, second_moment
