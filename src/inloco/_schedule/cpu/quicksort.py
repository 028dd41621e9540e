"""A routine that sorts a list of signed integers with vectors.

A partition moves a range from one of two lists to the other, and has no branch on the keys. Short ranges
go through a bitonic network in registers. Places in the lists are offsets in bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import INT32, INT64, UINT8, DType
from inloco._base.target import Machine
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value

# From this depth on, a pivot halves the range of the keys. So no input takes over 64 levels more.
_SAMPLED_DEPTH = 40


def sort(
    builder: Builder, dtype: DType, keys: Buffer, spare: Buffer, size: Value, needed: tuple[Value, Value]
) -> None:
    """Sorts the first `size` bytes of `keys`, and changes none after them.

    Only the span that is `needed` comes out right, and a narrow one takes linear time.
    """
    builder.call(_routine(builder.machine, dtype, _SAMPLED_DEPTH), [keys, spare, size, *needed])


def partitioned(vector: Value, is_first: Value) -> Value:
    """The lanes of the mask in their order, then the others. The machine must have `lane_moves`."""
    builder, lanes = vector.builder, vector.lanes
    if lanes == 1:
        return vector
    if builder.machine.lane_moves == "compress":
        others = builder.shuffle([builder.compress(vector, ~is_first, vector)], range(lanes)[::-1])
        return builder.compress(vector, is_first, others)
    words = builder.reinterpret(vector, INT32)
    flags = np.arange(1 << lanes)[:, None] >> np.arange(words.lanes) * lanes // words.lanes & 1
    table = builder.table(np.argsort(-flags, kind="stable").astype(UINT8))
    order = builder.load(table, builder.mask_bits(is_first) * words.lanes, UINT8, words.lanes)
    return builder.reinterpret(builder.permute(words, order.convert(INT32)), vector.dtype)


def true_count(mask: Value) -> Value:
    builder = mask.builder
    return mask.convert(INT64) if mask.lanes == 1 else builder.unary("count_ones", builder.mask_bits(mask))


def _network(vectors: Sequence[Value]) -> list[Value]:
    """A bitonic sort. Its wires are numbered down the columns, so that most steps need no shuffle."""
    builder, rows, lanes = vectors[0].builder, len(vectors), range(vectors[0].lanes)

    def exchanged(row: int, distance: int) -> Value:
        across, partner = distance // rows, row ^ distance % rows
        own, other = vectors[row], vectors[partner]
        if not across:
            return builder.lesser(own, other) if row < partner else builder.greater(own, other)
        other = builder.shuffle([other], [lane ^ across for lane in lanes])
        picks = [lane + len(lanes) * (lane > lane ^ across) for lane in lanes]
        return builder.shuffle([builder.lesser(own, other), builder.greater(own, other)], picks)

    for level in range(1, (rows * len(lanes)).bit_length()):
        for distance in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            vectors = [exchanged(row, distance) for row in range(rows)]
    zipped = [lane + side * len(lanes) for lane in lanes for side in (0, 1)]
    for _ in range(rows.bit_length() - 1):
        vectors = [
            builder.shuffle(vectors[row :: rows // 2], picks)
            for row in range(rows // 2)
            for picks in (zipped[: len(lanes)], zipped[len(lanes) :])
        ]
    return list(vectors)


class _Range(NamedTuple):
    """Keys from `low` to `high` that wait to be sorted: in the spare list if the depth is odd."""

    start: Value
    stop: Value
    depth: Value
    low: Value
    high: Value


_RANGE_BYTES = 8 * len(_Range._fields)


@cache
def _routine(machine: Machine, dtype: DType, sampled_depth: int) -> Kernel:
    return _Quicksort(machine, dtype, sampled_depth).write()


class _Quicksort:
    def __init__(self, machine: Machine, dtype: DType, sampled_depth: int) -> None:
        self.builder = builder = Builder(machine, is_routine=True)
        self.dtype, self.sampled_depth, self.vector_bytes = dtype, sampled_depth, machine.vector_bytes
        self.lanes = machine.vector_bytes // dtype.itemsize
        # The vectors of the largest network. Up to half of them lie past a list's end, in its LIST_SLACK.
        self.rows = 16 if self.lanes == 4 and machine.lane_moves else 8
        self.keys, self.spare = builder.buffer_parameter(), builder.buffer_parameter()
        self.size, self.first, self.last = (builder.integer_parameter() for _ in range(3))
        self.stack = builder.scratch((sampled_depth + 8 * dtype.itemsize + 2) * _RANGE_BYTES)
        self.top = builder.variable(builder.constant(0))

    def write(self) -> Kernel:
        builder = self.builder
        zero, bounds = builder.constant(0), dtypes.integer_range(self.dtype)
        self._push(_Range(zero, self.size, zero, *map(builder.constant, bounds)))
        with builder.loop_while(lambda: self.top.get() > 0):
            self.top.set(top := self.top.get() - _RANGE_BYTES)
            part = _Range(*(builder.load(self.stack, top + at, INT64) for at in range(0, _RANGE_BYTES, 8)))
            is_odd, size = (part.depth & 1).equals(1), part.stop - part.start
            source = builder.moved(builder.either(is_odd, self.spare, self.keys), part.start)
            home = builder.moved(self.keys, part.start)
            with builder.when(size <= self.rows * self.vector_bytes):
                self._sort_short(source, home, size, self.rows)
            with builder.otherwise(), builder.when(~self._copy_if_constant(source, home, size)):
                target = builder.moved(builder.either(is_odd, self.keys, self.spare), part.start)
                pivot = self._pivot(source, part)
                middle = part.start + self._partition(source, target, size, pivot.convert(self.dtype))
                self._push(_Range(middle, part.stop, part.depth + 1, pivot + 1, part.high))
                self._push(_Range(part.start, middle, part.depth + 1, part.low, pivot))
        builder.kernel.needs_few_passes = True
        return builder.kernel

    def _push(self, part: _Range) -> None:
        top = self.top.get()
        for number, field in enumerate(part):
            self.builder.store(self.stack, top + 8 * number, field)
        is_needed = (part.start < part.stop) & (part.start < self.last) & (self.first < part.stop)
        self.top.set(top + is_needed.convert(INT64) * _RANGE_BYTES)

    def _pivot(self, source: Buffer, part: _Range) -> Value:
        """Tukey's ninther. It lies below `high`, so both sides have narrower bounds."""
        builder, size = self.builder, self.dtype.itemsize

        def median(first: Value, second: Value, third: Value) -> Value:
            lesser, greater = builder.lesser(first, second), builder.greater(first, second)
            return builder.greater(lesser, builder.lesser(greater, third))

        # In 65536ths. They are uneven, lest they keep time with a period of the data.
        places = (2971, 11213, 17389, 26687, 32099, 38993, 47051, 54323, 62501)
        samples = [
            builder.load(source, (part.stop - part.start) * at >> 16 & -size, self.dtype) for at in places
        ]
        sampled = median(*(median(*samples[first::3]) for first in range(3))).convert(INT64)
        halfway = (part.low & part.high) + ((part.low ^ part.high) >> 1)
        return builder.select(
            part.depth < self.sampled_depth, builder.lesser(sampled, part.high - 1), halfway
        )

    def _partition(self, source: Buffer, target: Buffer, size: Value, pivot: Value) -> Value:
        """Gives the size of the left side, which has the keys up to the pivot.

        Each vector is stored whole at both ends of the gap between the sides, where later ones overwrite
        its surplus. The odd lanes go first, so that the last vector just fills the gap.
        """
        builder, item = self.builder, self.dtype.itemsize
        step = self.vector_bytes if builder.machine.lane_moves else item
        lanes, odd, left = step // item, size & (step - 1), builder.variable(builder.constant(0))

        def place(vector: Value, is_left: Value, gap: Value) -> None:
            vector = partitioned(vector, is_left)
            builder.store(target, left.get(), vector)
            builder.store(target, left.get() + gap - step, vector)
            left.set(left.get() + true_count(is_left) * item)

        if lanes > 1:
            vector = builder.load(source, 0, self.dtype, lanes)
            place(vector, (vector <= pivot) | ~builder.first_lanes(odd / item, lanes, self.dtype), size)
            left.set(left.get() - (step - odd))
        with builder.loop(odd, size, step) as offset:
            vector = builder.load(source, offset, self.dtype, lanes)
            place(vector, vector <= pivot, size - offset)
        return left.get()

    def _copy_if_constant(self, source: Buffer, target: Buffer, size: Value) -> Value:
        """Says whether all keys are equal. It stops at the first vector that has another."""
        builder, step = self.builder, self.vector_bytes
        first, done = builder.load(source, 0, self.dtype), builder.variable(builder.constant(0))

        def goes_on() -> Value:
            vector = builder.load(source, builder.lesser(done.get(), size - step), self.dtype, self.lanes)
            return (done.get() < size) & ~builder.any(vector.differs(first))

        with builder.loop_while(goes_on):
            vector = builder.coerce(first, self.dtype, self.lanes)
            builder.store(target, builder.lesser(done.get(), size - step), vector)
            done.set(done.get() + step)
        return done.get() >= size

    def _sort_short(self, source: Buffer, target: Buffer, size: Value, rows: int) -> None:
        """By the smallest network that is large enough, of at most `rows` vectors."""
        if rows == 1:
            self._through_network(source, target, size, rows)
            return
        with self.builder.when(size > rows // 2 * self.vector_bytes):
            self._through_network(source, target, size, rows)
        with self.builder.otherwise():
            self._sort_short(source, target, size, rows // 2)

    def _through_network(self, source: Buffer, target: Buffer, size: Value, rows: int) -> None:
        builder, dtype, step = self.builder, self.dtype, self.vector_bytes
        lanes, limit = self.lanes, size.convert(dtype)
        vectors = [builder.load(source, row * step, dtype, lanes) for row in range(rows)]
        is_inside = {
            row: builder.sequence(range(row * step, (row + 1) * step, dtype.itemsize), dtype) < limit
            for row in range(rows // 2, rows)
        }
        for row, mask in is_inside.items():
            vectors[row] = builder.select(mask, vectors[row], dtypes.integer_range(dtype)[1])
        for row, vector in enumerate(_network(vectors)):
            if row in is_inside:
                vector = builder.select(
                    is_inside[row], vector, builder.load(target, row * step, dtype, lanes)
                )
            builder.store(target, row * step, vector)
