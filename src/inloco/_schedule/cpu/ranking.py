"""The CPU schedule for sorting and top-k: a merge sort of the keys that may still be among the least.

A row's keys are collected until there are twice as many as wanted; then they are sorted and cut. The last
one kept is a bar, which most later blocks fail in one vector test. At worst this takes n log k steps.
"""

from __future__ import annotations

from inloco._base.dtypes import BOOL, INT64
from inloco._base.symbolic import Symbol, extent_of
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import RANKING_BLOCK, Stage, Term


class _Ranking:
    """Lists hold records of a key and a position. Places in them are offsets in bytes."""

    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter, self.stores, self.opaque = Emitter(machine), stage.stores, opaque
        self.builder = self.emitter.builder
        (self.key, lists), (self.position,) = opaque.operands, opaque.bound
        self.rank = opaque.integers[opaque.detail.settings]
        self.outer = [each for each in stage.variables if each != self.rank]
        self.count = extent_of(self.rank) if isinstance(self.rank, Symbol) else 1
        self.dtype, self.size = self.key.dtype, self.key.dtype.itemsize
        self.record = 2 * self.size
        self.lanes = machine.vector_bytes // self.size
        self.block = self.builder.scratch(RANKING_BLOCK * self.size)
        self.list_bytes = self.emitter.parameter(opaque.integers[-1] * self.record)
        # All rows of a task use the lists of its first, which stay in the cache.
        own = self.builder.kernel.begin * self.list_bytes * 2
        self.lists = self.builder.moved(self.emitter.buffer(lists.detail), own)

    def row(self, scope: Scope) -> None:
        emitter, builder = self.emitter, self.builder
        length = emitter.parameter(extent_of(self.position))
        wanted = emitter.parameter(self.count * self.record)
        start, end = (builder.variable(builder.constant(0)) for _ in range(2))
        bar = builder.variable(builder.constant(0, self.dtype))
        is_open = builder.variable(builder.constant(True, BOOL))
        with builder.loop(0, length, RANKING_BLOCK) as first:
            last = builder.lesser(first + RANKING_BLOCK, length)
            with (
                builder.when(self._make_keys(scope, first, last, bar.get()) | is_open.get()),
                builder.loop(first, last) as position,
            ):
                key = builder.load(self.block, (position - first) * self.size, self.dtype)
                builder.store(self.lists, end.get(), key)
                builder.store(self.lists, end.get() + self.size, position.convert(self.dtype))
                end.set(end.get() + ((key < bar.get()) | is_open.get()).convert(INT64) * self.record)
            with builder.when((end.get() - start.get() >= 2 * wanted) | last.equals(length)):
                start.set(self._sort(start.get(), end.get() - start.get()))
                end.set(start.get() + wanted)
                bar.set(builder.load(self.lists, end.get() - self.record, self.dtype))
                is_open.set(False)
        with builder.loop(0, emitter.parameter(self.count)) as rank:
            inner = scope.having(self.rank, rank) if isinstance(self.rank, Symbol) else scope.nested()
            found = builder.load(self.lists, start.get() + rank * self.record + self.size, self.dtype)
            inner.values[self.opaque] = found.convert(INT64)
            emitter.store(inner, self.stores)

    def _make_keys(self, scope: Scope, first: Value, last: Value, bar: Value) -> Value:
        """Fills the block, and says whether any of its keys may be below the bar."""
        builder = self.builder
        least = builder.variable(builder.coerce(bar, self.dtype, self.lanes))

        def make(lanes: Lanes) -> None:
            keys = builder.coerce(
                self.emitter.value(self.key, scope.spreading(lanes)), self.dtype, self.lanes
            )
            builder.store(self.block, (lanes.first - first) * self.size, keys)
            least.set(builder.lesser(least.get(), keys))

        walking.each_vector(self.emitter, self.position, (first, last), self.lanes, make)
        return builder.any(least.get() < bar)

    def _sort(self, start: Value, filled: Value) -> Value:
        """Merges back and forth between the two lists, and gives the start of the one that ends up sorted."""
        builder = self.builder
        source, width = builder.variable(start), builder.variable(builder.constant(self.record))
        with builder.loop(0, 8 * self.size), builder.when(width.get() < filled):
            target = self.list_bytes - source.get()
            with builder.loop(0, filled, 2 * width.get()) as low:
                middle, high = (builder.lesser(low + width.get() * runs, filled) for runs in (1, 2))
                self._merge(source.get() + low, source.get() + middle, source.get() + high, target + low)
            source.set(target)
            width.set(2 * width.get())
        return source.get()

    def _merge(self, low: Value, middle: Value, high: Value, target: Value) -> None:
        """Without a branch on the keys, which no processor could predict."""
        builder, lists = self.builder, self.lists
        left, right = builder.variable(low), builder.variable(middle)
        with builder.loop(target, target + (high - low), self.record) as place:
            first = builder.load(lists, left.get(), self.dtype)
            second = builder.load(lists, builder.lesser(right.get(), high - self.record), self.dtype)
            is_right = (right.get() < high) & ((left.get() >= middle) | (second < first))
            mask = -is_right.convert(INT64)
            taken = left.get() + ((right.get() - left.get()) & mask)
            builder.store(lists, place, builder.load(lists, taken, self.dtype, 2))
            left.set(left.get() + (~mask & self.record))
            right.set(right.get() + (mask & self.record))


def schedule_ranking(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    ranking = _Ranking(stage, opaque, machine)
    with walking.each_setting(ranking.emitter, ranking.outer) as scope:
        ranking.row(scope)
    rows = walking.setting_count(ranking.outer)
    return ranking.emitter.finish(rows, cost.work([ranking.key]) + rows * ranking.count * 1000)
