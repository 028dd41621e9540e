"""`CSRMatrix`: a pattern and its values."""

import math
import operator
from typing import Any, Self

import numpy as np

from inloco._base.dtypes import INT32, Array, DType
from inloco._base.errors import BoundsError, DTypeError
from inloco._pickles import reduced
from inloco._sparse import conversions, scipy_formats
from inloco._sparse.pattern import Pattern, index_type
from inloco._sparse.spellings import Sparse
from inloco._sparse.validation import as_shape, as_value_type
from inloco._tracing.trace import operating


class CSRMatrix(Sparse):
    """An immutable sparse matrix, or a batch of them with one shape and a pattern each.

    Make one with `from_dense`, `from_coo`, `from_components`, `from_scipy` or `zeros`. They copy what
    they are given, sort it, and refuse broken structure. A stored zero is an entry like any other.

    Values are float32, float64, complex64 or complex128. Bools and 8- and 16-bit numbers become float32,
    and wider integers float64. Indices are int32 unless they need int64.
    """

    __slots__ = ("__weakref__", "_pattern", "_values")

    _pattern: Pattern
    _values: Array

    def __init__(self, *arguments: object, **keywords: object) -> None:
        with operating("CSRMatrix"):
            raise DTypeError("make one with from_dense, from_coo, from_components, from_scipy or zeros")

    @classmethod
    def _of(cls, pattern: Pattern, values: Array) -> Self:
        """Takes over `values`, which are packed and have one element for each entry."""
        matrix = object.__new__(cls)
        values.flags.writeable = False
        matrix._pattern, matrix._values = pattern, values
        return matrix

    @classmethod
    def from_dense(cls, dense: Any, indices: Any = None) -> Self:
        """The non-zero elements of `dense`, NaN among them.

        With `indices`, of shape `(count, rank)`, it stores the elements there instead, zero or not. A
        repeated index selects its element once.
        """
        with operating("from_dense"):
            return cls._of(*conversions.from_dense(dense, indices))

    @classmethod
    def from_coo(cls, indices: Any, values: Any, shape: Any) -> Self:
        """`values` at `indices`, of shape `(count, rank)` and in any order. Duplicates are summed."""
        with operating("from_coo"):
            return cls._of(*conversions.from_coo(indices, values, shape))

    @classmethod
    def from_components(cls, row_ptrs: Any, col_inds: Any, values: Any, shape: Any) -> Self:
        """The inverse of `components`. For a shape of rank 3, pass lists with a vector for each member.

        A row's columns may come in any order, and duplicates are summed.
        """
        with operating("from_components"):
            return cls._of(*conversions.from_components(row_ptrs, col_inds, values, shape))

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """A SciPy sparse matrix or array in any format, or a batch from a list of them with one shape.

        Duplicates are summed, and members of different types are promoted to one.
        """
        with operating("from_scipy"):
            return cls._of(*scipy_formats.from_scipy(matrix))

    @classmethod
    def zeros(cls, shape: Any, dtype: Any = "float32") -> Self:
        """A matrix or batch with no entries."""
        with operating("zeros"):
            shape, dtype = as_shape(shape), as_value_type(dtype)
            pointers = np.zeros(math.prod(shape[:-1]) + 1, INT32)
            return cls._of(Pattern(shape, pointers, pointers[:0]), np.empty(0, dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(rows, columns)` or `(batch, rows, columns)`."""
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        return len(self._pattern.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._values.dtype
        return dtype

    @property
    def nnz(self) -> int | Array:
        """The number of stored entries; for a batch, an array with that of each member."""
        return len(self._values) if self.ndim == 2 else self._pattern.counts()

    def components(self, index: int = 0) -> tuple[Array, Array, Array]:
        """`(row_ptrs, col_inds, values)` of one member, with pointers from 0.

        All are read-only. They are views, but for the pointers of a member that follows other entries.
        """
        with operating("components"):
            try:
                member = operator.index(index)
            except TypeError:
                raise DTypeError(f"index must be an integer, not {index!r}") from None
            if not 0 <= member < self._pattern.members:
                raise BoundsError(f"index ({member}) not in [0, {self._pattern.members})")
        return self._member(member)

    def _member(self, member: int) -> tuple[Array, Array, Array]:
        rows = self._pattern.rows
        pointers = self._pattern.pointers[member * rows : (member + 1) * rows + 1]
        start, stop = int(pointers[0]), int(pointers[-1])
        if start:
            pointers = (pointers - start).astype(index_type(stop - start), copy=False)
            pointers.flags.writeable = False
        return pointers, self._pattern.columns[start:stop], self._values[start:stop]

    def to_dense(self) -> Array:
        """A new array, with zeros where there is no entry."""
        dense = np.zeros(self.shape, self.dtype)
        dense.reshape(-1)[self._pattern.positions()] = self._values
        return dense

    def to_coo(self) -> tuple[Array, Array, tuple[int, ...]]:
        """`(indices, values, shape)` in new arrays, in row-major order; `indices` is int64."""
        return conversions.to_coordinates(self._pattern), self._values.copy(), self.shape

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.csr_array`; for a batch, a list of them."""
        from scipy.sparse import csr_array

        members = [
            csr_array(self._member(member)[::-1], shape=self.shape[-2:], copy=True)
            for member in range(self._pattern.members)
        ]
        return members[0] if self.ndim == 2 else members

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("CSRMatrix", self._pattern.pointers, self._pattern.columns, self._values, self.shape)

    def __repr__(self) -> str:
        return f"<CSRMatrix of shape {self.shape}, {self.dtype}, {len(self._values)} stored>"


def restore_matrix(pointers: Array, columns: Array, values: Array, shape: tuple[int, ...]) -> CSRMatrix:
    """A file may have been damaged, so it is checked as one tall matrix would be."""
    with operating("CSRMatrix"):
        shape = as_shape(shape)
        tall, values = conversions.from_components(
            pointers, columns, values, (math.prod(shape[:-1]), shape[-1])
        )
        return CSRMatrix._of(Pattern(shape, tall.pointers, tall.columns), values)
