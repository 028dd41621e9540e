"""The CPU schedule for a sparse matrix times a dense one, and its epilogue.

The sums of a block of rows wait on the stack for the epilogue, which is thus compiled once. If some row is
long, a first pass sums the pieces of such rows, so that threads share them too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from itertools import chain

from inloco._base.dtypes import INT64
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, extent_of, loop_variable, product, step
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._kernel.ir import Value
from inloco._kernel.machine import Machine
from inloco._schedule.emitter import PASS, Emitter, Lanes, Pass, Schedule, Scope
from inloco._schedule.sparse_rows import Rows
from inloco._schedule.stage import Stage, Term

# The vectors of a row that are summed at once, for each form of the inner loop.
_TILE_VECTORS = (8, 4, 2, 1)
_BLOCK_BYTES = 8 << 10
# Entries ahead: enough to cover the last cache's latency, and a mispredicted end of a row.
_PREFETCH_ENTRIES = 8
# A dense matrix of up to this size stays in a small L2 cache, where prefetching only costs instructions.
_NEAR_BYTES = 384 << 10
_STREAM_BYTES = 1024
# More lanes would mostly idle in rows of the usual lengths.
_DOT_LANES = 8

# Gives the sums over some entries of a row, each with its offset in elements from the tile's first column.
_Summing = Callable[[Scope, Value, Value], list[tuple[Value, Value]]]


class _Product:
    def __init__(self, stage: Stage, whole: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder, self.stage, self.whole, self.dtype = self.emitter.builder, stage, whole, whole.dtype
        start, stop, self.index, self.value, self.dense, self.partial = whole.operands
        self.entry, self.lookup, self.slot = whole.bound
        self.pieces, column = whole.integers
        self.has_width = isinstance(column, Symbol)
        self.column = column if isinstance(column, Symbol) else loop_variable("column", 1)
        own = [each for each in stage.variables if each in start.free]
        self.copies = [each for each in stage.variables if each not in own and each != self.column]
        self.rows = Rows(self.emitter, start, stop, own, extent_of(self.entry))
        self.lanes = machine.vector_bytes // self.dtype.itemsize
        self.tile = self.lanes * _TILE_VECTORS[0] if self.has_width else 1
        self.row_bytes = self.tile * self.dtype.itemsize
        self.block_rows = min(_BLOCK_BYTES // self.row_bytes, 256)
        self.sums = self.builder.scratch(self.block_rows * self.row_bytes)

    def schedule(self) -> Schedule:
        emitter, builder, rows = self.emitter, self.builder, self.rows
        copies = list(map(extent_of, self.copies))
        # A vector's entries each cost a load from anywhere.
        work = product(copies) * rows.load * (2 * extent_of(self.column) + 24)
        with (
            builder.when(emitter.parameter(PASS).equals(0)),
            emitter.work_units([*copies, rows.units]) as (position, begin, end),
        ):
            self._blocks(Scope().having_all(self.copies, position), begin, end)
        if self.pieces == 0:
            return emitter.finish(product(copies) * rows.units, work)
        with (
            builder.otherwise(),
            emitter.work_units([*copies, self.pieces]) as (position, begin, end),
            builder.loop(begin, end) as piece,
        ):
            self._piece(Scope().having_all(self.copies, position), piece)
        first = Pass(product(copies) * self.pieces, work * step(self.pieces - 1))
        return emitter.finish(product(copies) * rows.units, work, first)

    def _each_tile(self, emit: Callable[[Value, Value], None]) -> None:
        width = self.emitter.parameter(extent_of(self.column))
        with self.builder.loop(0, width, self.tile) as first:
            emit(first, self.builder.lesser(width - first, self.tile))

    def _piece(self, scope: Scope, piece: Value) -> None:
        """Sums what the piece has of the long rows that hold its first and its last entry."""
        emitter, builder = self.emitter, self.builder
        low = piece * PIECE_ENTRIES
        high = builder.lesser(low + PIECE_ENTRIES, emitter.parameter(self.rows.entries))
        with builder.loop(0, 2) as side:
            row = self.rows.at(scope, self.rows.holding(scope, builder.select(side > 0, high - 1, low)))
            start, stop = self.rows.span(row)
            row = row.having(self.slot, piece * 2 + side)

            def tile(first: Value, width: Value) -> None:
                def store(summing: _Summing) -> None:
                    for offset, total in summing(
                        row, builder.greater(start, low), builder.lesser(stop, high)
                    ):
                        builder.store(self.sums, offset * self.dtype.itemsize, total)

                self._by_width(first, width, store)
                with builder.loop(0, width) as offset:
                    total = builder.load(self.sums, offset * self.dtype.itemsize, self.dtype)
                    inner = row.having(self.column, first + offset)
                    emitter.write(emitter.buffer(self.partial.detail), self.partial.integers[0], total, inner)

            with builder.when((stop - start >= PIECE_ENTRIES) & (start > low).equals(side > 0)):
                self._each_tile(tile)

    def _blocks(self, scope: Scope, begin: Value, end: Value) -> None:
        builder, rows = self.builder, self.rows
        with (
            rows.by_member(scope, *rows.share(scope, begin, end)) as (member, low, high),
            builder.loop(low, high, self.block_rows) as first_row,
        ):
            last_row = builder.lesser(first_row + self.block_rows, high)
            self._each_tile(lambda first, width: self._block(member, first_row, last_row, first, width))

    def _block(self, scope: Scope, first_row: Value, last_row: Value, first: Value, width: Value) -> None:
        emitter, builder, rows, size = self.emitter, self.builder, self.rows, self.dtype.itemsize

        def sum_rows(summing: _Summing) -> None:
            with builder.loop(first_row, last_row) as number:
                row = scope.having(rows.row, number)
                start, stop = rows.span(row)
                if self.pieces != 0:
                    stop = builder.select(stop - start >= PIECE_ENTRIES, start, stop)
                for offset, total in summing(row, start, stop):
                    builder.store(self.sums, (number - first_row) * self.row_bytes + offset * size, total)

        self._by_width(first, width, sum_rows)
        if self.pieces != 0:
            with (
                builder.when(emitter.parameter(self.pieces) > 0, rare=True),
                builder.loop(first_row, last_row) as number,
            ):
                place = (number - first_row) * self.row_bytes
                self._join_pieces(scope.having(rows.row, number), place, first, width)
        corner = (
            loop_variable("first row", extent_of(rows.row)),
            loop_variable("first", extent_of(self.column)),
        )
        offset = (rows.row - corner[0]) * self.row_bytes + (self.column - corner[1]) * size
        stores = emitter.reading(self.stage.stores, self.whole, self.sums, offset)
        scope = scope.having_all(corner, (first_row, first))
        if not self.has_width:
            scope = scope.having(self.column, first)
            emitter.vector_loop(
                scope, rows.row, stores, emitter.store, span=(first_row, last_row), is_ragged=True
            )
            return
        with builder.loop(first_row, last_row) as number:
            row = scope.having(rows.row, number)
            emitter.vector_loop(
                row, self.column, stores, emitter.store, span=(first, first + width), is_ragged=True
            )

    def _join_pieces(self, row: Scope, place: Value, first: Value, width: Value) -> None:
        builder = self.builder
        start, stop = self.rows.span(row)
        with (
            builder.when(stop - start >= PIECE_ENTRIES),
            builder.loop(start / PIECE_ENTRIES, (stop - 1) / PIECE_ENTRIES + 1) as piece,
            builder.loop(0, width) as offset,
        ):
            slot = piece * 2 + (start > piece * PIECE_ENTRIES).convert(INT64)
            part = self.emitter.value(
                self.partial, row.having(self.slot, slot).having(self.column, first + offset)
            )
            at = place + offset * self.dtype.itemsize
            builder.store(self.sums, at, builder.load(self.sums, at, self.dtype) + part)

    def _by_width(self, first: Value, width: Value, emit: Callable[[_Summing], None]) -> None:
        """Emits the narrowest loop that covers `width` columns."""
        if not self.has_width:
            emit(self._dot)
            return
        whole = extent_of(self.column)
        for vectors in _TILE_VECTORS:
            least, most = vectors // 2 * self.lanes, vectors * self.lanes
            if isinstance(whole, int) and not any(
                least < each <= most for each in (min(whole, self.tile), whole % self.tile)
            ):
                continue
            with self.builder.when((width > least) & (width <= most)):
                emit(self._tile(first, width, vectors))

    def _at_entry(self, row: Scope, entry: Value) -> Scope:
        scope = row.having(self.entry, entry)
        return scope.having(self.lookup, self.emitter.value(self.index, scope).convert(INT64))

    def _prefetch_entries(self, row: Scope, start: Value) -> None:
        """Ends of rows are mispredicted, which keeps the processor from running ahead by itself."""
        for each in (self.index, self.value):
            if each.kind == "load":
                offset = self.emitter.integer(each.integers[0], row.having(self.entry, start))
                entries = self.builder.moved(self.emitter.buffer(each.detail), offset)
                for ahead in (_STREAM_BYTES, _STREAM_BYTES + LINE_BYTES):
                    self.builder.prefetch(entries, self.builder.constant(ahead))

    def _tile(self, first: Value, width: Value, vectors: int) -> _Summing:
        emitter, builder, lanes = self.emitter, self.builder, self.lanes
        half = max(vectors // 2, 1)
        # The upper half of the vectors ends at the last column, so some columns may be summed twice.
        starts = [builder.constant(0), width - half * lanes][:vectors]
        halves = [Lanes(self.column, first + each, lanes, None if vectors > 1 else width) for each in starts]
        dense_bytes = extent_of(self.lookup) * extent_of(self.column) * self.dtype.itemsize

        def summing(row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
            offsets = [each + number * lanes for each in starts for number in range(half)]
            totals = [builder.variable(builder.constant(0, self.dtype, lanes)) for _ in offsets]

            def add(entry: Value) -> None:
                scope = self._at_entry(row, entry)
                factor = builder.coerce(emitter.value(self.value, scope), self.dtype, lanes)
                dense = [emitter.vectors(self.dense, scope.spreading(each), half) for each in halves]
                for total, vector in zip(totals, chain(*dense), strict=True):
                    total.set(builder.fma(factor, vector, total.get()))

            with builder.when((emitter.parameter(dense_bytes) > _NEAR_BYTES) & (self.dense.kind == "load")):
                self._prefetch_entries(row, start)
                with builder.loop(start, stop) as entry:
                    self._prefetch_dense(row.having(self.column, first), entry, vectors)
                    add(entry)
            with builder.otherwise(), builder.loop(start, stop) as entry:
                add(entry)
            return [(offset, total.get()) for offset, total in zip(offsets, totals, strict=True)]

        return summing

    def _prefetch_dense(self, row: Scope, entry: Value, vectors: int) -> None:
        if self.dense.kind != "load":
            return
        emitter, builder = self.emitter, self.builder
        later = builder.lesser(entry + _PREFETCH_ENTRIES, emitter.parameter(self.rows.entries - 1))
        offset = emitter.integer(self.dense.integers[0], self._at_entry(row, later))
        line = builder.moved(emitter.buffer(self.dense.detail), offset)
        for ahead in range(0, vectors * emitter.machine.vector_bytes, LINE_BYTES):
            builder.prefetch(line, builder.constant(ahead))

    def _dot(self, row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
        """Whole vectors, filled by single loads, which are faster than a gather on most processors."""
        emitter, builder, count = self.emitter, self.builder, min(self.lanes, _DOT_LANES)
        last = emitter.parameter(self.rows.entries - 1)
        total, picked = (builder.variable(builder.constant(0, self.dtype, count)) for _ in range(2))

        def pick(entries: Iterable[Value]) -> None:
            for lane, entry in enumerate(entries):
                picked.set(
                    builder.insert(picked.get(), lane, emitter.value(self.dense, self._at_entry(row, entry)))
                )

        self._prefetch_entries(row, start)
        with builder.loop(start, stop, count) as first:
            # Idle lanes read what the next row needs, unless there is none.
            with builder.when(first + (count - 1) > last, rare=True):
                pick(builder.lesser(first + lane, last) for lane in range(count))
            with builder.otherwise():
                pick(first + lane for lane in range(count))
            active = builder.lesser(stop - first, count)
            factors = emitter.padded(self.value, row.spreading(Lanes(self.entry, first, count, active)), 0)
            dense = builder.select(builder.first_lanes(active, count, self.dtype), picked.get(), 0)
            total.set(builder.fma(factors, dense, total.get()))
        return [(builder.constant(0), builder.fold(total.get(), operator.add))]


def schedule_sparse_product(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    return _Product(stage, whole, machine).schedule()
