"""Python's arithmetic on numbers that only the compiled code knows: a loop's index, and numbers from data.

An int stays an expression where it can, so that it serves as a position. Otherwise kernels compute it, in
bool, int64 or float64, and the run fails where Python would raise or would need a longer int.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL, FLOAT64, INT64, DType
from inloco._base.errors import ArgumentError, UnsupportedError
from inloco._base.symbolic import Integer, terms_of
from inloco._graph import build
from inloco._graph.nodes import Node
from inloco._operators.logic import isfinite, isinf, isnan
from inloco._tracing.counts import fail_if
from inloco._tracing.number import (
    ROUNDINGS,
    Number,
    as_position,
    complex_number,
    data_number,
    is_typed,
    size_number,
)
from inloco._tracing.operands import as_operand, as_tensor, is_complex, is_number, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating

# Just below 2**63, by more than float64 can be off.
_INT_LIMIT = 2.0**63 - 2.0**13
# Expressions have room for a few sums beyond this.
_EXPRESSION_LIMIT = 1 << 60
_TOO_LONG = "a Python int outgrows the 64 bits that compiled code has for it"
_NOT_FROM_DATA = "it cannot take a number from data or from a compiled loop"
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_ON_BITS = (operator.and_, operator.or_, operator.xor)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_GROWING = (operator.add, operator.sub, operator.mul, operator.pow, abs)
_TESTS = {math.isnan: isnan, math.isinf: isinf, math.isfinite: isfinite}
_REAL_FUNCTIONS = {
    **{name: name for name in ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name for name in ("erf", "erfc", "fabs", "copysign", "fmod", "hypot")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": "power",
}


def _require(holds: Tensor, refusal: str) -> None:
    fail_if((~holds).node, refusal, ArgumentError)


def _position(value: Any) -> Integer | None:
    is_known = value.symbolic is not None if isinstance(value, Number) else isinstance(value, int)
    return as_position(value) if is_known and not is_typed(value) else None


def _is_surely(low: Any, high: Any) -> bool:
    """Whether `low <= high` whatever the counts."""
    left, right = _position(low), _position(high)
    return left is not None and right is not None and guards.is_always_at_most(left, right)


def _node_of(number: Number, dtype: DType) -> Node:
    node = number.data or build.formula((), as_position(number))
    if node.dtype == INT64 and dtypes.is_integer(dtype) and dtype != INT64:
        low, high = dtypes.integer_range(dtype)
        if not (_is_surely(low, number) and _is_surely(number, high)):
            _require((Tensor(node) >= low) & (Tensor(node) <= high), f"a Python int does not fit {dtype}")
    return build.cast(node, dtype)


def _natural(number: Any, refusal: str) -> Any:
    if not _is_surely(0, number):
        _require(as_tensor(number) >= 0, refusal)
    return number


def _least(one: Integer, other: Integer) -> Integer | None:
    """A count cannot be negative, so it is measured from a base that neither goes below."""
    constants = [terms_of(each).get((), 0) for each in (one, other)]
    moving = [
        each - fixed for each, fixed in zip((one, other), constants, strict=True) if guards.has_counts(each)
    ]
    for base in (*map(_counted_part, moving), 0, min(constants)):
        with suppress(guards.DependsOnData):
            return base + guards.least(one - base, other - base)
    return None


def _counted_part(value: Integer) -> Integer:
    terms = (math.prod(atoms, start=factor) for atoms, factor in terms_of(value).items())
    return sum(filter(guards.has_counts, terms))


def _compared(function: Any, one: Integer, other: Integer) -> bool | None:
    """The answer, if it is the same for all the signs that their difference can have."""
    proves = current_trace().proves_at_most
    ruled_out = {
        -1: proves(other, one),
        0: proves(one + 1, other) or proves(other + 1, one),
        1: proves(one, other),
    }
    answers = {function(sign, 0) for sign, is_out in ruled_out.items() if not is_out}
    return answers.pop() if len(answers) == 1 else None


def _expression(function: Any, one: Integer, other: Integer | None = None) -> Integer | None:
    if other is None:
        if function is abs:
            return next((each for each in (one, -one) if current_trace().proves_at_most(0, each)), None)
        return -1 - one if function is operator.invert else one if function in ROUNDINGS else None
    if function in (min, max):
        least = _least(one, other)
        return least if least is None or function is min else one + other - least
    if function in (operator.floordiv, operator.mod):
        return function(one, other) if guards.is_always_at_most(1, other) else None
    if function is operator.pow and other == 2:
        function, other = operator.mul, one
    if function not in (operator.add, operator.sub, operator.mul):
        return None
    result: Integer = function(one, other)
    is_small = function is not operator.mul and all(abs(each) < 1 << 32 for each in terms_of(result).values())
    bounds = (current_trace().guards.upper_bound(each) for each in (result, -result))
    return result if is_small or all(guards.is_at_most(each, _EXPRESSION_LIMIT) for each in bounds) else None


def _of_reals(function: Any, operands: Sequence[Any]) -> Tensor:
    reals = [as_tensor(each, FLOAT64) for each in operands]
    if function is float:
        return reals[0]
    if function in _TESTS:
        return _TESTS[function](*reals)
    if function is math.log and len(reals) == 2:
        _require(reals[1] != 1, "a Python number is divided by zero")
        return _of_reals(math.log, reals[:1]) / _of_reals(math.log, reals[1:])
    if function is math.hypot and len(reals) > 2:
        return reduce(OPERATORS["hypot"], reals)
    name = _REAL_FUNCTIONS.get(getattr(function, "__name__", ""))
    if name is None:
        raise UnsupportedError(f"{_NOT_FROM_DATA}; use NumPy's function")
    result: Tensor = OPERATORS[name](*reals)
    are_finite = reduce(operator.and_, map(isfinite, reals))
    has_nan = reduce(operator.or_, map(isnan, reals))
    is_fine = isfinite(result) | has_nan | (isinf(result) & ~are_finite)
    _require(is_fine, "its result is no finite float, so Python would raise an error")
    return result


def _rounded(function: Any, x: Tensor) -> Tensor:
    if dtypes.is_float(x.dtype):
        x = OPERATORS[ROUNDINGS[function]](as_tensor(x, FLOAT64))
    if dtypes.is_float(x.dtype) or x.dtype == dtypes.UINT64:
        _require(abs(x) < _INT_LIMIT, "it is a NaN, or too large for the 64 bits that compiled code has")
    return as_tensor(x, INT64)


def _arithmetic(function: Any, operands: Sequence[Any]) -> Tensor:
    dtype, last = type_of(operands), operands[-1]
    dtype = INT64 if dtype == BOOL and function not in _ON_BITS else dtype
    if function in _DIVISIONS and not (isinstance(last, int | float) and last) and not _is_surely(1, last):
        _require(as_tensor(last) != 0, "a Python number is divided by zero")
    if function is operator.pow and not dtypes.is_complex(dtype):
        if dtype == FLOAT64 or (_is_surely(last, 0) and not _is_surely(0, last)):
            return _of_reals(math.pow, operands)
        _natural(last, "an int to a negative power is a float; make the base a float")
    if function in (operator.lshift, operator.rshift):
        _natural(last, "a shift cannot be negative")
    result: Tensor = function(*(as_tensor(each, dtype) for each in operands))
    if dtype == INT64 and (function in _GROWING or function is operator.lshift):
        reals = [as_tensor(as_tensor(each, dtype), FLOAT64) for each in operands]
        estimate = reals[0] * 2.0 ** reals[1] if function is operator.lshift else function(*reals)
        _require(abs(estimate) < _INT_LIMIT, _TOO_LONG)
    return result


def _item(x: Tensor) -> Any:
    """The Python number for a tensor of rank 0."""
    if dtypes.is_integer(x.dtype):
        return data_number(_rounded(int, x).node)
    parts = [data_number(build.cast(each.node, BOOL if x.dtype == BOOL else FLOAT64)) for each in x.parts]
    return complex_number(*parts) if len(parts) == 2 else parts[0]


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    if function is complex and len(operands) == 1 and is_complex(operands[0]):
        return _item(as_tensor(operands[0]).reshape(()))
    if function is complex:
        operands = tuple(each if is_number(each) else _computed(float, each) for each in operands)
    if function in (min, max) and len(operands) > 2:
        return reduce(lambda one, other: _computed(function, one, other), operands)
    is_operator = getattr(function, "__module__", None) == "_operator" or function is abs
    if is_operator and any(map(is_typed, operands)):
        return function(*(as_operand(each) for each in operands))
    with operating(getattr(function, "__name__", "a function").strip("_")):
        if isinstance(function, type) and issubclass(function, np.generic):
            return as_tensor(operands[0], np.dtype(function)).as_scalar()
        if function is pow or (function is round and len(operands) == 2):
            remedy = "use ** and %, within 64 bits" if function is pow else "use np.round for digits"
            raise UnsupportedError(f"{_NOT_FROM_DATA}; {remedy}")
        positions = [each for each in map(_position, operands) if each is not None]
        if len(positions) == len(operands) <= 2:
            if function in _COMPARISONS and (answer := _compared(function, *positions)) is not None:
                return answer
            if (result := _expression(function, *positions)) is not None:
                return size_number(result)
        if function in (min, max):
            extreme = OPERATORS["min or max"](function.__name__, operands)
            return extreme if any(map(is_typed, operands)) else _item(extreme)
        if function in ROUNDINGS:
            return _item(_rounded(function, as_tensor(*operands)))
        if function is complex:
            return complex_number(*operands) if len(operands) == 2 else operands[0] + 0j
        return _item((_arithmetic if is_operator else _of_reals)(function, operands))


OPERATORS.update({"function of numbers": _computed, "node of number": _node_of, "natural number": _natural})
