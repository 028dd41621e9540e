"""The GPU schedules for sparse matmuls and softmax."""

from __future__ import annotations

from inloco._base.dtypes import INT64
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._kernel.ir import Value
from inloco._schedule.addresses import PASS, Schedule
from inloco._schedule.emitter import eager_operands
from inloco._schedule.gpu.groups import GroupEmitter, extents, power_of_two
from inloco._schedule.gpu.subgroups import WARP, Subgroups
from inloco._schedule.scope import Scope
from inloco._schedule.sparse_rows import Rows, rows_of_entries
from inloco._schedule.stage import Stage, Term, replaced, typical, variable_or_unit, walk

# Rows are mostly short, and a wider subgroup would stand idle.
_ROW_SUBGROUP = 8


def schedule_sparse_matmul(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """A subgroup sums one result. If some row is long, a first pass sums the pieces of such rows.

    A piece meets at most two long rows, those of its first and its last entry, and has a slot for each.
    """
    emitter, dtype = GroupEmitter(machine), opaque.dtype
    builder, (start, stop, columns, values, dense, _, partial) = emitter.builder, opaque.operands
    (entry, depth, _, slot), (pieces, column) = opaque.bound, opaque.integers
    column = variable_or_unit(column, "column")
    own = [each for each in stage.variables if each in start.free]
    copies = [each for each in stage.variables if each not in own and each != column]
    rows, width = Rows(emitter, start, stop, own, extent_of(entry)), extent_of(column)
    subgroups = Subgroups(
        emitter, max(_ROW_SUBGROUP // power_of_two(typical(width), 1, WARP), 1), interleaved=width != 1
    )
    is_piece = emitter.parameter(PASS if pieces != 0 else 0).equals(1)
    # The first pass has slots where the last has rows.
    count = builder.select(is_piece, *map(emitter.parameter, (2 * pieces, rows.count)))
    (*position, number, across), is_live = subgroups.row([*extents(copies), count, width])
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
    with subgroups.each(begin, builder.select(is_summed, end, begin)) as stored:
        inner = scope.having(entry, stored)
        inner = inner.having(depth, emitter.value(columns, inner).convert(INT64))
        total.set(builder.fma(emitter.value(values, inner), emitter.value(dense, inner), total.get()))
    if pieces != 0:
        with (
            builder.when(is_long & ~is_piece),
            subgroups.each(first / PIECE_ENTRIES, (last - 1) / PIECE_ENTRIES + 1) as piece,
        ):
            place = piece * 2 + (first > piece * PIECE_ENTRIES).convert(INT64)
            total.set(total.get() + emitter.value(partial, scope.having(slot, place)))
    result = scope.values[opaque] = subgroups.fold(total.get(), Value.__add__)
    with builder.when(is_live & subgroups.member.equals(0)):
        with builder.when(~is_piece):
            emitter.store(scope.nested(), stage.stores)
        if pieces != 0:
            with builder.otherwise():
                emitter.write(
                    emitter.buffer(partial.detail), partial.integers[0], result, scope.having(slot, number)
                )
    counts = [2 * pieces] * (pieces != 0) + [rows.count]
    return emitter.launched(*(subgroups.group_count([*extents(copies), each, width]) for each in counts))


def schedule_sampled(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """A subgroup takes an entry, and shares out the depth."""
    emitter, (*_, columns, left, right), (column, depth) = (
        GroupEmitter(machine),
        opaque.operands,
        opaque.bound,
    )
    builder, (entry, rows) = emitter.builder, rows_of_entries(emitter, opaque)
    variables = [*(each for each in stage.variables if each != entry), entry]
    subgroups = Subgroups(emitter, power_of_two(typical(extent_of(depth)) // 4, 1, _ROW_SUBGROUP))
    position, is_live = subgroups.row(extents(variables))
    scope = Scope().having_all(variables, position)
    scope = rows.at(scope, rows.holding(scope, position[-1]))
    found = scope.having(column, emitter.value(columns, scope).convert(INT64))
    total = builder.variable(builder.constant(0, opaque.dtype))
    with subgroups.each(0, emitter.parameter(extent_of(depth))) as step:
        inner = found.having(depth, step)
        total.set(builder.fma(emitter.value(left, inner), emitter.value(right, inner), total.get()))
    scope.values[opaque] = subgroups.fold(total.get(), Value.__add__)
    with builder.when(is_live & subgroups.member.equals(0)):
        emitter.store(scope, stage.stores)
    return emitter.launched(subgroups.group_count(extents(variables)))


def schedule_softmax(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """A subgroup takes a row."""
    emitter = GroupEmitter(machine)
    builder, (entry, rows), subgroups = (
        emitter.builder,
        rows_of_entries(emitter, opaque),
        Subgroups(emitter, WARP),
    )
    copies = [each for each in stage.variables if each != entry]
    stores, sizes = replaced(stage.stores, opaque, opaque.operands[2]), [*extents(copies), rows.count]
    (*position, number), is_live = subgroups.row(sizes)
    scope = rows.at(Scope().having_all(copies, position), number)
    first, last = rows.span(scope)
    for each in walk(stores, operands=eager_operands):
        if each.kind == "segment":
            scope.values[each] = subgroups.reduce(each, scope, first, last)
    builder.synchronise(all_memory=True)
    with builder.when(is_live), subgroups.each(first, last) as own:
        emitter.store(scope.having(entry, own), stores)
    return emitter.launched(subgroups.group_count(sizes))
