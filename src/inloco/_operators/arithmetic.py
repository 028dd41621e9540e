"""Arithmetic that is exact, or rounded once."""

from __future__ import annotations

import operator as python

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, FLOAT64, INT8, DType
from inloco._base.errors import DTypeError
from inloco._operators.definition import SHORTCUT_EXPONENTS, Exponent, operator
from inloco._operators.logic import bitwise_and, bitwise_or, invert, nearest_in_range, where
from inloco._operators.types import copy
from inloco._tracing.number import Number, as_int, lift
from inloco._tracing.operands import Operand, apply, apply_in, as_tensor, float_type, type_of, widened
from inloco._tracing.tensor import Tensor


def _number_type(*operands: Operand) -> DType:
    """NumPy takes bools as int8 where it has no logical meaning for them."""
    dtype = type_of(operands)
    return INT8 if dtype == BOOL else dtype


def _signed_type(*operands: Operand) -> DType:
    dtype = type_of(operands)
    if dtype == BOOL:
        raise DTypeError("it is not defined for bool; use a logical operator, or cast first")
    return dtype


def common_float_type(a: Operand, b: Operand) -> DType:
    """The least float type that holds each operand, which for int8 and uint8 is below that of their sum."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and {a.dtype.kind, b.dtype.kind} == {"i", "u"}:
        return dtypes.promote(float_type(a.dtype), float_type(b.dtype))
    return float_type(type_of([a, b]))


def _or_logical(operation: str, for_bool: str, a: Operand, b: Operand) -> Tensor:
    dtype = type_of([a, b])
    return apply_in(dtype, for_bool if dtype == BOOL else operation, a, b)


@operator
def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return _or_logical("add", "or", a, b)


@operator
def subtract(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    return apply_in(_signed_type(a, b), "subtract", a, b)


@operator
def multiply(a: Operand, b: Operand) -> Tensor:
    """`a * b`."""
    return _or_logical("multiply", "and", a, b)


@operator
def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`; integers give float64."""
    dtype = type_of([a, b])
    return apply_in(dtype if dtypes.is_float(dtype) else FLOAT64, "divide", a, b)


@operator
def truncate_divide(a: Operand, b: Operand) -> Tensor:
    """`a / b` rounded toward zero, as C divides integers. An integer divided by 0 is 0."""
    dtype = _number_type(a, b)
    if dtypes.is_float(dtype):
        return apply("trunc", apply_in(dtype, "divide", a, b))
    return apply_in(dtype, "truncating_divide", a, b)


@operator
def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of `a`, as in C. An integer's remainder by 0 is 0."""
    return apply_in(_number_type(a, b), "fmod", a, b)


def _flooring(a: Operand, b: Operand) -> tuple[DType, Tensor, Tensor, Tensor, Tensor]:
    """The type, both operands, C's remainder, and where flooring differs from truncating."""
    dtype = _number_type(a, b)
    left, right = (as_tensor(as_tensor(each, dtype), dtypes.widened(dtype)) for each in (a, b))
    rest = fmod(left, right)
    return dtype, left, right, rest, (rest != 0) & ((rest < 0) != (right < 0))


@operator
def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, with the sign of `b`. An integer's remainder by 0 is 0. Also named `mod`."""
    dtype, _, right, rest, differs = _flooring(a, b)
    result = where(differs, rest + right, rest)
    return as_tensor(copysign(result, right), dtype) if dtypes.is_float(dtype) else result


@operator
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`. An integer divided by 0 is 0."""
    dtype, left, right, rest, differs = _flooring(a, b)
    if not dtypes.is_float(dtype):
        return truncate_divide(left, right) - as_tensor(differs, dtype)
    # Without the remainder the quotient is whole but for rounding, which floor(a / b) is not.
    quotient = (left - rest) / right - as_tensor(differs, left.dtype)
    below = floor(quotient)
    whole = where(quotient - below > 0.5, below + 1, below)
    plain = left / right
    return as_tensor(where(right == 0, plain, where(quotient == 0, copysign(0, plain), whole)), dtype)


def _shortcut_power(base: Tensor, exponent: float) -> Tensor:
    if exponent == 3:
        wide = widened(base)
        return as_tensor(wide * wide * wide, base.dtype)
    return {2: square, 1: copy, 0.5: sqrt, -1: reciprocal}[exponent](base)


@operator
def power(a: Operand, b: Exponent) -> Tensor:
    """`a ** b`. For integers it is exact, and a negative exponent truncates toward zero."""
    dtype = _number_type(a, b)
    base = as_tensor(a, dtype)
    if isinstance(b, int | float) and b in SHORTCUT_EXPONENTS and (b > 0 or dtype.kind != "u"):
        return _shortcut_power(base, b)
    result = apply_in(dtype, "power", base, b)
    if isinstance(b, Number) and dtypes.is_float(dtype):
        # A number gives the same bits whether it is passed in or written out.
        for exponent in SHORTCUT_EXPONENTS:
            result = where(as_tensor(lift(python.eq, b, exponent)), _shortcut_power(base, exponent), result)
    return result


@operator
def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return apply_in(_number_type(x), "multiply", x, x)


@operator
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return apply_in(float_type(x.dtype), "sqrt", x)


@operator
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`, in the type of `x`."""
    return apply_in(_number_type(x), "divide" if dtypes.is_float(x.dtype) else "truncating_divide", 1, x)


@operator
def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return apply_in(_signed_type(x), "negative", x)


@operator
def positive(x: Tensor) -> Tensor:
    """`+x`."""
    return apply_in(_signed_type(x), "copy", x)


@operator
def absolute(x: Tensor) -> Tensor:
    """The magnitude. Also named `abs`."""
    return apply("copy" if x.dtype.kind in "bu" else "absolute", x)


@operator
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1; NaN stays."""
    dtype = _signed_type(x)
    return (
        where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x)))
        if dtype.kind != "u"
        else as_tensor(x != 0, dtype)
    )


@operator
def copysign(a: Operand, b: Operand) -> Tensor:
    """The magnitude of `a` with the sign of `b`."""
    dtype = common_float_type(a, b)
    sign_bit = as_tensor(-0.0, dtype)
    return bitwise_or(
        bitwise_and(as_tensor(a, dtype), invert(sign_bit)), bitwise_and(as_tensor(b, dtype), sign_bit)
    )


@operator
def maximum(a: Operand, b: Operand) -> Tensor:
    """The greater; NaN if either is."""
    return _or_logical("maximum", "or", a, b)


@operator
def minimum(a: Operand, b: Operand) -> Tensor:
    """The lesser; NaN if either is."""
    return _or_logical("minimum", "and", a, b)


@operator
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`minimum(maximum(x, min), max)`, so `max` wins if the bounds cross. NaN stays."""
    dtype = type_of([x, *(bound for bound in (min, max) if bound is not None)])
    result = Tensor(as_tensor(x, dtype).node)
    for bound, limit in ((min, maximum), (max, minimum)):
        if bound is not None:
            is_loose = dtypes.is_integer(dtype) and not isinstance(bound, Tensor)
            result = limit(result, nearest_in_range(bound, dtype) if is_loose else bound)
    return result


@operator
def midpoint(a: Operand, b: Operand) -> Tensor:
    """`(a + b) / 2`. Integers stay integers, round down, and cannot overflow."""
    dtype = _number_type(a, b)
    left, right = as_tensor(a, dtype), as_tensor(b, dtype)
    if dtypes.is_float(dtype):
        return as_tensor((as_tensor(left, dtypes.widened(dtype)) + right) * 0.5, dtype)
    return (left & right) + ((left ^ right) >> 1)


@operator
def squared_difference(a: Operand, b: Operand) -> Tensor:
    """`(a - b) * (a - b)`."""
    return square(subtract(a, b))


def _to_whole(operation: str, x: Tensor) -> Tensor:
    return apply(operation if dtypes.is_float(x.dtype) else "copy", x)


@operator
def floor(x: Tensor) -> Tensor:
    """Rounds down."""
    return _to_whole("floor", x)


@operator
def ceil(x: Tensor) -> Tensor:
    """Rounds up."""
    return _to_whole("ceil", x)


@operator
def trunc(x: Tensor) -> Tensor:
    """Rounds toward zero."""
    return _to_whole("trunc", x)


@operator
def rint(x: Tensor) -> Tensor:
    """Rounds to the nearest whole number, ties to even, as a float."""
    return apply_in(float_type(x.dtype), "rint", x)


@operator
def round(x: Tensor, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places, ties to even."""
    decimals = as_int(decimals)
    if decimals == 0 or (decimals > 0 and not dtypes.is_float(x.dtype)):
        return _to_whole("rint", x)
    scale = float(f"1e{abs(decimals)}")
    return as_tensor(rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale, x.dtype)


@operator
def round_away(x: Tensor) -> Tensor:
    """Rounds to the nearest whole number, ties away from zero."""
    if not dtypes.is_float(x.dtype):
        return copy(x)
    whole = trunc(x)
    return where(abs(x - whole) >= 0.5, whole + copysign(1, x), whole)


def divide_in_type(a: Tensor, b: Tensor) -> Tensor:
    """Division as model formats have it: integers stay integers, and are truncated."""
    return (divide if dtypes.is_float(a.dtype) else truncate_divide)(a, b)
