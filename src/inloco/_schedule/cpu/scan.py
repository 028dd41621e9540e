"""The CPU schedule for running totals. Floats are taken in order, so they have the bits of NumPy's."""

from __future__ import annotations

from inloco._base.symbolic import extent_of
from inloco._base.target import Machine
from inloco._kernel.ir import Value, Variable
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit
from inloco._schedule.totals import Total, totals_of

# Up to so many rows go faster one by one than in a partial vector.
_SINGLE_LANES = 3


class _Scan:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.emitter, self.stores = Emitter(machine), stage.stores
        self.builder = self.emitter.builder
        along = opaque.integers[opaque.detail.settings[1]]
        self.along = variable_or_unit(along, "along")
        *others, self.vector = stage.variables or [self.along]
        self.outer = [each for each in others if each != along]
        self.lanes = cost.lane_count(stage.stores, self.vector, machine)
        self.totals = totals_of(stage, opaque)
        self.buffers = {
            each: self.builder.scratch(walking.CHUNK * each.dtype.itemsize) for each in self.totals
        }

    def _given(self, total: Total, scope: Scope) -> Value:
        value = self.emitter.value(total.term.operands[0], scope)
        return self.builder.coerce(value, total.dtype, self.lanes)

    def across_rows(self) -> None:
        """Each lane has a row of its own, and a chunk's totals wait on the stack."""
        emitter, builder = self.emitter, self.builder
        with walking.each_chunk(emitter, self.outer, self.vector) as (scope, span):
            for total in self.totals:
                with builder.loop(0, span[1] - span[0], self.lanes) as first:
                    builder.store(
                        self.buffers[total], first * total.dtype.itemsize, total.start(builder, self.lanes)
                    )

            def advance(lanes: Lanes) -> None:
                inner = scope.having(self.along, position).spreading(lanes)
                for total in self.totals:
                    offset = (lanes.first - span[0]) * total.dtype.itemsize
                    before = builder.load(self.buffers[total], offset, total.dtype, self.lanes)
                    inner.values[total.term] = total.combine(before, self._given(total, inner))
                    builder.store(self.buffers[total], offset, inner.values[total.term])
                emitter.store(inner, self.stores)

            odd = (span[1] - span[0]) & (self.lanes - 1)
            middle = span[1] - builder.select(odd <= _SINGLE_LANES, odd, 0)
            length = emitter.parameter(extent_of(self.along))
            with builder.when(span[0] < middle), builder.loop(0, length) as position:
                walking.each_vector(emitter, self.vector, (span[0], middle), self.lanes, advance)
            with builder.loop(middle, span[1]) as single:
                self._alone(scope.having(self.vector, single))

    def _alone(self, scope: Scope) -> None:
        """One row, without vectors."""
        emitter, builder = self.emitter, self.builder
        running = [builder.variable(total.start(builder)) for total in self.totals]
        with builder.loop(0, emitter.parameter(extent_of(self.along))) as position:
            inner = scope.having(self.along, position)
            for total, latest in zip(self.totals, running, strict=True):
                latest.set(total.combine(latest.get(), emitter.value(total.term.operands[0], inner)))
                inner.values[total.term] = latest.get()
            emitter.store(inner, self.stores)

    def within_rows(self) -> None:
        emitter, builder = self.emitter, self.builder
        with walking.each_setting(emitter, self.outer) as scope:
            running = [builder.variable(total.start(builder)) for total in self.totals]

            def advance(lanes: Lanes) -> None:
                inner = scope.spreading(lanes)
                for total, latest in zip(self.totals, running, strict=True):
                    given = self._given(total, inner)
                    inner.values[total.term] = (
                        self._lane_by_lane(total, given, latest, lanes.active)
                        if total.dtype.kind == "f"
                        else self._by_doubling(total, given, latest)
                    )
                emitter.store(inner, self.stores)

            emitter.whole_then_partial(self.along, self.lanes, advance)

    def _lane_by_lane(self, total: Total, given: Value, latest: Variable, active: Value | None) -> Value:
        builder, buffer, size = self.builder, self.buffers[total], total.dtype.itemsize
        builder.store(buffer, 0, given)
        with builder.loop(0, self.lanes if active is None else active) as lane:
            latest.set(total.combine(latest.get(), builder.load(buffer, lane * size, total.dtype)))
            builder.store(buffer, lane * size, latest.get())
        return builder.load(buffer, 0, total.dtype, self.lanes)

    def _by_doubling(self, total: Total, given: Value, latest: Variable) -> Value:
        """Integers come out the same in any order, so each step can double the lanes that a total covers."""
        builder, lanes = self.builder, self.lanes
        for level in range(lanes.bit_length() - 1):
            first = lanes - (1 << level)
            earlier = builder.shuffle([total.start(builder, lanes), given], range(first, first + lanes))
            given = total.combine(earlier, given)
        totals = total.combine(builder.coerce(latest.get(), total.dtype, lanes), given)
        latest.set(total.combine(latest.get(), builder.extract(given, lanes - 1)))
        return totals


def schedule_scan(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    scan, work = _Scan(stage, opaque, machine), cost.work(stage.stores)
    if scan.vector == scan.along:
        scan.within_rows()
        return scan.emitter.finish(walking.setting_count(scan.outer), 4 * work)
    scan.across_rows()
    return scan.emitter.finish(walking.chunk_count(scan.outer, scan.vector), work)
