"""The GPU schedules for sparse products and softmax."""

from __future__ import annotations

from inloco._base.dtypes import INT64
from inloco._base.symbolic import extent_of
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._kernel.ir import Value
from inloco._kernel.machine import Machine
from inloco._schedule.addresses import PASS, Schedule
from inloco._schedule.emitter import eager_operands
from inloco._schedule.gpu.groups import GroupEmitter, extents, power_of_two
from inloco._schedule.gpu.teams import WARP, Teams
from inloco._schedule.scope import Scope
from inloco._schedule.sparse_rows import Rows, rows_of_entries
from inloco._schedule.stage import Stage, Term, replaced, typical, variable_or_unit, walk

# Rows are mostly short, and a wider team would stand idle.
_ROW_TEAM = 8


def schedule_sparse_product(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    """A team sums one result. If some row is long, a first pass sums the pieces of such rows.

    A piece meets at most two long rows, those of its first and its last entry, and has a slot for each.
    """
    emitter, dtype = GroupEmitter(machine), whole.dtype
    builder, (start, stop, columns, values, dense, partial) = emitter.builder, whole.operands
    (entry, depth, slot), (pieces, column) = whole.bound, whole.integers
    column = variable_or_unit(column, "column")
    own = [each for each in stage.variables if each in start.free]
    copies = [each for each in stage.variables if each not in own and each != column]
    rows, width = Rows(emitter, start, stop, own, extent_of(entry)), extent_of(column)
    teams = Teams(emitter, max(_ROW_TEAM // power_of_two(typical(width), 1, WARP), 1), interleaved=width != 1)
    is_piece = emitter.parameter(PASS if pieces != 0 else 0).equals(1)
    # The first pass has slots where the last has rows.
    count = builder.select(is_piece, *map(emitter.parameter, (2 * pieces, rows.count)))
    (*position, number, across), is_live = teams.row([*extents(copies), count, width])
    scope = Scope().having_all([*copies, column], [*position, across])
    low = (number >> 1) * PIECE_ENTRIES
    high = builder.lesser(low + PIECE_ENTRIES, emitter.parameter(rows.entries))
    is_second, row = (number & 1).equals(1), builder.variable(number)
    if pieces != 0:
        with builder.when(is_piece):
            row.set(rows.holding(scope, builder.select(is_second, high - 1, low)))
    scope = rows.at(scope, row.get())
    first, last = rows.span(scope)
    is_long = (last - first >= PIECE_ENTRIES) & emitter.parameter(pieces).differs(0)
    is_summed = builder.select(is_piece, is_long & (first > low).equals(is_second), ~is_long)
    begin = builder.select(is_piece, builder.greater(first, low), first)
    end = builder.select(is_piece, builder.lesser(last, high), last)
    total = builder.variable(builder.constant(0, dtype))
    with teams.each(begin, builder.select(is_summed, end, begin)) as stored:
        inner = scope.having(entry, stored)
        inner = inner.having(depth, emitter.value(columns, inner).convert(INT64))
        total.set(builder.fma(emitter.value(values, inner), emitter.value(dense, inner), total.get()))
    if pieces != 0:
        with (
            builder.when(is_long & ~is_piece),
            teams.each(first / PIECE_ENTRIES, (last - 1) / PIECE_ENTRIES + 1) as piece,
        ):
            place = piece * 2 + (first > piece * PIECE_ENTRIES).convert(INT64)
            total.set(total.get() + emitter.value(partial, scope.having(slot, place)))
    result = scope.values[whole] = teams.fold(total.get(), Value.__add__)
    with builder.when(is_live & teams.member.equals(0)):
        with builder.when(~is_piece):
            emitter.store(scope.nested(), stage.stores)
        if pieces != 0:
            with builder.otherwise():
                emitter.write(
                    emitter.buffer(partial.detail), partial.integers[0], result, scope.having(slot, number)
                )
    counts = [2 * pieces] * (pieces != 0) + [rows.count]
    return emitter.launched(*(teams.group_count([*extents(copies), each, width]) for each in counts))


def schedule_sampled(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    """A team takes an entry, and shares out the depth."""
    emitter, (*_, columns, left, right), (column, depth) = GroupEmitter(machine), whole.operands, whole.bound
    builder, (entry, rows) = emitter.builder, rows_of_entries(emitter, whole)
    variables = [*(each for each in stage.variables if each != entry), entry]
    teams = Teams(emitter, power_of_two(typical(extent_of(depth)) // 4, 1, _ROW_TEAM))
    position, is_live = teams.row(extents(variables))
    scope = Scope().having_all(variables, position)
    scope = rows.at(scope, rows.holding(scope, position[-1]))
    found = scope.having(column, emitter.value(columns, scope).convert(INT64))
    total = builder.variable(builder.constant(0, whole.dtype))
    with teams.each(0, emitter.parameter(extent_of(depth))) as step:
        inner = found.having(depth, step)
        total.set(builder.fma(emitter.value(left, inner), emitter.value(right, inner), total.get()))
    scope.values[whole] = teams.fold(total.get(), Value.__add__)
    with builder.when(is_live & teams.member.equals(0)):
        emitter.store(scope, stage.stores)
    return emitter.launched(teams.group_count(extents(variables)))


def schedule_softmax(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    """A team takes a row."""
    emitter = GroupEmitter(machine)
    builder, (entry, rows), teams = emitter.builder, rows_of_entries(emitter, whole), Teams(emitter, WARP)
    copies = [each for each in stage.variables if each != entry]
    stores, sizes = replaced(stage.stores, whole, whole.operands[2]), [*extents(copies), rows.count]
    (*position, number), is_live = teams.row(sizes)
    scope = rows.at(Scope().having_all(copies, position), number)
    first, last = rows.span(scope)
    for each in walk(stores, operands=eager_operands):
        if each.kind == "segment":
            scope.values[each] = teams.reduce(each, scope, first, last)
    builder.synchronise(all_memory=True)
    with builder.when(is_live), teams.each(first, last) as own:
        emitter.store(scope.having(entry, own), stores)
    return emitter.launched(teams.group_count(sizes))
