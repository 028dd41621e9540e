"""The error function, its complement, and GELU."""

import math

from inloco._base.dtypes import FLOAT32, FLOAT64
from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.exponential import (
    ln2_terms,
    nearest_exponent,
    reduce,
    reduced_exp,
    reduced_expm1,
    scale_widely,
)
from inloco._kernel.elementary.floats import (
    exponent_bias,
    fraction_bits,
    power_of_two,
    product_with_error,
    rounding_shift,
    upper_half,
    with_sign_of,
)
from inloco._kernel.elementary.polynomial import evaluate
from inloco._kernel.ir import Value

# The fits end here, where erf has rounded to 1 and erfc to 0.
_ERF_END = {FLOAT32: 4.0, FLOAT64: 6.0}
_ERFC_END = {FLOAT32: 10.5, FLOAT64: 27.5}
# The slope of log2(erfc(x)) at 0: -2 / (sqrt(pi) ln 2).
_ERF_SLOPE = -1.627907028611115


def erf(x: Value) -> Value:
    """1 - 2^t for t = log2(erfc(|x|)), formed like expm1: one formula for the whole range."""
    builder = x.builder
    magnitude = builder.lesser(_ERF_END[x.dtype], abs(x))
    slope = builder.fma(magnitude, evaluate(coefficients.ERF, magnitude), _ERF_SLOPE)
    shift = rounding_shift(x.dtype) + exponent_bias(x.dtype)
    shifted = builder.fma(magnitude, slope, shift)
    reduced = builder.fma(magnitude, slope, shift - shifted)
    scale = power_of_two(shifted)
    return with_sign_of(builder.fma(-(scale * reduced), evaluate(coefficients.EXP2, reduced), 1 - scale), x)


def erfc(x: Value) -> Value:
    builder = x.builder
    magnitude = builder.lesser(_ERFC_END[x.dtype], abs(x))
    # exp would magnify the rounding of x^2, so the square is kept in two terms.
    head = upper_half(magnitude)
    high, low = -(head * head), (head - magnitude) * (head + magnitude)
    shifted, exponent = nearest_exponent(high + low, 2 * exponent_bias(x.dtype))
    ln2_high, ln2_low = ln2_terms(x.dtype)
    growth = reduced_expm1(builder.fma(exponent, -ln2_high, high) + builder.fma(exponent, -ln2_low, low))
    # 1.75 is near the divisor's final slope, sqrt(pi), which leaves the fit only a small share.
    rest = builder.fma(magnitude, evaluate(coefficients.ERFC, magnitude), 1)
    tail = scale_widely((growth + 1) / builder.fma(magnitude, 1.75, rest), shifted)
    return builder.select(x < 0, 2 - tail, tail)


def gelu(x: Value) -> Value:
    """max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2, which does not cancel below 0 as 1 + erf does."""
    builder = x.builder
    # Magnified by 2^`headroom`, the exponential is normal for as long as the result is not 0, and then 0.
    headroom = fraction_bits(x.dtype) + 1
    offset = exponent_bias(x.dtype) + headroom
    magnitude = builder.lesser(math.sqrt(2 * offset * math.log(2)), abs(x))
    high, low = product_with_error(magnitude * -0.5, magnitude)
    shifted, reduced = reduce(high, offset)
    density = reduced_exp(reduced + low) * power_of_two(shifted)
    tail = density * (magnitude * evaluate(coefficients.NORMAL_TAIL, magnitude))
    return builder.fma(tail, -(2.0**-headroom), builder.greater(-0.0, x))
