"""Sums of products of complex numbers, from the real ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from inloco._base import guards
from inloco._graph import build
from inloco._operators.complex_rules import Function, around, as_written, bilinear, in_precision, times_j
from inloco._operators.joining import stack
from inloco._operators.matmuls import matmul
from inloco._operators.numpy_function import numpy_function
from inloco._operators.views import ravel
from inloco._tracing.complex_tensor import ComplexTensor
from inloco._tracing.operands import as_tensor, type_of
from inloco._tracing.tensor import Tensor


def _side_by_side(z: Tensor) -> Tensor:
    """With both parts of each element along the last axis, as they lie in memory."""
    return Tensor(build.reshape(z.stored(), (*z.sizes[:-1], 2 * z.sizes[-1])))


def _paired(x: Tensor) -> ComplexTensor:
    return ComplexTensor.of_pairs(build.reshape(x.node, (*x.sizes[:-1], x.sizes[-1] // 2, 2)))


def times_matrix(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """`multiply` takes a real matrix on its right, as `b` is with its parts side by side."""
    if not isinstance(b, ComplexTensor) or b.ndim < 2:
        return bilinear(multiply, a, b)
    dtype = type_of([a, b])
    both = _side_by_side(as_tensor(b, dtype))
    first, *others = (_paired(multiply(part, both)) for part in in_precision(a, dtype).parts)
    return sum(map(times_j, others), first)


def _matmul(real_matmul: Function, a: Tensor, b: Tensor) -> Tensor:
    fits = a.ndim and b.ndim and guards.resolve(a.sizes[-1]) == guards.resolve(b.sizes[-min(b.ndim, 2)])
    if not fits:
        # Compares the sizes, and words an error with the user's own.
        real_matmul(a.parts[0], b.parts[0])
    if not (isinstance(a, ComplexTensor) and isinstance(b, ComplexTensor)) or a.ndim < b.ndim == 2:
        return times_matrix(matmul, a, b)
    if a.ndim == b.ndim == 1:
        return (a * b).sum()
    # One real product: each element of `b` becomes the 2 by 2 matrix that multiplies a pair by it.
    a, right = (as_tensor(each, type_of([a, b])) for each in (a, b if b.ndim > 1 else b[:, None]))
    blocks = stack([right, times_j(right)], -2)
    *batch, depth, width = right.sizes
    result = _paired(
        matmul(_side_by_side(a), Tensor(build.reshape(blocks.stored(), (*batch, 2 * depth, 2 * width))))
    )
    return (result if b.ndim > 1 else result[..., 0]).detached()


@numpy_function()
def vdot(a: Tensor, b: Tensor, /) -> Tensor:
    return matmul(ravel(a).conj(), ravel(b))


def _of_conjugate(function: Function, x1: Tensor, *others: Any, **options: Any) -> Any:
    return function(x1.conj(), *others, **options)


def _of_magnitudes(function: Function, x: Tensor, *others: Any, **options: Any) -> Any:
    return function(abs(x), *others, **options)


def _convolved(function: Function, a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    return bilinear(partial(function, mode=mode), a, v)


def _correlated(function: Function, a: Tensor, v: Tensor, mode: str = "valid") -> Tensor:
    return _convolved(function, a, v.conj(), mode)


around("matmul", _matmul)
around("vecdot linalg.vecdot vecmat", _of_conjugate)
around("linalg.norm linalg.vector_norm linalg.matrix_norm", _of_magnitudes)
around("convolve", _convolved)
around("correlate", _correlated)
as_written(
    "dot vdot einsum matvec tensordot linalg.tensordot outer linalg.outer inner kron cross linalg.cross"
)
as_written("linalg.matmul linalg.matrix_power trace linalg.trace polyval trapezoid")
