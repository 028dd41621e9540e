"""The CPU schedule for Fourier transforms. A unit of work is a *group* of rows, one for each lane.

Rows whose own elements are adjacent in memory are read and written one by one, and turned on the stack.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from inloco._base.symbolic import Integer, Symbol, ceiling_divide, extent_of, loop_variable, product
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import butterflies
from inloco._schedule.cpu.loops import channel_variable, store_interleaved
from inloco._schedule.emitter import Body, Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted, typical

# With wider vectors, the longest transform would not fit the stack.
_VECTOR_BYTES = 32


class _Transform:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter, self.stores, self.opaque = Emitter(machine), stage.stores, opaque
        self.builder, self.dtype, self.size = self.emitter.builder, opaque.dtype, opaque.dtype.itemsize
        frequency, part, _ = opaque.integers
        assert isinstance(frequency, Symbol) and isinstance(part, Symbol)
        self.frequency, self.part, self.length = frequency, part, typical(extent_of(frequency))
        self.lanes = min(machine.vector_bytes, _VECTOR_BYTES) // self.size
        rows = [each for each in stage.variables if each not in (frequency, part)] or [
            loop_variable("row", 1)
        ]
        self.row = max(reversed(rows), key=lambda each: min(typical(extent_of(each)), self.lanes))
        self.outer = [each for each in rows if each != self.row]
        # The bytes of one part of one row. The excess keeps the rows from sharing a set of the cache.
        self.pitch = (-(-self.length // self.lanes) + 1) * self.lanes * self.size

    def _offset(self, position: Symbol, part: Integer, is_along: bool) -> Integer:
        """In a buffer that holds the rows one after another if `is_along`, and else one in each lane."""
        # An inverse transform is a forward one, with the parts exchanged before and after.
        part = 1 - part if self.opaque.detail.settings else part
        if is_along:
            return (2 * self.row + part) * self.pitch + position * self.size
        return ((2 * position + part) * self.lanes + self.row) * self.size

    def _for_rows(self, buffer: Buffer, first: Value, is_along: bool) -> Buffer:
        return self.builder.moved(buffer, first * -(2 * self.pitch if is_along else self.size))

    def _is_along(self, roots: Sequence[Term], position: Symbol) -> bool:
        """Whether vectors along the rows cost no more than vectors across them."""
        return cost.best_variable(roots, [self.row, position], self.emitter.machine) == position

    def _sweep(
        self,
        scope: Scope,
        rows: tuple[Value, Value],
        along: Symbol,
        is_along: bool,
        roots: Sequence[Term],
        body: Body,
    ) -> None:
        emitter, builder = self.emitter, self.builder
        if is_along:
            with builder.loop(*rows) as row:
                emitter.vector_loop(scope.having(self.row, row), along, roots, body)
            return
        with builder.loop(0, emitter.parameter(extent_of(along))) as position:
            widths = self.lanes, self.lanes
            emitter.vector_loop(scope.having(along, position), self.row, roots, body, widths, rows, True)

    def _turn(self, by_rows: Buffer, by_lanes: Buffer, to_lanes: bool) -> None:
        builder, lanes, vector = self.builder, self.lanes, self.lanes * self.size
        with builder.loop(0, self.length, lanes) as position, builder.loop(0, 2) as part:
            ends = [
                (builder.moved(by_rows, part * self.pitch + position * self.size), 2 * self.pitch),
                (builder.moved(by_lanes, (position * 2 + part) * vector), 2 * vector),
            ]
            (source, source_step), (target, target_step) = ends if to_lanes else ends[::-1]
            lines = [builder.load(source, number * source_step, self.dtype, lanes) for number in range(lanes)]
            for number, line in enumerate(builder.transposed(lines)):
                builder.store(target, number * target_step, line)

    def _read(self, scope: Scope, rows: tuple[Value, Value], signal: Buffer, spare: Buffer) -> None:
        emitter, builder, (time,) = self.emitter, self.builder, self.opaque.bound
        is_along = self._is_along(self.opaque.operands, time)
        filled = spare if is_along else signal
        # Idle lanes get zeros too, since what the stack holds may be subnormal, and slow.
        is_short = (rows[1] - rows[0] < self.lanes) | (emitter.parameter(extent_of(time)) < self.length)
        with (
            builder.when(is_short),
            builder.loop(0, 2 * self.lanes * self.pitch, self.lanes * self.size) as at,
        ):
            builder.store(filled, at, builder.constant(0, self.dtype, self.lanes))
        buffer = self._for_rows(filled, rows[0], is_along)

        def body(inner: Scope, roots: Sequence[Term]) -> None:
            for part, value in enumerate(emitter.values(roots, inner)):
                emitter.write(buffer, self._offset(time, part, is_along), value, inner)

        self._sweep(scope, rows, time, is_along, self.opaque.operands, body)
        if is_along:
            self._turn(spare, signal, True)

    def _write(self, scope: Scope, rows: tuple[Value, Value], result: Buffer, spare: Buffer) -> None:
        emitter = self.emitter
        is_along = channel_variable(self.stores, self.row, [self.part]) is None
        if is_along:
            self._turn(spare, result, False)
        buffer = self._for_rows(spare if is_along else result, rows[0], is_along)
        stores = emitter.reading(
            self.stores, self.opaque, buffer, self._offset(self.frequency, self.part, is_along)
        )
        has_pairs = (
            channel_variable(stores, self.frequency if is_along else self.row, [self.part]) is not None
        )
        stores = [substituted([each], {self.part: number})[0] for each in stores for number in (0, 1)]
        body: Body = partial(store_interleaved, emitter, channels=2) if has_pairs else emitter.store
        self._sweep(scope, rows, self.frequency, is_along, stores, body)

    def schedule(self) -> Schedule:
        emitter, builder = self.emitter, self.builder
        signal, spare = (builder.scratch(2 * self.lanes * self.pitch) for _ in range(2))
        extents = [*map(extent_of, self.outer), ceiling_divide(extent_of(self.row), self.lanes)]
        with emitter.work_units(extents) as (position, begin, end), builder.loop(begin, end) as group:
            scope, first = Scope().having_all(self.outer, position), group * self.lanes
            rows = first, builder.lesser(first + self.lanes, emitter.parameter(extent_of(self.row)))
            self._read(scope, rows, signal, spare)
            result = butterflies.transform(builder, self.dtype, self.lanes, self.length, signal, spare)
            self._write(scope, rows, result, spare if result is signal else signal)
        work = product(extents) * (self.lanes * self.length * 4 * self.length.bit_length())
        return emitter.finish(product(extents), work + cost.work(self.stores))


def schedule_fourier(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Transform(stage, opaque, machine).schedule()
