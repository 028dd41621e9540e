"""The CPU schedule for a scatter that accumulates.

Three passes: the base goes to scratch memory, the values join it there, and the epilogue reads it.
Values can meet only along variables that their place does not name; those run in order on one thread.
Where their order is free, each piece of them has a copy of the totals, and the last pass joins those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from inloco._base.symbolic import Integer, Symbol, extent_of
from inloco._base.target import Machine
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.addresses import PASS, Pass, Schedule
from inloco._schedule.cpu import walking
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import ACCUMULATION_WAYS, Stage, Term, is_lookup

# The values that vectors compute ahead, before they join their totals one by one.
_BLOCK = 32
# In instructions for each value. Less work than this does not pay for the detour through vectors.
_SCALAR_WORK = 8


class _Accumulation:
    def __init__(self, stage: Stage, opaque: Term, machine: Machine) -> None:
        self.stage, self.opaque, self.dtype = stage, opaque, opaque.dtype
        self.emitter = emitter = Emitter(machine)
        self.builder, (self.base, self.own, self.value, self.target, *self.positions) = (
            emitter.builder,
            opaque.operands,
        )
        self.totals = emitter.buffer(self.own.detail)
        self.pieces, self.ways, self.room = opaque.integers[-3:]
        self.swept = [each for each in opaque.bound if not is_lookup(each)]
        # A single value needs no pieces.
        self.copies = self.pieces * self.ways if self.swept else 1
        self.lookups = opaque.bound[len(self.swept) :]
        self.lanes = machine.vector_bytes // max(self.dtype.itemsize, 4)

    def schedule(self) -> Schedule:
        builder, which = self.builder, self.emitter.parameter(PASS)
        with builder.when(which.equals(2)):
            units = self._each_total(self._copy)
        with builder.when(which.equals(1)):
            joining_units = self._join_all()
        with builder.when(which.equals(0)):
            self._each_total(self._finish)
        work = cost.work([self.base, self.own])
        joining_work = 8 * walking.setting_count(self.swept) + cost.work([self.value, *self.positions])
        return self.emitter.finish(
            units, work * self.copies, Pass(units, work), Pass(joining_units, joining_work)
        )

    def _combined(self, left: Value, right: Value) -> Value:
        return arithmetic.compute(self.opaque.detail.settings, [left, right], self.dtype, self.dtype)

    def _copy(self, scope: Scope) -> None:
        self.emitter.write(self.totals, self.own.integers[0], self.emitter.value(self.base, scope), scope)

    def _finish(self, scope: Scope) -> None:
        emitter, builder = self.emitter, self.builder
        total = builder.variable(emitter.value(self.own, scope))
        if self.copies != 1:
            with builder.loop(1, emitter.parameter(self.copies)) as number:
                total.set(self._combined(total.get(), self._read(self._copy_at(number), self.own, scope)))
        scope.values[self.opaque] = total.get()
        emitter.store(scope, self.stage.stores)

    def _copy_at(self, number: Value) -> Buffer:
        return self.builder.moved(self.totals, number * self.emitter.parameter(self.room))

    def _read(self, totals: Buffer, place: Term, scope: Scope) -> Value:
        return self.emitter.read(totals, place.integers[0], place, scope)

    def _join(self, totals: Buffer, scope: Scope, computed: Sequence[Value] = ()) -> None:
        given, *found = computed or self.emitter.values([self.value, *self.positions], scope)
        scope = scope.having_all(self.lookups, found)
        total = self._combined(self._read(totals, self.target, scope), given)
        self.emitter.write(totals, self.target.integers[0], total, scope)

    def _join_all(self) -> Integer:
        """Gives the count of work units."""
        emitter, builder = self.emitter, self.builder
        ordered = [each for each in self.swept if each not in self.target.free]
        shared = [each for each in self.swept if each not in ordered]
        if not ordered or self.swept[-1] in shared:
            return self._walk(shared, ordered, lambda scope: self._join(self.totals, scope))
        if self.copies == 1:
            with walking.each_setting(emitter, shared) as scope:
                self._join_range([self.totals] * ACCUMULATION_WAYS, scope, ordered, self._span(ordered[0]))
            return walking.setting_count(shared)
        with builder.loop(builder.kernel.begin, builder.kernel.end) as piece:
            self._join_piece(piece, ordered)
        return self.pieces

    def _join_piece(self, piece: Value, variables: Sequence[Symbol]) -> None:
        builder, sizes = self.builder, (extent_of(variables[0]), self.pieces, self.ways, self.room)
        length, pieces, ways, room = map(self.emitter.parameter, sizes)
        nothing = builder.constant(
            identity_of(self.opaque.detail.settings, self.dtype), self.dtype, self.lanes
        )
        # The very first copy holds the base.
        first, end = builder.greater(piece * ways, 1), (piece + 1) * ways
        with builder.loop(first * room, end * room, self.lanes * self.dtype.itemsize) as offset:
            builder.store(self.totals, offset, nothing)
        copies = [
            self._copy_at(piece * ways + builder.lesser(ways - 1, way)) for way in range(ACCUMULATION_WAYS)
        ]
        self._join_range(copies, Scope(), variables, (length * piece / pieces, length * (piece + 1) / pieces))

    def _span(self, variable: Symbol) -> tuple[Value, Value]:
        return self.builder.constant(0), self.emitter.parameter(extent_of(variable))

    def _join_range(
        self, copies: Sequence[Buffer], scope: Scope, variables: Sequence[Symbol], span: tuple[Value, Value]
    ) -> None:
        """In order, with the first of the variables within `span`."""
        builder, (variable, *inner) = self.builder, variables
        self.emitter.hoist([self.value, *self.positions], scope)
        if inner:
            with builder.loop(*span) as counter:
                self._join_range(copies, scope.having(variable, counter), inner, self._span(inner[0]))
            return
        (start, stop), terms = span, [self.value, *self.positions]
        work = sum(each.cost for each in cost.varying(terms, variable) if each.kind == "map")
        # Both loops leave the same rest to the first copy, lest the bits depend on what has been fused.
        rest = start + ((stop - start) & -_BLOCK)
        if work > _SCALAR_WORK:
            with builder.loop(start, rest, _BLOCK) as first:
                self._join_block(copies, scope, variable, first)
        elif self.ways != 1:
            with builder.loop(start, rest, len(copies)) as first:
                for way, totals in enumerate(copies):
                    self._join(totals, scope.having(variable, first + way))
        else:
            rest = start
        with builder.loop(rest, stop) as counter:
            self._join(copies[0], scope.having(variable, counter))

    def _join_block(self, copies: Sequence[Buffer], scope: Scope, variable: Symbol, first: Value) -> None:
        emitter, builder, terms = self.emitter, self.builder, [self.value, *self.positions]
        lists = {
            each: builder.scratch(_BLOCK * each.dtype.itemsize) for each in terms if variable in each.free
        }
        # Two registers of 32-bit lanes, so that a long chain of steps has others beside it.
        lanes = emitter.machine.vector_bytes // 2
        with builder.loop(0, _BLOCK, lanes) as at:
            inner = scope.spreading(Lanes(variable, first + at, lanes))
            for each, listed in lists.items():
                computed = builder.coerce(emitter.value(each, inner), each.dtype, lanes)
                builder.store(listed, at * each.dtype.itemsize, computed)
        with builder.loop(0, _BLOCK, ACCUMULATION_WAYS) as turn:
            for way, totals in enumerate(copies):
                ready = [
                    builder.load(lists[each], (turn + way) * each.dtype.itemsize, each.dtype)
                    if each in lists
                    else emitter.value(each, scope)
                    for each in terms
                ]
                self._join(totals, scope, ready)

    def _each_total(self, body: Callable[[Scope], None]) -> Integer:
        return self._walk(self.stage.variables, [], body)

    def _walk(
        self, shared: Sequence[Symbol], ordered: Sequence[Symbol], body: Callable[[Scope], None]
    ) -> Integer:
        """Calls `body` with lanes along the last shared variable, and gives the count of work units."""
        emitter = self.emitter
        if not shared:
            with walking.each_setting(emitter, shared) as scope:
                body(scope)
            return 1
        *outer, vector = shared
        with (
            walking.each_chunk(emitter, outer, vector) as (scope, span),
            emitter.scalar_loops(scope, ordered, []) as inner,
        ):
            walking.each_vector(emitter, vector, span, self.lanes, lambda each: body(inner.spreading(each)))
        return walking.chunk_count(outer, vector)


def schedule_accumulation(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    return _Accumulation(stage, opaque, machine).schedule()
