"""The CPU schedule for non-maximum suppression.

The candidates are ranked. Each in turn meets the boxes kept so far, a vector of them at a time.
"""

from __future__ import annotations

from inloco._base.dtypes import BOOL
from inloco._base.target import Machine
from inloco._kernel.ir import Value
from inloco._schedule.addresses import Schedule
from inloco._schedule.boxes import Box
from inloco._schedule.cpu.ranking import RECORD_BYTES, RankedRows
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term


class _Suppression(RankedRows):
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        super().__init__(stage, opaque, machine)
        _, self.is_candidate, *self.edges, self.threshold, kept, _ = opaque.operands
        self.is_inclusive, self.edge_type = opaque.detail.settings[2], self.threshold.dtype
        self.box_lanes = machine.vector_bytes // self.edge_type.itemsize
        own = self.builder.kernel.begin * self.emitter.parameter(opaque.integers[-2])
        self.kept = self.builder.moved(self.emitter.buffer(kept.detail), own)

    def row(self, scope: Scope) -> None:
        builder, wanted = self.builder, self.emitter.parameter(self.count)
        candidates, threshold = self._rank_candidates(scope), self.emitter.value(self.threshold, scope)
        seen, taken = (builder.variable(builder.constant(0)) for _ in range(2))
        with builder.loop_while(lambda: (seen.get() < candidates) & (taken.get() < wanted)):
            position = self.record(seen.get()) & self.position_mask
            box = Box.of(self.emitter.values(self.edges, scope.having(self.position, position)))
            is_covered = self._is_covered(box, taken.get(), threshold)
            # The next box overwrites one that is covered.
            builder.store(self.list, taken.get() * RECORD_BYTES, position)
            for place, field in zip(self._places(taken.get()), box, strict=True):
                builder.store(self.kept, place, field)
            taken.set(builder.select(is_covered, taken.get(), taken.get() + 1))
            seen.set(seen.get() + 1)
        with builder.loop(taken.get(), wanted) as rank:
            builder.store(self.list, rank * RECORD_BYTES, builder.constant(-1))
        self.store(scope, lambda positions: positions)

    def _rank_candidates(self, scope: Scope) -> Value:
        """Gives their number."""
        builder, end = self.builder, self.builder.variable(self.builder.constant(0))

        def collect(lanes: Lanes) -> None:
            passes, scores = (
                builder.coerce(each, each.dtype, lanes.count)
                for each in self.emitter.values([self.is_candidate, self.operand], scope.spreading(lanes))
            )
            with builder.when(builder.any(passes := self.live(passes, lanes))):
                self.append(self.list, end, self.records(self.order.key(scores), lanes), passes)

        self.emitter.whole_then_partial(self.position, self.lanes, collect)
        self.sort_records(scope, count := end.get() / RECORD_BYTES)
        return count

    def _places(self, number: Value) -> list[Value]:
        """Those of a kept box's fields. A vector of each field follows one of the field before."""
        lane, lanes = number & (self.box_lanes - 1), self.box_lanes
        first = (number - lane) * len(Box._fields) + lane
        return [(first + field * lanes) * self.edge_type.itemsize for field in range(len(Box._fields))]

    def _is_covered(self, box: Box, taken: Value, threshold: Value) -> Value:
        builder, dtype, lanes = self.builder, self.edge_type, self.box_lanes
        met = builder.variable(builder.constant(0))
        is_covered = builder.variable(builder.constant(False, BOOL))
        with builder.loop_while(lambda: (met.get() < taken) & ~is_covered.get()):
            kept = Box(*(builder.load(self.kept, place, dtype, lanes) for place in self._places(met.get())))
            exists = builder.first_lanes(builder.lesser(taken - met.get(), lanes), lanes, dtype)
            is_covered.set(builder.any(kept.covers(box, threshold, self.is_inclusive) & exists))
            met.set(met.get() + lanes)
        return is_covered.get()


def schedule_suppression(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Suppression(stage, opaque, machine).schedule()
