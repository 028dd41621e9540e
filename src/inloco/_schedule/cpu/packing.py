"""Copying a product's right matrix onto the stack, a piece of a panel at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from inloco._base.symbolic import (
    Symbol,
    extent_of,
)
from inloco._kernel import conversion
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term
from inloco._schedule.windows import Loops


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
    def __init__(self, emitter: Emitter, opaque: Term, loops: Loops, tile: Tile) -> None:
        self.emitter, self.builder, self.loops, self.tile = emitter, emitter.builder, loops, tile
        self.right, self.dtype = opaque.operands[1], opaque.dtype
        self.step_bytes = tile.columns * self.dtype.itemsize

    def pack(self, scope: Scope, first_column: Value, width: Value, piece: Piece) -> None:
        emitter, builder, dtype = self.emitter, self.builder, self.dtype

        def copy(lanes: Lanes, place: Value) -> None:
            def store(step: Value, values: Value) -> None:
                values = builder.coerce(conversion.cast(values, self.right.dtype, dtype), dtype, lanes.count)
                builder.store(piece.buffer, step * self.step_bytes + place * dtype.itemsize, values)

            outer, start = scope.spreading(lanes), piece.start
            if (
                lanes.active is None
                and self.right.kind == "load"
                and cost.spacing(self.right, self.loops.depth) == 1
            ):
                start = self._pack_transposed(scope, lanes, place, piece)
            emitter.hoist([self.right], outer)
            with builder.loop(start, piece.stop) as step:
                store(step, emitter.value(self.right, outer.having(self.loops.depth, step)))

        # Columns past the end are never stored, but stale subnormals in them could slow the others.
        if extent_of(self.loops.column) % self.tile.columns != 0:
            with builder.when(width < self.tile.columns), builder.loop(piece.start, piece.stop) as step:
                builder.store(
                    piece.buffer, step * self.step_bytes, builder.constant(0, dtype, self.tile.columns)
                )
        by_columns(self.tile, self.loops.column, first_column, width, copy)

    def _pack_transposed(self, scope: Scope, columns: Lanes, place: Value, piece: Piece) -> Value:
        """Turns whole squares of a matrix whose columns are contiguous. Gives the step where they end."""
        builder, loops, lanes, dtype = self.builder, self.loops, self.tile.lanes, self.dtype
        end = piece.start + ((piece.stop - piece.start) & -lanes)
        with builder.loop(0, columns.count, lanes) as group, builder.loop(piece.start, end, lanes) as first:
            steps = scope.spreading(Lanes(loops.depth, first, lanes))
            lines = [steps.having(loops.column, columns.first + group + lane) for lane in range(lanes)]
            square = [
                conversion.cast(self.emitter.value(self.right, each), self.right.dtype, dtype)
                for each in lines
            ]
            corner = builder.moved(piece.buffer, first * self.step_bytes + (place + group) * dtype.itemsize)
            for number, row in enumerate(builder.transposed(square)):
                builder.store(corner, number * self.step_bytes, row)
        return end
