"""The inner loops of a sparse matmul: the sums over a row's entries, for some columns or for a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import chain

import numpy as np

from inloco._base.dtypes import INT64, signed_like
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, extent_of
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term, substituted

# How far ahead the indices and values are fetched. Mispredicted ends of rows keep a core from doing it.
_STREAM_BYTES = 2048
# A dense matrix above this size leaves a small L2 cache, and its rows are fetched some entries ahead.
_NEAR_BYTES, _TILE_AHEAD = 384 << 10, 8
# The products that are made at once, across rows. A longer row is summed as its products are made.
_RUN_ENTRIES = 512
# A row of up to this many entries is summed without a branch.
_SHORT_ROW = 32

# Gives the sums over the entries `start` to `stop` of a row, each with its column within the tile.
Summing = Callable[[Scope, Value, Value], list[tuple[Value, Value]]]


class Sums:
    def __init__(self, emitter: Emitter, opaque: Term, column: Symbol, row: Symbol) -> None:
        self.emitter, self.builder, self.dtype, self.column = emitter, emitter.builder, opaque.dtype, column
        self.index, self.value, self.dense = opaque.operands[2:5]
        self.entry, self.lookup = opaque.bound[:2]
        self.lanes = emitter.machine.vector_bytes // self.dtype.itemsize
        # The next member's dense matrix is read in no order, so each row fetches one of its rows meanwhile.
        batch = self.dense.free - {self.lookup, column}
        later = {each: each + 1 for each in batch} | {self.lookup: row}
        self.next_dense = substituted([self.dense], later)[0] if batch else None

    def _exceeds(self, size: int) -> Value:
        dense_bytes = extent_of(self.lookup) * extent_of(self.column) * self.dtype.itemsize
        return self.emitter.parameter(dense_bytes) > size

    def _at_entry(self, row: Scope, entry: Value) -> Scope:
        scope = row.having(self.entry, entry)
        return scope.having(self.lookup, self.emitter.value(self.index, scope).convert(INT64))

    def _prefetch_entries(self, row: Scope, entry: Value, lines: int) -> None:
        for each in (self.index, self.value):
            self.emitter.prefetch_lines(each, row.having(self.entry, entry), lines, _STREAM_BYTES)

    def of_columns(self, first: Value, width: Value, vectors: int) -> Summing:
        """For `width` columns from `first` on, which need more than half of `vectors`."""
        emitter, builder, lanes, half = self.emitter, self.builder, self.lanes, max(vectors // 2, 1)
        # The upper half of the vectors ends at the last column, so some columns may be summed twice.
        starts = [builder.constant(0), width - half * lanes][:vectors]
        halves = [Lanes(self.column, first + each, lanes, None if vectors > 1 else width) for each in starts]
        offsets = [each + number * lanes for each in starts for number in range(half)]
        last = emitter.parameter(extent_of(self.entry) - 1)
        lines = -(-vectors * emitter.machine.vector_bytes // LINE_BYTES)

        def summing(row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
            totals = [builder.variable(builder.constant(0, self.dtype, lanes)) for _ in offsets]

            def add(entry: Value) -> None:
                scope = self._at_entry(row, entry)
                factor = builder.coerce(emitter.value(self.value, scope), self.dtype, lanes)
                dense = [emitter.vectors(self.dense, scope.spreading(each), half) for each in halves]
                for total, vector in zip(totals, chain(*dense), strict=True):
                    total.set(builder.fma(factor, vector, total.get()))

            self._prefetch_entries(row, start, 2)
            with builder.when(self._exceeds(_NEAR_BYTES)), builder.loop(start, stop) as entry:
                later = self._at_entry(row, builder.lesser(entry + _TILE_AHEAD, last))
                emitter.prefetch_lines(self.dense, later.having(self.column, first), lines)
                add(entry)
            with builder.otherwise():
                if self.next_dense is not None:
                    emitter.prefetch_lines(self.next_dense, row.having(self.column, first), lines, level=2)
                with builder.loop(start, stop) as entry:
                    add(entry)
            return [(offset, total.get()) for offset, total in zip(offsets, totals, strict=True)]

        return summing

    def of_vector(self, limit: Value) -> Summing:
        """For rows in rising order, which end by entry `limit`.

        The products of short rows are made first, in runs that no row's end interrupts.
        """
        builder, dtype, lanes, size = self.builder, self.dtype, self.lanes, self.dtype.itemsize
        products = builder.scratch((_RUN_ENTRIES + _SHORT_ROW) * size)
        bits = signed_like(dtype)
        masks = builder.table(np.repeat(np.array([-1, 0], bits), _SHORT_ROW))
        made_from, made_to = (builder.variable(builder.constant(0)) for _ in range(2))

        def summing(row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
            total, rest = builder.variable(builder.constant(0, dtype, lanes)), builder.variable(start)
            with builder.when(stop > made_to.get(), rare=True):
                with builder.when(stop - start > _RUN_ENTRIES):
                    rest.set(start + ((stop - start) & -lanes))
                    total.set(self._sum_vectors(row, start, rest.get()))
                made_from.set(rest.get())
                # Runs are of no use to the long rows that may follow a long one.
                made_to.set(
                    builder.select(rest.get() > start, stop, builder.lesser(start + _RUN_ENTRIES, limit))
                )
                self._multiply(row, made_from.get(), made_to.get(), products)
            with builder.loop(rest.get(), stop, _SHORT_ROW) as first:
                given = builder.moved(products, (first - made_from.get()) * size)
                mask = builder.moved(masks, builder.greater(first - stop + _SHORT_ROW, 0) * size)
                parts = [
                    (
                        builder.load(given, offset, bits, lanes) & builder.load(mask, offset, bits, lanes)
                    ).bitcast(dtype)
                    for offset in range(0, _SHORT_ROW * size, lanes * size)
                ]
                total.set(sum(parts[::2], total.get()) + sum(parts[3::2], parts[1]))
            return [(builder.constant(0), builder.fold(total.get(), operator.add))]

        return summing

    def _factors(self, row: Scope, first: Value) -> tuple[Value, Value]:
        """Of a vector of entries. Single loads beat a gather instruction on most processors."""
        emitter, builder = self.emitter, self.builder
        self._prefetch_entries(row, first, 1)
        picked = builder.constant(0, self.dtype, self.lanes)
        for lane in range(self.lanes):
            picked = builder.insert(
                picked, lane, emitter.value(self.dense, self._at_entry(row, first + lane))
            )
        return picked, emitter.value(self.value, row.spreading(Lanes(self.entry, first, self.lanes)))

    def _sum_vectors(self, row: Scope, start: Value, stop: Value) -> Value:
        builder = self.builder
        total = builder.variable(builder.constant(0, self.dtype, self.lanes))
        with builder.loop(start, stop, self.lanes) as first:
            total.set(builder.fma(*self._factors(row, first), total.get()))
        return total.get()

    def _multiply(self, row: Scope, start: Value, stop: Value, products: Buffer) -> None:
        emitter, builder, size = self.emitter, self.builder, self.dtype.itemsize
        middle = start + ((stop - start) & -self.lanes)
        with builder.loop(start, middle, self.lanes) as first:
            builder.store(products, (first - start) * size, operator.mul(*self._factors(row, first)))
        with builder.loop(middle, stop) as entry:
            scope = self._at_entry(row, entry)
            product = emitter.value(self.dense, scope) * emitter.value(self.value, scope)
            builder.store(products, (entry - start) * size, product)
