"""Hyperbolic functions and their inverses."""

import math

from inloco._kernel.elementary.exponential import (
    nearest_exponent,
    reduce,
    reduced_expm1,
    saturation,
    scaled_expm1,
    unless_tiny,
)
from inloco._kernel.elementary.floats import exponent_bias, fraction_bits, power_of_two, with_sign_of
from inloco._kernel.elementary.logarithm import log1p
from inloco._kernel.ir import Value


def _bounded_magnitude(x: Value) -> Value:
    """|x|, up to just past the overflow of exp(x) / 2, where 2^(n - 2) is still finite."""
    return x.builder.lesser((exponent_bias(x.dtype) + 2.25) * math.log(2), abs(x))


def sinh(x: Value) -> Value:
    """(q + q / (q + 1)) / 2 for q = expm1(|x|)."""
    builder = x.builder
    quarter = scaled_expm1(_bounded_magnitude(x), 2)
    # The ratio is 1 long before infinity would make it NaN.
    bounded = builder.lesser(quarter, 2.0**60)
    magnitude = builder.fma(bounded / (bounded + 0.25), 0.5, quarter + quarter)
    return unless_tiny(x, with_sign_of(magnitude, x))


def cosh(x: Value) -> Value:
    builder = x.builder
    shifted, reduced = reduce(_bounded_magnitude(x), exponent_bias(x.dtype) - 2)
    scale = power_of_two(shifted)
    quarter = builder.fma(scale, reduced_expm1(reduced), scale)
    # The bound keeps a term that no longer matters from being subnormal.
    return builder.greater(1, builder.fma(quarter, 2, 0.125 / builder.lesser(quarter, 2.0**60)))


def tanh(x: Value) -> Value:
    """q / (q + 2) for q = expm1(2 |x|), which cannot pass 1."""
    builder = x.builder
    magnitude = abs(x)
    twice = builder.lesser(saturation(x.dtype), magnitude + magnitude)
    shifted, exponent = nearest_exponent(twice, exponent_bias(x.dtype))
    # One term of ln 2 is enough: tanh flattens faster than the error grows with n.
    reduced = builder.fma(exponent, -math.log(2), twice)
    scale = power_of_two(shifted)
    if x.dtype.itemsize == 4:
        growth = builder.fma(scale, reduced_expm1(reduced), scale - 1)
        return with_sign_of(growth / (growth + 2), x)
    # There is a division anyway, so exp(r) may be a quotient too: (even + odd) / (even - odd), Padé's
    # [6/6], is within 2e-19 at half the polynomial's length.
    square = reduced * reduced
    even = builder.fma(builder.fma(builder.fma(square, 1 / 665280, 1 / 792), square, 5 / 44), square, 1)
    twice_odd = builder.fma(builder.fma(square, 1 / 7920, 1 / 33) * square, reduced, reduced)
    growth = builder.fma(scale - 1, builder.fma(twice_odd, 0.5, even), twice_odd)
    return with_sign_of(growth / builder.fma(builder.fma(twice_odd, -0.5, even), 2, growth), x)


def _log1p_or_log_of_twice(argument: Value, x: Value) -> Value:
    """log1p(`argument`), but log(2 x) where x is so large that they agree and x^2 might overflow."""
    builder = x.builder
    is_large = x > 2.0 ** fraction_bits(x.dtype)
    doublings = builder.select(is_large, builder.constant(1, x.dtype), 0)
    return log1p(builder.select(is_large, x, argument), doublings)


def arcsinh(x: Value) -> Value:
    magnitude, square = abs(x), x * x
    argument = magnitude + square / (x.builder.unary("sqrt", square + 1) + 1)
    return with_sign_of(_log1p_or_log_of_twice(argument, magnitude), x)


def arccosh(x: Value) -> Value:
    builder = x.builder
    excess = builder.select(x < 1, math.nan, x - 1)
    root = builder.unary("sqrt", builder.fma(excess, excess, excess + excess))
    return _log1p_or_log_of_twice(excess + root, x)


def arctanh(x: Value) -> Value:
    magnitude = abs(x)
    return with_sign_of(log1p((magnitude + magnitude) / (1 - magnitude)) * 0.5, x)
