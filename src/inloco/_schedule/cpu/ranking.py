"""The CPU schedule for argsort and top-k.

It sorts *records*, each with a key in its high bits and a position in its low ones, so the sort is stable.
"""

from __future__ import annotations

from contextlib import ExitStack

from inloco._base.dtypes import BOOL, INT64, UINT8, integer_range
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.sorting import Rows, Trend
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import RANKING_BLOCK, Stage, Term

RECORD_BYTES = 8
# With 64-bit keys, a record gives its position only the bits that the row needs, but at least these.
_LEAST_POSITION_BITS = 1
# From this length on, keys of one or two bytes are sorted faster by counting.
_COUNTED_LENGTH = 1024


class RankedRows(Rows):
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        super().__init__(stage, opaque, machine, INT64)
        builder, self.is_wide = self.builder, self.order.key_type == INT64
        bits = builder.variable(builder.constant(_LEAST_POSITION_BITS if self.is_wide else 32))
        if self.is_wide:
            with builder.loop_while(lambda: self.length >> bits.get() > 0):
                bits.set(bits.get() + 1)
        self.position_bits = bits.get()
        self.position_mask = (builder.constant(1) << self.position_bits) - 1

    def row(self, scope: Scope) -> None:
        if self.count == extent_of(self.position):
            self._rank_all(scope)
        else:
            self._rank_least(scope)
        self.store(scope, lambda records: records & self.position_mask)

    def records(self, keys: Value, lanes: Lanes) -> Value:
        high = keys & ~self.position_mask if self.is_wide else keys.convert(INT64) << 32
        return high | self.builder.sequence(range(lanes.count)) + lanes.first

    def record(self, rank: Value) -> Value:
        return self.builder.load(self.list, rank * RECORD_BYTES, INT64)

    def _key(self, scope: Scope, record: Value) -> Value:
        if not self.is_wide:
            return (record >> 32).convert(self.order.key_type)
        return self._key_at(scope, record & self.position_mask)

    def _key_at(self, scope: Scope, position: Value) -> Value:
        return self.order.key(self.emitter.value(self.operand, scope.having(self.position, position)))

    def _rank_all(self, scope: Scope) -> None:
        builder, trend = self.builder, Trend(self)

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = self.order.key(elements)
            builder.store(self.list, lanes.first * RECORD_BYTES, self.records(keys, lanes))
            trend.take(keys, lanes)

        self.each_vector(scope, collect)
        with trend.unless_monotonic(), ExitStack() as stack:
            if (digits := self.operand.dtype.itemsize) <= 2:
                with builder.when(self.length >= _COUNTED_LENGTH):
                    self._sort_by_counting(digits)
                stack.enter_context(builder.otherwise())
            self.sort_records(scope, self.length)

    def _rank_least(self, scope: Scope) -> None:
        """Lists records until there are twice as many as wanted, then sorts and cuts them.

        Only keys up to a bar are listed, which most vectors fail in one test. Each cut lowers it to below the
        last key kept. The worst case is n log k.
        """
        builder, wanted = self.builder, self.emitter.parameter(self.count)
        lowest, highest = integer_range(self.order.key_type)
        end, bar = builder.variable(builder.constant(0)), builder.variable(self._first_bar(scope, wanted))

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = self.order.key(elements)
            with builder.when(builder.any(passes := self.live(keys <= limit, lanes))):
                self.append(self.list, end, self.records(keys, lanes), passes)

        with builder.loop(0, self.length, RANKING_BLOCK) as first:
            last = builder.lesser(first + RANKING_BLOCK, self.length)
            # So the list fills even if another thread changes the row meanwhile.
            limit = builder.select(first < wanted, highest, bar.get())
            self.each_vector(scope, collect, (first, last))
            with builder.when((end.get() >= wanted * (2 * RECORD_BYTES)) | last.equals(self.length)):
                self.sort_records(scope, end.get() / RECORD_BYTES)
                end.set(wanted * RECORD_BYTES)
                key = self._key(scope, self.record(wanted - 1))
                bar.set(builder.lesser(bar.get(), builder.greater(key, lowest + 1) - 1))

    def _first_bar(self, scope: Scope, wanted: Value) -> Value:
        """The greatest of any `wanted` keys will do. The last ones spare a falling row all its cuts."""
        builder, dtype = self.builder, self.order.key_type
        greatest = builder.variable(builder.constant(integer_range(dtype)[0], dtype))
        with builder.loop(self.length - wanted, self.length) as position:
            greatest.set(builder.greater(greatest.get(), self._key_at(scope, position)))
        return greatest.get()

    def sort_records(self, scope: Scope, count: Value) -> None:
        """A record lacks the low bits of a 64-bit key. Runs that agree in the others are sorted again."""
        builder, mask = self.builder, self.position_mask
        self.sort(self.list, count)
        if not self.is_wide:
            return
        with builder.loop(64 - self.position_bits, 64, 64 - self.position_bits) as sorted_bits:
            start = builder.variable(builder.constant(0))
            with builder.loop_while(lambda: start.get() < count - 1):
                first, leader = start.get(), self.record(start.get())
                start.set(first + 1)
                with builder.when(((leader ^ self.record(first + 1)) & ~mask).equals(0)):
                    start.set(self._sort_run(scope, first, count, sorted_bits))

    def _sort_run(self, scope: Scope, first: Value, count: Value, sorted_bits: Value) -> Value:
        """Sorts the records that share `sorted_bits` with the first by their next bits; gives their end."""
        builder, mask, leader = self.builder, self.position_mask, self.record(first)
        leading_key, limit = self._key(scope, leader), builder.variable(count)
        stop, latest = builder.variable(first), builder.variable(leading_key)
        has_fall = builder.variable(builder.constant(False, BOOL))
        with builder.loop_while(lambda: stop.get() < limit.get()):
            record = self.record(stop.get())
            key = self._key(scope, record)
            with builder.when(((key ^ leading_key) >> 64 - sorted_bits).equals(0)):
                # Unsigned, as low bits are.
                digits = (key << sorted_bits ^ -(1 << 63)) & ~mask
                builder.store(self.list, stop.get() * RECORD_BYTES, digits | record & mask)
                has_fall.set(has_fall.get() | (key < latest.get()))
                latest.set(key)
                stop.set(stop.get() + 1)
            with builder.otherwise():
                limit.set(stop.get())
        with builder.when(has_fall.get()):
            self.sort(builder.moved(self.list, first * RECORD_BYTES), stop.get() - first)
        with builder.loop(first, stop.get()) as rank:
            builder.store(self.list, rank * RECORD_BYTES, leader & ~mask | self.record(rank) & mask)
        return stop.get()

    def _sort_by_counting(self, digits: int) -> None:
        """A radix sort, with a pass for each byte of the keys."""
        builder, size = self.builder, self.length * RECORD_BYTES
        source, target, places = self.list, self.spare, builder.scratch(256 * 8)
        for digit in range(digits):
            with builder.loop(0, 256 * 8, 8) as slot:
                builder.store(places, slot, builder.constant(0))

            def advance(offset: Value, source: Buffer = source, digit: int = digit) -> Value:
                byte = builder.load(source, offset + 4 + digit, UINT8).convert(INT64)
                slot = (byte ^ 0x80 * (digit == digits - 1)) * 8
                builder.store(places, slot, (place := builder.load(places, slot, INT64)) + RECORD_BYTES)
                return place

            with builder.loop(0, size, RECORD_BYTES) as offset:
                advance(offset)
            total = builder.variable(builder.constant(0))
            with builder.loop(0, 256 * 8, 8) as slot:
                amount = builder.load(places, slot, INT64)
                builder.store(places, slot, total.get())
                total.set(total.get() + amount)
            with builder.loop(0, size, RECORD_BYTES) as offset:
                builder.store(target, advance(offset), builder.load(source, offset, INT64))
            source, target = target, source
        if digits % 2:
            step = builder.machine.vector_bytes
            with builder.loop(0, size, step) as offset:
                builder.store(target, offset, builder.load(source, offset, UINT8, step))


def schedule_ranking(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return RankedRows(stage, opaque, machine).schedule()
