"""Inverse sine, cosine and tangent."""

import math

from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.angle_reduction import PI
from inloco._kernel.elementary.floats import fraction_bits, has_sign_bit, split_constant, with_sign_of
from inloco._kernel.elementary.polynomial import evaluate_odd
from inloco._kernel.ir import Value


def _quarter_turns_less(count: int, angle: Value) -> Value:
    """`count` pi / 2 - `angle`, free of the rounding of pi."""
    precision = fraction_bits(angle.dtype) + 1
    high, low = split_constant(count * PI / 2, precision, precision)
    return high - (angle - low)


def _reduced_arcsin(x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2, and there arccos(|x|) / 2, elsewhere arcsin(|x|)."""
    builder = x.builder
    magnitude = abs(x)
    is_large = magnitude > 0.5
    square = builder.select(is_large, builder.fma(magnitude, -0.5, 0.5), x * x)
    sine = builder.select(is_large, builder.unary("sqrt", square), magnitude)
    return is_large, evaluate_odd(coefficients.ARCSIN, sine, square)


def arcsin(x: Value) -> Value:
    is_large, angle = _reduced_arcsin(x)
    return with_sign_of(x.builder.select(is_large, _quarter_turns_less(1, angle + angle), angle), x)


def arccos(x: Value) -> Value:
    builder = x.builder
    is_large, angle = _reduced_arcsin(x)
    outer = builder.select(x < 0, _quarter_turns_less(2, angle + angle), angle + angle)
    return builder.select(is_large, outer, _quarter_turns_less(1, with_sign_of(angle, x)))


def _first_quadrant_angle(is_steep: Value, ratio: Value) -> Value:
    """From the ratio of the shorter side to the longer."""
    angle = evaluate_odd(coefficients.ARCTAN, ratio, ratio * ratio)
    return ratio.builder.select(is_steep, _quarter_turns_less(1, angle), angle)


def arctan(x: Value) -> Value:
    magnitude = abs(x)
    is_steep = magnitude > 1
    ratio = x.builder.select(is_steep, 1 / x.builder.greater(magnitude, 1), magnitude)
    return with_sign_of(_first_quadrant_angle(is_steep, ratio), x)


def arctan2(y: Value, x: Value) -> Value:
    builder = x.builder
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    shorter, longer = builder.select(is_steep, run, rise), builder.select(is_steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = builder.select(longer.equals(0), shorter, shorter / longer)
    ratio = builder.select(shorter.equals(math.inf) & longer.equals(math.inf), 1, ratio)
    angle = _first_quadrant_angle(is_steep, ratio)
    return with_sign_of(builder.select(has_sign_bit(x), _quarter_turns_less(2, angle), angle), y)
