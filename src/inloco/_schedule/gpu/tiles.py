"""A group's product of a block of rows by a block of columns, through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from inloco._base.dtypes import DType
from inloco._kernel.ir import Value
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter

# The group's threads form a square, and each keeps its part of the block in registers.
SIDE = 16
# Added to each line, it spreads columns over the banks and keeps vectors aligned.
_PADDING = 4
# The steps of the depth that are summed apart, which keeps the error of a long sum low.
_PIECE_STEPS = 256


@dataclass(frozen=True)
class Factor:
    # The element for a row or column of the block, and a step of the depth.
    read: Callable[[Value, Value], Value]
    # Whether neighbours in memory are steps of the depth.
    runs_along_depth: bool


class Tiles:
    """`rows` and `columns` are multiples of SIDE. The order of a sum does not depend on them."""

    def __init__(self, emitter: GroupEmitter, dtype: DType, rows: int, columns: int) -> None:
        self.emitter, self.builder, self.dtype = emitter, emitter.builder, dtype
        self.rows, self.columns = rows, columns
        self.height, self.width = rows // SIDE, columns // SIDE
        # A small block does little for each wait, so it takes more of the depth at once.
        self._steps = 32 if max(rows, columns) * dtype.itemsize <= 128 else 16
        down, across = emitter.unravel(emitter.thread, (SIDE, SIDE))
        self.first_row, self._first_column = down * self.height, across * self.width
        zero = self.builder.constant(0, dtype, self.width)
        # One for each of this thread's rows.
        self.sums = [self.builder.variable(zero) for _ in range(self.height)]
        left, right = (self._steps * (each + _PADDING) for each in (rows, columns))
        # The results take the place of the factors.
        self._shared = self.builder.shared(max(left + right, rows * (columns + 1)) * dtype.itemsize)
        self._right = self.builder.moved(self._shared, left * dtype.itemsize)

    def clear(self) -> None:
        for each in self.sums:
            each.set(0)

    def add_product(self, left: Factor, right: Factor, depth: Value) -> None:
        """The next slice is on its way from memory while the present one is multiplied."""
        builder, size = self.builder, self.dtype.itemsize
        slots = [
            (factor, line, step, buffer, (step * (lines + _PADDING) + line) * size)
            for factor, lines, buffer in ((left, self.rows, self._shared), (right, self.columns, self._right))
            for line, step in self._share(lines, self._steps, factor.runs_along_depth)
        ]
        parts = [builder.variable(builder.constant(0, self.dtype, self.width)) for _ in self.sums]
        with builder.loop(0, depth + self._steps, self._steps) as first:
            # A selection in place of these branches would have to wait for the load.
            fetched = [builder.variable(builder.constant(0, self.dtype)) for _ in slots]
            for (factor, line, step, *_), value in zip(slots, fetched, strict=True):
                with builder.when(first + step < depth):
                    value.set(factor.read(line, first + step))
            with builder.when(first > 0), builder.loop(0, self._steps) as step:
                down = (step * (self.rows + _PADDING) + self.first_row) * size
                across = (step * (self.columns + _PADDING) + self._first_column) * size
                factors = builder.load(self._shared, down, self.dtype, self.height)
                line = builder.load(self._right, across, self.dtype, self.width)
                for number, part in enumerate(parts):
                    part.set(builder.fma(builder.extract(factors, number), line, part.get()))
            with builder.when((first & (_PIECE_STEPS - 1)).equals(0) | (first >= depth)):
                for total, part in zip(self.sums, parts, strict=True):
                    total.set(total.get() + part.get())
                    part.set(0)
            builder.synchronise()
            for (*_, buffer, offset), value in zip(slots, fetched, strict=True):
                builder.store(buffer, offset, value.get())
            builder.synchronise()

    def _share(self, lines: int, steps: int, runs_along_depth: bool) -> list[tuple[Value, Value]]:
        """The line and step of each element of a slice that this thread fetches."""
        fast = steps if runs_along_depth else lines
        first, place = self.emitter.unravel(self.emitter.thread, (0, fast))
        others = [first + ahead // fast for ahead in range(0, lines * steps, GROUP_SIZE)]
        return [(other, place) if runs_along_depth else (place, other) for other in others]

    def publish(self) -> None:
        """Puts the sums where any thread can read them."""
        for number, total in enumerate(self.sums):
            self.write(self.first_row + number, self._first_column, total.get())
        self.builder.synchronise()

    def _place(self, row: Value, column: Value) -> Value:
        return (row * (self.columns + 1) + column) * self.dtype.itemsize

    def read(self, row: Value, column: Value) -> Value:
        return self.builder.load(self._shared, self._place(row, column), self.dtype)

    def write(self, row: Value, column: Value, value: Value) -> None:
        self.builder.store(self._shared, self._place(row, column), value)

    @contextmanager
    def each_result(
        self, rows: Value, columns: Value, runs_along_rows: bool
    ) -> Iterator[tuple[Value, Value]]:
        """This thread's share of the block's first rows and columns. One loop keeps an epilogue short."""
        builder, fast = self.builder, self.columns if runs_along_rows else self.rows
        first, place = self.emitter.unravel(self.emitter.thread, (0, fast))
        with builder.loop(0, self.rows * self.columns // fast, GROUP_SIZE // fast) as ahead:
            row, column = (first + ahead, place) if runs_along_rows else (place, first + ahead)
            with builder.when((row < rows) & (column < columns)):
                yield row, column
