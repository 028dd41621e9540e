"""Logarithms: x = 2^k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""

import math
from fractions import Fraction

from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.floats import (
    bits,
    bits_of,
    exponent_bias,
    fraction_bits,
    split_constant,
    with_sign_of,
)
from inloco._kernel.elementary.polynomial import evaluate
from inloco._kernel.ir import Value

_LOG10_OF_2 = Fraction("0.30102999566398119521373889472449302676818988146211")


def decompose(x: Value) -> tuple[Value, Value]:
    """k and f. Where the logarithm is infinite or NaN, k is that value and f is finite."""
    builder, dtype = x.builder, x.dtype
    width, bias = fraction_bits(dtype), exponent_bias(dtype)
    smallest_normal = 2.0 ** (1 - bias)
    # The exponent field becomes a float as the low bits of `whole`: AVX2 cannot convert 64-bit integers.
    whole = 2.0**width
    normal = builder.variable(x)
    origin = builder.variable(builder.constant(whole + bias, dtype, x.lanes))
    lowest, infinity = bits_of(smallest_normal, dtype), bits_of(math.inf, dtype)
    with builder.when(builder.any(bits(x) - lowest >= infinity - lowest), rare=True):
        is_small = x < smallest_normal
        normal.set(builder.select(is_small, x * whole, x))
        finite = builder.select(is_small, whole + bias + width, origin.get())
        special = builder.select(x.equals(0), math.inf, builder.select(x > 0, -x, math.nan))
        origin.set(builder.select((x > 0) & (x < math.inf), finite, special))
    root = bits_of(math.sqrt(0.5), dtype)
    moved = bits(normal.get()) + (bits_of(1, dtype) - root)
    exponent = ((moved >> width) | bits_of(whole, dtype)).bitcast(dtype) - origin.get()
    return exponent, ((moved & ((1 << width) - 1)) + root).bitcast(dtype) - 1


def reduced_log1p(fraction: Value) -> Value:
    """log(1 + f) = 2 arctanh(s) for s = f / (2 + f). Writing 2 s as f - s f damps the error in s."""
    builder = fraction.builder
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    return builder.fma(ratio, builder.fma(square, evaluate(coefficients.LOG, square), -fraction), fraction)


def log(x: Value) -> Value:
    exponent, fraction = decompose(x)
    return x.builder.fma(exponent, math.log(2), reduced_log1p(fraction))


def log2(x: Value) -> Value:
    exponent, fraction = decompose(x)
    return x.builder.fma(reduced_log1p(fraction), math.log2(math.e), exponent)


def log10(x: Value) -> Value:
    builder = x.builder
    exponent, fraction = decompose(x)
    # An exact leading product makes powers of ten exact. At this width both terms are positive, so an
    # infinite k stays infinite.
    high, low = split_constant(_LOG10_OF_2, 11, fraction_bits(x.dtype) + 1)
    tail = builder.fma(reduced_log1p(fraction), math.log10(math.e), exponent * low)
    return builder.fma(exponent, high, tail)


def log1p(x: Value, doublings: Value | None = None) -> Value:
    """log((1 + x) 2^`doublings`)."""
    builder, dtype = x.builder, x.dtype
    total = x + 1
    exponent, fraction = decompose(total)
    # What the sum rounded away goes back into f, times 2^-k. It matters only for small k, so k is
    # bounded to keep that factor normal, and x to keep infinity out.
    bounded = builder.lesser(builder.greater(x, -1), 2.0 ** fraction_bits(dtype))
    lost = bounded - (bounded + 1 - 1)
    fraction = builder.fma(lost, _inverse_scale(bounded + 1), fraction)
    if doublings is not None:
        exponent = exponent + doublings
    return with_sign_of(builder.fma(exponent, math.log(2), reduced_log1p(fraction)), x)


def _inverse_scale(x: Value) -> Value:
    """2^-k."""
    one = bits_of(1, x.dtype)
    field = (bits(x) + (one - bits_of(math.sqrt(0.5), x.dtype))) & bits_of(math.inf, x.dtype)
    return (2 * one - field).bitcast(x.dtype)
