"""The steps of a determinant: elimination with row pivoting, on a packed matrix of float64."""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Value

_SIZE = FLOAT64.itemsize


class Elimination:
    def __init__(self, builder: Builder, buffer: Buffer, order: Value) -> None:
        self._builder, self._buffer, self._order = builder, buffer, order
        self.determinant = builder.variable(builder.constant(1, FLOAT64))

    def place(self, row: Value, column: Value) -> Value:
        return (row * self._order + column) * _SIZE

    def entry(self, row: Value, column: Value) -> Value:
        return self._builder.load(self._buffer, self.place(row, column), FLOAT64)

    def best_row(self, corner: Value) -> Value:
        builder = self._builder
        best, greatest = builder.variable(corner), builder.variable(abs(self.entry(corner, corner)))
        with builder.loop(corner + 1, self._order) as row:
            size = abs(self.entry(row, corner))
            is_better = (size > greatest.get()) | size.differs(size)
            best.set(builder.select(is_better, row, best.get()))
            greatest.set(builder.select(is_better, size, greatest.get()))
        return best.get()

    def swap(self, corner: Value, best: Value, column: Value) -> None:
        upper, lower = self.entry(corner, column), self.entry(best, column)
        self._builder.store(self._buffer, self.place(corner, column), lower)
        self._builder.store(self._buffer, self.place(best, column), upper)

    def take_pivot(self, corner: Value, best: Value) -> Value:
        pivot = self.entry(corner, corner)
        self.determinant.set(
            self.determinant.get() * self._builder.select(best.equals(corner), pivot, -pivot)
        )
        return pivot

    def factor(self, row: Value, corner: Value, pivot: Value) -> Value:
        return self._builder.select(pivot.equals(0), 0, self.entry(row, corner) / pivot)
