"""NumPy's element-wise functions that are no public operators of ours."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT16, FLOAT64, INT8, INT32, INT64, UINT64
from inloco._base.errors import DTypeError
from inloco._operators.arithmetic import (
    common_float_type,
    copysign,
    floor_divide,
    maximum,
    remainder,
    trunc,
    truncate_divide,
)
from inloco._operators.definition import float_operator, operator
from inloco._operators.functions import exp2, log1p, log2
from inloco._operators.logic import greater_equal, isfinite, isinf, isnan, less_equal, where
from inloco._operators.rearranging import broadcast_arrays
from inloco._operators.types import bitcast
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import (
    Operand,
    apply,
    apply_in,
    as_tensor,
    float_type,
    is_number,
    type_of,
    widened,
)
from inloco._tracing.tensor import Tensor


def _in_floats(function: Callable[[Tensor, Tensor], Tensor], a: Operand, b: Operand) -> Tensor:
    """16-bit floats are widened, and the result is rounded once."""
    dtype = common_float_type(a, b)
    return as_tensor(function(widened(as_tensor(a, dtype)), widened(as_tensor(b, dtype))), dtype)


def _signed_bits(x: Tensor) -> Tensor:
    return bitcast(x, dtypes.signed_like(x.dtype))


@operator
def hypot(a: Operand, b: Operand) -> Tensor:
    return _in_floats(lambda a, b: abs(ComplexTensor(*broadcast_arrays(a, b))), a, b)


def _log_of_sum(excess: Callable[[Tensor], Tensor], log_of_2: float, a: Operand, b: Operand) -> Tensor:
    """`excess` is what the lesser adds to the greater, as a function of their negative difference."""
    return _in_floats(lambda a, b: maximum(a, b) + where(a == b, log_of_2, excess(-abs(a - b))), a, b)


@operator
def logaddexp(a: Operand, b: Operand) -> Tensor:
    return _log_of_sum(lambda gap: apply("softplus", gap), math.log(2), a, b)


@operator
def logaddexp2(a: Operand, b: Operand) -> Tensor:
    return _log_of_sum(lambda gap: log1p(exp2(gap)) * math.log2(math.e), 1, a, b)


@float_operator
def cbrt(x: Tensor) -> Tensor:
    guess = copysign(exp2(log2(abs(x)) * (1 / 3)), x)
    # One step of Newton's method restores the places that the logarithm lost.
    return where(isfinite(x) & (x != 0), guess + (x / (guess * guess) - guess) * (1 / 3), x)


@float_operator
def deg2rad(x: Tensor) -> Tensor:
    return x * float(x.dtype.type(math.pi) / 180)


@float_operator
def rad2deg(x: Tensor) -> Tensor:
    return x * float(180 / x.dtype.type(math.pi))


@operator
def float_power(a: Operand, b: Operand) -> Tensor:
    return apply_in(FLOAT64, "power", a, b)


@operator
def heaviside(a: Operand, b: Operand) -> Tensor:
    return _in_floats(lambda a, b: where(a == 0, b, where(isnan(a), a, a > 0)), a, b)


def _skipping_nan(wins: Callable[..., Tensor], a: Operand, b: Operand) -> Tensor:
    left, right = (as_tensor(each, type_of([a, b])) for each in (a, b))
    return where(wins(left, right) | isnan(right), left, right)


@operator
def fmax(a: Operand, b: Operand) -> Tensor:
    return _skipping_nan(greater_equal, a, b)


@operator
def fmin(a: Operand, b: Operand) -> Tensor:
    return _skipping_nan(less_equal, a, b)


@operator
def signbit(x: Tensor) -> Tensor:
    return (_signed_bits(x) if dtypes.is_float(x.dtype) else x) < 0


@operator
def nextafter(a: Operand, b: Operand) -> Tensor:
    start, goal = (as_tensor(each, common_float_type(a, b)) for each in (a, b))
    bits = _signed_bits(where(start == 0, copysign(start, goal), start))
    moved = bitcast(where((start < goal) == (bits < 0), bits - 1, bits + 1), start.dtype)
    return where(isnan(start), start, where((start == goal) | isnan(goal), goal, moved))


@operator
def spacing(x: Tensor) -> Tensor:
    x = as_tensor(x, float_type(x.dtype))
    # NumPy steps away from zero, but in float16 upward.
    is_upward = (x >= 0) | (x.dtype == FLOAT16)
    return where(isinf(x), x - x, nextafter(x, where(is_upward, as_tensor(math.inf, x.dtype), -math.inf)) - x)


@operator
def divmod(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    return floor_divide(a, b), remainder(a, b)


@operator
def modf(x: Tensor) -> tuple[Tensor, Tensor]:
    x = as_tensor(x, float_type(x.dtype))
    whole = trunc(x)
    return where(x == whole, copysign(0, x), x - whole), whole


def _split_float(x: Tensor) -> tuple[Tensor, Tensor]:
    """The fraction and the exponent, which is as wide as `x`."""
    facts = np.finfo(x.dtype)
    width, half_field, is_subnormal = facts.nmant, facts.maxexp - 2, abs(x) < facts.smallest_normal
    bits = _signed_bits(where(is_subnormal, x * 2.0**width, x))
    exponent = (bits >> width & 2 * facts.maxexp - 1) - half_field
    fraction, is_split = bitcast(bits - (exponent << width), x.dtype), isfinite(x) & (x != 0)
    return where(is_split, fraction, x), where(is_split, where(is_subnormal, exponent - width, exponent), 0)


@operator
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = float_type(x.dtype)
    fraction, exponent = _split_float(widened(as_tensor(x, dtype)))
    return as_tensor(fraction, dtype), as_tensor(exponent, INT32)


@operator
def ldexp(a: Operand, b: Tensor) -> Tensor:
    if dtypes.is_float(b.dtype) or b.dtype == UINT64:
        raise DTypeError(f"the exponent must be an integer that fits int64, not {b.dtype}")
    # NumPy takes a Python int as the least of floats here.
    dtype = float_type(type_of([a, as_tensor(0, INT8)]) if is_number(a) else type_of([a]))
    fraction, exponent = _split_float(widened(as_tensor(a, dtype)))
    facts = np.finfo(fraction.dtype)
    reach = 2 * (facts.maxexp - 3)
    added = as_tensor(as_tensor(b, INT64).clip(-2 * reach, 2 * reach), exponent.dtype)
    exponent = (exponent + added).clip(-reach, reach)
    # Each half of the exponent gives a normal float, and only the second product rounds.
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        fraction = fraction * bitcast(half + (facts.maxexp - 1) << facts.nmant, fraction.dtype)
    return as_tensor(fraction, dtype)


def _of_magnitudes(function: Callable[[Tensor, Tensor], Tensor], a: Operand, b: Operand) -> Tensor:
    dtype = type_of([a, b])
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"it needs integers with a common integer type, and these meet in {dtype}")
    left, right = (as_tensor(abs(as_tensor(each, dtype)), dtypes.unsigned_like(dtype)) for each in (a, b))
    return as_tensor(function(left, right), dtype)


@operator
def gcd(a: Operand, b: Operand) -> Tensor:
    return _of_magnitudes(lambda a, b: apply("gcd", a, b), a, b)


@operator
def lcm(a: Operand, b: Operand) -> Tensor:
    return _of_magnitudes(lambda a, b: truncate_divide(a, apply("gcd", a, b)) * b, a, b)
