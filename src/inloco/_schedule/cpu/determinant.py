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
