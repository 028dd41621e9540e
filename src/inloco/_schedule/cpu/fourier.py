"""The CPU schedule for Fourier transforms. A unit of work is a group of rows, one for each lane.

Rows whose own elements are adjacent in memory are read and written one by one, and turned in a buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from inloco._base.symbolic import (
    Integer,
    Symbol,
    ceiling_divide,
    extent_of,
    loop_variable,
    product,
    substitute,
)
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import WORKSPACE, Schedule
from inloco._schedule.cpu import butterflies
from inloco._schedule.cpu.loops import channel_variable, store_interleaved
from inloco._schedule.emitter import Body, Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, substituted, typical

# With wider vectors, fewer lengths would fit the caches.
_VECTOR_BYTES = 32
# For each of a group's two buffers. Longer ones lie in the arena.
_STACK_BYTES = 72 << 10
# The first and the end of a group's rows.
_Rows = tuple[Value, Value]


class _Transform:
    """An inverse transform is a forward one, with the parts exchanged before and after."""

    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter, self.stores, self.opaque = Emitter(machine), stage.stores, opaque
        self.builder, self.dtype, self.size = self.emitter.builder, opaque.dtype, opaque.dtype.itemsize
        frequency, part, _ = opaque.integers
        assert isinstance(frequency, Symbol) and isinstance(part, Symbol)
        self.frequency, self.part, (self.length, self.is_inverse) = frequency, part, opaque.detail.settings
        self.lanes = min(machine.vector_bytes, _VECTOR_BYTES) // self.size
        rows = [each for each in stage.variables if each not in (frequency, part)] or [
            loop_variable("row", 1)
        ]
        self.row = max(reversed(rows), key=lambda each: min(typical(extent_of(each)), self.lanes))
        self.outer = [each for each in rows if each != self.row]
        # The bytes for a row in a buffer. The excess keeps the rows from sharing a set of the cache.
        self.kept, self.vector = typical(extent_of(frequency)), self.lanes * self.size
        self.pitch = 2 * (-(-self.kept // self.lanes) + 1) * self.vector

    def _place(self, buffer: Buffer, rows: _Rows, number: Integer, is_along: bool) -> tuple[Buffer, Integer]:
        """Where a row has its real of that number. Rows follow each other, or else each has a lane."""
        across, along = (self.pitch, self.size) if is_along else (self.size, self.vector)
        return self.builder.moved(buffer, rows[0] * -across), self.row * across + number * along

    def _along(self, scope: Scope, rows: _Rows, position: Symbol, roots: Sequence[Term], body: Body) -> None:
        with self.builder.loop(*rows) as row:
            self.emitter.vector_loop(scope.having(self.row, row), position, roots, body)

    def _across(self, scope: Scope, rows: _Rows, position: Symbol, roots: Sequence[Term], body: Body) -> None:
        emitter, builder = self.emitter, self.builder
        with builder.loop(0, emitter.parameter(extent_of(position))) as counter:
            scope = scope.having(position, counter)
            first = scope.having(self.row, rows[0])
            # Each step takes a line or so from a page of its own, which the hardware cannot foresee.
            for each in cost.varying(roots, position):
                if each.kind in ("load", "store") and self.row in each.free and each.free <= first.known:
                    offset = emitter.integer(
                        substitute(each.integers[0], {self.row: self.row + self.lanes}), first
                    )
                    builder.prefetch(emitter.buffer(each.detail), offset, 2, each.kind == "store")
            emitter.vector_loop(scope, self.row, roots, body, (self.lanes, self.lanes), rows, True)

    def _turn(
        self, source: Buffer, source_step: int, target: Buffer, target_step: int, exchange: int = 0
    ) -> None:
        """Transposes one square. With `exchange` 1, neighbouring vectors of the source change places."""
        builder, numbers = self.builder, range(self.lanes)
        lines = [
            builder.load(source, (each ^ exchange) * source_step, self.dtype, self.lanes) for each in numbers
        ]
        for number, line in enumerate(builder.transposed(lines)):
            builder.store(target, number * target_step, line)

    def _read(self, scope: Scope, rows: _Rows, signal: Buffer, spare: Buffer) -> None:
        """A row of complex numbers first lies with all its real parts in front."""
        emitter, builder, (time,) = self.emitter, self.builder, self.opaque.bound
        operands = self.opaque.operands[:: -1 if self.is_inverse else 1]
        is_along = cost.best_variable(operands, [self.row, time], emitter.machine) == time
        filled, parts, half = spare if is_along else signal, len(operands), self.pitch // 2
        # Idle lanes get zeros too, since what a buffer held may be subnormal, and slow.
        is_short = (rows[1] - rows[0] < self.lanes) | (emitter.parameter(extent_of(time)) < self.length)
        with builder.when(is_short), builder.loop(0, self.lanes * self.pitch, self.vector) as offset:
            builder.store(filled, offset, builder.constant(0, self.dtype, self.lanes))
        buffer, first = self._place(filled, rows, time if is_along else time * parts, is_along)

        def body(inner: Scope, roots: Sequence[Term]) -> None:
            for part, value in enumerate(emitter.values(roots, inner)):
                emitter.write(buffer, first + part * (half if is_along else self.vector), value, inner)

        (self._along if is_along else self._across)(scope, rows, time, operands, body)
        if is_along:
            with builder.loop(0, self.length, self.lanes) as position, builder.loop(0, parts) as part:
                source = builder.moved(spare, part * half + position * self.size)
                target = builder.moved(signal, (position * parts + part) * self.vector)
                self._turn(source, self.pitch, target, parts * self.vector)

    def _write(self, scope: Scope, rows: _Rows, result: Buffer, spare: Buffer) -> None:
        emitter, builder, frequency, part = self.emitter, self.builder, self.frequency, self.part
        if channel_variable(self.stores, self.row, [part]) is not None:
            place = self._place(result, rows, 2 * frequency + (1 - part if self.is_inverse else part), False)
            stores = emitter.reading(self.stores, self.opaque, *place)
            stores = [substituted([each], {part: number})[0] for each in stores for number in (0, 1)]
            self._across(scope, rows, frequency, stores, partial(store_interleaved, emitter, channels=2))
            return
        with builder.loop(0, 2 * self.kept, self.lanes) as number:
            source, target = (
                builder.moved(result, number * self.vector),
                builder.moved(spare, number * self.size),
            )
            self._turn(source, self.vector, target, self.pitch, self.is_inverse)
        stores = emitter.reading(
            self.stores, self.opaque, *self._place(spare, rows, 2 * frequency + part, True)
        )
        real = loop_variable("real", 2 * self.kept)
        self._along(
            scope, rows, real, substituted(stores, {frequency: real // 2, part: real % 2}), emitter.store
        )

    def schedule(self) -> Schedule:
        emitter, builder, is_real = self.emitter, self.builder, len(self.opaque.operands) == 1
        size = self.lanes * self.pitch
        if size <= _STACK_BYTES:
            signal, spare = builder.scratch(size), builder.scratch(size)
        else:
            signal = builder.moved(emitter.buffer(WORKSPACE), builder.kernel.begin * (2 * size))
            spare = builder.moved(signal, size)
        extents = [*map(extent_of, self.outer), ceiling_divide(extent_of(self.row), self.lanes)]
        with emitter.work_units(extents) as (position, begin, end), builder.loop(begin, end) as group:
            scope, first = Scope().having_all(self.outer, position), group * self.lanes
            rows = first, builder.lesser(first + self.lanes, emitter.parameter(extent_of(self.row)))
            self._read(scope, rows, signal, spare)
            result = butterflies.transform(
                builder, self.dtype, self.lanes, self.length, is_real, signal, spare
            )
            self._write(scope, rows, result, spare if result is signal else signal)
        work = product(extents) * (self.lanes * self.kept * 4 * self.kept.bit_length())
        made = emitter.finish(product(extents), work + cost.work(self.stores))
        return replace(made, workspace=product(extents) * (2 * size * (size > _STACK_BYTES)))


def schedule_fourier(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Transform(stage, opaque, machine).schedule()
