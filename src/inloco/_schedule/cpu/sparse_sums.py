"""The inner loops of a sparse matmul: the sums over a row's entries, for some columns or for a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import chain

import numpy as np

from inloco._base.dtypes import INT64, signed_like
from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, extent_of
from inloco._graph.sparse import PIECE_ENTRIES
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term

# How far ahead the indices and values are fetched. Mispredicted ends of rows keep a core from doing it.
_STREAM_BYTES = 1024
# A dense matrix above this size leaves a small L2 cache, and its rows are fetched some entries ahead.
_NEAR_BYTES, _TILE_AHEAD = 384 << 10, 8
# The products that are made at once, across rows, and stay in L1.
_RUN_ENTRIES = 1024
# A row of up to this many entries is summed without a branch.
_SHORT_ROW = 32

# Gives the sums over the entries `start` to `stop` of a row, each with its column within the tile.
Summing = Callable[[Scope, Value, Value], list[tuple[Value, Value]]]


class Sums:
    def __init__(self, emitter: Emitter, opaque: Term, column: Symbol) -> None:
        self.emitter, self.builder, self.dtype, self.column = emitter, emitter.builder, opaque.dtype, column
        self.index, self.value, self.dense = opaque.operands[2:5]
        self.entry, self.lookup = opaque.bound[:2]
        self.lanes = emitter.machine.vector_bytes // self.dtype.itemsize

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

        def summing(row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
            totals = [builder.variable(builder.constant(0, self.dtype, lanes)) for _ in offsets]

            def add(entry: Value) -> None:
                scope = self._at_entry(row, entry)
                factor = builder.coerce(emitter.value(self.value, scope), self.dtype, lanes)
                dense = [emitter.vectors(self.dense, scope.spreading(each), half) for each in halves]
                for total, vector in zip(totals, chain(*dense), strict=True):
                    total.set(builder.fma(factor, vector, total.get()))

            with builder.when(self._exceeds(_NEAR_BYTES)):
                self._prefetch_entries(row, start, 2)
                with builder.loop(start, stop) as entry:
                    later = self._at_entry(row, builder.lesser(entry + _TILE_AHEAD, last))
                    lines = -(-vectors * emitter.machine.vector_bytes // LINE_BYTES)
                    emitter.prefetch_lines(self.dense, later.having(self.column, first), lines)
                    add(entry)
            with builder.otherwise(), builder.loop(start, stop) as entry:
                add(entry)
            return [(offset, total.get()) for offset, total in zip(offsets, totals, strict=True)]

        return summing

    def of_vector(self, limit: Value) -> Summing:
        """For rows in rising order, which end by entry `limit` and are no longer than a piece.

        The products are made first, in long runs that no row's end interrupts.
        """
        builder, dtype, lanes, size = self.builder, self.dtype, self.lanes, self.dtype.itemsize
        products = builder.scratch((PIECE_ENTRIES + _SHORT_ROW) * size)
        bits = signed_like(dtype)
        masks = builder.table(np.repeat(np.array([-1, 0], bits), _SHORT_ROW))
        made_from, made_to = (builder.variable(builder.constant(0)) for _ in range(2))

        def summing(row: Scope, start: Value, stop: Value) -> list[tuple[Value, Value]]:
            with builder.when(stop > made_to.get(), rare=True):
                made_from.set(start)
                made_to.set(builder.greater(builder.lesser(start + _RUN_ENTRIES, limit), stop))
                self._multiply(row, start, made_to.get(), products)
            total = builder.variable(builder.constant(0, dtype, lanes))
            with builder.loop(start, stop, _SHORT_ROW) as first:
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

    def _multiply(self, row: Scope, start: Value, stop: Value, products: Buffer) -> None:
        """Single loads fill the vectors, since they beat a gather instruction on most processors."""
        emitter, builder, lanes, size = self.emitter, self.builder, self.lanes, self.dtype.itemsize
        middle = start + ((stop - start) & -lanes)
        with builder.loop(start, middle, lanes) as first:
            self._prefetch_entries(row, first, 1)
            picked = builder.constant(0, self.dtype, lanes)
            for lane in range(lanes):
                picked = builder.insert(
                    picked, lane, emitter.value(self.dense, self._at_entry(row, first + lane))
                )
            factors = emitter.value(self.value, row.spreading(Lanes(self.entry, first, lanes)))
            builder.store(products, (first - start) * size, picked * factors)
        with builder.loop(middle, stop) as entry:
            scope = self._at_entry(row, entry)
            product = emitter.value(self.dense, scope) * emitter.value(self.value, scope)
            builder.store(products, (entry - start) * size, product)
