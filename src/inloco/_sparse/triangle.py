"""The lower triangle, which is all that ordering and factorisation read."""

from inloco._base.dtypes import Array
from inloco._base.errors import DTypeError, ShapeError
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.pattern import Pattern


def check_is_square(a: object) -> None:
    if not isinstance(a, CSRMatrix):
        raise DTypeError(f"expected a CSRMatrix whose values are known, not {type(a).__name__}")
    if a.shape[-2] != a.shape[-1]:
        raise ShapeError(f"the matrix must be square, but has shape {a.shape}")


def lower_entries(pattern: Pattern) -> tuple[Array, Array, Array]:
    """A mask of the entries on or below the diagonal, and their rows and columns.

    These count along one large matrix that has the members on its diagonal.
    """
    rows = pattern.entry_rows()
    distances = rows % max(pattern.rows, 1) - pattern.columns
    is_lower = distances >= 0
    rows = rows[is_lower]
    return is_lower, rows, rows - distances[is_lower]
