"""Comparisons, truth values and bits."""

from __future__ import annotations

import math
import operator as python

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, INT8, UINT8, UINT64
from inloco._base.errors import DTypeError
from inloco._operators.definition import operator
from inloco._operators.types import bitcast, zeros_like
from inloco._tracing.number import Number, lift, varies
from inloco._tracing.operands import Operand, apply, apply_in, as_tensor, type_of
from inloco._tracing.tensor import Tensor

_RELATIONS = {"less": python.lt, "less_equal": python.le, "equal": python.eq, "not_equal": python.ne}


def nearest_in_range(number: Operand, dtype: dtypes.DType) -> Operand:
    """The value of an integer type that is closest to a Python int."""
    low, high = dtypes.integer_range(dtype)
    nearest: Operand = lift(min, lift(max, number, low), min(high, 2**63 - 1) if varies(number) else high)
    return nearest


def _compare(relation: str, a: Operand, b: Operand) -> Tensor:
    dtype = type_of([a, b])
    if dtypes.is_integer(dtype) and not all(isinstance(each, Tensor) for each in (a, b)):
        # A Python int outside the type's range compares as it should, not as its wrapped value.
        if not isinstance(a, Tensor) and not isinstance(b, Tensor):
            return as_tensor(lift(_RELATIONS[relation], a, b))
        number = b if isinstance(a, Tensor) else a
        if varies(number):
            return _compare(relation, as_tensor(a), as_tensor(b))
        nearest = nearest_in_range(number, dtype)
        result = apply_in(dtype, relation, *((a, nearest) if number is b else (nearest, b)))
        if not isinstance(number, Number) and number == nearest:
            return result
        verdict = lift(_RELATIONS[relation], *((nearest, number) if number is b else (number, nearest)))
        return where(as_tensor(lift(python.eq, number, nearest)), result, verdict)
    if (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and {a.dtype.kind, b.dtype.kind} == {"i", "u"}
        and dtypes.is_float(dtype)
    ):
        # No type holds both int64 and uint64, and float64 would round them.
        signed = a if a.dtype.kind == "i" else b
        if_negative = _RELATIONS[relation](*((-1, 0) if signed is a else (0, -1)))
        return where(signed < 0, if_negative, apply_in(UINT64, relation, a, b))
    return apply_in(dtype, relation, a, b)


@operator
def less(a: Operand, b: Operand) -> Tensor:
    """`a < b`."""
    return _compare("less", a, b)


@operator
def less_equal(a: Operand, b: Operand) -> Tensor:
    """`a <= b`."""
    return _compare("less_equal", a, b)


@operator
def greater(a: Operand, b: Operand) -> Tensor:
    """`a > b`."""
    return _compare("less", b, a)


@operator
def greater_equal(a: Operand, b: Operand) -> Tensor:
    """`a >= b`."""
    return _compare("less_equal", b, a)


@operator
def equal(a: Operand, b: Operand) -> Tensor:
    """`a == b`."""
    return _compare("equal", a, b)


@operator
def not_equal(a: Operand, b: Operand) -> Tensor:
    """`a != b`."""
    return _compare("not_equal", a, b)


@operator
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is not 0, else `b`."""
    dtype = type_of([a, b])
    return apply("where", as_tensor(condition, BOOL), as_tensor(a, dtype), as_tensor(b, dtype))


@operator
def isnan(x: Tensor) -> Tensor:
    """Whether `x` is NaN."""
    return not_equal(x, x)


@operator
def isinf(x: Tensor) -> Tensor:
    """Whether `x` is infinite."""
    return equal(abs(x), math.inf) if dtypes.is_float(x.dtype) else zeros_like(x, BOOL)


@operator
def isposinf(x: Tensor) -> Tensor:
    """Whether `x` is +Inf."""
    return equal(x, math.inf)


@operator
def isneginf(x: Tensor) -> Tensor:
    """Whether `x` is -Inf."""
    return equal(x, -math.inf)


@operator
def isfinite(x: Tensor) -> Tensor:
    """Whether `x` is neither NaN nor infinite."""
    return less(abs(x), math.inf)


@operator
def logical_and(a: Operand, b: Operand) -> Tensor:
    """Whether both are other than 0."""
    return apply_in(BOOL, "and", a, b)


@operator
def logical_or(a: Operand, b: Operand) -> Tensor:
    """Whether either is other than 0."""
    return apply_in(BOOL, "or", a, b)


@operator
def logical_xor(a: Operand, b: Operand) -> Tensor:
    """Whether exactly one is other than 0."""
    return apply_in(BOOL, "xor", a, b)


@operator
def logical_not(x: Tensor) -> Tensor:
    """Whether `x` is 0."""
    return apply_in(BOOL, "not", x)


def _on_bits(operation: str, *operands: Operand) -> Tensor:
    dtype = type_of(operands)
    if not dtypes.is_float(dtype):
        return apply_in(dtype, operation, *operands)
    if others := {each.dtype for each in operands if isinstance(each, Tensor)} - {dtype}:
        raise DTypeError(
            f"the bits of {' and '.join(sorted(map(str, others)))} do not line up with those of {dtype}"
        )
    bits = dtypes.unsigned_like(dtype)
    return bitcast(apply(operation, *(bitcast(as_tensor(each, dtype), bits) for each in operands)), dtype)


@operator
def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """`a & b`; for floats, of the stored bits."""
    return _on_bits("and", a, b)


@operator
def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """`a | b`; for floats, of the stored bits."""
    return _on_bits("or", a, b)


@operator
def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """`a ^ b`; for floats, of the stored bits."""
    return _on_bits("xor", a, b)


@operator
def invert(x: Tensor) -> Tensor:
    """`~x`; for floats, of the stored bits. Also named `bitwise_not`."""
    return _on_bits("not", x)


@operator
def bitwise_count(x: Tensor) -> Tensor:
    """How many bits are 1, as uint8: in the magnitude of an integer, or the stored bits of a float."""
    return as_tensor(
        apply("count_ones", bitcast(abs(x) if x.dtype.kind == "i" else x, dtypes.unsigned_like(x.dtype))),
        UINT8,
    )


def _shift(operation: str, a: Operand, b: Operand) -> Tensor:
    dtype = type_of([a, b])
    if dtypes.is_float(dtype):
        raise DTypeError(f"it needs integers with a common integer type, and these meet in {dtype}")
    return apply_in(INT8 if dtype == BOOL else dtype, operation, a, b)


@operator
def left_shift(a: Operand, b: Operand) -> Tensor:
    """`a << b`; 0 if `b` is negative, or the width or more."""
    return _shift("shift_left", a, b)


@operator
def right_shift(a: Operand, b: Operand) -> Tensor:
    """`a >> b`, keeping the sign; 0 or -1 if `b` is negative, or the width or more."""
    return _shift("shift_right", a, b)
