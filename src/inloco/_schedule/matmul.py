"""The CPU schedule for a matrix product and its epilogue.

A unit of work is one panel of columns for one block of rows. The left matrix is read where it lies.
The right one comes as panels: packed ahead if it is constant, else piece by piece onto the stack.
Each sum runs through the depth in order, so no result depends on the tiling or the threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from inloco._base.dtypes import Array, DType
from inloco._base.memory import LINE_BYTES, aligned_empty
from inloco._base.symbolic import Integer, ceiling_divide, extent_of, loop_variable, product
from inloco._kernel.ir import Buffer, Value
from inloco._kernel.machine import Machine
from inloco._schedule import cost
from inloco._schedule.emitter import Emitter, Lanes, Schedule, Scope
from inloco._schedule.stage import Stage, Term, substituted, typical

# A block of the left matrix is reused by every panel, so it should stay in a small L2 cache.
_LEFT_BLOCK_BYTES = 256 << 10
# A piece of a panel is reused by every tile of the block, from L1.
_PIECE_BYTES = 24 << 10
_DEPTH_UNROLL = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tile_for(machine: Machine, dtype: DType, columns: Integer) -> Tile:
    """Sums, a panel row and a broadcast fill the registers: 12 + 2 + 1 of 16, 24 + 4 + 1 of 32."""
    lanes = machine.vector_bytes // dtype.itemsize
    vectors = machine.registers // 8
    while vectors > 1 and typical(columns) <= vectors // 2 * lanes:
        vectors //= 2
    # Without FMA each product needs a register too.
    return Tile(6 if machine.has_fma else 5, vectors, lanes)


def pack(matrices: Array, width: int) -> Array:
    """(..., depth, columns) as (..., panels, depth, width), the last panel filled up with zeros."""
    *batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, width)
    packed = aligned_empty((*batch, whole + bool(rest), depth, width), matrices.dtype)
    panels = matrices[..., : whole * width].reshape(*batch, depth, whole, width)
    packed[..., :whole, :, :] = np.swapaxes(panels, -2, -3)
    if rest:
        packed[..., whole, :, :rest] = matrices[..., whole * width :]
        packed[..., whole, :, rest:] = 0
    return packed


@dataclass(frozen=True)
class _Piece:
    """The steps `start` to `stop` of a panel's depth. Step 0 would lie at `origin` in `buffer`."""

    start: Value
    stop: Value
    buffer: Buffer
    origin: Value


@dataclass(frozen=True)
class _Rows:
    """The `count` rows of one tile from `first` on, `skipped` rows into their block."""

    first: Value
    count: Value
    skipped: Value


class _Product:
    def __init__(self, stage: Stage, contraction: Term, machine: Machine) -> None:
        self.emitter = Emitter(machine)
        self.builder = self.emitter.builder
        self.stage, self.contraction = stage, contraction
        self.left, self.right = contraction.operands
        self.dtype, (self.depth,) = contraction.dtype, contraction.bound
        others = list(stage.variables)
        # A size may have turned out to be 1 after the product was traced, and then has no variable.
        has_columns = others and others[-1] not in self.left.free
        self.column = others.pop() if has_columns else loop_variable("column", 1)
        candidates = [each for each in others if each not in self.right.free]
        self.row = max(
            reversed(candidates), key=lambda each: typical(extent_of(each)), default=loop_variable("row", 1)
        )
        self.batch = [each for each in others if each != self.row]
        self.tile = tile_for(machine, self.dtype, extent_of(self.column))
        # The width of the panels in which a constant right matrix lies, or 0.
        self.packed_width: int = contraction.detail.settings
        if self.packed_width:
            self.tile = Tile(self.tile.rows, self.packed_width // self.tile.lanes, self.tile.lanes)
        self.row_bytes = self.tile.columns * self.dtype.itemsize

    def schedule(self) -> Schedule:
        emitter, builder, tile = self.emitter, self.builder, self.tile
        rows, depth = extent_of(self.row), extent_of(self.depth)
        fitting = _LEFT_BLOCK_BYTES // (typical(depth) * self.dtype.itemsize)
        most_rows = min(max(fitting // tile.rows, 8), 24) * tile.rows
        blocks = ceiling_divide(rows, most_rows)
        panels = ceiling_divide(extent_of(self.column), tile.columns)
        extents = [*map(extent_of, self.batch), blocks, panels]
        row_count = emitter.parameter(rows)
        tiles = (row_count + (tile.rows - 1)) / tile.rows
        # The block's sums wait here between pieces, and for the epilogue.
        self.sums = builder.scratch(most_rows * self.row_bytes)
        scope = Scope()
        with emitter.work_units(extents) as ((*position, block), start, stop):
            for variable, value in zip(self.batch, position, strict=True):
                scope = scope.having(variable, value)
            # Blocks differ by one tile at most.
            first_row = block * tiles / emitter.parameter(blocks) * tile.rows
            last_row = builder.lesser((block + 1) * tiles / emitter.parameter(blocks) * tile.rows, row_count)
            with builder.loop(start, stop) as panel:
                self._panel(scope.nested(), panel, panels, first_row, last_row)
        return emitter.finish(product(extents), cost.work(self.stage.stores))

    def _panel(self, scope: Scope, panel: Value, panels: Integer, first_row: Value, last_row: Value) -> None:
        emitter, builder, tile = self.emitter, self.builder, self.tile
        depth = emitter.parameter(extent_of(self.depth))
        piece_depth = max(_PIECE_BYTES // self.row_bytes, 128)
        first_column = panel * tile.columns
        width = builder.lesser(emitter.parameter(extent_of(self.column)) - first_column, tile.columns)
        is_whole = extent_of(self.column) % tile.columns == 0
        columns = Lanes(self.column, first_column, tile.columns, None if is_whole else width)
        with builder.loop(0, depth, piece_depth) as start:
            stop = builder.lesser(start + piece_depth, depth)
            if self.packed_width:
                number = loop_variable("panel", panels)
                (head,) = substituted([self.right], {self.column: number * tile.columns, self.depth: 0})
                origin = emitter.integer(head.integers[0], scope.having(number, panel))
                piece = _Piece(start, stop, emitter.buffer(self.right.detail), origin)
            else:
                piece = _Piece(
                    start, stop, builder.scratch(piece_depth * self.row_bytes), -start * self.row_bytes
                )
                self._pack_piece(scope, columns, piece)
            with builder.loop(first_row, last_row, tile.rows) as row:
                rows = _Rows(row, builder.lesser(last_row - row, tile.rows), row - first_row)
                self._by_height(rows.count, [tile.rows, 4, 2, 1], partial(self._tile, scope, rows, piece))
                with builder.when(stop.equals(depth)):
                    self._epilogue(scope, columns, rows)

    def _by_height(self, count: Value, heights: Sequence[int], multiply: Callable[[int], None]) -> None:
        """Runs the lowest tile that covers `count` rows."""
        rows = extent_of(self.row)
        if isinstance(rows, int):
            counts = {min(rows, heights[0]), rows % heights[0] or heights[0]}
            heights = sorted(counts, reverse=True)
        if len(heights) == 1:
            multiply(heights[0])
            return
        for height, lower in zip(heights, [*heights[1:], 0], strict=True):
            with self.builder.when((count > lower) & (count <= height)):
                multiply(height)

    def _pack_piece(self, scope: Scope, columns: Lanes, piece: _Piece) -> None:
        builder, dtype = self.builder, self.dtype

        def copy(lanes: Lanes) -> None:
            outer = scope.spreading(lanes)
            self.emitter.hoist([self.right], outer)
            with builder.loop(piece.start, piece.stop) as step:
                values = self.emitter.value(self.right, outer.having(self.depth, step))
                builder.store(
                    piece.buffer,
                    piece.origin + step * self.row_bytes,
                    builder.coerce(values, dtype, lanes.count),
                )

        self._whole_or_partial(columns, copy)

    def _whole_or_partial(self, columns: Lanes, emit: Callable[[Lanes], None]) -> None:
        if columns.active is None:
            emit(columns)
            return
        with self.builder.when(columns.active.equals(columns.count)):
            emit(Lanes(columns.variable, columns.first, columns.count))
        with self.builder.otherwise():
            emit(columns)

    def _tile(self, scope: Scope, rows: _Rows, piece: _Piece, height: int) -> None:
        builder, tile, dtype, sums = self.builder, self.tile, self.dtype, self.sums
        start, stop, buffer, origin = piece.start, piece.stop, piece.buffer, piece.origin
        place = rows.skipped * self.row_bytes
        vector_bytes = tile.lanes * dtype.itemsize
        cells = [(line, vector) for line in range(height) for vector in range(tile.vectors)]
        totals = {cell: builder.variable(builder.constant(0, dtype, tile.lanes)) for cell in cells}
        offsets = {
            (line, vector): place + (line * self.row_bytes + vector * vector_bytes) for line, vector in cells
        }
        with builder.when(start > 0):
            for cell in cells:
                totals[cell].set(builder.load(sums, offsets[cell], dtype, tile.lanes))
        # A tile that is a row too high computes its last row twice.
        lines = [
            scope.having(self.row, rows.first + builder.lesser(rows.count - 1, line))
            for line in range(height)
        ]

        def advance(step: Value) -> None:
            offset = origin + step * self.row_bytes
            right = [
                builder.load(buffer, offset + vector * vector_bytes, dtype, tile.lanes)
                for vector in range(tile.vectors)
            ]
            for line, line_scope in enumerate(lines):
                left = builder.coerce(
                    self.emitter.value(self.left, line_scope.having(self.depth, step)), dtype, tile.lanes
                )
                for vector in range(tile.vectors):
                    totals[line, vector].set(builder.fma(left, right[vector], totals[line, vector].get()))

        middle = start + ((stop - start) & -_DEPTH_UNROLL)
        # While it works, each of the first tiles fetches a share of the next piece.
        shares = _DEPTH_UNROLL * self.row_bytes // LINE_BYTES
        ahead = (
            origin
            + (stop - start) * self.row_bytes
            + builder.lesser(rows.skipped / tile.rows, max(shares - 1, 0)) * LINE_BYTES
        )
        with builder.loop(start, middle, _DEPTH_UNROLL) as step:
            if self.packed_width:
                builder.prefetch(buffer, ahead + step * self.row_bytes, level=2)
            for extra in range(_DEPTH_UNROLL):
                advance(step + extra)
        if extent_of(self.depth) % _DEPTH_UNROLL != 0:
            with builder.loop(middle, stop) as step:
                advance(step)
        for cell in cells:
            builder.store(sums, offsets[cell], totals[cell].get())

    def _epilogue(self, scope: Scope, columns: Lanes, rows: _Rows) -> None:
        """A loop over the tile's rows, so that a long epilogue is compiled once and has the registers."""
        builder = self.builder

        def finish(lanes: Lanes) -> None:
            with builder.loop(0, rows.count) as line:
                inner = scope.spreading(lanes).having(self.row, rows.first + line)
                inner.values[self.contraction] = builder.load(
                    self.sums, (rows.skipped + line) * self.row_bytes, self.dtype, lanes.count
                )
                self.emitter.store(inner, self.stage.stores)

        self._whole_or_partial(columns, finish)


def schedule_matmul(stage: Stage, contraction: Term, machine: Machine) -> Schedule:
    return _Product(stage, contraction, machine).schedule()
