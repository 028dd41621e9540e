"""Products of vectors and matrices, norms, and determinants."""

from __future__ import annotations

import math
from typing import Any

from inloco._base import dtypes, guards
from inloco._base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from inloco._base.symbolic import product
from inloco._operators import reductions
from inloco._operators.arithmetic import maximum, sqrt, square
from inloco._operators.formulas import diagonals
from inloco._operators.joining import stack
from inloco._operators.library.stacking import with_rank
from inloco._operators.matmuls import check_square, determinant
from inloco._operators.numerics import reported_whole
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import check_rank
from inloco._operators.views import expand_dims, moveaxis, ravel, squeeze
from inloco._tracing.number import as_int
from inloco._tracing.operands import as_inexact, as_tensor, some_axes, widened
from inloco._tracing.tensor import Tensor


@numpy_function()
def outer(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    return ravel(a)[:, None] * ravel(b)


@numpy_function("linalg.outer")
def outer_of_vectors(x1: Tensor, x2: Tensor, /) -> Tensor:
    for each in (x1, x2):
        check_rank("each operand", each, 1, 1)
    return outer(x1, x2)


@numpy_function()
def inner(a: Tensor, b: Tensor, /) -> Tensor:
    if not a.ndim or not b.ndim:
        return a * b
    rows = b.reshaped([product(b.sizes[:-1]), b.sizes[-1]])
    sums = (a @ rows.T).reshaped([*a.sizes[:-1], *b.sizes[:-1]])
    return sums if b.ndim < 3 else reported_whole(sums)


@numpy_function()
def kron(a: Tensor, b: Tensor) -> Tensor:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks = expand_dims(a, range(1, 2 * a.ndim, 2)) * expand_dims(b, range(0, 2 * a.ndim, 2))
    shape = [left * right for left, right in zip(a.sizes, b.sizes, strict=True)]
    return reported_whole(blocks.reshaped(shape))


@numpy_function(order="unknown")
def cross(
    a: Tensor, b: Tensor, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if not all(guards.must_equal(each.sizes[-1], 3) for each in (a, b)):
        lengths = " and ".join(str(guards.example(each.sizes[-1])) for each in (a, b))
        raise ShapeError(f"it needs vectors of 3 elements, not of {lengths}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return reported_whole(stack(parts, axisc))


@numpy_function("linalg.cross", order="unknown")
def cross_along(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    return cross(x1, x2, axis=axis)


@numpy_function("linalg.det")
def det(a: Tensor) -> Tensor:
    if dtypes.is_half(a.dtype):
        raise DTypeError(f"it does not take {a.dtype}; cast it to float32 first")
    return determinant(as_inexact(a))


@numpy_function("linalg.matrix_power", views=True)
def matrix_power(a: Tensor, n: int) -> Tensor:
    check_square(a)
    if (n := as_int(n)) < 0:
        raise UnsupportedError("a negative power needs an inverse, which inloco does not compute")
    if n == 0:
        return as_tensor(diagonals(a.sizes) == 0, a.dtype)
    if n == 1:
        return a
    rest = matrix_power(a @ a, n // 2)
    return rest @ a if n % 2 else rest


def _vector_norm(x: Tensor, order: Any, axes: list[int]) -> Tensor:
    """It keeps the axes."""

    def total(terms: Tensor) -> Tensor:
        return as_tensor(reductions.reduce("add", terms, axes), x.dtype)

    if isinstance(order, str):
        raise ArgumentError(f"{order!r} is no order of a vector norm")
    if order is None or order == 2:
        return sqrt(total(square(widened(x))))
    if order == math.inf:
        return maximum(reductions.reduce("maximum", abs(x), axes), 0)
    if order == -math.inf:
        return reductions.min(abs(x), axes, keepdims=True)
    if order == 0:
        return total(as_tensor(x != 0, dtypes.widened(x.dtype)))
    return total(abs(x) ** float(order)) ** (1 / float(order))


def _matrix_norm(x: Tensor, order: Any, axes: list[int]) -> Tensor:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes)
    if order in (2, -2, "nuc"):
        raise UnsupportedError(f"the matrix norm of order {order!r} needs singular values")
    if order not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(f"{order!r} is no order of a matrix norm")
    summed, other = axes if abs(order) == 1 else axes[::-1]
    return _vector_norm(_vector_norm(x, 1, [summed]), math.copysign(math.inf, order), [other])


@numpy_function("linalg.norm")
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    axes = some_axes(axis, x.ndim)
    is_whole = axis is None and ord is None
    if not is_whole and len(axes) not in (1, 2):
        raise ShapeError(f"it takes the norm over one axis or two, not {len(axes)}")
    result = (_vector_norm if is_whole or len(axes) == 1 else _matrix_norm)(as_inexact(x), ord, axes)
    return result if keepdims else squeeze(result, axes)


@numpy_function("linalg.vector_norm")
def vector_norm(x: Tensor, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    axes = some_axes(axis, x.ndim)
    result = _vector_norm(as_inexact(x), ord, axes)
    return result if keepdims else squeeze(result, axes)


@numpy_function("linalg.matrix_norm")
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)
