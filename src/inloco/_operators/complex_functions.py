"""Powers and elementary functions of complex numbers, with C's branch cuts. The formulas are Kahan's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from inloco._base.dtypes import INT32
from inloco._operators import arithmetic, functions
from inloco._operators.arithmetic import copysign, multiply
from inloco._operators.complex_arithmetic import Scaled
from inloco._operators.complex_rules import complex_form, times_j
from inloco._operators.definition import Operator
from inloco._operators.functions import arctan2
from inloco._operators.logic import isfinite, isinf, where
from inloco._operators.types import copy, ones_like
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import Operand, as_tensor, type_of
from inloco._tracing.tensor import Tensor

# As in NumPy, a whole exponent below this takes multiplications, which are exact where they can be.
_WHOLE_EXPONENTS = 100
_Function = Callable[[Tensor], Tensor]


def _log_of_largest(x: Tensor) -> float:
    return math.log(np.finfo(x.dtype).max)


@complex_form("sqrt")
def _sqrt(x: Tensor) -> Tensor:
    (a, b), scaled = x.parts, Scaled(x)
    larger = scaled.undone(arithmetic.sqrt((scaled.real + scaled.length) * 0.5), 0.5)
    smaller = where(isinf(b), abs(b), where(larger == 0, 0, abs(b) / (larger + larger)))
    return ComplexTensor(where(a < 0, smaller, larger), copysign(where(a < 0, larger, smaller), b))


def _on_circle(x: Tensor, along: Operator, across: Operator, divisor: int) -> Tensor:
    """`along(a) * cos(b) + 1j * across(a) * sin(b)`, where both grow as `exp(a) / divisor`.

    That may overflow though the product does not, and is then taken as a square.
    """
    a, b = x.parts
    is_large = abs(a) > _log_of_largest(a) - 1
    halved = where(is_large, a * 0.5, a)
    first = along(halved)
    second, rest = first if across is along else across(halved), where(is_large, abs(first) * divisor, 1)
    has_no_angle = isinf(a) & ~isfinite(b)
    cosine, sine = (
        where(has_no_angle, 1, functions.cos(b)),
        where(has_no_angle & (first == 0), 0, functions.sin(b)),
    )
    return ComplexTensor(first * cosine * rest, where(b == 0, copysign(1, second) * b, second * sine * rest))


@complex_form("exp")
def _exp(x: Tensor) -> Tensor:
    return _on_circle(x, functions.exp, functions.exp, 1)


@complex_form("exp2")
def _exp2(x: Tensor) -> Tensor:
    return _exp(x.mapped(lambda part: part * math.log(2)))


@complex_form("expm1")
def _expm1(x: Tensor) -> Tensor:
    a, b = x.parts
    real = functions.expm1(a) * functions.cos(b) - 2 * arithmetic.square(functions.sin(b * 0.5))
    return ComplexTensor(real, functions.exp(a) * functions.sin(b))


@complex_form("log")
def _log(x: Tensor) -> Tensor:
    a, b = x.parts
    larger, smaller = arithmetic.maximum(abs(a), abs(b)), arithmetic.minimum(abs(a), abs(b))
    # Near the unit circle, the rounding of the length would be all that its logarithm has.
    excess = (larger - 1) * (larger + 1) + smaller * smaller
    real = where(abs(excess) < 0.5, functions.log1p(excess) * 0.5, Scaled(x).log_length())
    return ComplexTensor(real, arctan2(b, a))


@complex_form("log2")
def _log2(x: Tensor) -> Tensor:
    return _log(x).mapped(lambda part: part * math.log2(math.e))


@complex_form("log10")
def _log10(x: Tensor) -> Tensor:
    return _log(x).mapped(lambda part: part * math.log10(math.e))


@complex_form("log1p")
def _log1p(x: Tensor) -> Tensor:
    a, b = x.parts
    real, imaginary = _log(ComplexTensor(a + 1, b)).parts
    excess = a * (a + 2) + b * b
    return ComplexTensor(where(abs(excess) < 0.5, functions.log1p(excess) * 0.5, real), imaginary)


def _squares(z: Tensor, count: int) -> list[Tensor]:
    squares = [z]
    while len(squares) < count:
        squares.append(arithmetic.square(squares[-1]))
    return squares


def _fixed_power(z: Tensor, exponent: int) -> Tensor:
    if exponent <= 0:
        return 1 / _fixed_power(z, -exponent) if exponent else ones_like(z)
    squares = _squares(copy(z), exponent.bit_length())
    return reduce(multiply, [each for bit, each in enumerate(squares) if exponent >> bit & 1])


def _whole_power(z: Tensor, exponent: Tensor) -> Tensor:
    result, count = as_tensor(1, z.dtype), as_tensor(abs(exponent), INT32)
    for bit, factor in enumerate(_squares(z, _WHOLE_EXPONENTS.bit_length())):
        result = where(count & (1 << bit), result * factor, result)
    return where(exponent < 0, 1 / result, result)


@complex_form("power")
def _power(a: Operand, b: Operand) -> Tensor:
    dtype = type_of([a, b])
    base, exponent = as_tensor(a, dtype), as_tensor(b, dtype)
    if isinstance(b, int | float | complex) and b == 0.5:
        return _sqrt(base)
    if isinstance(b, int | float | complex) and abs(b) < _WHOLE_EXPONENTS and b == int(b.real):
        return _fixed_power(base, int(b.real))
    (real, imaginary), result = exponent.parts, _exp(exponent * _log(base))
    if not isinstance(b, int | float | complex):
        is_whole = (imaginary == 0) & (abs(real) < _WHOLE_EXPONENTS) & (real == arithmetic.trunc(real))
        result = where(is_whole, _whole_power(base, real), result)
    of_zero = where(real > 0, 0, base.mapped(lambda part: part / part))
    return where((base == 0) & (exponent != 0), of_zero, result)


@complex_form("sinh")
def _sinh(x: Tensor) -> Tensor:
    return _on_circle(x, functions.sinh, functions.cosh, 2)


@complex_form("cosh")
def _cosh(x: Tensor) -> Tensor:
    return _on_circle(x, functions.cosh, functions.sinh, 2)


@complex_form("tanh")
def _tanh(x: Tensor) -> Tensor:
    a, b = x.parts
    tangent, sine = functions.tan(b), functions.sinh(a)
    secant = 1 + tangent * tangent
    divisor = 1 + secant * sine * sine
    # From here on the real part rounds to 1, and further out the squares would overflow.
    is_far = abs(a) > _log_of_largest(a) / 8
    far = where(isinf(a), 0, 4 * tangent / secant * functions.exp(-2 * abs(a)))
    return ComplexTensor(
        where(is_far, copysign(1, a), secant * arithmetic.sqrt(1 + sine * sine) * sine / divisor),
        where(b == 0, b, where(is_far, far, tangent / divisor)),
    )


def _from_afar(name: str, growing: int) -> Callable[[_Function], _Function]:
    """Registers an inverse function. An infinite operand becomes a far one that lies in its direction.

    The part of the result that grows with the logarithm of the operand is then made infinite.
    """

    def register(function: _Function) -> _Function:
        def limit(x: Tensor) -> Tensor:
            is_infinite, far = isinf(x), math.exp(_log_of_largest(x) / 3)
            ray = x.mapped(lambda part: where(isinf(part), copysign(far, part), part * 0))
            parts = list(function(where(is_infinite, ray, x)).parts)
            parts[growing] = where(is_infinite, parts[growing] / 0, parts[growing])
            return ComplexTensor(*parts)

        return complex_form(name)(limit)

    return register


def _roots_beside(x: Tensor, sign: int) -> tuple[Tensor, ...]:
    """The parts of the square roots of `sign * (x - 1)` and of `x + 1`."""
    a, b = x.parts
    below = ComplexTensor(a - 1, b) if sign > 0 else ComplexTensor(1 - a, -b)
    return *_sqrt(below).parts, *_sqrt(ComplexTensor(a + 1, b)).parts


@_from_afar("arcsin", 1)
def _arcsin(x: Tensor) -> Tensor:
    p, q, r, s = _roots_beside(x, -1)
    return ComplexTensor(arctan2(x.parts[0], p * r - q * s), functions.arcsinh(p * s - q * r))


@_from_afar("arccos", 1)
def _arccos(x: Tensor) -> Tensor:
    p, q, r, s = _roots_beside(x, -1)
    return ComplexTensor(2 * arctan2(p, r), functions.arcsinh(r * q - s * p))


@_from_afar("arccosh", 0)
def _arccosh(x: Tensor) -> Tensor:
    p, q, r, s = _roots_beside(x, 1)
    return ComplexTensor(functions.arcsinh(p * r + q * s), 2 * arctan2(q, r))


@complex_form("arctanh")
def _arctanh(x: Tensor) -> Tensor:
    a, b = abs(x.parts[0]), x.parts[1]
    near, far = (abs(ComplexTensor(each, b)) for each in (1 - a, 1 + a))
    logarithms = functions.log(far) - functions.log(near)
    real = where(near < 0.5, logarithms * 0.5, functions.log1p(a / near / near * 4) * 0.25)
    angle = arctan2(b, ((1 - a) * (1 + a) - b * b) * 0.5)
    imaginary = where(isinf(b), copysign(math.pi, b), angle) * 0.5
    return ComplexTensor(copysign(where(isinf(far), 0, real), x.parts[0]), imaginary)


def _turned(function: _Function, x: Tensor) -> Tensor:
    """`function(1j * x) / 1j`."""
    real, imaginary = function(times_j(x)).parts
    return ComplexTensor(imaginary, -real)


complex_form("cos")(lambda x: _cosh(times_j(x)))
complex_form("sin")(lambda x: _turned(_sinh, x))
complex_form("tan")(lambda x: _turned(_tanh, x))
complex_form("arcsinh")(lambda x: _turned(_arcsin, x))
complex_form("arctan")(lambda x: _turned(_arctanh, x))
