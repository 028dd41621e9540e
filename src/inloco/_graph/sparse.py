"""The primitives over compressed sparse rows, and their meaning.

Row `r` holds the entries from `starts[r]` up to `stops[r]`. The rows follow each other without a gap, and
they and the column indices have been validated, so nothing here checks a bound. Leading axes that are
missing or of size 1 broadcast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inloco._base.dtypes import FLOAT64, Array
from inloco._base.symbolic import Shape, Symbol, evaluate
from inloco._graph.nodes import Opaque

# A row of this many entries or more is summed in pieces, which threads share. The pieces lie at
# multiples of this length, whatever the number of threads.
PIECE_ENTRIES = 4096


@dataclass(frozen=True, eq=False, repr=False)
class SparseMatmul(Opaque):
    """A sparse matrix times a dense one, or a vector: ([batch], rows, [width]).

    Operands: starts and stops ([batch], rows), columns (entries,), values ([batch], entries), the dense
    one ([batch], depth, [width]), and the table of `Pattern.pieces`. `limits` has the count of pieces, which
    is 0 if no row is that long.
    """

    limits: Shape
    has_width: bool

    @property
    def adjacent_axes(self) -> Mapping[int, int]:
        return {4: len(self.operands[4].shape) - 1} if self.has_width else {}

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        starts, stops, columns, values, dense, _ = operands
        shape = [evaluate(size, sizes) for size in self.shape]
        dense = dense if self.has_width else dense[..., None]
        *batch, rows, width = shape if self.has_width else (*shape, 1)
        starts, stops = (np.broadcast_to(each, (*batch, rows)) for each in (starts, stops))
        values = np.broadcast_to(values, (*batch, len(columns))).astype(FLOAT64)
        dense = np.broadcast_to(dense, (*batch, *dense.shape[-2:]))
        result = np.zeros((*batch, rows, width))
        for index in np.ndindex(*batch, rows):
            span = slice(starts[index], stops[index])
            result[index] = (values[index[:-1]][span, None] * dense[index[:-1]][columns[span]]).sum(0)
        return result.reshape(shape)


class SampledMatmul(Opaque):
    """For each entry, its row of the left matrix times its row of the right: ([copies], entries).

    Operands: starts and stops (members, rows), columns (entries,), the left (copies, members, rows, depth)
    and the right (copies, members, width, depth).
    """

    @property
    def adjacent_axes(self) -> Mapping[int, int]:
        return {3: 3, 4: 3}

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        starts, stops, columns, left, right = operands
        member, row = np.divmod(np.repeat(np.arange(starts.size), (stops - starts).ravel()), starts.shape[1])
        rows = left[:, member % left.shape[1], row].astype(FLOAT64)
        sums: Array = (rows * right[:, member % right.shape[1], columns]).sum(-1)
        return sums if len(self.shape) == 2 else sums[0]


class SparseSoftmax(Opaque):
    """The softmax of each row's entries: ([copies], entries).

    Operands: starts and stops (members, rows), and the values twice: for an entry, and for its row.
    """

    def meaning(self, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
        starts, stops, values, _ = operands
        result = values.astype(FLOAT64)
        for start, stop in zip(starts.flat, stops.flat, strict=True):
            row = result[..., start:stop]
            row[...] = np.exp(row - row.max(-1, keepdims=True, initial=-np.inf))
            row /= row.sum(-1, keepdims=True)
        return result
