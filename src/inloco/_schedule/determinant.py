"""The CPU schedule for determinants: each matrix is copied, and brought to triangular form in place."""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64
from inloco._base.symbolic import extent_of
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Value
from inloco._kernel.machine import Machine
from inloco._schedule import walking
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import Emitter
from inloco._schedule.stage import Stage, Term

_SIZE = FLOAT64.itemsize


def schedule_determinant(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    emitter, (element, matrices), (row, column) = Emitter(machine), whole.operands, whole.bound
    builder, order = emitter.builder, extent_of(row)
    own = builder.kernel.begin * emitter.parameter(order * order * _SIZE)
    matrix = builder.moved(emitter.buffer(matrices.detail), own)
    with walking.each_setting(emitter, stage.variables) as scope:
        with emitter.scalar_loops(scope.nested(), whole.bound, []) as inner:
            value = emitter.value(element, inner).convert(FLOAT64)
            emitter.write(matrix, (row * order + column) * _SIZE, value, inner)
        scope.values[whole] = _eliminate(builder, matrix, emitter.parameter(order)).convert(whole.dtype)
        emitter.store(scope, stage.stores)
    count = walking.setting_count(stage.variables)
    return emitter.finish(count, count * order * order * (order + 32))


class Elimination:
    """The steps of an elimination with row pivoting, on a packed matrix of float64."""

    def __init__(self, builder: Builder, buffer: Buffer, order: Value) -> None:
        self._builder, self._buffer, self._order = builder, buffer, order
        self.determinant = builder.variable(builder.constant(1, FLOAT64))

    def place(self, row: Value, column: Value) -> Value:
        return (row * self._order + column) * _SIZE

    def entry(self, row: Value, column: Value) -> Value:
        return self._builder.load(self._buffer, self.place(row, column), FLOAT64)

    def best_row(self, corner: Value) -> Value:
        builder = self._builder
        best = builder.variable(corner)
        with builder.loop(corner + 1, self._order) as row:
            size = abs(self.entry(row, corner))
            is_better = (size > abs(self.entry(best.get(), corner))) | size.differs(size)
            best.set(builder.select(is_better, row, best.get()))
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


def _eliminate(builder: Builder, buffer: Buffer, order: Value) -> Value:
    matrix, lanes = Elimination(builder, buffer, order), builder.machine.vector_bytes // _SIZE
    with builder.loop(0, order) as corner:
        best = matrix.best_row(corner)
        with builder.loop(corner, order) as column:
            matrix.swap(corner, best, column)
        pivot = matrix.take_pivot(corner, best)
        with builder.loop(corner + 1, order) as row:
            factor = matrix.factor(row, corner, pivot)
            with builder.loop(corner + 1, order, lanes) as column:
                active = builder.lesser(order - column, lanes)
                upper, lower = (
                    builder.load(buffer, matrix.place(each, column), FLOAT64, lanes, active)
                    for each in (corner, row)
                )
                builder.store(buffer, matrix.place(row, column), lower - factor * upper, active)
    return matrix.determinant.get()
