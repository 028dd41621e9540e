"""NumPy's sums of products over chosen axes."""

from __future__ import annotations

from typing import Any

from inloco._base import guards
from inloco._base.errors import ShapeError
from inloco._base.symbolic import product
from inloco._operators.matmuls import matmul
from inloco._operators.numpy_function import numpy_function
from inloco._operators.validation import as_count, as_flag
from inloco._operators.views import expand_dims, moveaxis, squeeze, transpose
from inloco._tracing.operands import as_sequence, some_axes
from inloco._tracing.tensor import Tensor


def _matrix(x: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    shape = [product(x.sizes[axis] for axis in group) for group in (rows, columns)]
    return transpose(x, rows + columns).reshaped(shape)


@numpy_function("tensordot", "linalg.tensordot", scalars=False, order="C")
def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    groups = as_sequence(axes) if getattr(axes, "ndim", 0) < 2 else list(axes)
    if len(groups) == 1:
        count = as_count("axes", axes, low=0, high=min(a.ndim, b.ndim))
        groups = [range(-count, 0), range(count)]
    if len(groups) != 2:
        raise ShapeError(f"axes must be a count, or the axes of each of the two operands, not {axes!r}")
    left, right = some_axes(groups[0], a.ndim), some_axes(groups[1], b.ndim)
    depths = [a.sizes[axis] for axis in left], [b.sizes[axis] for axis in right]
    if len(left) != len(right) or not all(map(guards.must_equal, *depths)):
        raise ShapeError(f"the summed sizes {' and '.join(map(guards.spell, depths))} differ")
    if b.ndim == len(right) and a.ndim > len(left) and a.ndim - 1 not in left:
        # A vector is quicker on the left of rows that lie in order than on the right of their transposition.
        return tensordot(b, a, (right, left))
    rows = [axis for axis in range(a.ndim) if axis not in left]
    columns = [axis for axis in range(b.ndim) if axis not in right]
    shape = [*(a.sizes[axis] for axis in rows), *(b.sizes[axis] for axis in columns)]
    return matmul(_matrix(a, rows, left), _matrix(b, right, columns)).reshaped(shape)


@numpy_function("linalg.matmul")
def _matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    return matmul(x1, x2)


@numpy_function("vecdot", "linalg.vecdot")
def vecdot(x1: Tensor, x2: Tensor, /, out: None = None, *, axis: int = -1, keepdims: Any = False) -> Tensor:
    rows, columns = expand_dims(moveaxis(x1, axis, -1), -2), expand_dims(moveaxis(x2, axis, -1), -1)
    result = squeeze(matmul(rows, columns), (-2, -1))
    return expand_dims(result, axis) if as_flag("keepdims", keepdims) else result


def _check_ranks(matrix: Tensor, vector: Tensor) -> None:
    if matrix.ndim < 2 or vector.ndim < 1:
        shapes = f"{guards.spell(matrix.sizes)} and {guards.spell(vector.sizes)}"
        raise ShapeError(f"it needs a matrix and a vector, not shapes {shapes}")


@numpy_function()
def matvec(x1: Tensor, x2: Tensor, /, out: None = None) -> Tensor:
    _check_ranks(x1, x2)
    return squeeze(matmul(x1, expand_dims(x2, -1)), -1)


@numpy_function()
def vecmat(x1: Tensor, x2: Tensor, /, out: None = None) -> Tensor:
    _check_ranks(x2, x1)
    return squeeze(matmul(expand_dims(x1, -2), x2), -2)
