"""The CPU schedule for a matrix product and its epilogue. A convolution is one with another kind of `Left`.

A unit of work is one panel of columns for one block of rows. The left matrix is read where it lies.
The right one comes as panels: packed ahead if it is constant, else piece by piece onto the stack.
Each piece of the depth is summed apart, which keeps the error of a long sum low. The pieces are added in
order, so no result depends on the tiling or the threads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from inloco._base import symbolic
from inloco._base.dtypes import INT16, DType
from inloco._base.symbolic import (
    ceiling_divide,
    extent_of,
    loop_variable,
    product,
    substitute,
)
from inloco._base.target import Machine
from inloco._graph.origin import NAN
from inloco._kernel import conversion
from inloco._kernel.ir import Buffer, Value, Variable
from inloco._schedule import cost
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.epilogue import Epilogue
from inloco._schedule.cpu.left_matrix import Left, Rows
from inloco._schedule.cpu.packing import Packer, Piece
from inloco._schedule.emitter import Emitter
from inloco._schedule.panels import Tile, usual_vectors
from inloco._schedule.reporting import is_suspect
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Stage, Term, typical, variable_or_unit
from inloco._schedule.support import has_support, within_support
from inloco._schedule.windows import Loops

# A block of the left matrix is reused by every panel, so it should stay in a small L2 cache.
_LEFT_BLOCK_BYTES = 256 << 10
MOST_ROWS = 144
# A piece of a panel is reused by every tile of the block, from L1.
_PIECE_BYTES = 24 << 10
_DEPTH_UNROLL = 4
_SHORT_RUN = 12
# Two units with a latency of four cycles.
_BUSY_SUMS = 8


class Product:
    def __init__(self, stores: Sequence[Term], opaque: Term, loops: Loops, tile: Tile, left: Left) -> None:
        self.emitter, self.builder = left.emitter, left.emitter.builder
        self.stores, self.opaque, self.loops, self.tile, self.left = stores, opaque, loops, tile, left
        self.right, self.dtype = opaque.operands[1], opaque.dtype
        self.panel_type: DType = self.right.dtype if tile.is_packed else self.dtype
        self.step_bytes = tile.columns * tile.steps * self.panel_type.itemsize
        self.row_bytes = tile.columns * self.dtype.itemsize
        self.epilogue = Epilogue(self.emitter, stores, opaque, loops, tile)
        self.run = left.length // tile.steps
        # Every tile takes the pieces that suit the usual one, so that all give the same bits.
        usual_bytes = usual_vectors(self.builder.machine) * self.builder.machine.vector_bytes
        self.piece_steps = min(max(_PIECE_BYTES // usual_bytes, 128), 384)
        # Pieces of whole runs spare the tiles a test.
        self.has_whole_runs = left.runs > 1 and typical(self.run) <= self.piece_steps * 4 // 3
        if self.has_whole_runs:
            self.piece_steps = max(self.piece_steps // typical(self.run), 1) * typical(self.run)

    def schedule(self) -> Schedule:
        emitter, builder, tile, loops = self.emitter, self.builder, self.tile, self.loops
        rows = extent_of(loops.row)
        most_rows = min(max(_LEFT_BLOCK_BYTES // self.left.row_bytes, 48), MOST_ROWS) // tile.rows * tile.rows
        blocks = ceiling_divide(rows, most_rows)
        panels = ceiling_divide(extent_of(loops.column), tile.columns)
        # One row has too few sums in a panel to keep the units busy, so it takes several panels at once.
        wide = max(_BUSY_SUMS // tile.vectors, 1)
        is_vector = symbolic.step(1 - rows) if self._may_be_vector(wide) else 0
        span = 1 + is_vector * (wide - 1)
        units = panels + is_vector * (ceiling_divide(panels, wide) - panels)
        extents = [*map(extent_of, loops.batch), blocks, units]
        row_count = emitter.parameter(rows)
        tiles = (row_count + (tile.rows - 1)) / tile.rows
        # The block's sums wait here between pieces, and for the epilogue.
        self.sums = builder.scratch(most_rows * self.row_bytes)
        with emitter.work_units(extents) as ((*position, block), start, stop):
            scope = Scope().having_all(loops.batch, position)
            # Blocks differ by one tile at most.
            first_row = block * tiles / emitter.parameter(blocks) * tile.rows
            last_row = builder.lesser((block + 1) * tiles / emitter.parameter(blocks) * tile.rows, row_count)
            self.left.begin_block(scope, first_row, last_row, most_rows)
            with builder.loop(start, stop) as unit:
                first = unit * emitter.parameter(span)
                is_whole = (first + wide) * tile.columns <= emitter.parameter(extent_of(loops.column))
                is_done = is_whole & emitter.parameter(is_vector).differs(0)
                if is_vector != 0:
                    with builder.when(is_done):
                        self._vector(scope.nested(), first, wide)
                last = builder.lesser(first + emitter.parameter(span), emitter.parameter(panels))
                with builder.loop(first, last) as panel:
                    first_column = panel * tile.columns
                    width = builder.lesser(
                        emitter.parameter(extent_of(loops.column)) - first_column, tile.columns
                    )
                    with builder.when(~is_done):
                        self._panel(scope.nested(), panel, width, first_row, last_row)
                    sums = builder.moved(
                        self.sums, builder.select(is_done, panel - first, 0) * self.row_bytes
                    )
                    if has_support(self.opaque):
                        self._keep_to_support(scope, sums, first_column, width, first_row, last_row)
                    self.epilogue.emit(scope.nested(), sums, first_column, width, first_row, last_row)
        elements = product(map(extent_of, (*loops.batch, loops.row, loops.column)))
        epilogue = sum(each.cost for each in cost.varying(self.stores, loops.column))
        return emitter.finish(product(extents), elements * (extent_of(loops.depth) + epilogue))

    def _keep_to_support(
        self, scope: Scope, sums: Buffer, first_column: Value, width: Value, first_row: Value, last_row: Value
    ) -> None:
        """One quick look at the block's sums tells whether any is NaN."""
        builder, loops, dtype, lanes = self.builder, self.loops, self.dtype, self.tile.lanes
        probe = builder.variable(builder.constant(0, dtype, lanes))
        with builder.loop(0, (last_row - first_row) * self.row_bytes, self.row_bytes) as line:
            places = range(0, self.row_bytes, lanes * dtype.itemsize)
            vectors = (builder.load(sums, line + place, dtype, lanes) for place in places)
            probe.set(probe.get() + reduce(Value.__add__, vectors))
        with (
            builder.when(is_suspect(probe.get(), NAN), rare=True),
            builder.loop(0, width, lanes) as place,
            builder.loop(first_row, last_row) as row,
        ):
            columns = Lanes(loops.column, first_column + place, lanes, builder.lesser(width - place, lanes))
            inner = scope.having(loops.row, row).spreading(columns)
            offset = (row - first_row) * self.row_bytes + place * dtype.itemsize
            old = builder.load(sums, offset, dtype, lanes)
            builder.store(sums, offset, within_support(self.emitter, self.opaque, inner, old))

    def _may_be_vector(self, wide: int) -> bool:
        columns = extent_of(self.loops.column)
        has_panels = not isinstance(columns, int) or columns >= wide * self.tile.columns
        is_direct = self.tile.is_packed or (
            self.right.kind == "load" and cost.spacing(self.right, self.loops.column) == 1
        )
        return wide > 1 and has_panels and is_direct and self.tile.steps == 1 and self.left.may_be_one_row

    def _packed_panel(self, scope: Scope, panel: Value) -> Buffer:
        loops, width = self.loops, self.tile.columns
        number = loop_variable("panel", ceiling_divide(extent_of(loops.column), width))
        head = substitute(self.right.integers[0], {loops.column: number * width, loops.depth: 0})
        origin = self.emitter.integer(head, scope.having(number, panel))
        return self.builder.moved(self.emitter.buffer(self.right.detail), origin)

    def _vector(self, scope: Scope, first: Value, count: int) -> None:
        """One row times `count` panels. A right matrix that is not packed is read where it lies."""
        emitter, builder, tile, dtype = self.emitter, self.builder, self.tile, self.dtype
        totals = {
            number * tile.lanes * dtype.itemsize: builder.variable(builder.constant(0, dtype, tile.lanes))
            for number in range(count * tile.vectors)
        }
        panels = [self._packed_panel(scope, first + each) for each in range(count * tile.is_packed)]
        length, zero = emitter.parameter(self.run), builder.constant(0)

        def through_run(run: Value, start: Value, stop: Value) -> None:
            (reader,) = self.left.readers(scope, Rows(zero, builder.constant(1), zero), 1, run)
            with builder.loop(start, stop) as position:
                depth, left = run * length + position, self._spread(reader(position))
                right = [
                    each
                    for panel in panels
                    for each in self._panel_row(builder.moved(panel, depth * self.step_bytes))
                ]
                if not tile.is_packed:
                    columns = Lanes(self.loops.column, first * tile.columns, tile.lanes)
                    stored = emitter.vectors(
                        self.right, scope.having(self.loops.depth, depth).spreading(columns), len(totals)
                    )
                    right = [conversion.cast(each, self.right.dtype, dtype) for each in stored]
                for total, vector in zip(totals.values(), right, strict=True):
                    total.set(builder.fma(left, vector, total.get()))

        steps = emitter.parameter(self.run * self.left.runs)
        with builder.loop(0, steps, self.piece_steps) as start:
            self._sum_piece(
                start, builder.lesser(start + self.piece_steps, steps), through_run, totals, self.sums
            )

    def _panel(self, scope: Scope, panel: Value, width: Value, first_row: Value, last_row: Value) -> None:
        emitter, builder, tile, loops = self.emitter, self.builder, self.tile, self.loops
        depth, first_column = emitter.parameter(self.run * self.left.runs), panel * tile.columns
        tiles = (last_row - first_row + (tile.rows - 1)) / tile.rows
        pace = (tiles + (self.step_bytes - 1)) / tiles
        with builder.loop(0, depth, self.piece_steps) as start:
            stop = builder.lesser(start + self.piece_steps, depth)
            if tile.is_packed:
                piece = Piece(start, stop, self._packed_panel(scope, panel), pace)
            else:
                buffer = builder.scratch(self.piece_steps * self.step_bytes)
                piece = Piece(start, stop, builder.moved(buffer, -start * self.step_bytes), pace)
                Packer(emitter, self.opaque, loops, tile).pack(scope, first_column, width, piece)
            with builder.loop(first_row, last_row, tile.rows) as row:
                rows = Rows(row, builder.lesser(last_row - row, tile.rows), row - first_row)
                self.epilogue.prefetch(scope.having(loops.column, first_column), rows, stop.equals(depth))
                self._by_height(rows.count, partial(self._tile, scope, rows, piece))

    def _by_height(self, count: Value, multiply: Callable[[int], None]) -> None:
        """Runs the lowest tile that covers `count` rows."""
        rows, most = extent_of(self.loops.row), self.tile.rows
        heights = (
            {min(rows, most), rows % most or most} if isinstance(rows, int) else {most, min(most, 4), 2, 1}
        )
        if len(heights) == 1:
            multiply(heights.pop())
            return
        ordered = sorted(heights, reverse=True)
        for height, lower in zip(ordered, [*ordered[1:], 0], strict=True):
            with self.builder.when((count > lower) & (count <= height)):
                multiply(height)

    def _tile(self, scope: Scope, rows: Rows, piece: Piece, height: int) -> None:
        builder, tile, dtype = self.builder, self.tile, self.dtype
        sums = builder.moved(self.sums, rows.skipped * self.row_bytes)
        offsets = [
            [line * self.row_bytes + vector * tile.lanes * dtype.itemsize for vector in range(tile.vectors)]
            for line in range(height)
        ]
        totals = {
            offset: builder.variable(builder.constant(0, dtype, tile.lanes))
            for line in offsets
            for offset in line
        }

        def through_run(run: Value, start: Value, stop: Value) -> None:
            readers = self.left.readers(scope, rows, height, run)
            panel = builder.moved(piece.buffer, run * self.emitter.parameter(self.run) * self.step_bytes)

            def advance(step: Value) -> None:
                right = self._panel_row(builder.moved(panel, step * self.step_bytes))
                for reader, line in zip(readers, offsets, strict=True):
                    left = self._spread(reader(step))
                    for offset, vector in zip(line, right, strict=True):
                        totals[offset].set(self._accumulate(left, vector, totals[offset].get()))

            self._each_step(
                start,
                stop,
                advance,
                self._fetching(rows, piece, run * self.emitter.parameter(self.run)),
                height == tile.rows,
            )

        self._sum_piece(piece.start, piece.stop, through_run, totals, sums)

    def _sum_piece(
        self,
        start: Value,
        stop: Value,
        through_run: Callable[[Value, Value, Value], None],
        totals: Mapping[int, Variable],
        sums: Buffer,
    ) -> None:
        """Has `through_run` sum these steps into `totals`, and adds each to `sums` at its offset."""
        builder, zero = self.builder, self.builder.constant(0)
        for total in totals.values():
            total.set(0)
        if self.left.runs == 1:
            through_run(zero, start, stop)
        else:
            length = self.emitter.parameter(self.run)
            with builder.loop(start / length, (stop + length - 1) / length) as run:
                if self.has_whole_runs:
                    through_run(run, zero, length)
                else:
                    passed = run * length
                    through_run(
                        run, builder.greater(start - passed, 0), builder.lesser(stop - passed, length)
                    )
        with builder.when(start > 0):
            for offset, total in totals.items():
                total.set(total.get() + builder.load(sums, offset, self.dtype, self.tile.lanes))
        for offset, total in totals.items():
            builder.store(sums, offset, total.get())

    def _fetching(self, rows: Rows, piece: Piece, passed: Value) -> Callable[[Value, int], None]:
        """While it works, each tile fetches its share of the next piece, at an even pace."""
        builder, steps = self.builder, piece.stop - piece.start
        done = rows.skipped / self.tile.rows * steps + passed - piece.start
        ahead = builder.moved(piece.buffer, piece.stop * self.step_bytes + done * piece.pace)

        def fetch(step: Value, count: int) -> None:
            for part in range(count if self.tile.is_packed else 0):
                builder.prefetch(ahead, (step + part) * piece.pace, level=2)

        return fetch

    def _each_step(
        self,
        start: Value,
        stop: Value,
        advance: Callable[[Value], None],
        fetch: Callable[[Value, int], None],
        is_hot: bool,
    ) -> None:
        builder = self.builder
        # LLVM would regroup unrolled sums of integers, and run out of registers.
        is_hot = is_hot and self.dtype.kind == "f"
        if is_hot and isinstance(self.run, int) and self.run <= _SHORT_RUN:
            for number in range(self.run):
                advance(builder.constant(number))
            return
        unroll = _DEPTH_UNROLL if is_hot else 1
        middle = start + ((stop - start) & -unroll)
        with builder.loop(start, middle, unroll) as step:
            fetch(step, unroll)
            for extra in range(unroll):
                advance(step + extra)
        if self.run % unroll != 0 or self.piece_steps % unroll:
            with builder.loop(middle, stop) as step:
                advance(step)

    def _panel_row(self, row: Buffer) -> list[Value]:
        count, stored = self.tile.lanes * self.tile.steps, conversion.memory_type(self.panel_type)
        return [
            conversion.cast(
                conversion.from_memory(
                    self.builder.load(row, number * count * stored.itemsize, stored, count), self.panel_type
                ),
                self.panel_type,
                {1: self.dtype, 2: INT16, 4: self.panel_type}[self.tile.steps],
            )
            for number in range(self.tile.vectors)
        ]

    def _spread(self, value: Value) -> Value:
        builder, tile = self.builder, self.tile
        if tile.steps == 1:
            return builder.coerce(value.convert(self.dtype), self.dtype, tile.lanes)
        word = builder.reinterpret(value, self.dtype)
        return builder.reinterpret(builder.coerce(word, self.dtype, tile.lanes), value.dtype)

    def _accumulate(self, left: Value, right: Value, total: Value) -> Value:
        if self.tile.steps == 1:
            return self.builder.fma(left, right, total)
        if self.tile.steps == 4:
            return self.builder.int8_matmul(left, right, total)
        return total + self.builder.pair_products(left, right)


def schedule_matmul(stage: Stage, opaque: Term, machine: Machine) -> Schedule:
    (column,), (depth,), tile = opaque.integers, opaque.bound, opaque.detail.settings
    column = variable_or_unit(column, "column")
    others = [each for each in stage.variables if each != column]
    candidates = [each for each in others if each not in opaque.operands[1].free]
    row = max(
        reversed(candidates), key=lambda each: typical(extent_of(each)), default=loop_variable("row", 1)
    )
    loops = Loops([each for each in others if each != row], row, column, depth)
    return Product(stage.stores, opaque, loops, tile, Left(Emitter(machine), opaque, loops, tile)).schedule()
