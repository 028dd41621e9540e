"""The CPU schedule for running totals. Each is taken strictly in order, so it has the bits of NumPy's."""

from __future__ import annotations

import math
from dataclasses import dataclass

from inloco._base.dtypes import DType
from inloco._base.symbolic import Symbol, extent_of, loop_variable
from inloco._kernel import arithmetic
from inloco._kernel.ir import Buffer, Value
from inloco._kernel.machine import Machine
from inloco._schedule import cost, walking
from inloco._schedule.addresses import Schedule
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, walk

# Adding to -0 keeps the sign of a first element that is a zero.
_STARTS = {"add": -0.0, "multiply": 1, "logaddexp": -math.inf, "maximum": 0}


@dataclass(frozen=True)
class _Total:
    """A term whose value is the running total of its first operand."""

    term: Term
    operation: str
    buffer: Buffer

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    def start(self, emitter: Emitter, lanes: int = 1) -> Value:
        number = _STARTS[self.operation]
        return emitter.builder.constant(number if self.dtype.kind == "f" else int(number), self.dtype, lanes)

    def combine(self, total: Value, value: Value) -> Value:
        def compute(operation: str, *operands: Value) -> Value:
            return arithmetic.compute(operation, operands, self.dtype, self.dtype)

        if self.operation != "logaddexp":
            return compute(self.operation, total, value)
        high, low = compute("maximum", total, value), compute("minimum", total, value)
        return total.builder.select(abs(high).equals(math.inf), high, high + compute("softplus", low - high))


class _Scan:
    def __init__(self, stage: Stage, whole: Term, machine: Machine) -> None:
        self.emitter, self.stores = Emitter(machine), stage.stores
        self.builder = self.emitter.builder
        operation, axis = whole.detail.settings
        along = whole.integers[axis]
        self.along = along if isinstance(along, Symbol) else loop_variable("along", 1)
        *others, self.vector = stage.variables or [self.along]
        self.outer = [each for each in others if each != along]
        self.lanes = cost.lane_count(stage.stores, self.vector, machine)
        # A checked run also carries the worst kind of value that it has met.
        carried = [(each, each.detail) for each in walk(stage.stores) if each.kind == "segment"]
        self.totals = [
            _Total(each, how, self.builder.scratch(walking.CHUNK * each.dtype.itemsize))
            for each, how in [(whole, operation), *carried]
        ]

    def _given(self, total: _Total, scope: Scope) -> Value:
        value = self.emitter.value(total.term.operands[0], scope)
        return self.builder.coerce(value, total.dtype, self.lanes)

    def across_rows(self) -> None:
        """Each lane has a row of its own, and a chunk's totals wait on the stack."""
        emitter, builder = self.emitter, self.builder
        with walking.each_chunk(emitter, self.outer, self.vector) as (scope, span):
            for total in self.totals:
                with builder.loop(0, span[1] - span[0], self.lanes) as first:
                    builder.store(
                        total.buffer, first * total.dtype.itemsize, total.start(emitter, self.lanes)
                    )

            def advance(lanes: Lanes) -> None:
                inner = scope.having(self.along, position).spreading(lanes)
                for total in self.totals:
                    offset = (lanes.first - span[0]) * total.dtype.itemsize
                    before = builder.load(total.buffer, offset, total.dtype, self.lanes)
                    inner.values[total.term] = total.combine(before, self._given(total, inner))
                    builder.store(total.buffer, offset, inner.values[total.term])
                emitter.store(inner, self.stores)

            with builder.loop(0, emitter.parameter(extent_of(self.along))) as position:
                walking.each_vector(emitter, self.vector, span, self.lanes, advance)

    def within_rows(self) -> None:
        """The work before and after is done in vectors, and the totals lane by lane."""
        emitter, builder = self.emitter, self.builder
        with walking.each_setting(emitter, self.outer) as scope:
            running = [builder.variable(total.start(emitter)) for total in self.totals]

            def advance(lanes: Lanes) -> None:
                inner = scope.spreading(lanes)
                for total, latest in zip(self.totals, running, strict=True):
                    buffer, size = total.buffer, total.dtype.itemsize
                    builder.store(buffer, 0, self._given(total, inner))
                    with builder.loop(0, self.lanes if lanes.active is None else lanes.active) as lane:
                        latest.set(
                            total.combine(latest.get(), builder.load(buffer, lane * size, total.dtype))
                        )
                        builder.store(buffer, lane * size, latest.get())
                    inner.values[total.term] = builder.load(buffer, 0, total.dtype, self.lanes)
                emitter.store(inner, self.stores)

            emitter.whole_then_partial(self.along, self.lanes, advance)


def schedule_scan(stage: Stage, whole: Term, machine: Machine) -> Schedule:
    scan, work = _Scan(stage, whole, machine), cost.work(stage.stores)
    if scan.vector == scan.along:
        scan.within_rows()
        return scan.emitter.finish(walking.setting_count(scan.outer), 4 * work)
    scan.across_rows()
    return scan.emitter.finish(walking.chunk_count(scan.outer, scan.vector), work)
