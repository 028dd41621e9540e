"""The CPU schedule for determinants: each matrix is copied, and brought to triangular form in place."""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.elimination import Elimination
from inloco._schedule.emitter import Emitter
from inloco._schedule.stage import Stage, Term

_SIZE = FLOAT64.itemsize
# The columns that are eliminated in one pass over the rest of the matrix.
_PANEL = 8


def schedule_determinant(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, (element, matrices), (row, column) = Emitter(machine), opaque.operands, opaque.bound
    builder, order = emitter.builder, extent_of(row)
    own = builder.kernel.begin * emitter.parameter(order * order * _SIZE)
    matrix = builder.moved(emitter.buffer(matrices.detail), own)
    with walking.each_setting(emitter, stage.variables) as scope:
        with emitter.scalar_loops(scope.nested(), opaque.bound, []) as inner:
            value = emitter.value(element, inner).convert(FLOAT64)
            emitter.write(matrix, (row * order + column) * _SIZE, value, inner)
        scope.values[opaque] = _eliminate(builder, matrix, emitter.parameter(order)).convert(opaque.dtype)
        emitter.store(scope, stage.stores)
    count = walking.setting_count(stage.variables)
    return emitter.finish(count, count * order * order * (order + 32))


class _Panels(Elimination):
    def subtract(self, row: Value, corners: list[Value], start: Value, stop: Value) -> None:
        """From some columns of a row, the rows of these pivots, each times the factor in its column."""
        builder, lanes = self._builder, self._builder.machine.vector_bytes // _SIZE
        factors, middle = [self.entry(row, each) for each in corners], start + ((stop - start) & -lanes)
        for low, high, width in ((start, middle, lanes), (middle, stop, 1)):
            with builder.loop(low, high, width) as column:
                lower, *uppers = (
                    builder.load(self._buffer, self.place(each, column), FLOAT64, width)
                    for each in (row, *corners)
                )
                for factor, upper in zip(factors, uppers, strict=True):
                    lower = lower - factor * upper
                builder.store(self._buffer, self.place(row, column), lower)


def _eliminate(builder: Builder, buffer: Buffer, order: Value) -> Value:
    """A panel at a time. Each entry meets its factors in order, so the bits are those of single steps."""
    matrix = _Panels(builder, buffer, order)
    with builder.loop(0, order, _PANEL) as first:
        end = builder.lesser(first + _PANEL, order)
        with builder.loop(first, end) as corner:
            best = matrix.best_row(corner)
            with builder.loop(first, order) as column:
                matrix.swap(corner, best, column)
            pivot = matrix.take_pivot(corner, best)
            with builder.loop(corner + 1, order) as row:
                # The factor takes the place of the entry that it clears.
                builder.store(buffer, matrix.place(row, corner), matrix.factor(row, corner, pivot))
                matrix.subtract(row, [corner], corner + 1, end)
        with builder.when(end < order):
            with builder.loop(first, end) as corner, builder.loop(corner + 1, end) as row:
                matrix.subtract(row, [corner], end, order)
            with builder.loop(end, order) as row:
                matrix.subtract(row, [first + each for each in range(_PANEL)], end, order)
    return matrix.determinant()
