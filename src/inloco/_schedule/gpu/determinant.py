"""The GPU schedule for determinants: a subgroup copies a matrix, and eliminates a column at a time."""

from __future__ import annotations

from inloco._base.dtypes import FLOAT64
from inloco._base.symbolic import extent_of, product
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.elimination import Elimination
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents, power_of_two
from inloco._schedule.gpu.subgroups import Subgroups
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, typical


def schedule_determinant(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    emitter, (element, matrices) = GroupEmitter(machine), opaque.operands
    builder, size = emitter.builder, extent_of(opaque.bound[0])
    subgroups, sizes = (
        Subgroups(emitter, power_of_two(typical(size), 1, GROUP_SIZE)),
        [product(extents(stage.variables))],
    )
    (number,), is_live = subgroups.row(sizes)
    scope, order = emitter.at(Scope(), stage.variables, number), emitter.parameter(size)
    own = builder.moved(emitter.buffer(matrices.detail), number * order * order * FLOAT64.itemsize)
    matrix = Elimination(builder, own, order)

    def if_live(stop: Value) -> Value:
        return builder.select(is_live, stop, 0)

    with subgroups.each(0, if_live(order * order)) as flat:
        value = emitter.value(element, emitter.at(scope, opaque.bound, flat)).convert(FLOAT64)
        builder.store(own, flat * FLOAT64.itemsize, value)
    with builder.loop(0, order) as corner:
        builder.synchronise(all_memory=True)
        best = matrix.best_row(corner)
        builder.synchronise(all_memory=True)
        with subgroups.each(corner, if_live(order)) as column:
            matrix.swap(corner, best, column)
        builder.synchronise(all_memory=True)
        pivot = matrix.take_pivot(corner, best)
        with builder.loop(corner + 1, if_live(order)) as row:
            factor = matrix.factor(row, corner, pivot)
            with subgroups.each(corner + 1, order) as column:
                lower = matrix.entry(row, column) - factor * matrix.entry(corner, column)
                builder.store(own, matrix.place(row, column), lower)
    with builder.when(is_live & subgroups.member.equals(0)):
        scope.values[opaque] = matrix.determinant().convert(opaque.dtype)
        emitter.store(scope, stage.stores)
    return emitter.launched(subgroups.group_count(sizes))
