"""Threads that share a row of work, and join their parts in a tree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from inloco._base.symbolic import Integer, Symbol, ceiling_divide, product
from inloco._kernel import conversion
from inloco._kernel.ir import Buffer, Operand, Value
from inloco._schedule.accumulator import Accumulator
from inloco._schedule.gates import gate_of
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents, power_of_two
from inloco._schedule.gpu.strides import runs_along
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Term, typical

Combine = Callable[[Value, Value], Value]
# The branches of a node in the tree. A load from shared memory costs far less than a wait for the group.
_RADIX = 16
# The threads whose accesses a GPU joins.
WARP = 32
# What a member takes alone before the subgroup joins its parts.
_MEMBER_ELEMENTS = 4
# With fewer rows than this a GPU has threads to spare, so each row gets all it can use.
_FEW_ROWS = 64


class Subgroups:
    """A group as subgroups of `size` threads. Its methods wait for the whole group, so all must call them.

    Neighbouring threads should touch neighbouring memory. They are members of one subgroup, or if the
    subgroups are `interleaved`, like members of neighbouring subgroups.
    """

    def __init__(self, emitter: GroupEmitter, size: int, interleaved: bool = False) -> None:
        self.emitter, self.builder, self.size = emitter, emitter.builder, size
        self.count = GROUP_SIZE // size
        self._spacing = self.count if interleaved else 1
        slow, fast = emitter.unravel(emitter.thread, (0, self.count if interleaved else size))
        self.number, self.member = (fast, slow) if interleaved else (slow, fast)
        self._board: Buffer | None = None

    def group_count(self, sizes: Sequence[Integer]) -> Integer:
        return ceiling_divide(product(sizes), self.count)

    def row(self, sizes: Sequence[Integer | Value]) -> tuple[list[Value], Value]:
        """This subgroup's position in a box of rows, and whether it has one. If not, it repeats the last."""
        flat = self.emitter.group * self.count + self.number
        total = reduce(Value.__mul__, map(self.emitter.size, sizes), self.builder.constant(1))
        return self.emitter.unravel(self.builder.lesser(flat, total - 1), sizes), flat < total

    @contextmanager
    def each(self, start: Operand, stop: Value) -> Iterator[Value]:
        """This member's share of a range."""
        with self.builder.loop(self.member + start, stop, self.size) as counter:
            yield counter

    def post(self, value: Value) -> Callable[[Operand], Value]:
        """Shows `value` to the subgroup. The result reads any member's, until the next post."""
        builder, stored = self.builder, conversion.to_memory(value)
        board = self._board = self._board or builder.shared(8 * GROUP_SIZE)
        size = stored.dtype.itemsize
        builder.synchronise()
        builder.store(board, self.emitter.thread * size, stored)
        builder.synchronise()

        def read(member: Operand) -> Value:
            thread = self.emitter.thread + (member - self.member) * self._spacing
            return conversion.from_memory(builder.load(board, thread * size, stored.dtype), value.dtype)

        return read

    def fold(self, value: Value, combine: Combine) -> Value:
        """The members' values combined. Each member gets the same bits."""
        width = self.size
        while width > 1:
            read, left = self.post(value), max(width // _RADIX, 1)
            first = self.member & (left - 1)
            parts = [read(first + distance) for distance in range(0, width, left)]
            while len(parts) > 1:
                parts = list(map(combine, parts[::2], parts[1::2]))
            value, width = parts[0], left
        return value

    def reduce(self, reduction: Term, scope: Scope, start: Operand, stop: Value) -> Value:
        """A "reduce" or "segment" term, over a range of its variables counted as one."""
        emitter, steps = self.emitter, product(extents(reduction.bound)) // self.size
        total = Accumulator(self.builder, reduction.detail, reduction.dtype, 1, steps)
        if gate := gate_of(reduction):
            stop = self.builder.select(emitter.value(gate, scope), stop, start)
        with self.each(start, stop) as flat:
            total.take(emitter.value(reduction.operands[0], emitter.at(scope, reduction.bound, flat)))
        return self.fold(total.result(), total.combine)

    def scan(self, value: Value, combine: Combine) -> Value:
        """This member's value combined with those of all before it."""
        builder = self.builder
        if self.size == 1:
            return value
        total = builder.variable(value)
        with builder.loop(0, self.size.bit_length() - 1) as level:
            partner = self.member - (builder.constant(1) << level)
            earlier = self.post(total.get())(builder.greater(partner, 0))
            total.set(builder.select(partner >= 0, combine(earlier, total.get()), total.get()))
        return total.get()


def subgroups_for(
    emitter: GroupEmitter, roots: Sequence[Term], rows: Sequence[Symbol], along: Sequence[Symbol]
) -> Subgroups:
    """Subgroups for `roots`, whose members share out `along`."""
    length, count = (math.prod(map(typical, extents(each))) for each in (along, rows))
    if rows and along and not runs_along(roots, along[-1], rows[-1]):
        size = GROUP_SIZE // power_of_two(count, 1, WARP)
        return Subgroups(emitter, size if length >= _MEMBER_ELEMENTS * size else 1, interleaved=True)
    share = 1 if count < _FEW_ROWS else _MEMBER_ELEMENTS
    return Subgroups(emitter, power_of_two(length // share, 1, GROUP_SIZE))
