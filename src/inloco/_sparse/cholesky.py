"""Cholesky factors, from SuperLU's LU factorisation with pivoting turned off."""

from typing import Any

import numpy as np

from inloco._base.dtypes import FLOAT64, Array
from inloco._base.errors import ArgumentError, BoundsError, ShapeError, UnsupportedError
from inloco._sparse.assembly import assembled
from inloco._sparse.conversions import of_member
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.pattern import Pattern, index_type
from inloco._sparse.structure import broadcast
from inloco._sparse.triangle import check_is_square, lower_entries
from inloco._sparse.validation import copied_indices, first_outside
from inloco._tracing.trace import operating

# A singular matrix seldom gives a pivot of exactly 0. For each row, rounding may leave this share of
# the diagonal element.
_ROUNDING = 4 * float(np.finfo(FLOAT64).eps)


def _places(permutation: Any, shape: tuple[int, ...]) -> Array:
    """The inverse of each permutation, in the shape they were given, or broadcast to the batch."""
    size = shape[-1]
    orders = np.arange(size) if permutation is None else copied_indices(permutation, "the permutation")
    batches = {*shape[:-2], *orders.shape[:-1]} - {1}
    if orders.ndim not in (1, 2) or orders.shape[-1] != size or len(batches) > 1:
        raise ShapeError(
            f"a permutation of shape {orders.shape} does not fit a matrix of shape {shape}: "
            f"it needs {size} indices, for all members or for each"
        )
    if (entry := first_outside(orders, size)) is not None:
        raise BoundsError(
            f"the permutation{of_member((*orders.shape, size), entry // size)} "
            f"holds {orders.flat[entry]}, which is not in [0, {size})"
        )
    places = np.full(orders.shape, -1)
    np.put_along_axis(places, orders, np.arange(size), axis=-1)
    if (entry := first_outside(places, size)) is not None:
        raise ArgumentError(
            f"the permutation{of_member((*orders.shape, size), entry // size)} "
            f"repeats an index, and leaves out {entry % size}"
        )
    return np.broadcast_to(places, np.broadcast_shapes(shape[:-1], orders.shape))


def _refusal(shape: tuple[int, ...], member: int, reason: str) -> ArgumentError:
    subject = f"member {member}" if len(shape) == 3 else "the matrix"
    return ArgumentError(f"{subject} is not positive definite: {reason}")


def _hermitian(pattern: Pattern, values: Array, places: Array) -> Any:
    """The permuted members, in double precision, along the diagonal of one SciPy CSC matrix."""
    from scipy.sparse import csc_array

    size, total = pattern.rows, places.size
    is_lower, rows, columns = lower_entries(pattern)
    values = values[is_lower].astype(np.promote_types(values.dtype, FLOAT64), copy=False)
    if 2 * len(values) + total >= 2**31:
        raise UnsupportedError(f"{len(values)} entries are too many for SuperLU's 32-bit indices")
    for entry in np.flatnonzero(~np.isfinite(values)):
        member, row = divmod(int(rows[entry]), size)
        raise _refusal(pattern.shape, member, f"it holds {values[entry]} at ({row}, {columns[entry] % size})")

    is_diagonal = rows == columns
    values[is_diagonal] = values[is_diagonal].real
    diagonal = np.zeros(total)
    diagonal[rows[is_diagonal]] = values[is_diagonal].real
    # This also keeps empty columns from SuperLU.
    for stacked_row in np.flatnonzero(diagonal <= 0):
        member, row = divmod(int(stacked_row), size)
        raise _refusal(pattern.shape, member, f"it holds {diagonal[stacked_row]} at ({row}, {row})")

    moved = (places.reshape(-1, size) + np.arange(0, total, size)[:, None]).ravel().astype(index_type(total))
    rows, columns, is_mirrored = moved[rows], moved[columns], ~is_diagonal
    coordinates = np.concatenate((rows, columns[is_mirrored])), np.concatenate((columns, rows[is_mirrored]))
    return csc_array(
        (np.concatenate((values, values[is_mirrored].conj())), coordinates), shape=(total, total)
    )


def _factor(matrix: Any, shape: tuple[int, ...], first_member: int = 0) -> Any:
    """The lower factor of a run of members, in CSC."""
    from scipy.sparse.linalg import splu

    size, total = shape[-1], matrix.shape[0]
    try:
        factors = splu(matrix, permc_spec="NATURAL", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        if total > size:
            # SuperLU does not say where, so the search goes on in each half.
            middle = total // size // 2 * size
            _factor(matrix[:middle, :middle], shape, first_member)
            _factor(matrix[middle:, middle:], shape, first_member + middle // size)
        raise _refusal(shape, first_member, "it is singular") from None

    # SuperLU exchanges rows only to avoid a pivot of 0.
    pivots = np.where(factors.perm_r == factors.perm_c, factors.U.diagonal().real, 0)
    for stacked_row in np.flatnonzero(~(pivots > _ROUNDING * size * matrix.diagonal().real)):
        member, step = divmod(int(stacked_row), size)
        pivot = pivots[stacked_row]
        reason = f"pivot {step} is {pivot}" + (", which is 0 within rounding" if pivot > 0 else "")
        raise _refusal(shape, first_member + member, reason)
    lower = factors.L
    lower.data *= np.repeat(np.sqrt(pivots), np.diff(lower.indptr))
    return lower


def _keeping_entries(factor: CSRMatrix, matrix: Any) -> CSRMatrix:
    """SuperLU drops zeros; this restores those that lie where the permuted matrix has an entry."""
    size, entries = factor.shape[-1], matrix.tocoo()
    is_lower = entries.row >= entries.col
    wanted = entries.row[is_lower].astype(np.int64) * size + entries.col[is_lower] % size
    present = factor._pattern.positions()
    missing = np.sort(wanted[present[np.searchsorted(present, wanted)] != wanted])
    if not missing.size:
        return factor
    values = np.concatenate((factor._values, np.zeros(len(missing), factor.dtype)))
    return CSRMatrix._of(*assembled(factor.shape, np.concatenate((present, missing)), values))


def cholesky(a: CSRMatrix, permutation: Any = None) -> CSRMatrix:
    """The lower-triangular `L` with a positive diagonal and `(L @ L.conj().T)[i, j] == A[p[i], p[j]]`.

    `A` is the Hermitian matrix that the lower triangle of `a` defines; the upper triangle and the
    diagonal's imaginary part are ignored. `permutation` is `p`, of shape `(n,)` or `(batch, n)`, and
    broadcasts against the batch; `ordering_amd` gives a good one, and None keeps the order.

    The work is done in double precision. Fill that comes to exactly zero is not stored. A member that
    is not positive definite, holds a NaN or an infinity, or is singular within rounding (a pivot of at
    most `4 * n * 2**-52` times its diagonal element) raises an `ArgumentError` that names it.
    """
    with operating("cholesky"):
        check_is_square(a)
        places = _places(permutation, a.shape)
        shape = (*places.shape, a.shape[-1])
        if not places.size:
            return CSRMatrix.zeros(shape, a.dtype)
        matrix = _hermitian(*broadcast(a, shape[:-2]), places)
        lower = _factor(matrix, shape).tocsr()
    pattern = Pattern(shape, lower.indptr, lower.indices % shape[-1])
    return _keeping_entries(CSRMatrix._of(pattern, lower.data.astype(a.dtype, copy=False)), matrix)
