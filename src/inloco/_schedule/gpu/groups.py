"""Writing a kernel that groups of threads run. A unit of work is a group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from inloco._base.dtypes import INT64, UINT64
from inloco._base.symbolic import Integer, Symbol, ceiling_divide, extent_of, product
from inloco._base.target import Machine
from inloco._graph.elements import identity_of
from inloco._kernel import arithmetic
from inloco._kernel.ir import Value
from inloco._schedule.addresses import PASS, Pass, Schedule
from inloco._schedule.emitter import Emitter
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term

# The most that every maker's GPUs allow.
GROUP_SIZE = 256


def power_of_two(count: int, least: int, most: int) -> int:
    """The first that is not below `count`, within limits."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def extents(variables: Sequence[Symbol]) -> list[Integer]:
    return list(map(extent_of, variables))


def group_count(sizes: Sequence[Integer]) -> Integer:
    """For a thread to each position in a box."""
    return ceiling_divide(product(sizes), GROUP_SIZE)


class GroupEmitter(Emitter):
    """Left to itself, a thread takes a reduction alone and in order, as the rare path of a check must."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.group, self.thread = self.builder.place_in_grid(GROUP_SIZE)

    def launched(self, *groups: Integer, workspace: Integer = 0) -> Schedule:
        """The schedule, with a pass for each count of groups."""
        passes = tuple(Pass(count, 0) for count in groups)
        return replace(self.finish(0, 0), passes=passes, workspace=workspace)

    def in_pass(self, to_come: int) -> AbstractContextManager[None]:
        return self.builder.when(self.parameter(PASS).equals(to_come))

    def size(self, size: Integer | Value) -> Value:
        return size if isinstance(size, Value) else self.parameter(size)

    def unravel(self, flat: Value, sizes: Sequence[Integer | Value]) -> list[Value]:
        position = []
        for size in reversed(sizes[1:]):
            length = self.size(size)
            quotient = (flat.bitcast(UINT64) / length.bitcast(UINT64)).bitcast(INT64)
            position.append(flat - quotient * length)
            flat = quotient
        return [flat, *reversed(position)][: len(sizes)]

    def at(self, scope: Scope, variables: Sequence[Symbol], flat: Value) -> Scope:
        return scope.having_all(variables, self.unravel(flat, extents(variables)))

    @contextmanager
    def each_position(self, sizes: Sequence[Integer]) -> Iterator[list[Value]]:
        """A thread to each position in a box, with neighbours along the last axis."""
        flat = self.group * GROUP_SIZE + self.thread
        with self.builder.when(flat < self.parameter(product(sizes))):
            yield self.unravel(flat, sizes)

    @contextmanager
    def each_setting(self, variables: Sequence[Symbol]) -> Iterator[Scope]:
        with self.each_position(extents(variables)) as position:
            yield Scope().having_all(variables, position)

    def _reduce(self, term: Term, scope: Scope) -> Value:
        return self._reduce_in_order(term, scope)

    def _segment(self, term: Term, scope: Scope) -> Value:
        builder, dtype, (variable,), body = self.builder, term.dtype, term.bound, term.operands[0]
        start, stop = (self.value(each, scope).convert(INT64) for each in term.operands[1:])
        result = builder.variable(builder.constant(identity_of(term.detail, dtype), dtype))
        self.hoist([body], scope)
        with builder.loop(start, stop) as entry:
            value = self.value(body, scope.having(variable, entry))
            result.set(arithmetic.compute(term.detail, [result.get(), value], dtype, dtype))
        return result.get()
