"""The element-wise operations: what each means in NumPy, and roughly what it costs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import FLOAT32, FLOAT64, UINT8, UINT32, Array, DType


class Operation(NamedTuple):
    meaning: Callable[..., Any]
    # In vector instructions.
    cost: int = 1
    # Whether the kernels give the very bits of `meaning`, so that constants may be folded with it.
    exact: bool = True
    # Whether it only moves bits, and so takes 16-bit floats as they are stored.
    moves_bits: bool = False


def cast(values: Array, dtype: DType) -> Array:
    source = values.dtype
    if dtype == source:
        return values
    if dtypes.widened(source) != source:
        return cast(values.astype(dtypes.widened(source)), dtype)
    if dtypes.is_narrow(dtype) and dtypes.is_integer(dtype):
        inside = np.clip(values, *dtypes.integer_range(dtype)) if dtypes.is_float(source) else values
        return cast(np.asarray(inside), dtypes.widened(dtype)).astype(dtype)
    if dtypes.is_float(source) and dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        wide = np.trunc(values.astype(FLOAT64))
        inside = np.where((wide >= low) & (wide < float(high + 1)), wide, 0).astype(dtype)
        return np.where(
            wide < low, dtype.type(low), np.where(wide >= float(high + 1), dtype.type(high), inside)
        )
    if (dtypes.is_bfloat16(dtype) or dtypes.is_narrow(dtype)) and source != FLOAT32:
        # ml_dtypes rounds twice. A first rounding to odd leaves the second one right.
        if source.itemsize == 8 and dtypes.is_integer(source):
            is_long = (np.abs(values.astype(FLOAT64)) >= 2.0**53) & (values % 2048 != 0)
            values = np.where(is_long, (values >> 11 | 1) << 11, values)
        wide = values.astype(FLOAT64)
        near = wide.astype(FLOAT32)
        inexact = (near != wide) & ~np.isnan(wide)
        bits = near.view(UINT32) - (np.abs(near) > np.abs(wide)).astype(UINT32)
        return cast(np.asarray(np.where(inexact, bits | 1, near.view(UINT32))).view(FLOAT32), dtype)
    if dtypes.is_exponent_only(dtype):
        # ml_dtypes has rules of its own at both ends of the range.
        fraction, exponent = np.frexp(values)
        is_inside = (values >= 2.0**-127) & (values <= 2.0**127)
        return np.where(is_inside, exponent + 126 + (fraction >= 0.75), 255).astype(UINT8).view(dtype)
    return values.astype(dtype)


def _truncating_divide(left: Array, right: Array) -> Any:
    return (left - np.fmod(left, right)) // right


def _power(base: Array, exponent: Array) -> Any:
    if dtypes.is_float(base.dtype):
        return np.power(base.astype(FLOAT64), exponent.astype(FLOAT64))
    # A negative exponent truncates to 0, but for the bases 1 and -1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _approximate(meaning: Callable[..., Any], cost: int = 20) -> Operation:
    return Operation(lambda *operands: meaning(*(each.astype(FLOAT64) for each in operands)), cost, False)


def _sigmoid(values: Array) -> Any:
    small = np.exp(-np.abs(values))
    return np.where(values < 0, small, 1) / (1 + small)


def _gelu(value: float) -> float:
    return -0.0 if value == -math.inf else value * (math.erfc(-value / math.sqrt(2)) / 2)


_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 "
    "sinh cosh tanh arcsinh arccosh arctanh"
)

# The operands of an operation share one type, but for the condition of `where` and its likes.
OPERATIONS: dict[str, Operation] = {
    "copy": Operation(np.copy, 0, moves_bits=True),
    # The interpreter supplies the target type of these two.
    "cast": Operation(cast),
    "bitcast": Operation(lambda values, dtype: np.array(values).view(dtype), 0, moves_bits=True),
    "where": Operation(np.where, moves_bits=True),
    # As `where`, but a sum over it may skip the rows where the condition is false, with their checks.
    "gate": Operation(np.where, moves_bits=True),
    # As `where`, for positions that rise along a minimum, which may skip all but the first one chosen.
    "candidate": Operation(np.where, moves_bits=True),
    # The second operand, which a checked run tests only where the first is true.
    "masked": Operation(lambda _, values: values, 0, moves_bits=True),
    # As `where`, but a kernel computes the second operand only if the condition holds in some lane.
    "seldom": Operation(np.where, moves_bits=True),
    "add": Operation(np.add),
    "subtract": Operation(np.subtract),
    "multiply": Operation(np.multiply),
    "divide": Operation(np.divide, 6),
    "truncating_divide": Operation(_truncating_divide, 30),
    "fmod": Operation(np.fmod, 30),
    "gcd": Operation(np.gcd, 200),
    "power": Operation(_power, 60, exact=False),
    "negative": Operation(np.negative),
    "absolute": Operation(np.absolute),
    "sqrt": Operation(np.sqrt, 8),
    # A tie, of 0 and -0 too, gives the first operand.
    "maximum": Operation(lambda left, right: np.where((left < right) | (right != right), right, left), 2),
    "minimum": Operation(lambda left, right: np.where((right < left) | (right != right), right, left), 2),
    "less": Operation(np.less),
    "less_equal": Operation(np.less_equal),
    "equal": Operation(np.equal),
    "not_equal": Operation(np.not_equal),
    "and": Operation(np.bitwise_and),
    "or": Operation(np.bitwise_or),
    "xor": Operation(np.bitwise_xor),
    "not": Operation(np.invert),
    "shift_left": Operation(np.left_shift, 2),
    "shift_right": Operation(np.right_shift, 2),
    "count_ones": Operation(np.bitwise_count, 8),
    **{name: Operation(getattr(np, name)) for name in ("floor", "ceil", "trunc", "rint")},
    **{name: _approximate(getattr(np, name)) for name in _SAME_NAME.split()},
    "erf": _approximate(np.vectorize(math.erf, otypes=[float])),
    "erfc": _approximate(np.vectorize(math.erfc, otypes=[float]), 40),
    "gelu": _approximate(np.vectorize(_gelu, otypes=[float]), 25),
    "sigmoid": _approximate(_sigmoid),
    "softplus": _approximate(lambda values: np.logaddexp(0, values), 30),
}

COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def ufunc_of(operation: str) -> Any:
    """For an operation that can reduce."""
    return getattr(np, operation, None) or OPERATIONS[operation].meaning


def on_bools(operation: str) -> str:
    """What reduces bools, as bytes of 0 and 1, as that operation does."""
    return {"add": "maximum", "multiply": "minimum", "and": "minimum"}.get(operation, operation)


def identity_of(operation: str, dtype: DType) -> float:
    """The result of reducing no elements."""
    if operation in ("add", "multiply", "or", "xor"):
        return int(operation == "multiply")
    if operation == "and":
        return -1 if dtype.kind == "i" else dtypes.integer_range(dtype)[1]
    low, high = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.integer_range(dtype)
    return low if operation in ("maximum", "logaddexp") else high
