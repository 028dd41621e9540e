"""The stand-in for a sparse matrix inside a traced function, and how real ones get in and out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from inloco._base import guards
from inloco._base.dtypes import BOOL, INT64, Array, DType
from inloco._base.errors import UnsupportedError
from inloco._base.symbolic import Integer, Shape
from inloco._graph import build
from inloco._graph.nodes import Node, axis
from inloco._sparse.matrix import CSRMatrix
from inloco._sparse.pattern import Pattern
from inloco._sparse.spellings import Sparse
from inloco._tracing.composites import ADAPTERS, Awaiting, NeedsExtension
from inloco._tracing.number import size_number
from inloco._tracing.operands import as_tensor, constant
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import operating


@dataclass(frozen=True, eq=False)
class TracedPattern:
    members: Integer
    rows: Integer
    width: Integer
    pieces: Tensor
    pointers: Tensor
    columns: Tensor
    # Finds the real pattern, given a call's arguments if it is `from_arguments`.
    find: Callable[[Sequence[Any]], Pattern]
    from_arguments: bool
    # Gives the transposed pattern, and the order of its entries among these.
    transpose: Callable[[], tuple[TracedPattern, Tensor]]

    @property
    def entries(self) -> Integer:
        return self.columns.sizes[0]

    @property
    def piece_count(self) -> Integer:
        return self.pieces.sizes[0] // 3 - 1

    def spans(self) -> list[Node]:
        """Where each row starts and stops, as tensors of (members, rows)."""
        members, rows = map(guards.resolve, (self.members, self.rows))
        return [
            build.view(self.pointers.node, (members, rows), [axis(0) * rows + axis(1) + later])
            for later in (0, 1)
        ]


@dataclass(frozen=True, eq=False, repr=False)
class TracedMatrix(Sparse):
    """`values` is (entries,), or (copies, entries) for a batch whose members share one pattern."""

    pattern: TracedPattern
    values: Tensor
    is_batch: bool

    @property
    def batch(self) -> Shape:
        return self.values.sizes[:-1] or (guards.resolve(self.pattern.members),) * self.is_batch

    @property
    def sizes(self) -> Shape:
        return *self.batch, guards.resolve(self.pattern.rows), guards.resolve(self.pattern.width)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_number, self.sizes))

    @property
    def ndim(self) -> int:
        return 2 + self.is_batch

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def transposed(self) -> TracedMatrix:
        pattern, order = self.pattern.transpose()
        shape = self.values.sizes
        positions = build.broadcast(as_tensor(order, INT64).node, shape)
        index: list[Integer | Node] = [*[axis(0)] * (len(shape) - 1), positions]
        values = self.values.mapped(lambda part: Tensor(build.gather(part.node, index, shape)))
        return replace(self, pattern=pattern, values=values)

    def oriented(self, flips: bool, conjugates: bool) -> TracedMatrix:
        matrix = self.transposed() if flips else self
        return replace(matrix, values=matrix.values.conj()) if conjugates else matrix

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(CSRMatrix, name):
            raise AttributeError(name)
        with operating(name):
            raise UnsupportedError("a traced matrix has no pattern to look at yet; use it outside jit")

    def __repr__(self) -> str:
        return f"<traced sparse matrix, {self.dtype}>"


def _captured(pattern: Pattern) -> TracedPattern:
    def transpose() -> tuple[TracedPattern, Tensor]:
        return _captured(pattern.transposed[0]), constant(pattern.transposed[1])

    sizes = pattern.members, pattern.rows, pattern.width
    indices = constant(pattern.pieces), constant(pattern.pointers), constant(pattern.columns)
    return TracedPattern(*sizes, *indices, lambda _: pattern, False, transpose)


def as_traced(matrix: CSRMatrix | TracedMatrix) -> TracedMatrix:
    """A captured matrix never changes, so it needs no copy."""
    if isinstance(matrix, TracedMatrix):
        return matrix
    return TracedMatrix(_captured(matrix._pattern), constant(matrix._values), matrix.ndim == 3)


@lru_cache(maxsize=1024)
def _carrier(size: int) -> Array:
    """An array without memory. Its length passes a size to the kernels, as a size and not as data."""
    return np.broadcast_to(np.zeros((), BOOL), (size,))


_OWN = ("values", "members", "rows", "width", "pieces", "row_ptrs", "col_inds")
_TRANSPOSED = ("transposed_pieces", "transposed_row_ptrs", "transposed_col_inds", "order")


@dataclass(frozen=True, eq=False)
class _Form:
    is_batch: bool
    labels: tuple[str, ...]

    def assemble(self, tensors: Sequence[Tensor], number: int) -> TracedMatrix:
        values, members, rows, width, pieces, pointers, columns, *transposed = tensors

        def transpose() -> tuple[TracedPattern, Tensor]:
            if not transposed:
                raise NeedsExtension(number)
            pieces, pointers, columns, order = transposed
            guards.must_equal(order.sizes[0], own.entries)
            guards.must_equal(columns.sizes[0], own.entries)
            flipped = replace(
                own,
                rows=own.width,
                width=own.rows,
                pieces=pieces,
                pointers=pointers,
                columns=columns,
                find=lambda arguments: own.find(arguments).transposed[0],
                transpose=lambda: (own, Tensor(_inverse(order))),
            )
            return flipped, order

        guards.must_equal(values.sizes[0], columns.sizes[0])
        own = TracedPattern(
            members.sizes[0] if self.is_batch else 1,
            rows.sizes[0],
            width.sizes[0],
            pieces,
            pointers,
            columns,
            lambda arguments: arguments[number]._pattern,
            True,
            transpose,
        )
        return TracedMatrix(own, values, self.is_batch)


def _inverse(order: Tensor) -> Node:
    count = order.sizes
    positions = [as_tensor(order, INT64).node]
    return build.update(
        build.full(count, 0, INT64), build.formula(count, axis(0)), [axis(1)], positions, count
    )


_form = cache(_Form)


def _finished(pattern: Pattern, is_batch: bool, values: Array) -> CSRMatrix:
    if is_batch and (values.ndim == 2 or len(pattern.shape) == 2):
        pattern = pattern.repeated(len(values) if values.ndim == 2 else 1)
    return CSRMatrix._of(pattern, values.reshape(-1))


class _Adapter:
    def split(self, value: CSRMatrix, is_extended: bool) -> tuple[_Form, list[Array]]:
        pattern = value._pattern
        sizes = pattern.members, pattern.rows, pattern.width
        parts = [value._values, *map(_carrier, sizes), pattern.pieces, pattern.pointers, pattern.columns]
        if is_extended:
            flipped, order = pattern.transposed
            parts += [flipped.pieces, flipped.pointers, flipped.columns, order]
        return _form(len(pattern.shape) == 3, _OWN + _TRANSPOSED * is_extended), parts

    def result(self, value: CSRMatrix | TracedMatrix) -> tuple[Tensor, Callable[[Array], Any]]:
        matrix = as_traced(value)
        find, is_batch = matrix.pattern.find, matrix.is_batch
        if not matrix.pattern.from_arguments:
            return matrix.values, partial(_finished, find(()), is_batch)
        return matrix.values, lambda values: Awaiting(lambda given: _finished(find(given), is_batch, values))


ADAPTERS[CSRMatrix] = ADAPTERS[TracedMatrix] = _Adapter()
