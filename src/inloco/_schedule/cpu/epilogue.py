"""What a product's kernel does with a block of sums."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from inloco._base.symbolic import extent_of, loop_variable, slope
from inloco._graph.origin import NAN
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.cpu.microkernel import STREAM_BYTES, Entries
from inloco._schedule.cpu.packing import by_columns
from inloco._schedule.emitter import Emitter
from inloco._schedule.loop_splitting import segments
from inloco._schedule.panels import Tile
from inloco._schedule.reporting import is_suspect
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term, plain, walk
from inloco._schedule.support import has_support, within_support
from inloco._schedule.windows import Loops


class Epilogue:
    def __init__(
        self, emitter: Emitter, stores: Sequence[Term], opaque: Term, loops: Loops, tile: Tile
    ) -> None:
        self.emitter, self.builder, self.loops, self.tile = emitter, emitter.builder, loops, tile
        self.stores, self.opaque, self.dtype = stores, opaque, opaque.dtype
        self.row_bytes = tile.columns * self.dtype.itemsize

    def streams(self, scope: Scope, sums: Buffer, is_due: Value) -> Entries:
        """The rows that it loads or stores, from the scope's row and column on; none unless it `is_due`."""
        emitter, builder, loops = self.emitter, self.builder, self.loops
        accesses = [
            (each, rate)
            for each in walk(plain(self.stores), lambda each: each.kind != "opaque")
            if each.kind in ("load", "store")
            and {loops.row, loops.column} <= each.free <= scope.known
            and cost.spacing(each, loops.column) == 1
            and (rate := slope(each.integers[0], loops.row)) is not None
        ]
        entries = builder.scratch(STREAM_BYTES * max(len(accesses), 1))
        for number, (each, rate) in enumerate(accesses):
            first = builder.address(emitter.buffer(each.detail)) + emitter.integer(each.integers[0], scope)
            builder.store(entries, number * STREAM_BYTES, first - builder.address(sums))
            builder.store(entries, number * STREAM_BYTES + 8, emitter.argument(rate, scope))
        return Entries(entries, builder.select(is_due, builder.constant(STREAM_BYTES * len(accesses)), 0))

    def emit(
        self, scope: Scope, sums: Buffer, first_column: Value, width: Value, first_row: Value, last_row: Value
    ) -> None:
        """A loop over the rows, so that a long epilogue is compiled once and has the registers."""
        emitter, builder = self.emitter, self.builder
        if has_support(self.opaque):
            self._keep_to_support(scope, sums, first_column, width, first_row, last_row)
        if len(segments(self.stores, self.loops.column, scope.known)) > 1:
            self._in_segments(scope, sums, (first_column, first_column + width), (first_row, last_row))
            return

        def finish(lanes: Lanes, place: Value) -> None:
            outer = scope.spreading(lanes)
            emitter.hoist(self.stores, outer, self.opaque)
            with builder.loop(first_row, last_row) as row:
                inner = outer.having(self.loops.row, row)
                offset = (row - first_row) * self.row_bytes + place * self.dtype.itemsize
                inner.values[self.opaque] = builder.load(sums, offset, self.dtype, lanes.count)
                emitter.store(inner, self.stores)

        by_columns(self.tile, self.loops.column, first_column, width, finish)

    def _keep_to_support(
        self, scope: Scope, sums: Buffer, first_column: Value, width: Value, first_row: Value, last_row: Value
    ) -> None:
        """One quick look at the block's sums tells whether any is NaN."""
        builder, loops, dtype, lanes = self.builder, self.loops, self.dtype, self.tile.lanes
        probe = builder.variable(builder.constant(0, dtype, lanes))
        with builder.loop(0, (last_row - first_row) * self.row_bytes, self.row_bytes) as line:
            places = range(0, self.row_bytes, lanes * dtype.itemsize)
            vectors = (builder.load(sums, line + place, dtype, lanes) for place in places)
            probe.set(probe.get() + reduce(Value.__add__, vectors))
        with (
            builder.when(is_suspect(probe.get(), NAN), rare=True),
            builder.loop(0, width, lanes) as place,
            builder.loop(first_row, last_row) as row,
        ):
            columns = Lanes(loops.column, first_column + place, lanes, builder.lesser(width - place, lanes))
            inner = scope.having(loops.row, row).spreading(columns)
            offset = (row - first_row) * self.row_bytes + place * dtype.itemsize
            old = builder.load(sums, offset, dtype, lanes)
            builder.store(sums, offset, within_support(self.emitter, self.opaque, inner, old))

    def _in_segments(
        self, scope: Scope, sums: Buffer, columns: tuple[Value, Value], rows: tuple[Value, Value]
    ) -> None:
        """For one that reads a pad or a concatenation along the columns, such as a widened residual."""
        emitter, loops = self.emitter, self.loops
        top, left = loop_variable("top", extent_of(loops.row)), loop_variable("left", extent_of(loops.column))
        offset = (loops.row - top) * self.row_bytes + (loops.column - left) * self.dtype.itemsize
        stores = emitter.reading(self.stores, self.opaque, sums, offset)

        def finish(outer: Scope, roots: Sequence[Term]) -> None:
            emitter.hoist(roots, outer)
            with self.builder.loop(*rows) as row:
                emitter.store(outer.having(loops.row, row), roots)

        scope, widths = scope.having_all([top, left], [rows[0], columns[0]]), (self.tile.lanes,) * 2
        emitter.vector_loop(scope, loops.column, stores, finish, widths, columns, is_ragged=True)
