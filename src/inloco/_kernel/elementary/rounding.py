"""Rounding to whole numbers. Every result has its operand's sign, also when it is zero."""

from inloco._kernel.elementary.floats import fraction_bits, with_sign_of
from inloco._kernel.ir import Value


def _nearest(magnitude: Value) -> Value:
    # Floats from here on have no fraction, so the sum rounds it away.
    whole = 2.0 ** fraction_bits(magnitude.dtype)
    return magnitude.builder.select(magnitude < whole, magnitude + whole - whole, magnitude)


def _one_where(mask: Value, like: Value) -> Value:
    return like.builder.select(mask, like.builder.constant(1, like.dtype), 0)


def rint(x: Value) -> Value:
    if x.builder.machine.has_rounding:
        return x.builder.unary("rint", x)
    return with_sign_of(_nearest(abs(x)), x)


def trunc(x: Value) -> Value:
    if x.builder.machine.has_rounding:
        return x.builder.unary("trunc", x)
    magnitude = abs(x)
    nearest = _nearest(magnitude)
    return with_sign_of(nearest - _one_where(nearest > magnitude, x), x)


def floor(x: Value) -> Value:
    if x.builder.machine.has_rounding:
        return x.builder.unary("floor", x)
    nearest = rint(x)
    return nearest - _one_where(nearest > x, x)


def ceil(x: Value) -> Value:
    if x.builder.machine.has_rounding:
        return x.builder.unary("ceil", x)
    return -floor(-x)
