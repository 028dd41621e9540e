"""Where a sparse matrix, or a batch of them, has entries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from inloco._base.dtypes import INT32, INT64, Array, DType
from inloco._base.forks import cached_property
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._sparse.validation import as_shape


def index_type(largest: int) -> DType:
    return INT32 if largest < 2**31 else INT64


def frozen_indices(indices: Array) -> Array:
    """A packed copy in the narrowest index type. It lies in `bytes`, so no view can be made writable."""
    dtype = INT32 if indices.dtype == INT32 else index_type(int(indices.max(initial=0)))
    return np.frombuffer(indices.astype(dtype, copy=False).tobytes(), dtype)


def running_total(counts: Array) -> Array:
    """The pointers to runs of these lengths."""
    pointers = np.zeros(len(counts) + 1, INT64)
    np.cumsum(counts, out=pointers[1:])
    return pointers


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """The members' rows, stacked. Kernels trust it, so its maker must have checked it.

    `pointers` runs from 0 to the total count, over all members. `columns` rises strictly within a row.
    """

    shape: tuple[int, ...]
    pointers: Array
    columns: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "pointers", frozen_indices(self.pointers))
        object.__setattr__(self, "columns", frozen_indices(self.columns))

    @property
    def members(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def width(self) -> int:
        return self.shape[-1]

    @cached_property
    def pieces(self) -> Array:
        """For each piece: its number, and the rows of its first and its last entry, if any row is long.

        They are sorted by member and then by column, so that all long rows go through the dense operand
        together, and find it in the cache. A spare one follows, so that the array is never empty.
        """
        count = len(self.columns) if np.diff(self.pointers).max(initial=0) >= PIECE_ENTRIES else 0
        first = np.arange(0, count, PIECE_ENTRIES)
        last = np.minimum(first + PIECE_ENTRIES, count) - 1
        rows = np.searchsorted(self.pointers, [first, last], "right") - 1
        order = np.lexsort((self.columns[(first + last) // 2], rows[0] // max(self.rows, 1)))
        return frozen_indices(np.append(np.stack([order, *rows[:, order]], 1), [0, 0, 0]))

    @cached_property
    def transposed(self) -> tuple["Pattern", Array]:
        """The transposed pattern, and the `order` for which its values are `values[order]`."""
        as_shape((*self.shape[:-2], self.width, self.rows))
        count = len(self.columns)
        flipped = self.block_diagonal(np.arange(count, dtype=index_type(count))).tocsc()
        columns = flipped.indices % max(self.rows, 1) if self.members > 1 else flipped.indices
        # The result does not point back here, since a cycle would outlive its last user.
        pattern = Pattern((*self.shape[:-2], self.width, self.rows), flipped.indptr, columns)
        return pattern, frozen_indices(flipped.data)

    def repeated(self, copies: int) -> "Pattern":
        """A batch that has this pattern's one member `copies` times."""
        latest: Pattern | None = self.__dict__.get("_latest_repeated")
        if latest is None or latest.members != copies:
            pointers = running_total(np.tile(np.diff(self.pointers), copies))
            latest = Pattern((copies, self.rows, self.width), pointers, np.tile(self.columns, copies))
            self.__dict__["_latest_repeated"] = latest
        return latest

    def counts(self) -> Array:
        """The number of entries in each member."""
        return np.diff(self.pointers[np.arange(self.members + 1) * self.rows])

    def entry_rows(self) -> Array:
        """Each entry's row in the stack."""
        height = len(self.pointers) - 1
        return np.repeat(np.arange(height, dtype=index_type(height)), np.diff(self.pointers))

    def positions(self) -> Array:
        """Each entry's place in the flattened dense array; these rise strictly."""
        starts = np.arange(len(self.pointers) - 1, dtype=INT64) * self.width
        positions = np.repeat(starts, np.diff(self.pointers))
        positions += self.columns
        return positions

    def block_diagonal(self, values: Array) -> Any:
        """One SciPy matrix with the members along its diagonal, so that one call serves a whole batch.

        It may share our arrays, so it must not reach a caller.
        """
        from scipy.sparse import csr_array

        columns, width = self.columns, self.members * self.width
        if self.members > 1:
            starts = (np.arange(self.members) * self.width).astype(index_type(width))
            columns = columns + np.repeat(starts, self.counts())
        return csr_array((values, columns, self.pointers), shape=(self.members * self.rows, width))
