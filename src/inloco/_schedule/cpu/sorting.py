"""The CPU schedule for sorting. It lists the keys of a row, sorts them, and turns them back into elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from inloco._base.dtypes import BOOL, DType, integer_range
from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value, Variable
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import quicksort, walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.keys import Order
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import LIST_SLACK, SHORT_LIST, Stage, Term, variable_or_unit


class Rows:
    """The walk through the rows of an opaque term's first operand, and two lists of `dtype` for each."""

    def __init__(self, stage: Stage, opaque: Term, machine: Machine, dtype: DType | None = None) -> None:
        self.emitter, self.stores, self.opaque = Emitter(machine), stage.stores, opaque
        self.builder = builder = self.emitter.builder
        (self.operand, *_, lists), (self.position,) = opaque.operands, opaque.bound
        axis, descending, *_ = opaque.detail.settings
        self.rank = variable_or_unit(opaque.integers[axis], "rank")
        self.order = Order(self.operand.dtype, descending)
        self.outer = [each for each in stage.variables if each != self.rank]
        self.count = extent_of(self.rank)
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

    def sort(self, entries: Buffer, count: Value, needed: Sequence[Value] = ()) -> None:
        size, first, last = (each * self.dtype.itemsize for each in (count, *(needed or (count * 0, count))))
        quicksort.sort(self.builder, self.dtype, entries, self.spare, size, (first, last))

    def store(self, scope: Scope, result: Callable[[Value], Value]) -> None:
        """Runs the epilogue on the `result` of each entry."""
        builder, size, count = self.builder, self.dtype.itemsize, self.emitter.parameter(self.count)
        width = builder.machine.vector_bytes // size
        # A partial vector's masked stores and gathers would take longer than its few elements.
        for start, stop, step in ((0, count & -width, width), (count & -width, count, 1)):
            with builder.loop(start, stop, step) as first:
                inner = scope.spreading(Lanes(self.rank, first, step))
                inner.values[self.opaque] = result(builder.load(self.list, first * size, self.dtype, step))
                self.emitter.store(inner, self.stores)


class Trend:
    """Counts how often a row's keys fall. If they never do, or always, they need no sort."""

    def __init__(self, rows: Rows) -> None:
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


class _Sort(Rows):
    def row(self, scope: Scope) -> None:
        builder, order = self.builder, self.order
        trend = Trend(self)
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
            self.sort(self.list, self.length, list(map(self.emitter.parameter, self.opaque.integers[-3:-1])))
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


def schedule_sort(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Sort(stage, opaque, machine).schedule()
