"""The CPU schedule for attention, which never holds more than a small block of scores.

Lanes run across queries. So the softmax needs no sum across lanes, and keys and values are read where they
lie, one element at a time. Each block of keys updates a running maximum, sum and result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext

from inloco._base.memory import LINE_BYTES
from inloco._base.symbolic import Symbol, ceiling_divide, extent_of, product, step
from inloco._base.target import Machine
from inloco._graph.attention import HEAD_LIMIT
from inloco._kernel import conversion
from inloco._kernel.elementary.exponential import magnified_exp
from inloco._kernel.elementary.floats import inverse_bound
from inloco._kernel.ir import Buffer, Value, Variable
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.single_query import SingleQuery
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, typical, variable_or_unit, walk

# About this many keys make a block, in whole tiles.
_BLOCK_KEYS = 128
_PREFETCHED_ELEMENTS = 64
# A query that is taken alone costs about as much as this many lanes of a block.
_SINGLE_LANES = 4


class _Attention:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder, self.stage, self.opaque, self.dtype = self.emitter.builder, stage, opaque, opaque.dtype
        (self.scores, self.values, self.probe), (self.key,) = opaque.operands, opaque.bound
        self.query, self.column = map(variable_or_unit, opaque.integers, ("query", "column"))
        # None if the scores had to be stored after all.
        self.product = next((each for each in walk([self.scores]) if each.kind == "contract"), None)
        self.lanes, self.vectors = machine.vector_bytes // self.dtype.itemsize, 2
        self.width = self.lanes * self.vectors
        self.line_bytes = self.width * self.dtype.itemsize
        self.height = 8 if machine.registers > 16 else 6
        self.block_keys = -(-_BLOCK_KEYS // self.height) * self.height
        # Each has a line for each step of the depth, key or column, with an element for each query.
        self.queries, self.sums = (self.builder.scratch(HEAD_LIMIT * self.line_bytes) for _ in range(2))
        self.weights = self.builder.scratch(self.block_keys * self.line_bytes)

    def schedule(self) -> Schedule:
        emitter, builder = self.emitter, self.builder
        batch = [each for each in self.stage.variables if each not in (self.query, self.column)]
        extents = [*map(extent_of, batch), ceiling_divide(extent_of(self.query), self.width)]
        queries, keys = extent_of(self.query), extent_of(self.key)
        # With about as many keys as queries, a few queries are no work to speak of. The choice, and so the
        # bits, must be the same whether the sizes are known to be equal or only turn out so.
        has_more_keys = 0 if queries == keys else step(keys + 1 - 2 * queries)
        is_few = has_more_keys * step(self.width // _SINGLE_LANES - queries)
        with emitter.work_units(extents) as (position, start, stop), builder.loop(start, stop) as block:
            scope, first = Scope().having_all(batch, position), block * self.width
            count = builder.lesser(emitter.parameter(queries) - first, self.width)
            if is_few != 0:
                with builder.when(emitter.parameter(is_few).differs(0)), builder.loop(0, count) as query:
                    single = SingleQuery(emitter, self.stage, self.opaque, self.product, self.column)
                    single.emit(scope.having(self.query, query))
            if is_few != 1:
                with builder.otherwise() if is_few != 0 else nullcontext():
                    self._block(scope, Lanes(self.query, first, self.width, count))
        depth = extent_of(self.product.bound[0]) if self.product else 0
        lanes = self.width + (_SINGLE_LANES * queries - self.width) * is_few
        scores = product(extents) * lanes * keys
        return emitter.finish(product(extents), scores * (depth + extent_of(self.column) + 30))

    def _line(self, buffer: Buffer, number: Value) -> Value:
        return self.builder.load(buffer, number * self.line_bytes, self.dtype, self.width)

    def _filled(self, number: float) -> Value:
        return self.builder.constant(number, self.dtype, self.width)

    def _exp(self, value: Value, scale: Value | float = 1) -> Value:
        """`scale * exp(value)`, for a value that is not positive."""
        magnified, factor = magnified_exp(value)
        return self.builder.fma(magnified, scale * (1 / factor), 0)

    def _block(self, scope: Scope, queries: Lanes) -> None:
        emitter, builder = self.emitter, self.builder
        if self.product:
            self._lay_out_queries(scope, queries)
        with builder.loop(0, emitter.parameter(extent_of(self.column))) as column:
            builder.store(self.sums, column * self.line_bytes, self._filled(0))
        peak, total = builder.variable(self._filled(-math.inf)), builder.variable(self._filled(0))
        keys = emitter.parameter(extent_of(self.key))
        # With a total below 1, the weights cannot make a sum of values overflow before it is divided.
        scale = inverse_bound(keys.convert(self.dtype))
        with builder.loop(0, keys, self.block_keys) as first:
            count, earlier = builder.lesser(keys - first, self.block_keys), peak.get()
            if self.product:
                self._multiply_keys(scope, first, count)
            self._finish_scores(scope.spreading(queries), first, count, peak)
            # While every score is -Inf, the weights must come out as 0, and not as NaN.
            shift = builder.select(peak.get().equals(-math.inf), 0, peak.get())
            decay = self._exp(earlier - shift)
            added = builder.variable(self._filled(0))
            with builder.loop(0, count) as key:
                weight = self._exp(self._line(self.weights, key) - shift, scale)
                builder.store(self.weights, key * self.line_bytes, weight)
                added.set(added.get() + weight)
                with builder.when((key < self.width) & first.equals(0)):
                    self._prefetch_query(scope, queries.first + key)
            total.set(builder.fma(total.get(), decay, added.get()))
            self._add_values(scope, first, count, decay)
        self._finish(scope, queries, peak.get(), total.get())

    def _lay_out_queries(self, scope: Scope, queries: Lanes) -> None:
        assert self.product is not None and queries.active is not None
        emitter, builder, lanes = self.emitter, self.builder, self.lanes
        left, (depth,), last = self.product.operands[0], self.product.bound, queries.active - 1
        extent = emitter.parameter(extent_of(depth))
        with builder.loop(0, self.width, lanes) as group, builder.loop(0, extent, lanes) as first:
            active = None if extent_of(depth) % lanes == 0 else builder.lesser(extent - first, lanes)
            steps = scope.spreading(Lanes(depth, first, lanes, active))
            rows = [
                emitter.padded(
                    left, steps.having(self.query, queries.first + builder.lesser(group + lane, last)), 0
                )
                for lane in range(lanes)
            ]
            lines = builder.moved(self.queries, first * self.line_bytes + group * self.dtype.itemsize)
            for number, line in enumerate(builder.transposed(rows)):
                builder.store(lines, number * self.line_bytes, line)

    def _tile(
        self, lines: Buffer, steps: Value, height: int, read: Callable[[int, Value], Value]
    ) -> list[Variable]:
        """`height` sums of the lines of a buffer, each times an element that `read` gives."""
        builder = self.builder
        totals = [builder.variable(self._filled(0)) for _ in range(height)]
        with builder.loop(0, steps) as along:
            line = self._line(lines, along)
            for number, total in enumerate(totals):
                total.set(builder.fma(read(number, along), line, total.get()))
        return totals

    def _element(self, term: Term, scope: Scope) -> Value:
        return conversion.cast(self.emitter.value(term, scope), term.dtype, self.dtype)

    def _prefetch(self, access: Term, row: Scope, along: Symbol) -> None:
        """A row of a head is too short for the processor to foresee the next."""
        access, first = access.plain, row.having(along, self.builder.constant(0))
        if (
            access.kind in ("load", "store")
            and access.free <= first.known
            and cost.spacing(access, along) == 1
        ):
            size = min(typical(extent_of(along)), _PREFETCHED_ELEMENTS) * access.dtype.itemsize
            self.emitter.prefetch_lines(access, first, -(-size // LINE_BYTES))

    def _prefetch_query(self, scope: Scope, query: Value) -> None:
        """Its result, and the query at its place in the next block."""
        self._prefetch(self.stage.stores[0], scope.having(self.query, query), self.column)
        if self.product:
            later = scope.having(self.query, query + self.width)
            self._prefetch(self.product.operands[0], later, self.product.bound[0])

    def _multiply_keys(self, scope: Scope, first: Value, count: Value) -> None:
        assert self.product is not None
        builder, right, (depth,) = self.builder, self.product.operands[1], self.product.bound
        with builder.loop(0, count, self.height) as done:
            keys = [
                scope.having(self.key, first + builder.lesser(done + each, count - 1))
                for each in range(self.height)
            ]
            for number, key in enumerate(keys, self.height):
                self._prefetch(right, scope.having(self.key, first + done + number), depth)
                self._prefetch(self.values, key, self.column)
            totals = self._tile(
                self.queries,
                self.emitter.parameter(extent_of(depth)),
                self.height,
                lambda number, along: self._element(right, keys[number].having(depth, along)),
            )
            for number, total in enumerate(totals):
                builder.store(self.weights, (done + number) * self.line_bytes, total.get())

    def _finish_scores(self, scope: Scope, first: Value, count: Value, peak: Variable) -> None:
        """Applies all that lies between the product and the softmax."""
        builder, lanes = self.builder, scope.lanes
        assert lanes is not None and lanes.active is not None

        def sweep(outer: Scope) -> None:
            self.emitter.hoist([self.scores], outer, self.product)
            with builder.loop(0, count) as key:
                inner = outer.having(self.key, first + key)
                if self.product:
                    inner.values[self.product] = self._line(self.weights, key)
                score = builder.coerce(self.emitter.value(self.scores, inner), self.dtype, self.width)
                builder.store(self.weights, key * self.line_bytes, score)
                peak.set(builder.greater(score, peak.get()))

        with builder.when(lanes.active.equals(self.width)):
            sweep(scope.spreading(Lanes(self.query, lanes.first, self.width)))
        with builder.otherwise():
            sweep(scope.nested())

    def _add_values(self, scope: Scope, first: Value, count: Value, decay: Value) -> None:
        builder, columns = self.builder, extent_of(self.column)

        def add(start: Value, height: int) -> None:
            lines = [scope.having(self.column, start + number) for number in range(height)]
            totals = self._tile(
                self.weights,
                count,
                height,
                lambda number, key: self._element(self.values, lines[number].having(self.key, first + key)),
            )
            for number, total in enumerate(totals):
                updated = builder.fma(self._line(self.sums, start + number), decay, total.get())
                builder.store(self.sums, (start + number) * self.line_bytes, updated)

        # Fewer than four lines leave the units waiting, so a head is cut to avoid a rest that small.
        height = self.height if isinstance(columns, int) and not 0 < columns % self.height < 4 else 4
        extent = self.emitter.parameter(columns)
        middle = extent / height * height
        with builder.loop(0, middle, height) as start:
            add(start, height)
        if not isinstance(columns, int):
            with builder.loop(middle, extent) as start:
                add(start, 1)
        elif columns % height:
            add(middle, columns % height)

    def _finish(self, scope: Scope, queries: Lanes, peak: Value, total: Value) -> None:
        emitter, builder, lanes, size = self.emitter, self.builder, self.lanes, self.dtype.itemsize
        assert queries.active is not None
        if self.probe.plain is not self.probe:
            probing = scope.spreading(queries)
            is_spoilt = total.equals(0) | peak.equals(math.inf)
            probing.values[self.probe.plain] = builder.select(is_spoilt, math.nan, self._filled(0))
            emitter.value(self.probe, probing)
        extent = emitter.parameter(extent_of(self.column))
        with builder.loop(0, extent) as column:
            result = self._line(self.sums, column) / total
            result = builder.select(total > 0, result, 0) if self.opaque.detail.settings else result
            builder.store(self.sums, column * self.line_bytes, result)
        turned = builder.scratch(lanes * lanes * size)
        with builder.loop(0, queries.active, lanes) as group, builder.loop(0, extent, lanes) as first:
            lines = builder.moved(self.sums, first * self.line_bytes + group * size)
            square = [
                builder.load(lines, number * self.line_bytes, self.dtype, lanes) for number in range(lanes)
            ]
            for number, row in enumerate(builder.transposed(square)):
                builder.store(turned, number * lanes * size, row)
            active = None if extent_of(self.column) % lanes == 0 else builder.lesser(extent - first, lanes)
            outer = scope.spreading(Lanes(self.column, first, lanes, active))
            with builder.loop(0, builder.lesser(queries.active - group, lanes)) as row:
                inner = outer.having(self.query, queries.first + group + row)
                inner.values[self.opaque] = builder.load(turned, row * lanes * size, self.dtype, lanes)
                emitter.store(inner, self.stage.stores)


def schedule_attention(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Attention(stage, opaque, machine).schedule()
