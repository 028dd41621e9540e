"""Writing an angle as n steps and a rest of at most half a step, for steps of pi or pi / 2."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from inloco._base.dtypes import FLOAT32, FLOAT64, INT64, UINT8, UINT64, Array, unsigned_like
from inloco._kernel.elementary.floats import (
    bits,
    exponent_bias,
    fraction_bits,
    product_with_error,
    rounding_shift,
    split_constant,
    sum_with_error,
)
from inloco._kernel.elementary.slow_lanes import repair_lanes
from inloco._kernel.ir import Value

# Bits of 1 / (2 pi) after the point: the largest float64 is a whole number times 2^971, and takes
# the 192 bits that follow the first 971.
_TABLE_BITS = 1168
# Zeros before the point, which small exponents read.
_TABLE_BYTES = _TABLE_BITS // 8 + 8


def _compute_pi(precision: int) -> Fraction:
    """Machin's formula."""

    def arctan_of_inverse(number: int) -> int:
        total, power, divisor = 0, (1 << precision) // number, 1
        while power:
            total += power // divisor if divisor % 4 == 1 else -(power // divisor)
            power, divisor = power // number**2, divisor + 2
        return total

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), 1 << precision)


PI = _compute_pi(_TABLE_BITS + 32)


@cache
def _inverse_turn() -> Array:
    """1 / (2 pi) in fixed point, least significant byte first."""
    return np.frombuffer(int((1 << _TABLE_BITS) / (2 * PI)).to_bytes(_TABLE_BYTES, "little"), UINT8)


def _high_product(left: Value, right: Value) -> Value:
    """The upper 64 bits of the product."""
    left_high, right_high = left >> 32, right >> 32
    middle = left_high * (right & 0xFFFFFFFF) + ((left & 0xFFFFFFFF) * (right & 0xFFFFFFFF) >> 32)
    other = (left & 0xFFFFFFFF) * right_high + (middle & 0xFFFFFFFF)
    return left_high * right_high + (middle >> 32) + (other >> 32)


def _reduce_huge(angle: Value, steps_per_turn: int) -> list[Value]:
    """Payne and Hanek's reduction of a positive, finite scalar.

    The angle is an integer times 2^e. Bits of 1 / (2 pi) down to 2^-e give whole turns, so the product
    with the next 192, modulo 2^192, is the fraction of a turn. No float64 is nearer than 2^-64 turns
    to a multiple of pi / 2, so its upper 128 bits are enough.
    """
    builder, dtype = angle.builder, angle.dtype
    stored, width = bits(angle).convert(UINT64), fraction_bits(dtype)
    # Counted from a whole byte; the odd bits of e move into the integer.
    scaled = (stored >> width) - (exponent_bias(dtype) + width - 64)
    digits = ((stored & ((1 << width) - 1)) | (1 << width)) << (scaled & 7)
    start = (_TABLE_BITS + 64 - 192) // 8 - (scaled >> 3).convert(INT64)
    table = builder.table(_inverse_turn())
    words = [builder.load(table, start + offset, UINT64) for offset in (0, 8, 16)]
    upper = digits * words[2] + _high_product(digits, words[1])
    lower = builder.constant(0, UINT64)
    if dtype == FLOAT64:
        carried = _high_product(digits, words[0])
        lower = digits * words[1] + carried
        upper = upper + (lower < carried).convert(UINT64)

    step_bits = 65 - steps_per_turn.bit_length()
    count = (upper + (1 << (step_bits - 1))) >> step_bits
    rest = (upper - (count << step_bits)).bitcast(INT64)
    # The rest and its unit have two terms each, so the result rounds only once.
    head = rest.convert(dtype)
    tail = (rest - head.convert(INT64)).convert(dtype) + (lower >> 1).bitcast(INT64).convert(dtype) * 2.0**-63
    unit, unit_low = split_constant(2 * PI / 2**64, width + 1, width + 1)
    product, lost = product_with_error(head, builder.constant(unit, dtype))
    reduced = product + (lost + head * unit_low + tail * unit)
    return [count.convert(unsigned_like(dtype)).bitcast(dtype), reduced]


def _subtract_steps(angle: Value, count: Value, step: Fraction) -> tuple[Value, float]:
    """Cody and Waite's reduction, and the largest angle that it serves.

    Up to there, the products that cancel come off exactly, and the rest is within the fitted range.
    """
    builder, dtype = angle.builder, angle.dtype
    if builder.machine.has_fma:
        for term in split_constant(step, *[fraction_bits(dtype) + 1] * 3):
            angle = builder.fma(count, -term, angle)
        return angle, 2.0**17 if dtype == FLOAT32 else 2.0**39
    if dtype == FLOAT32:
        first, second = (count.convert(FLOAT64) * term for term in split_constant(step, 37, 53))
        return (angle.convert(FLOAT64) - first - second).convert(FLOAT32), 2.0**15
    first, second, third, fourth = (count * -term for term in split_constant(step, 33, 33, 33, 53))
    rest, lost = sum_with_error(angle + first, second)
    return rest + (lost + third) + fourth, 2.0**20


def reduce_angle(angle: Value, steps_per_turn: int) -> tuple[Value, Value]:
    """An integer that equals n modulo `steps_per_turn`, and the rest, for an angle with no sign."""
    builder, dtype = angle.builder, angle.dtype
    step = 2 * PI / steps_per_turn
    shift = rounding_shift(dtype)
    shifted = builder.fma(angle, float(1 / step), shift)
    reduced, limit = _subtract_steps(angle, shifted - shift, step)
    shifted, reduced = repair_lanes(
        angle > limit,
        (angle,),
        (shifted, reduced),
        lambda lane: (lane > limit) & (lane < math.inf),
        lambda lane: _reduce_huge(lane, steps_per_turn),
    )
    return bits(shifted), reduced
