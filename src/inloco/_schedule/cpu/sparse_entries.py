"""The CPU schedules for results on a sparse pattern: the sampled matmul and softmax."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from inloco._base.dtypes import INT64
from inloco._base.symbolic import Integer, ceiling_divide, extent_of, product
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.sparse_rows import UNIT_ENTRIES, rows_of_entries
from inloco._schedule.stage import Stage, Term, replaced


class _Entries:
    """The loops over the copies of a pattern, over its rows, and over each row's entries."""

    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder = self.emitter.builder
        self.entry, self.rows = rows_of_entries(self.emitter, opaque)
        self.copies = [each for each in stage.variables if each != self.entry]
        self.lanes = machine.vector_bytes // opaque.dtype.itemsize

    @contextmanager
    def units(self, count: Integer) -> Iterator[tuple[Scope, Value, Value]]:
        with self.emitter.work_units([*map(extent_of, self.copies), count]) as (position, begin, end):
            yield Scope().having_all(self.copies, position), begin, end

    @contextmanager
    def each_row(self, scope: Scope, first: Value, last: Value) -> Iterator[Scope]:
        with (
            self.rows.by_member(scope, first, last) as (member, low, high),
            self.builder.loop(low, high) as row,
        ):
            yield member.having(self.rows.row, row)

    @contextmanager
    def each_vector(self, start: Value, stop: Value) -> Iterator[Lanes]:
        with self.builder.loop(start, stop, self.lanes) as first:
            yield Lanes(self.entry, first, self.lanes, self.builder.lesser(stop - first, self.lanes))

    def finish(self, units: Integer, cost: Integer) -> Schedule:
        copies = product(map(extent_of, self.copies))
        return self.emitter.finish(copies * units, copies * self.rows.load * cost)


def schedule_softmax(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """A row goes to the thread that has its first entry."""
    loops = _Entries(stage, opaque, machine)
    emitter, rows = loops.emitter, loops.rows
    stores = replaced(stage.stores, opaque, opaque.operands[2])
    with (
        loops.units(rows.units) as (scope, begin, end),
        loops.each_row(scope, *rows.share(scope, begin, end)) as row,
    ):
        start, stop = rows.span(row)
        with loops.builder.when(start < stop):
            emitter.hoist(stores, row)
            with loops.each_vector(start, stop) as lanes:
                emitter.store(row.spreading(lanes), stores)
    return loops.finish(rows.units, 60)


def schedule_sampled(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """Entries are independent, so threads get equal numbers, wherever that cuts a row."""
    loops = _Entries(stage, opaque, machine)
    emitter, builder, rows = loops.emitter, loops.builder, loops.rows
    units = ceiling_divide(rows.entries, UNIT_ENTRIES)
    with loops.units(units) as (scope, begin, end):
        low, high = begin * UNIT_ENTRIES, builder.lesser(end * UNIT_ENTRIES, emitter.parameter(rows.entries))
        with loops.each_row(scope, rows.holding(scope, low), rows.holding(scope, high - 1) + 1) as row:
            start, stop = rows.span(row)
            with loops.each_vector(builder.greater(start, low), builder.lesser(stop, high)) as lanes:
                inner = row.spreading(lanes)
                inner.values[opaque] = _dot_products(emitter, opaque, row, lanes)
                emitter.store(inner, stage.stores)
    return loops.finish(units, 2 * extent_of(opaque.bound[1]) + 16)


def _dot_products(emitter: Emitter, opaque: Term, scope: Scope, entries: Lanes) -> Value:
    """One for each lane, with vectors along the depth. Idle lanes repeat the last entry."""
    builder, dtype, count = emitter.builder, opaque.dtype, entries.count
    (*_, column, left, right), (column_variable, depth) = opaque.operands, opaque.bound
    assert entries.active is not None
    scopes = []
    for lane in range(count):
        entry = scope.having(entries.variable, entries.first + builder.lesser(entries.active - 1, lane))
        scopes.append(scope.having(column_variable, emitter.value(column, entry).convert(INT64)))
    sums = [builder.variable(builder.constant(0, dtype, count)) for _ in scopes]

    def advance(lanes: Lanes) -> None:
        factor = emitter.padded(left, scope.spreading(lanes), 0)
        for total, each in zip(sums, scopes, strict=True):
            total.set(builder.fma(factor, emitter.padded(right, each.spreading(lanes), 0), total.get()))

    emitter.whole_then_partial(depth, count, advance)
    return builder.lane_sums([total.get() for total in sums])
