"""C's fmod, which is exact."""

import math

from inloco._base.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from inloco._kernel.elementary.floats import bits, fraction_bits, power_of_two, upper_half, with_sign_of
from inloco._kernel.elementary.rounding import trunc
from inloco._kernel.elementary.slow_lanes import repair_lanes
from inloco._kernel.ir import Value


def _significand_and_field(magnitude: Value) -> tuple[Value, Value]:
    """An integer, and the exponent field that scales it: 1 for subnormals."""
    width = fraction_bits(magnitude.dtype)
    stored = bits(magnitude).convert(UINT64)
    field = magnitude.builder.greater(stored >> width, 1)
    return stored - ((field - 1) << width), field


def _long_division(dividend: Value, divisor: Value) -> list[Value]:
    """The remainder of positive, finite scalars, the dividend being the larger."""
    builder, dtype = dividend.builder, dividend.dtype
    width = fraction_bits(dtype)
    digits, high_field = _significand_and_field(dividend)
    modulus, low_field = _significand_and_field(divisor)
    distance = (high_field - low_field).convert(INT64)
    spare_bits = 63 - width
    rest = builder.variable(digits)
    with builder.loop(0, distance + 1, spare_bits) as done:
        rest.set((rest.get() << builder.lesser(distance - done, spare_bits).convert(UINT64)) % modulus)
    scale = power_of_two(low_field.convert(bits(divisor).dtype).bitcast(dtype))
    return [rest.get().convert(INT64).convert(dtype) * 2.0**-width * scale]


def fmod(x: Value, y: Value) -> Value:
    builder = x.builder
    if x.dtype == FLOAT32 and not builder.machine.has_fma:
        # Half of float32's bits would leave too few quotients to the fast path.
        return fmod(x.convert(FLOAT64), y.convert(FLOAT64)).convert(FLOAT32)
    dividend, divisor = abs(x), abs(y)
    ratio = dividend / divisor
    quotient = trunc(ratio)
    if builder.machine.has_fma:
        limit = 2.0 ** fraction_bits(x.dtype)
        rest = builder.fma(-quotient, divisor, dividend)
    else:
        # The quotient times either half of the divisor must be exact.
        limit = 2.0 ** (fraction_bits(x.dtype) // 2 - 1)
        high = upper_half(divisor)
        rest = dividend - quotient * high - quotient * (divisor - high)
    # The division may have rounded up to a whole number.
    rest = builder.select(rest < 0, rest + divisor, rest)
    # An infinite divisor has made NaN.
    rest = builder.select(dividend < divisor, dividend, rest)

    def is_long(dividend: Value, divisor: Value) -> Value:
        return (dividend / divisor >= limit) & (dividend < math.inf) & (divisor > 0)

    (rest,) = repair_lanes(ratio >= limit, (dividend, divisor), (rest,), is_long, _long_division)
    return with_sign_of(rest, x)
