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


def _eliminate(builder: Builder, matrix: Buffer, order: Value) -> Value:
    def place(row: Value, column: Value) -> Value:
        return (row * order + column) * _SIZE

    def entry(row: Value, column: Value) -> Value:
        return builder.load(matrix, place(row, column), FLOAT64)

    result, lanes = builder.variable(builder.constant(1, FLOAT64)), builder.machine.vector_bytes // _SIZE
    with builder.loop(0, order) as corner:
        best = builder.variable(corner)
        with builder.loop(corner + 1, order) as row:
            size = abs(entry(row, corner))
            is_better = (size > abs(entry(best.get(), corner))) | size.differs(size)
            best.set(builder.select(is_better, row, best.get()))
        with builder.loop(corner, order) as column:
            upper, lower = entry(corner, column), entry(best.get(), column)
            builder.store(matrix, place(corner, column), lower)
            builder.store(matrix, place(best.get(), column), upper)
        pivot = entry(corner, corner)
        result.set(result.get() * builder.select(best.get().equals(corner), pivot, -pivot))
        with builder.loop(corner + 1, order) as row:
            factor = builder.select(pivot.equals(0), 0, entry(row, corner) / pivot)
            with builder.loop(corner + 1, order, lanes) as column:
                active = builder.lesser(order - column, lanes)
                upper, lower = (
                    builder.load(matrix, place(each, column), FLOAT64, lanes, active)
                    for each in (corner, row)
                )
                builder.store(matrix, place(row, column), lower - factor * upper, active)
    return result.get()
