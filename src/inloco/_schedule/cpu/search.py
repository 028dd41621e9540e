"""The CPU schedule for a search in sorted entries.

A chunk of values takes each step together, so their loads overlap. They search only between the places of
the least and the greatest of them, which leaves few steps for values that lie close or are sorted.
"""

from __future__ import annotations

from inloco._base.dtypes import BOOL, INT64
from inloco._base.symbolic import extent_of, loop_variable
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.bisection import Bisection
from inloco._schedule.cpu import walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term

# A guess at the operations that one search takes.
_SEARCH_WORK = 32


class _Search:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter, self.opaque, self.stores = Emitter(machine), opaque, stage.stores
        self.builder, self.bisection = self.emitter.builder, Bisection(self.emitter, opaque)
        *self.outer, self.vector = stage.variables or [loop_variable("value", 1)]
        self.dtype, self.lanes = opaque.operands[1].dtype, machine.vector_bytes // INT64.itemsize
        self.values, self.places = (
            self.builder.scratch(walking.CHUNK * each.itemsize) for each in (self.dtype, INT64)
        )

    def schedule(self) -> Schedule:
        emitter, builder = self.emitter, self.builder
        with walking.each_chunk(emitter, self.outer, self.vector) as (scope, span):
            least, greatest, has_nan = self._list_values(scope, span)
            if self.dtype.kind == "f":
                with builder.when(has_nan, rare=True):
                    entries = emitter.parameter(extent_of(self.opaque.bound[0]))
                    self._search(scope, span, builder.constant(0), entries, may_be_nan=True)
            with builder.when(~has_nan):
                low, high = (self.bisection.place(scope, each) for each in (least, greatest))
                self._search(scope, span, low, builder.greater(high - low, 0), may_be_nan=False)

            def finish(lanes: Lanes) -> None:
                inner, offset = scope.spreading(lanes), (lanes.first - span[0]) * INT64.itemsize
                inner.values[self.opaque] = builder.load(self.places, offset, INT64, lanes.count)
                emitter.store(inner, self.stores)

            walking.each_vector(emitter, self.vector, span, self.lanes, finish)
        work = cost.work(self.stores) + _SEARCH_WORK * walking.setting_count([*self.outer, self.vector])
        return emitter.finish(walking.chunk_count(self.outer, self.vector), work)

    def _list_values(self, scope: Scope, span: tuple[Value, Value]) -> tuple[Value, Value, Value]:
        """Gives the least, the greatest, and whether one is NaN. Idle lanes repeat the first value."""
        emitter, builder, term = self.emitter, self.builder, self.opaque.operands[1]
        first = emitter.value(term.plain, scope.having(self.vector, span[0]))
        least, greatest = (builder.variable(builder.coerce(first, self.dtype, self.lanes)) for _ in range(2))
        is_nan = builder.variable(builder.constant(False, BOOL, self.lanes))

        def collect(lanes: Lanes) -> None:
            values = builder.coerce(emitter.value(term, scope.spreading(lanes)), self.dtype, lanes.count)
            if lanes.active is not None:
                values = builder.select(builder.first_lanes(lanes.active, lanes.count, INT64), values, first)
            builder.store(self.values, (lanes.first - span[0]) * self.dtype.itemsize, values)
            least.set(builder.lesser(least.get(), values))
            greatest.set(builder.greater(greatest.get(), values))
            is_nan.set(is_nan.get() | values.differs(values))

        walking.each_vector(emitter, self.vector, span, self.lanes, collect)
        extremes = builder.fold(least.get(), builder.lesser), builder.fold(greatest.get(), builder.greater)
        return *extremes, builder.any(is_nan.get())

    def _search(
        self, scope: Scope, span: tuple[Value, Value], low: Value, length: Value, may_be_nan: bool
    ) -> None:
        builder, count = self.builder, span[1] - span[0]
        with builder.loop(0, count, self.lanes) as at:
            builder.store(self.places, at * INT64.itemsize, builder.coerce(low, INT64, self.lanes))
        with builder.loop(0, self.bisection.steps(length)) as step, builder.loop(0, count, self.lanes) as at:
            inner = scope.spreading(Lanes(self.vector, span[0] + at, self.lanes))
            places = builder.load(self.places, at * INT64.itemsize, INT64, self.lanes)
            values = builder.load(self.values, at * self.dtype.itemsize, self.dtype, self.lanes)
            places = self.bisection.advanced(inner, places, length >> step, values, may_be_nan)
            builder.store(self.places, at * INT64.itemsize, places)


def schedule_search(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Search(stage, opaque, machine).schedule()
