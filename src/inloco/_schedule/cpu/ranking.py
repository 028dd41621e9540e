"""The CPU schedules for sorting and top-k. They list integers for a row, sort them, and read the result off.

A sort lists the keys alone. A ranking lists *records*, each with a key in its high bits and a position in its
low ones, so that any sort of them is stable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from inloco._base.dtypes import BOOL, INT64, UINT8, DType, integer_range
from inloco._base.symbolic import Symbol, extent_of
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value, Variable
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import quicksort, walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.keys import Order
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import LIST_SLACK, RANKING_BLOCK, SHORT_LIST, Stage, Term

_RECORD_BYTES = 8
# With 64-bit keys, a record gives its position only the bits that the row needs, but at least these.
_LEAST_POSITION_BITS = 1
# From this length on, keys of one or two bytes are sorted faster by counting.
_COUNTED_LENGTH = 1024


class _Rows:
    """What both schedules share: the walk through a row, and its two lists of `dtype`."""

    def __init__(self, stage: Stage, opaque: Term, machine: Machine, dtype: DType | None = None) -> None:
        self.emitter, self.stores, self.opaque = Emitter(machine), stage.stores, opaque
        self.builder = builder = self.emitter.builder
        (self.operand, lists), (self.position,) = opaque.operands, opaque.bound
        axis, descending = opaque.detail.settings
        self.rank, self.order = opaque.integers[axis], Order(self.operand.dtype, descending)
        self.outer = [each for each in stage.variables if each != self.rank]
        self.count = extent_of(self.rank) if isinstance(self.rank, Symbol) else 1
        self.length = self.emitter.parameter(extent_of(self.position))
        self.dtype = dtype or self.order.key_type
        self.lanes = machine.vector_bytes // self.order.key_type.itemsize
        # All rows of a task use the lists of its first, which stay in the cache.
        room, short_room = self.emitter.parameter(opaque.integers[-1]), SHORT_LIST + LIST_SLACK
        own = builder.moved(self.emitter.buffer(lists.detail), builder.kernel.begin * room * 2)
        self.list = builder.either(room > 0, own, builder.scratch(2 * short_room))
        self.spare = builder.moved(self.list, builder.greater(room, short_room))

    def row(self, scope: Scope) -> None:
        raise NotImplementedError

    def schedule(self) -> Schedule:
        with walking.each_setting(self.emitter, self.outer) as scope:
            self.row(scope)
        rows = walking.setting_count(self.outer)
        work = cost.work([self.operand]) + rows * (8 * extent_of(self.position) + 100 * self.count)
        return self.emitter.finish(rows, work)

    def each_vector(
        self, scope: Scope, body: Callable[[Lanes, Value], None], span: tuple[Value, Value] | None = None
    ) -> None:
        """Calls `body` with the row's elements."""

        def visit(lanes: Lanes) -> None:
            elements = self.emitter.value(self.operand, scope.spreading(lanes))
            body(lanes, self.builder.coerce(elements, elements.dtype, lanes.count))

        if span is None:
            self.emitter.whole_then_partial(self.position, self.lanes, visit)
        else:
            walking.each_vector(self.emitter, self.position, span, self.lanes, visit)

    def live(self, mask: Value, lanes: Lanes) -> Value:
        if lanes.active is None:
            return mask
        return mask & self.builder.first_lanes(lanes.active, lanes.count, self.order.key_type)

    def append(self, target: Buffer, end: Variable, entries: Value, is_chosen: Value) -> None:
        builder, size = self.builder, entries.dtype.itemsize
        step = builder.machine.vector_bytes // size if builder.machine.lane_moves else 1
        for first in range(0, entries.lanes, step):
            part, mask = (
                builder.shuffle([each], range(first, first + step)) for each in (entries, is_chosen)
            )
            builder.store(target, end.get(), quicksort.partitioned(part, mask))
            end.set(end.get() + quicksort.true_count(mask) * size)

    def sort(self, entries: Buffer, count: Value) -> None:
        quicksort.sort(self.builder, self.dtype, entries, self.spare, count * self.dtype.itemsize)

    def store(self, scope: Scope, result: Callable[[Value], Value]) -> None:
        """Runs the epilogue on the `result` of each entry."""
        builder, size = self.builder, self.dtype.itemsize

        def finish(inner: Scope, first: Value, count: int) -> None:
            inner.values[self.opaque] = result(builder.load(self.list, first * size, self.dtype, count))
            self.emitter.store(inner, self.stores)

        if isinstance(self.rank, Symbol):
            self.emitter.whole_then_partial(
                self.rank,
                builder.machine.vector_bytes // size,
                lambda lanes: finish(scope.spreading(lanes), lanes.first, lanes.count),
            )
        else:
            finish(scope.nested(), builder.constant(0), 1)


class _Sort(_Rows):
    def row(self, scope: Scope) -> None:
        builder, order = self.builder, self.order
        trend = _Trend(self)
        # For each shared key, the lanes in which it has stood for another code.
        losses = [builder.variable(builder.constant(False, BOOL, self.lanes)) for _ in order.shared_keys]

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = order.key(elements)
            builder.store(self.list, lanes.first * self.dtype.itemsize, keys)
            trend.take(keys, lanes)
            for key, loss in zip(order.shared_keys, losses, strict=True):
                loss.set(loss.get() | keys.equals(key) & keys.differs(order.code(elements)))

        self.each_vector(scope, collect)
        with trend.unless_monotonic():
            self.sort(self.list, self.length)
        for key, loss in zip(order.shared_keys, losses, strict=True):
            with builder.when(builder.any(loss.get()), rare=True):
                self._restore(scope, key)
        self.store(scope, order.element)

    def _restore(self, scope: Scope, key: int) -> None:
        """Puts the codes of the zeros or the NaNs, in their given order, in the place of their keys."""
        builder, size = self.builder, self.dtype.itemsize
        before, end = (builder.variable(builder.constant(0)) for _ in range(2))

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = self.order.key(elements)
            before.set(before.get() + quicksort.true_count(self.live(keys < key, lanes)))
            self.append(self.spare, end, self.order.code(elements), self.live(keys.equals(key), lanes))

        self.each_vector(scope, collect)
        with builder.loop(0, end.get() / size, self.lanes) as first:
            codes = builder.load(self.spare, first * size, self.dtype, self.lanes)
            active = builder.lesser(end.get() / size - first, self.lanes)
            builder.store(self.list, (before.get() + first) * size, codes, active)


class _Trend:
    """Counts how often a row's keys fall. If they never do, or always, they need no sort."""

    def __init__(self, rows: _Rows) -> None:
        self.rows, builder, dtype = rows, rows.builder, rows.order.key_type
        self.latest = builder.variable(builder.constant(integer_range(dtype)[0], dtype, rows.lanes))
        self.falls = builder.variable(builder.constant(0))

    def take(self, keys: Value, lanes: Lanes) -> None:
        builder, count = self.rows.builder, lanes.count
        earlier = builder.shuffle([self.latest.get(), keys], range(count - 1, 2 * count - 1))
        self.falls.set(self.falls.get() + quicksort.true_count(self.rows.live(keys < earlier, lanes)))
        self.latest.set(keys)

    @contextmanager
    def unless_monotonic(self) -> Iterator[None]:
        rows, builder = self.rows, self.rows.builder
        with builder.when(self.falls.get().equals(rows.length - 1)):
            self._reverse()
        with builder.otherwise(), builder.when(self.falls.get() > 0):
            yield

    def _reverse(self) -> None:
        rows, builder = self.rows, self.rows.builder
        size = rows.dtype.itemsize
        with builder.loop(0, rows.length >> 1) as first:
            ends = first * size, (rows.length - 1 - first) * size
            entries = [builder.load(rows.list, end, rows.dtype) for end in ends]
            for end, entry in zip(ends, entries[::-1], strict=True):
                builder.store(rows.list, end, entry)


class _Ranking(_Rows):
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

    def _records(self, keys: Value, lanes: Lanes) -> Value:
        high = keys & ~self.position_mask if self.is_wide else keys.convert(INT64) << 32
        return high | self.builder.sequence(range(lanes.count)) + lanes.first

    def _record(self, rank: Value) -> Value:
        return self.builder.load(self.list, rank * _RECORD_BYTES, INT64)

    def _key(self, scope: Scope, record: Value) -> Value:
        if not self.is_wide:
            return (record >> 32).convert(self.order.key_type)
        inner = scope.having(self.position, record & self.position_mask)
        return self.order.key(self.emitter.value(self.operand, inner))

    def _rank_all(self, scope: Scope) -> None:
        builder, trend = self.builder, _Trend(self)

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = self.order.key(elements)
            builder.store(self.list, lanes.first * _RECORD_BYTES, self._records(keys, lanes))
            trend.take(keys, lanes)

        self.each_vector(scope, collect)
        with trend.unless_monotonic(), ExitStack() as stack:
            if (digits := self.operand.dtype.itemsize) <= 2:
                with builder.when(self.length >= _COUNTED_LENGTH):
                    self._sort_by_counting(digits)
                stack.enter_context(builder.otherwise())
            self._sort_records(scope, self.length)

    def _rank_least(self, scope: Scope) -> None:
        """Lists records until there are twice as many as wanted, then sorts and cuts them.

        The last key kept is a bar, which most later vectors fail in one test. The worst case is n log k.
        """
        builder, wanted = self.builder, self.emitter.parameter(self.count)
        end, bar = (builder.variable(builder.constant(0, each)) for each in (INT64, self.order.key_type))
        is_open = builder.variable(builder.constant(True, BOOL))

        def collect(lanes: Lanes, elements: Value) -> None:
            keys = self.order.key(elements)
            passes = self.live((keys < bar.get()) | is_open.get(), lanes)
            with builder.when(builder.any(passes)):
                self.append(self.list, end, self._records(keys, lanes), passes)

        with builder.loop(0, builder.select(wanted > 0, self.length, 0), RANKING_BLOCK) as first:
            last = builder.lesser(first + RANKING_BLOCK, self.length)
            self.each_vector(scope, collect, (first, last))
            with builder.when((end.get() >= wanted * (2 * _RECORD_BYTES)) | last.equals(self.length)):
                self._sort_records(scope, end.get() / _RECORD_BYTES)
                end.set(wanted * _RECORD_BYTES)
                bar.set(self._key(scope, self._record(wanted - 1)))
                is_open.set(False)

    def _sort_records(self, scope: Scope, count: Value) -> None:
        """A record lacks the low bits of a 64-bit key. Runs that agree in the others are sorted again."""
        builder, mask = self.builder, self.position_mask
        self.sort(self.list, count)
        if not self.is_wide:
            return
        with builder.loop(64 - self.position_bits, 64, 64 - self.position_bits) as sorted_bits:
            start = builder.variable(builder.constant(0))
            with builder.loop_while(lambda: start.get() < count - 1):
                first, leader = start.get(), self._record(start.get())
                start.set(first + 1)
                with builder.when(((leader ^ self._record(first + 1)) & ~mask).equals(0)):
                    start.set(self._sort_run(scope, first, count, sorted_bits))

    def _sort_run(self, scope: Scope, first: Value, count: Value, sorted_bits: Value) -> Value:
        """Sorts the records that share `sorted_bits` with the first by their next bits; gives their end."""
        builder, mask, leader = self.builder, self.position_mask, self._record(first)
        leading_key, limit = self._key(scope, leader), builder.variable(count)
        stop, latest = builder.variable(first), builder.variable(leading_key)
        has_fall = builder.variable(builder.constant(False, BOOL))
        with builder.loop_while(lambda: stop.get() < limit.get()):
            record = self._record(stop.get())
            key = self._key(scope, record)
            with builder.when(((key ^ leading_key) >> 64 - sorted_bits).equals(0)):
                # Unsigned, as low bits are.
                digits = (key << sorted_bits ^ -(1 << 63)) & ~mask
                builder.store(self.list, stop.get() * _RECORD_BYTES, digits | record & mask)
                has_fall.set(has_fall.get() | (key < latest.get()))
                latest.set(key)
                stop.set(stop.get() + 1)
            with builder.otherwise():
                limit.set(stop.get())
        with builder.when(has_fall.get()):
            self.sort(builder.moved(self.list, first * _RECORD_BYTES), stop.get() - first)
        with builder.loop(first, stop.get()) as rank:
            builder.store(self.list, rank * _RECORD_BYTES, leader & ~mask | self._record(rank) & mask)
        return stop.get()

    def _sort_by_counting(self, digits: int) -> None:
        """A radix sort, with a pass for each byte of the keys."""
        builder, size = self.builder, self.length * _RECORD_BYTES
        source, target, places = self.list, self.spare, builder.scratch(256 * 8)
        for digit in range(digits):
            with builder.loop(0, 256 * 8, 8) as slot:
                builder.store(places, slot, builder.constant(0))

            def advance(offset: Value, source: Buffer = source, digit: int = digit) -> Value:
                byte = builder.load(source, offset + 4 + digit, UINT8).convert(INT64)
                slot = (byte ^ 0x80 * (digit == digits - 1)) * 8
                builder.store(places, slot, (place := builder.load(places, slot, INT64)) + _RECORD_BYTES)
                return place

            with builder.loop(0, size, _RECORD_BYTES) as offset:
                advance(offset)
            total = builder.variable(builder.constant(0))
            with builder.loop(0, 256 * 8, 8) as slot:
                amount = builder.load(places, slot, INT64)
                builder.store(places, slot, total.get())
                total.set(total.get() + amount)
            with builder.loop(0, size, _RECORD_BYTES) as offset:
                builder.store(target, advance(offset), builder.load(source, offset, INT64))
            source, target = target, source
        if digits % 2:
            step = builder.machine.vector_bytes
            with builder.loop(0, size, step) as offset:
                builder.store(target, offset, builder.load(source, offset, UINT8, step))


def schedule_sort(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Sort(stage, opaque, machine).schedule()


def schedule_ranking(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Ranking(stage, opaque, machine).schedule()
