"""Copying a product's right matrix onto the stack, a piece of a panel at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from inloco._base.dtypes import DType
from inloco._base.symbolic import Symbol, extent_of, slope
from inloco._base.target import Machine
from inloco._kernel import conversion
from inloco._kernel.builder import Builder
from inloco._kernel.ir import Buffer, Kernel, Value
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
        right, loops = self.right, self.loops
        is_turned = right.kind == "load" and cost.spacing(right, loops.depth) == 1
        if not is_turned or (spacing := slope(right.integers[0], loops.column)) is None:
            by_columns(self.tile, loops.column, first_column, width, copy)
            return
        corner = scope.having_all([loops.depth, loops.column], [piece.start, first_column])
        source = builder.moved(emitter.buffer(right.detail), emitter.integer(right.integers[0], corner))
        panel = builder.moved(piece.buffer, piece.start * self.step_bytes)
        arguments = source, panel, emitter.integer(spacing, corner), width, piece.stop - piece.start
        builder.call(_transposing(emitter.machine, dtype, right.dtype, self.tile), arguments)


@lru_cache(maxsize=16)
def _transposing(machine: Machine, dtype: DType, source_type: DType, tile: Tile) -> Kernel:
    """Packs a matrix whose columns are contiguous, in squares. The last may write past the piece's end."""
    builder = Builder(machine, is_routine=True)
    lanes, stored = tile.lanes, conversion.memory_type(source_type)
    source, panel = builder.buffer_parameter(), builder.buffer_parameter()
    spacing, width, steps = (builder.integer_parameter() for _ in range(3))
    square = [builder.variable(builder.constant(0, stored, lanes)) for _ in range(lanes)]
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
            corner = builder.moved(panel, (first * tile.columns + group) * dtype.itemsize)
            for number, row in enumerate(builder.transposed(columns)):
                builder.store(corner, number * tile.columns * dtype.itemsize, row)
    builder.kernel.needs_few_passes = True
    return builder.kernel
