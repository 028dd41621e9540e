"""C's pow, as exp(y log|x|).

exp magnifies the logarithm's error by up to 745, so both work beyond the result's precision. The
result is then exact wherever it can be. They use pairs of floats, since many GPUs lack float64.
"""

import math
from fractions import Fraction

from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.exponential import clamp_widely, ln2_terms, nearest_exponent, scale_widely
from inloco._kernel.elementary.floats import (
    clamp,
    exponent_bias,
    fraction_bits,
    product_with_error,
    split_constant,
    sum_with_error,
    with_sign_of,
)
from inloco._kernel.elementary.logarithm import decompose
from inloco._kernel.elementary.polynomial import evaluate
from inloco._kernel.elementary.rounding import rint
from inloco._kernel.ir import Value

# An even number that takes every base but 1 out of range, and whose product with log(1) is not NaN.
_HUGE_EXPONENT = 2.0**70


def _extended_log(x: Value) -> tuple[Value, Value]:
    """log(x) in two terms, with 11 extra bits: k ln 2 + 2 (s + s^3 / 3 + ...) for s = f / (2 + f)."""
    builder, dtype = x.builder, x.dtype
    exponent, fraction = decompose(x)
    divisor, divisor_low = sum_with_error(builder.constant(2, dtype, x.lanes), fraction)
    inverse = 1 / divisor
    ratio = fraction * inverse
    product, product_low = product_with_error(ratio, divisor)
    ratio_low = builder.fma(-ratio, divisor_low, fraction - product - product_low) * inverse

    square, square_low = product_with_error(ratio, ratio)
    cube, cube_low = product_with_error(square, ratio)
    cube_low = builder.fma(square_low, ratio, cube_low)
    third, third_low = split_constant(Fraction(1, 3), *[fraction_bits(dtype) + 1] * 2)
    cubic, cubic_low = product_with_error(cube, builder.constant(third, dtype, x.lanes))
    rest = builder.fma(square, evaluate(coefficients.POWER_LOG, square), third_low)
    # The slope of arctanh carries the low term of s.
    slope = builder.fma(square, square, square)
    low = builder.fma(ratio_low, slope, ratio_low) + builder.fma(cube_low, third, cubic_low)
    series, series_low = sum_with_error(ratio, cubic)
    low = builder.fma(cube, rest, low + series_low)

    ln2_high, ln2_low = ln2_terms(dtype)
    high, high_low = sum_with_error(exponent * ln2_high, series + series)
    high, low = sum_with_error(high, builder.fma(low, 2, builder.fma(exponent, ln2_low, high_low)))
    return builder.select(abs(exponent) < math.inf, high, exponent), low


def _positive_power(base: Value, y: Value) -> Value:
    builder, dtype = base.builder, base.dtype
    logarithm, logarithm_low = _extended_log(base)
    product, product_low = product_with_error(y, logarithm)
    high = clamp_widely(product)
    low = builder.select(high.equals(product), builder.fma(y, logarithm_low, product_low), 0)
    shifted, exponent = nearest_exponent(high, 2 * exponent_bias(dtype))
    ln2_high, ln2_low = ln2_terms(dtype)
    reduced, reduced_low = sum_with_error(
        builder.fma(exponent, -ln2_high, high), builder.fma(exponent, -ln2_low, low)
    )
    linear, linear_low = sum_with_error(builder.constant(1, dtype, y.lanes), reduced)
    tail = builder.fma(reduced_low, linear, linear_low)
    tail = builder.fma(reduced * reduced, evaluate(coefficients.EXPM1, reduced), tail)
    return scale_widely(linear + tail, shifted)


def power(x: Value, y: Value) -> Value:
    builder = x.builder
    y = clamp(y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    magnitude = _positive_power(abs(x), y)
    is_whole = rint(y).equals(y)
    half = y * 0.5
    is_odd = is_whole & rint(half).differs(half)
    result = builder.select(is_odd, with_sign_of(magnitude, x), magnitude)
    result = builder.select(~is_whole & (x < 0) & (x > -math.inf), math.nan, result)
    return builder.select(y.equals(0) | x.equals(1), 1, result)
