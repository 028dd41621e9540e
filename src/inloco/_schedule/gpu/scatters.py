"""The GPU schedules for scatters.

Values that may meet are sorted by their place. One thread then takes all those of a place, in their given
order, so the result has the bits of a serial loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from inloco._base.dtypes import BOOL, INT64
from inloco._base.symbolic import Integer, Symbol, product, substitute, variables_of
from inloco._base.target import Machine
from inloco._kernel import arithmetic
from inloco._kernel.ir import Value
from inloco._schedule.addresses import WORKSPACE, Schedule
from inloco._schedule.gpu.groups import GroupEmitter, extents, group_count
from inloco._schedule.gpu.sorting import Sorter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, is_lookup


class _Meetings:
    """Values over `variables` go to `offset`, in which `lookups` stand for the `positions`."""

    def __init__(
        self,
        emitter: GroupEmitter,
        variables: Sequence[Symbol],
        offset: Integer,
        lookups: Sequence[Symbol],
        positions: Sequence[Term],
    ) -> None:
        self._emitter, self._lookups, self._positions = emitter, lookups, positions
        named, read = variables_of([offset]), frozenset().union(*(each.free for each in positions))
        # Values meet only along variables that their offset does not name.
        self._along = [each for each in variables if each not in named]
        self._rows = [each for each in variables if each in named and each in read]
        self._others = [each for each in variables if each in named and each not in read]
        self._key = substitute(offset, dict.fromkeys(self._others, 0))
        self._sizes = [product(extents(each)) for each in (self._rows, self._along, self._others)]
        rows, self.length, _ = self._sizes
        self.groups = group_count(self._sizes)
        self._sorter = Sorter(emitter, emitter.buffer(WORKSPACE), INT64, rows, self.length, self.length)
        self.workspace = 2 * self._sorter.list_bytes * (self.length != 1)

    def placed(self, scope: Scope) -> Scope:
        return scope.having_all(self._lookups, [self._emitter.value(each, scope) for each in self._positions])

    def sort(self, later: int) -> list[Integer]:
        def key(row: Value, index: Value) -> Value:
            scope = self._emitter.at(self._emitter.at(Scope(), self._rows, row), self._along, index)
            return self._emitter.integer(self._key, self.placed(scope))

        return [] if self.length == 1 else self._sorter.passes(key, later)

    @contextmanager
    def each_rank(self) -> Iterator[Value]:
        """A thread for each value, which it knows by its rank in the sorted order."""
        emitter = self._emitter
        with emitter.each_position(self._sizes) as (self._row, rank, other):
            self._scope = emitter.at(emitter.at(Scope(), self._rows, self._row), self._others, other)
            yield rank

    def at(self, rank: Value) -> Scope:
        index = rank if self.length == 1 else self._sorter.sorted(self._row, rank)[1]
        return self._emitter.at(self._scope, self._along, index)

    def meet(self, rank: Value, other: Value) -> Value:
        """False if there is no `other` rank."""
        builder, length = self._emitter.builder, self._emitter.parameter(self.length)
        if self.length == 1:
            return builder.constant(False, BOOL)
        exists = (other >= 0) & (other < length)
        own, met = (
            self._sorter.sorted(self._row, each)[0] for each in (rank, builder.select(exists, other, rank))
        )
        return exists & own.equals(met)

    def end_of_place(self, rank: Value) -> Value:
        """The first later rank that goes elsewhere."""
        builder = self._emitter.builder
        last, stride = builder.variable(rank), builder.variable(builder.constant(1))
        # The stride doubles up to the first miss and then halves, so a short run takes few looks.
        is_growing = builder.variable(builder.constant(True, BOOL))
        turns = builder.select(self.meet(rank, rank + 1), builder.constant(128), 0)
        with builder.loop(0, turns), builder.when(stride.get() > 0):
            is_hit = self.meet(rank, last.get() + stride.get())
            last.set(builder.select(is_hit, last.get() + stride.get(), last.get()))
            is_growing.set(is_growing.get() & is_hit)
            stride.set(builder.select(is_growing.get(), stride.get() * 2, stride.get() >> 1))
        return last.get() + 1


def schedule_scatter(stage: Stage, machine: Machine) -> Schedule:
    emitter, (store,) = GroupEmitter(machine), stage.stores
    meetings = _Meetings(emitter, stage.variables, store.integers[0], store.bound, store.operands[1:])
    sorting = meetings.sort(later=1)
    with emitter.in_pass(0), meetings.each_rank() as rank:
        scope = meetings.at(rank)
        # A value that loses is still checked.
        value, scope = emitter.value(store.operands[0], scope), meetings.placed(scope)
        with emitter.builder.when(~meetings.meet(rank, rank + 1)):
            emitter.write(emitter.buffer(store.detail), store.integers[0], value, scope)
    return emitter.launched(*sorting, meetings.groups, workspace=meetings.workspace)


def schedule_accumulation(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """After the sort, the base goes to scratch memory, the values join it, and the epilogue reads it."""
    emitter, dtype = GroupEmitter(machine), opaque.dtype
    builder, (base, own, value, target, *positions) = emitter.builder, opaque.operands
    totals, swept = emitter.buffer(own.detail), [each for each in opaque.bound if not is_lookup(each)]
    meetings = _Meetings(emitter, swept, target.integers[0], opaque.bound[len(swept) :], positions)
    sorting = meetings.sort(later=3)
    with emitter.in_pass(2), emitter.each_setting(stage.variables) as scope:
        emitter.write(totals, own.integers[0], emitter.value(base, scope), scope)
    with emitter.in_pass(1), meetings.each_rank() as rank, builder.when(~meetings.meet(rank, rank - 1)):
        scope = meetings.placed(meetings.at(rank))
        total = builder.variable(emitter.value(target, scope))
        with builder.loop(rank, meetings.end_of_place(rank)) as later:
            given = emitter.value(value, meetings.at(later))
            total.set(arithmetic.compute(opaque.detail.settings, [total.get(), given], dtype, dtype))
        emitter.write(totals, target.integers[0], total.get(), scope)
    with emitter.in_pass(0), emitter.each_setting(stage.variables) as scope:
        scope.values[opaque] = emitter.value(own, scope)
        emitter.store(scope, stage.stores)
    everywhere = group_count(extents(stage.variables))
    return emitter.launched(*sorting, everywhere, meetings.groups, everywhere, workspace=meetings.workspace)
