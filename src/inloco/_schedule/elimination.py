"""The steps of a determinant: elimination with row pivoting, on a packed matrix of float64."""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64, INT64
from inloco._kernel.builder import Builder
from inloco._kernel.elementary.floats import exponent_bias, fraction_bits
from inloco._kernel.ir import Buffer, Value

_SIZE, _BIAS, _FRACTION_BITS = FLOAT64.itemsize, exponent_bias(FLOAT64), fraction_bits(FLOAT64)


def _within_reach(exponent: Value) -> Value:
    """The nearest one for which a power of two and its inverse are both normal."""
    return exponent.builder.lesser(exponent.builder.greater(exponent, 1 - _BIAS), _BIAS - 1)


def _scaled(x: Value, exponent: Value) -> Value:
    return x * ((exponent + _BIAS) << _FRACTION_BITS).bitcast(FLOAT64)


class Elimination:
    def __init__(self, builder: Builder, buffer: Buffer, order: Value) -> None:
        self._builder, self._buffer, self._order = builder, buffer, order
        # The pivots' product has its exponent apart, as it may leave the range of floats and come back.
        self._fraction = builder.variable(builder.constant(1, FLOAT64))
        self._exponent = builder.variable(builder.constant(0))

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
        signed = self._builder.select(best.equals(corner), pivot, -pivot)
        self._fraction.set(self._take_exponent(self._fraction.get() * self._take_exponent(signed)))
        return pivot

    def _take_exponent(self, x: Value) -> Value:
        """Adds it to that of the product, and gives what is left of `x`."""
        exponent = _within_reach((abs(x).bitcast(INT64) >> _FRACTION_BITS) - _BIAS)
        self._exponent.set(self._exponent.get() + exponent)
        return _scaled(x, -exponent)

    def determinant(self) -> Value:
        first = _within_reach(exponent := self._exponent.get())
        return _scaled(_scaled(self._fraction.get(), first), _within_reach(exponent - first))

    def factor(self, row: Value, corner: Value, pivot: Value) -> Value:
        return self._builder.select(pivot.equals(0), 0, self.entry(row, corner) / pivot)
