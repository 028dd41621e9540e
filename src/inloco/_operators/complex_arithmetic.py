"""The parts of complex numbers, and their arithmetic, comparisons and reductions."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from inloco._base import dtypes, guards
from inloco._base.dtypes import BOOL
from inloco._base.symbolic import Integer, product
from inloco._graph import build, pairs
from inloco._operators import arithmetic, functions, logic, reductions, views
from inloco._operators.complex_rules import Function, around, as_written, bilinear, complex_form
from inloco._operators.logic import where
from inloco._operators.numpy_function import numpy_function
from inloco._operators.padding import pad
from inloco._operators.types import copy
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.number import size_number
from inloco._tracing.operands import Operand, as_tensor, some_axes, type_of
from inloco._tracing.protocols import OPERATORS
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import current_trace, operating


def promoted_parts(*operands: Operand) -> list[Tensor]:
    """The real and the imaginary part of each in turn, in their common complex type."""
    dtype = type_of(operands)
    return [part for each in operands for part in as_tensor(each, dtype).parts]


# Parts


@numpy_function(views=True, order="K")
def real(val: Tensor) -> Tensor:
    return val.parts[0].as_part() if isinstance(val, ComplexTensor) else val


@numpy_function(views=True, order="K")
def imag(val: Tensor) -> Tensor:
    if isinstance(val, ComplexTensor):
        return val.parts[1].as_part()
    return Tensor(build.full(val.sizes, 0, val.dtype), refusal="it is the imaginary part of a real array")


@numpy_function()
def conjugate(x: Tensor, out: Any = None) -> Tensor:
    if isinstance(x, ComplexTensor):
        return ComplexTensor(copy(x.parts[0]), -x.parts[1])
    return copy(as_tensor(x, dtypes.INT8) if x.dtype == BOOL else x)


@numpy_function(order="ufunc")
def angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = functions.arctan2(*z.parts[::-1]) if isinstance(z, ComplexTensor) else functions.arctan2(0, z)
    return radians * (180 / math.pi) if deg else radians


@numpy_function()
def iscomplexobj(x: Tensor) -> bool:
    return isinstance(x, ComplexTensor)


@numpy_function()
def isrealobj(x: Tensor) -> bool:
    return not isinstance(x, ComplexTensor)


as_written("real imag conjugate angle iscomplexobj isrealobj")


def _assign(x: Tensor, key: Any, value: Any) -> None:
    with operating("assign"):
        for part, new in zip(x.parts, as_tensor(value, x.dtype).parts, strict=True):
            part[key] = new


OPERATORS["assign_complex"] = _assign


@complex_form("cast")
def _cast(x: Tensor, dtype: Any) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    if dtype != BOOL and not dtypes.is_complex(dtype):
        warnings.warn(f"a cast to {dtype} discards the imaginary part", np.exceptions.ComplexWarning, 1)
        x = x.parts[0]
    return as_tensor(x, dtype).detached()


# Arithmetic


@complex_form("multiply")
def _multiply(a: Operand, b: Operand) -> Tensor:
    # As in NumPy, a real factor has an imaginary part of 0, which makes a NaN of an Inf.
    dtype = type_of([a, b])
    return bilinear(arithmetic.multiply, as_tensor(a, dtype), as_tensor(b, dtype))


@complex_form("square")
def _square(x: Tensor) -> Tensor:
    a, b = x.parts
    mixed = a * b
    return ComplexTensor(a * a - b * b, mixed + mixed)


@complex_form("divide")
def _divide(a: Operand, b: Operand) -> Tensor:
    """By Smith's method, as NumPy's. It divides by the larger part first, so that no square overflows."""
    a_real, a_imag, b_real, b_imag = promoted_parts(a, b)
    is_wide, is_zero = abs(b_real) >= abs(b_imag), (b_real == 0) & (b_imag == 0)
    larger, smaller = where(is_wide, b_real, b_imag), where(is_wide, b_imag, b_real)
    first, second = where(is_wide, a_real, a_imag), where(is_wide, a_imag, a_real)
    ratio = smaller / larger
    scale, crossed = 1 / where(is_zero, 0, larger + smaller * ratio), first * ratio
    return ComplexTensor(
        where(is_zero, a_real, first + second * ratio) * scale,
        where(is_zero, a_imag, where(is_wide, second - crossed, crossed - second)) * scale,
    )


@complex_form("reciprocal")
def _reciprocal(x: Tensor) -> Tensor:
    return _divide(1, x)


class Scaled:
    """A complex tensor, times a power of 4 that keeps the squares of its parts in range."""

    def __init__(self, z: Tensor) -> None:
        self._exponent, (a, b) = np.finfo(z.dtype).maxexp * 3 // 4, map(abs, z.parts)
        larger, limit = where(a < b, b, a), 2.0 ** (self._exponent // 2)
        self._is_large, self._is_small = larger > limit, larger < 1 / limit
        self._dtype = a.dtype
        factor = self._by_range(2.0**-self._exponent, 2.0**self._exponent, 1)
        self.real, imaginary = a * factor, b * factor
        # An infinite part outweighs a NaN in the other.
        length = arithmetic.sqrt(self.real * self.real + imaginary * imaginary)
        self.length = where(a == math.inf, a, where(b == math.inf, b, length))

    def _by_range(self, large: float, small: float, usual: float) -> Tensor:
        result: Tensor = where(
            self._is_large, large, where(self._is_small, small, as_tensor(usual, self._dtype))
        )
        return result

    def undone(self, value: Tensor, degree: float = 1) -> Tensor:
        """For a value that grows with that power of the scale."""
        return value * self._by_range(2 ** (self._exponent * degree), 2 ** (-self._exponent * degree), 1)

    def log_length(self) -> Tensor:
        shift = self._exponent * math.log(2)
        return functions.log(self.length) + self._by_range(shift, -shift, 0)


@complex_form("absolute")
def _absolute(x: Tensor) -> Tensor:
    scaled = Scaled(x)
    return scaled.undone(scaled.length)


@complex_form("sign")
def _sign(x: Tensor) -> Tensor:
    length, is_finite = abs(x), ~_isinf(x)

    def scaled(part: Tensor, other: Tensor) -> Tensor:
        ratio = part / length
        limit = where(logic.isinf(part), where(logic.isinf(other), ratio, arithmetic.sign(part)), 0)
        return where(length == 0, 0, where(is_finite, ratio, limit))

    return ComplexTensor(scaled(*x.parts), scaled(*x.parts[::-1]))


# Comparisons


@complex_form("equal")
def _equal(a: Operand, b: Operand) -> Tensor:
    a_real, a_imag, b_real, b_imag = promoted_parts(a, b)
    return logic.equal(a_real, b_real) & logic.equal(a_imag, b_imag)


@complex_form("not_equal")
def _not_equal(a: Operand, b: Operand) -> Tensor:
    return ~_equal(a, b)


@complex_form("isinf")
def _isinf(x: Tensor) -> Tensor:
    return logic.isinf(x.parts[0]) | logic.isinf(x.parts[1])


@complex_form("isfinite")
def _isfinite(x: Tensor) -> Tensor:
    return logic.isfinite(x.parts[0]) & logic.isfinite(x.parts[1])


# Reductions


def _total(function: Function, x: Tensor, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    """Pairs that lie in memory are summed down their columns as they are, in whole vectors."""
    axes, x = some_axes(axis, x.ndim), _in_type(x, dtype)
    if (
        isinstance(x, ComplexTensor)
        and x.ndim - 1 not in axes
        and (source := pairs.source_of(*(each.node for each in x.parts)))
    ):
        return ComplexTensor.of_pairs(function(Tensor(source), axes, **options).node)
    return x.mapped(lambda part: function(part, axes, **options))


around("sum mean", _total)


def _var(real_var: Function, x: Tensor, axis: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    wanted = dtypes.part_type(x.dtype) if dtype is None else dtypes.as_dtype(dtype)
    first, *others = (real_var(each, axis, dtypes.part_type(wanted), **options) for each in x.parts)
    return as_tensor(sum(others, first), wanted)


around("var", _var)


@complex_form("std")
def _std(x: Tensor, **options: Any) -> Tensor:
    return arithmetic.sqrt(reductions.var(x, **options))


def _powers_of_two_below(length: Integer) -> Iterator[int]:
    """Their number is a guard, which holds for lengths within a factor of 2."""
    power, bound = 1, current_trace().guards.upper_bound(length)
    while guards.is_less(power, bound):
        yield power
        power *= 2


def _in_type(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else as_tensor(x, dtypes.as_dtype(dtype))


@complex_form("prod")
def _prod(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """No reduction carries two values, so halves are multiplied until one element is left."""
    axes = some_axes(axis, x.ndim)
    kept = [size for number, size in enumerate(x.sizes) if number not in axes]
    length = product(x.sizes[number] for number in axes)
    rows = views.moveaxis(_in_type(x, dtype), axes, range(len(kept), x.ndim)).reshaped([*kept, length])
    halves = list(_powers_of_two_below(length))
    rows = pad(rows, {-1: (0, size_number((1 << len(halves)) - length))}, constant_values=1)
    for half in reversed(halves):
        rows = rows[..., :half] * rows[..., half:]
    shape = [1 if number in axes else size for number, size in enumerate(x.sizes)]
    return rows.reshaped(shape if keepdims else kept)


@complex_form("cumprod")
def _cumprod(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Each step doubles the number of factors in every product."""
    x, axis = views.axis_or_flat(x, axis, takes_scalars=True)
    x = copy(_in_type(x, dtype))
    for distance in _powers_of_two_below(x.sizes[axis]):
        x = x * pad(x, {axis: (distance, -distance)}, constant_values=1)
    return x
