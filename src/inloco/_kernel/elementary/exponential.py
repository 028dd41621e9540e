"""Exponentials: x = n ln 2 + r, so exp(x) = 2^n exp(r) with |r| at most ln(2) / 2."""

import math

from inloco._base.dtypes import DType
from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.floats import (
    LN2,
    bits,
    clamp,
    exponent_bias,
    fraction_bits,
    power_of_two,
    rounding_shift,
    split_constant,
)
from inloco._kernel.elementary.polynomial import evaluate, polynomial
from inloco._kernel.ir import Value


def ln2_terms(dtype: DType) -> list[float]:
    """ln 2 in two terms, the first so short that its product with any exponent is exact."""
    precision = fraction_bits(dtype) + 1
    return split_constant(LN2, precision - exponent_bias(dtype).bit_length() - 1, precision)


def nearest_exponent(x: Value, offset: int) -> tuple[Value, Value]:
    """A float with n + `offset` in its low bits, and n."""
    shift = rounding_shift(x.dtype) + offset
    shifted = x.builder.fma(x, 1 / math.log(2), shift)
    return shifted, shifted - shift


def reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """A float with n + `offset` in its low bits, and r."""
    shifted, exponent = nearest_exponent(x, offset)
    high, low = ln2_terms(x.dtype)
    return shifted, x.builder.fma(exponent, -low, x.builder.fma(exponent, -high, x))


def reduced_expm1(reduced: Value) -> Value:
    return reduced.builder.fma(reduced * reduced, evaluate(coefficients.EXPM1, reduced), reduced)


def scale_widely(value: Value, shifted: Value) -> Value:
    """`value` times 2^n, where `shifted` holds n plus twice the bias.

    Two factors reach both overflow and the subnormals, and only the second product rounds.
    """
    width = fraction_bits(value.dtype)
    first = (bits(shifted) >> 1) << width
    second = (bits(shifted) << width) - first
    return value * first.bitcast(value.dtype) * second.bitcast(value.dtype)


def clamp_widely(x: Value, unit: float = math.log(2)) -> Value:
    """`x` within the reach of `scale_widely`, if `unit` of it doubles the result.

    At the low end the factors are 0, so masked scores never meet the slow handling of underflow.
    """
    bias = exponent_bias(x.dtype)
    return clamp(x, -2 * bias * unit, (bias + 2) * unit)


def exp(x: Value) -> Value:
    shifted, reduced = reduce(clamp_widely(x), 2 * exponent_bias(x.dtype))
    return scale_widely(polynomial(reduced, (1, *coefficients.EXP[x.dtype].numerator)), shifted)


def exp2(x: Value) -> Value:
    x = clamp_widely(x, 1)
    shift = rounding_shift(x.dtype) + 2 * exponent_bias(x.dtype)
    shifted = x + shift
    reduced = x - (shifted - shift)
    return scale_widely(polynomial(reduced, (1, *coefficients.EXP2[x.dtype].numerator)), shifted)


def scaled_expm1(x: Value, halvings: int) -> Value:
    """expm1(x), worked out at 2^-`halvings` of its size, for x that gives a normal 2^(n - `halvings`)."""
    shifted, reduced = reduce(x, exponent_bias(x.dtype) - halvings)
    scale = power_of_two(shifted)
    return x.builder.fma(scale, reduced_expm1(reduced), scale - 2.0**-halvings)


def unless_tiny(x: Value, result: Value) -> Value:
    """`result`, but x itself where x^2 is lost beside it. That keeps -0 and every bit of a subnormal."""
    return x.builder.select(abs(x) < 2.0 ** -(fraction_bits(x.dtype) + 2), x, result)


def saturation(dtype: DType) -> float:
    """From here on, exp(-x) is lost beside 1."""
    return (fraction_bits(dtype) + 4) * math.log(2)


def expm1(x: Value) -> Value:
    # Just past overflow, where 2^(n - 1) is still finite.
    highest = (exponent_bias(x.dtype) + 1.25) * math.log(2)
    half = scaled_expm1(clamp(x, -saturation(x.dtype), highest), 1)
    return unless_tiny(x, half + half)


def _exp_without_overflow(x: Value) -> Value:
    """exp(x) for x far below overflow, where one factor can reach the subnormals.

    The factor is too large by a constant that the coefficients take back. It is 0 just where the
    result must be.
    """
    headroom = fraction_bits(x.dtype) + 1
    offset = exponent_bias(x.dtype) + headroom
    shifted, reduced = reduce(x.builder.greater(-offset * math.log(2), x), offset)
    terms = [term * 2.0**-headroom for term in (1, *coefficients.EXP[x.dtype].numerator)]
    return polynomial(reduced, terms) * power_of_two(shifted)


def sigmoid(x: Value) -> Value:
    growth = _exp_without_overflow(x.builder.lesser(saturation(x.dtype), x))
    return growth / (growth + 1)


def softplus(x: Value) -> Value:
    """max(x, 0) + log1p(exp(-|x|))."""
    builder = x.builder
    decay = _exp_without_overflow(-abs(x))
    ratio = builder.fma(decay, evaluate(coefficients.SOFTPLUS, decay), 1)
    return builder.fma(decay, ratio, builder.greater(x, 0))
