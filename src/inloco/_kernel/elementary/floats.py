"""The layout of floats, and exact arithmetic on them."""

import math
from fractions import Fraction

import numpy as np

from inloco._base.dtypes import DType, signed_like, unsigned_like
from inloco._kernel.ir import Value

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


def fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype).nmant)


def exponent_bias(dtype: DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def bits_of(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(unsigned_like(dtype)))


def bits(x: Value) -> Value:
    return x.bitcast(unsigned_like(x.dtype))


def sign_bit(x: Value) -> Value:
    return bits(x) & bits_of(-0.0, x.dtype)


def has_sign_bit(x: Value) -> Value:
    return x.bitcast(signed_like(x.dtype)) < 0


def flip_sign(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign`, which has no other bit, has its top bit."""
    return (bits(x) ^ sign).bitcast(x.dtype)


def with_sign_of(magnitude: Value, source: Value) -> Value:
    """`magnitude`, made negative where `source` is."""
    return (bits(magnitude) | sign_bit(source)).bitcast(source.dtype)


def clamp(x: Value, low: float, high: float) -> Value:
    """Keeps NaN."""
    return x.builder.lesser(high, x.builder.greater(low, x))


def rounding_shift(dtype: DType) -> float:
    """Adding this rounds a small number to an integer, and leaves that integer in the sum's low bits."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def power_of_two(shifted: Value) -> Value:
    """The float whose exponent field is the low bits of `shifted`. A field of 0 gives 0."""
    return (bits(shifted) << fraction_bits(shifted.dtype)).bitcast(shifted.dtype)


def inverse_bound(x: Value) -> Value:
    """The greatest power of two whose product with a positive, normal `x` is below 1."""
    return 0.5 / (bits(x) & bits_of(math.inf, x.dtype)).bitcast(x.dtype)


def split_constant(number: Fraction, *widths: int) -> list[float]:
    """Terms that add up to `number`, with so many significant bits each."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        terms.append(float(round(number / unit) * unit))
        number -= Fraction(terms[-1])
    return terms


def upper_half(x: Value) -> Value:
    """`x` cut to half its significant bits, so that the product of two is exact."""
    return (bits(x) & -(1 << (fraction_bits(x.dtype) + 2) // 2)).bitcast(x.dtype)


def sum_with_error(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and what it lacks. `larger` may also be 0."""
    total = larger + smaller
    return total, (larger - total) + smaller


def product_with_error(left: Value, right: Value) -> tuple[Value, Value]:
    """The rounded product and what it lacks."""
    product = left * right
    if left.builder.machine.has_fma:
        return product, left.builder.fma(left, right, -product)
    left_high, right_high = upper_half(left), upper_half(right)
    left_low, right_low = left - left_high, right - right_high
    error = left_high * right_high - product + left_high * right_low + left_low * right_high
    return product, error + left_low * right_low
