"""The inner loops of a matmul or convolution: a block of rows times one piece of a panel.

They are most of such a kernel's code, and know no size. So they are a routine, which layers share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from inloco._base.dtypes import FLOAT64, INT16, INT64, DType
from inloco._base.memory import LINE_BYTES
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value, Variable
from inloco._schedule.panels import Tile

# The most steps of the depth in one piece.
LONGEST_PIECE = 512
# A run is evenly spaced steps of the left matrix. Its entry has their offset, their count and its tap's bit.
RUN_BYTES = 24
# A listed row's entry has its offset, and a bit for each tap that lies inside the input.
ROW_BYTES = 16
# A stream is rows that the epilogue will touch. Its entry has their offset from the sums, and their stride.
STREAM_BYTES = 16
# A run up to this length is unrolled whole.
SHORT_RUN = 12
# The sums that keep two units with a latency of four cycles busy.
BUSY_SUMS = 8
_UNROLL = 4
_TILES_AHEAD = 2


@dataclass(frozen=True)
class Microkernel:
    machine: Machine
    tile: Tile
    dtype: DType
    left_type: DType
    right_type: DType
    # A tile has the lowest of these heights that covers its rows, and computes the last twice to fill it.
    heights: tuple[int, ...]
    # Whether rows lie evenly or are listed, and whether a listed row may have taps outside the input.
    rows: Literal["even", "listed", "padded"]
    # What such a tap reads.
    filler: int
    # Whether the depth is several runs, and whether the steps of a run are adjacent.
    has_runs: bool
    is_contiguous: bool
    # The length of every run, if that is short; else 0.
    short_run: int
    # Several panels at once, for a matrix of one row.
    panels: int = 1
    # Whether it takes only the panel's first vector.
    is_strip: bool = False
    # What it fetches meanwhile of a right matrix that is not packed: one stretch, or a line of each step.
    fetches: Literal["stretch", "lines"] | None = None


class Entries(NamedTuple):
    buffer: Buffer
    size: Value


@dataclass(frozen=True)
class Operands:
    """What a microkernel is called with."""

    left: Buffer
    # The distance between even rows, or the entries of listed ones.
    rows: Value | Buffer
    row_count: Value
    # The distance between the steps of a run.
    stride: Value
    runs: Entries
    # The panel, at the piece's first step.
    right: Buffer
    steps: Value
    sums: Buffer
    # Whether `sums` holds those of earlier pieces: above 0 if so.
    start: Value
    streams: Entries
    # For one panel, the bytes that a tile fetches with each step or the distance between lines, and how far
    # beyond the piece it starts. For several, the distance between steps, and that between panels.
    pace: Value
    across: Value

    def flat(self) -> list[Buffer | Value]:
        return [
            part for each in vars(self).values() for part in (each if isinstance(each, Entries) else [each])
        ]


def usual_heights(tile: Tile) -> tuple[int, ...]:
    """They serve any number of rows. One row would be no quicker than two, as it waits for its own sums."""
    if tile.steps == 4:
        # Sums of bytes do not wait so.
        return tuple(range(tile.rows, 0, -2))
    return tuple(sorted({tile.rows, min(tile.rows, 4), min(tile.rows, 2)}, reverse=True))


def call(builder: Builder, microkernel: Microkernel, operands: Operands) -> None:
    builder.call(_routine(microkernel), operands.flat())


def inline(builder: Builder, microkernel: Microkernel, operands: Operands) -> None:
    _Writer(builder, microkernel, operands).block()


@lru_cache(maxsize=64)
def _routine(kind: Microkernel) -> Kernel:
    builder = Builder(kind.machine, is_routine=True)
    buffer, integer = builder.buffer_parameter, builder.integer_parameter
    operands = Operands(
        left=buffer(),
        rows=integer() if kind.rows == "even" else buffer(),
        row_count=integer(),
        stride=integer(),
        runs=Entries(buffer(), integer()),
        right=buffer(),
        steps=integer(),
        sums=buffer(),
        start=integer(),
        streams=Entries(buffer(), integer()),
        pace=integer(),
        across=integer(),
    )
    inline(builder, kind, operands)
    builder.kernel.needs_few_passes = kind.is_strip
    return builder.kernel


class _Writer:
    def __init__(self, builder: Builder, kind: Microkernel, operands: Operands) -> None:
        self.builder, self.kind, self.operands = builder, kind, operands
        self.tile, self.dtype = kind.tile, kind.dtype
        self.is_paired = self.dtype.kind == "f" and self.tile.steps == 2
        # Those of a register of sums.
        self.lanes = self.tile.lanes * (1 + self.is_paired)
        self.vectors = 1 if kind.is_strip else self.tile.vectors
        self.row_bytes = self.tile.columns * self.dtype.itemsize
        self.step_bytes = self.tile.columns * self.tile.steps * kind.right_type.itemsize
        if kind.rows == "padded":
            self.filling = builder.table(
                np.full(LONGEST_PIECE * self.tile.steps, kind.filler, kind.left_type)
            )

    def block(self) -> None:
        builder, operands = self.builder, self.operands
        heights, rows = self.kind.heights, operands.row_count
        # Tiles of one height go on until the next can take what is left.
        stops = [rows - lower for lower in (*heights[1:], 0)]
        if len(heights) == 3 and heights[0] + heights[2] == 2 * heights[1]:
            # The lowest tile waits for its own sums, so two middle ones beat it and a tall one.
            ends_low = (rows - 1) % heights[0] < heights[2]
            stops[0] = builder.select(ends_low, rows - 2 * heights[1], stops[0])
        # While it works, each tile fetches its share of the next piece, at an even pace.
        ahead = builder.variable(operands.steps * self.step_bytes + operands.across)
        done = builder.variable(builder.constant(0))
        for height, stop in zip(heights, stops, strict=True):
            with builder.loop(done.get(), stop, height) as first:
                pace, fetched = operands.pace, operands.steps
                if self.kind.fetches == "lines":
                    # A tile fetches one line in each turn of its loop, so the first few share them all.
                    pace, fetched = builder.select(first < _UNROLL * height, pace, 0), fetched / _UNROLL
                self._tile(first, height, ahead.get(), pace)
                ahead.set(ahead.get() + fetched * pace)
                done.set(first + height)

    def _tile(self, first: Value, height: int, ahead: Value, pace: Value) -> None:
        builder, kind, operands = self.builder, self.kind, self.operands
        self._prefetch_streams(first, height)
        totals = [
            [builder.variable(builder.constant(0, self.dtype, self.lanes)) for _ in range(width)]
            for width in [self.vectors * kind.panels] * height
        ]
        spacing = operands.rows if isinstance(operands.rows, Value) else builder.constant(ROW_BYTES)
        rest = operands.row_count - first
        gaps = (builder.select(rest > each, spacing, 0) for each in range(1, height))
        rows = list(accumulate(gaps, initial=first * spacing))
        with self._each_run() as (source, passed, length, tap):
            lines = [self._line(source, row, tap) for row in rows]
            self._run(lines, totals, passed, length, builder.moved(operands.right, ahead), pace)
        sums = builder.moved(operands.sums, first * self.row_bytes)
        results: dict[int, Variable] = {}
        for number, line in enumerate(totals):
            place = number * self.row_bytes
            for total in self._unpaired(line) if self.is_paired else line:
                results[place] = total
                place += total.lanes * self.dtype.itemsize
        with builder.when(operands.start > 0):
            for place, total in results.items():
                total.set(total.get() + builder.load(sums, place, self.dtype, total.lanes))
        for place, total in results.items():
            builder.store(sums, place, total.get())

    def _unpaired(self, row: Sequence[Variable]) -> Iterator[Variable]:
        """Adds each column's sum of the even steps to that of the odd ones."""
        for first in range(0, len(row), 2):
            vectors = [each.get() for each in row[first : first + 2]]
            even, odd = (
                self.builder.shuffle(vectors, range(lane, self.lanes * len(vectors), 2)) for lane in (0, 1)
            )
            yield self.builder.variable(even + odd)

    def _prefetch_streams(self, first: Value, height: int) -> None:
        """The epilogue's lines would otherwise all be missed at once, with no arithmetic to hide the wait."""
        builder, streams = self.builder, self.operands.streams
        if height < self.tile.rows or self.kind.is_strip:
            return
        with builder.loop(0, streams.size, STREAM_BYTES) as place:
            offset, stride = (builder.load(streams.buffer, place + each, INT64) for each in (0, 8))
            row = builder.moved(self.operands.sums, offset + first * stride)
            for _ in range(height):
                for line in range(0, self.row_bytes, LINE_BYTES):
                    builder.prefetch(row, builder.constant(line))
                row = builder.moved(row, stride)

    @contextmanager
    def _each_run(self) -> Iterator[tuple[Buffer, Value, Value, Value]]:
        """The left matrix at the run, the steps before it, its own, and its tap's bit."""
        builder, operands = self.builder, self.operands
        if not self.kind.has_runs:
            yield operands.left, builder.constant(0), operands.steps, builder.constant(1)
            return
        passed = builder.variable(builder.constant(0))
        with builder.loop(0, operands.runs.size, RUN_BYTES) as run:
            entry = builder.moved(operands.runs.buffer, run)
            offset, length, tap = (builder.load(entry, place, INT64) for place in range(0, RUN_BYTES, 8))
            yield builder.moved(operands.left, offset), passed.get(), length, tap
            passed.set(passed.get() + length)

    def _line(self, source: Buffer, row: Value, tap: Value) -> tuple[Buffer, Value]:
        """Where a run starts, and the distance between its steps. `row` is in bytes."""
        builder, kind, rows = self.builder, self.kind, self.operands.rows
        stride = builder.constant(kind.left_type.itemsize) if kind.is_contiguous else self.operands.stride
        if isinstance(rows, Value):
            return builder.moved(source, row), stride * self.tile.steps
        entry = builder.moved(rows, row)
        line = builder.moved(source, builder.load(entry, 0, INT64))
        if kind.rows == "padded":
            is_inside = (builder.load(entry, 8, INT64) & tap).differs(0)
            line = builder.either(is_inside, line, self.filling)
            stride = stride if kind.is_contiguous else builder.select(is_inside, stride, 0)
        return line, stride * self.tile.steps

    def _run(
        self,
        lines: Sequence[tuple[Buffer, Value]],
        totals: Sequence[Sequence[Variable]],
        passed: Value,
        length: Value,
        ahead: Buffer,
        pace: Value,
    ) -> None:
        builder, kind, operands, tile = self.builder, self.kind, self.operands, self.tile
        step_bytes = self.step_bytes if kind.panels == 1 else operands.pace
        first = builder.moved(operands.right, passed * step_bytes)
        panels = [builder.moved(first, operands.across * each) for each in range(kind.panels)]
        ahead = builder.moved(ahead, passed * pace)
        is_stretch = kind.panels == 1 and (tile.is_packed or kind.fetches == "stretch")
        # Fewer than four tiles would take dot products, so one turn of the loop needs few lines.
        gap = 1 if tile.is_packed else max(_UNROLL * LINE_BYTES // self.step_bytes, 1)

        def advance(step: Value, count: int, fetches: bool) -> None:
            for extra in range(count if fetches and is_stretch else 0)[::gap]:
                builder.prefetch(ahead, (step + extra) * pace, level=2)
            if fetches and kind.fetches == "lines" and count == _UNROLL:
                # From the end, since an unaligned step shares its first line with the panel before.
                for place in range(self.step_bytes - 1, 0, -LINE_BYTES):
                    builder.prefetch(ahead, step * (pace / _UNROLL) + place, level=2)
            rights = [builder.moved(panel, step * step_bytes) for panel in panels]
            for extra in range(count):
                right = [each for row in rights for each in self._panel_row(row, step_bytes * extra)]
                for (line, stride), sums in zip(lines, totals, strict=True):
                    left = self._spread(
                        builder.load(line, (step + extra) * stride, kind.left_type, tile.steps)
                    )
                    for total, vector in zip(sums, right, strict=True):
                        total.set(self._accumulate(left, vector, total.get()))

        # Unrolled, LLVM would regroup integer sums or keep multiples of a stride, and run out of registers.
        is_usual = len(lines) == tile.rows and not kind.is_strip
        if not is_usual or self.dtype.kind != "f" or not (kind.is_contiguous or kind.short_run):
            with builder.loop(0, length) as step:
                advance(step, 1, True)
        elif kind.short_run:
            advance(builder.constant(0), kind.short_run, False)
        else:
            middle = length & -_UNROLL
            with builder.loop(0, middle, _UNROLL) as step:
                self._prefetch_rows(lines[0][0], step)
                advance(step, _UNROLL, True)
            with builder.loop(middle, length) as step:
                advance(step, 1, False)

    def _prefetch_rows(self, line: Buffer, step: Value) -> None:
        """A tile reads short rows that lie end to end in an order that the processor cannot foresee."""
        builder, tile, spacing = self.builder, self.tile, self.operands.rows
        if not isinstance(spacing, Value) or self.kind.has_runs:
            return
        size = tile.steps * self.kind.left_type.itemsize
        distance = (spacing * _TILES_AHEAD + step * size) * tile.rows
        coming = builder.moved(line, distance * spacing.equals(self.operands.steps * size).convert(INT64))
        for place in range(0, _UNROLL * size * tile.rows, LINE_BYTES):
            builder.prefetch(coming, builder.constant(place))

    def _panel_row(self, row: Buffer, offset: Value | int) -> list[Value]:
        tile, dtype = self.tile, self.kind.right_type
        count, stored = tile.lanes * tile.steps, conversion.memory_type(dtype)
        return [
            conversion.cast(
                conversion.from_memory(
                    self.builder.load(row, offset + number * count * stored.itemsize, stored, count), dtype
                ),
                dtype,
                self.dtype if self.is_paired else {1: self.dtype, 2: INT16, 4: dtype}[tile.steps],
            )
            for number in range(self.vectors)
        ]

    def _spread(self, value: Value) -> Value:
        builder, tile = self.builder, self.tile
        if tile.steps == 1:
            return builder.coerce(value.convert(self.dtype), self.dtype, tile.lanes)
        word = builder.reinterpret(value, FLOAT64 if self.is_paired else self.dtype)
        return builder.reinterpret(builder.coerce(word, word.dtype, tile.lanes), value.dtype)

    def _accumulate(self, left: Value, right: Value, total: Value) -> Value:
        if self.tile.steps == 1 or self.is_paired:
            return self.builder.fma(left, right, total)
        if self.tile.steps == 4:
            return self.builder.int8_matmul(left, right, total)
        return total + self.builder.pair_products(left, right)
