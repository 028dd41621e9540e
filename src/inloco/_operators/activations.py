"""Activations. Each passes NaN on, and computes 16-bit floats in float32 with one rounding."""

from __future__ import annotations

import math

from inloco._base import dtypes
from inloco._base.errors import ArgumentError
from inloco._operators.arithmetic import ceil, clip, maximum
from inloco._operators.definition import float_operator, operator
from inloco._operators.functions import expm1, sigmoid, tanh
from inloco._operators.logic import where
from inloco._tracing.operands import Operand, apply, as_tensor
from inloco._tracing.tensor import Tensor


@float_operator
def linear(x: Tensor, alpha: Operand = 1.0, beta: Operand = 0.0) -> Tensor:
    """`alpha * x + beta`."""
    return x * alpha + beta


@operator
def relu(x: Tensor) -> Tensor:
    """`maximum(x, 0)`."""
    return maximum(x, as_tensor(0, x.dtype))


@float_operator
def leaky_relu(x: Tensor, alpha: Operand = 0.01) -> Tensor:
    """`alpha * x` below 0, else `x`."""
    return prelu(x, alpha)


@operator
def prelu(x: Tensor, slope: Operand) -> Tensor:
    """`slope * x` below 0, else `x`; integers too."""
    return where(x < 0, x * slope, x)


@float_operator
def thresholded_relu(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    """`x` above `alpha`, else 0."""
    return where(x <= alpha, 0, x)


@float_operator
def elu(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` below 0, else `x`."""
    return where(x < 0, expm1(x) * alpha, x)


@float_operator
def celu(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    """`alpha * (exp(x / alpha) - 1)` below 0, else `x`."""
    return where(x < 0, expm1(x / alpha) * alpha, x)


@float_operator
def selu(x: Tensor, alpha: Operand = 1.6732632423543772, gamma: Operand = 1.0507009873554805) -> Tensor:
    """`gamma * elu(x, alpha)`."""
    return elu(x, alpha) * gamma


@float_operator
def hard_sigmoid(x: Tensor, alpha: Operand = 0.2, beta: Operand = 0.5) -> Tensor:
    """`clip(alpha * x + beta, 0, 1)`."""
    return clip(x * alpha + beta, 0, 1)


@float_operator
def hard_swish(x: Tensor, alpha: Operand = 1 / 6, beta: Operand = 0.5) -> Tensor:
    """`x * hard_sigmoid(x, alpha, beta)`."""
    return x * hard_sigmoid(x, alpha, beta)


@float_operator
def swish(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    """`x * sigmoid(alpha * x)`."""
    return x * sigmoid(x * alpha)


@float_operator
def scaled_tanh(x: Tensor, alpha: Operand = 1.0, beta: Operand = 1.0) -> Tensor:
    """`alpha * tanh(beta * x)`."""
    return tanh(x * beta) * alpha


@float_operator
def softplus(x: Tensor, steepness: Operand = 1.0) -> Tensor:
    """`log(1 + exp(steepness * x)) / steepness`, without overflow."""
    return apply("softplus", x * steepness) / steepness


@float_operator
def parametric_softplus(x: Tensor, alpha: Operand = 1.0, beta: Operand = 1.0) -> Tensor:
    """`alpha * log(1 + exp(beta * x))`, without overflow."""
    return apply("softplus", x * beta) * alpha


@float_operator
def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    # Infinity would give Inf / Inf; from 2**60 on the result is 1 in every type.
    bounded = clip(x, -(2.0**60), 2.0**60)
    return bounded / (abs(bounded) + 1)


@float_operator
def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return x * tanh(softplus(x))


@operator
def shrink(x: Tensor, lambd: Operand = 0.5, bias: Operand = 0.0) -> Tensor:
    """`x - bias` above `lambd`, `x + bias` below `-lambd`, else 0; integers too."""
    wide = as_tensor(x, dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64)
    result = where(wide < -lambd, wide + bias, where(wide <= lambd, 0, wide - bias))
    if dtypes.is_float(x.dtype) or x.dtype.itemsize < 8:
        return as_tensor(result, x.dtype)
    # From 2**52 on a float64 drops the fraction, then low bits, so there the bias is taken in whole steps.
    steps = as_tensor(as_tensor(ceil(as_tensor(bias, wide.dtype)), dtypes.INT64), x.dtype)
    is_long = (abs(wide) >= 2.0**52) & (result != 0)
    return where(is_long, where(wide < -lambd, x + steps, x - steps), as_tensor(result, x.dtype))


@float_operator
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its usual approximation if `approximate` is "tanh"."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}')
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
        return x * sigmoid((x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)) * x)
    return apply("gelu", x)
