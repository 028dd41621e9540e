"""Operations that make a new pattern: transposes, sums and products of sparse matrices."""

from typing import Any

import numpy as np

from inloco._base.dtypes import Array, DType
from inloco._base.errors import DTypeError, ShapeError
from inloco._runtime.arrays import as_input
from inloco._sparse.assembly import assembled
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.pattern import Pattern, index_type
from inloco._sparse.validation import as_shape


def transposed(a: CSRMatrix, conjugate: bool) -> CSRMatrix:
    pattern, order = a._pattern.transposed
    values = a._values[order]
    if conjugate and a.dtype.kind == "c":
        np.conjugate(values, out=values)
    return CSRMatrix._of(pattern, values)


def _common_batch(a: CSRMatrix, b: CSRMatrix) -> tuple[int, ...]:
    """The result's leading size, if it has one."""
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ShapeError(
            f"the batch sizes of shapes {a.shape} and {b.shape} differ, and neither is 1"
        ) from None


def broadcast(a: CSRMatrix, batch: tuple[int, ...]) -> tuple[Pattern, Array]:
    if a.shape[:-2] == batch:
        return a._pattern, a._values
    # `repeated` remembers its result, which an operand should not go on holding after one use.
    pattern = Pattern(a.shape, a._pattern.pointers, a._pattern.columns).repeated(batch[0])
    return pattern, np.tile(a._values, batch[0])


def _scaled(values: Array, factor: Array) -> Array:
    # A complex product with 1 would turn an infinity into NaN.
    return values if factor == 1 else values * factor


def _as_factor(value: Any, name: str, dtype: DType) -> Array:
    factor = as_input(float(value) if isinstance(value, int) else value, name)
    if factor.ndim:
        raise ShapeError(f"{name} must be a scalar, but has shape {factor.shape}")
    if factor.dtype.kind == "c" and dtype.kind != "c":
        raise DTypeError(f"{name} is the complex number {factor}, but the matrices are {dtype}")
    return factor.astype(dtype)


def added(a: CSRMatrix, b: CSRMatrix, alpha: Any, beta: Any) -> CSRMatrix:
    """`alpha * a + beta * b` on the union of the patterns."""
    if a.shape[-2:] != b.shape[-2:]:
        raise ShapeError(f"matrices of shapes {a.shape} and {b.shape} cannot be added")
    batch = _common_batch(a, b)
    shape = as_shape((*batch, *a.shape[-2:]))
    with np.errstate(all="ignore"):
        alpha, beta = _as_factor(alpha, "alpha", a.dtype), _as_factor(beta, "beta", a.dtype)
        (first, left), (second, right) = broadcast(a, batch), broadcast(b, batch)
        left, right = _scaled(left, alpha), _scaled(right, beta)
        if first is second or (
            np.array_equal(first.pointers, second.pointers) and np.array_equal(first.columns, second.columns)
        ):
            return CSRMatrix._of(first, left + right)
    return CSRMatrix._of(
        *assembled(
            shape, np.concatenate((first.positions(), second.positions())), np.concatenate((left, right))
        )
    )


def _stacked(pattern: Pattern, values: Array, columns: Array, width: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((values, columns, pattern.pointers), shape=(len(pattern.pointers) - 1, width))


def _flat_positions(matrix: Any) -> Array:
    starts = np.arange(matrix.shape[0], dtype=np.int64) * matrix.shape[1]
    positions = np.repeat(starts, np.diff(matrix.indptr))
    positions += matrix.indices
    return positions


def _cannot_vanish(left: Array, right: Array) -> bool:
    """Whether every product of a value from each is positive, as with the weights of most graphs."""
    if left.dtype.kind == "c":
        return False
    least, other = float(left.min(initial=1)), float(right.min(initial=1))
    return least > 0 and least * other >= float(np.finfo(left.dtype).tiny)


def _multiplied(left: Any, right: Any) -> tuple[Array, Array, Array]:
    """The pointers, sorted columns and values of a product of SciPy matrices, with its zeros."""
    sums = left @ right
    sums.sort_indices()
    if _cannot_vanish(left.data, right.data):
        return sums.indptr, sums.indices, sums.data
    # SciPy drops sums that come to zero. A product of bools has none, so it shows every entry.
    left_marks, right_marks = (
        type(matrix)((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape=matrix.shape)
        for matrix in (left, right)
    )
    marks = left_marks @ right_marks
    if sums.nnz == marks.nnz:
        return sums.indptr, sums.indices, sums.data
    marks.sort_indices()
    values = np.zeros(marks.nnz, left.dtype)
    values[np.searchsorted(_flat_positions(marks), _flat_positions(sums))] = sums.data
    return marks.indptr, marks.indices, values


def product(a: CSRMatrix, b: CSRMatrix) -> CSRMatrix:
    """`a @ b`, with an entry wherever two entries meet."""
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"the inner sizes of shapes {a.shape} and {b.shape} differ: {a.shape[-1]} and {b.shape[-2]}"
        )
    batch = _common_batch(a, b)
    shape = as_shape((*batch, a.shape[-2], b.shape[-1]))
    if b._pattern.members == 1:
        left = _stacked(a._pattern, a._values, a._pattern.columns, a.shape[-1])
    else:
        pattern, values = broadcast(a, batch)
        left = pattern.block_diagonal(values)

    used, columns, width = None, b._pattern.columns, b.shape[-1]
    if width > len(columns):
        # SciPy's workspace has an element for each column, so those without entries are left out.
        used, columns = np.unique(columns, return_inverse=True)
        columns, width = columns.astype(index_type(len(used))), len(used)
    pointers, columns, values = _multiplied(left, _stacked(b._pattern, b._values, columns, width))
    return CSRMatrix._of(Pattern(shape, pointers, columns if used is None else used[columns]), values)
