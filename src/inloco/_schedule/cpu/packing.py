"""Copying a product's right matrix onto the stack, a piece of a panel at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from inloco._base.dtypes import INT64, DType
from inloco._base.symbolic import Symbol, extent_of, slope, substitute, variables_of
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term
from inloco._schedule.windows import Block, Loops


@dataclass(frozen=True)
class Piece:
    """The steps `start` to `stop` of a panel's depth. Step 0 would lie at the start of `buffer`."""

    start: Value
    stop: Value
    buffer: Buffer


def by_columns(
    tile: Tile, column: Symbol, first: Value, width: Value, emit: Callable[[Lanes, Value], None]
) -> None:
    """Covers a panel's `width` columns with vectors, and gives `emit` each one's place in the panel."""
    builder, extent = first.builder, extent_of(column)
    if not isinstance(extent, int) or extent >= tile.columns:
        with builder.when(width.equals(tile.columns)):
            done = 0
            while done < tile.columns:
                count = 1 << (tile.columns - done).bit_length() - 1
                emit(Lanes(column, first + done, count), builder.constant(done))
                done += count
    if extent % tile.columns != 0:
        with builder.when(width < tile.columns), builder.loop(0, width, tile.lanes) as place:
            active = None if extent % tile.lanes == 0 else builder.lesser(width - place, tile.lanes)
            emit(Lanes(column, first + place, tile.lanes, active), place)


class Packer:
    """With a `block`, each piece is one of those."""

    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, tile: Tile, block: Block | None) -> None:
        self.emitter, self.builder, self.loops, self.tile = emitter, emitter.builder, loops, tile
        self.right, self.dtype = opaque.operands[1], opaque.dtype
        self.step_bytes, self.block = tile.columns * self.dtype.itemsize, block
        self.size, self.offset = self.right.dtype.itemsize, None
        # The distance between contiguous columns, and that between contiguous steps.
        self.across = self.down = None
        if self.right.kind == "load":
            self.offset = self.right.integers[0]
            if block:
                self.offset = substitute(self.offset, {loops.depth: 0}) + loops.depth * self.size
            across, down = (slope(self.offset, each) for each in (loops.column, loops.depth))
            self.across = across if down == self.size else None
            self.down = down if across == self.size else None

    @property
    def fetches(self) -> Literal["stretch", "lines"] | None:
        """How a microkernel can fetch what is packed later. Packing would else wait for memory."""
        if self.across is not None:
            return "stretch" if self.across == extent_of(self.loops.depth) * self.size else None
        is_even = self.down is not None and not variables_of([self.down])
        return "lines" if is_even and self.right.dtype == self.dtype else None

    def ahead(self, scope: Scope, first_column: Value, start: Value, stop: Value) -> Buffer:
        """What to fetch during a piece: its share of the next panel, or the next piece's lines."""
        builder, columns = self.builder, self.tile.columns
        if self.fetches == "stretch":
            panel = self._source(scope, builder.constant(0), first_column + columns)
            return builder.moved(panel, start * (columns * self.size))
        is_last = stop.equals(self.emitter.argument(extent_of(self.loops.depth)))
        column = builder.select(is_last, first_column + columns, first_column)
        return self._source(scope, builder.select(is_last, 0, stop), column)

    def _source(self, scope: Scope, step: Value, column: Value) -> Buffer:
        assert self.offset is not None
        corner = scope.having_all([self.loops.depth, self.loops.column], [step, column])
        return self.builder.moved(
            self.emitter.buffer(self.right.detail), self.emitter.integer(self.offset, corner)
        )

    def pack(self, scope: Scope, first_column: Value, width: Value, read: Value, piece: Piece) -> None:
        """Of the panel's columns, `width` exist, and the microkernel will `read` so many."""
        emitter, builder, dtype = self.emitter, self.builder, self.dtype

        def copy(lanes: Lanes, place: Value) -> None:
            def store(step: Value, values: Value) -> None:
                values = builder.coerce(conversion.cast(values, self.right.dtype, dtype), dtype, lanes.count)
                builder.store(piece.buffer, step * self.step_bytes + place * dtype.itemsize, values)

            outer = scope.spreading(lanes)
            emitter.hoist([self.right], outer)
            with builder.loop(piece.start, piece.stop) as step:
                store(step, emitter.value(self.right, outer.having(self.loops.depth, step)))

        # Columns past the end are never stored, but stale subnormals in them could slow the others.
        if extent_of(self.loops.column) % self.tile.columns != 0:
            lanes = self.tile.lanes
            with (
                builder.loop((width + (lanes - 1)) & -lanes, read, lanes) as place,
                builder.loop(piece.start, piece.stop) as step,
            ):
                builder.store(
                    piece.buffer,
                    step * self.step_bytes + place * dtype.itemsize,
                    builder.constant(0, dtype, lanes),
                )
        if self.across is None:
            by_columns(self.tile, self.loops.column, first_column, width, copy)
            return
        corner = scope.having_all([self.loops.depth, self.loops.column], [piece.start, first_column])
        source = self._source(scope, piece.start, first_column)
        panel = builder.moved(piece.buffer, piece.start * self.step_bytes)
        arguments = source, panel, emitter.integer(self.across, corner), width, piece.stop - piece.start
        builder.call(_transposing(emitter.machine, dtype, self.right.dtype, self.tile, self.block), arguments)


@lru_cache(maxsize=16)
def _transposing(
    machine: Machine, dtype: DType, source_type: DType, tile: Tile, block: Block | None
) -> Kernel:
    """Packs a matrix whose columns are contiguous, in squares. The last may write past the piece's end."""
    builder = Builder(machine, is_routine=True)
    lanes, stored = tile.lanes, conversion.memory_type(source_type)
    source, panel = builder.buffer_parameter(), builder.buffer_parameter()
    spacing, width, steps = (builder.integer_parameter() for _ in range(3))
    square = [builder.variable(builder.constant(0, stored, lanes)) for _ in range(lanes)]
    step_bytes = tile.columns * dtype.itemsize
    # A block lies channel by channel, and is summed tap by tap.
    if block:
        order = np.append(np.arange(block.steps).reshape(block).T, block.steps + np.arange(lanes))
        places = builder.table(order.astype(INT64) * step_bytes)
    with builder.loop(0, width, lanes) as group:
        lines = [
            builder.moved(source, builder.lesser(group + lane, width - 1) * spacing) for lane in range(lanes)
        ]
        with builder.loop(0, steps, lanes) as first:

            def load(active: Value | None) -> None:
                for line, vector in zip(lines, square, strict=True):
                    vector.set(builder.load(line, first * stored.itemsize, stored, lanes, active))

            with builder.when(steps - first < lanes, rare=True):
                load(steps - first)
            with builder.otherwise():
                load(None)
            columns = [
                conversion.cast(conversion.from_memory(each.get(), source_type), source_type, dtype)
                for each in square
            ]
            corner = builder.moved(panel, group * dtype.itemsize + (0 if block else first * step_bytes))
            for number, row in enumerate(builder.transposed(columns)):
                place = (
                    builder.load(places, (first + number) * INT64.itemsize, INT64)
                    if block
                    else number * step_bytes
                )
                builder.store(corner, place, row)
    builder.kernel.needs_few_passes = True
    return builder.kernel
