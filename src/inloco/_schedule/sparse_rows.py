"""Walking the rows of a sparse matrix, and sharing them among threads by their entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from inloco._base.dtypes import INT64
from inloco._base.symbolic import Integer, Symbol, ceiling_divide, extent_of, loop_variable, product
from inloco._kernel.ir import Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term, variable_or_unit

# Entries in one unit of work.
UNIT_ENTRIES = 64
# Starting and finishing a row costs about as much as this many entries.
_ROW_ENTRIES = 4


class Rows:
    """The rows of all members, numbered on end. `variables` are the member, if any, and the row."""

    def __init__(
        self, emitter: Emitter, start: Term, stop: Term, variables: Sequence[Symbol], entries: Integer
    ) -> None:
        self._emitter, self._start, self._stop = emitter, start, stop
        *self.members, self.row = variables or [loop_variable("row", 1)]
        self.count = product(map(extent_of, variables))
        self.entries = entries
        # The length of the line on which entries and rows are laid out for sharing.
        self.load = entries + self.count * _ROW_ENTRIES

    @property
    def units(self) -> Integer:
        return ceiling_divide(self.load, UNIT_ENTRIES)

    def span(self, scope: Scope) -> tuple[Value, Value]:
        """The entries of the row that `scope` is at."""
        start, stop = (self._emitter.value(each, scope).convert(INT64) for each in (self._start, self._stop))
        return start, stop

    def at(self, scope: Scope, number: Value) -> Scope:
        if not self.members:
            return scope.having(self.row, number)
        length = self._emitter.parameter(extent_of(self.row))
        return scope.having(self.members[0], number / length).having(self.row, number % length)

    def first_from(self, scope: Scope, position: Value, row_entries: int = _ROW_ENTRIES) -> Value:
        """The first row that begins at or after `position`; the count of rows if there is none."""
        builder, count = self._emitter.builder, self._emitter.parameter(self.count)
        low, high = builder.variable(builder.constant(0)), builder.variable(count)
        with builder.loop(0, 64), builder.when(low.get() < high.get()):
            middle = (low.get() + high.get()) >> 1
            is_before = self.span(self.at(scope, middle))[0] + middle * row_entries < position
            low.set(builder.select(is_before, middle + 1, low.get()))
            high.set(builder.select(is_before, high.get(), middle))
        return low.get()

    def holding(self, scope: Scope, entry: Value) -> Value:
        return self.first_from(scope, entry + 1, 0) - 1

    def share(self, scope: Scope, begin: Value, end: Value) -> tuple[Value, Value]:
        """The rows that begin within the given units."""
        return self.first_from(scope, begin * UNIT_ENTRIES), self.first_from(scope, end * UNIT_ENTRIES)

    @contextmanager
    def by_member(self, scope: Scope, first: Value, last: Value) -> Iterator[tuple[Scope, Value, Value]]:
        """Each member that has rows from `first` up to `last`, and the range of its own row variable."""
        if not self.members:
            yield scope.nested(), first, last
            return
        builder, length = self._emitter.builder, self._emitter.parameter(extent_of(self.row))
        with builder.loop(first / length, (last + length - 1) / length) as member:
            passed = member * length
            low, high = builder.greater(first - passed, 0), builder.lesser(last - passed, length)
            yield scope.having(self.members[0], member), low, high


def rows_of_entries(emitter: Emitter, opaque: Term) -> tuple[Symbol, Rows]:
    """For a primitive with a result for each entry: the entry's variable, and the rows of its pattern."""
    (entry,), (start, stop) = opaque.integers, opaque.operands[:2]
    entry = variable_or_unit(entry, "entry")
    # Fusion numbers its variables in order, so the member sorts before the row.
    variables = sorted(start.free, key=lambda each: (len(each.name), each.name))
    return entry, Rows(emitter, start, stop, variables, extent_of(entry))
