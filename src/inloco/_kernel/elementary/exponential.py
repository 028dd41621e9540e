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
from inloco._kernel.elementary.polynomial import Approximation, evaluate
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


def reduced_exp(reduced: Value) -> Value:
    return reduced.builder.fma(reduced, evaluate(coefficients.EXP, reduced), 1)


def reduced_expm1(reduced: Value) -> Value:
    return reduced.builder.fma(reduced * reduced, evaluate(coefficients.EXPM1, reduced), reduced)


def _last_product(left: Value, right: Value) -> Value:
    """A product with no sign. Where it is subnormal, Zen 3 stalls in a multiplication but not in an FMA."""
    return left.builder.fma(left, right, 0) if left.builder.machine.has_fma else left * right


def scale_widely(value: Value, shifted: Value) -> Value:
    """A positive `value` times 2^n, where `shifted` holds n plus twice the bias.

    Two factors reach both overflow and the subnormals, and only the second product rounds.
    """
    width = fraction_bits(value.dtype)
    first = (bits(shifted) >> 1) << width
    second = (bits(shifted) << width) - first
    return _last_product(value * first.bitcast(value.dtype), second.bitcast(value.dtype))


def clamp_widely(x: Value, unit: float = math.log(2)) -> Value:
    """`x` within the reach of `scale_widely`, if `unit` of it doubles the result.

    At the low end the factors are 0, so masked scores never meet the slow handling of underflow.
    """
    bias = exponent_bias(x.dtype)
    return clamp(x, -2 * bias * unit, (bias + 2) * unit)


def exp(x: Value) -> Value:
    shifted, reduced = reduce(clamp_widely(x), 2 * exponent_bias(x.dtype))
    return scale_widely(reduced_exp(reduced), shifted)


def exp2(x: Value) -> Value:
    x = clamp_widely(x, 1)
    shift = rounding_shift(x.dtype) + 2 * exponent_bias(x.dtype)
    shifted = x + shift
    reduced = x - (shifted - shift)
    return scale_widely(x.builder.fma(reduced, evaluate(coefficients.EXP2, reduced), 1), shifted)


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


def magnified_exp(x: Value) -> tuple[Value, float]:
    """exp(x) times a constant, and that constant, for x far below overflow.

    It is normal wherever exp(x) is subnormal, and 0 below that, so only a caller's last operation can
    meet the slow handling of subnormals.
    """
    headroom = fraction_bits(x.dtype) + 1
    offset = exponent_bias(x.dtype) + headroom
    shifted, reduced = reduce(x.builder.greater(-offset * math.log(2), x), offset)
    return reduced_exp(reduced) * power_of_two(shifted), 2.0**headroom


def sigmoid(x: Value) -> Value:
    builder = x.builder
    growth, one = magnified_exp(builder.lesser(saturation(x.dtype), x))
    # The quotient stays magnified, because division is slowest of all with subnormals.
    return _last_product(growth / builder.fma(growth, 1 / one, 1), builder.constant(1 / one, x.dtype))


def softplus(x: Value) -> Value:
    """max(x, 0) + log1p(exp(-|x|))."""
    builder = x.builder
    magnified, one = magnified_exp(-abs(x))
    # The addend is too small to show in the ratio, and keeps subnormals out of its polynomials.
    decay = builder.fma(magnified, 1 / one, 2.0**-8 / one)
    numerator, denominator = coefficients.SOFTPLUS[x.dtype]
    slope = evaluate({x.dtype: Approximation(tuple(term / one for term in numerator), denominator)}, decay)
    # With +0, LLVM would make two instructions of the maximum.
    return builder.fma(magnified, builder.fma(decay, slope, 1 / one), builder.greater(x, -0.0))
