"""A stable sort of rows of keys on a GPU, and the schedule for ranking.

A first pass sorts blocks: each thread counts the keys that come before its own. Each further pass merges
neighbouring runs, where a thread finds its key's place by a binary search of the other run.
"""

from __future__ import annotations

from collections.abc import Callable

from inloco._base.dtypes import INT64, DType
from inloco._base.symbolic import (
    Integer,
    ceiling_divide,
    extent_of,
    is_counted,
    product,
    step,
    total,
)
from inloco._base.target import Machine
from inloco._kernel.ir import Buffer, Value
from inloco._schedule.addresses import PASS, Schedule
from inloco._schedule.gpu.groups import GROUP_SIZE, GroupEmitter, extents, group_count, power_of_two
from inloco._schedule.gpu.subgroups import Subgroups
from inloco._schedule.keys import Order
from inloco._schedule.scope import Scope
from inloco._schedule.stage import Stage, Term, variable_or_unit

# The lists of a longer row would take terabytes, and be refused when they are allocated.
_LONGEST_ROW = 1 << 36


class Sorter:
    """Sorts the least `wanted` keys of each row. `lists` has room for two lists of records.

    A record is a key and its position, both of `dtype`.
    """

    def __init__(
        self,
        emitter: GroupEmitter,
        lists: Buffer,
        dtype: DType,
        rows: Integer,
        length: Integer,
        wanted: Integer,
    ) -> None:
        self.emitter, self.builder, self._lists, self._dtype = emitter, emitter.builder, lists, dtype
        self._rows, self._length, self._wanted = rows, length, wanted
        self.list_bytes = rows * length * 2 * dtype.itemsize
        longest = length if isinstance(length, int) else _LONGEST_ROW
        self._block = power_of_two(longest, 1, GROUP_SIZE)
        levels = range(((longest - 1) // self._block).bit_length())
        # For each level of merges, 1 if the rows are long enough to need it.
        self._merges = [step(length - 1 - (self._block << level)) for level in levels]

    def passes(self, key: Callable[[Value, Value], Value], later: int) -> list[Integer]:
        """Emits the passes, which `later` others follow. `key` takes a row and a position."""
        emitter, first = self.emitter, later + len(self._merges)
        groups = self._sort_blocks(key, emitter.parameter(PASS).equals(first))
        if self._merges:
            level = (first - 1) - emitter.parameter(PASS)
            with self.builder.when((level >= 0) & (level < len(self._merges))):
                self._merge(level)
        return [groups, *(group_count((self._rows, self._length)) * each for each in self._merges)]

    def sorted(self, row: Value, rank: Value) -> tuple[Value, Value]:
        """A key and its position, after those passes."""
        key, position = self._read(self.emitter.parameter(total(self._merges) % 2), row, rank)
        return key, position.convert(INT64)

    def _place(self, which: Value, row: Value, index: Value) -> Value:
        rows, length = map(self.emitter.parameter, (self._rows, self._length))
        return ((which * rows + row) * length + index) * (2 * self._dtype.itemsize)

    def _read(self, which: Value, row: Value, index: Value) -> tuple[Value, Value]:
        place, load = self._place(which, row, index), self.builder.load
        return load(self._lists, place, self._dtype), load(
            self._lists, place + self._dtype.itemsize, self._dtype
        )

    def _write(self, which: Value, row: Value, index: Value, key: Value, position: Value) -> None:
        place = self._place(which, row, index)
        self.builder.store(self._lists, place, key)
        self.builder.store(self._lists, place + self._dtype.itemsize, position.convert(self._dtype))

    def _sort_blocks(self, key: Callable[[Value, Value], Value], is_due: Value) -> Integer:
        builder, subgroups = self.builder, Subgroups(self.emitter, self._block)
        # Every pass divides by the number of blocks, also those of a scatter that data leaves no values.
        is_empty = step(-self._length) if is_counted(self._length) else 0
        sizes = self._rows, ceiling_divide(self._length, self._block) + is_empty
        (row, block), is_live = subgroups.row(sizes)
        first = block * self._block
        count = builder.lesser(self.emitter.parameter(self._length) - first, self._block)
        is_real = is_due & is_live & (subgroups.member < count)
        own = builder.variable(builder.constant(0, self._dtype))
        with builder.when(is_real):
            own.set(key(row, first + subgroups.member))
        read = subgroups.post(own.get())
        with builder.when(is_real):
            rank = builder.variable(builder.constant(0))
            with builder.loop(0, count) as member:
                other = read(member)
                is_before = (other < own.get()) | (other.equals(own.get()) & (member < subgroups.member))
                rank.set(rank.get() + is_before.convert(INT64))
            self._write(builder.constant(0), row, first + rank.get(), own.get(), first + subgroups.member)
        return subgroups.group_count(sizes)

    def _merge(self, level: Value) -> None:
        """A run keeps only its first `wanted` records."""
        emitter, builder = self.emitter, self.builder
        width, which = builder.constant(self._block) << level, level & 1
        length, wanted = map(emitter.parameter, (self._length, self._wanted))
        with emitter.each_position((self._rows, self._length)) as (row, index):
            rank = index & (width - 1)
            with builder.when(rank < wanted):
                key, position = self._read(which, row, index)
                other = (index - rank) ^ width
                count = builder.lesser(length - other, builder.lesser(width, wanted))
                before = builder.variable(builder.constant(0))
                with builder.loop(0, level + self._block.bit_length()) as halving:
                    trial = before.get() + (width >> halving)
                    with builder.when(trial <= count):
                        met = self._read(which, row, other + trial - 1)[0]
                        is_before = (met < key) | (met.equals(key) & (other < index))
                        before.set(builder.select(is_before, trial, before.get()))
                with builder.when(rank + before.get() < wanted):
                    start = index & ~(2 * width - 1)
                    self._write(which ^ 1, row, start + rank + before.get(), key, position)


def schedule_ranking(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    """Also for a sort, which reads its operand again at each position."""
    emitter, (operand, lists), (position,) = GroupEmitter(machine), opaque.operands, opaque.bound
    axis, descending = opaque.detail.settings
    rank, order = variable_or_unit(opaque.integers[axis], "rank"), Order(operand.dtype, descending)
    rows = [each for each in stage.variables if each != rank]
    sizes, buffer = (product(extents(rows)), extent_of(rank)), emitter.buffer(lists.detail)
    sorter = Sorter(emitter, buffer, order.key_type, sizes[0], extent_of(position), sizes[1])

    def element(row: Value, index: Value) -> Value:
        return emitter.value(operand, emitter.at(Scope(), rows, row).having(position, index))

    sorting = sorter.passes(lambda row, index: order.key(element(row, index)), later=1)
    with emitter.in_pass(0), emitter.each_position(sizes) as (row, index):
        scope, found = emitter.at(Scope(), rows, row).having(rank, index), sorter.sorted(row, index)[1]
        scope.values[opaque] = element(row, found) if opaque.detail.name == "sort" else found
        emitter.store(scope, stage.stores)
    return emitter.launched(*sorting, group_count(sizes))
