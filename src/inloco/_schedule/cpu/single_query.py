"""Attention for one query, as in each step of decoding, where lanes across the queries would lie idle.

Lanes run across the keys for the softmax, and across the columns for the values. Each block of keys updates
a running maximum, sum and result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from inloco._base.symbolic import Symbol, extent_of
from inloco._graph.attention import HEAD_LIMIT
from inloco._kernel import arithmetic, conversion
from inloco._kernel.elementary.floats import inverse_bound
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term

_BLOCK_KEYS = 2048
# The values that are summed in a row. They stay in the first cache for each pass over the columns.
_RUN_KEYS = 64
_ROWS = 8
# Independent sums, which hide the latency of a multiply-add.
_VECTORS = 4


class SingleQuery:
    """`product` is the term that gives the scores, unless they are stored."""

    def __init__(
        self, emitter: Emitter, stage: Stage, opaque: Term, product: Term | None, column: Symbol
    ) -> None:
        self.emitter, self.builder, self.stage, self.opaque = emitter, emitter.builder, stage, opaque
        (self.scores, self.values, self.probe), (self.key,) = opaque.operands, opaque.bound
        self.product, self.column, self.dtype, self.size = (
            product,
            column,
            opaque.dtype,
            opaque.dtype.itemsize,
        )
        self.lanes = emitter.machine.vector_bytes // self.size
        self.query, self.sums = (
            self.builder.scratch((HEAD_LIMIT + self.lanes) * self.size) for _ in range(2)
        )
        self.weights = self.builder.scratch(_BLOCK_KEYS * self.size)

    def emit(self, scope: Scope) -> None:
        """`scope` knows the query."""
        emitter, builder = self.emitter, self.builder
        if self.product:
            left, (depth,) = self.product.operands[0], self.product.bound
            emitter.whole_then_partial(
                depth,
                self.lanes,
                lambda steps: self._put(self.query, steps.first, self._read(left, scope.spreading(steps))),
            )
        with builder.loop(0, emitter.parameter(extent_of(self.column)), self.lanes) as first:
            self._put(self.sums, first, self._filled(0))
        emitter.hoist([self.scores], scope, self.product)
        peak, total = (builder.variable(self._filled(each, 1)) for each in (-math.inf, 0))
        keys = emitter.parameter(extent_of(self.key))
        # With a total below 1, the weights cannot make a sum of values overflow before it is divided.
        scale = inverse_bound(keys.convert(self.dtype))
        with builder.loop(0, keys, _BLOCK_KEYS) as first:
            count, earlier = builder.lesser(keys - first, _BLOCK_KEYS), peak.get()
            peak.set(builder.greater(self._score(scope, first, count), earlier))
            # While every score is -Inf, the weights must come out as 0, and not as NaN.
            shift = builder.select(peak.get().equals(-math.inf), 0, peak.get())
            decay, added = self._exp(earlier - shift), builder.variable(self._filled(0))
            with builder.loop(0, count, self.lanes) as done:
                weights = builder.fma(self._exp(self._get(self.weights, done, self.lanes) - shift), scale, 0)
                self._put(self.weights, done, weights)
                added.set(added.get() + weights)
            total.set(builder.fma(total.get(), decay, builder.fold(added.get(), Value.__add__)))
            is_transposed = cost.spacing(self.values, self.key) == 1
            (self._add_columns if is_transposed else self._add_values)(scope, first, count, decay)
        self._finish(scope, peak.get(), total.get())

    def _filled(self, number: float, lanes: int = 0) -> Value:
        return self.builder.constant(number, self.dtype, lanes or self.lanes)

    def _get(self, buffer: Buffer, first: Value, lanes: int = 1) -> Value:
        return self.builder.load(buffer, first * self.size, self.dtype, lanes)

    def _put(self, buffer: Buffer, first: Value, value: Value) -> None:
        self.builder.store(buffer, first * self.size, value)

    def _read(self, term: Term, scope: Scope) -> Value:
        return conversion.cast(self.emitter.padded(term, scope, 0), term.dtype, self.dtype)

    def _exp(self, value: Value) -> Value:
        return arithmetic.compute("exp", [value], self.dtype, self.dtype)

    @contextmanager
    def _keys(self, first: Value, count: Value) -> Iterator[tuple[Value, Lanes]]:
        """A loop over a block's vectors of keys, each with its place in `weights`."""
        with self.builder.loop(0, count, self.lanes) as done:
            yield (
                done,
                Lanes(self.key, first + done, self.lanes, self.builder.lesser(count - done, self.lanes)),
            )

    def _dots(
        self, term: Term, scope: Scope, rows: Lanes, factors: Buffer, span: tuple[Symbol, Value | int, Value]
    ) -> Value:
        """A dot product in each lane, of `factors` with a row of `term` whose elements lie together."""
        builder, (along, first, count) = self.builder, span
        totals = [builder.variable(self._filled(0)) for _ in range(self.lanes)]
        last = self.lanes - 1 if rows.active is None else rows.active - 1
        places = [builder.lesser(rows.first + lane, rows.first + last) for lane in range(self.lanes)]

        def add(done: Value, active: Value | None) -> None:
            factor, steps = (
                self._get(factors, done, self.lanes),
                Lanes(along, first + done, self.lanes, active),
            )
            for place, total in zip(places, totals, strict=True):
                row = self._read(term, scope.having(rows.variable, place).spreading(steps))
                total.set(builder.fma(factor, row, total.get()))

        whole = count & -self.lanes
        with builder.loop(0, whole, self.lanes) as done:
            add(done, None)
        if extent_of(along) % self.lanes != 0:
            with builder.when(whole < count):
                add(whole, count - whole)
        return builder.lane_sums([each.get() for each in totals])

    def _multiply_keys(self, product: Term, scope: Scope, first: Value, count: Value) -> None:
        """For keys that each lie together."""
        (depth,) = product.bound
        span = depth, 0, self.emitter.parameter(extent_of(depth))
        with self._keys(first, count) as (done, keys):
            self._put(self.weights, done, self._dots(product.operands[1], scope, keys, self.query, span))

    def _multiply_rows(self, product: Term, scope: Scope, first: Value, count: Value) -> None:
        """For keys that are stored transposed, which are read a few rows at a time."""
        builder, right, (depth,) = self.builder, product.operands[1], product.bound

        def add(start: Value, height: int) -> None:
            rows = [
                (self._get(self.query, start + row), scope.having(depth, start + row))
                for row in range(height)
            ]
            with self._keys(first, count) as (done, keys):
                total = self._get(self.weights, done, self.lanes)
                for factor, row in rows:
                    total = builder.fma(factor, self._read(right, row.spreading(keys)), total)
                self._put(self.weights, done, total)

        with self._keys(first, count) as (done, _):
            self._put(self.weights, done, self._filled(0))
        extent = self.emitter.parameter(extent_of(depth))
        with builder.loop(0, extent & -_ROWS, _ROWS) as start:
            add(start, _ROWS)
        if extent_of(depth) % _ROWS != 0:
            with builder.loop(extent & -_ROWS, extent) as start:
                add(start, 1)

    def _score(self, scope: Scope, first: Value, count: Value) -> Value:
        """Leaves the scores of a block in `weights`, and gives their maximum."""
        builder, product = self.builder, self.product
        if product:
            is_transposed = cost.spacing(product.operands[1], self.key) == 1
            (self._multiply_rows if is_transposed else self._multiply_keys)(product, scope, first, count)
        peaks = builder.variable(self._filled(-math.inf))
        with self._keys(first, count) as (done, keys):
            inner = scope.spreading(keys)
            if product:
                inner.values[product] = self._get(self.weights, done, self.lanes)
            scores = self.emitter.padded(self.scores, inner, -math.inf)
            self._put(self.weights, done, scores)
            peaks.set(builder.greater(scores, peaks.get()))
        return builder.fold(peaks.get(), builder.greater)

    def _add_values(self, scope: Scope, first: Value, count: Value, decay: Value) -> None:
        builder, columns, wide = self.builder, extent_of(self.column), _VECTORS * self.lanes
        extent = self.emitter.parameter(columns)

        def add(run: Value, lanes: Lanes) -> None:
            total = builder.variable(self._filled(0, lanes.count))
            with builder.loop(run, builder.lesser(run + _RUN_KEYS, count)) as key:
                row = self._read(self.values, scope.having(self.key, first + key).spreading(lanes))
                total.set(builder.fma(self._get(self.weights, key), row, total.get()))
            earlier, kept = (
                self._get(self.sums, lanes.first, lanes.count),
                builder.select(run.equals(0), decay, 1),
            )
            self._put(self.sums, lanes.first, builder.fma(earlier, kept, total.get()))

        with builder.loop(0, count, _RUN_KEYS) as run:
            if not isinstance(columns, int) or columns >= wide:
                with builder.loop(0, extent & -wide, wide) as start:
                    add(run, Lanes(self.column, start, wide))
            if columns % wide != 0:
                with builder.loop(extent & -wide, extent, self.lanes) as start:
                    add(run, self._columns(start))

    def _add_columns(self, scope: Scope, first: Value, count: Value, decay: Value) -> None:
        """For values that are stored transposed."""
        with self.builder.loop(0, self.emitter.parameter(extent_of(self.column)), self.lanes) as start:
            added = self._dots(
                self.values, scope, self._columns(start), self.weights, (self.key, first, count)
            )
            self._put(
                self.sums, start, self.builder.fma(self._get(self.sums, start, self.lanes), decay, added)
            )

    def _columns(self, first: Value) -> Lanes:
        columns = extent_of(self.column)
        rest = self.builder.lesser(self.emitter.parameter(columns) - first, self.lanes)
        return Lanes(self.column, first, self.lanes, None if columns % self.lanes == 0 else rest)

    def _finish(self, scope: Scope, peak: Value, total: Value) -> None:
        emitter, builder = self.emitter, self.builder
        if self.probe.plain is not self.probe:
            probing, is_spoilt = scope.nested(), total.equals(0) | peak.equals(math.inf)
            probing.values[self.probe.plain] = builder.select(is_spoilt, math.nan, self._filled(0, 1))
            emitter.value(self.probe, probing)
        totals = builder.coerce(total, self.dtype, self.lanes)
        with builder.loop(0, emitter.parameter(extent_of(self.column)), self.lanes) as first:
            inner, result = (
                scope.spreading(self._columns(first)),
                self._get(self.sums, first, self.lanes) / totals,
            )
            inner.values[self.opaque] = (
                builder.select(totals > 0, result, 0) if self.opaque.detail.settings else result
            )
            emitter.store(inner, self.stage.stores)
