"""The CPU schedule for a sparse matrix times a dense one, and its epilogue.

The sums of a block of rows wait on the stack for the epilogue, which is thus compiled once. If some row is
long, a first pass sums the pieces of such rows, so that threads share them too.
"""

from __future__ import annotations

from collections.abc import Callable

from inloco._base.dtypes import INT64
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, extent_of, loop_variable, product, step
from inloco._base.target import Machine
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._kernel.ir import Operand, Value
from inloco._schedule import cost
from inloco._schedule.addresses import PASS, Pass, Schedule
from inloco._schedule.cpu.sparse_sums import Summing, Sums
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.sparse_rows import Rows
from inloco._schedule.stage import Stage, Term, variable_or_unit

# The vectors of a row that are summed at once, for each form of the inner loop.
_TILE_VECTORS = (8, 4, 2, 1)
_BLOCK_BYTES = 16 << 10


class _Product:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder, self.stage, self.opaque, self.dtype = self.emitter.builder, stage, opaque, opaque.dtype
        start, stop, *_, self.table, self.partial = opaque.operands
        entry, _, self.field, self.slot = opaque.bound
        self.pieces, column = opaque.integers
        self.has_width = isinstance(column, Symbol)
        self.column = variable_or_unit(column, "column")
        own = [each for each in stage.variables if each in start.free]
        self.copies = [each for each in stage.variables if each not in own and each != self.column]
        self.rows = Rows(self.emitter, start, stop, own, extent_of(entry))
        self.inner = Sums(self.emitter, opaque, self.column, self.rows.row)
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
            builder.loop(begin, end) as turn,
        ):
            self._piece(Scope().having_all(self.copies, position), turn)
        first = Pass(product(copies) * self.pieces, work * step(self.pieces - 1))
        return emitter.finish(product(copies) * rows.units, work, first)

    def _each_tile(self, emit: Callable[[Value, Value], None]) -> None:
        width = self.emitter.parameter(extent_of(self.column))
        with self.builder.loop(0, width, self.tile) as first:
            emit(first, self.builder.lesser(width - first, self.tile))

    def _piece(self, scope: Scope, turn: Value) -> None:
        """Sums what one piece has of the long rows that hold its first and its last entry."""
        emitter, builder = self.emitter, self.builder

        def listed(field: Operand) -> Value:
            return emitter.value(self.table, scope.having(self.field, turn * 3 + field)).convert(INT64)

        piece = listed(0)
        low = piece * PIECE_ENTRIES
        high = builder.lesser(low + PIECE_ENTRIES, emitter.parameter(self.rows.entries))
        with builder.loop(0, 2) as side:
            row = self.rows.at(scope, listed(1 + side))
            start, stop = self.rows.span(row)
            row = row.having(self.slot, piece * 2 + side)

            def tile(first: Value, width: Value) -> None:
                def store(summing: Summing, _: int) -> None:
                    for offset, total in summing(
                        row, builder.greater(start, low), builder.lesser(stop, high)
                    ):
                        builder.store(self.sums, offset * self.dtype.itemsize, total)

                self._by_width(first, width, builder.lesser(stop, high), store)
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

        def sum_rows(summing: Summing, vectors: int) -> None:
            with builder.loop(first_row, last_row) as number:
                row = scope.having(rows.row, number)
                start, stop = rows.span(row)
                if self.pieces != 0:
                    stop = builder.select(stop - start >= PIECE_ENTRIES, start, stop)
                if self.has_width:
                    self._prefetch_epilogue(row.having(self.column, first), vectors)
                for offset, total in summing(row, start, stop):
                    builder.store(self.sums, (number - first_row) * self.row_bytes + offset * size, total)

        low, _ = rows.span(scope.having(rows.row, first_row))
        _, high = rows.span(scope.having(rows.row, last_row - 1))
        self._by_width(first, width, high, sum_rows)
        if self.pieces != 0:
            with (
                builder.when(high - low >= PIECE_ENTRIES, rare=True),
                builder.loop(first_row, last_row) as number,
            ):
                place = (number - first_row) * self.row_bytes
                self._join_pieces(scope.having(rows.row, number), place, first, width)
        corner = (
            loop_variable("first row", extent_of(rows.row)),
            loop_variable("first", extent_of(self.column)),
        )
        offset = (rows.row - corner[0]) * self.row_bytes + (self.column - corner[1]) * size
        stores = emitter.reading(self.stage.stores, self.opaque, self.sums, offset)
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
                row,
                self.column,
                stores,
                emitter.store,
                (self.lanes,) * 2,
                span=(first, first + width),
                is_ragged=True,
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

    def _by_width(
        self, first: Value, width: Value, limit: Value, emit: Callable[[Summing, int], None]
    ) -> None:
        """Emits the narrowest loop that covers `width` columns, for entries before `limit`."""
        if not self.has_width:
            emit(self.inner.of_vector(limit), 1)
            return
        whole = extent_of(self.column)
        for vectors in _TILE_VECTORS:
            least, most = vectors // 2 * self.lanes, vectors * self.lanes
            if isinstance(whole, int) and not any(
                least < each <= most for each in (min(whole, self.tile), whole % self.tile)
            ):
                continue
            with self.builder.when((width > least) & (width <= most)):
                emit(self.inner.of_columns(first, width, vectors), vectors)

    def _prefetch_epilogue(self, row: Scope, vectors: int) -> None:
        """Its lines would otherwise all be missed at once, with no arithmetic to hide the wait."""
        for each in cost.varying(self.stage.stores, self.rows.row):
            if (
                each.kind in ("load", "store")
                and each.free <= row.known
                and cost.spacing(each, self.column) == 1
            ):
                lines = -(-vectors * self.lanes * each.dtype.itemsize // LINE_BYTES)
                self.emitter.prefetch_lines(each, row, lines)


def schedule_sparse_matmul(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Product(stage, opaque, machine).schedule()
